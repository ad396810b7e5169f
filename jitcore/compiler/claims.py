"""Marks, while they are lowered, the calls that executors have claimed.

A claimed call is lowered as any other, backward included, so that layouts and derivatives are torch's. A marker op
follows it, and takes the place of its results. The pass `claim` makes the marker a call of the executor, which leaves
torch's own ops to `dead_code`. On real tensors, as in a double backward, the call is still torch's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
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
from jitcore.passes.claim import ClaimedCall

_OPAQUE = "the call has to run under eager autograd"


@cache
def _library() -> torch.library.Library:
    library = torch.library.Library("jitcore", "FRAGMENT")
    library.define("claimed(Tensor[] inputs, Tensor[] replaced, int site, Scalar[] numbers) -> Tensor[]")
    torch.library.register_fake("jitcore::claimed", _like_replaced, lib=library)
    return library


def _like_replaced(inputs: list[Tensor], replaced: list[Tensor], site: int, numbers: list[Any]) -> list[Tensor]:
    return [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in replaced]


class Marks:
    """The claimed calls of one compilation. A marker names its site by number."""

    def __init__(self) -> None:
        self.sites: list[SiteFor] = []
        self._calls: list[_Call] = []

    def mark(
        self, site: SiteFor, inputs: Sequence[Tensor], replaced: Sequence[Tensor], numbers: Sequence[Any]
    ) -> list[Tensor]:
        _library()
        self.sites.append(site)
        return torch.ops.jitcore.claimed.default(inputs, replaced, len(self.sites) - 1, numbers)

    def prepare(self, source: Trace, executors: Selection) -> Trace:
        """The source trace, with a call that leaves a marker in place of each claimed one."""
        return replace(source, nodes=[self._prepared(node, executors, source.varying) for node in source.nodes])

    def _prepared(self, node: Node, executors: Selection, varying: dict[Value, Variation]) -> Node:
        if isinstance(node.op.fn, _Call):  # left in a body by an earlier attempt to compile
            node = node.op.fn.offers.node
        for body in node.op.bodies:  # an autograd.Function holds its body itself, so this one changes in place
            body.nodes[:] = [self._prepared(inner, executors, varying) for inner in body.nodes]
        claims = executors.claims(node.op.fn, lowered=False) if node.op.kind is Kind.SOURCE else []
        named = all(isinstance(leaf, Proxy) for leaf in leaves(node.result))
        # Where an op returns its argument, as dropout does in evaluation, there is nothing to run.
        if (
            not claims
            or not (named or node.writes)
            or not all(_is_plain(v, varying) for v in (*node.inputs, *node.outputs))
        ):
            return node
        if not (offers := Offers(node, claims, lambda number: varying[number].seen)).claims:
            return node
        self._calls.append(call := _Call(offers, self))
        # Under its own name, a custom op that needs a gradient is left to eager for fear of its backward.
        renamed = offers.has_backward and _torch.operator_name(node.op.fn)
        if renamed:
            return replace(
                node, op=replace(node.op, name=f"{renamed.replace('::', '_')}_claim{len(self._calls)}", fn=call)
            )
        return replace(node, op=replace(node.op, fn=call, stands_for=node.op.fn))

    def call_for(self, marker: Node) -> ClaimedCall:
        """Return the call of an executor that a marker stands for."""
        inputs, _, site, numbers = marker.args
        return _claimed_call(marker, self.sites[site], inputs, numbers)

    def report(self, parts: Sequence[Any], executors: Selection) -> None:
        """Warn of the claims that lowering could not honour. Lowering itself is silent."""
        opaque = [part for part in parts if isinstance(part, Node)]
        opaque += [inner for node in opaque for body in node.op.bodies for inner in body.nodes]
        for call in self._calls:
            if call.draws:
                call.offers.refuse("the op draws random numbers")
        for node in opaque:
            claims = executors.claims(node.op.fn, lowered=True)
            if isinstance(node.op.fn, _Call):
                node.op.fn.offers.refuse(_OPAQUE)
            elif claims and all(isinstance(value, Proxy) for value in (*node.inputs, *node.outputs)):
                Offers(node, claims).refuse(_OPAQUE)


def _claimed_call(node: Node, site_for: SiteFor, inputs: Sequence[Proxy], numbers: Sequence[Any]) -> ClaimedCall:
    if symbols := symbols_in((), (inputs, node.outputs, numbers)):
        claimed: Claimed = ClaimedBySize(site_for, inputs, node.outputs, numbers)
    else:
        claimed = Claimed(site_for(inputs, numbers), inputs, node.outputs)
    return ClaimedCall(claimed, f"{claimed.executor}_{claimed.site.label.removeprefix('the ')}", (*inputs, *symbols))


def offer(node: Node, executors: Selection) -> ClaimedCall | None:
    """Return the call of the executors that claim a lowered op, or None if none accepts it."""
    claims = executors.claims(node.op.fn, lowered=True)
    if not claims or not (offers := Offers(node, claims)).claims:
        return None
    if traits.draws(node.op.fn, node.args, node.kwargs):
        offers.refuse("the op draws random numbers")
        return None
    return _claimed_call(node, offers.forward, offers.tensors, offers.changing)


def _is_plain(value: Value, varying: dict[Value, Variation]) -> bool:
    """A subclass gives an op a meaning of its own, so only the ATen ops that it runs can be claimed."""
    return not value.wrapping or value.wrapping.pending if isinstance(value, Proxy) else value in varying


class _Draws(_torch.TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= traits.draws(func, args, kwargs or {})
        return func(*args, **kwargs or {})


class _Call:
    def __init__(self, offers: Offers, marks: Marks) -> None:
        self.offers, self.marks, self.draws = offers, marks, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        offers, fn = self.offers, self.offers.node.op.fn
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(type(t) is not _torch.FakeTensor for t in tensors) or not _is_lowering():
            return fn(*args, **kwargs)
        entered, numbers = list(tensors), offers.numbers_in(args, kwargs)
        tracked = [n for n, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()]
        cotangents: list[Any] = []  # handed from _Exit's backward to _Enter's, around torch's own derivative
        if tracked and offers.has_backward:
            for n, alias in zip(tracked, _Enter.apply((self, tracked, cotangents, numbers), *tensors)):
                entered[n] = alias
        args, kwargs = offers.fill(entered, numbers)
        with _Draws() as draws:
            result = fn(*args, **kwargs)
        if draws.seen:
            self.draws = True
            return result
        if isinstance(result, Tensor):
            return _Exit.apply((self, tensors, cotangents, numbers), result)[0]
        return _Exit.apply((self, tensors, cotangents, numbers), *result)


def _is_lowering() -> bool:
    """Compiled code runs under no dispatch mode: a guard sees to that."""
    return _torch.interposed() == "a TorchDispatchMode"


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.tracked, ctx.cotangents, ctx.numbers = box
        ctx.save_for_backward(*tensors)
        return tuple(tensors[n].detach() for n in ctx.tracked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = {n: grad for n, grad in zip(ctx.tracked, grads) if grad is not None}
        if ctx.cotangents and found:
            cotangents, strides = ctx.cotangents.pop()
            given = {n: grad for n, grad in enumerate(cotangents) if grad is not None}
            site = partial(ctx.call.offers.backward, [*given], [*found])
            numbers = [*ctx.numbers, *(stride for n in given for stride in strides[n])]
            marked = ctx.call.marks.mark(site, [*given.values(), *ctx.saved_tensors], [*found.values()], numbers)
            found = dict(zip(found, marked))
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: Any, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        call, tensors, ctx.cotangents, numbers = box
        ctx.strides = [result.stride() for result in results]
        marked = call.marks.mark(call.offers.forward, tensors, results, numbers)
        ctx.mark_non_differentiable(*(new for new, old in zip(marked, results) if not old.requires_grad))
        return tuple(marked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.cotangents[:] = [(grads, ctx.strides)]
        return None, *grads
