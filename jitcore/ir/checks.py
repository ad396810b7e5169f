"""Ops by which a trace tests, at run time, what its recording took for granted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitcore.ir import layout, wrapping
from jitcore.ir.layout import Shape
from jitcore.ir.trace import Kind, Op


class CheckFailed(Exception):
    """This trace does not describe this call."""


def same(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and holds between NaNs."""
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
    if not same(value, expected):
        raise CheckFailed(f"a value was {expected!r} and is now {value!r}")


def assume(holds: bool, claim: str) -> None:
    if not holds:
        raise CheckFailed(f"it is no longer true that {claim}")


def check_layout(tensor: Any, dtype: torch.dtype, shape: Shape, strides: Shape, name: str) -> None:
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape, tensor.stride()) != (dtype, shape, strides):
        now = f"{tensor.dtype}{list(tensor.shape)} strides {tensor.stride()}" if isinstance(tensor, Tensor) else tensor
        raise CheckFailed(
            f"{name} should be {dtype}{list(shape)} strides {strides}, and is {now}".replace("torch.", "")
        )


def check_wrapping(tensor: Any, expected: wrapping.Wrapping, name: str) -> None:
    if not wrapping.is_wrapper(tensor) or wrapping.Wrapping(tensor) != expected:
        raise CheckFailed(f"{name} is no longer a {expected.cls.__name__} with the same context")


def check_raises(kind: type, message: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    try:
        fn(*args, **kwargs)
    except Exception as error:
        if type(error) is kind and str(error) == message:
            return
    raise CheckFailed(f"an op no longer raises this {kind.__name__}")


def conform(tensor: Tensor, dtype: torch.dtype, shape: Shape, strides: Shape, origin: str = "an op") -> Tensor:
    """`tensor` with exactly these strides. It copies only where a fake kernel mispredicted a library's layout."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise CheckFailed(f"{origin} returned {tensor.dtype}{list(tensor.shape)}, its fake kernel {dtype}{list(shape)}")
    if tensor.stride() == strides:
        return tensor
    if layout.equivalent(shape, tensor.stride(), strides):
        return tensor.as_strided(shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result = tensor.new_empty_strided(shape, strides)
    result[distinct].copy_(tensor[distinct])
    return result


def memory_of(tensor: Tensor) -> Tensor:
    """All that lies between a tensor's first and last element. Unlike the tensor, it never overlaps itself."""
    return tensor.as_strided((layout.span(tuple(tensor.shape), tensor.stride()),), (1,))


def rebind(tensor: Tensor) -> Tensor:
    """A new name for a tensor whose sizes, strides or storage were changed in place."""
    return tensor


def name(number: Any) -> Any:
    """Gives an expression a name."""
    return number


TESTS = (check, assume, check_layout, check_wrapping, check_raises)
CHECK, ASSUME, CHECK_LAYOUT, CHECK_WRAPPING, CHECK_RAISES = CHECKS = tuple(
    Op(f"prims.{fn.__name__}", fn, Kind.OPAQUE, ordered=True) for fn in TESTS
)
CHECK_NUMBER = Op(CHECK.name, check, Kind.NUMBER, ordered=True)
NAME = Op("prims.name", name, Kind.OPAQUE)
UNWRAP, WAIT = (Op(f"prims.{fn.__name__}", fn, Kind.OPAQUE) for fn in (wrapping.unwrap, wrapping.wait))
CONFORM = Op("prims.conform", conform, Kind.LIBRARY)
REBIND = Op("prims.rebind", rebind, Kind.OPAQUE)
