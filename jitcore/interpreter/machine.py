"""The evaluation loop, with its handling of generators and exceptions."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Generator
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from jitcore.interpreter import code, exceptions, introspection
from jitcore.interpreter.frame import MISSING, Exit, Frame, Reraise, Suspended, Thrown
from jitcore.interpreter.hooks import Hooks


class Interpreter(Hooks):
    """An interpreter that runs Python functions one instruction at a time. A subclass overrides `Hooks` to watch."""

    def __init__(self) -> None:
        super().__init__()
        self._generators: weakref.WeakSet[Any] = weakref.WeakSet()

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Interpret a call of a supported Python function, and make any other call natively."""
        if type(fn) is MethodType:
            return self.call(fn.__func__, fn.__self__, *args, **kwargs)
        if type(fn) is FunctionType and not code.unsupported(fn):
            return self.interpret(fn, args, kwargs)
        return self.native(fn, *args, **kwargs)

    def native(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call without interpreting it. A builtin that would inspect its caller's frame is emulated."""
        if self.frames and (emulate := introspection.emulation(fn, args)):
            return emulate(self, self.frames[-1], *args, **kwargs)
        return self.caller()(fn, *args, **kwargs)

    def interpret(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], names: Any = None
    ) -> Any:
        decoded, arguments = code.decode(function.__code__), code.bind(function, args, kwargs)
        frame = Frame(function, decoded, [*arguments, *[MISSING] * (len(decoded.variables) - len(arguments))])
        frame.names = names
        self.entered(frame)
        if not frame.code.is_generator:
            return self.run_frame(frame).value
        generator: Any = self._generator(frame)
        generator.__name__, generator.__qualname__ = function.__name__, function.__qualname__
        self._generators.add(generator)
        return generator

    def unfinished_generators(self) -> list[tuple[Any, Frame]]:
        """Return each generator that this interpreter has made and that has not finished, with its frame."""
        return [(generator, frame) for generator in self._generators if (frame := self.frame_of(generator))]

    def generators_with_cleanup(self) -> list[Any]:
        """Return the generators that are suspended inside a `try` or `with`, and so run code when they are freed."""
        pairs = self.unfinished_generators()
        return [generator for generator, frame in pairs if frame.pc and frame.may_catch(lambda _: False)]

    @staticmethod
    def owns(generator: Any) -> bool:
        """Return whether an object is a generator whose body the interpreter runs."""
        return inspect.isgenerator(generator) and generator.gi_code is Interpreter._generator.__code__

    def generator_for(self, frame: Frame) -> Any:
        """Return a generator that goes on with a frame which has a `driver`, whether or not it has yielded before."""
        generator = self._generator(frame, Exit(None, False) if frame.pc else None)
        if frame.pc:
            next(generator)
        return generator

    def _generator(self, frame: Frame, outcome: Exit | None = None) -> Generator[Any, Any, Any]:
        """Run a generator's frame inside a real generator, so that CPython handles `send`, `throw` and `close`.

        If there is an `outcome`, the generator gives that first, without running the frame.
        """
        thrown: BaseException | None = None
        while True:
            try:
                outcome = outcome or (frame.driver or self.run_frame)(frame, thrown)
            finally:
                thrown = None  # its traceback leads back to this frame
            if outcome.returned:
                return outcome.value
            exceptions.set_handled(frame.handled)
            try:
                sent = [(yield outcome.value)]  # an epilogue may give the frame its stack in the meantime
                frame.stack.append(sent.pop())
            except BaseException as error:
                thrown = error
                # The argument of the next instruction, RESUME, says whether the frame is suspended in `yield from`.
                # If so, its SEND runs again and passes the exception on to the inner iterator.
                if frame.code.instructions[frame.pc].arg & 3 >= 2:
                    frame.stack.append(Thrown(error))
                    frame.pc, thrown = frame.pc - 2, None
            outcome = None

    @staticmethod
    def frame_of(generator: Any) -> Frame | None:
        """Return the interpreted frame that an unfinished generator runs, or None for any other object."""
        if type(generator) is not GeneratorType or generator.gi_code is not Interpreter._generator.__code__:
            return None
        return generator.gi_frame and generator.gi_frame.f_locals["frame"]

    def run_frame(self, frame: Frame, error: BaseException | None = None) -> Exit:
        """Run a frame until it returns or yields. If `error` is given, start by raising it in the frame."""
        reraised = False
        self.frames.append(frame)
        try:
            while True:
                if error is not None:
                    self.unwind(frame, error, reraised)
                    error = None
                try:
                    signal = self.execute(frame)
                except Suspended:
                    raise
                except BaseException as raised:
                    error, reraised = raised, False
                    continue
                if type(signal) is not Reraise:
                    return signal
                error, reraised = signal.error, True
        finally:
            self.frames.pop()
            error = signal = None  # a traceback must not keep its own exception alive

    def execute(self, frame: Frame) -> Any:
        """Run a frame's instructions until one raises or gives a signal, and return that signal."""
        instructions, signal = frame.code.instructions, None
        while signal is None:
            instr = instructions[frame.pc]
            frame.pc += 1
            signal = instr.run(self, frame, instr)
        return signal

    def _linked_frames(self) -> list[Frame]:
        """Return the frames that a traceback's entry keeps alive: its own and its callers', up to a generator's."""
        generators = [position for position, frame in enumerate(self.frames) if frame.code.is_generator]
        return self.frames[max(generators, default=0) :]

    def unwind(self, frame: Frame, error: BaseException, reraised: bool) -> None:
        """Jump to the current instruction's exception handler, or raise `error` out of the frame if it has none."""
        self.raised(error)
        exceptions.blame(error, self.caller(), reraised=reraised, keep_alive=self._linked_frames())
        handler = frame.code.instructions[frame.pc - 1].handler
        if handler is None:
            frame.stack.clear()  # this closes a generator that a loop was advancing
            context = error.__context__
            try:
                raise error
            finally:
                error.__context__ = context  # `raise` may have replaced it
                del error
        del frame.stack[handler.depth :]
        frame.stack += [frame.pc, error] if handler.pushes_position else [error]
        frame.pc = handler.target
        del error  # its traceback leads back to this frame
