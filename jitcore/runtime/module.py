"""The module that `jit` returns for a module.

A jitted module is an instance of a new subclass of the original's class, and its `__dict__` is the very dict of the
original. So the two share their parameters, buffers, submodules and hooks, and only calling them differs.
`module_methods.py` sees to the other methods.
"""

from __future__ import annotations

import copy
from typing import Any, Protocol

from torch import nn

from jitcore._torch import modules, tracers
from jitcore.runtime import module_methods
from jitcore.runtime.cache import Cache
from jitcore.runtime.routing import Submodules


class JittedCallable(Protocol):
    """The part of `JittedFunction` that a jitted module uses. `function.py` imports this file, and not the reverse."""

    _cache: Cache

    def __init__(self, fn: Any, cache: Cache) -> None: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def _reduce_by_value(self) -> tuple[Any, ...]: ...
    def _wrap_another(self, target: Any) -> Any: ...


class _Forward:
    """The `forward` of a jitted module: the original's, as a jitted function that shares the module's cache."""

    def __get__(self, jitted: Any, owner: Any) -> Any:
        if jitted is None:  # torch.fx traces the function of the class
            return owner.__bases__[0].forward
        if tracers.is_tracing():
            return jitted._jitcore_original.forward
        return type(jitted._jitcore_call)(jitted._jitcore_original.forward, jitted._jitcore_cache)

    def __set__(self, jitted: Any, value: Any) -> None:
        # Libraries patch `forward` with a wrapper around the one that they read, and later put that one back.
        is_put_back = type(value) is type(jitted._jitcore_call) and value._cache is jitted._jitcore_cache
        jitted._jitcore_original.forward = value._fn if is_put_back else value

    def __delete__(self, jitted: Any) -> None:
        del jitted._jitcore_original.forward


class JittedModule:
    """The members of `nn.Module` that a jitted module overrides."""

    __slots__ = ()
    _jitcore_original: nn.Module
    _jitcore_cache: Cache
    _jitcore_call: JittedCallable  # calls the original, with its hooks
    _jitcore_submodules: Submodules
    forward = _Forward()

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # FSDP's hooks gather and free parameters on streams of their own, so they run in eager, around `forward`.
        # A tracer knows this module, and not the original, as a part of its parent.
        if tracers.is_tracing() or modules.is_sharded(self._jitcore_original):
            return type(self).__bases__[0].__call__(self, *args, **kwargs)
        result = self._jitcore_call(*args, **kwargs)
        if type(self).__bases__[0] is not type(self._jitcore_original):  # a lazy module changes class as it runs
            _update_class(self)
        return result

    # Code that makes another instance of this class, or swaps the class as parametrizations do, means the original's.
    @property
    def __class__(self) -> Any:
        return type(self._jitcore_original)

    @__class__.setter
    def __class__(self, cls: Any) -> None:
        self._jitcore_original.__class__ = cls
        _update_class(self)

    def __prepare_scriptable__(self) -> Any:
        original = self._jitcore_original
        return getattr(original, "__prepare_scriptable__", lambda: original)()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._jitcore_call._reduce_by_value()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._jitcore_call._wrap_another(copy.deepcopy(self._jitcore_original, memo))

    def __copy__(self) -> Any:
        return self._jitcore_call._wrap_another(copy.copy(self._jitcore_original))


class _JittedModuleWithSlots(JittedModule):
    """A jitted module keeps its own attributes in slots, since its `__dict__` belongs to the original."""

    __slots__ = ("_jitcore_cache", "_jitcore_call", "_jitcore_original", "_jitcore_submodules")


def _replicate_original(jitted: JittedModule) -> Any:
    """Return a replica of the original module for DataParallel. The replica is not jitted."""
    return getattr(jitted._jitcore_original, modules.REPLICATE_METHOD)()


def _jitted_subclass(base: Any) -> Any:
    """Return a new subclass of a module's class, in which the methods of `JittedModule` override the module's own."""
    # Libraries dispatch on a model's class name and module, so the subclass keeps both.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    # Subclasses can replace one another only if they inherit their slots, which a base with slots of its own rules out.
    base_has_slots = base.__basicsize__ != nn.Module.__basicsize__
    mixin, slots = (JittedModule, _JittedModuleWithSlots.__slots__) if base_has_slots else (_JittedModuleWithSlots, ())
    members = vars(JittedModule).items()
    overrides = {name: value for name, value in members if callable(value) or isinstance(value, (property, _Forward))}
    overrides |= module_methods.overrides(base)
    overrides[modules.REPLICATE_METHOD] = _replicate_original
    overrides["__new__"] = lambda cls, /, *args, **kwargs: base(*args, **kwargs)
    return type(base)(base.__name__, (base, mixin), overrides | names | {"__slots__": slots})


def _update_class(jitted: JittedModule) -> None:
    """Give a jitted module a new class, after the class of its original has changed."""
    vars(object)["__class__"].__set__(jitted, _jitted_subclass(type(jitted._jitcore_original)))


def original_of(module: nn.Module) -> nn.Module:
    """Return the module that a jitted module was made from. Any other module is returned as it is."""
    return module._jitcore_original if isinstance(module, JittedModule) else module


def wrap_module(module: nn.Module, call: JittedCallable) -> Any:
    """Return a jitted module that shares the state of `module`. `call` is the jitted function that calls `module`."""
    jitted = object.__new__(_jitted_subclass(type(module)))
    state = {
        "__dict__": vars(module),
        "_jitcore_original": module,
        "_jitcore_cache": call._cache,
        "_jitcore_call": call,
        "_jitcore_submodules": Submodules(module, call._cache),
    }
    for name, value in state.items():
        object.__setattr__(jitted, name, value)
    return jitted
