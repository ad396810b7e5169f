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
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.interpreter import MISSING


def _recorded_items(rec: PythonContext, iterator: Any) -> Iterator[Any]:
    """Yield the items of an iterator, and record each step."""
    while (item := rec.call(next, iterator, MISSING)) is not MISSING:
        yield item


def iterate(rec: PythonContext, iterable: Any) -> Iterator[Any]:
    """Return an iterator over `iterable` that C code may advance without anything going unrecorded."""
    iterator = rec.call(iter, iterable)
    is_safe = kinds.is_builtin_type(type(iterator)) and not rec.sources.get(iterator)
    return iterator if is_safe else _recorded_items(rec, iterator)


def _iterate_by_subscript(rec: PythonContext, obj: Any, indices: Any) -> Iterator[Any]:
    """Yield the items of an object that has `__getitem__` but no `__iter__`."""
    try:
        for index in indices:
            yield rec.call(operator.getitem, obj, index)
    except (IndexError, StopIteration):
        return


def _iterate_until(rec: PythonContext, produce: Any, sentinel: Any) -> Iterator[Any]:
    """Yield the items of `iter(produce, sentinel)`."""
    while not ((item := rec.call(produce)) is sentinel or rec.truth(rec.call(operator.eq, item, sentinel))):
        yield item


@lookaside(iter, reversed)
def _iter(rec: PythonContext, fn: Any, obj: Any, /, *sentinel: Any) -> Any:
    if sentinel:
        return _iterate_until(rec, obj, *sentinel)
    method = rec.special(obj, f"__{fn.__name__}__")
    if method is MISSING and rec.class_attribute(type(obj), "__getitem__") is not MISSING:
        return _iterate_by_subscript(
            rec, obj, itertools.count() if fn is iter else range(rec.call(len, obj) - 1, -1, -1)
        )
    return fn(obj) if method is MISSING or method is None else rec.call(method)


@lookaside(next)
def _next(rec: PythonContext, fn: Any, iterator: Any, /, *default: Any) -> Any:
    method = rec.class_attribute(type(iterator), "__next__")
    if type(method) is not types.FunctionType:
        return _advance(rec, fn, iterator, *default)
    try:
        return rec.call(method, iterator)
    except StopIteration:
        if not default:
            raise
    return default[0]


def _is_iterator_method(fn: Any) -> bool:
    names = ("__iter__", "__next__")
    return type(fn) is types.WrapperDescriptorType and fn.__name__ in names and hasattr(fn.__objclass__, "__next__")


@family(_is_iterator_method)
@lookaside(*methods(types.GeneratorType, "send throw close"))
def _advance(rec: PythonContext, fn: Any, iterator: Any, /, *args: Any) -> Any:
    """Advance a C iterator or a generator. The state of one that is older than the call cannot be guarded."""
    if rec.sources.get(iterator):
        rec.stop(f"it advances {kinds.describe(iterator)} that is older than the call")
    return fn(iterator, *args)


def _callback(rec: PythonContext, fn: Any) -> Any:
    """Return a function by which C code can make a recorded call of `fn`, or None if `fn` is None."""
    return None if fn is None else functools.partial(rec.call, fn)


def _predicate(rec: PythonContext, fn: Any) -> Callable[[Any], bool]:
    """Return a function that records the test that `filter(fn, ...)` makes of an item."""
    return lambda item: rec.truth(item if fn is None else rec.call(fn, item))


def _constant(rec: PythonContext, value: Any) -> Any:
    """Return a count or a bound as a constant, and stop the recording if it is not data."""
    value = data.as_index(rec, value)
    if not data.specialize(rec, value):
        rec.stop(f"it counts with {kinds.describe(value)}")
    return value


def _unchanged(rec: PythonContext, value: Any) -> Any:
    return value


def _iterate_nested(rec: PythonContext, iterables: Any) -> Iterator[Any]:
    """Apply `iterate` to an iterable of iterables, and lazily to each of its items."""
    return (iterate(rec, iterable) for iterable in iterate(rec, iterables))


# For each C function, the converters that make its positional arguments safe to hand over. The last converter also
# applies to any further arguments.
_CONSUMERS: dict[Any, tuple[Callable[[PythonContext, Any], Any], ...]] = {
    **dict.fromkeys((zip, itertools.chain, itertools.cycle, itertools.product, itertools.pairwise), (iterate,)),
    **dict.fromkeys((enumerate, itertools.islice, itertools.tee, itertools.permutations), (iterate, _constant)),
    **dict.fromkeys((itertools.combinations, itertools.combinations_with_replacement), (iterate, _constant)),
    **dict.fromkeys((filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile), (_predicate, iterate)),
    **dict.fromkeys((range, itertools.count), (_constant,)),
    **({itertools.batched: (iterate, _constant)} if hasattr(itertools, "batched") else {}),
    itertools.zip_longest: (iterate,),
    itertools.repeat: (_unchanged, _constant),
    itertools.starmap: (_callback, _iterate_nested),
    itertools.compress: (iterate, lambda rec, selectors: map(rec.truth, iterate(rec, selectors))),
    functools.reduce: (_callback, iterate, _unchanged),
    map: (_callback, iterate),
    slice: (_unchanged,),
}
# The converters for keyword arguments. Any other keyword has to be a constant.
_KEYWORDS = {"iterable": iterate, "fillvalue": _unchanged, "initial": _unchanged, "object": _unchanged}


@lookaside(*_CONSUMERS)
def _consume(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the real C function with arguments that have been converted as `_CONSUMERS` says."""
    converters = itertools.chain(_CONSUMERS[fn], itertools.repeat(_CONSUMERS[fn][-1]))
    converted = [convert(rec, arg) for arg, convert in zip(args, converters)]
    return fn(*converted, **{name: _KEYWORDS.get(name, _constant)(rec, arg) for name, arg in kwargs.items()})


def _is_from_iterable(fn: Any) -> bool:
    # Each read of this class method makes a new object, so it cannot be registered by identity.
    return type(fn) is types.BuiltinFunctionType and fn.__self__ is itertools.chain and fn.__name__ == "from_iterable"


@family(_is_from_iterable)
def _chain_from_iterable(rec: PythonContext, fn: Any, iterables: Any, /) -> Any:
    return fn(_iterate_nested(rec, iterables))


@lookaside(itertools.accumulate)
def _accumulate(rec: PythonContext, fn: Any, iterable: Any, func: Any = None, **kwargs: Any) -> Any:
    return fn(iterate(rec, iterable), _callback(rec, func or operator.add), **kwargs)


@lookaside(itertools.groupby)
def _group(rec: PythonContext, fn: Any, iterable: Any, key: Any = None) -> Any:
    return fn(iterate(rec, iterable), lambda item: data.guard_key(rec, item if key is None else rec.call(key, item)))


@lookaside(any, all)
def _any_or_all(rec: PythonContext, fn: Any, iterable: Any, /) -> bool:
    return fn(map(rec.truth, iterate(rec, iterable)))


@lookaside(sum, math.prod)
def _fold(rec: PythonContext, fn: Any, iterable: Any, /, start: Any = MISSING) -> Any:
    """Record `sum` or `math.prod`, one operator at a time unless all the items are plain values."""
    items = list(iterate(rec, iterable))
    start = int(fn is math.prod) if start is MISSING else start
    if all(type(item) in kinds.ATOMS for item in (start, *items)):  # `sum` adds floats more exactly than `+` does
        return data.call_pure(rec, fn, items, start=start)
    return functools.reduce(_callback(rec, operator.add if fn is sum else operator.mul), items, start)


class _SortKey:
    """A sort key whose comparisons go through the recorder."""

    def __init__(self, rec: PythonContext, key: Any, item: Any) -> None:
        self.rec, self.value = rec, item if key is None else rec.call(key, item)

    def __lt__(self, other: _SortKey) -> bool:
        return self.rec.truth(self.rec.call(operator.lt, self.value, other.value))

    def __gt__(self, other: _SortKey) -> bool:
        return self.rec.truth(self.rec.call(operator.gt, self.value, other.value))


@lookaside(sorted, min, max)
def _sort_or_select(rec: PythonContext, fn: Any, /, *args: Any, key: Any = None, **kwargs: Any) -> Any:
    if len(args) == 1:
        args = (iterate(rec, args[0]),)
    elif key is None and len({type(arg) for arg in args}) == 1 and type(args[0]) in kinds.SCALARS:
        return data.call_pure(rec, fn, *args, **kwargs)
    return fn(*args, key=functools.partial(_SortKey, rec, key), **kwargs)
