"""The ops by which a running trace checks the assumptions of its recording, and a few other run-time helpers."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore.ir import layout, wrapping
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import hints
from jitcore.ir.trace import Kind, Op, unlinked

# An int is never dynamic if its magnitude needs more bits than this, since kernels compute in 64 bits.
MAX_INT_BITS = 62
_Ints = tuple[int, ...]  # sizes or strides at run time, when no size is symbolic
VECTOR_BYTES = 16  # the most that a GPU's thread loads at once


class CheckFailed(Exception):
    """Raised by a running trace when the current call differs from the one that was recorded."""


def same(a: Any, b: Any) -> bool:
    """Return whether two values are the same. Unlike `==`, this tells 1 from 1.0 and 0.0 from -0.0, and NaNs match."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind is tuple or kind is list:
        return len(a) == len(b) and all(map(same, a, b))
    if kind is slice:
        return same((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if kind.__module__ == "numpy":
        return a.tobytes() == b.tobytes()
    return repr(a) == repr(b) if kind in (float, complex, range, frozenset) else a == b


def check(value: Any, expected: Any) -> None:
    """Raise `CheckFailed` unless `value` is the same as it was in the recording."""
    if not same(value, expected):
        raise CheckFailed(f"a value was {expected!r} and is now {value!r}")


def check_is(value: Any, expected: Any) -> None:
    """Raise `CheckFailed` unless `value` is the very object `expected`."""
    if value is not expected:
        raise CheckFailed("two calls of a cached function no longer give the same object")


class Pattern(NamedTuple):
    """The class and the items of a container. An item is a pattern, a constant, or the class of a number or a text."""

    cls: Any
    items: tuple[Any, ...]
    keys: tuple[Any, ...]  # of a dict


def _fits(value: Any, pattern: Any) -> bool:
    if type(pattern) is Pattern:
        cls, items, keys = pattern
        if type(value) is not cls or len(value) != len(items) or (keys and not same(tuple(value), keys)):
            return False
        for item, expected in zip(value.values() if keys else value, items):
            if item is not expected and not _fits(item, expected):  # most are the very constants that were recorded
                return False
        return True
    if pattern is int:
        return type(value) is int and not abs(value) >> MAX_INT_BITS
    return type(value) is pattern or same(value, pattern)


def check_pattern(value: Any, pattern: Any) -> None:
    """Raise `CheckFailed` unless `value` fits a `Pattern`, or one of its items."""
    if not _fits(value, pattern):
        raise CheckFailed(f"a cached function now gives {reprlib.repr(value)}")


def call_cached(cached: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function under `lru_cache`. Lowering keeps such a node behind the guards that came before it."""
    return cached(*args, **kwargs)


def part_of(whole: Any, *path: int | str) -> Any:
    """Return the item of nested containers that a path of indices and keys leads to."""
    for key in path:
        whole = whole[key]
    return whole


def assume(holds: bool, claim: str) -> None:
    """Raise `CheckFailed` unless a condition holds. `claim` states the condition for the message."""
    if not holds:
        raise CheckFailed(f"it is no longer true that {claim}")


def check_layout(tensor: Any, dtype: torch.dtype, shape: _Ints, strides: _Ints, name: str) -> None:
    """Raise `CheckFailed` unless `tensor` is a tensor with this dtype, shape and strides."""
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape, tensor.stride()) != (dtype, shape, strides):
        now = f"{tensor.dtype}{list(tensor.shape)} strides {tensor.stride()}" if isinstance(tensor, Tensor) else tensor
        raise CheckFailed(
            f"{name} should be {dtype}{list(shape)} strides {strides}, and is {now}".replace("torch.", "")
        )


def check_wrapping(tensor: Any, expected: wrapping.Wrapping, name: str) -> None:
    """Raise `CheckFailed` unless `tensor` is a wrapper subclass with the expected class and context."""
    if not wrapping.is_wrapper(tensor) or wrapping.Wrapping(tensor) != expected:
        raise CheckFailed(f"{name} is no longer a {expected.cls.__name__} with the same context")


def check_raises(kind: type, message: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Call `fn`, and raise `CheckFailed` unless it raises an exception with exactly this type and message."""
    try:
        fn(*args, **kwargs)
    except Exception as error:
        if type(error) is kind and str(error) == message:
            return
    raise CheckFailed(f"an op no longer raises this {kind.__name__}")


def refuse_overflow(limit: float, *numbers: float) -> None:
    """Raise eager's error if one of the numbers is finite and larger in magnitude than the limit of a dtype."""
    for number in numbers:
        if limit < abs(number) < math.inf:
            raise RuntimeError(f"value cannot be converted to the tensor's type without overflow: {number}")


def conform(tensor: Tensor, dtype: torch.dtype, shape: Shape, strides: Shape, origin: str = "an op") -> Tensor:
    """Return `tensor` with exactly these strides, or raise `CheckFailed` if its dtype or shape is not the expected one.

    This copies only if the fake kernel of the op `origin` predicted another order of elements than the real one gave.
    """
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise CheckFailed(f"{origin} returned {tensor.dtype}{list(tensor.shape)}, its fake kernel {dtype}{list(shape)}")
    if tensor.stride() == strides:
        return tensor
    shape, strides = hints(shape), hints(strides)  # they are ints at run time
    if layout.equivalent(shape, tensor.stride(), strides):
        return tensor.as_strided(shape, strides)
    # A copy cannot write to overlapping elements, so only the first index of each broadcast dimension is written.
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result = tensor.new_empty_strided(shape, strides)
    result[distinct].copy_(tensor[distinct])
    return result


def align(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy with its strides if it starts between vectors, which some GPU libraries refuse."""
    if tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def memory_of(tensor: Tensor) -> Tensor:
    """Return a flat view from a tensor's first element to its last. Unlike the tensor, it never overlaps itself."""
    return tensor.as_strided((layout.span(tuple(tensor.shape), tensor.stride()),), (1,))


def rebind(tensor: Tensor) -> Tensor:
    """Return `tensor`, so that a trace can give it a new proxy after its sizes, strides or storage changed in place."""
    return tensor


def name(number: Any) -> Any:
    """Return `number`, so that a trace can bind the value of a symbolic expression to a variable."""
    return number


# The functions of the ops that do nothing but check.
TESTS = (check, assume, check_layout, check_wrapping, check_raises, check_is, check_pattern)
CHECK, ASSUME, CHECK_LAYOUT, CHECK_WRAPPING, CHECK_RAISES, CHECK_IS, CHECK_PATTERN = CHECKS = tuple(
    Op(f"prims.{fn.__name__}", fn, Kind.OPAQUE, ordered=True) for fn in TESTS
)
CHECK_NUMBER, CHECK_IS_NUMBER, CHECK_PATTERN_NUMBER = (
    Op(op.name, op.fn, Kind.NUMBER, ordered=True) for op in (CHECK, CHECK_IS, CHECK_PATTERN)
)
REFUSE_OVERFLOW = Op("prims.refuse_overflow", refuse_overflow, Kind.OPAQUE, ordered=True)
NAME = Op("prims.name", name, Kind.OPAQUE)
UNWRAP, WAIT = (Op(f"prims.{fn.__name__}", fn, Kind.OPAQUE) for fn in (wrapping.unwrap, wrapping.wait))
ALIGN = Op("prims.align", align, Kind.LIBRARY)
CONFORM = Op("prims.conform", conform, Kind.LIBRARY)
REBIND = Op("prims.rebind", rebind, Kind.OPAQUE)
# A backward that streams packs some gradients, and then yields them. The second op's name prints as that statement.
PACK = Op("pack_gradients", dict, Kind.OPAQUE)
YIELD = Op("yield", unlinked, Kind.OPAQUE)
