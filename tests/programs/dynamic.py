"""Sizes that change between calls or depend on values."""

import math

import torch
import torch.nn.functional as F
from oracle import case, raised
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


@case
def a_position_indexes_and_writes_a_cache(jit):
    def program(cache, token, position):
        cache[position] = token
        cache[:, 0][position] += 1
        cache[..., position % 4] *= 2
        return cache[: position + 1].sum(0), cache[position - 1, None, 1:], cache[-position], position + 1

    f, cache = jit(program), torch.zeros(12, 4)
    for position in (2, 3, 4, 7, 5, 11, 9, 8, 1, 0):
        yield f(cache, torch.randn(4), position), cache
    yield raised(lambda: f(cache, torch.randn(4), 12)), cache


@case
def numbers_in_attributes_globals_and_cells_keep_changing(jit):
    class Schedule:
        __slots__ = ("step",)

    schedule, group, scales, warm = Schedule(), {"lr": 1.0}, [1.0, 1], 0.0
    schedule.step = 0

    def update(p, grad):
        schedule.step += 1
        correction = 1 - 0.9**schedule.step
        p.addcdiv_(grad, grad.abs() + 1, value=-group["lr"] / correction).mul_(scales[0]).add_(warm)
        return f"step {schedule.step}", sorted(group.values()), torch.tensor([schedule.step]), p * schedule.step

    f, p = jit(update), torch.randn(5)
    for step in range(12):
        group["lr"], scales[0], warm = 1 / (step + 1), 1 - step / 100, step / 10
        yield f(p, torch.randn(5)), p, schedule.step


@case
def a_changing_number_decides_branches_types_and_errors(jit):
    def program(x, n):
        y = x * 2**n + 12 // (n - 7) + max(n, 2) + n % -3
        return y.roll(n) if n % 2 else y.clamp(max=n), [0] * min(abs(n), 1), isinstance(n, int)

    f = jit(lambda x, n: program(x, n) if n < 20 else {n: x})
    for n in (2, 4, 6, 8, 10, 3, 5, 9, 11, 13, 15, -2, -4, 20, 21, 2, 4, 6, 3):
        yield f(torch.arange(4), n)
    yield raised(lambda: f(torch.arange(4), 7))


@case
def shapes_are_compared_sliced_and_kept(jit):
    seen = {}

    def program(x, y):
        seen["shape"] = x.shape
        lead = x.shape[:-1] + (2, x.shape[-1] // 2)
        same = x.shape == y.shape, x.shape[0] in y.shape, x.is_contiguous(), x.stride(0), x.shape.numel(), x.nbytes
        return x.reshape(lead), x.new(x.size()).zero_(), same, f"{x.shape}", torch.broadcast_shapes(x.shape, y.shape)

    f = jit(program)
    for rows, columns, other in ((3, 4, 3), (5, 6, 5), (7, 8, 7), (9, 2, 9), (6, 4, 1), (5, 6, 1), (3, 8, 1)):
        yield f(torch.randn(rows, columns), torch.randn(other, columns)), seen


@case
def a_function_keeps_sizes_for_its_backward(jit):
    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.shape, ctx.count, ctx.weight = x.shape, len(x), weight
            return x.sum(0) * weight / ctx.count

        @staticmethod
        def backward(ctx, grad):
            assert isinstance(ctx.count, int)
            return grad.expand(ctx.shape) * ctx.weight / ctx.count, None

    f = jit(lambda x, weight: Mean.apply(x.sin(), weight).cos())
    for rows in (3, 4, 6, 9, 2, 1, 5):
        x = torch.randn(rows, 4, requires_grad=True)
        out = f(x, rows / 3)
        (grad,) = torch.autograd.grad(out.sum(), x, create_graph=rows == 9)
        yield out, grad, torch.autograd.grad(grad.square().sum(), x) if rows == 9 else None


@case
def strides_change_with_and_without_the_sizes(jit):
    f = jit(lambda x: (x * 2, x.t().reshape(-1), x.sum(1)))
    for rows, columns, width in ((3, 4, 8), (5, 4, 8), (6, 4, 8), (6, 5, 9), (4, 3, 7), (2, 6, 6), (3, 5, 11)):
        yield f(torch.randn(rows, width)[:, :columns])


@case
def cotangents_of_changing_sizes_come_in_any_layout(jit):
    f = jit(lambda x: (x.sin().t(), x * 2))
    layouts = (
        lambda t: torch.randn(t.shape),
        lambda t: torch.randn(()).expand(t.shape),
        lambda t: torch.randn(t.shape[::-1]).t(),
        lambda t: torch.randn(t.shape[0], t.shape[1] + 3)[:, 3:],
    )
    for rows in (3, 4, 6, 5):
        for make in layouts:
            x = torch.randn(rows, 8, requires_grad=True)
            yield torch.autograd.grad(results := f(x), x, [make(t) for t in results])


@case
def counts_that_depend_on_values_reach_python(jit):
    def program(x, labels):
        classes, counts = labels.unique(return_counts=True)
        kept = x[labels > 0]
        return classes.flip(0) * counts, kept.softmax(0) / len(kept), x[: int(labels.max())].sum()

    f = jit(program)
    for top in (3, 4, 5, 6, 4, 7, 5, 3):
        yield f(torch.randn(12), torch.arange(12) % top)


@case
def images_change_size(jit):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 4))
    f = jit(lambda x: F.interpolate(model(x), scale_factor=2).flatten(2).mean(-1))
    for batch, height, width in ((2, 8, 8), (3, 12, 10), (4, 9, 16), (2, 14, 11), (5, 10, 13), (3, 16, 12)):
        out = f(torch.randn(batch, 2, height, width).contiguous(memory_format=torch.channels_last))
        yield out, torch.autograd.grad(out.square().sum(), model[0].weight), dict(model.named_buffers())


@case
def a_failed_check_takes_back_a_small_write_to_a_large_buffer(jit):
    def program(cache, position, x):
        cache.index_add_(0, position, x)
        cache[3, :2] += 1
        cache.index_put_((position + 1,), x, accumulate=True)
        cache.scatter_add_(0, position[:, None], x)
        return cache.sum() if x.sum() > 0 else cache.amax()

    f, cache = jit(program), torch.zeros(200, 4)
    for step, sign in enumerate((1, 1, -1, 1, -1)):
        yield f(cache, torch.tensor([step]), torch.rand(1, 4) * sign), cache


@case
def a_schedule_changes_the_learning_rate_and_the_betas(jit):
    weight = nn.Parameter(torch.randn(3))
    optimizer = torch.optim.AdamW([weight])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    step = jit(lambda: optimizer.step())
    for _ in range(10):
        weight.grad = torch.randn(3)
        step()
        schedule.step()
        yield weight, optimizer.param_groups[0]["betas"]


@case
def numbers_in_tuples_keep_changing(jit):
    f = jit(lambda x, size: (x.new_ones(size[:2]) * x * size[-1], size, len(size), divmod(size[0], 3)))
    for kind in (tuple, torch.Size):
        for size in ((2, 4), (3, 4), (5, 4), (7, 4), (6, 4), (8, 4), (6, 5), (9, 7), (4, 3), (3, 6), (3, 6, 2)):
            yield f(torch.randn(()), kind(size))
    yield f(torch.randn(()), [3, 6]), raised(lambda: f(torch.randn(()), (3,) * 0))


@case
def a_distribution_has_a_changing_scale(jit):
    f = jit(lambda x, scale: torch.distributions.Normal(x, scale).log_prob(x * 2))
    for step in range(1, 6):
        yield f(torch.randn(3), 1 / step)
    yield raised(lambda: f(torch.randn(3), -1.0))


@case
def an_index_that_was_in_range_no_longer_is(jit):
    f = jit(lambda x, n: (x[n] * 2, x.select(0, -n) + 1, x[4].sin()))
    for size, n in ((6, 2), (7, 3), (8, 4), (9, 5), (6, 6), (4, 2), (8, 3)):
        x = torch.arange(20.0)[5 : 5 + size]  # with memory on both sides, a read out of range would go unnoticed
        yield raised(lambda: f(x, n))


@case
def a_changing_argument_is_its_default(jit):
    size, scale = (2, 3), 0.5
    f = jit(lambda x, a=size, b=scale: x * a[0] * b + (a is size) + 2 * (b is scale))
    for args in (((3, 3), 0.1), ((4, 3), 0.2), (size, scale), ((4, 3), 0.2), (size, scale), ((3, 3), 0.1)):
        yield f(torch.ones(2), *args)
