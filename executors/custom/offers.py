"""Finds the claims that accept a node, and adapts their functions to take the node's tensors alone."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.errors import KernelWarning, summary
from jitcore.executors.common.fallback import FallbackChain
from jitcore.executors.common.foreign import BadResult
from jitcore.executors.custom.claimed import Offer, Site
from jitcore.executors.protocol import Claim
from jitcore.ir import modes
from jitcore.ir.checks import conform
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression, hint
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy, Value, leaves, map_leaves


class _TensorSlot(int):
    """A placeholder in a call's arguments for the tensor at this position among the call's tensors."""


class _NumberSlot(int):
    """A placeholder in a call's arguments for the number at this position among the call's dynamic numbers."""


def _cache_key(tensors: Sequence[Proxy], numbers: Sequence[Any]) -> str:
    """Return a key that is equal for calls whose recorded layouts and numbers are equal."""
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


def _as_sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (tuple, list)) else (result,)


def _pair_gradients(argument: Any, gradient: Any) -> Iterator[tuple[int, Any]]:
    """Yield the position of each tensor in a nest of arguments, with the gradient at the same place in `gradient`."""
    if type(argument) is _TensorSlot:
        yield argument, gradient
    elif isinstance(argument, (tuple, list)) and isinstance(gradient, (tuple, list)):
        for pair in zip(argument, gradient):
            yield from _pair_gradients(*pair)


class Offers:
    """The claims that accept one node at the recorded sizes. `at` returns the Offers for other sizes.

    `tensors` are the tensors among the node's arguments, and `dynamic_numbers` are the numbers that may change between
    calls.
    """

    def __init__(self, node: Node, claims: Sequence[tuple[str, Claim]], seen: Callable[[Any], Any] = hint) -> None:
        """Run the checks of `claims` on the node. `seen` returns the recorded value of a dynamic number."""
        self.node, self.tensors, self.dynamic_numbers = node, list[Any](), list[Any]()
        self._template = map_leaves(self._slot, (node.args, node.kwargs))
        self._autocast, self._attention = (node.mode.autocast, node.mode.attention) if node.mode else ((), ())
        tracked = node.observed.tracked if node.observed and node.mode and node.mode.grad else ()
        self._tracked = [tensor in tracked for tensor in self.tensors]
        self._candidates = FallbackChain(claims, lambda pair: pair[1])  # shared with the Offers for other sizes
        self._run_checks(self.tensors, [*map(seen, self.dynamic_numbers)])
        if self.claims and (obstacle := self._obstacle()):
            self.refuse(obstacle)

    def _slot(self, leaf: Any) -> Any:
        """Return a placeholder for a tensor or a dynamic number, and any other argument unchanged."""
        if not isinstance(leaf, (Value, Expression)):
            return leaf
        kind, found = (_TensorSlot, self.tensors) if isinstance(leaf, Proxy) else (_NumberSlot, self.dynamic_numbers)
        found.append(leaf)
        return kind(len(found) - 1)

    def numbers_in(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Return the dynamic numbers among the arguments of another call of the same node."""
        return [leaf for slot, leaf in zip(leaves(self._template), leaves((args, kwargs))) if type(slot) is _NumberSlot]

    def at(self, tensors: Sequence[Proxy], numbers: Sequence[Any]) -> Offers:
        """Return the Offers for the same node with these tensors and numbers."""
        if _cache_key(tensors, numbers) == self._cache_key:
            return self
        other = copy.copy(self)
        other._run_checks(tensors, numbers)
        return other

    def _run_checks(self, tensors: Sequence[Proxy], numbers: Sequence[Any]) -> None:
        """Set `claims` to the claims whose checks accept these tensors and numbers. Drop any whose check raises."""
        self._numbers, self._cache_key, self.claims = numbers, _cache_key(tensors, numbers), []
        tracked = [tensor for tensor, is_tracked in zip(tensors, self._tracked) if is_tracked]
        for name, claim in self._candidates.remaining():
            try:
                if claim.check is None or _passes_check(claim.check, *self.fill(tensors), tracked):
                    self.claims.append((name, claim))
            except Exception as error:
                message = partial(self._site.bypass_message, name, f"its check raised {summary(error)}")
                self._candidates.drop((name, claim), message, stacklevel=2)

    @property
    def _site(self) -> Site:
        """The Site of the node's forward, with no offers."""
        node, dtypes = self.node, tuple(dtype for _, dtype in self._autocast)
        return Site(node.op.name, node.location, (), partial(self._forward, node.op.fn), dtypes)

    def _obstacle(self) -> str | None:
        """Return why no claim can run this node, or None if one can."""
        node = self.node
        storages = [out.storage for out in node.outputs]
        if node.writes or not node.outputs:
            return "the op writes to an argument"
        if len(set(storages)) < len(storages) or any(tensor.storage in storages for tensor in self.tensors):
            return "the op returns a view"
        return None

    def refuse(self, reason: str) -> None:
        """Withdraw all the claims, with a warning for each that gives the reason."""
        claims, self.claims = self.claims, []
        for name, _ in claims:
            message = self._site.bypass_message(name, f"{reason}, which a claim cannot do")
            warnings.warn(message, KernelWarning, stacklevel=2)

    def fill(self, tensors: Sequence[Any], numbers: Sequence[Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Return the node's args and kwargs, with these tensors and numbers in place of the placeholders."""
        given = {_TensorSlot: tensors, _NumberSlot: self._numbers if numbers is None else numbers}
        return map_leaves(lambda leaf: given[type(leaf)][leaf] if type(leaf) in given else leaf, self._template)

    def _call(self, fn: Callable[..., Any], tensors: Sequence[Tensor], *, grad: bool) -> list[Any]:
        """Call `fn` with the node's arguments and modes, and return the results that the node has proxies for."""
        args, kwargs = self.fill(tensors)
        with modes.mode(grad=grad, autocast=self._autocast, attention=self._attention):
            results, pattern = _as_sequence(fn(*args, **kwargs)), _as_sequence(self.node.result)
        if len(results) != len(pattern):
            raise BadResult(f"it returned {len(results)} results in place of {len(pattern)}")
        return [result for result, proxy in zip(results, pattern) if proxy is not None]

    def _forward(self, fn: Callable[..., Any], *tensors: Tensor) -> list[Any]:
        return self._call(fn, tensors, grad=False)

    def forward(self, inputs: Sequence[Proxy], numbers: Sequence[Any]) -> Site:
        """Return the Site of the node's forward for these tensors and numbers."""
        own = self.at(inputs, numbers)
        return replace(own._site, offers=tuple(Offer(name, c, partial(own._forward, c.run)) for name, c in own.claims))

    @property
    def has_backward(self) -> bool:
        return any(claim.backward for _, claim in self.claims)

    def backward(
        self, given: Sequence[int], wanted: Sequence[int], inputs: Sequence[Proxy], numbers: Sequence[Any]
    ) -> Site:
        """Return the Site of the node's backward.

        Its inputs are the gradients of the results at the positions `given`, and then the op's tensors. It returns the
        gradients of the tensors at the positions `wanted`. `numbers` are the op's own, followed by the strides of the
        `given` results.
        """
        count = len(self.dynamic_numbers)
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
            # Each gradient gets its result's strides, so that a kernel need not expect the stride 0 of a sum's.
            for n, grad, own in zip(given, values, strides):
                grads[n] = conform(grad.detach(), grad.dtype, tuple(grad.shape), own)
            args, kwargs = self.fill([tensor.detach() for tensor in values[len(given) :]])
            with _torch.with_autograd(), modes.mode(autocast=self._autocast):
                first = grads[0] if isinstance(self.node.result, Proxy) else tuple(grads)
                returned = _as_sequence(backward(first, *args, **kwargs))
            bound = signature.bind(None, *self._template[0], **self._template[1])
            bound.apply_defaults()
            found = dict(_pair_gradients([*bound.args[1:], *bound.kwargs.values()], returned))
            if self._autocast:  # the backward computed in the autocast dtype, as the forward did
                found = {n: g.to(self.tensors[n].dtype) for n, g in found.items() if isinstance(g, Tensor)}
            return [found.get(n) for n in wanted]

        offers = [(name, c, c.backward) for name, c in self.claims if c.backward]
        return replace(
            self._site,
            label=f"the backward of {self._site.label}",
            offers=tuple(Offer(name, c, partial(by_claim, fn, inspect.signature(fn))) for name, c, fn in offers),
            reference=by_torch,
        )
