"""Finds out whether the dict versions of this Python and this torch can be trusted."""

from __future__ import annotations

import gc
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

from jitcore._torch.guards import dict_version

_REPEATS = 100  # enough for CPython to specialize an instruction, and to do so again when its guess fails
_DICT_WRITES: tuple[str, ...] = ("d['a'] = []", "d['c'] = 0", "del d['a']", "d.pop('a')", "d.popitem()", "d.clear()")
_DICT_WRITES += ("d.update(a=[])", "d.setdefault('c')", "d |= {'a': []}")
_ATTRIBUTE_WRITES = ("o.a = []", "o.c = 0", "del o.a", "setattr(o, 'a', [])", "o.a += 1")


def dict_behind(view: types.MappingProxyType[Any, Any]) -> dict[Any, Any] | None:
    """Return the dict that a read-only view shows, or None if it shows another kind of mapping."""
    (mapping,) = gc.get_referents(view)
    return mapping if type(mapping) is dict else None


@cache
def are_reliable() -> bool:
    """Return whether every kind of write gives a dict a new version.

    In Python 3.13.0, for one, dict watchers are not told about a write to an attribute that is stored inline.
    """
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return False

    class Instance:
        def __init__(self) -> None:
            self.a = self.b = 0

    # CPython lets the instances of a class share their keys only up to a limit, which this class exceeds.
    class Large:
        def __init__(self) -> None:
            for name in (*(f"x{n}" for n in range(32)), "a", "b"):
                setattr(self, name, 0)

    def reset_class() -> type:
        """Return `Instance` with a new attribute `a` and without `c`, which is cheaper than making a new class."""
        cls: Any = Instance
        cls.a = cls.c = object()
        del cls.c
        return cls

    def itself(mapping: Any) -> Any:
        return mapping

    # Each case has a function that makes an object, a function that finds the object's dict, and the writes to try.
    cases: list[tuple[Callable[[], Any], Callable[[Any], Any], tuple[str, ...]]] = [
        (lambda: {"a": 0, "b": 0}, itself, _DICT_WRITES),
        (lambda: OrderedDict(a=0, b=0), itself, _DICT_WRITES),
        (Instance, vars, _DICT_WRITES + _ATTRIBUTE_WRITES),
        (Large, vars, _ATTRIBUTE_WRITES),
        (reset_class, lambda cls: dict_behind(vars(cls)), _ATTRIBUTE_WRITES[:3]),
    ]
    return all(_is_noticed(write, make, find) for make, find, writes in cases for write in writes)


def _is_noticed(write: str, make: Callable[[], Any], find_dict: Callable[[Any], Any]) -> bool:
    """Return whether the statement `write`, on a new object `o` or its dict `d`, always gives `d` a new version."""
    scope: dict[str, Any] = {}
    exec(f"def write(o, d): {write}", scope)
    for _ in range(_REPEATS if write in _ATTRIBUTE_WRITES else 0):
        scope["write"](make(), None)  # CPython specializes the write for objects without a materialised `__dict__`
    versions = set()
    for _ in range(_REPEATS):
        obj = make()
        versions.add(dict_version(find_dict(obj)))
        scope["write"](obj, find_dict(obj))
        versions.add(dict_version(find_dict(obj)))
    return len(versions) == 2 * _REPEATS
