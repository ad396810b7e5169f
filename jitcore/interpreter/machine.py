"""The evaluation loop."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Generator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from jitcore.interpreter import code, exceptions, introspection, patterns
from jitcore.interpreter.frame import MISSING, Exit, Frame, Reraise, Thrown


class Interpreter:
    """Runs Python functions instruction by instruction. A subclass overrides the hooks to watch them."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []

    # Hooks

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Every call, and every operator as a call of its builtin or `operator` function."""
        if type(fn) is MethodType:
            return self.call(fn.__func__, fn.__self__, *args, **kwargs)
        if type(fn) is FunctionType and not code.unsupported(fn):
            return self.interpret(fn, args, kwargs)
        return self.native(fn, *args, **kwargs)

    def class_attribute(self, cls: type, name: str) -> Any:
        """What the first class in the MRO that defines `name` holds under it, or MISSING."""
        return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)

    def has_flag(self, cls: type, flag: int) -> bool:
        """A bit of the type's flags, which `abc` can change."""
        return patterns.has_flag(cls, flag)

    def read_variable(self, namespace: dict[str, Any], name: str) -> Any:
        return dict.get(namespace, name, MISSING)

    def read_cell(self, cell: CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    def write_cell(self, cell: CellType, value: Any) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    def assigned(self, frame: Frame, name: str, value: Any) -> None:
        """A local variable was given a value."""

    # Services

    def special(self, obj: Any, name: str) -> Any:
        """A special method, looked up on the type and bound to `obj`, or MISSING."""
        found = self.class_attribute(type(obj), name)
        if obj is None and callable(found):  # `__get__` takes None to mean that there is no instance
            return partial(found, None)
        return found if found is MISSING else self.bind_descriptor(found, obj, type(obj))

    def bind_descriptor(self, found: Any, obj: Any, owner: type) -> Any:
        getter = self.class_attribute(type(found), "__get__")
        return found if getter is MISSING else self.call(getter, found, obj, owner)

    def truth(self, value: Any) -> bool:
        return self.call(operator.truth, value)

    def caller(self, depth: int = 0) -> Callable[..., Any]:
        """A function that makes calls as if from the line that an interpreted frame is on."""
        if not self.frames:
            return operator.call
        frame = self.frames[max(len(self.frames) - 1 - depth, 0)]
        source = frame.function.__code__
        return exceptions.caller_at(source.co_filename, frame.line, source.co_name, frame.globals)

    def native(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call without interpreting."""
        if self.frames and (emulate := introspection.emulation(fn, args)):
            return emulate(self, self.frames[-1], *args, **kwargs)
        return self.caller()(fn, *args, **kwargs)

    def interpret(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], names: Any = None
    ) -> Any:
        frame = Frame(function, code.decode(function.__code__), code.bind(function, args, kwargs))
        frame.names = names
        if not frame.program.is_generator:
            return self._run(frame).value
        generator: Any = self._generator(frame)
        generator.__name__, generator.__qualname__ = function.__name__, function.__qualname__
        return generator

    @staticmethod
    def owns(generator: Any) -> bool:
        """Whether this is a generator whose body the interpreter runs."""
        return inspect.isgenerator(generator) and generator.gi_code is Interpreter._generator.__code__

    def _generator(self, frame: Frame) -> Generator[Any, Any, Any]:
        """A real generator, so that CPython does the bookkeeping of `send`, `throw` and `close`."""
        thrown: BaseException | None = None
        while True:
            step = self._run(frame, thrown)
            if step.returned:
                return step.value
            exceptions.set_handled(frame.handled)
            try:
                frame.stack.append((yield step.value))
                thrown = None
            except BaseException as error:
                thrown = error
                if frame.program.instructions[frame.pc].arg & 3 >= 2:  # suspended in `yield from`: redo its SEND
                    frame.stack.append(Thrown(error))
                    frame.pc, thrown = frame.pc - 2, None

    def _run(self, frame: Frame, error: BaseException | None = None) -> Exit:
        """Run until the frame returns or yields. With `error`, start by raising it."""
        instructions = frame.program.instructions
        again = False
        self.frames.append(frame)
        try:
            while True:
                if error is not None:
                    self._unwind(frame, error, again)
                    error = None
                try:
                    signal = None
                    while signal is None:
                        step = instructions[frame.pc]
                        frame.pc += 1
                        signal = step.run(self, frame, step)
                except BaseException as raised:
                    error, again = raised, False
                    continue
                if type(signal) is not Reraise:
                    return signal
                error, again = signal.error, True
        finally:
            self.frames.pop()
            error = signal = None  # a traceback must not keep its own exception alive

    def _unwind(self, frame: Frame, error: BaseException, again: bool) -> None:
        """Jump to the handler of the current instruction, or leave the frame."""
        exceptions.blame(error, self.caller(), again=again)
        handler = frame.program.instructions[frame.pc - 1].handler
        if handler is None:
            context = error.__context__
            try:
                raise error
            finally:
                error.__context__ = context
                del error
        del frame.stack[handler.depth :]
        frame.stack += [frame.pc, error] if handler.pushes_position else [error]
        frame.pc = handler.target
