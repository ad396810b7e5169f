"""An `autograd.Function` that keeps a named tuple or a frozen dataclass on its `ctx` is still lowered."""

from dataclasses import dataclass
from typing import NamedTuple

import oracle
import torch

import jitcore


class Slope(NamedTuple):
    value: float


@dataclass(frozen=True)
class Settings:
    gains: list


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope, settings):
        ctx.slope, ctx.held = slope, [settings]
        return x.sin() * slope.value

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope.value * ctx.held[0].gains[0], None, None


def training(calls):
    def program(jit):
        f = jit(lambda *args: Scaled.apply(*args).cos())
        for slope, settings in calls():
            x = torch.randn(4, requires_grad=True)
            yield (y := f(x, slope, settings)), torch.autograd.grad(y.sum(), x)

    return program


def test_lasting_settings_are_constants_whose_fields_the_backward_guards():
    def calls():
        slope, settings = Slope(2.0), Settings([3.0])
        for settings.gains[0] in (3.0, 3.0, 5.0, 5.0, 3.0):
            yield slope, settings

    (f,) = oracle.check(training(calls), "triton")
    forward, backward = oracle.kernels(f)
    assert len(forward) == len(backward) == 1 and jitcore.cache_info(f).misses == 1


def test_settings_that_are_made_for_each_call_do_not_keep_recording():
    made = [(Slope(2.0), Settings([float(n)])) for n in range(8)]
    (f,) = oracle.check(training(lambda: made))
    assert jitcore.cache_info(f).misses <= 3
