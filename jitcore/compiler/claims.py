"""Marks the calls that executors have claimed, so that they can still be found after lowering.

A claimed call is lowered like any other, backward included, so that its layouts and derivatives are torch's. A *marker*
op follows it, and takes the place of its results. The pass `claim` turns the marker into a call of the executor, which
leaves torch's own ops to `dead_code`. On real tensors, as in a double backward, the call is still torch's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.executors.custom.claimed import Claimed, ClaimedBySize, SiteFor
from jitcore.executors.custom.offers import Offers
from jitcore.executors.selection import Selection
from jitcore.ir import traits
from jitcore.ir.trace import Kind, Node, Trace, Variation, symbols_in
from jitcore.ir.values import Proxy, Value, leaves
from jitcore.lowering import Lowered
from jitcore.lowering.copying import with_body
from jitcore.passes.claim import ClaimedCall

_OPAQUE = "the call has to run under eager autograd"
_DRAWS = "the op draws random numbers"


@cache
def _library() -> torch.library.Library:
    """Register the marker op with torch, on first use. The cache keeps the registration alive."""
    library = torch.library.Library("jitcore", "FRAGMENT")
    library.define("claimed(Tensor[] inputs, Tensor[] replaced, int site, Scalar[] numbers) -> Tensor[]")
    torch.library.register_fake("jitcore::claimed", _fake_marker, lib=library)
    return library


def _fake_marker(inputs: list[Tensor], replaced: list[Tensor], site: int, numbers: list[Any]) -> list[Tensor]:
    return [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in replaced]


class ClaimMarkers:
    """The claimed calls of one compilation, and the markers that they leave.

    An op cannot take a Python object, so a marker refers to its call site by an index into a list that is kept here.
    """

    def __init__(self) -> None:
        self._sites: list[SiteFor] = []
        self._calls: list[_MarkedCall] = []

    def prepare(self, source: Trace, executors: Selection) -> Trace:
        """Return a copy of a source trace in which each claimed call leaves a marker when it is lowered."""
        return replace(source, nodes=[self._prepared(node, executors, source.dynamic_values) for node in source.nodes])

    def _prepared(self, node: Node, executors: Selection, dynamic_values: dict[Value, Variation]) -> Node:
        if node.op.bodies:
            return with_body(
                node, [self._prepared(inner, executors, dynamic_values) for inner in node.op.bodies[0].nodes]
            )
        claims = executors.claims(node.op.fn, lowered=False) if node.op.kind is Kind.SOURCE else []
        if not claims or not _can_be_offered(node, dynamic_values):
            return node
        if not (offers := Offers(node, claims, lambda number: dynamic_values[number].seen)).claims:
            return node
        self._calls.append(call := _MarkedCall(offers, self))
        # Lowering leaves a custom op that needs a gradient to eager, because nothing guards the op's own backward. If
        # the claim brings a backward, the node therefore stops standing for the op.
        if offers.has_backward and (qualified := _torch.operator_name(node.op.fn)):
            name = f"{qualified.replace('::', '_')}_claim{len(self._calls)}"
            return replace(node, op=replace(node.op, name=name, fn=call))
        return replace(node, op=replace(node.op, fn=call, stands_for=node.op.fn))

    def mark(
        self, site: SiteFor, inputs: Sequence[Tensor], replaced: Sequence[Tensor], numbers: Sequence[Any]
    ) -> list[Tensor]:
        """Call the marker op on fake tensors, and return the tensors that take the place of the `replaced` ones."""
        _library()
        self._sites.append(site)
        return torch.ops.jitcore.claimed.default(inputs, replaced, len(self._sites) - 1, numbers)

    def call_for(self, marker: Node) -> ClaimedCall:
        """Return the call of an executor that a marker stands for."""
        inputs, _, site, numbers = marker.args
        return _claimed_call(marker, self._sites[site], inputs, numbers)

    def report(self, lowered: Lowered, executors: Selection) -> None:
        """Warn of the claims that lowering could not honour. Warnings are silenced during lowering itself."""
        opaque = [part for part in lowered.parts if isinstance(part, Node)]
        opaque += [inner for node in opaque for body in node.op.bodies for inner in body.nodes]
        for call in self._calls:
            if call.draws:
                call.offers.refuse(_DRAWS)
        for node in opaque:
            claims = executors.claims(node.op.fn, lowered=True)
            if isinstance(node.op.fn, _MarkedCall):
                node.op.fn.offers.refuse(_OPAQUE)
            elif claims and all(isinstance(value, Proxy) for value in (*node.inputs, *node.outputs)):
                Offers(node, claims).refuse(_OPAQUE)


def unmarked(node: Node) -> Node:
    """Return a source node with the op that was recorded for it, if `ClaimMarkers.prepare` has replaced that op."""
    return replace(node, op=node.op.fn.offers.node.op) if isinstance(node.op.fn, _MarkedCall) else node


def offer(node: Node, executors: Selection) -> ClaimedCall | None:
    """Return the call of the executors that claim a lowered op, or None if none accepts it."""
    claims = executors.claims(node.op.fn, lowered=True)
    if not claims or not (offers := Offers(node, claims)).claims:
        return None
    if traits.draws(node.op.fn, node.args, node.kwargs):
        offers.refuse(_DRAWS)
        return None
    return _claimed_call(node, offers.forward, offers.tensors, offers.dynamic_numbers)


def _claimed_call(node: Node, site_for: SiteFor, inputs: Sequence[Proxy], numbers: Sequence[Any]) -> ClaimedCall:
    """Return the call that computes a node's outputs in an executor. It also takes any symbols that it depends on."""
    if symbols := symbols_in((), (inputs, node.outputs, numbers)):
        claimed: Claimed = ClaimedBySize(site_for, inputs, node.outputs, numbers)
    else:
        claimed = Claimed(site_for(inputs, numbers), inputs, node.outputs)
    return ClaimedCall(claimed, f"{claimed.executor}_{claimed.site.label.removeprefix('the ')}", (*inputs, *symbols))


def _can_be_offered(node: Node, dynamic_values: dict[Value, Variation]) -> bool:
    """Return whether a source node does some work, and takes and gives only plain tensors and dynamic numbers.

    A subclass gives an op a meaning of its own, so only the ATen ops that the subclass runs can be claimed.
    """
    # Where an op returns its argument, as dropout does in evaluation, there is nothing to run.
    if not node.writes and not all(isinstance(leaf, Proxy) for leaf in leaves(node.result)):
        return False
    return all(
        (not value.wrapping or value.wrapping.pending) if isinstance(value, Proxy) else value in dynamic_values
        for value in (*node.inputs, *node.outputs)
    )


class _DrawDetector(_torch.TorchDispatchMode):
    """A dispatch mode that notes whether any op under it draws random numbers."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= traits.draws(func, args, kwargs or {})
        return func(*args, **kwargs or {})


class _MarkedCall:
    """The function of a claimed source node. It calls torch's function, and during lowering it adds the markers."""

    def __init__(self, offers: Offers, markers: ClaimMarkers) -> None:
        self.offers, self.markers = offers, markers
        self.draws = False  # lowering has found that the call draws random numbers, so it has no marker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        offers, fn = self.offers, self.offers.node.op.fn
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(type(t) is not _torch.FakeTensor for t in tensors) or not _is_lowering():
            return fn(*args, **kwargs)
        tracked = [n for n, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()]
        state = _CallState(self, offers.numbers_in(args, kwargs), tracked)
        entered = list(tensors)
        if tracked and offers.has_backward:
            for n, alias in zip(tracked, _BeforeCall.apply(state, *tensors)):
                entered[n] = alias
        args, kwargs = offers.fill(entered, state.numbers)
        with _DrawDetector() as draws:
            result = fn(*args, **kwargs)
        if draws.seen:
            self.draws = True
            return result
        if isinstance(result, Tensor):
            return _AfterCall.apply((state, tensors), result)[0]
        return _AfterCall.apply((state, tensors), *result)


def _is_lowering() -> bool:
    """Return whether lowering's tracer is active. A guard ensures that compiled code runs under no dispatch mode."""
    return _torch.interposed() == "a TorchDispatchMode"


@dataclass
class _CallState:
    """What `_BeforeCall` and `_AfterCall` share for one lowering of a claimed call."""

    call: _MarkedCall
    numbers: list[Any]  # the call's dynamic numbers
    tracked: list[int]  # the positions, among the call's tensors, of those that need a gradient
    result_strides: list[tuple[int, ...]] = field(default_factory=list)
    # The gradients of the call's results, from the time that autograd reaches `_AfterCall` until `_BeforeCall`.
    cotangents: tuple[Tensor | None, ...] | None = None


class _BeforeCall(torch.autograd.Function):
    """An identity on the arguments of a claimed call. Its backward runs after torch's derivative, and marks that."""

    @staticmethod
    def forward(ctx: Any, state: _CallState, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.state = state
        ctx.save_for_backward(*tensors)
        return tuple(tensors[n].detach() for n in state.tracked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        state: _CallState = ctx.state
        found = {n: grad for n, grad in zip(state.tracked, grads) if grad is not None}
        if state.cotangents is not None and found:
            given = {n: grad for n, grad in enumerate(state.cotangents) if grad is not None}
            state.cotangents = None
            site = partial(state.call.offers.backward, [*given], [*found])
            numbers = [*state.numbers, *(stride for n in given for stride in state.result_strides[n])]
            marked = state.call.markers.mark(site, [*given.values(), *ctx.saved_tensors], [*found.values()], numbers)
            found = dict(zip(found, marked))
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))


class _AfterCall(torch.autograd.Function):
    """Marks the results of a claimed call. Its backward passes gradients on, and keeps them for `_BeforeCall`."""

    @staticmethod
    def forward(ctx: Any, box: tuple[_CallState, list[Tensor]], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        state, tensors = box  # in a tuple, the call's arguments get no edges from autograd
        ctx.state, state.result_strides = state, [result.stride() for result in results]
        marked = state.call.markers.mark(state.call.offers.forward, tensors, results, state.numbers)
        ctx.mark_non_differentiable(*(new for new, old in zip(marked, results) if not old.requires_grad))
        return tuple(marked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.state.cotangents = grads
        return None, *grads
