"""The rest of the standard library that is written in C, or not worth interpreting."""

from __future__ import annotations

import cmath
import collections
import contextlib
import functools
import inspect
import math
import operator
import os
import re
import sys
import threading
import types
import weakref
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.python.iteration import iterate
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.interpreter import MISSING

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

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


def _is_pure(fn: Any) -> bool:
    if type(fn) in kinds.C_DESCRIPTORS:
        owner = fn.__objclass__
        numpy_scalar = owner.__module__ == "numpy" and any(base.__name__ == "generic" for base in owner.__mro__)
        return fn.__name__ != "__getattribute__" and (owner in (*kinds.ATOMS, slice, *kinds.TYPE_FORMS) or numpy_scalar)
    return type(fn) is types.BuiltinFunctionType and any(
        fn.__self__ is owner for owner in (*_PURE_MODULES, *kinds.SCALARS)
    )


def _as_number(rec: Recorder, value: Any) -> Any:
    """An argument for `math`, with its own conversion already run."""
    if kinds.is_atom(value) or kinds.is_a(value, kinds.SCALARS):
        return value
    if kinds.is_tensor(value):  # an integer has to stay one for `gcd` or `comb`
        return rec.call(float if rec.call(getattr, value, "dtype").is_floating_point else int, value)
    return (
        data.index(rec, value) if rec.class_attribute(type(value), "__float__") is MISSING else rec.call(float, value)
    )


@lookaside(math.fsum, math.dist)
def _reduce_numbers(rec: Recorder, fn: Any, /, *iterables: Any) -> Any:
    return data.pure(rec, fn, *([_as_number(rec, item) for item in iterate(rec, items)] for items in iterables))


@family(_is_pure)
@lookaside(*_PURE, *_MATCHERS)
def _compute(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if fn is torch.device or getattr(fn, "__name__", "") not in ("__enter__", "__exit__"):
        if getattr(fn, "__self__", None) is math:
            args = tuple(_as_number(rec, arg) for arg in args)
        return data.pure(rec, fn, *args, **kwargs)
    return rec.fall_back("it changes the default device", fn, *args, **kwargs)


def _is_numpy_arithmetic(fn: Any) -> bool:
    if type(fn).__name__ == "ufunc" or (type(fn) is type and fn.__module__ == "numpy" and hasattr(fn, "is_integer")):
        return True
    return type(fn).__name__ == "_ArrayFunctionDispatcher" and fn.__name__ in _NUMPY_FUNCTIONS


@family(_is_numpy_arithmetic)
def _numpy_on_numbers(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    rec.sources.guard_identity(fn)
    if not data.specialized(rec, (args, kwargs)):
        return rec.fall_back("it computes with NumPy arrays", fn, *args, **kwargs)
    if not kinds.is_atom(result := fn(*args, **kwargs)):
        rec.stop("it computes with NumPy arrays")
    return result


@lookaside(*methods((str, bytes, range), "__getitem__ __mul__ __rmul__"))
def _count_with(rec: Recorder, fn: Any, sequence: Any, index: Any, /) -> Any:
    return data.pure(rec, fn, sequence, index if kinds.is_atom(index) else data.index(rec, index))


@lookaside(re.sub, re.Pattern.sub)
def _substitute(rec: Recorder, fn: Any, pattern: Any, replacement: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not callable(replacement) or not data.specialized(rec, (pattern, args, kwargs)):
        return data.pure(rec, fn, pattern, replacement, *args, **kwargs)

    def replace(match: re.Match[str]) -> Any:
        rec.builder.specialize(text := rec.call(replacement, match))
        return text

    return fn(pattern, replace, *args, **kwargs)


@lookaside(*methods(re.Match, "group groups groupdict start end span __getitem__"))
def _read_match(rec: Recorder, fn: Any, match: Any, /, *args: Any) -> Any:
    data.specialized(rec, args)
    return rec.sources.read_call(fn, match, *args) if rec.sources.get(match) else fn(match, *args)


@lookaside(torch.Size)
def _size(rec: Recorder, fn: Any, sizes: Any = (), /) -> Any:
    return fn([size if type(size) is int else data.index(rec, size) for size in iterate(rec, sizes)])


@lookaside(torch.Size.numel)
def _count_elements(rec: Recorder, fn: Any, sizes: Any, /) -> Any:
    return data.pure(rec, math.prod, sizes)


@lookaside(*methods(torch.Size, "__repr__ __reduce__ __hash__"))
def _read_sizes(rec: Recorder, fn: Any, sizes: Any, /) -> Any:
    return data.pure(rec, fn, sizes)


@lookaside(operator.concat)
def _concatenate(rec: Recorder, fn: Any, a: Any, b: Any, /) -> Any:
    return rec.call(operator.add, a, b) if type(a) in (list, tuple, str) else data.pure(rec, fn, a, b)


@lookaside(operator.call)
def _call(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(*args, **kwargs)


@lookaside(dir)
def _list_attributes(rec: Recorder, fn: Any, obj: Any, /) -> list[str]:
    if not rec.sources.reachable(obj) or rec.effects.log:
        return rec.fall_back("it lists the attributes of an object that it may have changed", fn, obj)
    return list(rec.sources.read_call(_attribute_names, obj))


def _attribute_names(obj: Any) -> tuple[str, ...]:
    return tuple(dir(obj))


@lookaside(ContextVar, copy_context, operator.itemgetter, operator.attrgetter, operator.methodcaller)
def _native(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


@lookaside(*methods((operator.itemgetter, operator.attrgetter, operator.methodcaller), "__call__"))
def _apply_getter(rec: Recorder, fn: Any, getter: Any, obj: Any, /) -> Any:
    reduce: Any = type(getter).__reduce__
    maker, args = data.unpacked(
        rec, rec.sources.read_call(reduce, getter) if rec.sources.get(getter) else reduce(getter)
    )
    if type(getter) is operator.methodcaller:
        maker = maker if type(maker) is functools.partial else functools.partial(maker, *args[:1])
        args = args if maker.keywords else args[1:]
        return rec.call(rec.call(getattr, obj, maker.args[0]), *args, **maker.keywords)
    if type(getter) is operator.itemgetter:
        values = [rec.call(operator.getitem, obj, key) for key in args]
    else:
        values = [functools.reduce(functools.partial(rec.call, getattr), path.split("."), obj) for path in args]
    return values[0] if len(values) == 1 else tuple(values)


@lookaside(vars(collections)["_count_elements"])
def _count(rec: Recorder, fn: Any, counts: Any, iterable: Any, /) -> None:
    for item in iterate(rec, iterable):
        rec.call(operator.setitem, counts, item, rec.call(operator.add, rec.call(dict.get, counts, item, 0), 1))


@lookaside(type(functools.cache(print)).__call__)
def _call_cached(rec: Recorder, fn: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    arguments = (*args, *kwargs.values())
    if any(map(kinds.is_tensor, arguments)) or not rec.sources.reachable((cached, *arguments)):
        return rec.fall_back("it passes a tensor or a new object to an lru_cache", cached, *args, **kwargs)
    data.key(rec, arguments)
    return rec.sources.read_call(cached, *args, **kwargs)


@lookaside(weakref.ref.__call__, threading.get_ident, threading.current_thread)
def _ask(rec: Recorder, fn: Any, /, *args: Any) -> Any:
    return rec.sources.read_call(fn, *args) if rec.sources.reachable(args) else fn(*args)


@lookaside(weakref.ref)
def _refer_weakly(rec: Recorder, fn: Any, obj: Any, /, *callback: Any) -> Any:
    if not rec.sources.get(obj):
        return rec.fall_back("it makes a weak reference to a new object", fn, obj, *callback)
    return rec.sources.read_call(fn, obj) if not callback else fn(obj, *callback)


@lookaside(inspect.signature)
def _signature(rec: Recorder, fn: Any, target: Any, /, **options: Any) -> Any:
    bound = type(target) is types.MethodType
    function = rec.sources.attribute(target, "__func__") if bound else target
    if type(function) is not types.FunctionType or options:
        return rec.enter(fn, target, **options)
    while (stated := rec.call(getattr, function, "__signature__", None)) is None:
        if type(inner := rec.call(getattr, function, "__wrapped__", None)) is not types.FunctionType:
            break
        function = inner
    if stated is not None:
        return rec.enter(fn, target)
    rec.sources.attribute(function, "__code__")
    for name in ("__defaults__", "__kwdefaults__", "__annotations__"):
        rec.sources.expand(rec.sources.attribute(function, name))
    return fn(target)


@lookaside(ContextVar.get)
def _read_context(rec: Recorder, fn: Any, variable: Any, /, *default: Any) -> Any:
    untouched = variable not in rec.effects.context and rec.sources.get(variable)
    if untouched and rec.sources.read_call(fn, variable, MISSING) is MISSING and not default:
        return rec.sources.read_call(fn, variable)
    return fn(variable, *default)


@lookaside(ContextVar.set, ContextVar.reset)
def _write_context(rec: Recorder, fn: Any, variable: Any, value: Any, /) -> Any:
    effects = rec.effects
    if fn is ContextVar.reset and rec.sources.get(value):
        rec.stop("it resets a context variable that was set before the call")
    if variable not in effects.context:
        with contextlib.suppress(LookupError):  # its value or default shows again after a reset
            _read_context(rec, ContextVar.get, variable)
        effects.context[variable] = variable.get(MISSING)
    return fn(variable, value)


@lookaside(Context.run)
def _run_in_context(rec: Recorder, fn: Any, context: Any, /, *args: Any, **kwargs: Any) -> Any:
    if rec.sources.get(context):
        return rec.fall_back("it enters a context that is older than the call", fn, context, *args, **kwargs)
    return fn(context, rec.call, *args, **kwargs)
