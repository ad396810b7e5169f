"""Adapts the functions of a claim, which take an op's own arguments, to functions of its tensors alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch, modes, user_ops
from jitcore.errors import summary
from jitcore.executors.claimed import Site
from jitcore.executors.foreign import BadResult
from jitcore.executors.protocol import Claim
from jitcore.ir.checks import conform
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy, leaves, map_leaves


class _Slot(int):
    """Stands for the tensor at this position among a call's tensors."""


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Undo `raw`, under which traces run, so that a backward can take gradients of its own."""
    with ExitStack() as stack, _torch.without_saved_tensor_hooks():
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(_torch.C._SetExcludeDispatchKeyGuard(getattr(_torch.C.DispatchKey, key), False))
        yield


def _sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (tuple, list)) else (result,)


def _paired(argument: Any, gradient: Any) -> Iterator[tuple[int, Any]]:
    if type(argument) is _Slot:
        yield argument, gradient
    elif isinstance(argument, (tuple, list)) and isinstance(gradient, (tuple, list)):
        for pair in zip(argument, gradient):
            yield from _paired(*pair)


class Offers:
    """The claims that accept one node."""

    def __init__(self, node: Node, claims: Sequence[tuple[str, Claim]]) -> None:
        self.node, self.tensors = node, [leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, Proxy)]
        slots = map(_Slot, range(len(self.tensors)))
        self._template = map_leaves(lambda x: next(slots) if isinstance(x, Proxy) else x, (node.args, node.kwargs))
        self._autocast, self._attention = (node.mode.autocast, node.mode.attention) if node.mode else ((), ())
        reference = partial(self._forward, node.op.fn)
        self._site = Site(node.op.name, node.location, (), reference, tuple(dtype for _, dtype in self._autocast))
        tracked = node.observed.tracked if node.observed and node.mode and node.mode.grad else ()
        self.claims = [(name, claim) for name, claim in claims if self._accepts(name, claim, tracked)]
        if self.claims and (obstacle := self._obstacle()):
            self.refuse(obstacle)

    def _accepts(self, name: str, claim: Claim, tracked: Container[Proxy]) -> bool:
        try:
            return claim.check is None or user_ops.ask(claim.check, self.node.args, self.node.kwargs, tracked)
        except Exception as error:
            self._site.warn(name, f"its check raised {summary(error)}")
            return False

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

    def fill(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        return map_leaves(lambda leaf: tensors[leaf] if type(leaf) is _Slot else leaf, self._template)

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

    def forward(self) -> Site:
        return replace(self._site, offers=tuple((name, partial(self._forward, c.run)) for name, c in self.claims))

    @property
    def has_backward(self) -> bool:
        return any(claim.backward for _, claim in self.claims)

    def backward(self, given: Sequence[int], wanted: Sequence[int]) -> Site:
        """From the gradients of the `given` results, then the op's tensors, to the gradients of the `wanted` ones."""

        def by_torch(*values: Tensor) -> Any:
            with _with_autograd():
                tensors = [t.detach().requires_grad_(n in wanted) for n, t in enumerate(values[len(given) :])]
                results = self._call(self.node.op.fn, tensors, grad=True)
                pairs = [(results[n], grad) for n, grad in zip(given, values) if results[n].requires_grad]
                return torch.autograd.grad([r for r, _ in pairs], [tensors[n] for n in wanted], [g for _, g in pairs])

        def by_claim(backward: Callable[..., Any], signature: inspect.Signature, *values: Tensor) -> list[Any]:
            grads: list[Tensor | None] = [None] * len(self.node.outputs)
            for n, grad in zip(given, values):  # a kernel should not have to expect the stride 0 that a sum gives
                grads[n] = conform(grad.detach(), grad.dtype, *self.node.outputs[n].layout)
            args, kwargs = self.fill([tensor.detach() for tensor in values[len(given) :]])
            with _with_autograd(), modes.mode(autocast=self._autocast):
                first = grads[0] if isinstance(self.node.result, Proxy) else tuple(grads)
                returned = _sequence(backward(first, *args, **kwargs))
            bound = signature.bind(None, *self._template[0], **self._template[1])
            bound.apply_defaults()
            found = dict(_paired([*bound.args[1:], *bound.kwargs.values()], returned))
            if self._autocast:  # it computed in the autocast dtype, as the forward did
                found = {n: g.to(self.tensors[n].dtype) for n, g in found.items() if isinstance(g, Tensor)}
            return [found.get(n) for n in wanted]

        offers = [(name, c.backward) for name, c in self.claims if c.backward]
        return replace(
            self._site,
            label=f"the backward of {self._site.label}",
            offers=tuple((name, partial(by_claim, fn, inspect.signature(fn))) for name, fn in offers),
            reference=by_torch,
        )
