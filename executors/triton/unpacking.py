"""Writes the primitives that turn packed bytes into floats, as quantized weights need, in few instructions."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from jitcore.executors.common.source_writer import INFIX_TEMPLATES
from jitcore.ir import prims
from jitcore.kernel.description import SubKernel
from jitcore.kernel.integers import is_small_integer
from jitcore.kernel.scalars import Scalar


def _is_byte_as_float(scalar: Scalar) -> bool:
    is_of_byte = scalar.op == "cast" and scalar.operands[0].dtype in (torch.int8, torch.uint8)
    return is_of_byte and prims.compute_dtype(scalar.dtype) is torch.float32


def bit_fields(subkernel: SubKernel) -> set[Scalar]:
    """Return the masks and shifts of unsigned bytes that only end up as floats. These are held in 32 bits."""
    found, needed_as_bytes = set(), {store.value for store in subkernel.stores}
    for scalar in reversed(subkernel.scalars):
        extracts = scalar.op in ("bitwise_and", "bitwise_right_shift") and scalar.dtype is torch.uint8
        if extracts and scalar not in needed_as_bytes:
            found.add(scalar)
        elif not _is_byte_as_float(scalar):
            needed_as_bytes.update(scalar.operands)
    return found


def text(scalar: Scalar, names: Mapping[Scalar, str], fields: set[Scalar]) -> str | None:
    """Return the text of a primitive that unpacks or converts a byte, or None for any other. It needs no rounding."""
    if scalar in fields:
        whole, other = scalar.operands
        return INFIX_TEMPLATES[scalar.op].format(f"widened_byte({names[whole]})", names[other])
    if _is_byte_as_float(scalar):
        return f"byte_to_float({names[scalar.operands[0]]}, 0)"
    if scalar.op in ("add", "sub") and _is_byte_as_float(scalar.operands[0]) and is_small_integer(scalar):
        cast, zero_point = scalar.operands
        if zero_point.op == "constant" and cast.operands[0] in names:
            offset = zero_point.value if scalar.op == "add" else -zero_point.value
            return f"byte_to_float({names[cast.operands[0]]}, {int(offset)})"
    return None
