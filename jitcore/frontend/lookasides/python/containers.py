"""The methods of builtin containers: what each reads is guarded, and what each writes is logged."""

from __future__ import annotations

import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.python.iteration import iterate
from jitcore.frontend.lookasides.python.operators import equal
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.interpreter import MISSING

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_MAPPINGS, _SEQUENCES, _SETS = kinds.MAPPINGS, (list, tuple, deque, torch.Size), (set, frozenset)
_ALL = (*kinds.CONTAINERS, torch.Size)
_COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"


@lookaside(*methods(_ALL, "__len__"))
def _length(rec: Recorder, fn: Any, container: Any, /) -> int:
    return rec.sources.length(container)


@lookaside(*methods(_ALL, "__iter__ __reversed__ copy __copy__ keys values items __getnewargs__"))
@lookaside(*methods(_SEQUENCES, "__add__ __radd__"), *methods(_MAPPINGS, "__or__ __ror__"))
def _read_all(rec: Recorder, fn: Any, /, *containers: Any) -> Any:
    for container in filter(kinds.container_base, containers):
        rec.sources.expand(container)
    return fn(*containers)


@lookaside(*methods(_ALL, "clear popitem popleft reverse"), *methods(_SETS, "pop"))
def _rearrange(rec: Recorder, fn: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    rec.sources.expand(container)
    return rec.effects.mutate(fn, container, *args, **kwargs)


@lookaside(*methods((tuple, frozenset), "__hash__"))
def _hash(rec: Recorder, fn: Any, container: Any, /) -> int:
    return data.pure(rec, fn, container)


# Construction


@lookaside(list, tuple)
def _collect(rec: Recorder, cls: Any, iterable: Any = (), /) -> Any:
    if type(iterable) is tuple is cls:
        rec.sources.expand(iterable)
        return iterable
    return cls(iterate(rec, iterable))


def _keys(rec: Recorder, iterable: Any) -> list[Any]:
    return [data.key(rec, item) for item in iterate(rec, iterable)]


@lookaside(set, frozenset)
def _collect_keys(rec: Recorder, cls: Any, iterable: Any = (), /) -> Any:
    return cls(_keys(rec, iterable))


@lookaside(tuple.__new__, frozenset.__new__)
def _new_frozen(rec: Recorder, fn: Any, cls: type, iterable: Any = (), /) -> Any:
    return fn(cls, rec.call(fn.__self__, iterable))


def _pairs(rec: Recorder, source: Any = (), /, **named: Any) -> list[tuple[Any, Any]]:
    if kinds.is_a(source, dict) and rec.class_attribute(type(source), "__iter__") is dict.__iter__:
        rec.sources.expand(source)
        pairs = list(dict.items(source))
    elif rec.call(hasattr, source, "keys"):
        keys = _keys(rec, rec.call(rec.call(getattr, source, "keys")))
        pairs = [(key, rec.call(operator.getitem, source, key)) for key in keys]
    else:
        pairs = [rec.call(tuple, pair) for pair in iterate(rec, source)]
        dict([(None, *pair[1:]) if pair else pair for pair in pairs])  # raises for a pair of the wrong length
    return [(data.key(rec, key), value) for key, value in (*pairs, *named.items())]


@lookaside(dict)
def _new_dict(rec: Recorder, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dict(_pairs(rec, *args, **kwargs))


@family(lambda fn: type(fn) is types.BuiltinFunctionType and fn.__name__ == "fromkeys")
def _from_keys(rec: Recorder, fn: Any, iterable: Any, value: Any = None) -> Any:
    return rec.call(fn.__self__, [(key, value) for key in iterate(rec, iterable)])


@lookaside(*methods((list, deque), "__init__"))
def _initialise(rec: Recorder, fn: Any, container: Any, /, iterable: Any = (), *args: Any, **kwargs: Any) -> None:
    data.specialized(rec, (args, kwargs))
    rec.sources.expand(container)
    rec.effects.mutate(fn, container, rec.call(tuple, iterable), *args, **kwargs)


@lookaside(defaultdict.__init__)
def _initialise_default(
    rec: Recorder, fn: Any, mapping: Any, factory: Any = None, /, *args: Any, **kwargs: Any
) -> None:
    rec.effects.write_slot(mapping, vars(defaultdict)["default_factory"], factory)
    _update(rec, dict.update, mapping, *args, **kwargs)


# Mappings


@lookaside(*methods(_MAPPINGS, "get __contains__"))
def _look_up(rec: Recorder, fn: Any, mapping: Any, key: Any, /, *default: Any) -> Any:
    rec.sources.entry(mapping, data.key_in(rec, mapping, key))
    return fn(mapping, key, *default)


@lookaside(*methods(_MAPPINGS, "__getitem__"))
def _subscript(rec: Recorder, fn: Any, mapping: Any, key: Any, /) -> Any:
    if (value := rec.sources.entry(mapping, data.key_in(rec, mapping, key))) is not MISSING:
        return value
    if (missing := rec.special(mapping, "__missing__")) is MISSING:
        raise KeyError(key)
    return rec.call(missing, key)


@lookaside(defaultdict.__missing__)
def _make_default(rec: Recorder, fn: Any, mapping: Any, key: Any, /) -> Any:
    if (factory := rec.call(getattr, mapping, "default_factory")) is None:
        raise KeyError(key)
    rec.call(operator.setitem, mapping, key, value := rec.call(factory))
    return value


@lookaside(*methods(_MAPPINGS, "__setitem__"))
def _store(rec: Recorder, fn: Any, mapping: Any, key: Any, value: Any, /) -> None:
    rec.effects.mutate(fn, mapping, data.key(rec, key), value)
    if shadow := rec.sources.get(mapping):
        shadow.settled.add(key)


@lookaside(*methods(_MAPPINGS, "__delitem__ pop setdefault move_to_end"))
def _edit(rec: Recorder, fn: Any, mapping: Any, /, key: Any, *args: Any, **kwargs: Any) -> Any:
    absent = rec.sources.entry(mapping, data.key_in(rec, mapping, key)) is MISSING
    if fn is OrderedDict.setdefault and absent:  # it calls a subclass's `__setitem__`
        rec.call(operator.setitem, mapping, key, value := next(iter((*args, *kwargs.values())), None))
        return value
    if absent != (fn.__name__ == "setdefault"):  # nothing to change
        return fn(mapping, key, *args, **kwargs)
    return rec.effects.mutate(fn, mapping, key, *args, **kwargs)


@lookaside(*methods((dict, OrderedDict), "__init__ update __ior__"))
def _update(rec: Recorder, fn: Any, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    store = dict.__setitem__ if fn.__objclass__ is dict else operator.setitem
    for key, value in _pairs(rec, *args, **kwargs):
        rec.call(store, mapping, key, value)
    return mapping if fn.__name__ == "__ior__" else None


@lookaside(*methods((dict, OrderedDict), "__eq__ __ne__"))
def _compare_mappings(rec: Recorder, fn: Any, a: Any, b: Any, /) -> Any:
    if not kinds.is_a(b, dict):
        return NotImplemented
    rec.sources.expand(a)
    rec.sources.expand(b)
    ours, theirs = kinds.contents(a), kinds.contents(b)
    ordered = fn.__objclass__ is OrderedDict and kinds.is_a(b, OrderedDict)
    matching = list(ours) == list(theirs) if ordered else ours.keys() == theirs.keys()
    return (matching and all(equal(rec, v, theirs[k]) for k, v in ours.items())) == (fn.__name__ == "__eq__")


@lookaside(*methods(types.SimpleNamespace, "__eq__ __ne__"))
def _compare_namespaces(rec: Recorder, fn: Any, a: Any, b: Any, /) -> Any:
    if not kinds.is_a(b, types.SimpleNamespace):
        return NotImplemented
    return rec.call(getattr(dict, fn.__name__), rec.call(vars, a), rec.call(vars, b))


@lookaside(*methods(data.VIEWS, "__iter__ __reversed__ __len__"))
def _read_view(rec: Recorder, fn: Any, view: Any, /) -> Any:
    if rec.sources.get(view):
        rec.stop("it reads a dict view that is older than the call")
    return fn(view)


# Sequences


@lookaside(*methods(_SEQUENCES, "__getitem__"))
def _item(rec: Recorder, fn: Any, sequence: Any, index: Any, /) -> Any:
    if isinstance(index := data.index(rec, index), int):
        rec.sources.item(sequence, index)
    else:
        rec.sources.expand(sequence)
    return fn(sequence, index)


@lookaside(*methods(_SEQUENCES, "__mul__ __rmul__"))
def _repeat(rec: Recorder, fn: Any, sequence: Any, count: Any, /) -> Any:
    rec.sources.expand(sequence)
    return fn(sequence, data.index(rec, count))


@lookaside(*methods(_SEQUENCES, "append appendleft"))
def _append(rec: Recorder, fn: Any, sequence: Any, item: Any, /) -> None:
    _guard_bound(rec, sequence)
    rec.effects.mutate(fn, sequence, item)


@lookaside(*methods(_SEQUENCES, "extend extendleft __iadd__"))
def _extend(rec: Recorder, fn: Any, sequence: Any, items: Any, /) -> Any:
    _guard_bound(rec, sequence)
    return rec.effects.mutate(fn, sequence, rec.call(tuple, items))


def _guard_bound(rec: Recorder, sequence: Any) -> None:
    if kinds.is_a(sequence, deque):
        rec.sources.slot(sequence, vars(deque)["maxlen"])


@lookaside(*methods((list, deque), "__setitem__ __delitem__ insert pop rotate __imul__"))
def _edit_at(rec: Recorder, fn: Any, sequence: Any, /, *args: Any) -> Any:
    rec.sources.expand(sequence)
    position = [data.index(rec, arg) for arg in args[:1]]
    values = [rec.call(tuple, value) if type(position[0]) is slice else value for value in args[1:]]
    return rec.effects.mutate(fn, sequence, *position, *values)


@lookaside(list.sort)
def _sort(rec: Recorder, fn: Any, sequence: Any, /, **kwargs: Any) -> None:
    rec.sources.expand(sequence)
    rec.call(list.__setitem__, sequence, slice(None), rec.call(sorted, kinds.contents(sequence), **kwargs))


def _builtin(method: Any) -> Any:
    return tuple if method.__objclass__ is torch.Size else method.__objclass__


class _Sought:
    """Finds its equal in a copy of a sequence, with the comparisons going through the recorder."""

    def __init__(self, rec: Recorder, item: Any) -> None:
        self.rec, self.item = rec, item

    def __eq__(self, other: Any) -> bool:
        return equal(self.rec, other[0], self.item)

    def __repr__(self) -> str:
        return repr(self.item)


@lookaside(*methods(_SEQUENCES, "__contains__ index count remove"))
def _search(rec: Recorder, fn: Any, sequence: Any, item: Any, /, *bounds: Any) -> Any:
    rec.sources.expand(sequence)
    base = _builtin(fn)
    boxes = base([candidate] for candidate in kinds.contents(sequence))
    if fn.__name__ != "remove":
        return fn(boxes, _Sought(rec, item), *(data.index(rec, bound) for bound in bounds))
    return rec.effects.mutate(base.__delitem__, sequence, base.index(boxes, _Sought(rec, item)))


@lookaside(*methods(_SEQUENCES, _COMPARISONS))
def _compare_sequences(rec: Recorder, fn: Any, a: Any, b: Any, /) -> Any:
    if not kinds.is_a(b, _builtin(fn)):
        return NotImplemented
    compare = getattr(operator, fn.__name__)
    if (
        _builtin(fn) is not tuple
        and compare in (operator.eq, operator.ne)
        and rec.sources.length(a) != rec.sources.length(b)
    ):
        return compare is operator.ne
    rec.sources.expand(a)
    rec.sources.expand(b)
    ours, theirs = kinds.contents(a), kinds.contents(b)
    for x, y in zip(ours, theirs):
        if not equal(rec, x, y):
            return compare is operator.ne if compare in (operator.eq, operator.ne) else rec.call(compare, x, y)
    return compare(len(ours), len(theirs))


# Sets


@lookaside(*methods(_SETS, "__contains__"))
def _member(rec: Recorder, fn: Any, container: Any, item: Any, /) -> bool:
    data.key_in(rec, container, item)
    if (shadow := rec.sources.get(container)) and shadow.original is None and rec.sources.reachable(item):
        return rec.sources.read_call(fn, container, item)
    rec.sources.expand(container)
    return fn(container, item)


@lookaside(*methods(set, "add discard remove"))
def _edit_member(rec: Recorder, fn: Any, container: Any, item: Any, /) -> None:
    if fn is set.remove:
        rec.sources.expand(container)
    rec.effects.mutate(fn, container, data.key(rec, item))


_ALGEBRA = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_OPERATORS = "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"
_UPDATES = "__init__ update intersection_update difference_update symmetric_difference_update"
_IN_PLACE = f"{_UPDATES} __ior__ __iand__ __isub__ __ixor__"


@lookaside(*methods((*_SETS, *data.VIEWS), f"{_ALGEBRA} {_OPERATORS} {_COMPARISONS}"), *methods(set, _IN_PLACE))
def _set_algebra(rec: Recorder, fn: Any, container: Any, /, *others: Any) -> Any:
    is_operator = fn.__name__.startswith("__") and fn.__name__ != "__init__"
    if is_operator and kinds.is_a(container, _SETS) and not kinds.is_a(others[0], _SETS):
        return NotImplemented
    if fn.__name__ in _COMPARISONS and not kinds.is_a(others[0], (*_SETS, *data.VIEWS)):
        return NotImplemented
    operands = [rec.call(frozenset if kinds.is_a(other, frozenset) else set, other) for other in others]
    data.key(rec, container) if kinds.is_a(container, _SETS) else _keys(rec, container)
    return (
        rec.effects.mutate(fn, container, *operands) if fn.__name__ in _IN_PLACE.split() else fn(container, *operands)
    )


@lookaside(*methods(data.VIEWS, "__contains__"))
def _in_view(rec: Recorder, fn: Any, view: Any, item: Any, /) -> bool:
    return rec.call(operator.contains, rec.call(list, view), item)
