"""The decoded form of a code object: its instructions, variables and exception handlers."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_MOVES = (
    "LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL", "PRECALL", "KW_NAMES", "RESUME", "NOP", "NOT_TAKEN",
    "EXTENDED_ARG", "JUMP_FORWARD", "JUMP_BACKWARD", "SWAP", "COPY", "BUILD_TUPLE", "BUILD_LIST",
)  # fmt: skip


class ExceptionHandler(NamedTuple):
    """An entry of a code object's exception table."""

    target: int  # the index of the handler's first instruction
    depth: int  # how many values stay on the stack when control jumps to the handler
    pushes_position: bool  # whether the position of the raising instruction is pushed before the exception


class Instruction(NamedTuple):
    """One bytecode instruction, with the function that executes it."""

    run: Any  # an `opcodes.Opcode`, or None if the instruction is unknown, in which case the code is never run
    name: str
    arg: int
    value: Any  # what `arg` stands for, such as a constant or a name; for a jump, the index of its target
    text: str  # how `dis` prints the argument
    line: int
    handler: ExceptionHandler | None


class DecodedCode:
    """A code object's instructions, with jumps and exception handlers resolved to indices.

    `opcodes` maps the name of each supported instruction to its implementation, and `intrinsics` holds the names of the
    supported intrinsic functions. `problem` says why the code cannot be interpreted, and is None if it can.
    """

    def __init__(self, code: CodeType, opcodes: Mapping[str, Callable[..., Any]], intrinsics: Collection[str]) -> None:
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.variables = (*code.co_varnames, *cells, *code.co_freevars)  # the name of each slot of a frame
        self.first_free = len(self.variables) - len(code.co_freevars)
        self.cell_slots = {
            slot for slot, name in enumerate(self.variables) if slot >= self.first_free or name in code.co_cellvars
        }
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        self.instructions = _decode_instructions(code, opcodes)
        # The indices of the instructions that make no call and read no object, but only move values or jump.
        self.moves = frozenset(pc for pc, instr in enumerate(self.instructions) if instr.name.startswith(_MOVES))
        self.problem = "async code" if code.co_flags & _ASYNC else _unknown_instruction(self.instructions, intrinsics)

    def enclosing_blocks(self, pc: int) -> Iterator[tuple[ExceptionHandler, bool]]:
        """Yield the handler of each `try` and `with` around an instruction, innermost first, and if it is a `with`.

        The `__exit__` method of a `with` block lies on the stack at `handler.depth - 1`.
        """
        instructions = self.instructions
        handler = instructions[pc].handler
        while handler is not None:
            # A clause and the exit of a `with` block both start with PUSH_EXC_INFO. Other handlers only clean up.
            if instructions[handler.target].name == "PUSH_EXC_INFO":
                yield handler, instructions[handler.target + 1].name == "WITH_EXCEPT_START"
            handler = instructions[handler.target].handler

    def outermost_clause(self, pc: int) -> int:
        """Return the depth of the stack in the outermost `except` or `finally` clause around an instruction, or 0.

        At that depth lies the exception that was being handled before the clause.
        """
        instructions, depth = self.instructions, 0
        handler = instructions[pc].handler
        while handler is not None:
            if [instr.name for instr in instructions[handler.target : handler.target + 2]] == ["COPY", "POP_EXCEPT"]:
                depth = handler.depth
            handler = instructions[handler.target].handler
        return depth

    def enters_block(self, pc: int) -> bool:
        """Return whether an instruction calls the `__enter__` of a `with` block, and so leaves `__exit__` behind."""
        before = self.instructions[pc - 1]
        return self.instructions[pc].name == "BEFORE_WITH" or (before.name, before.text) == (
            "LOAD_SPECIAL",
            "__enter__",
        )

    def entry_of(self, handler: ExceptionHandler) -> int:
        """Return the index of the instruction that enters the `with` block which has this handler."""
        return next(pc for pc, instr in enumerate(self.instructions) if instr.handler == handler) - 1


def _decode_instructions(code: CodeType, opcodes: Mapping[str, Callable[..., Any]]) -> list[Instruction]:
    bytecode = dis.Bytecode(code)
    originals = list(bytecode)
    index_at = {original.offset: index for index, original in enumerate(originals)}
    handlers = {
        offset: ExceptionHandler(index_at[entry.target], entry.depth, entry.lasti)
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    instructions = []
    line = code.co_firstlineno
    for original in originals:
        # An instruction that has no line of its own takes that of the one before.
        line = (original.positions and original.positions.lineno) or line
        value = index_at[original.argval] if original.opcode in dis.hasjrel else original.argval
        run, handler = opcodes.get(original.opname), handlers.get(original.offset)
        instructions.append(
            Instruction(run, original.opname, original.arg or 0, value, original.argrepr, line, handler)
        )
    return instructions


def _unknown_instruction(instructions: list[Instruction], intrinsics: Collection[str]) -> str | None:
    """Describe an instruction or intrinsic function that has no implementation, or return None if all have one."""
    unknown = [i.name for i in instructions if i.run is None]
    unknown += [i.text for i in instructions if i.name.startswith("CALL_INTRINSIC") and i.text not in intrinsics]
    return f"the instruction {unknown[0]}" if unknown else None
