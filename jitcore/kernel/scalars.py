"""Scalar expressions: what a loop computes for one point of its iteration space."""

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
    """`op` is a primitive's name, or one of these.

    load      `tensor` at `index`
    seed      the number in `tensor`, which is on the host
    constant  `value`
    index     the value of `index`
    inside    whether `index` lies in the range `value`
    across    the sum of its operand over the rows of a group
    """

    op: str
    dtype: torch.dtype
    operands: tuple[Scalar, ...] = ()
    tensor: Proxy | None = None
    index: Index = _ORIGIN
    value: Any = None


class Scalars:
    """Makes each distinct expression once, so that shared work is found by identity."""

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
        operands = operands or index.sources()
        key = op, dtype, operands, tensor, index, repr(value)
        if key not in self._made:
            self._made[key] = Scalar(op, dtype, operands, tensor, index, value)
        return self._made[key]


def identity(op: str, dtype: torch.dtype) -> float:
    if op == "sum":
        return 0
    if dtype.is_floating_point:
        return -math.inf if op == "amax" else math.inf
    return torch.iinfo(dtype).min if op == "amax" else torch.iinfo(dtype).max


def in_order(roots: Iterable[Scalar], known: Container[Scalar] = ()) -> list[Scalar]:
    """The expressions under `roots` that are not `known`, each after its operands."""
    done: dict[Scalar, None] = {}
    stack = [root for root in roots if root not in known][::-1]
    while stack:
        if waiting := [operand for operand in stack[-1].operands if operand not in done and operand not in known]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)
