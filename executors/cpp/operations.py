"""The C++ text of each scalar primitive. Half values are held in float, rounded after each op as in eager."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import torch

from jitcore.executors.common.source_writer import INFIX_TEMPLATES
from jitcore.ir import philox, prims
from jitcore.kernel.integers import is_small_integer
from jitcore.kernel.scalars import Scalar

_INTEGERS = {
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
}
# The type of each dtype in a variable.
TYPES = {**dict.fromkeys(prims.FLOATS, "float"), torch.float64: "double", **_INTEGERS, torch.bool: "bool"}
# The type in the kernel's own arrays. GCC does not vectorise loads of a bool.
HELD = TYPES | {torch.bool: "int"}
# The type in a tensor's memory.
STORED = TYPES | {torch.bool: "u8", torch.bfloat16: "unsigned short", torch.float16: "_Float16"}

# Each table maps a primitive's name to a format string of its operands.
_ANY = {
    **INFIX_TEMPLATES,
    "div": "{0} / {1}",
    "quotient": "{0} / {1}",
    "neg": "-{0}",
    "where": "{0} ? {1} : {2}",
    # These return NaN if either operand is NaN.
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
}
_INTEGER = {
    **_ANY,
    "abs": "{0} < 0 ? -{0} : {0}",
    "bitwise_not": "~{0}",
    "fmod": "{0} % {1}",
}
LIBRARY = tuple(name for name in prims.TRANSCENDENTAL if name != "rsqrt")  # the primitives that call libm
_BUILTIN = {"abs": "fabs", "round": "rint", **{n: n for n in ("sqrt", "floor", "ceil", "trunc", "fmod", "copysign")}}


def _floating(suffix: str) -> dict[str, str]:
    """Return the table for a floating-point type whose C functions end in `suffix`."""
    return {
        **_ANY,
        **{name: f"{name}{suffix}({{all}})" for name in LIBRARY},
        **{name: f"__builtin_{builtin}{suffix}({{all}})" for name, builtin in _BUILTIN.items()},
        "fma": "multiply_add({all})",
        "rsqrt": f"1 / __builtin_sqrt{suffix}({{0}})",
        "signbit": f"__builtin_copysign{suffix}(1, {{0}}) < 0",
    }


_TABLES = {
    "float": _floating("f") | {"exp": "exponential({0})", "logistic2": "1 / (1 + exp2f(-{0}))"},
    "double": _floating(""),
    "bool": _INTEGER | {"bitwise_not": "!{0}"},
}
_PHILOX_ROUND = (
    f"    first = u64(a) * {philox.MULTIPLIERS[0]}u, second = u64(c) * {philox.MULTIPLIERS[1]}u;\n"
    "    a = unsigned(second >> 32) ^ b ^ low, b = second, c = unsigned(first >> 32) ^ d ^ high, d = first;\n"
    f"    low += {philox.KEY_STEPS[0]}u, high += {philox.KEY_STEPS[1]}u;\n"
)
_INLINE = "__attribute__((always_inline)) static inline"
_HELPERS = {
    "bfloat16": f"""\
{_INLINE} float from_bfloat16(unsigned bits) {{ return __builtin_bit_cast(float, bits << 16); }}
{_INLINE} unsigned to_bfloat16(float exact) {{ return __builtin_bit_cast(unsigned, exact) >> 16; }}
{_INLINE} float round_bfloat16(float value) {{
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return __builtin_bit_cast(float, value != value ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}}""",
    # Where the processor has no such instruction, eager rounds twice as well.
    "multiply_add": f"""\
#if defined(__FP_FAST_FMA) || defined(__FMA__)
{_INLINE} float multiply_add(float a, float b, float c) {{ return __builtin_fmaf(a, b, c); }}
{_INLINE} double multiply_add(double a, double b, double c) {{ return __builtin_fma(a, b, c); }}
#else
template <class T> {_INLINE} T multiply_add(T a, T b, T c) {{ return a * b + c; }}
#endif""",
    "opaque": f"""\
{_INLINE} int opaque(int mask) {{ asm("" : "+r"(mask)); return mask; }}""",
    "blend": f"""\
int bits_like(float);
i64 bits_like(double);
template <class T> {_INLINE} T blend(int mask, T a, T b) {{
    if constexpr (T(0.5) == 0) return (a & T(mask)) | (b & T(~mask));
    else {{
        using Bits = decltype(bits_like(a));
        return __builtin_bit_cast(T, blend(mask, __builtin_bit_cast(Bits, a), __builtin_bit_cast(Bits, b)));
    }}
}}""",
    # This is `philox.uniform`. `uniform_run` draws a run of the pattern `CONSECUTIVE`, with one call for four numbers.
    "uniform(?:_run)?": f"""\
{_INLINE} float to_unit(unsigned bits) {{ return float(bits) * 0x1p-32f + 0x1p-33f; }}
{_INLINE} void philox(u64 seed, u64 call, unsigned& a, unsigned& b, unsigned& c, unsigned& d) {{
    unsigned low = seed, high = seed >> 32;
    u64 first, second;
    a = call, b = call >> 32, d = 0;
{_PHILOX_ROUND * 10}}}
{_INLINE} float uniform(u64 seed, u64 offset, u64 position, u64 threads, u64 vector, u64 words) {{
    const u64 ordinal = position / (vector * threads) * vector + position % vector;
    unsigned a, b, c = position / vector % threads, d, word = ordinal % words;
    philox(seed, (offset >> 2) + ordinal / words, a, b, c, d);
    return to_unit(word < 2 ? (word == 0 ? a : b) : (word == 2 ? c : d));
}}
static inline const float* uniform_run(float* numbers, u64 seed, u64 offset, u64 first, i64 count) {{
    const i64 calls = (i64(first % 4) + count + 3) / 4;
#pragma omp simd
    for (i64 n = 0; n < calls; ++n) {{
        unsigned a, b, c = 0, d;
        philox(seed, (offset >> 2) + first / 4 + n, a, b, c, d);
        numbers[4 * n] = to_unit(a), numbers[4 * n + 1] = to_unit(b);
        numbers[4 * n + 2] = to_unit(c), numbers[4 * n + 3] = to_unit(d);
    }}
    return numbers + first % 4;
}}""",
    # libmvec's `expf` takes a slow scalar path for a masked score or a large logit. Ours is within 1.5 ulps everywhere.
    "exponential": f"""\
#ifdef __FP_FAST_FMAF
#define MUL_ADD __builtin_fmaf
#else
#define MUL_ADD(a, b, c) ((a) * (b) + (c))
#endif
{_INLINE} float exponential(float x) {{
    const bool vanishes = x < -104.f;
    const float bounded = vanishes ? 0.f : x > 89.f ? 89.f : x;
    const float shifted = MUL_ADD(bounded, 1.44269504f, 0x1.8p23f), n = shifted - 0x1.8p23f;
    const float r = MUL_ADD(n, 2.12194440e-4f, MUL_ADD(n, -0.693359375f, bounded));
    float sum = 1.f / 5040;
    sum = MUL_ADD(MUL_ADD(MUL_ADD(sum, r, 1.f / 720), r, 1.f / 120), r, 1.f / 24);
    sum = MUL_ADD(MUL_ADD(MUL_ADD(MUL_ADD(sum, r, 1.f / 6), r, 0.5f), r, 1.f), r, 1.f);
    // Two to the n in two factors, since it may lie outside the normal range.
    const int power = __builtin_bit_cast(int, shifted) - 0x4b400000, half = power >> 1;
    const int first = (half + 127) << 23, second = (power - half + 127) << 23;
    const float y = sum * __builtin_bit_cast(float, first) * __builtin_bit_cast(float, second);
    return vanishes ? 0.f : y;
}}""",
}


def preamble(body: str, has_vector_form: Callable[[str, int], bool]) -> list[str]:
    """Return the declarations and helpers that `body` needs.

    They include no header, since reading one would take longer than compiling the kernel.
    """
    lines = [
        "using i8 = signed char;",
        "using u8 = unsigned char;",
        "using i64 = long long;",
        "using u64 = unsigned long long;",
    ]
    for name in LIBRARY:
        arity = 2 if name in ("pow", "atan2", "hypot") else 1
        for function, kind in ((f"{name}f", "float"), (name, "double")):
            if function in body and re.search(rf"\b{function}\(", body):
                vector = '__attribute__((simd("notinbranch"))) ' if has_vector_form(function, arity) else ""
                lines.append(f'extern "C" {vector}{kind} {function}({", ".join([kind] * arity)}) noexcept;')
    return lines + [text for name, text in _HELPERS.items() if re.search(rf"{name}[(<]", body)]


def constant(value: float | str, dtype: torch.dtype) -> str:
    """Return the text of a constant, or of the parameter whose name `value` is."""
    if isinstance(value, str):  # a parameter
        return value
    if not dtype.is_floating_point:
        return f"{int(value)}LL" if value != -(2**63) else "-1LL - 0x7fffffffffffffffLL"
    if math.isfinite(value):
        return repr(float(value))
    if math.isnan(value):
        return '__builtin_nan("")'
    return "-__builtin_inf()" if value < 0 else "__builtin_inf()"


def widened(text: str, dtype: torch.dtype) -> str:
    """Return the text that converts an element in memory to the type in which it is computed."""
    return f"from_bfloat16({text})" if dtype is torch.bfloat16 else text


def rounded(text: str, dtype: torch.dtype) -> str:
    """Return the text that rounds a value to `dtype` if that is a half type."""
    return {torch.bfloat16: f"round_bfloat16({text})", torch.float16: f"_Float16(float({text}))"}.get(dtype, text)


def narrowed(text: str, dtype: torch.dtype, exact: bool) -> str:
    """Return the text that converts a value to an element in memory. An `exact` value is rounded already."""
    if dtype is not torch.bfloat16:
        return rounded(text, dtype)
    return f"to_bfloat16({text if exact else rounded(text, dtype)})"


def apply(scalar: Scalar, operands: list[str]) -> str:
    """Return the text of a primitive on the named operands. The assignment converts it to the result's type."""
    source, target = scalar.operands[-1].dtype, scalar.dtype
    if scalar.op == "uniform":
        text = f"uniform({', '.join((*operands, *map(str, scalar.value)))})"
    elif scalar.op != "cast":
        text = _TABLES.get(TYPES[source], _INTEGER)[scalar.op].format(*operands, all=", ".join(operands))
    elif source is torch.bool:
        text = f"{operands[0]} ? {TYPES[target]}(1) : {TYPES[target]}(0)"  # GCC vectorises this, and not a conversion
    elif (first := prims.cast_through(source, target)) is not target:
        text = f"{TYPES[first]}({operands[0]})"
    else:
        text = operands[0]
    return text if is_small_integer(scalar) else rounded(text, target)
