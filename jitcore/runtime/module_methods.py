"""Makes the methods of a jitted module, such as `generate` or `training_step`, run its submodules compiled.

A method itself is plain Python, and sees the very submodules that the original has. It is only wrapped, so that
`routing.py` redirects their calls while it runs.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

from torch import nn

from jitcore._torch import modules
from jitcore.runtime.routing import Submodules, call_with, submodule_call


def _resuming_with(submodules: Submodules, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Delegate to a generator as `yield from` does, with `submodules` in force only while the generator runs."""
    resume: Callable[[Any], Any] = generator.send
    sent: Any = None
    while True:
        try:
            item = call_with(submodules, resume, sent)
        except StopIteration as stop:
            return stop.value
        try:
            resume, sent = generator.send, (yield item)
        except BaseException as error:
            resume, sent = generator.throw, error


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of a module's class, for use as a method of the jitted module."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_with(self._jitcore_submodules, function, self, *args, **kwargs)

    def generator_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (yield from _resuming_with(self._jitcore_submodules, function(self, *args, **kwargs)))

    return functools.wraps(function)(generator_method if inspect.isgeneratorfunction(function) else method)


class _Method:
    """A method of a jitted module. Read from the class, it is the original's own function, as libraries expect."""

    def __init__(self, base: type, name: str) -> None:
        self._base, self._name = base, name
        self._function = getattr(base, name)
        self._wrapper = _wrapped(self._function)

    def __get__(self, jitted: Any, owner: type | None = None) -> Any:
        function = getattr(self._base, self._name)
        if jitted is None:
            return function
        if function is not self._function:  # the class has been patched since
            return getattr(super(owner, jitted), self._name)
        return types.MethodType(self._wrapper, jitted)


def _forwarding(base: Any) -> Callable[[Any, str], Any]:
    """Return the `__getattr__` for a wrapper class that hands out the methods of a module inside it."""

    def __getattr__(self: Any, name: str) -> Any:
        found = base.__getattr__(self, name)
        if type(found) is types.MethodType and _is_own_method(type(found.__self__), name):
            return functools.wraps(found)(functools.partial(call_with, self._jitcore_submodules, found))
        return found

    return __getattr__


def _is_own_method(cls: type, name: str) -> bool:
    """Return whether `name` is a plain method that a module's class has added to those of torch."""
    if name.startswith("__") or not issubclass(cls, nn.Module) or hasattr(nn.Module, name):
        return False
    member = inspect.getattr_static(cls, name, None)
    if not inspect.isfunction(member) or inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member):
        return False
    return not str(member.__module__).startswith("torch.nn.")


def overrides(base: Any) -> dict[str, Any]:
    """Return the members by which a jitted subclass of `base` replaces its methods."""
    members: dict[str, Any] = {name: _Method(base, name) for name in dir(base) if _is_own_method(base, name)}
    if not base.__getattr__.__module__.startswith("torch.nn."):
        members["__getattr__"] = _forwarding(base)
    if members:
        modules.offer_calls_to(submodule_call)
    return members
