"""Lookasides for `list`, `tuple` and `deque`, and for the methods that `torch.Size` shares with them."""

from __future__ import annotations

import operator
import reprlib
from collections import deque
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.guards.tracker import store_nowhere
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python import iteration
from jitcore.frontend.lookasides.python.stand_ins import Iterable, equal, gather, iterate, option
from jitcore.frontend.lookasides.registry import lookaside, methods, refuse
from jitcore.interpreter import MISSING

_SEQUENCES = (list, tuple, deque, torch.Size)
_MAXLEN = vars(deque)["maxlen"]


def _builtin_class(method: Any) -> Any:
    """Return the builtin sequence class that defines a method, counting `torch.Size` as tuple."""
    return tuple if method.__objclass__ is torch.Size else method.__objclass__


def _items(rec: PythonContext, sequence: Any) -> tuple[Any, ...]:
    """Guard and return the items of a sequence, whatever its class overrides."""
    return kinds.contents(rec.sources.with_dynamic_items(sequence))


# Making sequences


@lookaside(list, tuple)
def _new_sequence(rec: PythonContext, cls: Any, iterable: Any = (), /) -> Any:
    if type(iterable) is not tuple and type(iterable) is not list:
        return cls(Iterable(rec, iterable))
    return cls(rec.sources.with_dynamic_items(iterable))


@lookaside(tuple.__new__)
def _new_tuple(rec: PythonContext, fn: Any, cls: type, iterable: Any = (), /, **kwargs: Any) -> Any:
    return rec.call(tuple, iterable, **kwargs) if cls is tuple else fn(cls, Iterable(rec, iterable), **kwargs)


@lookaside(list.__init__)
def _initialise_list(rec: PythonContext, fn: Any, items: Any, iterable: Any = (), /, **kwargs: Any) -> None:
    rec.sources.guard_contents(items)
    rec.effects.mutate(fn, items, **kwargs)
    rec.call(list.extend, items, iterable)


@lookaside(deque.__init__)
def _initialise_deque(rec: PythonContext, fn: Any, items: Any, /, iterable: Any = (), maxlen: Any = None) -> None:
    rec.builder.specialize(maxlen := data.plain_value(rec, maxlen))
    rec.sources.guard_contents(items)
    rec.effects.mutate(fn, items, (), maxlen)
    if source := rec.sources.get(items):
        source.covered.add(_MAXLEN)
    rec.call(deque.extend, items, iterable)


@lookaside(*methods(deque, "copy __copy__"))
def _copy_deque(rec: PythonContext, fn: Any, items: Any, /) -> Any:
    maxlen = rec.sources.slot(items, _MAXLEN)
    return rec.call(type(items), items, *(() if maxlen is None else (maxlen,)))


@lookaside(*methods(_SEQUENCES, "__add__ __radd__"))
def _concatenate(rec: PythonContext, fn: Any, sequence: Any, other: Any, /) -> Any:
    if not kinds.is_a(other, base := _builtin_class(fn)):
        return fn(sequence, other)  # it declines or raises
    if base is deque:
        return rec.call(deque.__iadd__, rec.call(deque.copy, sequence), other)
    sequence, other = map(rec.sources.with_dynamic_items, (sequence, other))
    if fn.__objclass__ is torch.Size and any(type(item) is not int for item in kinds.contents(other)):
        other = tuple(rec.call(torch.Size, kinds.contents(other)))
    return fn(sequence, other)


@lookaside(*methods(_SEQUENCES, "__mul__ __rmul__"))
def _repeat(rec: PythonContext, fn: Any, sequence: Any, count: Any, /) -> Any:
    count = operator.index(data.as_index(rec, count))
    if fn.__objclass__ is deque:
        return rec.call(deque.__imul__, rec.call(deque.copy, sequence), count)
    rec.sources.guard_contents(sequence)
    return fn(sequence, count)


# Reading


def _pick_constant(rec: PythonContext, sequence: Any, index: Any) -> Any:
    """Let the prologue pick from a tuple of constants by a run-time index. Return `MISSING` in any other case."""
    if type(sequence) is not tuple or type(index) is not int or not rec.dynamic.expressions.has(index):
        return MISSING
    is_constant = all(type(item) in kinds.ATOMS and not rec.builder.known(item) for item in sequence)
    if not is_constant or rec.sources.get(sequence) or not -len(sequence) <= index < len(sequence):
        return MISSING
    expression = rec.dynamic.expressions.call(operator.getitem, (sequence, rec.builder.known(index)), {})
    return rec.sources.track(sequence[index], expression, None, f"an item of {reprlib.repr(sequence)}", store_nowhere)


@lookaside(*methods(_SEQUENCES, "__getitem__"))
def _item(rec: PythonContext, fn: Any, sequence: Any, index: Any, /) -> Any:
    if rec.sources.takes_run_time_index(sequence, index):
        return rec.sources.item(sequence, index)
    if (picked := _pick_constant(rec, sequence, index)) is not MISSING:
        return picked
    index = data.as_index(rec, index) if fn.__objclass__ is deque else data.as_subscript(rec, index)
    if isinstance(index, int):
        return rec.sources.item(sequence, index)
    return fn(rec.sources.with_dynamic_items(sequence), index)


class _SearchKey:
    """The item that `_search` looks for. It records its comparison with the sole item of each list that it meets."""

    def __init__(self, rec: PythonContext, item: Any) -> None:
        self.rec, self.item, self.comparisons = rec, item, 0

    def __eq__(self, other: Any) -> bool:
        self.comparisons += 1
        return equal(self.rec, other[0], self.item)

    def __repr__(self) -> str:
        self.rec.builder.specialize(text := self.rec.call(repr, self.item))
        return text


@lookaside(*methods(_SEQUENCES, "__contains__ index count remove"))
def _search(rec: PythonContext, fn: Any, sequence: Any, item: Any, /, *bounds: Any) -> Any:
    """Search a sequence for an item, and record each comparison. The real method runs on a copy of the sequence."""
    base, key = _builtin_class(fn), _SearchKey(rec, item)
    # A list declines to compare itself with the key, so wrapping each item in one leaves the comparison to the key.
    boxes = base([candidate] for candidate in _items(rec, sequence))
    result = fn(boxes, key, *(option(rec, bound) for bound in bounds))
    if fn.__name__ == "remove":
        rec.effects.mutate(base.__delitem__, sequence, key.comparisons - 1)
    return result


@lookaside(*methods(_SEQUENCES, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"))
def _compare_sequences(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    """Compare two sequences item by item. As in CPython, only tuples do not compare their lengths first."""
    if not kinds.is_a(b, base := _builtin_class(fn)):
        return NotImplemented
    compare = getattr(operator, fn.__name__)
    is_equality = compare in (operator.eq, operator.ne)
    if is_equality and base is deque and a is b:
        return compare is operator.eq
    if is_equality and base is not tuple and rec.sources.length(a) != rec.sources.length(b):
        return compare is operator.ne
    ours, theirs = (gather(rec, each) if base is deque else _items(rec, each) for each in (a, b))
    for x, y in zip(ours, theirs):
        if not equal(rec, x, y):
            if base is deque:  # it compares the two again, even for equality
                return rec.truth(rec.call(compare, x, y))
            return compare is operator.ne if is_equality else rec.call(compare, x, y)
    return compare(len(ours), len(theirs))


# Writing


@lookaside(*methods(_SEQUENCES, "append appendleft"))
def _append(rec: PythonContext, fn: Any, sequence: Any, item: Any, /) -> None:
    if fn.__objclass__ is deque:  # its maximum length decides whether adding an item drops another
        rec.sources.slot(sequence, _MAXLEN)
    elif source := rec.sources.get(sequence):
        rec.sources.dynamics.appended.add(source.path)
    rec.effects.mutate(fn, sequence, item)


@lookaside(*methods(_SEQUENCES, "extend extendleft __iadd__"))
def _extend(rec: PythonContext, fn: Any, sequence: Any, items: Any, /) -> Any:
    """Add the items of an iterable. Each is added as soon as it is known, since a later one may raise or look."""
    base = fn.__objclass__
    if items is sequence or type(items) is list or type(items) is tuple:
        if base is deque:
            rec.sources.slot(sequence, _MAXLEN)
        return rec.effects.mutate(fn, sequence, rec.call(tuple, items))
    append = base.appendleft if fn.__name__ == "extendleft" else base.append
    iterator = iterate(rec, items)
    if base is list:
        operator.length_hint(Iterable(rec, items))
    for item in iterator:
        _append(rec, append, sequence, item)
    return sequence if fn.__name__ == "__iadd__" else None


@lookaside(*methods((list, deque), "__setitem__ __delitem__ insert pop rotate __imul__"))
def _edit_at(rec: PythonContext, fn: Any, sequence: Any, /, *args: Any) -> Any:
    """Run a method that changes a sequence and whose first argument, if any, is a position or a count."""
    if fn is list.__setitem__ and len(args) == 2 and rec.sources.will_overwrite(sequence, args[0]):
        return rec.effects.mutate(fn, sequence, *args)
    if fn is deque.pop and args:
        return refuse(rec, fn, sequence, *args)
    if fn is deque.__imul__ and data.overrides(rec, type(sequence), "__iter__", "__len__"):
        return rec.fall_back(f"it repeats {kinds.describe(sequence)}, which calls its methods", fn, sequence, *args)
    takes_slices = fn is list.__setitem__ or fn is list.__delitem__
    position = [(data.as_subscript if takes_slices else data.as_index)(rec, arg) for arg in args[:1]]
    values = args[1:]
    if takes_slices and position and type(position[0]) is slice:  # a list copies itself without asking `__iter__`
        values = tuple(_items(rec, value) if value is sequence else gather(rec, value) for value in values)
    rec.sources.guard_contents(sequence)
    return rec.effects.mutate(fn, sequence, *position, *values)


@lookaside(list.sort)
def _sort(rec: PythonContext, fn: Any, sequence: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    """Sort a list. As in CPython, it looks empty meanwhile, and stays partly sorted after an exception."""
    items = list(_items(rec, sequence))
    rec.effects.mutate(list.clear, sequence)
    try:
        iteration.sort(rec, items, key, option(rec, reverse))
        if list.__len__(sequence):
            raise ValueError("list modified during sort")
    finally:
        rec.effects.mutate(list.__setitem__, sequence, slice(None), tuple(items))
