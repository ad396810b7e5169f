"""Objects that C code is given in place of the program's own, and that record whatever it asks of them.

The real function then runs the program's hooks in its own order, and only those that it would run in eager.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext


def iterate(rec: PythonContext, iterable: Any) -> Iterator[Any]:
    """Return an iterator over `iterable` that C code may advance without anything going unrecorded."""
    iterator = rec.call(iter, iterable)
    is_safe = kinds.is_builtin_type(type(iterator)) and not rec.sources.get(iterator)
    return iterator if is_safe else _Iterator(rec, iterator)


def gather(rec: PythonContext, iterable: Any) -> tuple[Any, ...]:
    """Return the items of an iterable as CPython's `PySequence_Fast` finds them, without asking for its length."""
    return rec.call(tuple, iterable if type(iterable) in (list, tuple) else rec.call(iter, iterable))


def equal(rec: PythonContext, a: Any, b: Any) -> bool:
    """Return whether two items are equal as containers test it, that is, by identity first."""
    return a is b or rec.truth(rec.call(operator.eq, a, b))


class _StandIn:
    def __init__(self, rec: PythonContext, value: Any) -> None:
        self.rec, self.value = rec, value


def is_stand_in(obj: Any) -> bool:
    return kinds.is_a(obj, _StandIn)


class _Iterator(_StandIn):
    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        return self.rec.call(next, self.value)


class Iterable(_StandIn):
    """A stand-in for an iterable. C code may ask for its length in order to allocate, which can run a hook too."""

    def __new__(cls, rec: PythonContext, value: Any) -> Iterable:
        has_hook = not kinds.is_tensor(value) and data.overrides(rec, type(value), "__len__")
        return object.__new__(_SizedIterable if has_hook else cls)

    def __iter__(self) -> Iterator[Any]:
        return iterate(self.rec, self.value)

    def __length_hint__(self) -> Any:
        if type(self.value) is reversed and not self.rec.sources.get(self.value):  # it asks its own stand-in
            return operator.length_hint(self.value)
        if not data.overrides(self.rec, type(self.value), "__length_hint__"):
            return NotImplemented
        return self.rec.call(self.rec.special(self.value, "__length_hint__"))


class _SizedIterable(Iterable):
    def __len__(self) -> int:
        return self.rec.call(len, self.value)


class Truths(_StandIn):
    """A stand-in for an iterable whose items are only tested for truth."""

    def __iter__(self) -> Iterator[bool]:
        return map(self.rec.truth, iterate(self.rec, self.value))


class Sequence(_StandIn):
    """A stand-in for an object that is iterated by subscripts."""

    def __getitem__(self, index: int) -> Any:
        return self.rec.call(operator.getitem, self.value, index)

    def __len__(self) -> int:
        return data.as_index(self.rec, self.rec.call(len, self.value))


class Ordered(_StandIn):
    """A stand-in for an item that is compared with other such stand-ins."""

    def __eq__(self, other: Any) -> bool:
        return equal(self.rec, self.value, other.value)

    def __lt__(self, other: Ordered) -> bool:
        return self.rec.truth(self.rec.call(operator.lt, self.value, other.value))

    def __gt__(self, other: Ordered) -> bool:
        return self.rec.truth(self.rec.call(operator.gt, self.value, other.value))


class Sentinel(_StandIn):
    """A stand-in for the left operand of `==`, whose right operand is an object of the program."""

    def __eq__(self, other: Any) -> bool:
        return equal(self.rec, self.value, other)


class _Option(_StandIn):
    def __index__(self) -> int:
        return data.as_index(self.rec, self.rec.call(operator.index, self.value))

    def __bool__(self) -> bool:
        return self.rec.truth(self.value)


def option(rec: PythonContext, value: Any) -> Any:
    """Return a constant or a stand-in for an argument that C code takes as a count or as a flag."""
    if not data.overrides(rec, type(value), "__bool__"):
        value = data.plain_value(rec, value)
    return value if kinds.is_atom(value) and data.specialize(rec, value) else _Option(rec, value)
