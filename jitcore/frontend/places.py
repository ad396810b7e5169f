"""Reads and writes a place, which is an item, a slot or an attribute of a class, without letting another thread in.

CPython switches threads only between bytecode instructions, and not between those of `obj.n += 1`. A recording and an
epilogue take many instructions for the same statement. So the functions here chain the read, the operator and the write
with iterators, and one call of `next` then runs all three in C.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

from jitcore.frontend import kinds

Operator = Callable[[Any, Any], Any]


class Place(NamedTuple):
    """A place that `read(first, second)` reads and `write(first, second, value)` writes. Both are written in C."""

    read: Callable[..., Any]
    write: Callable[..., Any]
    first: Any
    second: Any

    def update(self, op: Operator, operand: Any) -> None:
        """Store `op(value, operand)` over the place's value. If another thread has emptied it, start from 0."""
        read, write, first, second = self
        try:
            next(map(write, (first,), (second,), map(op, map(read, (first,), (second,)), (operand,))))
        except (KeyError, AttributeError):
            write(first, second, op(0, operand))

    def replace(self, old: Any, new: Any) -> bool:
        """Store `new` if the place still holds `old`, and return whether it did."""
        read, write, first, second = self
        is_unchanged = map(operator.is_, map(read, (first,), (second,)), (old,))
        try:
            return next(map(write, (first,), (second,), compress((new,), is_unchanged)), False) is None
        except (LookupError, AttributeError, ValueError):  # the place has been emptied
            return False


def item(container: Any, key: Any) -> Place:
    """Return the place of an item of a dict, a list or a deque, bypassing overridden methods."""
    base = kinds.container_base(container)
    return Place(base.__getitem__, base.__setitem__, container, key)


def dict_entry(mapping: Any, key: Any) -> Place:
    """Return the place of an entry of a dict. It reads as None if it is empty, and never calls `__missing__`."""
    return Place(dict.get, dict.__setitem__, mapping, key)


def slot(descriptor: Any, obj: Any) -> Place:
    """Return the place of the field of `obj` that a C descriptor stands for."""
    return Place(type(descriptor).__get__, type(descriptor).__set__, descriptor, obj)


def class_attribute(cls: type, name: str) -> Place:
    """Return the place of an attribute of a class, bypassing its metaclass."""
    return Place(type.__getattribute__, type.__setattr__, cls, name)


def update(place: Callable[[Any, Any], Place], first: Any, second: Any, op: Operator, operand: Any) -> None:
    """Update the place that `place(first, second)` returns. An epilogue calls this for a statement such as `n += 1`."""
    place(first, second).update(op, operand)
