"""Runs suspended frames one instruction at a time, and leaves every call that they make to CPython."""

from __future__ import annotations

from typing import Any, NoReturn

from jitcore.interpreter.frame import Exit, Frame
from jitcore.interpreter.machine import Interpreter


class Stepper(Interpreter):
    """An interpreter for a list of frames in which each but the last waits for the result of the next."""

    def __init__(self, frames: list[Frame]) -> None:
        # It never interprets a generator function, so it does without the tables of its base class.
        self.frames = frames

    call = Interpreter.native

    def truth(self, value: Any) -> bool:
        return value if type(value) is bool else super().truth(value)

    def step(self) -> Exit | None:
        """Run one instruction. Return the outermost frame's signal if that has returned or yielded, and else None."""
        frames = self.frames
        frame = frames[-1]
        instr = frame.code.instructions[frame.pc]
        frame.pc += 1
        try:
            signal = instr.run(self, frame, instr)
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
        """Raise an error before the next instruction, run the cleanup code that it meets, and raise it to the caller."""
        self.frames[-1].pc += 1
        self.throw(error)
        while self.step() is None:
            pass
        raise error
