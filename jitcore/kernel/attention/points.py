"""Turns the primitives of a score function or a mask function into scalar expressions of one point.

Besides those in `scalars.py`, there are two kinds of expression, which the kernel defines itself:

    position  the value of the Variable in `value`
    argument  the score or its gradient, as named by `value`
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jitcore.ir import prims
from jitcore.ir.attention.functions import POSITIONS
from jitcore.ir.attention.lowered import LOOKUP
from jitcore.ir.sizes import Size, below
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.attention.bounds import intervals
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.scalars import Scalar, ScalarTable, in_order

_NOT_OF_ONE_POINT = ("iota", "embed", "take", "in_range", "uniform")
_ANY_SIZE = 1 << 62


def is_expressible(formula: Trace) -> bool:
    """Return whether a formula has become lookups and primitives that `Point.evaluate` takes."""

    def suits(node: Node) -> bool:
        is_primitive = (
            node.op.kind in (Kind.POINTWISE, Kind.VIEW) and prims.short_name(node.op) not in _NOT_OF_ONE_POINT
        )
        return (is_primitive or node.op is LOOKUP) and node.result.numel == 1 and node.result.dtype in prims.DTYPES

    return all(map(suits, formula.nodes)) and not any(out.ndim for out in formula.outputs)


def _along(*variables: Variable) -> Index:
    """Return an index that varies with these variables. Even one of size 1 has further lanes in a tile."""
    return Index(0, tuple((ModularIndex(variable, 1, variable.size), 1) for variable in variables))


class Element(NamedTuple):
    """The place of one element of a tensor."""

    tensor: Proxy
    coordinates: tuple[Scalar, ...]  # each lies within its dimension

    def offset(self) -> Index:
        variables = (Variable("at", size, source) for size, source in zip(self.tensor.shape, self.coordinates))
        return indices.combine([*map(indices.of, variables)], self.tensor.strides)


class Point:
    """The expressions of one kernel. `sizes` are its numbers of batches, heads, queries and keys."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        self.make = ScalarTable().make
        self.variables = tuple(map(Variable, POSITIONS, sizes))
        self.positions = tuple(self.make("position", torch.int64, index=_along(v), value=v) for v in self.variables)
        every_point = _along(*self.variables[2:])
        self.score, self.grad = (
            self.make("argument", torch.float32, index=every_point, value=n) for n in ("score", "grad")
        )
        self.looked_up: dict[Proxy, Element] = {}  # for the result of each lookup in a formula

    def evaluate(self, formula: Trace, arguments: Sequence[Any]) -> list[Scalar]:
        """Return the results of a formula. Its arguments are expressions, or the tensors that it looks up."""
        values: dict[Any, Any] = dict(zip(formula.inputs, arguments))
        for node in formula.nodes:
            values[node.result] = self._result(node, values)
        return [values[out] for out in formula.outputs]

    def used_positions(self, *roots: Scalar) -> list[bool]:
        """Return, for each of the four positions, whether some expressions depend on it."""
        needed = set(in_order(roots))
        return [position in needed for position in self.positions]

    def _result(self, node: Node, values: dict[Any, Any]) -> Scalar:
        name, dtype = prims.short_name(node.op), node.result.dtype
        if node.op is LOOKUP:
            tensor, *given = (values[arg] for arg in node.args)
            self.looked_up[node.result] = Element(tensor, tuple(map(self._within, given, tensor.shape)))
            return self._load(self.looked_up[node.result])
        if name in ("copy", "strided"):
            return values[node.args[0]]
        if name == "full":
            return self.make("constant", dtype, value=node.args[1])
        args = node.args[:1] if name == "cast" else node.args
        wide = prims.compute_dtype([arg for arg in args if isinstance(arg, Proxy)][-1].dtype)
        operands = (values[arg] if isinstance(arg, Proxy) else self.make("constant", wide, value=arg) for arg in args)
        return self.make(name, dtype, tuple(operands))

    def _load(self, element: Element) -> Scalar:
        tensor = element.tensor
        load = found = self.make("load", tensor.dtype, (), tensor, element.offset())
        for checked in (c for c in element.coordinates if c.op == "in_range" and c not in load.operands):
            # The tensor is the same all along this dimension, but the index still has to be checked.
            found = self.make("where", tensor.dtype, (self.make("eq", torch.bool, (checked, checked)), found, found))
        return found

    def _within(self, index: Scalar, size: Size) -> Scalar:
        """Return an index with negative values wrapped around. It is checked unless it is known to be in range."""
        make = self.make
        if index.op == "position" and below(index.value.size - 1, size):
            return index
        low, high = intervals([index], _ANY_SIZE)[index]
        index = index if index.dtype is torch.int64 else make("cast", torch.int64, (index,))
        if not (below(high, size) and below(-low - 1, size)):
            return make("in_range", torch.int64, (index,), value=(-size, size))
        if low >= 0:
            return index
        zero, length = (make("constant", torch.int64, value=number) for number in (0, size))
        return make(
            "where",
            torch.int64,
            (make("lt", torch.bool, (index, zero)), make("add", torch.int64, (index, length)), index),
        )
