"""Recognises expressions that are small whole numbers, such as quantized weights. A half type holds those exactly."""

from __future__ import annotations

import torch

from jitcore.kernel.scalars import Scalar

_LARGEST_EXACT = 256  # bfloat16 holds every whole number up to this one
_UNBOUNDED, _SEARCH_DEPTH = 1 << 64, 6
_TYPE_BOUNDS = {torch.bool: 1, torch.int8: 128, torch.uint8: 255}


def _whole_constant(scalar: Scalar) -> int | None:
    is_number = scalar.op == "constant" and type(scalar.value) in (int, float)
    return int(scalar.value) if is_number and float(scalar.value).is_integer() else None


def _bound(scalar: Scalar, depth: int) -> int:
    """Return a bound on the size of an expression that is known to be a whole number, and otherwise `_UNBOUNDED`."""
    bound = _TYPE_BOUNDS.get(scalar.dtype, _UNBOUNDED)
    if (constant := _whole_constant(scalar)) is not None:
        return abs(constant)
    if scalar.op in ("bitwise_and", "bitwise_right_shift"):
        if (constant := _whole_constant(scalar.operands[1])) is None or constant < 0:
            return bound
        return min(bound, constant) if scalar.op == "bitwise_and" else -(-bound >> constant)
    # A negative number wraps round to a large one in an unsigned type.
    wraps = scalar.dtype is torch.uint8 and scalar.op != "where"
    if not depth or wraps or scalar.op not in ("cast", "add", "sub", "where"):
        return bound
    found = 0
    for operand in scalar.operands:
        size = _bound(operand, depth - 1)
        found = found + size if scalar.op in ("add", "sub") else max(found, size)
        if found >= bound:
            return bound
    return found


def is_small_integer(scalar: Scalar) -> bool:
    """Return whether an expression is a whole number that both half types hold exactly."""
    return _bound(scalar, _SEARCH_DEPTH) <= _LARGEST_EXACT
