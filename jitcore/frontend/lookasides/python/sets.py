"""Lookasides for `set` and `frozenset`, and for the methods by which dict views act as sets."""

from __future__ import annotations

import itertools
import operator
from collections.abc import ItemsView
from functools import partial
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.stand_ins import Iterable, equal, iterate
from jitcore.frontend.lookasides.registry import lookaside, methods
from jitcore.interpreter import MISSING

_SETS = (set, frozenset)
_SET_VIEWS = tuple(view for view in data.VIEWS if hasattr(view, "isdisjoint"))
_METHODS = "union intersection difference symmetric_difference issubset issuperset"
_OPERATORS = "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"
_COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"


def _guard_members(rec: PythonContext, container: Any) -> Any:
    """Guard and return a set or a dict whose members C code is about to compare with others."""
    rec.sources.guard_contents(container)
    for member in kinds.contents(container):
        data.guard_key(rec, member)
    return container


def _operand(rec: PythonContext, iterable: Any) -> Any:
    """Return what a method of a set may be given in place of an iterable.

    CPython reads another set or a plain dict directly. That ignores overrides, and decides the order of the result.
    """
    if kinds.is_a(iterable, _SETS) or type(iterable) is dict:
        return _guard_members(rec, iterable)
    return _keys(rec, iterable)


def _keys(rec: PythonContext, iterable: Any) -> Any:
    """Return an iterator that starts on `iterable` when it is first advanced, and guards each item for hashing."""
    return map(partial(data.guard_key, rec), itertools.chain(Iterable(rec, iterable)))


@lookaside(*_SETS)
def _new_set(rec: PythonContext, cls: Any, iterable: Any = (), /) -> Any:
    return cls(_operand(rec, iterable))


@lookaside(frozenset.__new__)
def _new_frozenset(rec: PythonContext, fn: Any, cls: type, iterable: Any = (), /, **kwargs: Any) -> Any:
    return fn(cls, _operand(rec, iterable), **kwargs)


def _frozen(rec: PythonContext, item: Any) -> Any:
    """Return the item to look for in a set. An unhashable set stands for the frozenset with its members."""
    is_unhashable_set = kinds.is_a(item, set) and rec.class_attribute(type(item), "__hash__") is None
    return rec.call(frozenset, item) if is_unhashable_set else item


def _holds_hook_ids(rec: PythonContext, container: Any) -> bool:
    """Return whether a set is the one in which a module's call notes the hooks that have run.

    That code only adds ids, and tests for them after an exception, so they need not be specialized until then.
    """
    is_in_module_call = bool(rec.frames) and rec.frames[-1].globals is vars(torch.nn.modules.module)
    if not is_in_module_call or rec.frames[-1].function.__name__ not in ("inner", "_call_impl"):
        return False
    return not rec.effects.outlives(container)


def _is_as_before_the_call(rec: PythonContext, container: Any) -> bool:
    """Return whether the prologue can reach a set, and finds in it what the program now does."""
    source = rec.sources.get(container)
    return source.original is None if source else kinds.is_atom(container)


@lookaside(*methods(_SETS, "__contains__"))
def _in_set(rec: PythonContext, fn: Any, container: Any, item: Any, /) -> bool:
    """Test for membership of a set. If the prologue can repeat the test, only its answer is guarded."""
    if type(item) in (int, str) and rec.dynamic.expressions.has(item) and _is_as_before_the_call(rec, container):
        expression = rec.dynamic.expressions.call(fn, (container, rec.builder.known(item)), {})
        return rec.sources.track(fn(container, item), expression, None, f"whether a set has {rec.builder.known(item)}")
    if _holds_hook_ids(rec, container):
        _guard_members(rec, container)
    if data.lacks_changing_int(rec, container, item):
        return False
    item = data.guard_lookup(rec, container, _frozen(rec, item))
    if (source := rec.sources.get(container)) and source.original is None and rec.sources.reachable(item):
        return rec.sources.read_call(fn, container, item)
    rec.sources.guard_contents(container)
    return fn(container, item)


@lookaside(*methods(set, "add discard remove"))
def _edit_set(rec: PythonContext, fn: Any, container: Any, item: Any, /) -> None:
    if fn is set.add and type(item) is int and _holds_hook_ids(rec, container) and item not in container:
        return fn(container, item)
    key = data.guard_key(rec, item if fn is set.add else _frozen(rec, item))
    if fn is set.remove and key not in set(_guard_members(rec, container)):
        raise KeyError(item)
    rec.effects.mutate(fn, container, key)


@lookaside(set.pop)
def _pop(rec: PythonContext, fn: Any, container: Any, /) -> Any:
    """Remove a member of a set. Which one depends on the set's history, which no guard can see."""
    rec.sources.guard_contents(container)
    if rec.sources.get(container) and set.__len__(container) > 1:
        return rec.fall_back("it pops from a set that is older than the call", fn, container)
    return rec.effects.mutate(fn, container)


def _declines(fn: Any, others: tuple[Any, ...]) -> bool:
    """Return whether `fn` is an operator, and its other operand is not a set."""
    return fn.__name__.startswith("__") and fn is not set.__init__ and not kinds.is_a(others[0], _SETS)


@lookaside(*methods(_SETS, f"{_METHODS} {_OPERATORS} {_COMPARISONS}"))
def _combine_sets(rec: PythonContext, fn: Any, container: Any, /, *others: Any) -> Any:
    """Run a method that combines or compares sets, after guarding all their members."""
    if _declines(fn, others):
        return NotImplemented
    return fn(_guard_members(rec, container), *(_operand(rec, other) for other in others))


@lookaside(*methods(_SETS, "isdisjoint"))
def _is_disjoint(rec: PythonContext, fn: Any, container: Any, other: Any, /) -> bool:
    is_read_directly = other is container or type(other) in _SETS
    return fn(_guard_members(rec, container), _operand(rec, other) if is_read_directly else _keys(rec, other))


@lookaside(*methods(set, "intersection_update symmetric_difference_update __ior__ __iand__ __isub__ __ixor__"))
def _update_at_once(rec: PythonContext, fn: Any, container: Any, /, *others: Any) -> Any:
    """Run a method that reads all of its operands before it changes a set."""
    if _declines(fn, others):
        return NotImplemented
    _guard_members(rec, container)
    if fn is set.intersection_update:  # it stops reading once it has found every member
        others = (rec.call(set.intersection, container, *others),)
    # The epilogue sees an operand as it is at the end of the call, so it gets a copy.
    return rec.effects.mutate(fn, container, *(frozenset(_operand(rec, other)) for other in others))


@lookaside(*methods(set, "update difference_update"))
def _update_in_steps(rec: PythonContext, fn: Any, container: Any, /, *others: Any) -> None:
    """Run a method that changes a set as soon as it has each item, since a later one may raise."""
    _guard_members(rec, container)
    for other in others:
        if kinds.is_a(operand := _operand(rec, other), (*_SETS, dict)):
            rec.effects.mutate(fn, container, frozenset(operand))
            continue
        for item in operand:
            rec.effects.mutate(fn, container, (item,))


@lookaside(set.__init__)
def _initialise_set(rec: PythonContext, fn: Any, container: Any, iterable: Any = (), /) -> None:
    rec.call(set.clear, container)
    rec.call(set.update, container, iterable)


# Dict views


@lookaside(*methods(_SET_VIEWS, "__contains__"))
def _in_view(rec: PythonContext, fn: Any, view: Any, item: Any, /) -> bool:
    mapping = data.mapping_behind(rec, view)
    if not kinds.is_a(view, ItemsView):
        return rec.call(dict.__contains__, mapping, item)
    if not kinds.is_a(item, tuple) or rec.sources.length(item) != 2:
        return False
    rec.sources.guard_contents(item)
    key, value = kinds.contents(item)
    return (found := rec.call(dict.get, mapping, key, MISSING)) is not MISSING and equal(rec, found, value)


def _memberships(rec: PythonContext, items: Any, container: Any) -> Any:
    """Return an iterator that says for each of `items` whether it is in `container`."""
    return map(partial(rec.call, operator.contains, container), iterate(rec, items))


@lookaside(*methods(_SET_VIEWS, _COMPARISONS))
def _compare_views(rec: PythonContext, fn: Any, view: Any, other: Any, /) -> Any:
    """Compare a view with a set or another view, by their lengths and then member by member."""
    if not kinds.is_a(other, (*_SETS, *_SET_VIEWS)):
        return NotImplemented
    name = fn.__name__
    compare = operator.eq if name == "__ne__" else getattr(operator, name)
    smaller, larger = (other, view) if name in ("__gt__", "__ge__") else (view, other)
    holds = rec.call(compare, rec.call(len, view), rec.call(len, other)) and all(_memberships(rec, smaller, larger))
    return holds != (name == "__ne__")


@lookaside(*methods(_SET_VIEWS, "isdisjoint"))
def _is_view_disjoint(rec: PythonContext, fn: Any, view: Any, other: Any, /) -> bool:
    if other is view:
        return not rec.call(len, view)
    if kinds.is_a(other, (*_SETS, *_SET_VIEWS)) and rec.call(len, other) > rec.call(len, view):
        view, other = other, view
    return not any(_memberships(rec, other, view))


@lookaside(*methods(_SET_VIEWS, _OPERATORS))
def _combine_views(rec: PythonContext, fn: Any, view: Any, other: Any, /) -> Any:
    """Run an operator that makes a set from a view and any iterable, after guarding all their members."""
    if kinds.is_a(other, _SETS) and data.overrides(rec, type(other), "__iter__"):
        return rec.fall_back(f"it combines a dict view with {kinds.describe(other)}", fn, view, other)
    for operand in (view, other):
        if kinds.is_a(operand, _SET_VIEWS):
            list(_keys(rec, operand))
    return fn(view, other if kinds.is_a(other, _SET_VIEWS) else _operand(rec, other))
