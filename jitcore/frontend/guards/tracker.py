"""Keeps a guard source for each object that is older than the call, and writes the guards on such objects.

The invariant is that every object which the program can reach has a guard source, or is immutable, or was made during
the call. The prologue runs before any of the call's writes, so a guard always describes an object as it was at the
start of the call.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from jitcore._torch.guards import MODULE_CHILDREN, MODULE_STATE
from jitcore.frontend import kinds
from jitcore.frontend.guards.facts import DictRead, DictTest, Fact, PlainRead, PlainTest, Read, TypeTest
from jitcore.frontend.guards.script import PrologueScript
from jitcore.interpreter import MISSING
from jitcore.ir.checks import same
from jitcore.ir.printer import keyword_source
from jitcore.ir.trace import Location
from jitcore.ir.values import leaves

# The steps that a path leaves out, so that it reads as the user would write it.
_HIDDEN_STEPS = ("", MODULE_CHILDREN, *MODULE_STATE)
_MAX_DYNAMIC_TUPLE = _MAX_NAMES = 8

# A function that puts its argument in the place from which a value was read.
Store = Callable[[Any], Any]
# The signature of `DynamicValues.input_number`.
InputNumber = Callable[[Any, str, str, Store | None, Read | None], Any]


class Guard(NamedTuple):
    """The description of one guard, from which a miss is explained to the user."""

    claim: str  # what the guard assumes, in words
    location: Location | None  # the line of the program that first relied on it
    probe: str = ""  # an expression, in the prologue's variables, for the thing that the claim is about


class Dynamics(NamedTuple):
    """What the guard sources ask about the dynamic values of a recording."""

    # Observes a text or a tuple of atoms under a path, and says whether earlier recordings saw another one there.
    has_changed: Callable[[str, Any], bool]
    observe_number: Callable[[str, Any], object]
    # Returns the prologue's variable for a run-time number, or None for a constant or one that only the trace knows.
    expression_of: Callable[[Any], str | None]
    appended: set[str]  # the paths of the lists that recordings of this function have appended to


_NOTHING_DYNAMIC = Dynamics(lambda path, value: False, lambda path, value: None, lambda number: None, set())


@dataclass(eq=False, slots=True)
class GuardSource:
    """An object that is older than the call, with the way in which the prologue finds it and what is guarded of it."""

    value: Any
    variable: str  # the prologue's name for the object
    parent: GuardSource | None  # the object that it was read from
    step: str  # the attribute, key or index that leads to it from `parent`, for messages
    expression: str = ""  # what the prologue reads it by; empty if it is a constant of the prologue
    awaits_name: bool = False  # it is a positional argument that has not yet been named after a parameter
    identity_guarded: bool = False  # every call that passes the guards has this very object
    function_guarded: bool = False  # it is a function whose code, globals and cells are guarded
    contents_guarded: bool = False  # it is a container all of whose items are guarded
    is_changing: bool = False  # it is a sequence that has had other items, so every text in it is dynamic
    is_fixed: bool = False  # nothing that is read from it, at any depth, is to become dynamic
    original: Any = None  # a container's contents before the call first wrote to it; None until then
    # The keys, indices, attributes and slots that need no further guard, because they have one or were overwritten.
    covered: set[Any] = field(default_factory=set)
    # By id, each key or index that is a run-time number, with its expression in the prologue. See `keys.py`.
    run_time_keys: dict[int, tuple[Any, str]] = field(default_factory=dict)
    dynamic_length: int | None = None  # the run-time number for a list's length at the start of the call
    cached_reads: dict[Any, Any] = field(default_factory=dict)  # the results of reads that may make a new object
    seen: dict[Any, Any] = field(default_factory=dict)  # what the call last read or wrote, by key, index or slot
    contents: Any = None  # if `contents_guarded`, the container's contents at the start of the call
    writes: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)  # calls of its methods
    _path: str | None = None  # set once no step of the path can be renamed any more

    @property
    def path(self) -> str:
        """The dotted path by which messages name the object, such as `self.layers.0.weight`."""
        if self._path is not None:
            return self._path
        unknown = [self]
        while (parent := unknown[-1].parent) and parent._path is None:  # a linked list may be too long for recursion
            unknown.append(parent)
        path, is_final = parent.path if parent else "", True
        for each in reversed(unknown):
            path, is_final = _joined(path, each.step), is_final and not each.awaits_name
            each._path = path if is_final else None
        return path

    @property
    def is_module_state(self) -> bool:
        """Whether the object was read from among the parameters or buffers of a module."""
        return self.parent is not None and self.parent.step in MODULE_STATE


def path_to(parent: GuardSource | None, step: str) -> str:
    """Return the dotted path, for messages, of the object that `step` leads to from `parent`."""
    return _joined(parent.path if parent else "", step)


def _joined(path: str, step: str) -> str:
    return path if step in _HIDDEN_STEPS else f"{path}.{step}" if path else step


def step_for(key: Any) -> str:
    """Return the step of a path that stands for a key, an index or the descriptor of a slot."""
    if type(key) in kinds.C_SLOTS:
        return "" if key.__objclass__ is types.CellType else key.__name__
    return str(key) if kinds.is_atom(key) else f"<{type(key).__name__}>"


def store_nowhere(copy: Any) -> None:
    """Serve as the `Store` of a value that the program can only get as the result of `track`."""


def is_short_number_tuple(value: Any) -> bool:
    """Return whether `value` is a tuple whose items may become dynamic, such as an image's size or Adam's betas."""
    if type(value) not in (tuple, torch.Size) or len(value) > _MAX_DYNAMIC_TUPLE:
        return False
    return all(type(item) in (int, float) or kinds.is_numpy_number(item) for item in value)


def _is_few_names(value: Any) -> bool:
    """Return whether `value` is a short tuple of strings, such as the names of a module's children."""
    return type(value) is tuple and len(value) <= _MAX_NAMES and all(type(item) is str for item in value)


class SourceTracker:
    """The guard sources of one recording, and the prologue that finds and guards them."""

    def __init__(
        self, locate: Callable[[], Location | None], input_number: InputNumber, specialize: Callable[[Any], None]
    ) -> None:
        """Start an empty prologue.

        `locate` returns the program's current line. `input_number` is offered each number that is read. If it makes the
        number an input of the trace, it returns the copy that the program gets, and otherwise None. `specialize` turns
        a run-time number into a constant.
        """
        self._locate, self._input_number, self.specialize = locate, input_number, specialize
        self.dynamics = _NOTHING_DYNAMIC._replace(appended=set())
        self.script = PrologueScript()
        self.guards: list[Guard] = []
        self.by_id: dict[int, GuardSource] = {}
        self.fresh_classes: dict[int, type] = {}  # by id, the classes that the call itself defined
        # By the id of each dynamic number or tuple that the program got: that copy, and the object that it replaced.
        self.originals: dict[int, tuple[Any, Any]] = {}
        # By id, the older containers that hold run-time numbers which no guard source explains, with those numbers.
        # They are specialized if the program reaches the container by a guard source after all.
        self.borrowed: dict[int, list[Any]] = {}
        self._failures: set[str] = set()
        self.next_hook_id: int | None = None  # as the latest node that registers hooks has left it
        self.changed = ""  # the path of the first place that the call found changed when it read it again

    def get(self, value: Any) -> GuardSource | None:
        """Return the guard source of `value`, or None if the call made it.

        A singleton that has no guard source yet becomes a constant of the prologue.
        """
        source = self.by_id.get(id(value))
        if source is None and kinds.is_singleton(value) and id(value) not in self.fresh_classes:
            return self.guard_identity(value)
        return source

    def reachable(self, value: Any) -> bool:
        """Return whether the prologue has an expression for `value`."""
        if type(value) is tuple and id(value) not in self.by_id:
            return all(map(self.reachable, value))
        return kinds.is_atom(value) or self.get(value) is not None

    def expression(self, value: Any) -> str:
        """Return the prologue's expression for `value`, which must be `reachable`."""
        if type(value) is tuple and id(value) in self.by_id:
            return self.by_id[id(value)].variable
        if type(value) is tuple and (not kinds.is_atom(value) or any(type(item) is tuple for item in value)):
            return f"({''.join(f'{self.expression(item)}, ' for item in value)})"
        source = None if kinds.is_atom(value) else self.get(value)
        return source.variable if source else self.script.constant(value)

    # Writing guards

    def guard(self, failure: str, claim: str, probe: str = "", fact: Fact | None = None) -> None:
        """Add a guard that misses if the expression `failure` is true, unless the prologue already has that guard.

        `Guard` describes `claim` and `probe`. Give a `fact` only if the test runs none of the program's code.
        """
        if failure not in self._failures:
            self._failures.add(failure)
            self.script.add_guard(failure, len(self.guards), claim, fact)
            self.guards.append(Guard(claim, self._locate(), probe))

    def guard_value(self, expression: str, value: Any, subject: str, read: Read | None = None) -> None:
        """Guard that `expression` gives the type and value of `value`. Messages call the expression `subject`."""
        text = self.script.constant(value)
        if value is None or value is MISSING or type(value) is bool:
            prefix, suffix = "", f" is not {text}"
        elif type(value) in (int, str):
            prefix, suffix = "type(_ := ", f") is not {type(value).__name__} or _ != {text}"
        elif not isinstance(read, PlainRead) and _is_few_names(value):  # a call of `same` would cost several times more
            tests = "".join(f" or type(_[{n}]) is not str or _[{n}] != {name!r}" for n, name in enumerate(value))
            prefix, suffix = "type(_ := ", f") is not tuple or len(_) != {len(value)}{tests}"
        else:
            prefix, suffix = f"not {self.script.constant(same)}(", f", {text})"
        fact: Fact | None = None
        if isinstance(read, DictRead):
            fact = DictTest(read.mapping, prefix + read.source + suffix)
        elif isinstance(read, PlainRead) and type(value) is tuple:
            # A tuple such as a function's defaults is nearly always the same object, so its identity is tested first.
            recorded = self.script.global_name(value)
            fact = PlainTest(f"(_ := {read.source}) is not {recorded} and {prefix}_, {recorded})")
        elif isinstance(read, PlainRead):
            fact = PlainTest(prefix + read.source + suffix)
        claim = f"{subject} is {'absent' if value is MISSING else text[:80]}"
        self.guard(prefix + expression + suffix, claim, expression, fact)

    def guard_identity(self, value: Any, hint: str = "") -> GuardSource:
        """Make the cache entry depend on the identity of `value`, and so keep it alive. Return its guard source."""
        source = self.by_id.get(id(value))
        if source is None:
            variable = self.script.constant(value, hint)
            source = self.by_id[id(value)] = GuardSource(value, variable, None, "" if hint else variable)
        elif not source.identity_guarded:
            failure = f"{source.variable} is not {self.script.constant(value)}"
            self.guard(failure, f"{source.path} is the same object", fact=PlainTest(failure))
        source.identity_guarded = True
        return source

    # Tracking reads

    def track(
        self,
        value: Any,
        expression: str,
        parent: GuardSource | None,
        step: str,
        store: Store | None = None,
        read: Read | None = None,
    ) -> Any:
        """Guard that the prologue's `expression` gives an object like `value`, and return what the program gets.

        An atom is guarded by value, and a known object by identity. Any other object gets a guard source with this
        `parent` and `step`, and a guard on its type. If there is a `store`, a number, a text or a tuple of atoms may
        become dynamic instead, and then an equal copy is stored and returned. The copy of a tuple has a guard source,
        unless it is a short one of numbers. Give a `read` only if the expression runs none of the program's code.
        """
        subject = path_to(parent, step) or step
        if store and parent and parent.is_fixed:
            self.dynamics.observe_number(subject, value)  # a later recording may find it where it can be dynamic
        elif store and (copy := self._make_dynamic(value, expression, parent, step, store, read)) is not None:
            self.originals[id(copy)] = copy, value
            return copy
        if kinds.is_atom(value) and not (type(value) is tuple and id(value) in self.by_id):
            self.guard_value(expression, value, subject, read)
        elif source := self.get(value):
            self._guard_alias(expression, source, subject, read)
        else:
            self.add_source(value, expression, parent, step, read)
        return value

    def add_source(
        self, value: Any, expression: str, parent: GuardSource | None, step: str, read: Read | None = None
    ) -> GuardSource:
        """Give a guard source to an object that the prologue reads by `expression`, and guard its type."""
        for number in self.borrowed.pop(id(value), ()):
            self.specialize(number)
        variable = self.script.bind(step or type(value).__name__, expression)
        self.script.describe_last_line(read and read._replace(variable=variable))
        source = self.by_id[id(value)] = GuardSource(value, variable, parent, step, expression)
        source.is_fixed = bool(parent and parent.is_fixed)
        self._guard_type(variable, type(value), path_to(parent, step) or step)
        return source

    def read_call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` now and in the prologue, and track its result.

        The function must have no side effects, and the arguments must be `reachable`. A run-time number among them is
        specialized, because the prologue passes the recorded value.
        """
        for leaf in leaves((args, kwargs)):
            self.specialize(leaf)
        arguments = [*map(self.expression, args), *(keyword_source(k, self.expression(v)) for k, v in kwargs.items())]
        callee = source.variable if (source := self.get(fn)) else self.script.constant(fn)
        name = getattr(fn, "__name__", "result")
        return self.track(fn(*args, **kwargs), f"{callee}({', '.join(arguments)})", None, f"{name}()")

    def _guard_type(self, variable: str, cls: type, subject: str) -> None:
        # Modules are the only instances of a builtin class that can change class, and they are guarded by identity.
        fact = TypeTest(variable, self.script.constant(cls), permanent=kinds.is_builtin_type(cls))
        claim = f"{subject or 'the callee'} is a {cls.__name__}"
        self.guard(f"type({variable}) is not {fact.cls}", claim, variable, fact)

    def _guard_alias(self, expression: str, source: GuardSource, subject: str, read: Read | None) -> None:
        """Guard that `expression` gives the object that the prologue already knows as `source`."""
        failure = f"{expression} is not {source.variable}"
        fact: Fact | None = None
        # A dict's version can stand for this guard only if `source` is a constant. A variable may change on its own.
        if isinstance(read, DictRead) and not source.expression:
            fact = DictTest(read.mapping, f"{read.source} is not {source.variable}")
        elif isinstance(read, PlainRead):
            fact = PlainTest(f"{read.source} is not {source.variable}")
        elif read:
            fact = PlainTest(failure)
        self.guard(failure, f"{subject} is {source.path or 'the same object'}", expression, fact)

    def _make_dynamic(
        self, value: Any, expression: str, parent: GuardSource | None, step: str, store: Store, read: Read | None
    ) -> Any:
        """If `value` is a dynamic number or text, or a tuple with some, store and return a copy. Else return None."""
        cls, subject = type(value), path_to(parent, step) or step
        if cls in (int, float) or kinds.is_numpy_number(value):
            return self._input_number(value, expression, subject, store, read)
        if is_short_number_tuple(value):
            if copy := self._make_items_dynamic(value, expression, subject):
                store(copy)
            return copy
        if cls not in kinds.TEXTS and not (cls is tuple and id(value) not in self.by_id and kinds.is_atom(value)):
            return None
        if not (parent and parent.is_changing) and not self.is_other_than_before(subject, value):
            return None
        if cls is not tuple:
            return self._input_number(value, expression, subject, store, read)
        # The tuple itself may also be a constant of the program's code. Its items are guarded once they are read.
        store(copy := (*value,))
        self.add_source(copy, expression, parent, step, read).is_changing = True
        return copy

    def dynamic_number(self, number: int, expression: str, subject: str) -> int:
        """Return a run-time number for the result of a plain read that is known to change, or else guard its value."""
        if (copy := self._input_number(number, expression, subject, None, PlainRead(expression))) is not None:
            return copy
        self.guard_value(expression, number, subject, PlainRead(expression))
        return number

    def is_other_than_before(self, subject: str, atom: Any) -> bool:
        """Observe a text or a tuple of atoms, and return whether an earlier recording saw another one in its place."""
        try:
            return self.dynamics.has_changed(subject, atom)
        except TypeError:  # a slice cannot be hashed before Python 3.12
            return False

    def _make_items_dynamic(self, numbers: Any, expression: str, subject: str) -> Any:
        """Return a copy of a tuple with a run-time number for each dynamic item, or None if no item is dynamic."""
        is_alike = f"type(_ := {expression}) is {self.script.constant(type(numbers))} and len(_) == {len(numbers)}"
        items = [(item, f"(_[{n}] if {is_alike} else None)", f"{subject}[{n}]") for n, item in enumerate(numbers)]
        copies = [self._input_number(*item, store_nowhere, None) for item in items]
        if all(copy is None for copy in copies):
            return None
        for (item, item_expression, item_subject), copy in zip(items, copies):
            if copy is None:
                self.guard_value(item_expression, item, item_subject)
        return type(numbers)(item if copy is None else copy for item, copy in zip(numbers, copies))
