"""Finds bounds on the integers that a score function or a mask function computes from positions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitcore.kernel.scalars import Scalar, in_order

Interval = tuple[int, int]  # both ends are included


def _corners(op: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval]:
    """Return the rule for an operation that takes its extremes at the ends of its operands' intervals."""

    def rule(a: Interval, b: Interval) -> Interval:
        values = [op(x, y) for x in a for y in b]
        return min(values), max(values)

    return rule


def _magnitude(a: Interval) -> int:
    return max(-a[0], a[1])


def _no_larger(a: Interval, b: Interval) -> Interval:
    """Return the bounds of a quotient or a remainder."""
    return (0, a[1]) if min(a[0], b[0]) >= 0 else (-_magnitude(a), _magnitude(a))


def _bitwise(*operands: Interval) -> Interval:
    limit = 1 << max(map(_magnitude, operands)).bit_length()
    return 0 if all(low >= 0 for low, _ in operands) else -limit, limit - 1


_RULES: dict[str, Callable[..., Interval]] = {
    **{name: _corners(getattr(operator, name)) for name in ("add", "sub", "mul")},
    **dict.fromkeys(("quotient", "fmod"), _no_larger),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _bitwise),
    "maximum": _corners(max),
    "minimum": _corners(min),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (0, _magnitude(a)),
    "cast": lambda a: a,
    "where": lambda test, a, b: (min(a[0], b[0]), max(a[1], b[1])),
}


def _of_type(dtype: torch.dtype) -> Interval:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def intervals(roots: Sequence[Scalar], symbolic_limit: int) -> dict[Scalar, Interval]:
    """Return the bounds of each integer that `roots` need, if no symbolic number is beyond `symbolic_limit`."""

    def largest(number: Any) -> int:
        return number if isinstance(number, int) else symbolic_limit

    found: dict[Scalar, Interval] = {}
    for scalar in (scalar for scalar in in_order(roots) if not scalar.dtype.is_floating_point):
        low, high = whole = _of_type(scalar.dtype)
        if scalar.op == "position":
            low, high = 0, largest(scalar.value.size) - 1
        elif scalar.op == "in_range":
            low, high = 0, largest(scalar.value[1]) - 1
        elif scalar.op == "constant":
            low, high = (scalar.value,) * 2 if isinstance(scalar.value, int) else (-symbolic_limit, symbolic_limit)
        elif scalar.op in _RULES and all(operand in found for operand in scalar.operands):
            low, high = _RULES[scalar.op](*map(found.__getitem__, scalar.operands))
        found[scalar] = (low, high) if whole[0] <= low and high <= whole[1] else whole  # else it may wrap around
    return found
