"""Writes the code that rebuilds the Python objects that a call made, and that repeats the call's side effects.

On a cache hit the program does not run, so the epilogue has to make each new object that the call returns or stores.
"""

from __future__ import annotations

import functools
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, Protocol

import torch

from jitcore.frontend import kinds
from jitcore.frontend.effects import Effect, Effects
from jitcore.frontend.guards.sources import GuardSources
from jitcore.frontend.script import Script
from jitcore.frontend.value_table import ValueTable
from jitcore.interpreter import MISSING
from jitcore.ir.printer import keyword_source, tuple_source
from jitcore.ir.values import leaves

_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_MEMBERS_TO_TRY = 20_000  # bounds the search in `_ordered_members` to some milliseconds


class RebuilderHost(Protocol):
    """The part of the recorder that a `Rebuilder` uses. `Recorder` describes each member."""

    @property
    def dry(self) -> bool: ...

    def cannot_rebuild(self, obj: Any, reason: str) -> None: ...

    def read_cell(self, cell: types.CellType) -> Any: ...

    def depend_on_handled(self, error: BaseException | None) -> None: ...


class Rebuilder:
    """The writer of a function that makes copies of a call's new objects.

    The function's parameters are the tensors, run-time values and older objects that the new objects refer to.
    """

    def __init__(
        self, name: str, host: RebuilderHost, values: ValueTable, sources: GuardSources, effects: Effects
    ) -> None:
        self._host, self._values, self._sources, self._effects = host, values, sources, effects
        self.script = Script(name)
        self.parameters: dict[str, Any] = {}  # by the name of each parameter, its object in the recorded call
        self.named: dict[int, tuple[str, Any]] = {}  # by id, each object that the script can name, after that name

    def replay(self, effect: Effect) -> None:
        """Append a line that repeats `effect`, after the lines that build its arguments."""
        arguments = [*map(self.expression, effect.args)]
        arguments += [keyword_source(name, self.expression(value)) for name, value in effect.kwargs.items()]
        self.script.lines.append(f"{self.script.constant(effect.fn)}({', '.join(arguments)})")

    def expression(self, obj: Any) -> str:
        """Return an expression for `obj`, which is a constant, a parameter, or a copy that new lines build."""
        if id(obj) in self.named:
            return self.named[id(obj)][0]
        value = self._values.known(obj)
        # A tuple, frozenset or slice of atoms is not a constant, since it may hold run-time numbers.
        if value is None and kinds.is_atom(obj) and not kinds.is_a(obj, (tuple, frozenset, slice)):
            return self.script.constant(obj)
        if source := self._sources.get(obj):
            return self.script.constant(obj) if source.identity_guarded else self._add_parameter(obj, source.variable)
        if value:
            name = self._add_parameter(obj, value.name)
            if kinds.is_tensor(obj) and not value.wrapping:
                self._fill_attributes(obj, name)
            return name
        if type(obj) is tuple:
            return tuple_source([*map(self.expression, obj)])
        if type(obj) is torch.Size:
            return f"torch.Size({self.expression(tuple(obj))})"
        return self._rebuild(obj)

    def _remember(self, obj: Any, name: str) -> str:
        self.named[id(obj)] = name, obj
        return name

    def _add_parameter(self, obj: Any, hint: str) -> str:
        name = self._remember(obj, self.script.names.fresh(hint))
        self.parameters[name] = obj
        return name

    def _construct(self, obj: Any, fn: Any, *args: Any) -> str:
        """Append a line that makes the copy of `obj` as `fn(*args)`, and return the copy's name."""
        call = f"{self.expression(fn)}({', '.join(map(self.expression, args))})"
        if id(obj) in self.named:  # an argument refers back to `obj`, so building the argument has built `obj` too
            return self.named[id(obj)][0]
        return self._remember(obj, self.script.bind(f"new_{type(obj).__name__}", call))

    def _emit_call(self, fn: Any, *args: Any) -> None:
        self.replay(Effect(fn, args, {}))

    def _rebuild(self, obj: Any) -> str:
        """Append the lines that copy a new object and return the copy's name, or stop recording if there is no way."""
        self._effects.stop_if_copied(obj)
        if kinds.is_bound_builtin(obj):
            return self._construct(obj, getattr, obj.__self__, obj.__name__)
        cls = type(obj)
        base = kinds.builtin_base(cls)
        constructor = _constructor_for(base)
        if constructor is None or id(cls) in self._sources.fresh_classes or not _is_all_in(base, cls):
            self._host.cannot_rebuild(obj, f"{kinds.describe(obj)} that it made outlives the call")
            return "None"
        name = constructor(self, obj, cls, base)
        self._fill_slots(obj)
        if base is not types.MethodType:
            self._fill_attributes(obj, name)
        return name

    def _fill_slots(self, obj: Any) -> None:
        """Append the lines that copy what `obj` holds in the `__slots__` of its classes."""
        members = (member for cls in type(obj).__mro__ if "__slots__" in vars(cls) for member in vars(cls).values())
        for member in members:
            if type(member) is types.MemberDescriptorType and (held := kinds.slot_value(member, obj)) is not MISSING:
                self._emit_call(types.MemberDescriptorType.__set__, member, obj, held)

    def _fill_attributes(self, obj: Any, name: str) -> None:
        """Append the lines that give the variable `name` the `__dict__` of `obj`, if `obj` has one."""
        if not type(obj).__dictoffset__:
            return
        attributes = object.__getattribute__(obj, "__dict__")
        if kinds.is_tensor(obj) and (not attributes or self._host.dry):
            return
        if id(attributes) in self.named or self._sources.get(attributes):  # something else refers to this very dict
            if kinds.is_a(obj, types.SimpleNamespace):  # its dict cannot be replaced
                self._host.cannot_rebuild(obj, "a namespace that it made outlives the call together with its dict")
            self._emit_call(object.__setattr__, obj, "__dict__", attributes)
            return
        own_dict = self._remember(attributes, f"object.__getattribute__({name}, '__dict__')")
        if attributes:
            self.script.lines.append(f"{own_dict}.update({self._dict_display(attributes)})")

    def _dict_display(self, items: dict[Any, Any]) -> str:
        return f"{{{', '.join(f'{self.expression(k)}: {self.expression(v)}' for k, v in items.items())}}}"

    def _constructor_argument(self, collection: Any) -> Any:
        """Return the items of a collection in a form from which its class makes one with the same order."""
        items = kinds.contents(collection)
        if not kinds.is_a(collection, (set, frozenset)) or not kinds.is_atom(items):
            return items
        ordered = _ordered_members(items)
        # Strings have another order in each process, so no program can rely on theirs.
        if ordered is None and not any(isinstance(leaf, str | bytes) for leaf in leaves(items)):
            reason = "a set that it made outlives the call, and cannot be made again in the same order"
            self._host.cannot_rebuild(collection, reason)
        return ordered or items

    # Constructors. Each copies the part of `obj` that belongs to `base`, the builtin base of its class `cls`, and
    # returns the copy's name. None of them runs the program's own `__new__` or `__init__`.

    def _new_empty(self, obj: Any, cls: type, base: Any) -> str:
        return self._construct(obj, cls) if cls is base else self._construct(obj, base.__new__, cls)

    def _new_mapping(self, obj: Any, cls: type, base: Any) -> str:
        name = self._new_empty(obj, cls, base)
        if base is defaultdict:
            self._emit_call(object.__setattr__, obj, "default_factory", obj.default_factory)
        for key, value in kinds.contents(obj).items():
            self._emit_call(base.__setitem__, obj, key, value)
        return name

    def _new_mutable_collection(self, obj: Any, cls: type, base: Any) -> str:
        name = self._new_empty(obj, cls, base)
        if base is deque:
            self._emit_call(base.__init__, obj, kinds.contents(obj), obj.maxlen)
        else:
            self._emit_call(base.__init__, obj, self._constructor_argument(obj))
        return name

    def _new_immutable_collection(self, obj: Any, cls: type, base: Any) -> str:
        # A struct sequence, such as the result of `torch.max`, has a constructor of its own.
        new = cls.__new__ if hasattr(cls, "n_fields") else base.__new__
        return self._construct(obj, new, cls, self._constructor_argument(obj))

    def _new_scalar(self, obj: Any, cls: type, base: Any) -> str:
        return self._construct(obj, base.__new__, cls, *base.__getnewargs__(obj))

    def _new_slice(self, obj: Any, cls: type, base: Any) -> str:
        return self._construct(obj, slice, obj.start, obj.stop, obj.step)

    def _new_method(self, obj: Any, cls: type, base: Any) -> str:
        return self._construct(obj, cls, obj.__func__, obj.__self__)

    def _new_weak_reference(self, obj: Any, cls: type, base: Any) -> str:
        return self._construct(obj, cls, obj(), obj.__callback__)

    def _new_function(self, obj: Any, cls: type, base: Any) -> str:
        name = self._construct(obj, cls, obj.__code__, obj.__globals__, None, None, obj.__closure__)
        for field in _FUNCTION_FIELDS:
            self._emit_call(setattr, obj, field, getattr(obj, field))
        # From Python 3.14 on, reading `__annotations__` would evaluate them.
        for field in ("__annotate__" if hasattr(obj, "__annotate__") else "__annotations__", "__type_params__"):
            if value := getattr(obj, field, None):
                self._emit_call(setattr, obj, field, value)
        return name

    def _new_cell(self, obj: Any, cls: type, base: Any) -> str:
        name = self._construct(obj, cls)
        if (held := self._host.read_cell(obj)) is not MISSING:
            self._emit_call(setattr, obj, "cell_contents", held)
        return name

    def _new_exception(self, obj: Any, cls: type, base: Any) -> str:
        self._host.depend_on_handled(obj.__context__)
        name = self._construct(obj, base.__new__, cls, *obj.args)
        self._emit_call(base.__init__, obj, *obj.args)
        for field in ("__cause__", "__context__", "__suppress_context__"):
            self._emit_call(object.__setattr__, obj, field, getattr(obj, field))
        return name

    def _new_partial(self, obj: Any, cls: type, base: Any) -> str:
        name = self._construct(obj, base.__new__, cls, obj.func, *obj.args)
        self.script.lines.append(f"{name}.keywords.update({self._dict_display(obj.keywords)})")
        return name


def _is_all_in(base: type, cls: type) -> bool:
    """Return whether the instances of `cls` hold no state in C but that of their builtin base `base`.

    A class that pybind11 has made is mutable like one written in Python, but has a constructor of its own.
    """
    added = cls.__mro__[: cls.__mro__.index(base)]
    has_c_constructor = any(type(vars(each).get("__new__")) is types.BuiltinFunctionType for each in added)
    return not issubclass(cls, torch.Tensor) and not (base is object and has_c_constructor)


def _ordered_members(members: tuple[Any, ...]) -> Any:
    """Return an iterable from which `set` makes a set that has `members` in this order, or None if none is found.

    The order depends on the size of the set's table, and on the order in which colliding members were added. Python
    reveals neither, so this tries some. A dict makes a smaller table than a tuple does.
    """
    order, rng = list(members), random.Random(0)
    for _ in range(1 + _MEMBERS_TO_TRY // (len(members) + 1)):
        for candidate in (tuple(order), dict.fromkeys(order)):
            if tuple(set(candidate)) == members:
                return candidate
        rng.shuffle(order)
    return None


_Constructor = Callable[[Rebuilder, Any, Any, Any], str]
_CONSTRUCTORS: dict[type, _Constructor] = {
    **dict.fromkeys((object, types.SimpleNamespace), Rebuilder._new_empty),
    **dict.fromkeys((dict, OrderedDict, defaultdict), Rebuilder._new_mapping),
    **dict.fromkeys((list, set, deque), Rebuilder._new_mutable_collection),
    **dict.fromkeys((tuple, frozenset), Rebuilder._new_immutable_collection),
    **dict.fromkeys(kinds.SCALARS, Rebuilder._new_scalar),
    slice: Rebuilder._new_slice,
    types.MethodType: Rebuilder._new_method,
    weakref.ref: Rebuilder._new_weak_reference,
    types.FunctionType: Rebuilder._new_function,
    types.CellType: Rebuilder._new_cell,
    functools.partial: Rebuilder._new_partial,
    BaseException: Rebuilder._new_exception,
}


def _constructor_for(base: type) -> _Constructor | None:
    """Return the method of `Rebuilder` that copies instances of the builtin class `base`, if there is one."""
    for family in (BaseException, tuple):  # their builtin subclasses are all copied alike
        if issubclass(base, family):
            return _CONSTRUCTORS[family]
    return _CONSTRUCTORS.get(base)
