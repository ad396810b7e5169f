"""Each scalar primitive in C++. Values of half types live in float, rounded after every op as in eager."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import torch

from jitcore.executors.scalars import Scalar
from jitcore.ir import philox, prims

_INTEGERS = {
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
}
TYPES = {**dict.fromkeys(prims.FLOATS, "float"), torch.float64: "double", **_INTEGERS, torch.bool: "bool"}
STORED = TYPES | {torch.bool: "unsigned char", torch.bfloat16: "unsigned short", torch.float16: "_Float16"}

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "bitwise_and": "&", "bitwise_or": "|",
    "bitwise_xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_ANY = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    "neg": "-{0}",
    "where": "{0} ? {1} : {2}",
    # NaN wins.
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
}
_INTEGER = {
    **_ANY,
    "abs": "{0} < 0 ? -{0} : {0}",
    "bitwise_not": "~{0}",
    "fmod": "{0} % {1}",
    "uniform": "uniform({0}, {1})",
}
LIBRARY = tuple(name for name in prims.TRANSCENDENTAL if name != "rsqrt")
_BUILTIN = {"abs": "fabs", "round": "rint", **{n: n for n in ("sqrt", "floor", "ceil", "trunc", "fmod", "copysign")}}


def _floating(suffix: str) -> dict[str, str]:
    return {
        **_ANY,
        **{name: f"{name}{suffix}({{all}})" for name in LIBRARY},
        **{name: f"__builtin_{builtin}{suffix}({{all}})" for name, builtin in _BUILTIN.items()},
        "rsqrt": f"1 / __builtin_sqrt{suffix}({{0}})",
        "signbit": f"__builtin_copysign{suffix}(1, {{0}}) < 0",
    }


_TABLES = {"float": _floating("f"), "double": _floating(""), "bool": _INTEGER | {"bitwise_not": "!{0}"}}
_HELPERS = {
    "bfloat16": """\
static inline float from_bfloat16(unsigned bits) { return __builtin_bit_cast(float, bits << 16); }
static inline unsigned to_bfloat16(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}""",
    "uniform": f"""\
__attribute__((always_inline)) static inline float uniform(u64 seed, u64 counter) {{
    unsigned a = counter, b = counter >> 32, c = 0, d = 0, low = seed, high = seed >> 32;
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {{
        const unsigned first = a * {philox.MULTIPLIERS[0]}u, second = c * {philox.MULTIPLIERS[1]}u;
        const unsigned next = unsigned(u64(c) * {philox.MULTIPLIERS[1]}u >> 32) ^ b ^ low;
        c = unsigned(u64(a) * {philox.MULTIPLIERS[0]}u >> 32) ^ d ^ high;
        a = next, b = second, d = first, low += {philox.KEY_STEPS[0]}u, high += {philox.KEY_STEPS[1]}u;
    }}
    return int(a >> 8) * 0x1p-24f;
}}""",
}


def preamble(body: str, has_vector_form: Callable[[str, int], bool]) -> list[str]:
    """What `body` needs. It includes no header, since reading one would take longer than compiling the kernel."""
    lines = ["using i64 = long long;", "using u64 = unsigned long long;"]
    for name in LIBRARY:
        arity = 2 if name in ("pow", "atan2", "hypot") else 1
        for function, kind in ((f"{name}f", "float"), (name, "double")):
            if re.search(rf"\b{function}\(", body):
                vector = '__attribute__((simd("notinbranch"))) ' * has_vector_form(function, arity)
                lines.append(f'extern "C" {vector}{kind} {function}({", ".join([kind] * arity)}) noexcept;')
    return lines + [text for name, text in _HELPERS.items() if f"{name}(" in body]


def constant(value: float | str, dtype: torch.dtype) -> str:
    if isinstance(value, str):  # a parameter
        return value
    if not dtype.is_floating_point:
        return f"{int(value)}LL" if value != -(2**63) else "-1LL - 0x7fffffffffffffffLL"
    if math.isfinite(value):
        return repr(float(value))
    return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"


def widened(text: str, dtype: torch.dtype) -> str:
    """From an element in memory."""
    return f"from_bfloat16({text})" if dtype is torch.bfloat16 else text


def narrowed(text: str, dtype: torch.dtype) -> str:
    return {torch.bfloat16: f"to_bfloat16({text})", torch.float16: f"_Float16(float({text}))"}.get(dtype, text)


def apply(scalar: Scalar, operands: list[str]) -> str:
    """Its value converts to the result's type where it is assigned."""
    source, target = scalar.operands[-1].dtype, scalar.dtype
    if scalar.op != "cast":
        text = _TABLES.get(TYPES[source], _INTEGER)[scalar.op].format(*operands, all=", ".join(operands))
    elif source.is_floating_point and target in prims.INTEGERS and target.itemsize < 4:
        text = f"i64({operands[0]})"  # so that it wraps as in eager
    else:
        text = operands[0]
    return widened(narrowed(text, target), target)
