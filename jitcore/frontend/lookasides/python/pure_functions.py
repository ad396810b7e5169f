"""Lookasides for C functions that only compute with immutable values: numbers, strings, patterns and sizes.

To cover another such function, add it to `_PURE`.
"""

from __future__ import annotations

import cmath
import math
import operator
import os
import re
import sys
import types
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.stand_ins import iterate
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
    os.fspath,
    re.compile,
    re.escape,
)
_PURE_MODULES = (math, cmath)
# The functions of `math` that take integers, each with the position of its first such argument.
_INTEGER_ARGUMENTS = {**dict.fromkeys(("factorial", "isqrt", "comb", "perm", "gcd", "lcm"), 0), "ldexp": 1}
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


def _as_real(rec: PythonContext, value: Any) -> Any:
    """Convert an argument of a `math` function to a number, and record the conversion. A float is not asked."""
    if kinds.is_atom(value) or kinds.is_a(value, (float, str)):
        return data.plain_value(rec, value)
    if all(rec.class_attribute(type(value), name) is MISSING for name in ("__float__", "__index__")):
        raise TypeError(f"must be real number, not {type(value).__name__}")
    return data.plain_value(rec, value) if kinds.is_a(value, int) else rec.call(float, value)


def _math_arguments(rec: PythonContext, fn: Any, args: tuple[Any, ...]) -> list[Any]:
    """Convert the positional arguments of a function of `math`, and record the conversions."""
    first_integer = _INTEGER_ARGUMENTS.get(fn.__name__, len(args))
    if fn is math.ldexp and not all(kinds.is_a(arg, int) for arg in args[1:]):  # it does not ask for `__index__`
        return [_as_real(rec, args[0]), *args[1:]]
    return [
        _as_real(rec, arg) if position < first_integer else arg if type(arg) is int else rec.call(operator.index, arg)
        for position, arg in enumerate(args)
    ]


def _real_items(rec: PythonContext, items: Any) -> list[Any]:
    """Return the items of an iterable as numbers. Each is converted, or refused, before the next is made."""
    reals = []
    for item in iterate(rec, items):
        reals.append(real := _as_real(rec, item))
        if type(real) not in (int, float) and type(real) not in kinds.SYMBOLIC:
            math.isnan(real)
    return reals


@lookaside(math.fsum)
def _exact_sum(rec: PythonContext, fn: Any, items: Any, /) -> Any:
    return data.call_pure(rec, fn, _real_items(rec, items))


@lookaside(math.dist)
def _distance(rec: PythonContext, fn: Any, /, *points: Any) -> Any:
    p, q = (rec.call(tuple, point) if not kinds.is_a(point, tuple) else data.unpack(rec, point) for point in points)
    if len(p) != len(q):
        raise ValueError("both points must have the same number of dimensions")
    reals = _real_items(rec, [coordinate for pair in zip(p, q) for coordinate in pair])
    return data.call_pure(rec, fn, reals[::2], reals[1::2])


def _without_overrides(rec: PythonContext, value: Any) -> Any:
    """Return the plain value of a number or a string whose class keeps it from being data, and else the object."""
    return (
        data.plain_value(rec, value) if kinds.is_a(value, kinds.SCALARS) and not data.is_data(rec, value, []) else value
    )


@family(_is_pure_builtin, broad=True)
@lookaside(*_PURE, *_MATCHERS)
def _call_pure(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(fn, "__name__", "") in ("__enter__", "__exit__"):  # of the immutable classes, only devices have these
        return rec.fall_back("it changes the default device", fn, *args, **kwargs)
    if getattr(fn, "__self__", None) is math:
        args = tuple(_math_arguments(rec, fn, args))
    elif type(fn) in kinds.C_INSTANCE_METHODS and fn.__objclass__ in kinds.SCALARS:
        # These methods read the value of a number or a string, whatever its class overrides.
        args = tuple(_without_overrides(rec, arg) for arg in args)
    return data.call_pure(rec, fn, *args, **kwargs)


@lookaside(sys.intern)
def _intern(rec: PythonContext, fn: Any, text: Any, /) -> Any:
    """Intern a constant. A run-time string must not become the object that all equal constants share."""
    rec.builder.specialize(text)
    return data.call_pure(rec, fn, text)


@lookaside(str.translate)
def _translate(rec: PythonContext, fn: Any, text: str, table: Any, /) -> str:
    if rec.class_attribute(type(table), "__missing__") is not MISSING:
        return rec.fall_back(f"it translates with {kinds.describe(table)}", fn, text, table)
    return data.call_pure(rec, fn, data.plain_value(rec, text), table)


def _is_inherited_parser(fn: Any) -> bool:
    """Return whether `fn` is `int.from_bytes` or `float.fromhex`, as a class method of a subclass."""
    if type(fn) is not types.BuiltinFunctionType or fn.__name__ not in ("from_bytes", "fromhex"):
        return False
    cls: Any = fn.__self__
    return kinds.is_a(cls, type) and issubclass(cls, (int, float)) and cls not in (int, float)


@family(_is_inherited_parser)
def _parse_as_subclass(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    parse = int.from_bytes if fn.__name__ == "from_bytes" else float.fromhex
    return rec.call(fn.__self__, rec.call(parse, *args, **kwargs))


def _is_numpy_arithmetic(fn: Any) -> bool:
    """Return whether `fn` is a ufunc, a number class or a listed function of NumPy, which is never imported here."""
    if type(fn).__name__ == "ufunc" or (type(fn) is type and fn.__module__ == "numpy" and hasattr(fn, "is_integer")):
        return True
    return type(fn).__name__ == "_ArrayFunctionDispatcher" and fn.__name__ in _NUMPY_FUNCTIONS


@family(_is_numpy_arithmetic)
def _numpy_on_numbers(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compute a number with NumPy, and fall back if an argument or the result is an array."""
    rec.sources.guard_identity(fn)
    if not data.is_data(rec, (args, kwargs), []):
        return rec.fall_back("it computes with NumPy arrays", fn, *args, **kwargs)
    if not kinds.is_atom(result := data.call_pure(rec, fn, *args, **kwargs)):
        rec.stop("it computes with NumPy arrays")
    elif not kinds.is_numpy_scalar(result):  # it has computed with Python objects, whose types may depend on values
        rec.builder.check_type(result)
    return result


@lookaside(*methods((str, bytes, range), "__getitem__ __mul__ __rmul__"))
def _index_or_repeat(rec: PythonContext, fn: Any, sequence: Any, index: Any, /) -> Any:
    if not kinds.is_atom(index):
        index = data.as_subscript(rec, index) if fn.__name__ == "__getitem__" else data.as_index(rec, index)
    return data.call_pure(rec, fn, data.plain_value(rec, sequence), index)


@lookaside(re.sub, re.Pattern.sub)
def _replace_matches(rec: PythonContext, fn: Any, /, pattern: Any, repl: Any, *args: Any, **kwargs: Any) -> Any:
    """Record `re.sub`, including each call of a replacement that is a function."""
    if not rec.call(callable, repl) or not data.specialize(rec, (pattern, args, kwargs)):
        return data.call_pure(rec, fn, pattern, repl, *args, **kwargs)

    def replace(match: re.Match[str]) -> Any:
        rec.builder.specialize(text := data.plain_value(rec, rec.call(repl, match)))
        return text

    return fn(pattern, replace, *args, **kwargs)


@lookaside(*methods(re.Match, "group start end span __getitem__"))
def _read_group(rec: PythonContext, fn: Any, match: Any, /, *groups: Any) -> Any:
    groups = tuple(data.guard_key(rec, data.as_index(rec, group)) for group in groups)
    return data.query(rec, fn, match, *groups) if rec.sources.get(match) else fn(match, *groups)


@lookaside(*methods(re.Match, "groups groupdict"))
def _read_groups(rec: PythonContext, fn: Any, match: Any, /, default: Any = None) -> Any:
    if rec.sources.get(match):
        data.specialize(rec, rec.sources.read_call(fn, match))
    return fn(match, default)


@lookaside(torch.Size)
def _new_size(rec: PythonContext, fn: Any, sizes: Any = (), /) -> Any:
    """Make a `torch.Size`. Ints are kept as they are, so that run-time numbers are not specialized."""
    return fn([_as_size(rec, size) for size in rec.call(tuple, sizes)])


def _as_size(rec: PythonContext, size: Any) -> Any:
    if kinds.is_a(size, int) or type(size) in kinds.SYMBOLIC:
        data.plain_value(rec, size)
        return size
    return operator.index(data.as_index(rec, size))


@lookaside(torch.Size.numel)
def _count_elements(rec: PythonContext, fn: Any, sizes: Any, /) -> Any:
    return data.call_pure(rec, math.prod, sizes)


@lookaside(*methods(torch.Size, "__repr__ __reduce__ __hash__"))
def _read_sizes(rec: PythonContext, fn: Any, sizes: Any, /) -> Any:
    return data.call_pure(rec, fn, sizes)
