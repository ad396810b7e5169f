"""Lookasides for the remaining parts of the standard library that are written in C or are slow to interpret."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
import threading
import types
import weakref
from typing import Any

from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.stand_ins import iterate
from jitcore.frontend.lookasides.registry import lookaside, methods
from jitcore.interpreter import MISSING


@lookaside(operator.call)
def _call(rec: PythonContext, fn: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(target, *args, **kwargs)


@lookaside(dir)
def _list_attributes(rec: PythonContext, fn: Any, obj: Any, /) -> list[str]:
    """Return and guard `dir(obj)`. The guard sees the state before the call, so no write may have come first."""
    if not rec.sources.reachable(obj) or rec.effects.log:
        return rec.fall_back("it lists the attributes of an object that it may have changed", fn, obj)
    return list(rec.sources.read_call(_attribute_names, obj))


def _attribute_names(obj: Any) -> tuple[str, ...]:
    return tuple(dir(obj))


@lookaside(operator.itemgetter, operator.attrgetter, operator.methodcaller)
def _new_getter(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a getter, which stores its arguments. It may make copies of those that are names."""
    for name in args if fn is operator.attrgetter else args[: fn is operator.methodcaller]:
        rec.builder.specialize(data.plain_value(rec, name))
    return fn(*args, **kwargs)


@lookaside(*methods((operator.itemgetter, operator.attrgetter, operator.methodcaller), "__call__"))
def _apply_getter(rec: PythonContext, fn: Any, getter: Any, obj: Any, /) -> Any:
    """Record a call of an `itemgetter`, `attrgetter` or `methodcaller`. Only `__reduce__` reveals its fields."""
    reduce: Any = type(getter).__reduce__
    recipe = rec.sources.read_call(reduce, getter) if rec.sources.get(getter) else reduce(getter)
    constructor, args = rec.call(tuple, recipe)
    args = rec.call(tuple, args)
    if type(getter) is operator.methodcaller:
        if type(constructor) is functools.partial:  # the getter has keywords, and the partial holds them and the name
            (name,), keywords = (rec.sources.attribute(constructor, field) for field in ("args", "keywords"))
            return rec.call(rec.call(getattr, obj, name), *args, **rec.call(dict, keywords))
        return rec.call(rec.call(getattr, obj, args[0]), *args[1:])
    if type(getter) is operator.itemgetter:
        values = [rec.call(operator.getitem, obj, key) for key in args]
    else:
        values = [functools.reduce(functools.partial(rec.call, getattr), path.split("."), obj) for path in args]
    return values[0] if len(values) == 1 else tuple(values)


@lookaside(vars(collections)["_count_elements"])
def _count_items(rec: PythonContext, fn: Any, counts: Any, iterable: Any, /) -> None:
    """Record the C loop behind `collections.Counter.update`."""
    items, get = iterate(rec, iterable), rec.call(getattr, counts, "get")
    for item in items:
        rec.call(operator.setitem, counts, item, rec.call(operator.add, rec.call(get, item, 0), 1))


@lookaside(weakref.ref.__call__, threading.get_ident, threading.current_thread)
def _query(rec: PythonContext, fn: Any, /, *args: Any) -> Any:
    """Call a function without side effects, and guard its result if the prologue can reach its arguments."""
    return rec.sources.read_call(fn, *args) if rec.sources.reachable(args) else fn(*args)


@lookaside(weakref.ref)
def _new_weak_reference(rec: PythonContext, fn: Any, obj: Any, /, *callback: Any) -> Any:
    if not rec.sources.get(obj):
        return rec.fall_back("it makes a weak reference to a new object", fn, obj, *callback)
    return data.query(rec, fn, obj) if not callback else fn(obj, *callback)


@lookaside(inspect.signature)
def _signature(rec: PythonContext, fn: Any, /, obj: Any, **options: Any) -> Any:
    """Guard all that the signature of a plain function depends on, and then compute it without interpreting."""
    function = rec.sources.attribute(obj, "__func__") if type(obj) is types.MethodType else obj
    while True:
        if type(function) is not types.FunctionType or options:
            return rec.enter(fn, obj, **options)
        if rec.call(getattr, function, "__signature__", None) is not None:
            return rec.enter(fn, obj)
        if (inner := rec.call(getattr, function, "__wrapped__", MISSING)) is MISSING:
            break
        function = inner
    rec.sources.attribute(function, "__code__")
    for name in ("__defaults__", "__kwdefaults__", "__annotations__"):
        rec.sources.guard_contents(rec.sources.attribute(function, name))
    return fn(obj)
