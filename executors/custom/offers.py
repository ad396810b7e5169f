"""Adapts the functions of a claim, which take an op's own arguments, to functions of its tensors alone."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.errors import summary
from jitcore.executors.common.foreign import BadResult
from jitcore.executors.custom.claimed import Offer, Site
from jitcore.executors.protocol import Claim
from jitcore.ir import modes
from jitcore.ir.checks import conform
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression, hint
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy, Value, leaves, map_leaves


class _Slot(int):
    """Stands for the tensor at this position among a call's tensors."""


class _NumberSlot(int):
    """The same among its numbers that change between calls."""


def _facts(tensors: Sequence[Proxy], numbers: Sequence[Any]) -> str:
    return repr(map_leaves(hint, ([(*tensor.layout, tensor.offset) for tensor in tensors], [*numbers])))


def _passes_check(check: Callable[..., Any], args: Any, kwargs: dict[str, Any], tracked: Container[Proxy] = ()) -> bool:
    """Call a claim's check, with a fake tensor for each proxy and the recorded value of each symbol."""
    mode = _torch.FakeTensorMode()

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return hint(leaf)
        geometry = map_leaves(hint, (*leaf.layout, leaf.offset))
        return _torch.fake_like(mode, leaf, *geometry).requires_grad_(leaf in tracked)

    args, kwargs = map_leaves(stand_in, (args, kwargs))
    return bool(check(*args, **kwargs))


def _sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (tuple, list)) else (result,)


def _paired(argument: Any, gradient: Any) -> Iterator[tuple[int, Any]]:
    if type(argument) is _Slot:
        yield argument, gradient
    elif isinstance(argument, (tuple, list)) and isinstance(gradient, (tuple, list)):
        for pair in zip(argument, gradient):
            yield from _paired(*pair)


class Offers:
    """The claims that accept one node at the recorded sizes. `at` gives those for other sizes."""

    def __init__(self, node: Node, claims: Sequence[tuple[str, Claim]], seen: Callable[[Any], Any] = hint) -> None:
        """`seen` gives the recorded value of a number that changes."""
        self.node, self.tensors, self.changing = node, list[Any](), list[Any]()
        self._template = map_leaves(self._slot, (node.args, node.kwargs))
        self._autocast, self._attention = (node.mode.autocast, node.mode.attention) if node.mode else ((), ())
        tracked = node.observed.tracked if node.observed and node.mode and node.mode.grad else ()
        self._tracked = [tensor in tracked for tensor in self.tensors]
        self._candidates = list(claims)  # shared with those for other sizes
        self._ask(self.tensors, [*map(seen, self.changing)])
        if self.claims and (obstacle := self._obstacle()):
            self.refuse(obstacle)

    def _slot(self, leaf: Any) -> Any:
        if not isinstance(leaf, (Value, Expression)):
            return leaf
        kind, found = (_Slot, self.tensors) if isinstance(leaf, Proxy) else (_NumberSlot, self.changing)
        found.append(leaf)
        return kind(len(found) - 1)

    def numbers_in(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """What another call of the node has in the place of each number that changes."""
        return [leaf for slot, leaf in zip(leaves(self._template), leaves((args, kwargs))) if type(slot) is _NumberSlot]

    def at(self, tensors: Sequence[Proxy], numbers: Sequence[Any]) -> Offers:
        if _facts(tensors, numbers) == self._facts:
            return self
        other = copy.copy(self)
        other._ask(tensors, numbers)
        return other

    def _ask(self, tensors: Sequence[Proxy], numbers: Sequence[Any]) -> None:
        self._numbers, self._facts, self.claims = numbers, _facts(tensors, numbers), []
        tracked = [tensor for tensor, is_tracked in zip(tensors, self._tracked) if is_tracked]
        for name, claim in [*self._candidates]:
            try:
                if claim.check is None or _passes_check(claim.check, *self.fill(tensors), tracked):
                    self.claims.append((name, claim))
            except Exception as error:
                self._candidates[:] = [pair for pair in self._candidates if pair[1] is not claim]
                self._site.warn(name, f"its check raised {summary(error)}")

    @property
    def _site(self) -> Site:
        node, dtypes = self.node, tuple(dtype for _, dtype in self._autocast)
        return Site(node.op.name, node.location, (), partial(self._forward, node.op.fn), dtypes)

    def _obstacle(self) -> str | None:
        node = self.node
        storages = [out.storage for out in node.outputs]
        if node.writes or not node.outputs:
            return "the op writes to an argument"
        if len(set(storages)) < len(storages) or any(tensor.storage in storages for tensor in self.tensors):
            return "the op returns a view"
        return None

    def refuse(self, reason: str) -> None:
        claims, self.claims = self.claims, []
        for name, _ in claims:
            self._site.warn(name, f"{reason}, which a claim cannot do")

    def fill(self, tensors: Sequence[Any], numbers: Sequence[Any] | None = None) -> tuple[Any, dict[str, Any]]:
        given = {_Slot: tensors, _NumberSlot: self._numbers if numbers is None else numbers}
        return map_leaves(lambda leaf: given[type(leaf)][leaf] if type(leaf) in given else leaf, self._template)

    def _call(self, fn: Callable[..., Any], tensors: Sequence[Tensor], *, grad: bool) -> list[Any]:
        """The results that the node names."""
        args, kwargs = self.fill(tensors)
        with modes.mode(grad=grad, autocast=self._autocast, attention=self._attention):
            results, pattern = _sequence(fn(*args, **kwargs)), _sequence(self.node.result)
        if len(results) != len(pattern):
            raise BadResult(f"it returned {len(results)} results in place of {len(pattern)}")
        return [result for result, proxy in zip(results, pattern) if proxy is not None]

    def _forward(self, fn: Callable[..., Any], *tensors: Tensor) -> list[Any]:
        return self._call(fn, tensors, grad=False)

    def forward(self, inputs: Sequence[Proxy], numbers: Sequence[Any]) -> Site:
        own = self.at(inputs, numbers)
        return replace(own._site, offers=tuple(Offer(name, c, partial(own._forward, c.run)) for name, c in own.claims))

    @property
    def has_backward(self) -> bool:
        return any(claim.backward for _, claim in self.claims)

    def backward(
        self, given: Sequence[int], wanted: Sequence[int], inputs: Sequence[Proxy], numbers: Sequence[Any]
    ) -> Site:
        """From the gradients of the `given` results, then the op's tensors, to the gradients of the `wanted` ones.

        `numbers` are the op's own, then the strides of those results.
        """
        count = len(self.changing)
        rest = iter(numbers[count:])
        strides = [tuple(islice(rest, grad.ndim)) for grad in inputs[: len(given)]]
        return self.at(inputs[len(given) :], numbers[:count])._backward(given, wanted, strides)

    def _backward(self, given: Sequence[int], wanted: Sequence[int], strides: Sequence[Shape]) -> Site:
        def by_torch(*values: Tensor) -> Any:
            with _torch.with_autograd():
                tensors = [t.detach().requires_grad_(n in wanted) for n, t in enumerate(values[len(given) :])]
                results = self._call(self.node.op.fn, tensors, grad=True)
                pairs = [(results[n], grad) for n, grad in zip(given, values) if results[n].requires_grad]
                return torch.autograd.grad([r for r, _ in pairs], [tensors[n] for n in wanted], [g for _, g in pairs])

        def by_claim(backward: Callable[..., Any], signature: inspect.Signature, *values: Tensor) -> list[Any]:
            grads: list[Tensor | None] = [None] * len(self.node.outputs)
            # A kernel should not have to expect the stride 0 that a sum gives.
            for n, grad, own in zip(given, values, strides):
                grads[n] = conform(grad.detach(), grad.dtype, tuple(grad.shape), own)
            args, kwargs = self.fill([tensor.detach() for tensor in values[len(given) :]])
            with _torch.with_autograd(), modes.mode(autocast=self._autocast):
                first = grads[0] if isinstance(self.node.result, Proxy) else tuple(grads)
                returned = _sequence(backward(first, *args, **kwargs))
            bound = signature.bind(None, *self._template[0], **self._template[1])
            bound.apply_defaults()
            found = dict(_paired([*bound.args[1:], *bound.kwargs.values()], returned))
            if self._autocast:  # it computed in the autocast dtype, as the forward did
                found = {n: g.to(self.tensors[n].dtype) for n, g in found.items() if isinstance(g, Tensor)}
            return [found.get(n) for n in wanted]

        offers = [(name, c, c.backward) for name, c in self.claims if c.backward]
        return replace(
            self._site,
            label=f"the backward of {self._site.label}",
            offers=tuple(Offer(name, c, partial(by_claim, fn, inspect.signature(fn))) for name, c, fn in offers),
            reference=by_torch,
        )
