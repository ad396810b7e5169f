"""The log of what a call did to Python objects older than itself, for the epilogue to replay and `plan` to undo."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.epilogue import Effect
from jitcore.interpreter import MISSING
from jitcore.ir import modes

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder


def set_slot(descriptor: Any, obj: Any, value: Any) -> None:
    if value is MISSING:
        descriptor.__delete__(obj)
    else:
        descriptor.__set__(obj, value)


def _restore(container: Any, original: Any) -> None:
    base = kinds.container_base(container)
    base.clear(container)
    if type(original) is dict:
        for key, value in original.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, original)


class Effects:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.log: list[Effect] = []
        self.undo: list[Callable[[], Any]] = []
        self.context: dict[ContextVar[Any], Any] = {}  # the context variables that were set, and their first values
        self.copied: dict[int, Any] = {}  # new containers that a `ctx` in the trace has a copy of

    def outlives(self, obj: Any) -> bool:
        """Whether the object exists before the epilogue runs, which then has to repeat writes to it."""
        return bool(self.recorder.sources.get(obj) or self.recorder.builder.known(obj))

    def refuse_if_copied(self, obj: Any) -> None:
        if id(obj) in self.copied:
            self.recorder.stop(f"it changes or keeps a {type(obj).__name__} that it shares with a Function's ctx")

    def permit(self) -> None:
        """Called before an effect takes place."""
        if self.recorder.pure:
            self.recorder.stop("it has side effects")
        if self.recorder.builder.checkpointed:
            self.recorder.stop("a checkpointed function has side effects, which eager would repeat")

    def perform(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.permit()
        result = fn(*args, **kwargs)
        self.log.append(Effect(fn, args, kwargs))
        return result

    def mutate(self, method: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a builtin method that writes to a container."""
        self.refuse_if_copied(container)
        if not self.outlives(container):
            return method(container, *args, **kwargs)
        shadow = self.recorder.sources.get(container)
        if shadow and shadow.original is None:
            shadow.original = kinds.contents(container)
            self.undo.append(partial(_restore, container, shadow.original))
        return self.perform(method, container, *args, **kwargs)

    def write_slot(self, obj: Any, descriptor: Any, value: Any) -> None:
        """Write through a C descriptor; MISSING deletes."""
        if self.recorder.finished or not self.outlives(obj):
            set_slot(descriptor, obj, value)
            return
        sources = self.recorder.sources
        before = sources.slot(obj, descriptor) if value is MISSING else kinds.slot_value(descriptor, obj)
        self.perform(set_slot, descriptor, obj, value)
        self.undo.append(partial(set_slot, descriptor, obj, before))
        if shadow := sources.get(obj):
            shadow.settled.add(descriptor)

    def close(self) -> None:
        """Log the thread's state where the call left it changed."""
        recorder = self.recorder
        for variable, first in self.context.items():
            if (last := variable.get(MISSING)) is not first:
                self.log.append(Effect(ContextVar.set, (variable, last), {}))
        if (now := modes.current())._replace(grad=recorder.ambient.grad) != recorder.ambient:
            recorder.stop("it leaves autocast, inference mode or the attention backends changed")
        elif now.grad != recorder.ambient.grad:
            self.log.append(Effect(_torch.set_grad_enabled, (now.grad,), {}))

    def roll_back(self) -> None:
        while self.undo:
            self.undo.pop()()
        torch.set_grad_enabled(self.recorder.ambient.grad)
