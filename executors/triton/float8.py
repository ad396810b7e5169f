"""The Triton text for float8 values, which a kernel holds as their bits.

The conversions are integer arithmetic. A GPU's own instruction is missing before sm_89, and it always saturates, where
eager gives an infinity or, in some versions, NaN.
"""

from __future__ import annotations

from functools import cache

import torch

from jitcore import _torch

HELPERS = {
    # Adding a power of two whose last place is the float8's rounds to nearest even, and leaves the count of such
    # places in the sum's low bits. That count carries into the exponent by itself, and it serves subnormals too.
    "to_float8": """
def to_float8(x, digits: tl.constexpr, least: tl.constexpr, limit: tl.constexpr):
    size = tl.minimum(tl.abs(x), limit)
    power = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, least << 23)
    places = (size + (power + (23 - digits << 23)).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    code = tl.where(x != x, 0x7F, places + (power >> 23 - digits) - (least << digits))
    return (code | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
""",
    # Both types are the leading bits of a float16. That of e4m3 has one more bit of exponent, and so another bias.
    "from_e5m2": """
def from_e5m2(bits):
    return (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
""",
    "from_e4m3": """
def from_e4m3(bits):
    wide = bits.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4001
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), wide.to(tl.float16, bitcast=True).to(tl.float32) * 256.0)
""",
}


@cache
def _e4m3_limit() -> float:
    """Return what a large number is clamped to: the largest e4m3 if torch saturates, or else the place of NaN."""
    with _torch.without_modes():
        return 480.0 if torch.tensor(1e3, dtype=torch.float32, device="cpu").to(torch.float8_e4m3fn).isnan() else 448.0


def encoded(value: str, dtype: torch.dtype) -> str:
    """Return the text that rounds a float32 to the bits of a float8."""
    # The digits after the point, the float32 exponent of the least normal number, and the limit.
    arguments = (2, 113, 65536.0) if dtype is torch.float8_e5m2 else (3, 121, _e4m3_limit())
    return f"to_float8({value}, {', '.join(map(str, arguments))})"


def decoded(bits: str, dtype: torch.dtype) -> str:
    """Return the text that converts the bits of a float8 to float32."""
    return f"from_{'e5m2' if dtype is torch.float8_e5m2 else 'e4m3'}({bits})"
