"""A hot loop of short segments is linked into one function, which tests its invariant guards only when it has to."""

import os
import sys
import traceback
from unittest import mock

import pytest
import torch
from torch import nn

from jitcore import cache_info, jit
from jitcore.runtime import segments

FLAGS = torch.tensor([1, 0, 1, 1, 0, 1])
scale = 1


@pytest.fixture(autouse=True)
def links_soon(monkeypatch):
    monkeypatch.setattr(segments, "HOT_RUNS", 2)


def set_scale(value):
    global scale
    scale = value


def routed(x, flags, layers):
    for number, layer in enumerate(layers):
        if flags[number] > 0:
            x = layer(x) + 1 if scale == 1 else layer(x) - 1
    return x


def make_layers():
    return [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in FLAGS]


def linked(program, *args):
    """Return `program` jitted, after enough calls that its loop is linked."""
    f = jit(program, executors=["torch"], strict=True)
    for _ in range(6):
        set_scale(1)
        f(torch.randn(2), *(arg() if callable(arg) else arg for arg in args))
    assert any(site.stretches for site in f._cache.root_site.subtree())
    return f


def assert_like_eager(f, *args):
    x, results = torch.randn(2), []
    for fn in (f, f, f.__wrapped__):
        set_scale(1)
        results.append(fn(x, *(arg() if callable(arg) else arg for arg in args)))
    torch.testing.assert_close(results[:2], [results[2]] * 2)


def test_a_round_takes_one_python_call_for_each_segment():
    layers = make_layers()
    f = linked(routed, FLAGS, layers)

    def calls(rounds):
        events, arguments = [], (torch.randn(2), torch.ones(6, dtype=torch.int64), layers[:rounds])
        for _ in range(4):
            f(*arguments)
        sys.setprofile(lambda frame, event, _: events.append(event))
        f(*arguments)
        sys.setprofile(None)
        return events.count("call")

    assert calls(6) - calls(4) == 2 * 2
    assert_like_eager(f, FLAGS, layers)


@pytest.mark.parametrize("change", ["hook", "forward", "layer", "name", "class"])
def test_each_round_guards_its_own_objects(change):
    layers = make_layers()
    f = linked(routed, FLAGS, layers)
    if change == "hook":
        layers[3][1].register_forward_hook(lambda module, args, out: out * 2)
    elif change == "forward":
        layers[3][0].forward = torch.sin
    elif change == "layer":
        layers[3][1] = nn.ReLU()
    elif change == "name":
        layers[3].add_module("last", nn.Sigmoid())
    with mock.patch.object(nn.Tanh, "forward", (lambda self, x: x.cos()) if change == "class" else nn.Tanh.forward):
        assert_like_eager(f, FLAGS, layers)


def test_an_iterator_may_change_a_global_between_rounds():
    layers = make_layers()

    def switching(at):
        return map(lambda n: set_scale(1 + (n >= at)) or layers[n], range(6))

    f = linked(routed, FLAGS, layers)
    assert_like_eager(f, FLAGS, lambda: switching(3))


def test_a_boundary_may_change_a_global_between_rounds():
    switch = torch.compiler.disable(lambda number, at: set_scale(1 + (number >= at)))

    def program(x, at):
        for number in range(6):
            switch(number, at)
            x = x.sin() if scale == 1 else x.cos()
            os.getpid()
        return x

    assert_like_eager(linked(program, 6), 3)


def test_a_finalizer_may_change_a_global_between_rounds():
    class Switch:
        def __init__(self, value):
            self.value = value

        def __del__(self):
            set_scale(self.value)

    def program(x, flags, switches):
        for number, _switch in enumerate(iter(switches.pop, None)):
            if flags[number] > 0:
                x = x.sin() if scale == 1 else x.cos()
        return x

    def switches(*values):
        return lambda: [None, *map(Switch, values)]

    assert_like_eager(linked(program, FLAGS, switches(1, 1, 1, 1, 1, 1)), FLAGS, switches(2, 2, 2, 2, 1, 1))


def test_a_patched_truth_test_may_change_a_global_between_rounds():
    layers, tests = make_layers(), []
    f, truth = linked(routed, FLAGS, layers), torch.Tensor.__bool__

    def counting(tensor):
        tests.append(None)
        set_scale(1 + (len(tests) % 6 in (4, 5, 0)))
        return truth(tensor)

    with mock.patch.object(torch.Tensor, "__bool__", counting):
        assert_like_eager(f, FLAGS, layers)


def test_a_patched_comparison_may_change_a_global_between_rounds():
    layers = make_layers()
    f, greater = linked(routed, FLAGS, layers), torch.Tensor.__gt__

    @torch.compiler.disable
    def switching(tensor, other):
        set_scale(1 + (tensor.storage_offset() >= 3))
        return greater(tensor, other)

    with mock.patch.object(torch.Tensor, "__gt__", switching):
        assert_like_eager(f, FLAGS, layers)


def test_an_error_of_a_linked_segment_names_the_line_and_leaves_the_blocks():
    def outer(x, flags, layers):
        with torch.no_grad():
            return routed(x, flags, layers)

    layers = make_layers()
    f = linked(outer, FLAGS, layers)
    layers[3][0].weight = nn.Parameter(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        f(torch.randn(2), FLAGS, layers)
    assert traceback.extract_tb(caught.tb)[-1].name == "routed" and caught.value.__context__ is None
    assert torch.is_grad_enabled()


def test_an_error_of_linked_glue_reaches_the_programs_handler():
    def program(x, flags, pairs):
        try:
            for number, _ in pairs:
                os.getpid()
                x = x + number
        except ValueError:
            return -x
        return x

    f = linked(program, FLAGS, [(1, 2)] * 6)
    assert_like_eager(f, FLAGS, [(1, 2), (1, 2), (1, 2, 3)])
    assert not cache_info(f).fallbacks


def test_dicts_that_a_segment_tells_apart_are_guarded_to_be_distinct():
    def program(x, first, second):
        os.getpid()
        x = x.sin() if first is second else x.cos()
        os.getpid()
        return x

    f, one = jit(program, strict=True), {}
    for pair in ((one, {}), (one, {}), (one, one), (one, one)):
        torch.testing.assert_close(f(x := torch.randn(2), *pair), program(x, *pair))
