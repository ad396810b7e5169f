"""A checkpoint's backward calls its function again, which then sees the variables as they are by that time."""

import gc
import os
import warnings
import weakref
from types import SimpleNamespace

import oracle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jitcore import FallbackWarning, TraceError, cache_info, jit

SCALE = 2.0


def late_binding(x, reentrant):
    for scale in (2.0, 3.0):
        x = checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=reentrant)
    return x


def a_tensor(x, reentrant):
    weight = x.detach() * 2
    y = checkpoint(lambda x: (x * weight).sin(), x, use_reentrant=reentrant)
    weight = weight + 1
    return y


def an_attribute(x, reentrant):
    state = SimpleNamespace(scale=2.0)
    y = checkpoint(lambda x: (x * state.scale).sin(), x, use_reentrant=reentrant)
    state.scale = 3.0
    return y


def the_end_of_a_list(x, reentrant):
    scales = [2.0]
    y = checkpoint(lambda x: (x * scales[-1]).sin(), x, use_reentrant=reentrant)
    scales.append(3.0)
    return y


def a_whole_list(x, reentrant):
    scales = [2.0]
    y = checkpoint(lambda x: (x * sum(scales)).sin(), x, use_reentrant=reentrant)
    scales[0] = 3.0
    return y


def a_length(x, reentrant):
    seen = {0: 0}
    y = checkpoint(lambda x: (x * len(seen)).sin(), x, use_reentrant=reentrant)
    seen[1] = 0
    return y


def numbers_that_are_equal_at_first(x, reentrant):
    scale = x.new_ones(()).item()
    y = checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=reentrant)
    scale = x.new_tensor(float(len(x))).item()
    return y


def restored_after_a_backward(x, reentrant):
    scale = 2.0
    y = checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=reentrant)
    scale = 3.0
    y.sum().backward()
    scale = 2.0
    return x * 1


def nested(x, reentrant):
    return checkpoint(late_binding, x, reentrant, use_reentrant=False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        late_binding,
        a_tensor,
        an_attribute,
        the_end_of_a_list,
        a_whole_list,
        a_length,
        numbers_that_are_equal_at_first,
        restored_after_a_backward,
        nested,
    ],
)
def test_a_variable_that_the_call_rebinds_gives_eagers_gradient(fn, reentrant):
    def program(jit):
        f = jit(fn)
        for size in (1, 1, 1, 2, 2, 2):
            f(x := torch.randn(size, requires_grad=True), reentrant).sum().backward()
            yield x.grad

    oracle.check(program, may_fall_back=True)


def test_strict_names_the_cause():
    f = jit(late_binding, strict=True)
    with pytest.raises(TraceError, match="a variable that is rebound before the backward"):
        for _ in range(2):
            f(torch.randn(2, requires_grad=True), False)


def test_a_variable_that_is_rebound_after_the_backward_costs_nothing():
    def step(x):
        for scale in (2.0, 3.0):
            checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=False).sum().backward()

    def program(jit):
        f = jit(step)
        for _ in range(3):
            f(x := torch.randn(2, requires_grad=True))
            yield x.grad

    oracle.check(program)


def with_a_cell():
    scale = 2.0

    def rebind(value):
        nonlocal scale
        scale = value

    return (lambda x: checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=False).cos()), rebind


def with_a_global():
    return (lambda x: checkpoint(lambda x: (x * SCALE).sin(), x, use_reentrant=False)), (
        lambda value: globals().update(SCALE=value)
    )


def with_a_module():
    class Scaled(nn.Module):
        def forward(self, x):
            return (x * self.scale).sin()

    block = Scaled()
    return (lambda x: checkpoint(block, x, use_reentrant=False)), (lambda value: setattr(block, "scale", value))


def with_a_class():
    class Settings:
        scale = 2.0

    return (lambda x: checkpoint(lambda x: (x * Settings.scale).sin(), x, use_reentrant=False)), (
        lambda value: setattr(Settings, "scale", value)
    )


def with_a_whole_dict():
    scales = {}
    return (lambda x: checkpoint(lambda x: (x * sum(scales.values())).sin(), x, use_reentrant=False)), (
        lambda value: scales.update(first=value)
    )


def with_a_module_of_torch():
    block = nn.Sequential(nn.Threshold(5.0, 1.0), nn.Softplus())
    return (lambda x: checkpoint(lambda x: block(x) * x, x, use_reentrant=False)), (
        lambda value: setattr(block[0], "value", value)
    )


@pytest.mark.parametrize(
    "make", [with_a_cell, with_a_global, with_a_module, with_a_class, with_a_whole_dict, with_a_module_of_torch]
)
def test_a_variable_that_the_caller_rebinds_raises_once(make):
    fn, rebind = make()

    def gradient(f, before_backward):
        rebind(2.0)
        y = f(x := torch.ones(2, requires_grad=True))
        rebind(before_backward)
        y.sum().backward()
        return x.grad

    f = jit(fn)
    for _ in range(3):
        torch.testing.assert_close(gradient(f, float("2")), gradient(fn, 2.0))
    assert cache_info(f) == (2, 1, 0)
    with pytest.raises(RuntimeError, match=r"test_recomputation.py:\d+ reads a variable that has been rebound"):
        gradient(f, 3.0)
    with pytest.warns(FallbackWarning, match="rebound before the backward"):
        for _ in range(3):
            torch.testing.assert_close(gradient(f, 3.0), gradient(fn, 3.0))


def test_leaving_training_mode_before_the_backward_raises():
    block = nn.Dropout()
    f = jit(lambda x: checkpoint(lambda x: block(x).sin(), x, use_reentrant=False), strict=True)
    for _ in range(2):
        y = f(torch.ones(2, requires_grad=True))
    block.eval()
    with pytest.raises(RuntimeError, match="has been rebound"):
        y.sum().backward()


def test_a_reentrant_checkpoint_sees_what_the_caller_rebinds():
    def program(jit):
        f = jit(lambda x: checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=True))
        for _ in range(3):
            scale = 2.0
            y = f(x := torch.randn(2, requires_grad=True))
            scale = 3.0
            y.sum().backward()
            yield x.grad

    oracle.check(program)


def test_a_variable_that_a_later_segment_rebinds_is_never_silently_wrong():
    def fn(x):
        scale = 2.0
        y = checkpoint(lambda x: (x * scale).sin(), x, use_reentrant=False)
        os.getpid()
        scale = 3.0
        return y.cos()

    f, errors = jit(fn), 0
    fn(expected := torch.ones(2, requires_grad=True)).sum().backward()
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for _ in range(5):
            try:
                f(x := torch.ones(2, requires_grad=True)).sum().backward()
                torch.testing.assert_close(x.grad, expected.grad)
            except RuntimeError:
                errors += 1
    assert errors <= 1


def test_the_graph_lets_go_of_the_variables_after_its_backward():
    f = jit(lambda x, held: checkpoint(lambda x: (x * held.scale).sin(), x, use_reentrant=False), strict=True)
    for _ in range(3):
        held = SimpleNamespace(scale=2.0, other=torch.ones(1))
        y, reference = f(torch.ones(2, requires_grad=True), held), weakref.ref(held.other)
        y.sum().backward()
        del held
        gc.collect(0)
    assert reference() is None


def test_a_recording_does_not_keep_the_temporaries_of_a_checkpoint():
    references = []

    @torch.library.custom_op("recomputation_tests::live", mutates_args=())
    def live(x: torch.Tensor) -> torch.Tensor:
        """Count the earlier arguments that are still alive."""
        references.append(weakref.ref(x))
        return torch.tensor(sum(reference() is not None for reference in references[:-1]))

    def block(x):
        live(first := x.detach().sin())
        return torch.cat([first, x])

    f = jit(lambda x: live(checkpoint(block, x, use_reentrant=False).detach()), strict=True)
    assert f(torch.ones(2, requires_grad=True)) == 0
