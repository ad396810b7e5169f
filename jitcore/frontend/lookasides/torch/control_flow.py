"""The lookasides for `torch.cond` and `torch.while_loop`, and for the operators that stand for them in Dynamo's graphs.

Each becomes one opaque node with two bodies, so one recording serves both branches and any number of rounds.

The recorded call gets its result from the real function, which also raises eager's errors. The bodies are then recorded
on fake tensors, since a branch that is not taken may fail on these values, and must not draw random numbers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from jitcore import _torch
from jitcore._process import without_warnings
from jitcore._torch import flex, higher_order, symbolic
from jitcore.frontend import kinds
from jitcore.frontend.builder import ArgumentSnapshot
from jitcore.frontend.dynamic.numbers import distinct_copy
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch.tensors import call_opaque
from jitcore.ir import checks, traits
from jitcore.ir.control_flow import ControlFlow
from jitcore.ir.nesting import walk
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, leaves, storages_of


class _Body(NamedTuple):
    """What the recording of one function saw."""

    nodes: list[Node]
    outputs: tuple[Any, ...]  # the leaves of its result that are not None, as values and constants
    result: Any  # with fake tensors


class _Construct(NamedTuple):
    """One call of `cond` or `while_loop`."""

    name: str
    functions: tuple[Any, Any]
    predicate: Any  # None for a loop
    arguments: Any  # a tree; for a loop it is what the loop carries
    constants: Any = ()  # further arguments of a loop's functions, which stay the same in each round


@lookaside(torch.cond)
def _cond(rec: TensorContext, fn: Any, /, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    if not kinds.is_tensor(pred):  # torch then branches in plain Python
        return rec.enter(fn, pred, true_fn, false_fn, operands)
    return _record(rec, _Construct("cond", (true_fn, false_fn), pred, operands), fn, pred, true_fn, false_fn, operands)


@family(higher_order.is_cond)
def _cond_in_graph(rec: TensorContext, fn: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any, /) -> Any:
    if not kinds.is_tensor(pred):
        return rec.call(true_fn if rec.truth(pred) else false_fn, *operands)
    if rec.builder.transforms.is_open:  # Dynamo's branches read nothing but their arguments
        return call_opaque(rec, fn, pred, true_fn, false_fn, operands)
    return _record(rec, _Construct("cond", (true_fn, false_fn), pred, operands), fn, pred, true_fn, false_fn, operands)


@lookaside(torch.while_loop)
def _while_loop(rec: TensorContext, fn: Any, /, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    loop = _Construct("while_loop", (cond_fn, body_fn), None, carried_inputs)
    return _record(rec, loop, fn, cond_fn, body_fn, carried_inputs)


@family(higher_order.is_while_loop)
def _loop_in_graph(rec: TensorContext, fn: Any, test: Any, step: Any, carried: Any, others: Any, /, **more: Any) -> Any:
    if more:
        return rec.fall_back("its torch.while_loop writes to an older tensor", fn, test, step, carried, others, **more)
    return _record(rec, _Construct("while_loop", (test, step), None, carried, others), fn, test, step, carried, others)


@lookaside(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
def _is_compiling(rec: TensorContext, fn: Any, /) -> bool:
    """Say yes in the functions of a `cond`, a loop or attention, since even eager has Dynamo compile those.

    `flex_attention` is told so too, and then calls its operator itself and does not start Dynamo.
    """
    is_flex = bool(rec.frames) and flex.is_code_of(rec.frames[-1].function.__code__, "flex_attention")
    return rec.builder.is_in_branch or rec.flags.is_in_attention or is_flex or rec.enter(fn)


def _record(rec: TensorContext, construct: _Construct, fn: Any, /, *args: Any) -> Any:
    """Record the call `fn(*args)`, which `construct` describes, and return its result."""
    builder, title = rec.builder, f"torch.{construct.name}"
    if builder.transforms.is_open or rec.pure:
        return rec.fall_back(f"it calls {title} in {'a backward' if rec.pure else 'a torch.func transform'}", fn, *args)
    has_values = not builder.is_in_branch and not rec.dry
    try:
        result = rec.native(fn, *args) if has_values else None
    except Exception:
        if rec.may_catch():
            rec.stop(f"its {title} raises")
        raise
    try:
        subject, carried, bodies = _record_bodies(rec, construct)
    except Exception as error:
        rec.stop(f"a function of its {title} cannot run without the values of its tensors: {type(error).__name__}")
        if not has_values:
            raise
        return result
    if not has_values:
        result = _example_result(rec, construct, bodies)
    return result if rec.fallback else _append_node(rec, construct, subject, carried, bodies, result)


# Recording the bodies


def _record_bodies(rec: TensorContext, construct: _Construct) -> tuple[Any, tuple[Value, ...], list[_Body]]:
    """Return the node's first argument, the bodies' own values for what a loop carries, and the two bodies."""
    builder, is_loop = rec.builder, construct.predicate is None
    given, structure = rec.call(higher_order.flatten, rec.call(tuple, construct.arguments))
    subject = builder.symbolic(tuple(given) if is_loop else construct.predicate)
    with _on_fake_tensors(rec):
        if is_loop:
            given = [_carried(rec, each) for each in given]
        carried = tuple(map(builder.known, given)) if is_loop else ()
        arguments = (*rec.call(higher_order.unflatten, given, structure), *construct.constants)
        bodies = [_record_body(rec, construct.name, function, arguments) for function in construct.functions]
    if is_loop:
        bodies[0] = _returning_its_test(bodies[0])
        if any(value not in (builder.known(each) for each in given) for value in carried):
            rec.stop("its torch.while_loop needs the value of a number that it carries")
    return subject, carried, [_with_checks_in_place(rec, body, carried) for body in bodies]


@contextmanager
def _on_fake_tensors(rec: TensorContext) -> Iterator[None]:
    """Have each op in the block give fake tensors, and leave the real ones and the state of torch as they are."""
    builder = rec.builder
    if builder.is_in_branch:
        yield
        return
    mode, fakes = higher_order.fake_mode_for_real_tensors(), list[Any]()

    def around(arguments: Any) -> AbstractContextManager[Any]:
        for tensor in (leaf for leaf in leaves(arguments) if type(leaf) in (torch.Tensor, torch.nn.Parameter)):
            fakes.append(mode.from_tensor(tensor))  # the fake views of `tensor` will be in this one's storage
            builder.values.share_storage(fakes[-1], tensor)
        return _without_cast_cache() if torch.is_autocast_cache_enabled() else nullcontext()

    before = builder.around, builder.is_in_function
    builder.around, builder.is_in_function, builder.is_in_branch = around, True, True
    try:
        with (
            without_warnings(symbolic.FAKE_TENSOR_LOGGER),
            _torch.without_saved_tensor_hooks(),
            mode,
            higher_order.MadeUpValues(),
        ):
            yield
    finally:
        (builder.around, builder.is_in_function), builder.is_in_branch = before, False


def _without_cast_cache() -> ExitStack:
    """Return a context in which autocast does not keep the fake cast of a real weight."""
    stack = ExitStack()
    stack.callback(torch.set_autocast_cache_enabled, True)
    torch.set_autocast_cache_enabled(False)
    return stack


def _carried(rec: TensorContext, initial: Any) -> Any:
    """Return a fake tensor or a run-time number that stands for one thing which a loop carries, in any round."""
    builder = rec.builder
    if kinds.is_tensor(initial):
        own = _like(initial).requires_grad_(initial.requires_grad)
    elif type(initial) is not int or (own := distinct_copy(initial)) is None:
        rec.stop(f"its torch.while_loop carries {kinds.describe(initial)}")
        return initial
    value = builder.values.define(own)
    if kinds.is_tensor(initial) and initial in rec.dynamic:
        rec.dynamic.values[value] = rec.dynamic.values[builder.known(initial)]
    return own


def _like(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _record_body(rec: TensorContext, name: str, function: Any, arguments: tuple[Any, ...]) -> _Body:
    builder, effects = rec.builder, len(rec.effects.log)
    outer, builder.nodes = builder.nodes, []
    try:
        result = rec.call(function, *arguments)
        outputs = builder.symbolic(
            tuple(each for each in rec.call(higher_order.flatten, result)[0] if each is not None)
        )
        if problem := "has side effects" if len(rec.effects.log) > effects else problem_with(builder.nodes):
            rec.stop(f"a function of its torch.{name} {problem}")
    finally:
        nodes, builder.nodes = builder.nodes, outer
    return _Body(nodes, outputs, result)


def problem_with(nodes: list[Node], writable: tuple[Value, ...] = ()) -> str | None:
    """Return a clause that says why some nodes cannot be a body that may run any number of times, or None."""
    older = storages_of(free_values(nodes)) - storages_of(writable)
    if not older.isdisjoint(storages_of(proxy for node in nodes for proxy in node.writes)):
        return "writes to an older tensor"
    if any(node.in_transform for node in nodes):
        return "uses a torch.func transform"
    if any(isinstance(value, Proxy) and value.wrapping for node in nodes for value in (*node.inputs, *node.outputs)):
        return "uses a tensor subclass"
    for node in nodes:
        builds_objects = node.observed is None and node.op.kind is Kind.OPAQUE and node.op.fn not in checks.TESTS
        if builds_objects or node.op is checks.CHECK_RAISES or (node.observed and node.observed.communicates):
            return f"runs what a trace cannot repeat on other values (at {node.location})"
    return None


def _returning_its_test(test: _Body) -> _Body:
    """Return the test of a loop with its last comparison as its result, if the recorder has made a check of that."""
    last = test.nodes[-1] if test.nodes else None
    if last and last.op.fn is checks.check and type(test.result) is bool and last.args[1] is test.result:
        return _Body(test.nodes[:-1], last.args[:1], test.result)
    return test


def _with_checks_in_place(rec: TensorContext, body: _Body, carried: tuple[Value, ...]) -> _Body:
    """Return a body with a check of each layout that may depend on a number, and without the checks of older numbers.

    Those go ahead of the node, since the rest of the call relies on them even if the body does not run.
    """
    own, nodes = {*carried, *(out for node in body.nodes for out in node.outputs)}, []
    for node in body.nodes:
        if node.op.fn is checks.check and own.isdisjoint(node.inputs):
            rec.builder.nodes.append(node)
            continue
        nodes.append(node)
        for out in node.outputs if _may_take_sizes(node) else ():
            if isinstance(out, Proxy) and out not in rec.dynamic.values:
                nodes.append(Node(checks.CHECK_LAYOUT, (out, out.dtype, *out.layout, out.name), location=node.location))
    return body._replace(nodes=nodes)


def _may_take_sizes(node: Node) -> bool:
    """Return whether a node takes a run-time number, or a tensor that it may read as one, which may decide a size."""
    takes_scalars = any(isinstance(value, Proxy) and value.numel == 1 for value in node.inputs)
    return (node.op.kind is Kind.OPAQUE or takes_scalars) and not traits.has(node, Trait.POINTWISE)


# The node


def _example_result(rec: TensorContext, construct: _Construct, bodies: list[_Body]) -> Any:
    """Return a result for a call that is not made, because it is in another body or because this is a dry run."""
    first, second = (higher_order.flatten(body.result) for body in bodies)
    shapes = ([each.shape for each in found if kinds.is_tensor(each)] for found, _ in (first, second))
    if construct.predicate is not None and next(shapes) != next(shapes):
        rec.stop("the branches of its torch.cond give different sizes, and it cannot tell which one runs")
    found, structure = second

    def example(each: Any) -> Any:
        return _like(each).zero_().requires_grad_(each.requires_grad).clone() if kinds.is_tensor(each) else each

    return higher_order.unflatten([*map(example, found)], structure)


def _reads_a_value(node: Node) -> bool:
    gives_numbers = any(not isinstance(out, Proxy) for out in node.outputs)
    return node.op.kind is Kind.OPAQUE and gives_numbers and any(isinstance(value, Proxy) for value in node.inputs)


def _append_node(
    rec: TensorContext, construct: _Construct, subject: Any, carried: Any, bodies: list[_Body], result: Any
) -> Any:
    """Append the node for a call whose bodies have been recorded, and return the result that the program gets."""
    builder, names, is_loop = rec.builder, rec.builder.names, construct.predicate is None
    free = dict.fromkeys(value for body in bodies for value in free_values(body.nodes, body.outputs))
    tensors = tuple(value for value in free if isinstance(value, Proxy) and value not in carried)
    numbers = tuple(value for value in free if not isinstance(value, Proxy) and value not in carried)
    inputs, mode = (*numbers, *carried, *tensors), builder.mode()
    first, second = (
        Trace(names.fresh(f"{construct.name}_{role}"), inputs, body.nodes, body.outputs, names, ambient=mode)
        for role, body in zip(("test", "step") if is_loop else ("true", "false"), bodies)
    )
    op = Op(names.fresh(construct.name), ControlFlow((first, second), is_loop), Kind.OPAQUE, bodies=(first, second))
    node = Node(op, (subject, tensors, numbers), note="torch chooses which of its bodies run")
    alive = (reference() for reference, value in builder.table.values() if value in node.inputs)
    snapshot = ArgumentSnapshot(builder, [*filter(kinds.is_tensor, alive)])
    if mode.grad and snapshot.tracked and any(map(_reads_a_value, walk([*first.nodes, *second.nodes]))):
        # Torch derives the backward by tracing the bodies, and only Dynamo's form of them can take an unknown number.
        rec.stop(f"its torch.{construct.name} needs gradients, and reads the value of a tensor")
        return result
    found, structure = higher_order.flatten(result)
    captured = iter(builder.finish(node, snapshot, tuple(each for each in found if each is not None)))
    return higher_order.unflatten([None if each is None else next(captured) for each in found], structure)
