"""Runs suspended frames one instruction at a time, and leaves every call that they make to CPython."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from jitcore.interpreter import introspection
from jitcore.interpreter.frame import Exit, Frame
from jitcore.interpreter.machine import Interpreter


class Bypass(BaseException):
    """The exception in which `Stepper.step` lets an error out, without showing it to the handlers of the frames."""


class Stepper(Interpreter):
    """An interpreter for a list of frames in which each but the last waits for the result of the next.

    A frame's `site` has a dict `callers`, in which this keeps the result of `caller` for each instruction.
    """

    # If set, this makes each call instead. It takes the callable, the positional arguments and the keywords.
    watcher: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | None = None

    def __init__(self, frames: list[Frame]) -> None:
        # It never interprets a generator function, so it does without the tables of its base class.
        self.frames, self.steps = frames, 0

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.watcher:
            return self.watcher(fn, args, kwargs)
        if id(fn) in introspection.EMULATED:
            return self.native(fn, *args, **kwargs)
        frame = self.frames[-1]
        callers = frame.site.callers if frame.site else {}
        if (caller := callers.get(frame.pc)) is None:
            caller = callers[frame.pc] = self.caller()
        return caller(fn, *args, **kwargs)

    def truth(self, value: Any) -> bool:
        return value if type(value) is bool else self.call(bool, value)

    def step(self, run: Callable[[Any, Frame, Any], Any] | None = None, operand: Any = None) -> Exit | None:
        """Run the next instruction, or else `run(self, frame, operand)`, which stands for one or more of them.

        Return the outermost frame's signal if that has returned or yielded, and else None.
        """
        frames = self.frames
        frame = frames[-1]
        try:
            if run is None:
                operand = frame.code.instructions[frame.pc]
                run, self.steps = operand.run, self.steps + 1
            frame.pc += 1
            signal = run(self, frame, operand)
        except Bypass:
            raise
        except BaseException as raised:
            error, reraised = raised, False
        else:
            if signal is None or (type(signal) is Exit and len(frames) == 1):
                return signal
            if type(signal) is Exit:
                frames.pop()
                frames[-1].stack.append(signal.value)
                return None
            error, reraised = signal.error, True
        try:
            self.throw(error, reraised=reraised)
        finally:
            error = signal = None  # type: ignore[assignment]  # a traceback must not keep its own exception alive
        return None

    def throw(self, error: BaseException, *, reraised: bool = False) -> None:
        """Go to the handler for an error of the last instruction. If no frame has one, drop them all and raise it."""
        try:
            while True:
                try:
                    return self.unwind(self.frames[-1], error, reraised)
                except BaseException:
                    self.frames.pop()
                    if not self.frames:
                        raise
                reraised = False
        finally:
            del error

    def abort(self, error: BaseException) -> NoReturn:
        """Raise an error before the next instruction, run the cleanup code that it meets, and then let it out."""
        self.frames[-1].pc += 1
        self.throw(error)
        while self.step() is None:
            pass
        raise error
