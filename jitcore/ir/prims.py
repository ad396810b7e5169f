"""The primitives that fusing executors implement, with their meaning in torch and their stride rules.

Operands of a pointwise primitive broadcast and share one dtype; a Python number takes that dtype.
On half types it computes in float32 and rounds its result, as eager does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.ir import layout, philox
from jitcore.ir.layout import Shape
from jitcore.ir.trace import Kind, Op
from jitcore.ir.values import Proxy

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)

# Results that two correct implementations may round differently.
TRANSCENDENTAL = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "erf", "erfc", "pow", "atan2", "hypot",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
)  # fmt: skip
PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "signbit")
_EXACT = (
    "add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "ceil", "trunc", "round", "fmod", "copysign",
    "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not",
)  # fmt: skip


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def cast_through(source: torch.dtype, target: torch.dtype) -> torch.dtype:
    """Return the type that eager converts to first. A float that a small integer cannot hold wraps from there."""
    if source.is_floating_point and target in (torch.uint8, torch.int8, torch.int16):
        return torch.int64 if target is torch.uint8 else torch.int32
    return target


def _pointwise(fn: Callable[..., Tensor], *args: Any) -> Tensor:
    like = next(arg for arg in args if isinstance(arg, Tensor))
    wide = compute_dtype(like.dtype)
    result = fn(*(a.to(wide) if isinstance(a, Tensor) else like.new_full((), a, dtype=wide) for a in args))
    return result if result.dtype is torch.bool else result.to(like.dtype)


def _strided(x: Tensor, shape: Shape, strides: Shape, shift: int) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + shift)


def _iota(shape: Shape, steps: Shape, device: torch.device) -> Tensor:
    return torch.arange(layout.span(shape, steps), device=device).as_strided(shape, steps).clone()


def _embed(x: Tensor, rest: Any, shape: Shape, starts: Shape) -> Tensor:
    result = rest.expand(shape).clone() if isinstance(rest, Tensor) else x.new_full(shape, rest)
    result[tuple(slice(start, start + size) for start, size in zip(starts, x.shape))] = x
    return result


def _taken_shape(x: Any, index: Any, dim: int) -> Shape:
    return layout.broadcast_shape((*x.shape[:dim], 1, *x.shape[dim + 1 :]), tuple(index.shape))


def _take(x: Tensor, index: Tensor, dim: int) -> Tensor:
    shape = _taken_shape(x, index, dim)
    return x.expand((*shape[:dim], -1, *shape[dim + 1 :])).gather(dim, index.expand(shape))


def _in_range(index: Tensor, low: int, size: int) -> Tensor:
    valid, message = ((index >= low) & (index < size)).all(), f"an index is out of range for a dimension of size {size}"
    if index.is_cuda and _torch.is_capturing():  # the host cannot wait for the answer
        _torch.assert_on_device(valid, message)
    elif not valid:
        raise IndexError(message)
    return index % size


def uniform_at(seed: Tensor, positions: Tensor) -> Tensor:
    """Return the numbers that `uniform` gives at these positions in a contiguous result."""
    return (philox.bits(seed.reshape(()), positions) >> 8).float() * 2.0**-24


def _uniform(seed: Tensor, shape: Shape, device: torch.device) -> Tensor:
    return uniform_at(seed, _iota(shape, layout.contiguous_strides(shape), device))


_MEANINGS: dict[Kind, dict[str, Callable[..., Any]]] = {
    Kind.POINTWISE: {
        **{name: partial(_pointwise, getattr(torch, name)) for name in (*_EXACT, *TRANSCENDENTAL, *PREDICATES)},
        "quotient": partial(_pointwise, partial(torch.div, rounding_mode="trunc")),
        "where": lambda test, a, b: _pointwise(lambda x, y: torch.where(test, x, y), a, b),
        "cast": lambda x, dtype: x.to(dtype, copy=True),
        # A copy of `x` broadcast to `shape`, which gives a result its final layout.
        "copy": lambda x, shape: x.expand(shape).clone(),
        "full": lambda shape, value, dtype, device: torch.full(shape, value, dtype=dtype, device=device),
        # At each position, the dot product of its coordinates with `steps`.
        "iota": _iota,
        # `x` at `starts` within `shape`, and `rest` everywhere else.
        "embed": _embed,
        # `torch.gather` with broadcasting. Its index has come through `in_range`, which raises or wraps.
        "take": _take,
        "in_range": _in_range,
        # Random in [0, 1), a function of each position and of a seed, which comes from SEED or DEVICE_SEED.
        "uniform": _uniform,
    },
    # The reduced dimensions stay, with size one. NaN wins in amax and amin.
    Kind.REDUCTION: {
        "sum": lambda x, dims: x.sum(dims, keepdim=True, dtype=x.dtype),
        "amax": lambda x, dims: x.amax(dims, keepdim=True),
        "amin": lambda x, dims: x.amin(dims, keepdim=True),
    },
    # Any view at all: new sizes and strides over the same memory, `shift` elements after x's first.
    Kind.VIEW: {"strided": _strided},
    Kind.WRITE: {"copy_": lambda destination, source: destination.copy_(source)},
}
OPS = {name: Op(f"prims.{name}", fn, kind) for kind, table in _MEANINGS.items() for name, fn in table.items()}
KINDS = frozenset(_MEANINGS)
# The first has no dimensions and is on the host, and a kernel takes its value. The second has one, and is loaded.
SEED = Op("prims.seed", philox.draw_seed, Kind.LIBRARY, ordered=True, random=True)
DEVICE_SEED = Op("prims.device_seed", philox.draw_device_seed, Kind.LIBRARY, ordered=True, random=True)


def short_name(op: Op) -> str:
    return op.name.removeprefix("prims.")


def infer(name: str, args: tuple[Any, ...]) -> tuple[torch.dtype, torch.device, Shape, Shape]:
    """The dtype, device, shape and strides of a pointwise or reduction primitive's result."""
    if name in ("full", "iota"):
        return args[2] if name == "full" else torch.int64, args[-1], args[0], layout.contiguous_strides(args[0])
    if name == "uniform":
        return torch.float32, args[2], args[1], layout.contiguous_strides(args[1])
    if name in ("embed", "take"):
        shape = args[2] if name == "embed" else _taken_shape(*args)
        return args[0].dtype, args[0].device, shape, layout.contiguous_strides(shape)
    tensors = [arg for arg in args if isinstance(arg, Proxy)]
    last = tensors[-1]
    if OPS[name].kind is Kind.REDUCTION:
        shape = tuple(1 if dim in args[1] else size for dim, size in enumerate(last.shape))
        return last.dtype, last.device, shape, layout.contiguous_strides(shape)
    if name == "cast":
        return args[1], last.device, last.shape, layout.preserved_strides(*last.layout)
    if name == "copy":
        expanded = layout.broadcast_strides(last.layout, args[1])
        return last.dtype, last.device, args[1], layout.preserved_strides(args[1], expanded)
    shape = layout.broadcast_shape(*(tensor.shape for tensor in tensors))
    strides = layout.pointwise_strides(shape, [arg.layout if isinstance(arg, Proxy) else ((), ()) for arg in args])
    return torch.bool if name in PREDICATES else last.dtype, last.device, shape, strides
