"""The Triton functions that kernels call for what the language has no word for.

They are text, so that a kernel's source is complete by itself, in a reproducer too.
"""

from __future__ import annotations

import re

from jitcore.executors.triton import float8

SOURCES = {
    **float8.HELPERS,
    # `tl.max` and `tl.min` skip NaN, which torch's reductions return.
    "max_or_nan": """
def max_or_nan(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
    "min_or_nan": """
def min_or_nan(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
    # This packs two rounded values. With zero in the low half, the pair is the float32 that is wanted. A cast there and
    # back takes two instructions, of which one runs on the special-function unit.
    "round_to_bfloat16": """
def round_to_bfloat16(x):
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
""",
    # A cast of a byte runs on the special-function unit, at an eighth of the rate of other instructions. This adds the
    # byte to the bits of 1.5 * 2 ** 23, whose last place is worth 1, and adds a small whole `offset` for nothing.
    "byte_to_float": """
def byte_to_float(x, offset: tl.constexpr):
    return (x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - (12582912.0 - offset)
""",
    # The compiler would narrow a mask or a shift to 16 bits again, and then spend instructions on packing pairs.
    "widened_byte": """
def widened_byte(x):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x.to(tl.int32)], tl.int32, True, 1)
""",
    # Both instructions flush denormals. That is harmless for a power that is added to 1, and the reciprocal is taken of
    # a quarter so that it stays normal. PTX does not promise that the reciprocal of 1 is exact, and callers subtract
    # the result from 1.
    "logistic2": """
def logistic2(x):
    power = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x * -1.0], tl.float32, True, 1)
    quarter = tl.fma(power, 0.25, 0.25)
    inverse = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [quarter], tl.float32, True, 1)
    return tl.where(x > 24.0, 1.0, inverse * 0.25)
""",
    # It is one instruction, and flushes denormals. That is harmless for a term of a sum that is at least 1.
    "flushed_exp2": """
def flushed_exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
""",
    # This is `philox.uniform`. It reads as one call of Philox for each element, but the compiler sees that neighbours
    # in a thread have the same counter, and makes one call for all four.
    "uniform": """
def uniform(seed, offset, position, threads: tl.constexpr, vector: tl.constexpr, words: tl.constexpr):
    turn = position // vector
    if vector > words:
        call = turn // threads * (vector // words) + position // words % (vector // words)
        word = position % words
    else:
        call = turn // threads // (words // vector)
        word = turn // threads % (words // vector) * vector + position % vector
    counter = (offset.to(tl.uint64) >> 2) + call.to(tl.uint64)
    thread = (turn % threads).to(tl.uint32)
    a, b, c, d = tl.philox(seed, counter.to(tl.uint32), (counter >> 32).to(tl.uint32), thread, thread * 0)
    bits = tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d))
    return tl.fma(bits.to(tl.float32), 2.3283064365386963e-10, 1.1641532182693481e-10)
""",
}


def definitions(source: str) -> str:
    """Return the source of the helpers that a kernel's `source` uses."""
    return "".join(f"@triton.jit{text}\n\n" for name, text in SOURCES.items() if re.search(rf"\b{name}\b", source))
