"""A jitted module: an instance of a subclass made for it, whose `__dict__` is the original's own."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from jitcore.options import Options
from jitcore.runtime.cache import Cache
from jitcore.runtime.function import FORMAT, JittedFunction, restore


class JittedModule:
    """What the subclass overrides. Methods such as `generate` get this object as `self`, and so call it."""

    __slots__ = ()
    _jitcore_original: nn.Module
    _jitcore_cache: Cache
    _jitcore_call: JittedFunction

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_sharded(self):
            return nn.Module.__call__(self, *args, **kwargs)
        result = self._jitcore_call(*args, **kwargs)
        if type(self).__bases__[0] is not type(self._jitcore_original):  # a lazy module changes class as it runs
            _follow_original(self)
        return result

    # Code that makes a sibling, or swaps the class as parametrizations do, means the original's class.
    @property
    def __class__(self) -> Any:
        return type(self._jitcore_original)

    @__class__.setter
    def __class__(self, cls: Any) -> None:
        self._jitcore_original.__class__ = cls
        _follow_original(self)

    @property
    def forward(self) -> Any:
        return JittedFunction(self._jitcore_original.forward, self._jitcore_cache)

    @forward.setter
    def forward(self, value: Any) -> None:
        # Libraries patch `forward` with a wrapper around the one that they read.
        self._jitcore_original.forward = value

    @forward.deleter
    def forward(self) -> None:
        del self._jitcore_original.forward

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, (FORMAT, self._jitcore_original, vars(self._jitcore_cache.options))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return wrap_module(copy.deepcopy(self._jitcore_original, memo), self._jitcore_cache.options)

    def __copy__(self) -> Any:
        return wrap_module(copy.copy(self._jitcore_original), self._jitcore_cache.options)

    def _replicate_for_data_parallel(self) -> Any:
        return self._jitcore_original._replicate_for_data_parallel()


def _is_sharded(module: Any) -> bool:
    """FSDP's hooks gather and free parameters, on streams of their own. They run in eager, around the forward."""
    return hasattr(type(module._jitcore_original), "_get_fsdp_state")


class _Slotted(JittedModule):
    __slots__ = ("_jitcore_cache", "_jitcore_call", "_jitcore_original")


def _subclass(base: Any) -> Any:
    # Libraries dispatch on a model's class name and module, so the subclass keeps both.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    # Subclasses can replace one another only if they inherit their slots, which a base with slots of its own rules out.
    plain = base.__basicsize__ == nn.Module.__basicsize__
    mixin, slots = (_Slotted, ()) if plain else (JittedModule, _Slotted.__slots__)
    own = {name: value for name, value in vars(JittedModule).items() if callable(value) or isinstance(value, property)}
    own["__new__"] = lambda cls, /, *args, **kwargs: base(*args, **kwargs)
    return type(base)(base.__name__, (base, mixin), own | names | {"__slots__": slots})


def _follow_original(jitted: JittedModule) -> None:
    vars(object)["__class__"].__set__(jitted, _subclass(type(jitted._jitcore_original)))


def wrap_module(module: nn.Module, options: Options) -> Any:
    if isinstance(module, JittedModule):
        module = module._jitcore_original
    jitted = object.__new__(_subclass(type(module)))
    cache = Cache(type(module).__name__, options)
    state = {"__dict__": vars(module), "_jitcore_original": module, "_jitcore_cache": cache}
    for name, value in (state | {"_jitcore_call": JittedFunction(module, cache)}).items():
        object.__setattr__(jitted, name, value)
    return jitted
