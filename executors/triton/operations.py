"""The Triton text of each scalar primitive. Half values are held in float32, rounded after each op as in eager."""

from __future__ import annotations

import math

import torch

from jitcore.executors.common.source_writer import INFIX_TEMPLATES
from jitcore.executors.triton import float8
from jitcore.ir import prims
from jitcore.kernel.integers import is_small_integer
from jitcore.kernel.scalars import Scalar

TYPES = {dtype: f"tl.{str(dtype).removeprefix('torch.')}" for dtype in prims.DTYPES} | {torch.bool: "tl.int1"}

# Each table maps a primitive's name to a format string of its operands.
_ANY = {
    **INFIX_TEMPLATES,
    "abs": "tl.abs({0})",
    "where": "tl.where({0}, {1}, {2})",
}
# Triton's `//` and `%` truncate, as C's do.
_INTEGER = {
    **_ANY,
    "neg": "-{0}",
    "bitwise_not": "~{0}",
    "quotient": "{0} // {1}",
    "fmod": "{0} % {1}",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
}
# libdevice is what eager calls; Triton's own `exp` and `log` are approximations.
_FLOAT64 = {
    **_ANY,
    **{
        name: f"libdevice.{name}({{all}})"
        for name in (*prims.TRANSCENDENTAL, "floor", "ceil", "trunc", "fmod", "copysign")
    },
    "round": "libdevice.rint({0})",
    "fma": "tl.fma({all})",
    "neg": "{0} * -1.0",  # Triton negates by subtracting from zero, which loses the sign of a zero
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "signbit": "{0}.to(tl.int64, bitcast=True) < 0",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
}
# In float32, `/` and `tl.sqrt` are approximations too.
_FLOAT32 = {
    **_FLOAT64,
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "logistic2": "logistic2({0})",
    "signbit": "{0}.to(tl.int32, bitcast=True) < 0",
}
_TABLES = {torch.float32: _FLOAT32, torch.float64: _FLOAT64}
_SELECTING = ("where", "maximum", "minimum", "abs", "neg")  # apart from its sign, the result is one of the operands


def constant(value: float | str, dtype: torch.dtype, shape: str = "[]") -> str:
    """Return the text of a constant with an explicit type, since Triton would take a bare float for a float32."""
    wide = prims.compute_dtype(dtype)
    if isinstance(value, str):  # an argument of the kernel
        return f"tl.full({shape}, {value}, {TYPES[wide]})"
    if wide.is_floating_point and value == 0 and math.copysign(1, value) < 0:  # `tl.full` drops the sign
        return f"tl.full({shape}, 0.0, {TYPES[wide]}) * -1.0"
    if not wide.is_floating_point:
        text = repr(int(value))
    else:
        text = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {text}, {TYPES[wide]})"


def _cast(operand: str, source: torch.dtype, target: torch.dtype) -> str:
    """Return the text that converts an operand to the type in which `target` is computed."""
    if source in prims.FLOAT8:
        return _cast(float8.decoded(operand, source), torch.float32, target)
    if target in prims.FLOAT8:
        return float8.encoded(_cast(operand, source, torch.float32), target)
    if target is torch.bool:
        return f"{operand} != 0"
    steps = [prims.compute_dtype(target)] if prims.compute_dtype(source) is not prims.compute_dtype(target) else []
    if (first := prims.cast_through(source, target)) is not target:
        steps.insert(0, first)
    return operand + "".join(f".to({TYPES[step]})" for step in steps)


def unrounded(scalar: Scalar, operands: list[str]) -> str:
    """Return the text of a primitive on the named operands, in the type in which its result is computed."""
    source = scalar.operands[-1].dtype
    if scalar.op == "cast":
        return _cast(operands[0], source, scalar.dtype)
    if scalar.op == "bitwise_not" and source is torch.uint8:  # the interpreter cannot make an unsigned -1
        return f"{operands[0]} ^ {constant(255, source)}"
    return _TABLES.get(prims.compute_dtype(source), _INTEGER)[scalar.op].format(*operands, all=", ".join(operands))


def reduced(reduction: Scalar, block: str, dim: int) -> str:
    """Return the text that applies a reduction to one dimension of a block."""
    name = reduction.op.removeprefix("a")
    if name == "sum" or not reduction.dtype.is_floating_point:
        return f"tl.{name}({block}, {dim})"
    return f"tl.reduce({block}, {dim}, {name}_or_nan)"


def needs_rounding(scalar: Scalar) -> bool:
    """Return whether a primitive has a half type, and may compute a value which that type does not hold."""
    if scalar.dtype not in prims.HALVES or is_small_integer(scalar):
        return False
    choices = scalar.operands[1:] if scalar.op == "where" else scalar.operands
    return scalar.op not in _SELECTING or not all(_is_held(choice, scalar.dtype) for choice in choices)


def _is_held(scalar: Scalar, dtype: torch.dtype) -> bool:
    """Return whether every value of an expression is one of the half type `dtype`."""
    if scalar.op == "constant" and scalar.dtype is not dtype:
        return type(scalar.value) is float and scalar.value in (0, 1, -1, math.inf, -math.inf)
    return scalar.dtype is dtype


def rounded(name: str, dtype: torch.dtype) -> str:
    """Return the text that rounds a float32 variable to a half type, and leaves it a float32."""
    return f"round_to_bfloat16({name})" if dtype is torch.bfloat16 else f"{name}.to({TYPES[dtype]}).to(tl.float32)"
