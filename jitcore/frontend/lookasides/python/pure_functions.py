"""Lookasides for C functions that only compute with immutable values: numbers, strings, patterns and sizes.

To cover another such function, add it to `_PURE`.
"""

from __future__ import annotations

import cmath
import math
import os
import re
import sys
import types
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.iteration import iterate
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.interpreter import MISSING

_PURE = (
    chr,
    ord,
    bin,
    hex,
    oct,
    bytes,
    torch.device,
    torch.finfo,
    torch.iinfo,
    sys.intern,
    os.fspath,
    re.compile,
    re.escape,
)
_PURE_MODULES = (math, cmath)
_NUMPY_FUNCTIONS = ("prod", "sum", "mean", "max", "min", "clip", "round", "argmax", "argmin", "median", "std")
_MATCHERS = (re.match, re.fullmatch, re.search, re.findall, re.split)


def _is_pure_builtin(fn: Any) -> bool:
    """Return whether `fn` is a C method of an immutable class, or a function of `math` or `cmath`."""
    if type(fn) in kinds.C_DESCRIPTORS:
        owner = fn.__objclass__
        numpy_scalar = owner.__module__ == "numpy" and any(base.__name__ == "generic" for base in owner.__mro__)
        return fn.__name__ != "__getattribute__" and (owner in (*kinds.ATOMS, slice, *kinds.TYPE_FORMS) or numpy_scalar)
    return type(fn) is types.BuiltinFunctionType and any(
        fn.__self__ is owner for owner in (*_PURE_MODULES, *kinds.SCALARS)
    )


def _as_number(rec: PythonContext, value: Any) -> Any:
    """Convert an argument of a `math` function to a number, and record the conversion."""
    if kinds.is_atom(value) or kinds.is_a(value, kinds.SCALARS):
        return value
    if kinds.is_tensor(value):  # an integer has to stay one for `gcd` or `comb`
        return rec.call(float if rec.call(getattr, value, "dtype").is_floating_point else int, value)
    if rec.class_attribute(type(value), "__float__") is MISSING:
        return data.as_index(rec, value)
    return rec.call(float, value)


@lookaside(math.fsum, math.dist)
def _reduce_numbers(rec: PythonContext, fn: Any, /, *iterables: Any) -> Any:
    return data.call_pure(rec, fn, *([_as_number(rec, item) for item in iterate(rec, items)] for items in iterables))


@family(_is_pure_builtin, broad=True)
@lookaside(*_PURE, *_MATCHERS)
def _call_pure(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(fn, "__name__", "") in ("__enter__", "__exit__"):  # of the immutable classes, only devices have these
        return rec.fall_back("it changes the default device", fn, *args, **kwargs)
    if getattr(fn, "__self__", None) is math:
        args = tuple(_as_number(rec, arg) for arg in args)
    return data.call_pure(rec, fn, *args, **kwargs)


def _is_numpy_arithmetic(fn: Any) -> bool:
    """Return whether `fn` is a ufunc, a number class or a listed function of NumPy, which is never imported here."""
    if type(fn).__name__ == "ufunc" or (type(fn) is type and fn.__module__ == "numpy" and hasattr(fn, "is_integer")):
        return True
    return type(fn).__name__ == "_ArrayFunctionDispatcher" and fn.__name__ in _NUMPY_FUNCTIONS


@family(_is_numpy_arithmetic)
def _numpy_on_numbers(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compute a constant with NumPy, and fall back if an argument or the result is an array."""
    rec.sources.guard_identity(fn)
    if not data.specialize(rec, (args, kwargs)):
        return rec.fall_back("it computes with NumPy arrays", fn, *args, **kwargs)
    if not kinds.is_atom(result := fn(*args, **kwargs)):
        rec.stop("it computes with NumPy arrays")
    return result


@lookaside(*methods((str, bytes, range), "__getitem__ __mul__ __rmul__"))
def _index_or_repeat(rec: PythonContext, fn: Any, sequence: Any, index: Any, /) -> Any:
    return data.call_pure(rec, fn, sequence, index if kinds.is_atom(index) else data.as_index(rec, index))


@lookaside(re.sub, re.Pattern.sub)
def _replace_matches(rec: PythonContext, fn: Any, pattern: Any, replacement: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `re.sub`, including each call of a replacement that is a function."""
    if not callable(replacement) or not data.specialize(rec, (pattern, args, kwargs)):
        return data.call_pure(rec, fn, pattern, replacement, *args, **kwargs)

    def replace(match: re.Match[str]) -> Any:
        rec.builder.specialize(text := rec.call(replacement, match))
        return text

    return fn(pattern, replace, *args, **kwargs)


@lookaside(*methods(re.Match, "group groups groupdict start end span __getitem__"))
def _read_match(rec: PythonContext, fn: Any, match: Any, /, *args: Any) -> Any:
    data.specialize(rec, args)
    return rec.sources.read_call(fn, match, *args) if rec.sources.get(match) else fn(match, *args)


@lookaside(torch.Size)
def _new_size(rec: PythonContext, fn: Any, sizes: Any = (), /) -> Any:
    """Make a `torch.Size`. Ints are kept as they are, so that run-time numbers are not specialized."""
    return fn([size if type(size) is int else data.as_index(rec, size) for size in iterate(rec, sizes)])


@lookaside(torch.Size.numel)
def _count_elements(rec: PythonContext, fn: Any, sizes: Any, /) -> Any:
    return data.call_pure(rec, math.prod, sizes)


@lookaside(*methods(torch.Size, "__repr__ __reduce__ __hash__"))
def _read_sizes(rec: PythonContext, fn: Any, sizes: Any, /) -> Any:
    return data.call_pure(rec, fn, sizes)
