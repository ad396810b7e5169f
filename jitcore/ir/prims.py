"""The primitives that fusing executors implement, each with a reference implementation in torch and a stride rule.

The operands of a pointwise primitive broadcast and share one dtype, and a Python number takes that dtype.
On half types a primitive computes in float32 and rounds its result, as eager does.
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
from jitcore.ir.sizes import hints
from jitcore.ir.trace import Kind, Op
from jitcore.ir.values import Proxy

_Ints = tuple[int, ...]  # sizes or strides at run time, when no size is symbolic
# References call torch's C functions, which a program's patch of `torch` or of `Tensor` does not replace.
_methods: Any = _torch.TensorBase
_functions: Any = _torch.OPERATOR_NAMESPACES[0]

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)  # only cast and copied, and only in Triton

# The primitives whose results two correct implementations may round differently.
TRANSCENDENTAL = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "erf", "erfc", "pow", "atan2", "hypot",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
)  # fmt: skip
PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "signbit")
_EXACT = (
    "add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "ceil", "trunc", "round", "fmod", "copysign",
    "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not",
    "bitwise_left_shift", "bitwise_right_shift",  # by less than the width of the type
)  # fmt: skip


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in HALVES else dtype


def cast_through(source: torch.dtype, target: torch.dtype) -> torch.dtype:
    """Return the dtype that eager converts to first when it casts from `source` to `target`.

    A float reaches a small integer type through a wider one, so a value that is out of range wraps round.
    """
    if source.is_floating_point and target in (torch.uint8, torch.int8, torch.int16):
        return torch.int64 if target is torch.uint8 else torch.int32
    return target


def _pointwise(fn: Callable[..., Tensor], *args: Any) -> Tensor:
    """Apply a torch function to operands in their compute dtype, and round the result back unless it is boolean."""
    like = next(arg for arg in args if isinstance(arg, Tensor))
    wide = compute_dtype(like.dtype)
    result = fn(*(_methods.to(a, wide) if isinstance(a, Tensor) else like.new_full((), a, dtype=wide) for a in args))
    return result if result.dtype is torch.bool else _methods.to(result, like.dtype)


def _strided(x: Tensor, shape: _Ints, strides: _Ints, shift: int) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + shift)


def _iota(shape: _Ints, steps: _Ints, device: torch.device) -> Tensor:
    return torch.arange(layout.span(shape, steps), device=device).as_strided(shape, steps).clone()


def _embed(x: Tensor, rest: Any, shape: _Ints, starts: _Ints) -> Tensor:
    result = rest.expand(shape).clone() if isinstance(rest, Tensor) else x.new_full(shape, rest)
    result[tuple(slice(start, start + size) for start, size in zip(starts, x.shape))] = x
    return result


def taken_shape(x: Tensor | Proxy, index: Tensor | Proxy, dim: int) -> Shape:
    """Return the shape of the result of `take`, which is also that of the values that `put_` writes."""
    return layout.broadcast_shape((*x.shape[:dim], 1, *x.shape[dim + 1 :]), tuple(index.shape))


def _take(x: Tensor, index: Tensor, dim: int) -> Tensor:
    shape = hints(taken_shape(x, index, dim))
    return _methods.gather(x.expand((*shape[:dim], -1, *shape[dim + 1 :])), dim, index.expand(shape))


def _put(destination: Tensor, source: Tensor, index: Tensor, dim: int) -> Tensor:
    shape = hints(taken_shape(destination, index, dim))
    return _methods.scatter_(destination, dim, index.expand(shape), source.expand(shape))


def _partial_sums(x: Tensor, parts: int) -> Tensor:
    padded = _functions.constant_pad_nd(x, (0, 0, 0, -len(x) % parts))
    return _methods.sum(padded.unflatten(0, (parts, -1)), 1, dtype=x.dtype)


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return _functions.matmul(left, right)
    return (_functions.addmm if left.ndim == 2 else _functions.baddbmm)(bias, left, right)


def _in_range(index: Tensor, low: int, size: int) -> Tensor:
    """Return `index` with negative entries wrapped round, or raise if an entry is outside `[low, size)`."""
    valid = ((index >= low) & (index < size)).all()
    message = f"an index is out of range for a dimension of size {size}"
    if index.is_cuda and _torch.is_capturing():  # during a capture, the host cannot wait to read `valid`
        _torch.assert_on_device(valid, message)
    elif not valid:
        raise IndexError(message)
    return index % size


def uniform_at(seed: Tensor, offset: Tensor | int, positions: Tensor, pattern: philox.Pattern) -> Tensor:
    """Return the numbers that `uniform` gives to the elements at these positions."""
    offset = offset.reshape(()) if isinstance(offset, Tensor) else offset
    return philox.uniform(seed.reshape(()), offset, positions, pattern)


def _uniform(seed: Tensor, offset: Any, shape: _Ints, steps: _Ints, pattern: Any, device: torch.device) -> Tensor:
    return uniform_at(seed, offset, _iota(shape, steps, device), pattern)


_REFERENCES: dict[Kind, dict[str, Callable[..., Any]]] = {
    Kind.POINTWISE: {
        **{name: partial(_pointwise, getattr(_functions, name)) for name in (*_EXACT, *TRANSCENDENTAL, *PREDICATES)},
        "quotient": partial(_pointwise, partial(torch.div, rounding_mode="trunc")),
        # `a * b + c` with one rounding, for floats. Torch has no such op, but its `addcmul` is compiled to one.
        "fma": partial(_pointwise, lambda a, b, c: torch.addcmul(c, a, b)),
        # `1 / (1 + 2 ** -x)` in float32, within a few units in the last place. A GPU has instructions for both steps.
        "logistic2": partial(_pointwise, lambda x: _functions.reciprocal(_functions.exp2(-x) + 1)),
        "where": lambda test, a, b: _pointwise(lambda x, y: _functions.where(test, x, y), a, b),
        "cast": lambda x, dtype: _methods.to(x, dtype, copy=True),
        # A copy of `x` broadcast to `shape`, which gives a result its final layout.
        "copy": lambda x, shape: _methods.clone(_methods.expand(x, shape)),
        "full": lambda shape, value, dtype, device: _functions.full(shape, value, dtype=dtype, device=device),
        # Each element is the dot product of its coordinates with `steps`.
        "iota": _iota,
        # A tensor of `shape` that holds `x` from the coordinates `starts` onwards, and `rest` everywhere else.
        "embed": _embed,
        # `torch.gather` with broadcasting. The index comes from `in_range`, so it needs no check of its own.
        "take": _take,
        "in_range": _in_range,
        # Random numbers in (0, 1]. Each depends only on a seed, an offset, a `philox.Pattern` and its position, which
        # is the dot product of its coordinates with `steps`.
        "uniform": _uniform,
    },
    # The reduced dimensions stay, with size one. amax and amin propagate NaN. `cumsum` takes one
    # dimension, and keeps every running total along it.
    Kind.REDUCTION: {
        "sum": lambda x, dims: _methods.sum(x, dims, keepdim=True, dtype=x.dtype),
        "amax": lambda x, dims: _methods.amax(x, dims, keepdim=True),
        "amin": lambda x, dims: _methods.amin(x, dims, keepdim=True),
        "cumsum": lambda x, dims: _methods.cumsum(x, dims[0], dtype=x.dtype),
        # The column sums of each of `parts` equal runs of a matrix's rows. The last runs may be short or empty.
        "partial_sums": _partial_sums,
    },
    # `bias + left @ right` for two matrices or two batches of them. The bias may be None. Sums are in float32.
    Kind.PRODUCT: {"matmul": _matmul},
    # This expresses every view: new sizes and strides over x's memory, starting `shift` elements after x's first.
    Kind.VIEW: {"strided": _strided},
    Kind.WRITE: {
        "copy_": lambda destination, source: destination.copy_(source),
        # The inverse of `take`. If an index occurs twice, either value may be the one that stays.
        "put_": _put,
    },
}
OPS = {name: Op(f"prims.{name}", fn, kind) for kind, table in _REFERENCES.items() for name, fn in table.items()}
KINDS = frozenset(_REFERENCES)
ONLY_IN_TRITON = (
    "cumsum",
    "partial_sums",
    "put_",
)  # rules emit these only if Triton is the first executor for the device
# SEED gives a scalar tensor on the host, which a kernel takes by value. DEVICE_SEED gives a tensor of shape (1,) on the
# device, which a kernel loads.
SEED = Op("prims.seed", philox.draw_seed, Kind.LIBRARY, ordered=True, random=True)
DEVICE_SEED = Op("prims.device_seed", philox.draw_device_seed, Kind.LIBRARY, ordered=True, random=True)
# These give the seed and the offset with which eager would draw next, in the same two forms.
RESERVE = Op("prims.reserve", philox.reserve, Kind.LIBRARY, ordered=True, random=True)
DEVICE_RESERVE = Op("prims.device_reserve", philox.reserve_on_device, Kind.LIBRARY, ordered=True, random=True)


def short_name(op: Op) -> str:
    """Return a primitive's name without its "prims." prefix, which is its key in `OPS`."""
    return op.name.removeprefix("prims.")


def _product_shape(left: Proxy, right: Proxy, bias: Proxy | None) -> Shape:
    return (*left.shape[:-1], right.shape[-1])


def infer(name: str, args: tuple[Any, ...]) -> tuple[torch.dtype, torch.device, Shape, Shape]:
    """Return the dtype, device, shape and strides of the result of a primitive that computes a tensor."""
    if name == "full":
        shape, _, dtype, device = args
        return dtype, device, shape, layout.contiguous_strides(shape)
    if name == "iota":
        shape, _, device = args
        return torch.int64, device, shape, layout.contiguous_strides(shape)
    if name == "uniform":
        _, _, shape, steps, _, device = args
        return torch.float32, device, shape, steps
    if name == "partial_sums":
        return args[0].dtype, args[0].device, (args[1], args[0].shape[1]), (args[0].shape[1], 1)
    if name in ("embed", "take", "matmul"):
        shape = args[2] if name == "embed" else taken_shape(*args) if name == "take" else _product_shape(*args)
        return args[0].dtype, args[0].device, shape, layout.contiguous_strides(shape)
    return _infer_from_operands(name, args)


def _infer_from_operands(name: str, args: tuple[Any, ...]) -> tuple[torch.dtype, torch.device, Shape, Shape]:
    """Do the work of `infer` for a reduction or an elementwise primitive, which follows its last tensor operand."""
    tensors = [arg for arg in args if isinstance(arg, Proxy)]
    last = tensors[-1]
    if OPS[name].kind is Kind.REDUCTION:
        shape = tuple(1 if dim in args[1] and name != "cumsum" else size for dim, size in enumerate(last.shape))
        return last.dtype, last.device, shape, layout.contiguous_strides(shape)
    if name == "cast":
        return args[1], last.device, last.shape, layout.preserved_strides(*last.layout)
    if name == "copy":
        expanded = layout.broadcast_strides(last.layout, args[1])
        return last.dtype, last.device, args[1], layout.preserved_strides(args[1], expanded)
    shape = layout.broadcast_shape(*(tensor.shape for tensor in tensors))
    strides = layout.pointwise_strides(shape, [arg.layout if isinstance(arg, Proxy) else ((), ()) for arg in args])
    return torch.bool if name in PREDICATES else last.dtype, last.device, shape, strides


def device_numbers(numbers: list[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor of these numbers, without waiting for the device."""
    if _torch.is_capturing():  # a captured copy would read memory of the host that has been freed
        return torch.stack([torch.full((), number, dtype=torch.float64, device=device) for number in numbers]).to(dtype)
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


DEVICE_NUMBERS = Op("prims.device_numbers", device_numbers, Kind.LIBRARY)
