"""Iterators, and the builtins that consume them or call back into the program."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.interpreter import MISSING

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

# A C iterator that the call made is safe to advance: whatever it wraps was guarded or goes through the recorder.


def _items(rec: Recorder, iterator: Any) -> Iterator[Any]:
    while (item := rec.call(next, iterator, MISSING)) is not MISSING:
        yield item


def iterate(rec: Recorder, iterable: Any) -> Iterator[Any]:
    """An iterator that C code may run."""
    iterator = rec.call(iter, iterable)
    return (
        iterator if kinds.is_builtin_type(type(iterator)) and not rec.sources.get(iterator) else _items(rec, iterator)
    )


def _by_subscript(rec: Recorder, obj: Any, indices: Any) -> Iterator[Any]:
    try:
        for index in indices:
            yield rec.call(operator.getitem, obj, index)
    except (IndexError, StopIteration):
        return


def _until(rec: Recorder, produce: Any, sentinel: Any) -> Iterator[Any]:
    while not ((item := rec.call(produce)) is sentinel or rec.truth(rec.call(operator.eq, item, sentinel))):
        yield item


@lookaside(iter, reversed)
def _iter(rec: Recorder, fn: Any, obj: Any, /, *sentinel: Any) -> Any:
    if sentinel:
        return _until(rec, obj, *sentinel)
    method = rec.special(obj, f"__{fn.__name__}__")
    if method is MISSING and rec.class_attribute(type(obj), "__getitem__") is not MISSING:
        return _by_subscript(rec, obj, itertools.count() if fn is iter else range(rec.call(len, obj) - 1, -1, -1))
    return fn(obj) if method is MISSING or method is None else rec.call(method)


@lookaside(next)
def _next(rec: Recorder, fn: Any, iterator: Any, /, *default: Any) -> Any:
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
def _advance(rec: Recorder, fn: Any, iterator: Any, /, *args: Any) -> Any:
    if rec.sources.get(iterator):
        rec.stop(f"it advances {kinds.describe(iterator)} that is older than the call")
    return fn(iterator, *args)


def callback(rec: Recorder, fn: Any) -> Any:
    return None if fn is None else functools.partial(rec.call, fn)


def predicate(rec: Recorder, fn: Any) -> Callable[[Any], bool]:
    return lambda item: rec.truth(item if fn is None else rec.call(fn, item))


def _constant(rec: Recorder, value: Any) -> Any:
    value = data.index(rec, value)
    if not data.specialized(rec, value):
        rec.stop(f"it counts with {kinds.describe(value)}")
    return value


def _keep(rec: Recorder, value: Any) -> Any:
    return value


def _nested(rec: Recorder, iterables: Any) -> Iterator[Any]:
    return (iterate(rec, iterable) for iterable in iterate(rec, iterables))


# How each positional argument is made safe; the last converter serves all the rest.
_CONSUMERS: dict[Any, tuple[Callable[[Recorder, Any], Any], ...]] = {
    **dict.fromkeys((zip, itertools.chain, itertools.cycle, itertools.product, itertools.pairwise), (iterate,)),
    **dict.fromkeys((enumerate, itertools.islice, itertools.tee, itertools.permutations), (iterate, _constant)),
    **dict.fromkeys((itertools.combinations, itertools.combinations_with_replacement), (iterate, _constant)),
    **dict.fromkeys((filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile), (predicate, iterate)),
    **dict.fromkeys((range, itertools.count), (_constant,)),
    **({itertools.batched: (iterate, _constant)} if hasattr(itertools, "batched") else {}),
    itertools.zip_longest: (iterate,),
    itertools.repeat: (_keep, _constant),
    itertools.starmap: (callback, _nested),
    itertools.compress: (iterate, lambda rec, selectors: map(rec.truth, iterate(rec, selectors))),
    functools.reduce: (callback, iterate, _keep),
    map: (callback, iterate),
    slice: (_keep,),
}
_KEYWORDS = {"iterable": iterate, "fillvalue": _keep, "initial": _keep, "object": _keep}


@lookaside(*_CONSUMERS)
def _consume(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    converters = itertools.chain(_CONSUMERS[fn], itertools.repeat(_CONSUMERS[fn][-1]))
    safe = [convert(rec, arg) for arg, convert in zip(args, converters)]
    return fn(*safe, **{name: _KEYWORDS.get(name, _constant)(rec, arg) for name, arg in kwargs.items()})


@family(lambda fn: type(fn) is types.BuiltinFunctionType and fn.__self__ is itertools.chain)
def _chain_from_iterable(rec: Recorder, fn: Any, iterables: Any, /) -> Any:
    return fn(_nested(rec, iterables))


@lookaside(itertools.accumulate)
def _accumulate(rec: Recorder, fn: Any, iterable: Any, func: Any = None, **kwargs: Any) -> Any:
    return fn(iterate(rec, iterable), callback(rec, func or operator.add), **kwargs)


@lookaside(itertools.groupby)
def _group(rec: Recorder, fn: Any, iterable: Any, key: Any = None) -> Any:
    return fn(iterate(rec, iterable), lambda item: data.key(rec, item if key is None else rec.call(key, item)))


@lookaside(any, all)
def _quantify(rec: Recorder, fn: Any, iterable: Any, /) -> bool:
    return fn(map(rec.truth, iterate(rec, iterable)))


@lookaside(sum, math.prod)
def _fold(rec: Recorder, fn: Any, iterable: Any, /, start: Any = MISSING) -> Any:
    items = list(iterate(rec, iterable))
    start = int(fn is math.prod) if start is MISSING else start
    if all(type(item) in kinds.ATOMS for item in (start, *items)):  # `sum` has its own, more exact, float arithmetic
        return data.pure(rec, fn, items, start=start)
    return functools.reduce(callback(rec, operator.add if fn is sum else operator.mul), items, start)


class _Ranked:
    """A sort key whose comparisons go through the recorder."""

    def __init__(self, rec: Recorder, key: Any, item: Any) -> None:
        self.rec, self.value = rec, item if key is None else rec.call(key, item)

    def __lt__(self, other: _Ranked) -> bool:
        return self.rec.truth(self.rec.call(operator.lt, self.value, other.value))

    def __gt__(self, other: _Ranked) -> bool:
        return self.rec.truth(self.rec.call(operator.gt, self.value, other.value))


@lookaside(sorted, min, max)
def _order(rec: Recorder, fn: Any, /, *args: Any, key: Any = None, **kwargs: Any) -> Any:
    if len(args) == 1:
        args = (iterate(rec, args[0]),)
    elif key is None and len({type(arg) for arg in args}) == 1 and type(args[0]) in kinds.SCALARS:
        return data.pure(rec, fn, *args, **kwargs)
    return fn(*args, key=functools.partial(_Ranked, rec, key), **kwargs)
