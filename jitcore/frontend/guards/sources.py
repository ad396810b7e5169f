"""Reads the fields of objects and the items of containers for the recorder, and guards each read.

Each method takes objects of its kind, whether or not they are older than the call; the methods for containers need one
of `kinds.CONTAINERS`. It adds guards only if the object has a guard source, and only for what the call has not itself
overwritten.
"""

from __future__ import annotations

import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from jitcore.frontend import kinds, places
from jitcore.frontend.guards import facts, keys
from jitcore.frontend.guards.batches import Batches
from jitcore.frontend.guards.consistency import is_unchanged
from jitcore.frontend.guards.facts import DICT, DictRead, DictTest, Fact, PlainRead, PlainTest, Read
from jitcore.frontend.guards.tracker import (
    Guard,
    GuardSource,
    SourceTracker,
    Store,
    is_short_number_tuple,
    path_to,
    step_for,
    store_nowhere,
)
from jitcore.frontend.guards.versions import dict_behind
from jitcore.interpreter import MISSING
from jitcore.ir.values import leaves

__all__ = ["Guard", "GuardSource", "GuardSources"]

# The field that a copy of a container takes from it, besides its items.
_COPIED_FIELD: dict[type, Any] = {deque: vars(deque)["maxlen"], defaultdict: vars(defaultdict)["default_factory"]}
# The builtin classes whose fields can be read without running any of the program's code.
_CLASSES_WITH_PLAIN_FIELDS = (types.FunctionType, types.MethodType, property)
# These read a class's namespace and MRO whatever its metaclass overrides.
_NAMESPACE, _MRO = vars(type)["__dict__"], vars(type)["__mro__"]
_GUARDED = object()
_ANY_KEY = "<key>"  # the step of a path for a run-time key
_MAX_DYNAMIC_ITEMS = 4096  # of a sequence that is read as a whole


def _is_versioned(source: GuardSource) -> bool:
    """Return whether a mapping has a dict version: it is a dict, or a view of one that the prologue holds."""
    if type(source.value) is types.MappingProxyType:
        return not source.expression and ("dict" in source.cached_reads or dict_behind(source.value) is not None)
    return kinds.is_a(source.value, dict)


def _class_behind(source: GuardSource) -> Any:
    """Return the class whose attributes a mapping shows, or None if it is not the namespace of a class."""
    owner = source.parent
    return owner.value if owner and owner.cached_reads.get("namespace") is source.value else None


@lru_cache(maxsize=4096)
def _builtin_attribute(cls: type, name: str) -> Any:
    """Return an attribute of an immutable class or `MISSING`, or `_GUARDED` if the class has a base that may change."""
    if not all(map(kinds.is_builtin_type, order := _MRO.__get__(cls))):
        return _GUARDED
    return next((vars(base)[name] for base in order if name in vars(base)), MISSING)


class _Search(NamedTuple):
    """What a search of a class's bases for an attribute has seen."""

    order: tuple[type, ...]
    passed: list[Any]  # the namespaces that lacked the attribute
    last: Any  # the namespace in which the search ended
    found: Any

    def is_current(self, order: tuple[type, ...], name: str) -> bool:
        for namespace in self.passed:
            if name in namespace:
                return False
        return order is self.order and self.last.get(name, MISSING) is self.found


def _keeps_positions(source: GuardSource) -> bool:
    """Return whether each item of a sequence that the call has not overwritten is still where it was."""
    return all(
        method is list.append or (method is list.__setitem__ and type(args[0]) is int)
        for method, args, _ in source.writes
    )


def _is_read_by_position(source: GuardSource) -> bool:
    """Return whether the length and the items of a container can still be guarded without all of its contents."""
    if source.original is None:
        return True
    return (bool(source.run_time_keys) or source.dynamic_length is not None) and _keeps_positions(source)


def _original_length(source: GuardSource) -> int:
    return kinds.container_base(source.value).__len__(source.value) if source.original is None else len(source.original)


def is_assignable(obj: Any, descriptor: Any) -> bool:
    """Return whether a field is a cell's contents or one of a class's `__slots__`, which can hold a dynamic number."""
    if type(descriptor) is types.MemberDescriptorType and not kinds.is_builtin_type(descriptor.__objclass__):
        return True
    return type(obj) is types.CellType


class GuardSources(SourceTracker):
    """The guard sources of one recording, with a guarded read for each kind of place that can hold an object."""

    # If set, this is told of each read of a variable of any object. See `recomputation.py`.
    on_variable: Callable[[Any, Any], None] | None = None

    @cached_property
    def batches(self) -> Batches:
        return Batches(self)

    @cached_property
    def class_searches(self) -> dict[tuple[int, str, int], _Search]:
        """The results of `class_attribute` since the call last wrote to a class, by the ids of its arguments."""
        return {}

    @cached_property
    def _replaced(self) -> list[tuple[places.Place, Any, Any]]:
        """Each place that has been given a dynamic copy, with that copy and the object that it held before."""
        return []

    def _store_in(self, place: places.Place, original: Any) -> Store:
        def store(copy: Any) -> None:
            place.replace(original, copy)
            self._replaced.append((place, copy, original))

        return store

    def lend(self, container: Any, key: Any, copy: Any) -> None:
        """Put an equal copy of an item in its place in a list or a dict, until the recording ends."""
        if copy is not container[key]:
            self._store_in(places.item(container, key), container[key])(copy)

    def restore_originals(self) -> None:
        """Give each place that still holds a dynamic copy its own object back, since `is` can tell the two apart."""
        while self._replaced:
            place, copy, original = self._replaced.pop()
            place.replace(copy, original)

    def _read_again(self, source: GuardSource, key: Any, value: Any) -> Any:
        """Return what the program gets from a place that it has seen before and that now holds `value`."""
        if is_unchanged(value, before := source.seen[key]):
            return before  # it may be a run-time number, which another thread's recording has replaced with its own
        if keys.is_counter_of_hooks(source, key) and value == self.next_hook_id:
            return before
        self.note_change(source, key)
        source.seen[key] = value
        return value

    def note_change(self, source: GuardSource, key: Any) -> None:
        """Note that something other than the call has written to a place since the call last saw it."""
        self.changed = self.changed or path_to(source, step_for(key)) or "a variable"

    # Fields that are stored in C

    def attribute(self, obj: Any, name: str) -> Any:
        """Return and guard a field of a builtin object, such as the `__self__` of a method."""
        value, source = getattr(obj, name), self.get(obj)
        if source and name not in source.covered:
            source.covered.add(name)
            expression, step = f"{source.variable}.{name}", name if kinds.is_atom(value) else ""
            read = PlainRead(expression) if type(obj) in _CLASSES_WITH_PLAIN_FIELDS else None
            self.track(value, expression, source, step, read=read)
        return value

    def slot(self, obj: Any, descriptor: Any) -> Any:
        """Return and guard the field of `obj` that a C descriptor stands for. An empty field gives `MISSING`."""
        value, source = kinds.slot_value(descriptor, obj), self.get(obj)
        if self.on_variable and is_assignable(obj, descriptor):
            self.on_variable(obj, descriptor)
        if source and descriptor in source.seen:
            return self._read_again(source, descriptor, value)
        if source is None or descriptor in source.covered:
            return value
        if type(obj) is types.CodeType and source.identity_guarded and kinds.is_atom(value):  # code is immutable
            return value
        if is_assignable(obj, descriptor):
            source.seen[descriptor] = self._track_slot(source, descriptor, value)
            return source.seen[descriptor]
        if descriptor not in source.cached_reads:  # some descriptors make a new object each time
            source.cached_reads[descriptor] = self._track_slot(source, descriptor, value)
        return source.cached_reads[descriptor]

    def _track_slot(self, source: GuardSource, descriptor: Any, value: Any) -> Any:
        obj, name = source.value, getattr(descriptor, "__name__", "")
        holds_variables = name in ("__dict__", "cell_contents")
        getter = self.script.constant(descriptor)
        expression = f"{self.script.constant(kinds.slot_value)}({getter}, {source.variable})"
        # The pruned prologue may use an expression that is cheaper, but raises if the field has become empty.
        if value is MISSING:
            cheaper = expression
        elif holds_variables and self._has_builtin_getattribute(obj):
            cheaper = expression = f"{source.variable}.{name}"
        else:
            cheaper = f"{getter}.__get__({source.variable})"
        is_plain = holds_variables or type(descriptor) is types.MemberDescriptorType or type(obj) in kinds.PLAIN_TENSORS
        read = PlainRead(cheaper) if is_plain else None
        store = self._store_in(places.slot(descriptor, obj), value) if is_assignable(obj, descriptor) else None
        if kinds.is_a(obj, tuple):  # a field of a named tuple
            store = store_nowhere
        return self.track(value, expression, source, "" if holds_variables else name, store, read)

    def _has_builtin_getattribute(self, obj: Any) -> bool:
        return type(self.class_attribute(type(obj), "__getattribute__")) is types.WrapperDescriptorType

    # Functions and classes

    def guard_function(self, fn: Any) -> None:
        """Guard the code and the globals of a Python function, and track the cells of its closure.

        The function's identity is not guarded, so that a closure that is made anew for each call still hits.
        """
        source = self.get(fn)
        if source is None or source.function_guarded:
            return
        source.function_guarded = True
        code, variable = fn.__code__, source.variable
        scope = self.guard_identity(fn.__globals__, "module_globals").variable
        expected = self.script.constant(code, f"{code.co_name}_code")
        failure = f"{variable}.__code__ is not {expected} or {variable}.__globals__ is not {scope}"
        claim = f"{source.path or 'the callee'} is the function {code.co_qualname}"
        self.guard(failure, claim, fact=facts.FunctionTest(variable, expected, scope))
        self.guard_identity(fn.__builtins__, "builtin_names")
        for position, (name, cell) in enumerate(zip(code.co_freevars, fn.__closure__ or ())):
            self.track(cell, f"{variable}.__closure__[{position}]", None, name, read=facts.CellRead(variable, position))

    def namespace_of(self, cls: type) -> Any:
        """Return the live view of the attributes that `cls` itself defines, which `entry` can then read and guard."""
        if (source := self.get(cls)) is None:
            return _NAMESPACE.__get__(cls)
        if "namespace" not in source.cached_reads:
            view = source.cached_reads["namespace"] = _NAMESPACE.__get__(cls)
            self.guard_identity(view, f"{cls.__name__}_attributes").parent = source
        return source.cached_reads["namespace"]

    def class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        """Return and guard the attribute `name` of the first class in the MRO of `cls` that has it, or `MISSING`.

        With `after`, the search starts behind that class, as it does for `super`.
        """
        if after is None and kinds.is_builtin_type(cls) and (found := _builtin_attribute(cls, name)) is not _GUARDED:
            return found
        order = _MRO.__get__(cls)
        # A search that gives the same again would add no guard. Another thread may have changed a class, though.
        earlier = self.class_searches.get(key := (id(cls), name, id(after)))
        if earlier and not self.on_variable and earlier.is_current(order, name):
            return earlier.found
        if not kinds.is_builtin_type(cls) and (source := self.get(cls)) and "__mro__" not in source.covered:
            source.covered.add("__mro__")
            failure = f"{source.variable}.__mro__ is not {self.script.global_name(order, 'bases')}"
            self.guard(failure, f"{source.path} has its bases", fact=PlainTest(failure))
        start = 0 if after is None else [*map(id, order)].index(id(after)) + 1  # a metaclass may define `==`
        found, namespaces = MISSING, []
        for base in order[start:]:
            is_builtin = kinds.is_builtin_type(base)
            namespaces.append(view := vars(base) if is_builtin else self.namespace_of(base))
            found = view.get(name, MISSING) if is_builtin else self.entry(view, name)
            if found is not MISSING:
                break
        if namespaces and id(cls) in self.by_id:
            self.class_searches[key] = _Search(order, namespaces[:-1], namespaces[-1], found)
        return found

    # Containers

    def entry(self, mapping: Any, key: Any) -> Any:
        """Return and guard the value that a dict or a mapping proxy holds under `key`, or `MISSING`."""
        is_view = type(mapping) is types.MappingProxyType
        value = mapping.get(key, MISSING) if is_view else dict.get(mapping, key, MISSING)
        if self.on_variable and type(key) is str:
            self.on_variable(mapping, key)
        source = self.by_id.get(id(mapping))
        if source and source.run_time_keys:
            keys.relate(self, source, key)
        if source and key in source.seen:
            return self._read_again(source, key, value)
        if source and not source.contents_guarded and key not in source.covered:
            if self.reachable(key):
                return self._track_entry(source, key, value)
            self.guard_contents(mapping)  # the prologue cannot name the key, so all the keys are guarded
            return self.entry(mapping, key)
        return value

    def _track_entry(self, source: GuardSource, key: Any, value: Any) -> Any:
        source.covered.add(key)
        source.seen[key] = found = self._guard_entry(source, key, value)
        return found

    def _guard_entry(self, source: GuardSource, key: Any, value: Any) -> Any:
        mapping, variable, is_run_time = source.value, source.variable, id(key) in source.run_time_keys
        key_text = source.run_time_keys[id(key)][1] if is_run_time else self.expression(key)
        is_exact_type = type(mapping) in (dict, types.MappingProxyType)
        step = _ANY_KEY if is_run_time else key if type(key) is str else key_text
        # The hash of any other type of key may change, or may run the program's code.
        is_versioned = type(key) in (str, int) and _is_versioned(source) and not is_run_time
        quick = self._dict_variable(source) if is_versioned else variable
        if value is MISSING and is_exact_type:
            failure = f"{key_text} in {quick}"
            fact: Fact | None = PlainTest(failure) if is_run_time else None
            if is_versioned:
                fact = DictTest(variable, f"{key_text} in {DICT}", holds_if_empty=True)
            self.guard(failure, f"{path_to(source, step)} is absent", f"{variable}[{key_text}]", fact)
            return value
        lookup = "{}.get({}, MISSING)" if is_exact_type else "dict.get({}, {}, MISSING)"
        expression = lookup.format(quick, key_text)
        read: Read | None = None
        if is_versioned:
            read = DictRead(variable, lookup.format(DICT, key_text), key=key_text if is_exact_type else "")
        elif (is_run_time or type(key) in kinds.PLAIN_TENSORS) and kinds.is_a(mapping, dict):
            read = PlainRead(expression)
        return self.track(value, expression, source, step, self._store_for_entry(source, key, value), read)

    def _dict_variable(self, source: GuardSource) -> str:
        """Return the prologue's name for a versioned dict. For a view, that is the dict behind it, which is faster."""
        if type(view := source.value) is not types.MappingProxyType:
            return source.variable
        if "dict" not in source.cached_reads:
            source.cached_reads["dict"] = self.script.global_name(dict_behind(view), f"{source.variable}_dict")
        return source.cached_reads["dict"]

    def _store_for_entry(self, source: GuardSource, key: Any, value: Any) -> Store | None:
        """Return the function that puts a dynamic copy of `value` in its entry of a mapping, if there can be one."""
        mapping = source.value
        if (cls := _class_behind(source)) is not None:
            is_plain = type(key) is str and not key.startswith("__")  # CPython gives a meaning to the other names
            return self._store_in(places.class_attribute(cls, key), value) if is_plain else None
        # The call itself may have replaced the value, and then the program cannot be given a run-time number for it.
        is_there = kinds.is_a(mapping, dict) and (source.original is None or dict.get(mapping, key, MISSING) is value)
        return self._store_in(places.dict_entry(mapping, key), value) if is_there else None

    def item(self, sequence: Any, index: int) -> Any:
        """Return and guard the item of a sequence at `index`. Raise if there is no such item.

        The index is a constant, or else one for which `takes_run_time_index` is true.
        """
        source, base = self.by_id.get(id(sequence)), kinds.container_base(sequence)
        size = base.__len__(sequence)
        if self.on_variable and base is list:
            self.on_variable(sequence, index)
        if source and not (_is_read_by_position(source) and -size <= index < size):
            self.length(sequence)
        elif source and not source.contents_guarded and (position := self._position(source, index)) is not None:
            if position not in source.covered:
                text = source.run_time_keys[id(index)][1] if id(index) in source.run_time_keys else position
                return self._track_item(source, position, self._builtin_call(source, "__getitem__", text))
            if base is tuple:
                return source.seen[position]
        return base.__getitem__(sequence, index)

    def _position(self, source: GuardSource, index: int) -> int | None:
        """Guard and return the position that an index had before the call, or None if the call has appended it."""
        size, before = kinds.container_base(source.value).__len__(source.value), _original_length(source)
        text = source.run_time_keys[id(index)][1] if id(index) in source.run_time_keys else None
        if before - size <= index < 0:
            return None
        if text is None and (index < 0 or source.dynamic_length is None):
            self._guard_length(source, before)
            index %= size
        else:
            if index >= before and source.dynamic_length is None:
                self._guard_length(source, before)
            length, text = self._builtin_call(source, "__len__"), text or str(index)
            failure = f"not 0 <= {text} < {length}" if index < before else f"{text} - {length} != {index - before}"
            where = "an item" if index < before else "an item that the call appends"
            self.guard(failure, f"the index {text} picks {where} of {source.path}", text, PlainTest(failure))
        keys.relate(self, source, index)
        return index if index < before else None

    def takes_run_time_index(self, sequence: Any, index: Any) -> bool:
        """Return whether a run-time index can pick an item of an older list or tuple without being specialized."""
        source, base = self.by_id.get(id(sequence)), kinds.container_base(sequence)
        if source is None or source.contents_guarded or base not in (list, tuple) or not _keeps_positions(source):
            return False
        return type(index) is int and 0 <= index < base.__len__(sequence) and keys.admit(self, sequence, index)

    def will_overwrite(self, items: list[Any], index: Any) -> bool:
        """Guard a write to a list at a run-time index, and return True. Return False if it needs `guard_contents`."""
        if not self.takes_run_time_index(items, index) or self._position(self.by_id[id(items)], index) is None:
            return False
        self.by_id[id(items)].covered.add(index)
        return True

    def dynamic_length(self, items: Any) -> tuple[int, int] | None:
        """Return the length of a list before the call as a run-time number, and how many items it has since gained.

        Return None unless the list is one that the function appends to, and that has had other lengths.
        """
        source = self.by_id.get(id(items))
        if type(items) is not list or source is None or source.contents_guarded or not _keeps_positions(source):
            return None
        before, subject = _original_length(source), f"the length of {source.path}"
        if "length" not in source.cached_reads:
            source.cached_reads["length"] = before  # each recording observes it once
            if self.is_other_than_before(subject, before) and source.path in self.dynamics.appended:
                source.dynamic_length = self.dynamic_number(before, f"len({source.variable})", subject)
        return None if source.dynamic_length is None else (source.dynamic_length, len(items) - before)

    def _track_item(self, source: GuardSource, index: int, expression: str) -> Any:
        """Track an item of a sequence that the call has not written to. A tuple cannot be given a dynamic copy."""
        sequence, base = source.value, kinds.container_base(source.value)
        value = base.__getitem__(sequence, index)
        store = store_nowhere if base is tuple else self._store_in(places.item(sequence, index), value)
        source.covered.add(index)
        step = _ANY_KEY if id(index) in source.run_time_keys else str(index)
        source.seen[index] = self.track(value, expression, source, step, store, PlainRead(expression))
        return source.seen[index]

    def with_dynamic_items(self, container: Any) -> Any:
        """Guard the contents of a container, and return it or, for a tuple with dynamic items, a plain tuple of those.

        `guard_contents` has to specialize such items, since the tuple itself holds the originals.
        """
        source = self.by_id.get(id(container))
        is_tuple = kinds.is_a(container, tuple)
        if not source or source.contents_guarded or not is_tuple or tuple.__len__(container) > _MAX_DYNAMIC_ITEMS:
            self.guard_contents(container, iterating=True)
            return container
        own = kinds.contents(container)
        items = tuple(self.item(container, index) for index in range(self.length(container)))
        if all(map(operator.is_, items, own)):
            source.contents_guarded, source.contents = True, own
            return container
        self.originals[id(items)] = items, container
        return items

    def _builtin_call(self, source: GuardSource, method: str, *args: Any) -> str:
        """Return an expression that calls a container's builtin `__len__` or `__getitem__`, bypassing overrides."""
        base, variable = kinds.container_base(source.value), source.variable
        if type(source.value) is base:
            return f"len({variable})" if method == "__len__" else f"{variable}[{args[0]}]"
        return f"{self.script.constant(base)}.{method}({', '.join(map(str, (variable, *args)))})"

    def length(self, container: Any) -> int:
        """Return and guard the length of a container."""
        size, source = kinds.container_base(container).__len__(container), self.by_id.get(id(container))
        if self.on_variable:
            self.on_variable(container, len)
        if source and not _is_read_by_position(source):  # after a write, the length may depend on what it held
            self.guard_contents(container, iterating=True)
        elif source and not source.contents_guarded:
            self._guard_length(source, _original_length(source))
        return size

    def _guard_length(self, source: GuardSource, size: int) -> None:
        length, cls = self._builtin_call(source, "__len__"), type(source.value)
        failure = f"{length} != {size}"
        fact: Fact | None = None
        if cls is dict and size:
            fact = DictTest(source.variable, f"len({DICT}) != {size}")
        elif cls is kinds.container_base(source.value) and cls is not types.MappingProxyType:
            failure = failure if size else source.variable
            fact = PlainTest(failure) if size else facts.EmptyTest(source.variable, cls is OrderedDict)
        self.guard(failure, f"{source.path or source.step} has {size} items", length, fact)

    def guard_contents(self, container: Any, *, iterating: bool = False) -> None:
        """Guard everything that a container held at the start of the call, one level deep.

        Pass `iterating` if it will only be iterated over or counted, so that a dict can keep its run-time keys.
        """
        if self.on_variable:
            self.on_variable(container, iter)
        source = self.by_id.get(id(container))
        if source is None:
            return
        if not source.contents_guarded:
            self._guard_all_items(source)
        if not (iterating and kinds.is_a(container, dict)):
            keys.specialize(self, source)

    def _guard_all_items(self, source: GuardSource) -> None:
        container, source.contents_guarded = source.value, True
        if descriptor := _COPIED_FIELD.get(kinds.container_base(container)):
            self.slot(container, descriptor)
        contents = kinds.contents(container) if source.original is None else source.original
        if type(contents) is not dict or len(contents) > keys.MAX_KEYS:
            keys.specialize(self, source)
        if self._may_have_dynamic_items(source, contents):
            contents = self._track_items(source, contents)
        elif keys.is_table_of_hooks(source, contents):
            contents = dict(zip(keys.track_hook_ids(self, source, tuple(contents)), contents.values()))
        else:
            self._guard_iteration(source, tuple(contents))
        source.contents = contents
        if type(contents) is dict:
            # The values that become dynamic are replaced by their copies, here as in the dict itself.
            for key, value in contents.items():
                if source.run_time_keys:
                    keys.relate(self, source, key)
                if key not in source.covered:
                    contents[key] = self._track_entry(source, key, value)

    def _may_have_dynamic_items(self, source: GuardSource, contents: Any) -> bool:
        """Return whether a container is a list, not yet written to, whose items are tracked one by one."""
        if type(source.value) is not list or source.original is not None or not 0 < len(contents) <= _MAX_DYNAMIC_ITEMS:
            return False
        if not kinds.is_atom(contents) or is_short_number_tuple(contents):
            return True
        has_texts = any(type(leaf) in kinds.TEXTS for leaf in leaves(contents))
        source.is_changing |= has_texts and self.is_other_than_before(f"the content of {source.path}", contents)
        return source.is_changing

    def _track_items(self, source: GuardSource, items: tuple[Any, ...]) -> tuple[Any, ...]:
        """Guard the length of a list and track each of its items. Return them as the program gets them."""
        self._guard_length(source, len(items))
        return tuple(
            source.seen[n] if n in source.covered else self._track_item(source, n, f"{source.variable}[{n}]")
            for n in range(len(items))
        )

    def _guard_iteration(self, source: GuardSource, items: tuple[Any, ...]) -> None:
        """Guard that iterating over a container gives `items`, which for a mapping are its keys."""
        cls, subject = type(source.value), source.path or source.step
        base = self.script.constant(kinds.container_base(source.value))
        all_items = f"tuple({base}.__iter__({source.variable}))"
        if not items:
            self._guard_length(source, 0)
        elif kinds.is_atom(items):
            # The order of an OrderedDict can change while its version does not, so only a plain dict gets a DictRead.
            read = DictRead(source.variable, f"tuple({DICT})") if cls is dict else None
            self.guard_value(all_items, items, f"the content of {subject}", read)
        else:
            variable = source.variable if cls in (tuple, list) else self.script.bind("items", all_items)
            self.guard(f"len({variable}) != {len(items)}", f"{subject} has {len(items)} items", f"len({variable})")
            for index, item in enumerate(items):
                expression = f"{variable}[{index}]"
                self.track(item, expression, source, str(index), read=PlainRead(expression))
