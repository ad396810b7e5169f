"""Executors like those that users write, and ways to make them fail."""

from collections import Counter

import torch

import jitcore
from jitcore import Executor


def claiming(op, run, **options):
    """An executor that counts the calls of its functions in `calls`."""
    executor = Executor("mine")
    executor.calls = Counter()

    def counted(*args, **kwargs):
        executor.calls["run"] += 1
        return run(*args, **kwargs)

    executor.claim(op, counted, **options)
    return executor


def tracked(*shape):
    return torch.randn(shape, requires_grad=True)


def softmax(x, dim):
    return (weights := (x - x.amax(dim, keepdim=True)).exp()) / weights.sum(dim, keepdim=True)


def softmax_backward(grad, x, dim):
    y = softmax(x, dim)
    return y * (grad - (grad * y).sum(dim, keepdim=True))


def interpret(region, *inputs):
    """A region run with nothing but what docs/extending.md describes."""
    values = dict(zip(region.inputs, inputs))
    for node in region.nodes:
        result = node.op.fn(*(values[arg] if isinstance(arg, jitcore.Proxy) else arg for arg in node.args))
        for out in node.outputs:
            same = result.stride() == out.strides
            values[out] = result if same else result.new_empty_strided(out.shape, out.strides).copy_(result)
    return [values[out] for out in region.outputs]


class Regions(Executor):
    name = "mine"

    def __init__(self, damage=lambda result, inputs: result):
        self.damage, self.calls = damage, Counter()

    def translate(self, kernel):
        def run(*inputs):
            self.calls["run"] += 1
            return [self.damage(result, inputs) for result in interpret(kernel.region, *inputs)]

        return run


def from_call(number, damage):
    count = iter(range(1, 100))
    return lambda result, inputs: damage(result, inputs) if next(count) >= number else result


def fail(result, inputs):
    raise RuntimeError("launch failed")
