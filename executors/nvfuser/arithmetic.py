"""Translates the elementwise primitives into nvFuser's ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from jitcore.executors.nvfuser.definition import Definition, Unsupported, Val, type_of
from jitcore.executors.nvfuser.movement import broadcast
from jitcore.ir import layout, philox, prims

_WORD = 0xFFFFFFFF


def cast(fd: Definition, x: Val, dtype: torch.dtype) -> Val:
    """Convert a value to a dtype. Conversions to and from half types go through float32, as in eager."""
    steps = prims.compute_dtype(x.dtype), prims.compute_dtype(prims.cast_through(x.dtype, dtype)), dtype
    for step in steps if x.dtype is not dtype else ():
        if step is torch.bool and x.dtype is not step:
            x = op(fd, "ne", x, 0)
        elif x.dtype is not step:
            x = fd.call("cast", x, type_of(step), dtype=step, shape=x.shape, filled=x.filled)
    return x


def op(fd: Definition, name: str, *operands: Any) -> Val:
    """Apply one of nvFuser's elementwise ops to values, which are broadcast, and to Python numbers."""
    values = [x for x in operands if isinstance(x, Val)]
    shapes = [x.shape for x in values if x.shape is not None]
    shape, dtype = layout.broadcast_shape(*shapes) if shapes else None, values[-1].dtype
    args = [x if isinstance(x, Val) else fd.constant(x, dtype) for x in operands]
    args = [x if x.shape is None or shape is None else broadcast(fd, x, shape) for x in args]
    dtype = torch.bool if name in prims.PREDICATES else dtype
    return fd.call(name, *args, dtype=dtype, shape=shape, filled=any(x.filled for x in args))


def _abs(fd: Definition, x: Val) -> Val:
    # nvFuser's own `abs` negates whatever is not above zero, and so turns 0.0 into -0.0.
    return op(fd, "where", op(fd, "signbit", x), op(fd, "neg", x), x) if x.dtype.is_floating_point else op(fd, "abs", x)


def _copysign(fd: Definition, *operands: Any) -> Val:
    dtype = next(x.dtype for x in operands if isinstance(x, Val))
    x, sign = (
        x if isinstance(x, Val) else fd.call("full", [], fd.constant(x, dtype), type_of(dtype), dtype=dtype, shape=())
        for x in operands
    )
    return op(fd, "where", op(fd, "ne", op(fd, "signbit", x), op(fd, "signbit", sign)), op(fd, "neg", x), x)


def _fma(fd: Definition, a: Any, b: Any, c: Any) -> Val:
    # nvFuser has no such op, and contraction is off for the whole kernel, so this product is rounded.
    return op(fd, "add", op(fd, "mul", a, b), c)


def _logistic2(fd: Definition, x: Val) -> Val:
    return op(fd, "truediv", 1.0, op(fd, "add", op(fd, "exp2", op(fd, "neg", x)), 1.0))


def _missing(fd: Definition, *operands: Any) -> Val:
    raise Unsupported("it has no such op")


def _renamed(name: str, fd: Definition, *operands: Any) -> Val:
    return op(fd, name, *operands)


# Every other primitive has an op of the same name and meaning.
_SPECIAL: dict[str, Callable[..., Val]] = {
    "div": partial(_renamed, "truediv"),
    "quotient": partial(_renamed, "div"),
    "abs": _abs,
    "copysign": _copysign,
    "fma": _fma,
    "logistic2": _logistic2,
    "hypot": _missing,
}


def pointwise(fd: Definition, name: str, operands: list[Any], dtype: torch.dtype) -> Val:
    """Translate an elementwise primitive. Half types are computed in float32, and the result is rounded."""
    wide = [cast(fd, x, prims.compute_dtype(x.dtype)) if isinstance(x, Val) else x for x in operands]
    return cast(fd, _SPECIAL.get(name, partial(_renamed, name))(fd, *wide), dtype)


def uniform(fd: Definition, seed: Val, offset: Val | int, positions: Val, pattern: philox.Pattern) -> Val:
    """Return the numbers of `philox.uniform`, computed in integer ops.

    nvFuser's own random numbers depend on its schedule, so no other kernel could draw them again.
    """
    do = partial(op, fd)

    def words(x: Val) -> tuple[Val, Val]:
        """Return the high and the low 32 bits of a value."""
        return do("bitwise_right_shift", x, 32), do("bitwise_and", x, _WORD)

    def product(x: Val, multiplier: int) -> tuple[Val, Val]:
        """Return the high and the low 32 bits of the product of two unsigned 32-bit numbers."""
        high, low = words(do("mul", x, multiplier - (1 << 32)))  # the multiplier itself would overflow an int64
        return do("add", high, x), low

    threads, vector, used = pattern
    turn = do("div", positions, vector)
    ordinal = do("add", do("mul", do("div", turn, threads), vector), do("fmod", positions, vector))
    first_call = offset >> 2 if isinstance(offset, int) else do("bitwise_right_shift", offset, 2)
    first_call = first_call if isinstance(first_call, int) else do("bitwise_and", first_call, (1 << 62) - 1)
    b, a = words(do("add", do("div", ordinal, used), first_call))
    c, d = do("fmod", turn, threads), do("bitwise_and", a, 0)
    for step in range(10):
        pairs = zip(words(seed)[::-1], philox.KEY_STEPS)
        keys = [do("bitwise_and", do("add", key, step * increment), _WORD) for key, increment in pairs]
        (high_a, low_a), (high_c, low_c) = map(product, (a, c), philox.MULTIPLIERS)
        a, c = (do("bitwise_xor", do("bitwise_xor", x, y), key) for x, y, key in zip((high_c, high_a), (b, d), keys))
        b, d = low_c, low_a
    for word, bits in enumerate((b, c, d), 1):
        a = do("where", do("eq", do("fmod", ordinal, used), word), bits, a)
    return do("add", do("mul", cast(fd, a, torch.float32), 2.0**-32), 2.0**-33)
