"""Rewrites arithmetic on complex tensors as arithmetic on pairs of reals, as a rotary embedding needs.

The *pairs* of a complex tensor are the real view that `torch.view_as_real` gives. An op computes the pairs of its
result, and the result itself becomes a view of those. So `view_as_real(view_as_complex(x) * y)` needs neither view,
and fuses like any real op.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from jitcore.ir import traits
from jitcore.ir.trace import Kind, Node, Op, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.rules import Rule, require, require_signature

_AS_REAL = Op("aten.view_as_real.default", torch.ops.aten.view_as_real.default, Kind.LIBRARY)
_AS_COMPLEX = Op("aten.view_as_complex.default", torch.ops.aten.view_as_complex.default, Kind.LIBRARY)

Parts = tuple[Any, Any]  # the real and the imaginary part of a tensor or a number

# Each takes and returns parts.
_FORMULAS: dict[str, Callable[..., Parts]] = {
    "mul": lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]),
    "polar": lambda length, angle: (length[0] * angle[0].cos(), length[0] * angle[0].sin()),
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    "clone": lambda a, **options: a,
}


def _apply(node: Node, builder: PrimBuilder, *operands: Any, **options: Any) -> TensorExpr:
    """Return the pairs of a node's result. In `operands`, each complex tensor has been replaced by its pairs."""

    def parts(original: Any, x: Any) -> Parts:
        if not isinstance(x, TensorExpr):
            require(type(x) in (int, float))
            return x, 0
        require(x.dtype is builder.out.dtype)
        if not original.dtype.is_complex:
            return x.reshape([*x.shape, 1]), 0
        real, imaginary = (x.narrow(x.ndim - 1, start, 1) for start in (0, 1))
        return real, -imaginary if original.lazy else imaginary

    formula = _FORMULAS[traits.name(node)]
    require_signature(formula, *operands, **options)
    real, imaginary = formula(*map(parts, node.args, operands), **options)
    return builder.iota((2,), 0).eq(0).where(real, imaginary)


class ComplexAsPairs:
    """Rewrites the nodes of one trace that have a complex tensor, in order.

    `primitives` returns the primitives for a node on real tensors, by a given rule or else by the node's own.
    """

    def __init__(self, trace: Trace, primitives: Callable[[Node, Rule | None], list[Node] | None]) -> None:
        self._names, self._primitives = trace.names, primitives
        # The caller could tell that a result is a view.
        self._returned = {out.storage for out in trace.outputs if isinstance(out, Proxy) and out.dtype.is_complex}
        self._viewed: dict[Proxy, Proxy] = {}  # for a complex tensor, a real one that it is a view of
        self._conjugates: dict[Proxy, Proxy] = {}  # for a lazy conjugate, a tensor whose memory it conjugates

    def _layout_of_pairs(self, tensor: Proxy) -> Proxy:
        shape, strides = (*tensor.shape, 2), (*(2 * stride for stride in tensor.strides), 1)
        name = self._names.fresh(f"{tensor.name}_pairs")
        return Proxy(name, tensor.dtype.to_real(), tensor.device, shape, strides, 2 * tensor.offset, tensor.storage)

    def _view(self, like: Node, base: Proxy, view: Proxy) -> list[Node] | None:
        """Return the primitives that make one real tensor as a view of another."""
        return self._primitives(replace(like, args=(base,), kwargs={}, result=view), None)

    def _pairs(self, node: Node, tensor: Proxy, nodes: list[Node]) -> Proxy | None:
        """Append the nodes that view an operand of `node` as pairs and return the view, or else return None."""
        owner = self._conjugates.get(tensor, tensor)
        if owner.lazy:
            return None
        if owner not in self._viewed:
            nodes.append(Node(_AS_REAL, (owner,), {}, base := self._layout_of_pairs(owner), (), node.location))
        else:
            base = self._viewed[owner]
        view = self._view(node, base, pairs := self._layout_of_pairs(tensor))
        nodes += view or ()
        return pairs if view else None

    def _note_view(self, node: Node) -> None:
        base = node.inputs[0]
        for out in (out for out in node.outputs if out.dtype.is_complex):
            if traits.name(node) == "view_as_complex" and not base.lazy:
                self._viewed[out] = base
            elif out.dtype is not base.dtype:
                continue
            elif traits.name(node) == "_conj" and not base.lazy:
                self._conjugates[out] = base
            elif base in self._viewed and not out.lazy:
                self._viewed[out] = self._viewed[base]

    def _computed(self, node: Node) -> list[Node] | None:
        """Return the nodes that compute the pairs of a node's result and view them as that, or else None."""
        out, nodes, args = node.result, list[Node](), []
        if out.dtype not in (torch.complex64, torch.complex128) or out.storage in self._returned or out.lazy:
            return None
        for arg in node.args:
            is_complex = isinstance(arg, Proxy) and arg.dtype.is_complex
            args.append(self._pairs(node, arg, nodes) if is_complex else arg)
        pairs = self._layout_of_pairs(out)
        on_pairs = replace(node, args=tuple(args), result=pairs)
        if None in args or not (computed := self._primitives(on_pairs, partial(_apply, node))):
            return None
        self._viewed[out] = pairs
        return [*nodes, *computed, replace(node, op=_AS_COMPLEX, args=(pairs,), kwargs={})]

    def rewritten(self, node: Node) -> list[Node]:
        """Return the nodes that take the place of one with a complex argument or result."""
        if not traits.has(node, Trait.ATEN) or node.writes or not node.outputs:
            return [node]
        name = traits.name(node)
        if name == "view_as_real" and node.args[0] in self._viewed:
            return self._view(node, self._viewed[node.args[0]], node.result) or [node]
        if is_view(node):
            self._note_view(node)
        return (self._computed(node) if name in _FORMULAS else None) or [node]
