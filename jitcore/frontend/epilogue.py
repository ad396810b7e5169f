"""Code that rebuilds the objects a call made, and replays what it did to older ones."""

from __future__ import annotations

import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from jitcore.frontend import kinds, process_state
from jitcore.frontend.script import Script
from jitcore.interpreter import MISSING
from jitcore.ir.printer import keyword_source, tuple_source

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class Effect(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Rebuilder:
    """Writes a function from tensors, run-time values and older objects to copies of the call's new objects."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.recorder = recorder
        self.script = Script(name)
        self.parameters: dict[str, Any] = {}  # with the objects that they stand for in this call
        self.made: dict[int, tuple[str, Any]] = {}

    def replay(self, effect: Effect) -> None:
        words = [*map(self.expression, effect.args)]
        words += [keyword_source(name, self.expression(value)) for name, value in effect.kwargs.items()]
        self.script.lines.append(f"{self.script.constant(effect.fn)}({', '.join(words)})")

    def expression(self, obj: Any) -> str:
        if id(obj) in self.made:
            return self.made[id(obj)][0]
        builder, sources = self.recorder.builder, self.recorder.sources
        value = builder.known(obj)
        if value is None and kinds.is_atom(obj) and not kinds.is_a(obj, (tuple, frozenset, slice)):
            return self.script.constant(obj)
        shadow = sources.get(obj)
        if shadow and shadow.pinned:
            return self.script.constant(obj)
        if shadow or value:
            name = self._remember(obj, self.script.names.fresh(shadow.variable if shadow else value.name))
            self.parameters[name] = obj
            if not shadow and kinds.is_tensor(obj) and not value.wrapping:
                self._fill_attributes(obj, name)
            return name
        if type(obj) is tuple:
            return tuple_source([*map(self.expression, obj)])
        if type(obj) is torch.Size:
            return f"torch.Size({self.expression(tuple(obj))})"
        return self._rebuild(obj)

    def _remember(self, obj: Any, name: str) -> str:
        self.made[id(obj)] = name, obj
        return name

    def _bind(self, obj: Any, fn: Any, *args: Any) -> str:
        call = f"{self.expression(fn)}({', '.join(map(self.expression, args))})"
        if id(obj) in self.made:  # its parts referred back to it
            return self.made[id(obj)][0]
        return self._remember(obj, self.script.bind(f"new_{type(obj).__name__}", call))

    def _run(self, fn: Any, *args: Any) -> None:
        self.replay(Effect(fn, args, {}))

    def _rebuild(self, obj: Any) -> str:
        self.recorder.effects.refuse_if_copied(obj)
        cls = type(obj)
        base = kinds.builtin_base(cls)
        recipe = _RECIPES.get(
            BaseException if issubclass(base, BaseException) else tuple if issubclass(base, tuple) else base
        )
        if kinds.is_bound_builtin(obj):
            return self._bind(obj, getattr, obj.__self__, obj.__name__)
        if recipe is None or id(cls) in self.recorder.sources.fresh_classes or kinds.is_tensor(obj):
            self.recorder.stop(f"{kinds.describe(obj)} that it made outlives the call")
            return "None"
        name = recipe(self, obj, cls, base)
        for descriptor in (d for c in cls.__mro__ if "__slots__" in vars(c) for d in vars(c).values()):
            if (
                type(descriptor) is types.MemberDescriptorType
                and (held := kinds.slot_value(descriptor, obj)) is not MISSING
            ):
                self._run(types.MemberDescriptorType.__set__, descriptor, obj, held)
        if base is not types.MethodType:
            self._fill_attributes(obj, name)
        return name

    def _fill_attributes(self, obj: Any, name: str) -> None:
        if not type(obj).__dictoffset__:
            return
        attributes = object.__getattribute__(obj, "__dict__")
        if kinds.is_tensor(obj) and (not attributes or self.recorder.dry):
            return
        if id(attributes) in self.made or self.recorder.sources.get(attributes):
            self._run(object.__setattr__, obj, "__dict__", attributes)
            return
        own = self._remember(attributes, f"object.__getattribute__({name}, '__dict__')")
        if attributes:
            self.script.lines.append(f"{own}.update({self._display(attributes)})")

    def _display(self, items: dict[Any, Any]) -> str:
        return f"{{{', '.join(f'{self.expression(k)}: {self.expression(v)}' for k, v in items.items())}}}"

    def _empty(self, obj: Any, cls: type, base: Any) -> str:
        return self._bind(obj, cls) if cls is base else self._bind(obj, base.__new__, cls)

    def _mapping(self, obj: Any, cls: type, base: Any) -> str:
        name = self._empty(obj, cls, base)
        if base is defaultdict:
            self._run(object.__setattr__, obj, "default_factory", obj.default_factory)
        for key, value in kinds.contents(obj).items():
            self._run(base.__setitem__, obj, key, value)
        return name

    def _collection(self, obj: Any, cls: type, base: Any) -> str:
        name = self._empty(obj, cls, base)
        self._run(base.__init__, obj, kinds.contents(obj), *([obj.maxlen] if base is deque else []))
        return name

    def _frozen(self, obj: Any, cls: type, base: Any) -> str:
        # A struct sequence, such as the result of `torch.max`, has a constructor of its own.
        maker = cls.__new__ if hasattr(cls, "n_fields") else base.__new__
        return self._bind(obj, maker, cls, kinds.contents(obj))

    def _function(self, obj: Any, cls: type, base: Any) -> str:
        name = self._bind(obj, cls, obj.__code__, obj.__globals__, None, None, obj.__closure__)
        for field in _FUNCTION_FIELDS:
            self._run(setattr, obj, field, getattr(obj, field))
        return name

    def _cell(self, obj: Any, cls: type, base: Any) -> str:
        name = self._bind(obj, cls)
        if (held := self.recorder.read_cell(obj)) is not MISSING:
            self._run(setattr, obj, "cell_contents", held)
        return name

    def _exception(self, obj: Any, cls: type, base: Any) -> str:
        process_state.depend_on_handled(self.recorder, obj.__context__)
        name = self._bind(obj, base.__new__, cls, *obj.args)
        self._run(base.__init__, obj, *obj.args)
        for field in ("__cause__", "__context__", "__suppress_context__"):
            self._run(object.__setattr__, obj, field, getattr(obj, field))
        return name

    def _partial(self, obj: Any, cls: type, base: Any) -> str:
        name = self._bind(obj, base.__new__, cls, obj.func, *obj.args)
        self.script.lines.append(f"{name}.keywords.update({self._display(obj.keywords)})")
        return name


_RECIPES: dict[type, Callable[[Rebuilder, Any, Any, Any], str]] = {
    **dict.fromkeys((object, types.SimpleNamespace), Rebuilder._empty),
    **dict.fromkeys((dict, OrderedDict, defaultdict), Rebuilder._mapping),
    **dict.fromkeys((list, set, deque), Rebuilder._collection),
    **dict.fromkeys((tuple, frozenset), Rebuilder._frozen),
    **dict.fromkeys(
        kinds.SCALARS, lambda r, obj, cls, base: r._bind(obj, base.__new__, cls, *base.__getnewargs__(obj))
    ),
    slice: lambda r, obj, cls, base: r._bind(obj, slice, obj.start, obj.stop, obj.step),
    types.MethodType: lambda r, obj, cls, base: r._bind(obj, cls, obj.__func__, obj.__self__),
    weakref.ref: lambda r, obj, cls, base: r._bind(obj, cls, obj(), obj.__callback__),
    types.FunctionType: Rebuilder._function,
    types.CellType: Rebuilder._cell,
    functools.partial: Rebuilder._partial,
    BaseException: Rebuilder._exception,
}
