"""Lookasides for iterators, and for the builtins that consume them or call back into the program.

A C iterator that the call made is safe to advance unrecorded. Whatever it wraps was guarded when it was made, or goes
through the recorder when it is used.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python import older_iterators, stand_ins
from jitcore.frontend.lookasides.python.stand_ins import Iterable, Truths, iterate, option
from jitcore.frontend.lookasides.registry import family, lookaside, methods, refuse
from jitcore.interpreter import MISSING

_NUMBERS = (bool, int, float, complex)


@lookaside(iter)
def _iter(rec: PythonContext, fn: Any, obj: Any, sentinel: Any = data.OMITTED, /) -> Any:
    if sentinel is not data.OMITTED:
        if not rec.call(callable, obj):
            return refuse(rec, fn, obj, sentinel)
        return fn(functools.partial(rec.call, obj), stand_ins.Sentinel(rec, sentinel))
    if (method := rec.special(obj, "__iter__")) is MISSING or method is None:
        return _iterate_by_subscript(rec, fn, obj, method)
    iterator = rec.call(method)
    if rec.class_attribute(type(iterator), "__next__") is MISSING:
        raise TypeError(f"iter() returned non-iterator of type {type(iterator).__name__!r}")
    return iterator


@lookaside(reversed)
def _reversed(rec: PythonContext, fn: Any, obj: Any, /) -> Any:
    if (method := rec.special(obj, "__reversed__")) is MISSING or method is None:
        return _iterate_by_subscript(rec, fn, obj, method)
    return rec.call(method)


def _iterate_by_subscript(rec: PythonContext, fn: Any, obj: Any, method: Any) -> Any:
    """Record `iter` or `reversed` for an object whose special `method` for that is missing or None."""
    if method is None or rec.class_attribute(type(obj), "__getitem__") is MISSING:
        return refuse(rec, fn, obj)
    if kinds.is_builtin_type(type(obj)):
        fn(obj)  # raises if the class takes subscripts only as a mapping does
    return fn(stand_ins.Sequence(rec, obj))


@lookaside(next)
def _next(rec: PythonContext, fn: Any, iterator: Any, /, *default: Any) -> Any:
    method = rec.class_attribute(type(iterator), "__next__")
    if method is MISSING or len(default) > 1:
        return refuse(rec, fn, iterator, *default)
    if not data.is_hook(method) or stand_ins.is_stand_in(iterator):
        return _advance(rec, fn, iterator, *default)
    try:
        return data.call_special(rec, method, iterator)
    except StopIteration:
        if not default:
            raise
    return default[0]


def _is_iterator_method(fn: Any) -> bool:
    names = ("__iter__", "__next__")
    return type(fn) is types.WrapperDescriptorType and fn.__name__ in names and hasattr(fn.__objclass__, "__next__")


@family(_is_iterator_method)
@lookaside(*methods(types.GeneratorType, "send close"))
def _advance(rec: PythonContext, fn: Any, iterator: Any, /, *args: Any) -> Any:
    """Advance a C iterator or a generator. One that is older than the call has to be able to tell its next item."""
    if fn.__name__ == "__iter__":
        rec.effects.writes += 1  # C code may go on to advance it unseen
        return fn(iterator, *args)
    if not rec.sources.get(iterator):
        rec.effects.writes += 1
        return fn(iterator, *args)
    if fn.__name__ not in ("next", "__next__") or not older_iterators.is_predictable(rec, iterator):
        return rec.fall_back(f"it advances {kinds.describe(iterator)} that is older than the call", fn, iterator, *args)
    if (item := older_iterators.advance(rec, iterator)) is not MISSING:
        return item
    return fn(iterator, *args)  # it is exhausted, so this raises or gives the default


@lookaside(types.GeneratorType.throw)
def _throw(rec: PythonContext, fn: Any, generator: Any, error: Any, /, *rest: Any) -> Any:
    if not rest and kinds.is_a(error, type) and issubclass(error, BaseException):
        error = rec.call(error)
    return _advance(rec, fn, generator, error, *rest)


def _callback(rec: PythonContext, fn: Any) -> Callable[..., Any]:
    """Return a function by which C code can make a recorded call of `fn`."""
    return functools.partial(rec.call, fn)


def _accumulator(rec: PythonContext, fn: Any) -> Callable[..., Any]:
    return _callback(rec, operator.add if fn is None else fn)


def _condition(rec: PythonContext, fn: Any) -> Callable[[Any], bool]:
    """Return a function that records the truth of `fn(item)`."""
    return lambda item: rec.truth(rec.call(fn, item))


def _predicate(rec: PythonContext, fn: Any) -> Callable[[Any], bool]:
    """Return a function that records the test that `filter(fn, ...)` makes of an item."""
    return rec.truth if fn is None else _condition(rec, fn)


def _constant(rec: PythonContext, value: Any) -> Any:
    """Return a number that C code keeps and computes with as a constant, or stop the recording."""
    if not (kinds.is_atom(value) and data.specialize(rec, value)):
        rec.stop(f"it counts with {kinds.describe(value)}")
    return value


def _unchanged(rec: PythonContext, value: Any) -> Any:
    return value


def _iterables(rec: PythonContext, iterables: Any) -> Iterator[Any]:
    """Return an iterator of stand-ins for the items of an iterable of iterables."""
    return map(functools.partial(Iterable, rec), iterate(rec, iterables))


# For each C function, the converters that make its positional arguments safe to hand over. The last converter also
# applies to any further arguments.
_CONSUMERS: dict[Any, tuple[Callable[[PythonContext, Any], Any], ...]] = {
    **dict.fromkeys((zip, itertools.zip_longest, itertools.chain, itertools.product), (Iterable,)),
    **dict.fromkeys((itertools.cycle, itertools.pairwise), (Iterable,)),
    **dict.fromkeys((enumerate, itertools.islice, itertools.tee, itertools.permutations), (Iterable, option)),
    **dict.fromkeys((itertools.combinations, itertools.combinations_with_replacement), (Iterable, option)),
    **dict.fromkeys((filter, itertools.filterfalse), (_predicate, Iterable)),
    **dict.fromkeys((itertools.takewhile, itertools.dropwhile), (_condition, Iterable)),
    **({itertools.batched: (Iterable, option)} if hasattr(itertools, "batched") else {}),
    itertools.accumulate: (Iterable, _accumulator),
    itertools.compress: (Iterable, Truths),
    itertools.count: (_constant,),
    itertools.repeat: (_unchanged, option),
    itertools.starmap: (_callback, _iterables),
    functools.reduce: (_callback, Iterable, _unchanged),
    map: (_callback, Iterable),
    range: (option,),
    slice: (_unchanged,),
}
# The converters for keyword arguments. Any other keyword is an option, or one of the numbers of `count`.
_KEYWORDS = {
    **dict.fromkeys(("iterable", "data"), Iterable),
    **dict.fromkeys(("fillvalue", "initial", "object"), _unchanged),
    "func": _accumulator,
    "selectors": Truths,
}


@lookaside(*_CONSUMERS)
def _consume(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the real C function with arguments that have been converted as `_CONSUMERS` says."""
    converters = itertools.chain(_CONSUMERS[fn], itertools.repeat(_CONSUMERS[fn][-1]))
    converted = [convert(rec, arg) for arg, convert in zip(args, converters)]
    if fn is itertools.accumulate and len(args) < 2:
        kwargs.setdefault("func", None)
    other = _constant if fn is itertools.count else option
    return fn(*converted, **{name: _KEYWORDS.get(name, other)(rec, arg) for name, arg in kwargs.items()})


def _is_from_iterable(fn: Any) -> bool:
    # Each read of this class method makes a new object, so it cannot be registered by identity.
    return type(fn) is types.BuiltinFunctionType and fn.__self__ is itertools.chain and fn.__name__ == "from_iterable"


@family(_is_from_iterable)
def _chain_from_iterable(rec: PythonContext, fn: Any, iterables: Any, /) -> Any:
    return fn(_iterables(rec, iterables))


def _ordered(rec: PythonContext, key: Any) -> Callable[[Any], stand_ins.Ordered]:
    """Return a key function whose results are compared through the recorder."""
    return lambda item: stand_ins.Ordered(rec, item if key is None else rec.call(key, item))


@lookaside(itertools.groupby)
def _group(rec: PythonContext, fn: Any, /, iterable: Any, key: Any = None) -> Any:
    return itertools.starmap(lambda found, group: (found.value, group), fn(Iterable(rec, iterable), _ordered(rec, key)))


@lookaside(any, all)
def _any_or_all(rec: PythonContext, fn: Any, iterable: Any, /) -> bool:
    return fn(Truths(rec, iterable))


@lookaside(sum, math.prod)
def _fold(rec: PythonContext, fn: Any, iterable: Any, /, start: Any = data.OMITTED) -> Any:
    """Record `sum` or `math.prod`, one operator at a time, since making an item may change an earlier one."""
    items, total = iterate(rec, iterable), int(fn is math.prod) if start is data.OMITTED else start
    if fn is sum and kinds.is_a(total, (str, bytes, bytearray)):
        return refuse(rec, fn, (), total)
    if type(total) in _NUMBERS:  # `sum` adds floats more exactly than `+` does, so it gets the leading numbers together
        numbers = []
        while type(item := next(items, MISSING)) in _NUMBERS:
            numbers.append(item)
        total = data.call_pure(rec, fn, numbers, start=total) if numbers else total
        if item is MISSING:
            return total
        items = itertools.chain([item], items)
    return functools.reduce(_callback(rec, operator.add if fn is sum else operator.mul), items, total)


@lookaside(sorted)
def _sorted(rec: PythonContext, fn: Any, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    return fn(Iterable(rec, iterable), key=_ordered(rec, key), reverse=option(rec, reverse))


def sort(rec: PythonContext, items: list[Any], key: Any, reverse: Any) -> None:
    """Sort a list that only the lookaside holds, and record the keys and the comparisons."""
    items.sort(key=_ordered(rec, key), reverse=reverse)


@lookaside(min, max)
def _select(rec: PythonContext, fn: Any, /, *args: Any, key: Any = None, **kwargs: Any) -> Any:
    if len(args) == 1:
        args = (Iterable(rec, args[0]),)
    elif key is None and len({type(arg) for arg in args}) == 1 and type(args[0]) in kinds.SCALARS:
        return data.call_pure(rec, fn, *args, **kwargs)
    return fn(*args, key=_ordered(rec, key), **kwargs)
