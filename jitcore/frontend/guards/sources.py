"""What the recording read from objects older than the call. Each read becomes a guard in the prologue.

The invariant: an object that the program can reach has a shadow here, or is immutable, or was made during the call.
The prologue runs before any of the call's writes, so a guard always describes an object as it was at the start.
"""

from __future__ import annotations

import itertools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from jitcore.frontend import kinds
from jitcore.frontend.guards import facts
from jitcore.frontend.guards.facts import DICT, DictRead, DictTest, Fact, PlainRead, PlainTest, Read
from jitcore.frontend.guards.versions import dict_behind
from jitcore.frontend.script import Script
from jitcore.interpreter import MISSING
from jitcore.ir.checks import same
from jitcore.ir.printer import keyword_source, one_line
from jitcore.ir.trace import Location

# Steps of a path that say nothing to a reader.
_PLUMBING = ("", "_modules", "_parameters", "_buffers")
# Types whose instances are interchangeable, so that it does not matter whether two paths lead to the same one.
_VALUE_LIKE = (tuple, frozenset, slice, types.MappingProxyType, types.MethodType, *kinds.C_BOUND)
# What a copy of a container takes from it besides its contents.
_SETTINGS: dict[type, Any] = {deque: vars(deque)["maxlen"], defaultdict: vars(defaultdict)["default_factory"]}
# Builtin classes whose fields are read without running any of the program's code.
_PLAIN_FIELDS = (types.FunctionType, types.MethodType, property)
Store = Callable[[Any], Any]


class Guard(NamedTuple):
    """An assumption, in words, and the line that first relied on it."""

    claim: str
    location: Location | None
    probe: str = ""  # an expression of the prologue's for what the claim is about


@dataclass(eq=False)
class GuardSource:
    value: Any
    variable: str  # its name in the prologue
    parent: GuardSource | None
    step: str
    source: str = ""  # the expression that it was read by
    provisional: bool = False  # an argument that no parameter has named yet
    pinned: bool = False
    original: Any = None  # its contents before the call's first write
    settled: set[Any] = field(default_factory=set)  # keys and slots that are guarded, or were overwritten
    opened: dict[Any, Any] = field(default_factory=dict)
    expanded: bool = False

    @property
    def path(self) -> str:
        steps = (self.parent.path if self.parent else "", "" if self.step in _PLUMBING else self.step)
        return ".".join(filter(None, steps))

    @property
    def is_module_state(self) -> bool:
        return self.parent is not None and self.parent.step in _PLUMBING[2:]


def _any_two_same(group: list[GuardSource]) -> str:
    pairs = (pair for pair in itertools.combinations(group, 2) if not (pair[0].pinned and pair[1].pinned))
    return " or ".join(f"{a.variable} is {b.variable}" for a, b in pairs)


def _is_few_numbers(value: Any) -> bool:
    """Such as an image's size, or Adam's betas."""
    return type(value) in (tuple, torch.Size) and len(value) <= 8 and all(type(item) in (int, float) for item in value)


def _is_versioned(shadow: GuardSource) -> bool:
    """Return whether a mapping is a dict, or a constant view of one."""
    if type(shadow.value) is types.MappingProxyType:
        return not shadow.source and dict_behind(shadow.value) is not None
    return kinds.is_a(shadow.value, dict)


class GuardSources:
    def __init__(self, locate: Callable[[], Location | None], vary: Callable[[Any, str, str, Store], Any]) -> None:
        """`vary` may make a number an input of the trace, and then returns what the program gets in its place."""
        self._vary = vary
        self.originals: dict[int, tuple[Any, Any]] = {}  # by id: a copy that the program got, and what it replaced
        self.script = Script("prologue")
        self.guards: list[Guard] = []
        self.fresh_classes: dict[int, type] = {}
        self.by_id: dict[int, GuardSource] = {}
        self._locate = locate
        self._conditions: set[str] = set()

    def get(self, value: Any) -> GuardSource | None:
        """The shadow of an object older than the call; None for one that the call made."""
        shadow = self.by_id.get(id(value))
        if shadow is None and kinds.is_singleton(value) and id(value) not in self.fresh_classes:
            return self.guard_identity(value)
        return shadow

    def guard(self, failure: str, claim: str, probe: str = "", fact: Fact | None = None) -> None:
        """Miss if the expression `failure` is true."""
        if failure not in self._conditions:
            self._conditions.add(failure)
            self.script.guard_numbers[len(self.script.lines)] = len(self.guards)
            self.script.lines.append(f"if {failure}: return miss({len(self.guards)})  # {one_line(claim)}")
            self.script.describe_last_line(fact)
            self.guards.append(Guard(claim, self._locate(), probe))

    def guard_value(self, expression: str, value: Any, subject: str, read: Read | None = None) -> None:
        text = self.script.constant(value)
        if value is None or value is MISSING or type(value) is bool:
            before, after = "", f" is not {text}"
        elif type(value) in (int, str):
            before, after = "type(_ := ", f") is not {type(value).__name__} or _ != {text}"
        else:
            before, after = f"not {self.script.constant(same)}(", f", {text})"
        fact: Fact | None = None
        if isinstance(read, DictRead):
            fact = DictTest(read.mapping, before + read.source + after)
        elif isinstance(read, PlainRead) and type(value) is tuple:  # such as defaults, which rarely are another object
            kept = self.script.keep(value)
            fact = PlainTest(f"(_ := {read.source}) is not {kept} and {before}_, {kept})")
        elif isinstance(read, PlainRead):
            fact = PlainTest(before + read.source + after)
        claim = f"{subject} is {'absent' if value is MISSING else text[:80]}"
        self.guard(before + expression + after, claim, expression, fact)

    def _guard_identity(self, expression: str, shadow: GuardSource, subject: str, read: Read | None) -> None:
        failure = f"{expression} is not {shadow.variable}"
        fact: Fact | None = PlainTest(failure) if read else None
        if isinstance(read, DictRead) and not shadow.source:  # a variable may change while the dict does not
            fact = DictTest(read.mapping, f"{read.source} is not {shadow.variable}")
        elif isinstance(read, PlainRead):
            fact = PlainTest(f"{read.source} is not {shadow.variable}")
        self.guard(failure, f"{subject} is {shadow.path or 'the same object'}", expression, fact)

    def _guard_length(self, shadow: GuardSource, size: int) -> None:
        count, cls = self._method(shadow, "__len__"), type(shadow.value)
        failure = f"{count} != {size}"
        fact: Fact | None = None
        if cls is dict and size:
            fact = DictTest(shadow.variable, f"len({DICT}) != {size}")
        elif cls is kinds.container_base(shadow.value) and cls is not types.MappingProxyType:
            fact = PlainTest(failure) if size else facts.EmptyTest(shadow.variable, cls is OrderedDict)
        self.guard(failure, f"{shadow.path or shadow.step} has {size} items", count, fact)

    def guard_identity(self, value: Any, hint: str = "") -> GuardSource:
        """Depend on the identity of an object, which the entry then keeps alive."""
        shadow = self.by_id.get(id(value))
        if shadow is None:
            variable = self.script.constant(value, hint)
            shadow = self.by_id[id(value)] = GuardSource(value, variable, None, "" if hint else variable)
        elif not shadow.pinned:
            failure = f"{shadow.variable} is not {self.script.constant(value)}"
            self.guard(failure, f"{shadow.path} is the same object", fact=PlainTest(failure))
        shadow.pinned = True
        return shadow

    def track(
        self,
        value: Any,
        expression: str,
        parent: GuardSource | None,
        step: str,
        store: Store | None = None,
        read: Read | None = None,
    ) -> Any:
        """Note that the prologue's `expression` gave `value`. With `store`, an equal value can be put in its place.

        `read` describes an expression that runs none of the program's code.
        """
        subject = GuardSource(None, "", parent, step).path or step
        if (
            store
            and type(value) in (int, float)
            and (copy := self._vary(value, expression, subject, store)) is not None
        ):
            self.originals[id(copy)] = copy, value
            return copy
        if store and _is_few_numbers(value) and (copy := self._vary_items(value, expression, subject)):
            store(copy)
            self.originals[id(copy)] = copy, value
            return copy
        if kinds.is_atom(value):
            self.guard_value(expression, value, subject, read)
        elif shadow := self.get(value):
            self._guard_identity(expression, shadow, subject, read)
        else:
            variable, cls = self.script.bind(step or type(value).__name__, expression), type(value)
            self.script.describe_last_line(read and read._replace(variable=variable))
            self.by_id[id(value)] = GuardSource(value, variable, parent, step, expression)
            # Of the builtin classes, only a module's can be replaced, and modules are pinned.
            fact = facts.TypeTest(variable, self.script.constant(cls), permanent=kinds.is_builtin_type(cls))
            claim = f"{subject or 'the callee'} is a {cls.__name__}"
            self.guard(f"type({variable}) is not {fact.cls}", claim, variable, fact)
        return value

    def _vary_items(self, numbers: Any, expression: str, subject: str) -> Any:
        """An equal tuple with a run-time number for each item that changes, or None if none does."""
        test = f"type(_ := {expression}) is {self.script.constant(type(numbers))} and len(_) == {len(numbers)}"
        items = [(item, f"(_[{n}] if {test} else None)", f"{subject}[{n}]") for n, item in enumerate(numbers)]
        copies = [self._vary(*item, lambda copy: None) for item in items]
        if all(copy is None for copy in copies):
            return None
        for (item, read, name), copy in zip(items, copies):
            if copy is None:
                self.guard_value(read, item, name)
        return type(numbers)(item if copy is None else copy for item, copy in zip(numbers, copies))

    def read_call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a function without effects, now and in the prologue. The arguments are atoms or have shadows."""
        words = [*map(self.expression, args), *(keyword_source(k, self.expression(v)) for k, v in kwargs.items())]
        callee = shadow.variable if (shadow := self.get(fn)) else self.script.constant(fn)
        name = getattr(fn, "__name__", "result")
        return self.track(fn(*args, **kwargs), f"{callee}({', '.join(words)})", None, f"{name}()")

    def expression(self, value: Any) -> str:
        if type(value) is tuple and not kinds.is_atom(value):
            return f"({''.join(f'{self.expression(item)}, ' for item in value)})"
        shadow = None if kinds.is_atom(value) else self.get(value)
        return shadow.variable if shadow else self.script.constant(value)

    def reachable(self, value: Any) -> bool:
        """Whether the prologue can name a value."""
        if type(value) is tuple:
            return all(map(self.reachable, value))
        return kinds.is_atom(value) or self.get(value) is not None

    # Attributes kept in C

    def attribute(self, obj: Any, name: str) -> Any:
        """A field of a builtin object, such as a method's `__self__`."""
        value, shadow = getattr(obj, name), self.get(obj)
        if shadow and name not in shadow.settled:
            shadow.settled.add(name)
            expression, step = f"{shadow.variable}.{name}", name if kinds.is_atom(value) else ""
            read = PlainRead(expression) if type(obj) in _PLAIN_FIELDS else None
            self.track(value, expression, shadow, step, read=read)
        return value

    def slot(self, obj: Any, descriptor: Any) -> Any:
        """What a C descriptor gives for `obj`, or MISSING."""
        value, shadow = kinds.slot_value(descriptor, obj), self.get(obj)
        if shadow is None or descriptor in shadow.settled:
            return value
        if type(obj) is types.CodeType and shadow.pinned and kinds.is_atom(value):  # its fields never change
            return value
        if descriptor not in shadow.opened:  # kept, since some descriptors make a new object each time
            name = getattr(descriptor, "__name__", "")
            getter = self.script.constant(descriptor)
            expression = f"{self.script.constant(kinds.slot_value)}({getter}, {shadow.variable})"
            source = expression if value is MISSING else f"{getter}.__get__({shadow.variable})"
            is_storage = name in ("__dict__", "cell_contents")
            if is_storage and value is not MISSING and self._plain_access(obj):
                expression = source = f"{shadow.variable}.{name}"
            step = "" if is_storage else name
            slotted = type(descriptor) is types.MemberDescriptorType and not kinds.is_builtin_type(
                descriptor.__objclass__
            )
            store = partial(descriptor.__set__, obj) if slotted or type(obj) is types.CellType else None
            is_plain = is_storage or type(descriptor) is types.MemberDescriptorType or type(obj) in kinds.PLAIN_TENSORS
            read = PlainRead(source) if is_plain else None
            shadow.opened[descriptor] = self.track(value, expression, shadow, step, store, read)
        return shadow.opened[descriptor]

    def _plain_access(self, obj: Any) -> bool:
        return type(self.class_attribute(type(obj), "__getattribute__")) is types.WrapperDescriptorType

    def namespace_of(self, cls: type) -> Any:
        """The live view of a class's own attributes."""
        if (shadow := self.get(cls)) is None:
            return type.__dict__["__dict__"].__get__(cls)
        if "namespace" not in shadow.opened:
            view = shadow.opened["namespace"] = type.__dict__["__dict__"].__get__(cls)
            self.guard_identity(view, f"{cls.__name__}_attributes").parent = shadow
        return shadow.opened["namespace"]

    def class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        order = type.__dict__["__mro__"].__get__(cls)
        if not kinds.is_builtin_type(cls) and (shadow := self.get(cls)) and "__mro__" not in shadow.settled:
            shadow.settled.add("__mro__")
            failure = f"{shadow.variable}.__mro__ is not {self.script.keep(order, 'bases')}"
            self.guard(failure, f"{shadow.path} has its bases", fact=PlainTest(failure))
        for base in order[order.index(after) + 1 :] if after else order:
            builtin = kinds.is_builtin_type(base)
            found = vars(base).get(name, MISSING) if builtin else self.entry(self.namespace_of(base), name)
            if found is not MISSING:
                return found
        return MISSING

    # Containers

    def _entry(self, shadow: GuardSource, key: Any, value: Any) -> Any:
        shadow.settled.add(key)
        box, text = shadow.variable, self.expression(key)
        exact = type(shadow.value) in (dict, types.MappingProxyType)
        step = key if type(key) is str else text
        # The hash of another key may change, or run the program's code.
        versioned = type(key) in (str, int) and _is_versioned(shadow)
        if value is MISSING and exact:
            fact = DictTest(box, f"{text} in {DICT}", holds_if_empty=True) if versioned else None
            self.guard(
                f"{text} in {box}", f"{GuardSource(None, '', shadow, step).path} is absent", f"{box}[{text}]", fact
            )
            return value
        in_place = kinds.is_a(shadow.value, dict) and dict.get(shadow.value, key, MISSING) is value
        store = partial(dict.__setitem__, shadow.value, key) if in_place else None
        lookup = "{}.get({}, MISSING)" if exact else "dict.get({}, {}, MISSING)"
        expression = lookup.format(box, text)
        read: Read | None = None
        if versioned:
            read = DictRead(box, lookup.format(DICT, text), key=text if exact else "")
        elif type(key) in kinds.PLAIN_TENSORS and kinds.is_a(shadow.value, dict):
            read = PlainRead(expression)
        return self.track(value, expression, shadow, step, store, read)

    def entry(self, mapping: Any, key: Any) -> Any:
        """The value under a key, or MISSING."""
        value = (
            mapping.get(key, MISSING) if type(mapping) is types.MappingProxyType else dict.get(mapping, key, MISSING)
        )
        shadow = self.by_id.get(id(mapping))
        if shadow and not shadow.expanded and key not in shadow.settled:
            if self.reachable(key):
                return self._entry(shadow, key, value)
            self.expand(mapping)
            return self.entry(mapping, key)
        return value

    def item(self, sequence: Any, index: int) -> None:
        """Depend on one item of a list or tuple."""
        shadow = self.by_id.get(id(sequence))
        if shadow is None or shadow.expanded:
            return
        base, size = kinds.container_base(sequence), self.length(sequence)
        if not shadow.expanded and -size <= index < size and (index := index % size) not in shadow.settled:
            shadow.settled.add(index)
            store = partial(base.__setitem__, sequence, index) if base is not tuple else None
            read = self._method(shadow, "__getitem__", index)
            self.track(base.__getitem__(sequence, index), read, shadow, str(index), store, PlainRead(read))

    def _method(self, shadow: GuardSource, name: str, *args: Any) -> str:
        """Source that calls a container's builtin method, whatever its subclass overrides."""
        base, box = kinds.container_base(shadow.value), shadow.variable
        if type(shadow.value) is base:
            return f"len({box})" if name == "__len__" else f"{box}[{args[0]}]"
        return f"{self.script.constant(base)}.{name}({', '.join(map(str, (box, *args)))})"

    def length(self, container: Any) -> int:
        size, shadow = kinds.container_base(container).__len__(container), self.by_id.get(id(container))
        if shadow and shadow.original is not None:
            self.expand(container)
        elif shadow and not shadow.expanded:
            self._guard_length(shadow, size)
        return size

    def expand(self, container: Any) -> None:
        """Depend on everything that a container holds, one level deep."""
        shadow = self.by_id.get(id(container))
        if shadow is None or shadow.expanded:
            return
        shadow.expanded = True
        if setting := _SETTINGS.get(kinds.container_base(container)):
            self.slot(container, setting)
        held = kinds.contents(container) if shadow.original is None else shadow.original
        base = self.script.constant(kinds.container_base(container))
        read, items = f"tuple({base}.__iter__({shadow.variable}))", tuple(held)
        if not items:
            self._guard_length(shadow, 0)
        elif kinds.is_atom(items):
            # Not for an OrderedDict, whose order can change while its version does not.
            keys = DictRead(shadow.variable, f"tuple({DICT})") if type(container) is dict else None
            self.guard_value(read, items, f"the content of {shadow.path or shadow.step}", keys)
        else:
            variable = shadow.variable if type(container) in (tuple, list) else self.script.bind("items", read)
            self.guard(
                f"len({variable}) != {len(items)}",
                f"{shadow.path or shadow.step} has {len(items)} items",
                f"len({variable})",
            )
            for index, item in enumerate(items):
                expression = f"{variable}[{index}]"
                self.track(item, expression, shadow, str(index), read=PlainRead(expression))
        if type(held) is dict:
            for key, value in held.items():
                if key not in shadow.settled:
                    self._entry(shadow, key, value)

    def guard_distinct(self) -> None:
        """Objects that were reached by different paths must still be different objects."""
        groups: dict[type, list[GuardSource]] = defaultdict(list)
        for shadow in self.by_id.values():
            if not kinds.is_a(shadow.value, _VALUE_LIKE):
                groups[type(shadow.value)].append(shadow)
        for cls, group in groups.items():
            if len(group) > 1 and not all(shadow.pinned for shadow in group):
                ids = ", ".join(f"id({shadow.variable})" for shadow in group)
                failure = f"len({{{ids}}}) != {len(group)}" if len(group) > 3 else _any_two_same(group)
                fact = facts.DistinctTest(tuple(shadow.variable for shadow in group))
                self.guard(failure, f"the {cls.__name__} objects that it reads are distinct", fact=fact)
