"""Lowers one run of source nodes to a fragment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import autograd
from jitcore.fake_tracing.tracer import Tracer, Unlowerable
from jitcore.ir import gradients, modes
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Kind, Mode, Node, Trace, free_values
from jitcore.ir.values import Proxy, Value, plain_of
from jitcore.ir.wrapping import is_portable
from jitcore.lowering.escapes import Escapes, find_escapes
from jitcore.lowering.numbers import Numbers, without_numbers
from jitcore.lowering.replay import Replay
from jitcore.lowering.tape import GradientTape

# Each output that requires grad gets an autograd node in Python, which takes as long as a few of torch's ops do.
_MANY_OUTPUTS, _OPS_FOR_AN_OUTPUT = 64, 4


@dataclass(eq=False)
class Fragment:
    """A run of source nodes between opaque nodes, lowered to one ATen trace.

    The inputs of `source` and the `outputs` may be wrapper subclasses. `forward` has only the plain tensors in them.
    """

    source: Trace  # the source nodes as a trace that returns the differentiable outputs, to run again in eager
    forward: Trace  # the ATen ops; its `saved` values are the residuals of `tape.derivative`
    outputs: tuple[Proxy, ...]
    tape: GradientTape | None  # None if no output requires grad
    views: list[Node]  # the source nodes that run again after the fragment, to make the views that escape it
    version_bumped: tuple[Proxy, ...]  # the inputs whose version eager would bump
    mode: Mode  # the mode of the first source node
    backward_sources: dict[Any, Trace]  # for the call of each autograd.Function, the source trace of its backward
    # If it holds a backward: the outputs whose history that has freed, and the guards of its autograd.Functions.
    spent: tuple[Proxy, ...] = ()
    guards: tuple[Callable[[], Any], ...] = ()

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols whose values the fragment's backward passes may need."""
        return self.source.symbols


def lower_fragment(trace: Trace, span: list[Node], used_later: Callable[[Proxy], bool], numbers: Numbers) -> Fragment:
    """Lower `span`, a run of the nodes of `trace`, or raise Unlowerable.

    `used_later` tells whether anything after the span uses a proxy.
    """
    nodes = [node for node in span if node.op.kind is not Kind.NUMBER]
    inputs, (outputs, views) = _boundary(nodes, used_later)
    tracked = _tracked(nodes)
    replay = Replay(Tracer(trace.names, numbers.symbols), numbers, set(views))
    _replay_forward(replay, span, inputs, tracked)
    if not all(is_portable(m.wrapping) for proxy in (*inputs, *outputs) for m in proxy.family if m.wrapping):
        raise Unlowerable("a wrapper whose context holds tensors enters or leaves it")
    forward = Trace("forward", plain_of(inputs), replay.tracer.nodes, plain_of(outputs), trace.names, "lower")
    version_bumped = tuple(proxy for proxy in inputs if _torch.version(replay.fakes[proxy]))
    differentiable = _differentiable(replay, outputs)
    spent = _spent(replay, differentiable)
    differentiable = tuple(proxy for proxy in differentiable if proxy not in spent)
    _check_histories(replay, nodes, differentiable, spent)
    guards = tuple(replay.backward_guards)
    if len(differentiable) >= _MANY_OUTPUTS and len(nodes) <= _OPS_FOR_AN_OUTPUT * len(differentiable):
        raise Unlowerable(
            "so many results need gradients that torch's own autograd nodes are faster", layout_known=True
        )
    tape = None
    if differentiable:
        tape = GradientTape(replay, [proxy for proxy in inputs if proxy in tracked], differentiable)
        forward.saved = tape.derivative.residuals
    source = Trace("fragment", inputs, nodes, differentiable, trace.names, ambient=trace.ambient)
    assert nodes[0].mode
    return Fragment(
        source, forward, outputs, tape, views, version_bumped, nodes[0].mode, replay.backward_traces, spent, guards
    )


def _check_histories(replay: Replay, nodes: list[Node], intact: tuple[Proxy, ...], spent: tuple[Proxy, ...]) -> None:
    """Raise if a backward in the fragment leaves an output with a history that the fragment cannot give it."""
    if backward := next(filter(gradients.is_backward, nodes), None):
        if intact:
            raise Unlowerable("a result of its forward may still be differentiated", backward)
    elif not _are_cut_off(replay, spent):
        freeing = (node for node in nodes if node.op.fn is torch.autograd.grad and not node.kwargs["retain_graph"])
        raise Unlowerable("it frees a part of the history of a result", next(freeing, None), layout_known=True)


def _spent(replay: Replay, outputs: tuple[Proxy, ...]) -> tuple[Proxy, ...]:
    """Return the outputs from which a backward would come to a step that has freed its saved tensors."""
    if not replay.spent:
        return ()
    fakes, spent = [replay.fakes[output] for output in outputs], set(replay.spent)
    for step in autograd.steps_behind(fakes):
        if any(parent in spent for parent, _ in step.next_functions):
            spent.add(step)
    return tuple(output for output, fake in zip(outputs, fakes) if fake.grad_fn in spent)


def _are_cut_off(replay: Replay, outputs: tuple[Proxy, ...]) -> bool:
    """Return whether every path from these outputs to a leaf passes a step that has freed its saved tensors."""
    fakes, intact = [replay.fakes[output] for output in outputs], set[Any]()
    for step in autograd.steps_behind(fakes):
        leads_on = autograd.is_accumulator(step) or any(parent in intact for parent, _ in step.next_functions)
        if leads_on and step not in replay.spent:
            intact.add(step)
    return not any(fake.grad_fn in intact for fake in fakes)


def _on_tensors(node: Node) -> Node:
    """Return a node without the run-time numbers that it takes and gives, which `Numbers` resolves separately."""
    if not any(type(value) is Value for value in (*node.inputs, *node.outputs)):
        return node
    args, kwargs, result = without_numbers((node.args, node.kwargs, node.result))
    return replace(node, args=args, kwargs=kwargs, result=result)


def _boundary(nodes: list[Node], used_later: Callable[[Proxy], bool]) -> tuple[tuple[Proxy, ...], Escapes]:
    """Return the tensors that enter a run of nodes, and what escapes from it."""
    originals = {_on_tensors(node): node for node in nodes}
    inputs = free_values(originals)
    try:
        outputs, views = find_escapes([*originals], inputs, used_later)
    except Unlowerable as error:
        error.node = error.node and originals[error.node]
        raise
    return inputs, Escapes(outputs, [originals[view] for view in views])


def _tracked(nodes: list[Node]) -> dict[Proxy, bool]:
    """Return the arguments of some nodes that required grad, and whether each was a leaf when it first did so."""
    observations = (node.observed for node in reversed(nodes) if node.observed)
    return {proxy: is_leaf for observed in observations for proxy, is_leaf in observed.tracked.items()}


def _replay_forward(replay: Replay, span: list[Node], inputs: tuple[Proxy, ...], tracked: dict[Proxy, bool]) -> None:
    """Make a fake tensor for each input, and replay the span on those under autograd."""
    tracer = replay.tracer
    caches_casts = any(node.op.kind is not Kind.NUMBER and node.mode and node.mode.casts is not None for node in span)
    with modes.mode(inference=False, grad=True):
        for proxy in inputs:
            fake = replay.fakes[proxy] = tracer.placeholder(proxy).requires_grad_(proxy in tracked)
            # Autocast caches the casts of leaves only, so an input that was not a leaf must not be one here.
            if caches_casts and not tracked.get(proxy, True):
                replay.fakes[proxy] = fake.as_strided(fake.shape, fake.stride(), fake.storage_offset())
                tracer.bind(replay.fakes[proxy], proxy)
        replay.inputs = [replay.fakes[proxy] for proxy in inputs]
        replay.leaves = {id(replay.fakes[proxy]) for proxy in inputs if tracked.get(proxy)}
        grad_fns = [replay.fakes[proxy].grad_fn for proxy in inputs]
        try:
            with tracer.active():
                replay.run(span)
        finally:
            if caches_casts:
                torch.clear_autocast_cache()
    if any(replay.fakes[proxy].grad_fn is not grad_fn for proxy, grad_fn in zip(inputs, grad_fns)):
        raise Unlowerable("it rewrites the history of an older tensor", layout_known=True)


def _differentiable(replay: Replay, outputs: tuple[Proxy, ...]) -> tuple[Proxy, ...]:
    """Return the outputs that require grad. Each must have a `grad_fn`, for the fragment's node to take its place."""
    found = tuple(proxy for proxy in outputs if replay.fakes[proxy].requires_grad)
    if any(replay.fakes[proxy].grad_fn is None for proxy in found):
        raise Unlowerable("it returns a view made without grad of a tensor that has a history", layout_known=True)
    return found
