"""The state of one call of an interpreted function, and the signals by which instructions leave it."""

from __future__ import annotations

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

from jitcore.interpreter.instructions import DecodedCode


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


# Stands for the absence of a value: an unbound variable, a missing key, or CPython's NULL on the stack.
MISSING: Any = _Missing()


class Exit(NamedTuple):
    """The signal by which an instruction returns or yields a value."""

    value: Any
    returned: bool  # False for a yield


class Reraise(NamedTuple):
    """The signal by which an instruction raises an exception again, leaving its traceback and context as they are."""

    error: BaseException


class Thrown(NamedTuple):
    """A stand-in for the sent value when an exception is thrown into a generator that is suspended in `yield from`."""

    error: BaseException


class Suspended(BaseException):
    """The exception that leaves the evaluation loop between two instructions. No handler of the program sees it."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames  # the calls that were running, outermost first, which can be resumed


class Frame:
    """The variables, value stack and position of one call of an interpreted function."""

    __slots__ = (
        "builtins", "code", "driver", "function", "globals", "handled", "keywords", "names", "pc", "site", "slots",
        "stack",
    )  # fmt: skip

    def __init__(self, function: FunctionType, code: DecodedCode, slots: list[Any]) -> None:
        self.function = function
        self.code = code
        self.globals = function.__globals__
        self.builtins: dict[str, Any] = getattr(function, "__builtins__")  # noqa: B009  (mypy does not always know it)
        self.slots = slots
        self.stack: list[Any] = []
        self.pc = 0  # the index of the next instruction
        self.keywords: tuple[str, ...] = ()  # the keyword names for the next CALL, before Python 3.13
        self.handled: BaseException | None = None  # the exception that this frame is handling
        self.names: Any = None  # the namespace of a class body
        self.site: Any = None  # what a subclass of the interpreter knows about a frame that it can suspend
        # If set, this runs a generator's frame in place of the interpreter that made it. It takes an error to raise.
        self.driver: Callable[[Frame, BaseException | None], Exit] | None = None

    @property
    def line(self) -> int:
        """Return the source line of the instruction that is running."""
        return self.code.instructions[max(self.pc - 1, 0)].line

    def pop_many(self, count: int) -> list[Any]:
        """Remove the top `count` values from the stack, and return them with the deepest first."""
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def cell(self, slot: int) -> CellType | None:
        """Return the cell in a slot, or None if the slot's variable does not live in a cell."""
        value = self.slots[slot]
        return value if slot in self.code.cell_slots and type(value) is CellType else None

    def may_catch(self, ignores_errors: Callable[[Any], bool]) -> bool:
        """Return whether an exception raised now would reach an `except`, a `finally` or an `__exit__` of this frame.

        An `__exit__` does not count if `ignores_errors` is true of that bound method.
        """
        for handler, is_with in self.code.enclosing_blocks(self.pc - 1):
            if not (is_with and ignores_errors(self.stack[handler.depth - 1])):
                return True
        return False
