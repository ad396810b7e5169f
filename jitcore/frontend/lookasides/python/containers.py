"""Lookasides for the methods of the builtin containers.

Each guards what the method reads and logs what it writes. `rec.sources.guard_contents` guards all of a container's
contents, so a method that reads a single item guards that item alone.
"""

from __future__ import annotations

import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.iteration import iterate
from jitcore.frontend.lookasides.python.operators import equal
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.interpreter import MISSING

_MAPPINGS, _SEQUENCES, _SETS = kinds.MAPPINGS, (list, tuple, deque, torch.Size), (set, frozenset)
_ALL = (*kinds.CONTAINERS, torch.Size)
_COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"


@lookaside(*methods(_ALL, "__len__"))
def _length(rec: PythonContext, fn: Any, container: Any, /) -> int:
    return rec.sources.length(container)


@lookaside(*methods(_ALL, "__iter__ __reversed__ copy __copy__ keys values items __getnewargs__"))
@lookaside(*methods(_SEQUENCES, "__add__ __radd__"), *methods(_MAPPINGS, "__or__ __ror__"))
def _read_all(rec: PythonContext, fn: Any, /, *containers: Any) -> Any:
    """Run a method that depends on all the contents of its operands and changes none."""
    for container in filter(kinds.container_base, containers):
        rec.sources.guard_contents(container)
    return fn(*containers)


@lookaside(*methods(_ALL, "clear popitem popleft reverse"), *methods(_SETS, "pop"))
def _mutate_whole(rec: PythonContext, fn: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a method that changes a container in a way that depends on all its contents."""
    rec.sources.guard_contents(container)
    return rec.effects.mutate(fn, container, *args, **kwargs)


@lookaside(*methods((tuple, frozenset), "__hash__"))
def _hash(rec: PythonContext, fn: Any, container: Any, /) -> int:
    return data.call_pure(rec, fn, container)


# Construction


@lookaside(list, tuple)
def _new_sequence(rec: PythonContext, cls: Any, iterable: Any = (), /) -> Any:
    if type(iterable) is tuple is cls:
        rec.sources.guard_contents(iterable)
        return iterable
    return cls(iterate(rec, iterable))


def _guarded_keys(rec: PythonContext, iterable: Any) -> list[Any]:
    """Return the items of an iterable, guarded so that C code may hash them."""
    return [data.guard_key(rec, item) for item in iterate(rec, iterable)]


@lookaside(set, frozenset)
def _new_set(rec: PythonContext, cls: Any, iterable: Any = (), /) -> Any:
    return cls(_guarded_keys(rec, iterable))


@lookaside(tuple.__new__, frozenset.__new__)
def _new_immutable(rec: PythonContext, fn: Any, cls: type, iterable: Any = (), /) -> Any:
    """Make an instance of a subclass of tuple or frozenset."""
    return fn(cls, rec.call(fn.__self__, iterable))


def _pairs(rec: PythonContext, source: Any = (), /, **named: Any) -> list[tuple[Any, Any]]:
    """Return the keys and values that `dict(source, **named)` would store, in order."""
    if kinds.is_a(source, dict) and rec.class_attribute(type(source), "__iter__") is dict.__iter__:
        rec.sources.guard_contents(source)
        pairs = list(dict.items(source))
    elif rec.call(hasattr, source, "keys"):
        keys = _guarded_keys(rec, rec.call(rec.call(getattr, source, "keys")))
        pairs = [(key, rec.call(operator.getitem, source, key)) for key in keys]
    else:
        pairs = [rec.call(tuple, pair) for pair in iterate(rec, source)]
        dict([(None, *pair[1:]) if pair else pair for pair in pairs])  # raises for a pair of the wrong length
    return [(data.guard_key(rec, key), value) for key, value in (*pairs, *named.items())]


@lookaside(dict)
def _new_dict(rec: PythonContext, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dict(_pairs(rec, *args, **kwargs))


@family(lambda fn: type(fn) is types.BuiltinFunctionType and fn.__name__ == "fromkeys")
def _from_keys(rec: PythonContext, fn: Any, iterable: Any, value: Any = None) -> Any:
    return rec.call(fn.__self__, [(key, value) for key in iterate(rec, iterable)])


@lookaside(*methods((list, deque), "__init__"))
def _initialise(rec: PythonContext, fn: Any, container: Any, /, iterable: Any = (), *args: Any, **kwargs: Any) -> None:
    data.specialize(rec, (args, kwargs))
    rec.sources.guard_contents(container)
    rec.effects.mutate(fn, container, rec.call(tuple, iterable), *args, **kwargs)


@lookaside(defaultdict.__init__)
def _initialise_defaultdict(
    rec: PythonContext, fn: Any, mapping: Any, factory: Any = None, /, *args: Any, **kwargs: Any
) -> None:
    rec.effects.write_slot(mapping, vars(defaultdict)["default_factory"], factory)
    _update(rec, dict.update, mapping, *args, **kwargs)


# Mappings


@lookaside(*methods(_MAPPINGS, "get __contains__"))
def _look_up(rec: PythonContext, fn: Any, mapping: Any, key: Any, /, *default: Any) -> Any:
    """Look up one key, and guard only its entry."""
    rec.sources.entry(mapping, data.guard_lookup(rec, mapping, key))
    return fn(mapping, key, *default)


@lookaside(*methods(_MAPPINGS, "__getitem__"))
def _subscript(rec: PythonContext, fn: Any, mapping: Any, key: Any, /) -> Any:
    """Return the value under a key, and call `__missing__` if the key is absent."""
    if (value := rec.sources.entry(mapping, data.guard_lookup(rec, mapping, key))) is not MISSING:
        return value
    if (missing := rec.special(mapping, "__missing__")) is MISSING:
        raise KeyError(key)
    return rec.call(missing, key)


@lookaside(defaultdict.__missing__)
def _make_default(rec: PythonContext, fn: Any, mapping: Any, key: Any, /) -> Any:
    if (factory := rec.call(getattr, mapping, "default_factory")) is None:
        raise KeyError(key)
    rec.call(operator.setitem, mapping, key, value := rec.call(factory))
    return value


@lookaside(*methods(_MAPPINGS, "__setitem__"))
def _store(rec: PythonContext, fn: Any, mapping: Any, key: Any, value: Any, /) -> None:
    rec.effects.mutate(fn, mapping, data.guard_key(rec, key), value)
    if source := rec.sources.get(mapping):
        source.covered.add(key)  # a later read sees this write, and so needs no guard


@lookaside(*methods(_MAPPINGS, "__delitem__ pop setdefault move_to_end"))
def _edit_entry(rec: PythonContext, fn: Any, mapping: Any, /, key: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a method that may change one entry, and log it only if it does."""
    absent = rec.sources.entry(mapping, data.guard_lookup(rec, mapping, key)) is MISSING
    if fn is OrderedDict.setdefault and absent:  # it calls a subclass's `__setitem__`
        rec.call(operator.setitem, mapping, key, value := next(iter((*args, *kwargs.values())), None))
        return value
    changes = absent if fn.__name__ == "setdefault" else not absent
    if not changes:
        return fn(mapping, key, *args, **kwargs)
    return rec.effects.mutate(fn, mapping, key, *args, **kwargs)


@lookaside(*methods((dict, OrderedDict), "__init__ update __ior__"))
def _update(rec: PythonContext, fn: Any, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record an update of a mapping as one store for each key."""
    store = dict.__setitem__ if fn.__objclass__ is dict else operator.setitem
    for key, value in _pairs(rec, *args, **kwargs):
        rec.call(store, mapping, key, value)
    return mapping if fn.__name__ == "__ior__" else None


@lookaside(*methods((dict, OrderedDict), "__eq__ __ne__"))
def _compare_mappings(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    if not kinds.is_a(b, dict):
        return NotImplemented
    rec.sources.guard_contents(a)
    rec.sources.guard_contents(b)
    ours, theirs = kinds.contents(a), kinds.contents(b)
    ordered = fn.__objclass__ is OrderedDict and kinds.is_a(b, OrderedDict)
    matching = list(ours) == list(theirs) if ordered else ours.keys() == theirs.keys()
    return (matching and all(equal(rec, v, theirs[k]) for k, v in ours.items())) == (fn.__name__ == "__eq__")


@lookaside(*methods(types.SimpleNamespace, "__eq__ __ne__"))
def _compare_namespaces(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    if not kinds.is_a(b, types.SimpleNamespace):
        return NotImplemented
    return rec.call(getattr(dict, fn.__name__), rec.call(vars, a), rec.call(vars, b))


@lookaside(*methods(data.VIEWS, "__iter__ __reversed__ __len__"))
def _read_view(rec: PythonContext, fn: Any, view: Any, /) -> Any:
    if rec.sources.get(view):
        rec.stop("it reads a dict view that is older than the call")
    return fn(view)


# Sequences


@lookaside(*methods(_SEQUENCES, "__getitem__"))
def _item(rec: PythonContext, fn: Any, sequence: Any, index: Any, /) -> Any:
    if isinstance(index := data.as_index(rec, index), int):
        rec.sources.item(sequence, index)
    else:
        rec.sources.guard_contents(sequence)
    return fn(sequence, index)


@lookaside(*methods(_SEQUENCES, "__mul__ __rmul__"))
def _repeat(rec: PythonContext, fn: Any, sequence: Any, count: Any, /) -> Any:
    rec.sources.guard_contents(sequence)
    return fn(sequence, data.as_index(rec, count))


@lookaside(*methods(_SEQUENCES, "append appendleft"))
def _append(rec: PythonContext, fn: Any, sequence: Any, item: Any, /) -> None:
    _guard_maxlen(rec, sequence)
    rec.effects.mutate(fn, sequence, item)


@lookaside(*methods(_SEQUENCES, "extend extendleft __iadd__"))
def _extend(rec: PythonContext, fn: Any, sequence: Any, items: Any, /) -> Any:
    _guard_maxlen(rec, sequence)
    return rec.effects.mutate(fn, sequence, rec.call(tuple, items))


def _guard_maxlen(rec: PythonContext, sequence: Any) -> None:
    """Guard the maximum length of a deque, which decides whether adding an item drops another."""
    if kinds.is_a(sequence, deque):
        rec.sources.slot(sequence, vars(deque)["maxlen"])


@lookaside(*methods((list, deque), "__setitem__ __delitem__ insert pop rotate __imul__"))
def _edit_at(rec: PythonContext, fn: Any, sequence: Any, /, *args: Any) -> Any:
    """Run a method that changes a sequence and whose first argument, if any, is a position or a count."""
    rec.sources.guard_contents(sequence)
    position = [data.as_index(rec, arg) for arg in args[:1]]
    values = [rec.call(tuple, value) if type(position[0]) is slice else value for value in args[1:]]
    return rec.effects.mutate(fn, sequence, *position, *values)


@lookaside(list.sort)
def _sort(rec: PythonContext, fn: Any, sequence: Any, /, **kwargs: Any) -> None:
    rec.sources.guard_contents(sequence)
    rec.call(list.__setitem__, sequence, slice(None), rec.call(sorted, kinds.contents(sequence), **kwargs))


def _builtin_class(method: Any) -> Any:
    """Return the builtin sequence class that defines a method, counting `torch.Size` as tuple."""
    return tuple if method.__objclass__ is torch.Size else method.__objclass__


class _SearchKey:
    """The item that `_search` looks for. It records its comparison with the sole item of each list that it meets."""

    def __init__(self, rec: PythonContext, item: Any) -> None:
        self.rec, self.item = rec, item

    def __eq__(self, other: Any) -> bool:
        return equal(self.rec, other[0], self.item)

    def __repr__(self) -> str:
        return repr(self.item)


@lookaside(*methods(_SEQUENCES, "__contains__ index count remove"))
def _search(rec: PythonContext, fn: Any, sequence: Any, item: Any, /, *bounds: Any) -> Any:
    """Search a sequence for an item, and record each comparison. The real method runs on a copy of the sequence."""
    rec.sources.guard_contents(sequence)
    base = _builtin_class(fn)
    # A list declines to compare itself with the key, so wrapping each item in one leaves the comparison to the key.
    boxes = base([candidate] for candidate in kinds.contents(sequence))
    if fn.__name__ != "remove":
        return fn(boxes, _SearchKey(rec, item), *(data.as_index(rec, bound) for bound in bounds))
    return rec.effects.mutate(base.__delitem__, sequence, base.index(boxes, _SearchKey(rec, item)))


@lookaside(*methods(_SEQUENCES, _COMPARISONS))
def _compare_sequences(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    """Compare two sequences item by item. As in CPython, only tuples do not compare their lengths first."""
    if not kinds.is_a(b, _builtin_class(fn)):
        return NotImplemented
    compare = getattr(operator, fn.__name__)
    if (
        _builtin_class(fn) is not tuple
        and compare in (operator.eq, operator.ne)
        and rec.sources.length(a) != rec.sources.length(b)
    ):
        return compare is operator.ne
    rec.sources.guard_contents(a)
    rec.sources.guard_contents(b)
    ours, theirs = kinds.contents(a), kinds.contents(b)
    for x, y in zip(ours, theirs):
        if not equal(rec, x, y):
            return compare is operator.ne if compare in (operator.eq, operator.ne) else rec.call(compare, x, y)
    return compare(len(ours), len(theirs))


# Sets


@lookaside(*methods(_SETS, "__contains__"))
def _in_set(rec: PythonContext, fn: Any, container: Any, item: Any, /) -> bool:
    """Test for membership of a set. If the prologue can repeat the test, only its answer is guarded."""
    data.guard_lookup(rec, container, item)
    if (source := rec.sources.get(container)) and source.original is None and rec.sources.reachable(item):
        return rec.sources.read_call(fn, container, item)
    rec.sources.guard_contents(container)
    return fn(container, item)


@lookaside(*methods(set, "add discard remove"))
def _edit_set(rec: PythonContext, fn: Any, container: Any, item: Any, /) -> None:
    if fn is set.remove:
        rec.sources.guard_contents(container)
    rec.effects.mutate(fn, container, data.guard_key(rec, item))


_SET_METHODS = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_SET_OPERATORS = "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"
_SET_UPDATES = "__init__ update intersection_update difference_update symmetric_difference_update"
_SET_IN_PLACE = f"{_SET_UPDATES} __ior__ __iand__ __isub__ __ixor__"


@lookaside(
    *methods((*_SETS, *data.VIEWS), f"{_SET_METHODS} {_SET_OPERATORS} {_COMPARISONS}"), *methods(set, _SET_IN_PLACE)
)
def _set_algebra(rec: PythonContext, fn: Any, container: Any, /, *others: Any) -> Any:
    """Run a method that combines or compares sets or dict views, after guarding all their members."""
    is_operator = fn.__name__.startswith("__") and fn.__name__ != "__init__"
    if is_operator and kinds.is_a(container, _SETS) and not kinds.is_a(others[0], _SETS):
        return NotImplemented
    if fn.__name__ in _COMPARISONS and not kinds.is_a(others[0], (*_SETS, *data.VIEWS)):
        return NotImplemented
    operands = [rec.call(frozenset if kinds.is_a(other, frozenset) else set, other) for other in others]
    if kinds.is_a(container, _SETS):
        data.guard_key(rec, container)
    else:
        _guarded_keys(rec, container)
    if fn.__name__ in _SET_IN_PLACE.split():
        return rec.effects.mutate(fn, container, *operands)
    return fn(container, *operands)


@lookaside(*methods(data.VIEWS, "__contains__"))
def _in_view(rec: PythonContext, fn: Any, view: Any, item: Any, /) -> bool:
    return rec.call(operator.contains, rec.call(list, view), item)
