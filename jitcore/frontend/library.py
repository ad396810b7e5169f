"""The rest of the standard library that is written in C, or not worth interpreting."""

from __future__ import annotations

import builtins
import cmath
import collections
import contextlib
import functools
import inspect
import math
import operator
import re
import sys
import threading
import types
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from jitcore.frontend import data, kinds
from jitcore.frontend.iteration import iterate
from jitcore.frontend.registry import family, lookaside, methods
from jitcore.interpreter import MISSING

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_PURE = (
    chr,
    ord,
    bin,
    hex,
    oct,
    divmod,
    bytes,
    torch.device,
    torch.finfo,
    torch.iinfo,
    sys.intern,
    re.compile,
    re.escape,
)
_PURE_MODULES = (math, cmath)
_MATCHERS = (re.match, re.fullmatch, re.search, re.findall, re.split, re.sub)


def _is_pure(fn: Any) -> bool:
    if type(fn) in kinds.C_DESCRIPTORS:
        owner = fn.__objclass__
        numpy_scalar = owner.__module__ == "numpy" and owner.__name__ != "ndarray"
        return fn.__name__ != "__getattribute__" and (owner in (*kinds.ATOMS, slice, *kinds.TYPE_FORMS) or numpy_scalar)
    return type(fn) is types.BuiltinFunctionType and any(
        fn.__self__ is owner for owner in (*_PURE_MODULES, *kinds.SCALARS)
    )


@family(_is_pure)
@lookaside(*_PURE, *_MATCHERS)
def _compute(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if fn is torch.device or getattr(fn, "__name__", "") not in ("__enter__", "__exit__"):
        if getattr(fn, "__self__", None) is math:
            args = tuple(rec.call(float, arg) if kinds.is_tensor(arg) else arg for arg in args)
        return data.pure(rec, fn, *args, **kwargs)
    return rec.give_up("it changes the default device", fn, *args, **kwargs)


def _is_numpy_arithmetic(fn: Any) -> bool:
    if type(fn).__name__ == "ufunc" or (type(fn) is type and fn.__module__ == "numpy" and hasattr(fn, "is_integer")):
        return True
    return type(fn).__name__ == "_ArrayFunctionDispatcher" and fn.__name__ in ("prod", "sum", "mean", "max", "min")


@family(_is_numpy_arithmetic)
def _numpy_on_numbers(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    rec.shadows.pin(fn)
    if not data.settled(rec, (args, kwargs)):
        return rec.give_up("it computes with NumPy arrays", fn, *args, **kwargs)
    if not kinds.is_atom(result := fn(*args, **kwargs)):
        rec.stop("it computes with NumPy arrays")
    return result


@lookaside(*methods(re.Match, "group groups groupdict start end span __getitem__"))
def _read_match(rec: Recorder, fn: Any, match: Any, /, *args: Any) -> Any:
    data.settled(rec, args)
    return rec.shadows.read_call(fn, match, *args) if rec.shadows.get(match) else fn(match, *args)


@lookaside(torch.Size)
def _size(rec: Recorder, fn: Any, sizes: Any = (), /) -> Any:
    return fn([data.index(rec, size) for size in iterate(rec, sizes)])


@lookaside(operator.call)
def _call(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(*args, **kwargs)


@lookaside(sys.exc_info, sys.exception, operator.itemgetter, operator.attrgetter, operator.methodcaller)
def _native(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


@lookaside(*methods((operator.itemgetter, operator.attrgetter, operator.methodcaller), "__call__"))
def _apply_getter(rec: Recorder, fn: Any, getter: Any, obj: Any, /) -> Any:
    reduce: Any = type(getter).__reduce__
    maker, args = data.unpacked(
        rec, rec.shadows.read_call(reduce, getter) if rec.shadows.get(getter) else reduce(getter)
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


@lookaside(builtins.__import__)
def _import(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Loading a module happens once in eager too, so there is nothing to replay.
    module = fn(*args, **kwargs)
    rec.read_variable(sys.modules, getattr(module, "__name__", ""))
    return module


@lookaside(type(functools.cache(print)).__call__)
def _call_cached(rec: Recorder, fn: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    arguments = (*args, *kwargs.values())
    if any(map(kinds.is_tensor, arguments)) or not rec.shadows.reachable((cached, *arguments)):
        return rec.give_up("it passes a tensor or a new object to an lru_cache", cached, *args, **kwargs)
    data.key(rec, arguments)
    return rec.shadows.read_call(cached, *args, **kwargs)


@lookaside(weakref.ref.__call__, threading.get_ident, threading.current_thread, sys.getrecursionlimit)
def _ask(rec: Recorder, fn: Any, /, *args: Any) -> Any:
    return rec.shadows.read_call(fn, *args) if rec.shadows.reachable(args) else fn(*args)


@lookaside(weakref.ref)
def _refer_weakly(rec: Recorder, fn: Any, obj: Any, /, *callback: Any) -> Any:
    if not rec.shadows.get(obj):
        return rec.give_up("it makes a weak reference to a new object", fn, obj, *callback)
    return rec.shadows.read_call(fn, obj) if not callback else fn(obj, *callback)


@lookaside(inspect.signature)
def _signature(rec: Recorder, fn: Any, target: Any, /, **options: Any) -> Any:
    bound = type(target) is types.MethodType
    function = rec.shadows.attribute(target, "__func__") if bound else target
    if type(function) is not types.FunctionType or options:
        return rec.enter(fn, target, **options)
    while (inner := rec.call(getattr, function, "__wrapped__", None)) is not None and type(inner) is types.FunctionType:
        function = inner
    rec.shadows.attribute(function, "__code__")
    for name in ("__defaults__", "__kwdefaults__"):
        rec.shadows.expand(rec.shadows.attribute(function, name))
    return fn(target)


@lookaside(ContextVar.get)
def _read_context(rec: Recorder, fn: Any, variable: Any, /, *default: Any) -> Any:
    untouched = variable not in rec.effects.context and rec.shadows.get(variable)
    if untouched and rec.shadows.read_call(fn, variable, MISSING) is MISSING and not default:
        return rec.shadows.read_call(fn, variable)
    return fn(variable, *default)


@lookaside(ContextVar.set, ContextVar.reset)
def _write_context(rec: Recorder, fn: Any, variable: Any, value: Any, /) -> Any:
    effects = rec.effects
    if fn is ContextVar.reset and rec.shadows.get(value):
        rec.stop("it resets a context variable that was set before the call")
    if variable not in effects.context:
        with contextlib.suppress(LookupError):  # its value or default shows again after a reset
            _read_context(rec, ContextVar.get, variable)
        effects.context[variable] = variable.get(MISSING)
    return fn(variable, value)
