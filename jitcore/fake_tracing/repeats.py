"""Remembers what tracing an op gave, so that the same op on tensors of the same layouts need not be traced again.

The layers of a model repeat a few dozen calls. Torch's own cache of fake kernels costs several times as much for each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from jitcore._torch import symbolic
from jitcore.ir.trace import Node, Op
from jitcore.ir.values import CONSTANTS, Proxy


class Unusual(Exception):
    """Raised for a call whose outcome may depend on more than `Call.key` says."""


class Call:
    """A call of a dispatcher op on fake tensors. `arguments` are its `(args, kwargs)` with proxies for those."""

    __slots__ = ("_proxies", "arguments", "fakes", "key", "tensors")

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any], proxies: dict[int, Proxy]) -> None:
        self._proxies, self.key = proxies, [op, *kwargs]
        self.fakes: list[torch.Tensor] = []  # the tensors among the arguments
        self.tensors: list[Proxy] = []  # and their proxies
        self.arguments = self._convert(args), dict(zip(kwargs, self._convert([*kwargs.values()]))) if kwargs else {}

    def _convert(self, items: Any) -> Any:
        """Return a sequence of arguments with proxies for tensors, and add their descriptions to the key."""
        key, converted = self.key, []
        key.append(len(items))
        for item in items:
            kind = type(item)
            if kind in CONSTANTS:
                key.append((item,))
            elif kind is list or kind is tuple:
                item = self._convert(item)
            elif kind is float or kind is bool:
                key.append(repr(item))  # since 1 == 1.0 and 0.0 == -0.0
            elif (proxy := self._proxies.get(id(item))) and not proxy.lazy and not symbolic.has_known_value(item):
                aliases = [other.storage is proxy.storage for other in self.tensors]
                key.append(
                    (proxy.dtype, proxy.device, proxy.shape, proxy.strides, proxy.offset, item.requires_grad, *aliases)
                )
                self.fakes.append(item)
                self.tensors.append(item := proxy)
            else:
                raise Unusual
            converted.append(item)
        return type(items)(converted)


class Outcome(NamedTuple):
    """The node that tracing a call gave, apart from its arguments."""

    op: Op
    unverified: bool
    container: Callable[[Any], Any] | None  # the type of its results, or None if there is just one
    # For each result, its proxy and the position of the tensor argument that it is a view of, if any.
    results: list[tuple[Proxy | None, int | None]]


def outcome_of(call: Call, node: Node, result: Any) -> Outcome | None:
    """Return the outcome of a call that gave this node and result, or None if it did more than make plain tensors."""
    container = type(result) if type(result) in (tuple, list) else None
    fakes, proxies = (result, node.result) if container else ([result], [node.result])
    storages, results = [proxy.storage for proxy in call.tensors], list[tuple[Proxy | None, int | None]]()
    made = [proxy.storage for proxy in node.outputs]
    for fake, proxy in zip(fakes, proxies):
        if fake is None:
            results.append((None, None))
        elif not isinstance(proxy, Proxy) or proxy.lazy or symbolic.has_known_value(fake):
            return None
        elif proxy.storage in storages:
            results.append((proxy, storages.index(proxy.storage)))
        elif proxy.offset == 0 and made.count(proxy.storage) == 1:
            results.append((proxy, None))
        else:
            return None
    return None if node.writes else Outcome(node.op, node.unverified, container, results)
