"""The methods through which instructions act on objects. A subclass overrides them to watch a program."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from jitcore.interpreter import exceptions
from jitcore.interpreter.frame import MISSING, Frame


def has_flag(cls: type, flag: int) -> bool:
    """Return whether a bit is set in a type's flags."""
    return bool(cls.__flags__ & flag)


class Hooks:
    """The part of an interpreter that instructions use. `Interpreter` completes it with the evaluation loop."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []  # the interpreted calls that are running, outermost first

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call for the program. An operator arrives here as a call of its builtin or `operator` function."""
        raise NotImplementedError

    def interpret(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], names: Any = None
    ) -> Any:
        """Run a Python function instruction by instruction. For a class body, `names` is the class's namespace."""
        raise NotImplementedError

    def class_attribute(self, cls: type, name: str) -> Any:
        """Return the attribute `name` of the first class in the MRO that defines it, unbound, or MISSING."""
        return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)

    def has_flag(self, cls: type, flag: int) -> bool:
        """Return whether a bit is set in a type's flags. This is a hook because `abc` can change the flags."""
        return has_flag(cls, flag)

    def read_variable(self, namespace: dict[str, Any], name: str) -> Any:
        """Return an entry of a namespace such as the globals or the builtins, or MISSING."""
        return dict.get(namespace, name, MISSING)

    def read_cell(self, cell: CellType) -> Any:
        """Return the contents of a closure's cell, or MISSING if the cell is empty."""
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    def write_cell(self, cell: CellType, value: Any) -> None:
        """Store a value in a closure's cell. MISSING empties the cell."""
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    def read_items(self, container: Any) -> Any:
        """Return a builtin container from the stack, whose items an instruction is about to use without a call."""
        return container

    def entered(self, frame: Frame) -> None:
        """Observe a new frame, before it is added to `frames`. By default this does nothing."""

    def assigned(self, frame: Frame, name: str, value: Any) -> None:
        """Observe the assignment of a value to a local variable. By default this does nothing."""

    def raised(self, error: BaseException) -> None:
        """Observe an exception that has reached a frame, before the frame handles it. By default this does nothing."""

    # The remaining methods are helpers that are built on the hooks above.

    def special(self, obj: Any, name: str) -> Any:
        """Return a special method, looked up on the type and bound to `obj`, or MISSING."""
        found = self.class_attribute(type(obj), name)
        if obj is None and callable(found):  # `__get__` takes None to mean that there is no instance
            return partial(found, None)
        return found if found is MISSING else self.bind_descriptor(found, obj, type(obj))

    def bind_descriptor(self, found: Any, obj: Any, owner: type) -> Any:
        """Return the result of the `__get__` of the class attribute `found`, or `found` itself if it has none."""
        getter = self.class_attribute(type(found), "__get__")
        return found if getter is MISSING else self.call(getter, found, obj, owner)

    def truth(self, value: Any) -> bool:
        return self.call(operator.truth, value)

    def caller(self, depth: int = 0) -> Callable[..., Any]:
        """Return a function that makes calls as if from the current line of an interpreted frame.

        `depth` counts frames outwards from the innermost. Warnings and tracebacks then name the program's line.
        """
        if not self.frames:
            return operator.call
        frame = self.frames[max(len(self.frames) - 1 - depth, 0)]
        source = frame.function.__code__
        return exceptions.caller_at(source.co_filename, frame.line, source.co_name, frame.globals)
