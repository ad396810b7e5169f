"""Scalar expressions, which say what a loop or a kernel computes at one point of its iteration space."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from jitcore.ir.values import Proxy
from jitcore.kernel.index import Index

REDUCTIONS = ("sum", "amax", "amin")
_ORIGIN = Index()


@dataclass(frozen=True, eq=False, repr=False)
class Scalar:
    """A node of a graph of expressions. Nodes compare by identity, and are made by a `ScalarTable`.

    `op` is the name of a primitive that is applied to `operands`, or one of these:

    load      the element of `tensor` at `index`
    seed      the random seed or offset in `tensor`, which is on the host and is passed to the kernel by value
    constant  the number `value`
    index     the value of `index`
    inside    whether `index` lies in `range(*value)`
    across    the sum of the operand over the rows of a group
    cumsum    the sum of the operand along the row, up to and including this point
    dot       the sum along the row of the products of two operands, in float32; `value` is their dtype
    put       the first operand, as a value that is stored at an indirect index; the second gives that index

    The operands of an expression with an `index` are the expressions behind that index's indirect variables.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[Scalar, ...] = ()
    tensor: Proxy | None = None
    index: Index = _ORIGIN
    value: Any = None


class ScalarTable:
    """Interns scalar expressions. Equal expressions become one object, so a kernel computes each of them once."""

    def __init__(self) -> None:
        self._made: dict[Any, Scalar] = {}

    def make(
        self,
        op: str,
        dtype: torch.dtype,
        operands: tuple[Scalar, ...] = (),
        tensor: Proxy | None = None,
        index: Index = _ORIGIN,
        value: Any = None,
    ) -> Scalar:
        """Return the expression with these fields, and make it if it is new."""
        operands = index.sources() if index.terms and not operands else operands
        key = op, dtype, operands, tensor, index, repr(value)  # by repr, since 1 == 1.0 and 0.0 == -0.0
        if key not in self._made:
            self._made[key] = Scalar(op, dtype, operands, tensor, index, value)
        return self._made[key]


def identity(op: str, dtype: torch.dtype) -> float:
    """Return the identity element of a reduction, which is the value that its accumulator starts from."""
    if op == "sum":
        return 0
    if dtype.is_floating_point:
        return -math.inf if op == "amax" else math.inf
    return torch.iinfo(dtype).min if op == "amax" else torch.iinfo(dtype).max


def in_order(roots: Iterable[Scalar], known: Container[Scalar] = ()) -> list[Scalar]:
    """Return `roots` and all that they need, each after its operands. The search stops at `known` expressions."""
    done: dict[Scalar, None] = {}
    stack = [root for root in roots if root not in known][::-1]
    while stack:
        if waiting := [operand for operand in stack[-1].operands if operand not in done and operand not in known]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)
