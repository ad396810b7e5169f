"""Lowering and compiling leave the recorded source trace unchanged, so that it can be compiled again."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE

import jitcore
from jitcore.executors.selection import Selection
from jitcore.frontend import Recorder, ShapeProfile
from jitcore.ir import checks
from jitcore.ir.trace import Kind, Node
from jitcore.ir.values import Names
from jitcore.lowering import Fragment, lower
from jitcore.options import Options
from jitcore.runtime.compiling import compile_trace


class Lowerable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x) * x.shape[0]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = torch.ones(3, device=x.device).sum().item()
        return Lowerable.apply(x) * ctx.scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale


PROGRAMS = {
    "dynamic sizes": lambda x: x[1:].t().reshape(-1).sin() / x.shape[0] ** 0.5,
    "opaque node": lambda x: x.sin().masked_select(x > 0).cos(),
    "restart": lambda x: torch.linspace(0, 1, x.shape[0], device=x.device)[:, None] * x,
    "lowered function": lambda x: Lowerable.apply(x.sin()).exp(),
    "opaque function": lambda x: Opaque.apply(x.sin()).exp(),
    "claimed call": lambda x: F.silu(x.sin()) + Lowerable.apply(x),
}


def record(name, dynamic=None):
    """Return the source trace of a program, after enough calls for its changing size to count as volatile."""
    profile = ShapeProfile(dynamic)
    for rows in (3, 5, 7, 9):
        recorder = Recorder(strict=True, profile=profile)
        x = torch.randn(rows, 4, device=DEVICE, requires_grad=True)
        trace = recorder.finish(recorder.run(PROGRAMS[name], (x,), {})).trace
        recorder.release()
    assert bool(trace.dynamic_values) == (dynamic is not False)
    return trace


def snapshot(item, seen):
    """Return the identity and contents of everything that a trace holds, down to its allocator of names."""
    if isinstance(item, (tuple, list, set, frozenset, dict)):
        return [snapshot(part, seen) for part in (item.items() if isinstance(item, dict) else item)]
    if isinstance(item, Names):
        return snapshot(vars(item), seen)
    if isinstance(item, type) or not dataclasses.is_dataclass(item):
        return repr(item)
    if id(item) in seen:
        return id(item)
    seen[id(item)] = item
    return id(item), [snapshot(getattr(item, field.name), seen) for field in dataclasses.fields(item)]


def compiled(source):
    executor = jitcore.Executor("mine")
    executor.claim(F.silu, lambda x, inplace=False: x * x.sigmoid())
    executors = Selection(Options(executors=(executor,)))
    return compile_trace(source, executors, ())


def print_lowered(source):
    lowered = lower(source)
    parts = [(part.source, part.forward) if isinstance(part, Fragment) else (part, part.note) for part in lowered.parts]
    return repr((lowered.source, parts))


def print_compiled(source):
    compilation = compiled(source)
    return repr((compilation.guards, compilation.forward_traces, compilation.backward_traces()))


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("show", [print_lowered, print_compiled])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_source_trace_is_unchanged_and_gives_the_same_result_again(name, show, dynamic):
    source, kept_alive = record(name, dynamic), {}
    before = snapshot(source, kept_alive)
    first = show(source)
    assert snapshot(source, {}) == before
    show(dataclasses.replace(source, frozen=True))
    assert show(source) == first
    assert snapshot(source, {}) == before


def test_the_returned_source_has_symbolic_sizes_and_notes():
    source = record("opaque node")
    lowered = lower(source)
    assert source.inputs[0].shape == (9, 4) and str(lowered.source.inputs[0].shape) == "(s0, 4)"
    assert [node.note for node in lowered.source.nodes if node.note] == ["the sizes of its results depend on values"]


def test_a_node_that_specializes_a_volatile_size_is_opaque_in_the_next_attempt():
    (node,) = (part for part in lower(record("restart")).parts if isinstance(part, Node) and part.note)
    assert node.op.kind is Kind.OPAQUE and node.note == "it needs the value of a size or number that changes"


def test_an_opaque_function_runs_and_shows_the_body_with_checks():
    lowered = lower(record("opaque function", dynamic=False))
    (shown,) = (node for node in lowered.source.nodes if node.op.bodies)
    (run,) = (part for part in lowered.parts if isinstance(part, Node) and part.op.bodies)
    assert shown.op.bodies[0] is run.op.bodies[0] is run.op.fn.forward
    assert any(node.op is checks.CHECK_LAYOUT for node in run.op.fn.forward.nodes)


def test_the_compiled_source_shows_a_claimed_call_as_it_was_recorded():
    compilation = compiled(record("claimed call"))
    assert any(node.op.fn is F.silu for node in compilation.source.nodes)
    assert sum(node.op.name.startswith("mine_") for node in compilation.executed.nodes) == 2
