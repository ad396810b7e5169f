"""The state of one activation of a function."""

from __future__ import annotations

from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jitcore.interpreter.code import DecodedCode


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


# No value: an unbound variable, an absent key, CPython's NULL on the stack.
MISSING: Any = _Missing()


class Exit(NamedTuple):
    """How an instruction leaves its frame."""

    value: Any
    returned: bool  # or else yielded


class Reraise(NamedTuple):
    """Unwind with an exception whose traceback and context are already right."""

    error: BaseException


class Thrown(NamedTuple):
    """Stands in for the value sent to a delegating generator when an exception is thrown into it."""

    error: BaseException


class Frame:
    __slots__ = ("builtins", "function", "globals", "handled", "keywords", "names", "pc", "program", "slots", "stack")

    def __init__(self, function: FunctionType, program: DecodedCode, arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.program = program
        self.globals = function.__globals__
        self.builtins: dict[str, Any] = function.__builtins__
        self.slots = [*arguments, *[MISSING] * (len(program.variables) - len(arguments))]
        self.stack: list[Any] = []
        self.pc = 0  # the next instruction
        self.keywords: tuple[str, ...] = ()
        self.handled: BaseException | None = None
        self.names: Any = None  # the namespace of a class body

    @property
    def line(self) -> int:
        return self.program.instructions[max(self.pc - 1, 0)].line

    def pop_many(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def cell(self, slot: int) -> CellType | None:
        """The cell in a slot, if its variable lives in one."""
        value = self.slots[slot]
        return value if slot in self.program.cell_slots and type(value) is CellType else None

    def may_catch(self) -> bool:
        """Whether an exception raised now would reach an `except` or `finally` clause of this frame."""
        instructions = self.program.instructions
        handler = instructions[self.pc - 1].handler
        while handler is not None:
            first, second = (step.name for step in (instructions[handler.target : handler.target + 2] * 2)[:2])
            if first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START":
                return True
            handler = instructions[handler.target].handler
        return False
