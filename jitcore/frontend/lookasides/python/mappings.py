"""Lookasides for `dict`, `OrderedDict`, `defaultdict` and mapping proxies.

The methods of `dict` ignore what a subclass overrides, while many of the others call it.
"""

from __future__ import annotations

import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.guards import keys
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.attributes import instance_dict
from jitcore.frontend.lookasides.python.stand_ins import equal, gather, iterate
from jitcore.frontend.lookasides.registry import family, lookaside, methods, refuse
from jitcore.interpreter import MISSING

_FACTORY = vars(defaultdict)["default_factory"]
# This changed in a patch release of Python 3.14.
_MISSING_KEEPS_ENTRY = defaultdict(bool, {0: True}).__missing__(0)
_Store = Callable[[Any, Any], Any]


# Reading one entry


def _entry(rec: PythonContext, mapping: Any, key: Any) -> Any:
    """Return the value under a key, or `MISSING`, and guard only that entry."""
    return rec.sources.entry(mapping, data.guard_lookup(rec, mapping, key))


@lookaside(dict.get)
def _look_up(rec: PythonContext, fn: Any, mapping: Any, key: Any, default: Any = None, /) -> Any:
    return default if (value := _entry(rec, mapping, key)) is MISSING else value


@lookaside(dict.__contains__)
def _has_key(rec: PythonContext, fn: Any, mapping: Any, key: Any, /) -> bool:
    if not keys.admit(rec.sources, mapping, key) and data.lacks_changing_int(rec, mapping, key):
        return False
    return _entry(rec, mapping, key) is not MISSING


@lookaside(dict.__getitem__)
def _subscript(rec: PythonContext, fn: Any, mapping: Any, key: Any, /) -> Any:
    """Return the value under a key, and call `__missing__` if the key is absent."""
    if (value := _entry(rec, mapping, key)) is not MISSING:
        return value
    if (missing := rec.special(mapping, "__missing__")) is MISSING:
        raise KeyError(key)
    return rec.call(missing, key)


@lookaside(defaultdict.__missing__)
def _make_default(rec: PythonContext, fn: Any, mapping: Any, key: Any, /) -> Any:
    if (factory := rec.sources.slot(mapping, _FACTORY)) is None:
        raise KeyError(key)
    value = rec.call(factory)
    if _MISSING_KEEPS_ENTRY:
        return rec.call(dict.setdefault, mapping, key, value)
    rec.call(operator.setitem, mapping, key, value)
    return value


# Writing one entry


@lookaside(*methods((dict, OrderedDict), "__setitem__"))
def _store(rec: PythonContext, fn: Any, mapping: Any, key: Any, value: Any, /) -> None:
    if not keys.admit(rec.sources, mapping, key):
        data.guard_key(rec, key)
    if (source := rec.sources.get(mapping)) and source.run_time_keys:
        keys.relate(rec.sources, source, key)
    rec.effects.mutate(fn, mapping, key, value)
    if source:
        source.covered.add(key)  # a later read sees this write, and so needs no guard


@lookaside(*methods((dict, OrderedDict), "__delitem__"), dict.pop)
def _remove(rec: PythonContext, fn: Any, mapping: Any, key: Any, /, *default: Any) -> Any:
    """Run a method that removes or moves one entry, and log it only if the entry exists."""
    if rec.class_attribute(type(key), "__hash__") is None:  # an empty dict may not get as far as refusing the key
        rec.sources.length(mapping)
    elif _entry(rec, mapping, key) is not MISSING:
        return rec.effects.mutate(fn, mapping, key, *default)
    return fn(mapping, key, *default)


@lookaside(OrderedDict.pop)
def _pop_ordered(rec: PythonContext, fn: Any, mapping: Any, /, key: Any, default: Any = data.OMITTED) -> Any:
    return _remove(rec, fn, mapping, key, *(() if default is data.OMITTED else (default,)))


@lookaside(OrderedDict.move_to_end)
def _move_to_end(rec: PythonContext, fn: Any, mapping: Any, /, key: Any, last: Any = True) -> None:
    _remove(rec, fn, mapping, key, rec.truth(last))


@lookaside(OrderedDict.popitem)
def _pop_item(rec: PythonContext, fn: Any, mapping: Any, /, last: Any = True) -> Any:
    last = rec.truth(last)
    rec.sources.guard_contents(mapping)
    return rec.effects.mutate(fn, mapping, last)


@lookaside(dict.setdefault, OrderedDict.setdefault)
def _set_default(rec: PythonContext, fn: Any, mapping: Any, /, key: Any, default: Any = None) -> Any:
    if fn is dict.setdefault:
        contains, read, store = dict.__contains__, dict.__getitem__, dict.__setitem__
    else:
        contains, read, store = operator.contains, operator.getitem, operator.setitem
    if rec.call(contains, mapping, key):
        return rec.call(read, mapping, key)
    rec.call(store, mapping, key, default)
    return default


# Writing many entries. Each is stored as soon as it is known, since a later one may raise.


def _store_pairs(rec: PythonContext, pairs: Any, store: _Store) -> None:
    for position, pair in enumerate(iterate(rec, pairs)):
        if len(pair := gather(rec, pair)) != 2:
            raise ValueError(f"dictionary update sequence element #{position} has length {len(pair)}; 2 is required")
        store(*pair)


def _merge(rec: PythonContext, source: Any, store: _Store) -> None:
    """Call `store` for each key and value that `dict.update` takes from `source`."""
    if kinds.is_a(source, dict) and rec.class_attribute(type(source), "__iter__") is dict.__iter__:
        rec.sources.guard_contents(source)
        for key, value in list(dict.items(source)):
            store(key, value)
    elif rec.call(hasattr, source, "keys"):
        _store_by_keys(rec, source, gather(rec, _call_method(rec, source, "keys")), store)
    else:
        _store_pairs(rec, source, store)


def _merge_ordered(rec: PythonContext, source: Any, store: _Store) -> None:
    """Call `store` for each key and value that `OrderedDict.update` takes from `source`."""
    if type(source) is dict:
        _merge(rec, source, store)
    elif (method := rec.call(getattr, source, "keys", MISSING)) is not MISSING:
        _store_by_keys(rec, source, rec.call(method), store)
    else:
        items = rec.call(getattr, source, "items", MISSING)
        _store_pairs(rec, source if items is MISSING else rec.call(items), store)


def _store_by_keys(rec: PythonContext, source: Any, names: Any, store: _Store) -> None:
    for key in iterate(rec, names):
        store(key, rec.call(operator.getitem, source, key))


def _call_method(rec: PythonContext, obj: Any, name: str, *args: Any) -> Any:
    return rec.call(rec.call(getattr, obj, name), *args)


@lookaside(*methods((dict, OrderedDict), "__init__ update __ior__"))
def _update(rec: PythonContext, fn: Any, mapping: Any, source: Any = data.OMITTED, /, **named: Any) -> Any:
    """Record an update of a mapping as one store for each key."""
    merge, method = (_merge, dict.__setitem__) if fn.__objclass__ is dict else (_merge_ordered, operator.setitem)
    store = partial(rec.call, method, mapping)
    if source is not data.OMITTED:
        merge(rec, source, store)
    for key, value in named.items():
        store(key, value)
    return mapping if fn.__name__ == "__ior__" else None


# Making mappings


@lookaside(dict)
def _new_dict(rec: PythonContext, cls: Any, source: Any = data.OMITTED, /, **named: Any) -> Any:
    made: dict[Any, Any] = {}
    if source is not data.OMITTED:
        _merge(rec, source, lambda key, value: made.__setitem__(data.guard_key(rec, key), value))
    return made | named if named else made


@lookaside(defaultdict.__init__)
def _initialise_defaultdict(
    rec: PythonContext, fn: Any, mapping: Any, factory: Any = None, /, *args: Any, **kwargs: Any
) -> None:
    if factory is not None and not rec.call(callable, factory):
        return refuse(rec, fn, mapping, factory)
    rec.effects.write_slot(mapping, _FACTORY, factory)
    rec.call(dict.__init__, mapping, *args, **kwargs)


def _is_from_keys(fn: Any) -> bool:
    return type(fn) is types.BuiltinFunctionType and fn.__name__ == "fromkeys" and kinds.is_a(fn.__self__, type)


@family(_is_from_keys)
def _from_keys(rec: PythonContext, fn: Any, /, iterable: Any, value: Any = None) -> Any:
    """Record the class method `fromkeys`, which calls its class without arguments and then stores each key."""
    mapping = rec.call(fn.__self__)
    for key in iterate(rec, iterable):
        rec.call(operator.setitem, mapping, key, value)
    return mapping


@lookaside(dict.copy)
def _copy(rec: PythonContext, fn: Any, mapping: Any, /) -> Any:
    rec.sources.guard_contents(mapping)
    return fn(mapping) if type(mapping) is dict or not dict.__len__(mapping) else rec.call(dict, mapping)


@lookaside(OrderedDict.copy)
def _copy_ordered(rec: PythonContext, fn: Any, mapping: Any, /) -> Any:
    rec.sources.guard_contents(mapping)
    if type(mapping) is OrderedDict:
        return fn(mapping)
    copy = rec.call(type(mapping))
    _store_by_keys(rec, mapping, list(OrderedDict.__iter__(mapping)), partial(rec.call, operator.setitem, copy))
    return copy


@lookaside(*methods(defaultdict, "copy __copy__"))
def _copy_defaultdict(rec: PythonContext, fn: Any, mapping: Any, /) -> Any:
    return rec.call(type(mapping), rec.sources.slot(mapping, _FACTORY), mapping)


@lookaside(*methods((dict, OrderedDict, defaultdict), "__or__ __ror__"))
def _union(rec: PythonContext, fn: Any, mapping: Any, other: Any, /) -> Any:
    """Record `|`. The result has the class of the first operand that is an instance of the method's own class."""
    if not kinds.is_a(other, dict):
        return NotImplemented
    left, right = (mapping, other) if fn.__name__ == "__or__" else (other, mapping)
    model = left if kinds.is_a(left, fn.__objclass__) else right
    if fn.__objclass__ is OrderedDict:
        rec.call(OrderedDict.update, union := rec.call(type(model), left), right)
        return union
    if fn.__objclass__ is defaultdict:
        union = rec.call(type(model), rec.sources.slot(model, _FACTORY), left)
    else:
        union = rec.call(dict.copy, left)
    for key in dict.keys(union):
        data.guard_key(rec, key)
    rec.call(dict.update, union, right)
    return union


# Comparing


@lookaside(*methods((dict, OrderedDict), "__eq__ __ne__"))
def _compare_mappings(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    if not kinds.is_a(b, dict):
        return NotImplemented
    is_equal = _have_equal_entries(rec, a, b)
    if is_equal and fn.__objclass__ is OrderedDict and kinds.is_a(b, OrderedDict):
        is_equal = list(kinds.contents(a)) == list(kinds.contents(b))
    return is_equal == (fn.__name__ == "__eq__")


def _have_equal_entries(rec: PythonContext, a: Any, b: Any) -> bool:
    if rec.sources.length(a) != rec.sources.length(b):
        return False
    rec.sources.guard_contents(a)
    rec.sources.guard_contents(b)
    ours, theirs = kinds.contents(a), kinds.contents(b)
    for key in (*ours, *theirs):
        data.guard_key(rec, key)
    return all(key in theirs and equal(rec, value, theirs[key]) for key, value in ours.items())


@lookaside(*methods(types.SimpleNamespace, "__eq__ __ne__"))
def _compare_namespaces(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    if not kinds.is_a(b, types.SimpleNamespace):
        return NotImplemented
    return rec.call(getattr(dict, fn.__name__), instance_dict(rec, a), instance_dict(rec, b))


# Mapping proxies

# The methods that a proxy passes on as an operator. It calls the others by name.
_PROXY_OPERATORS: dict[str, Callable[..., Any]] = {
    "__len__": len,
    "__iter__": iter,
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "__or__": operator.or_,
}


@lookaside(types.MappingProxyType)
def _new_proxy(rec: PythonContext, fn: Any, /, mapping: Any) -> Any:
    rec.class_attribute(type(mapping), "__getitem__")
    return fn(mapping)


@lookaside(*methods(types.MappingProxyType, " ".join(_PROXY_OPERATORS)))
@lookaside(*methods(types.MappingProxyType, "__ror__ __reversed__ get copy keys values items"))
def _through_proxy(rec: PythonContext, fn: Any, proxy: Any, /, *args: Any) -> Any:
    """Record a method of a proxy as the same method of the mapping behind it."""
    name = fn.__name__
    if _is_class_namespace(rec, proxy) and name not in ("__or__", "__ror__"):
        return _read_namespace(rec, fn, proxy, *args)
    mapping = data.mapping_behind(rec, proxy)
    if name == "__ror__":
        return rec.call(operator.or_, *args, mapping)
    if name in _PROXY_OPERATORS:
        return rec.call(_PROXY_OPERATORS[name], mapping, *args)
    return _call_method(rec, mapping, name, *args, *[None] * (name == "get" and len(args) == 1))


def _is_class_namespace(rec: PythonContext, proxy: Any) -> bool:
    """Return whether a proxy is the one on which reads and writes of a class's attributes are tracked."""
    source = rec.sources.get(proxy)
    return bool(source and source.parent and source.parent.cached_reads.get("namespace") is proxy)


def _read_namespace(rec: PythonContext, fn: Any, namespace: Any, /, *args: Any) -> Any:
    """Run a method of the `__dict__` of a class. One that takes a key guards only that entry."""
    if args:
        _entry(rec, namespace, args[0])
    else:
        rec.sources.guard_contents(namespace)
    return fn(namespace, *args)
