"""The op that runs all the steps of a `torch.func` transform, or of forward-mode AD, as one node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jitcore._torch import transforms
from jitcore.ir import codegen
from jitcore.ir.nesting import calls
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.values import Proxy

UNWRAPPED = Op("unwrapped", transforms.unwrapped, Kind.OPAQUE)


@dataclass(frozen=True, eq=False)
class TransformCall:
    """The callable of a transform's node. It takes the inputs of `body` and returns its outputs.

    The body enters and leaves the levels itself. If it raises, the call leaves those that are still open.
    """

    body: Trace

    @cached_property
    def _function(self) -> Any:
        return codegen.to_function(_freeing_tensors(self.body))

    @cached_property
    def _enters_dual_level(self) -> bool:
        return any(calls(node, transforms.ENTER_DUAL_LEVEL) for node in self.body.nodes)

    @contextmanager
    def own_levels(self) -> Iterator[None]:
        """Give the nodes of the body the numbers of levels that they were recorded with.

        The caller has levels of its own if it transforms a backward that runs the body again.
        """
        with transforms.without_levels(), transforms.unwinding(enters_dual_level=self._enters_dual_level):
            yield

    def __call__(self, *values: Any) -> Any:
        with self.own_levels():
            return self._function(*values)


def _freeing_tensors(body: Trace) -> Trace:
    """Return a body that drops each tensor after its last use, so that it needs no more memory than eager does."""
    last_user = {value: node for node in body.nodes for value in (*node.outputs, *node.inputs)}
    kept = {*body.inputs, *body.outputs}
    dying: dict[Node, list[Proxy]] = defaultdict(list)
    for value, node in last_user.items():
        if isinstance(value, Proxy) and value not in kept:
            dying[node].append(value)
    return replace(body, nodes=[replace(node, frees=tuple(dying[node])) for node in body.nodes])
