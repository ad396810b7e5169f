"""Sizes that change between calls or depend on values."""

import math

import torch
import torch.nn.functional as F
from oracle import case
from torch import nn


def random_mask(size, count):
    """Exactly `count` true elements at random places."""
    return torch.randperm(size) < count


@case
def batch_size_changes_during_training(jit):
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 2))
    f = jit(lambda x, y: F.mse_loss(model(x), y))
    for batch in (4, 7, 3, 1, 5) * 2:
        model.zero_grad()
        loss = f(torch.randn(batch, 3), torch.randn(batch, 2))
        loss.backward()
        yield loss, [p.grad for p in model.parameters()]


@case
def the_broadcast_pattern_changes(jit):
    f = jit(lambda a, b: (a * b).tanh())
    for left, right in (((3, 3), (3,)), ((4, 4), (4,)), ((4, 4), (1,)), ((4, 1), (5,)), ((1, 5), (5,))) * 2:
        a, b = torch.randn(left, requires_grad=True), torch.randn(right, requires_grad=True)
        out = f(a, b)
        yield out, torch.autograd.grad(out.sum(), (a, b))


@case
def python_computes_with_the_sizes(jit):
    def program(x):
        length = x.shape[0]
        padded = F.pad(x, (0, -length % 4)).view(-1, 4)
        if length > 6:
            padded = padded.flip(0)
        return padded / math.sqrt(length), x[length // 2 :] + torch.arange(length - length // 2), length

    f = jit(program)
    for length in (5, 6, 8, 9, 2) * 2:
        yield f(torch.randn(length))


@case
def a_cache_grows_by_concatenation(jit):
    def program(cache, token):
        cache = torch.cat([cache, token])
        return cache, (token @ cache.t()).softmax(-1) @ cache

    f = jit(program)
    for _sequence in range(2):
        cache = torch.zeros(0, 4)
        for _ in range(5):
            cache, out = f(cache, torch.randn(1, 4))
            yield cache, out


@case
def nonzero_result_is_sliced(jit):
    def program(mask):
        found = mask.nonzero()
        return found, found[1:] - found[:-1], len(found)

    f = jit(program)
    for count in (3, 5, 1, 0) * 2:
        yield f(random_mask(12, count).view(3, 4))


@case
def a_boolean_mask_selects_rows_with_gradients(jit):
    f = jit(lambda x, mask: (x[mask].square().mean(), x[mask] * 2))
    for count in (2, 4, 0, 6) * 2:
        x = torch.randn(6, 3, requires_grad=True)
        loss, rows = f(x, random_mask(6, count))
        loss.backward()
        yield loss, rows, x.grad
