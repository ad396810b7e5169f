"""Finds the variables of a frame that the rest of its code may still read."""

from __future__ import annotations

import dis
import weakref
from types import CodeType

from jitcore.interpreter.frame import Frame
from jitcore.interpreter.instructions import DecodedCode, Instruction

_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
# Code that names one of these can read any variable, or keeps a tensor only so that its address stays valid.
_READS_ALL = frozenset(("locals", "vars", "dir", "eval", "exec", "data_ptr"))
_live: weakref.WeakKeyDictionary[DecodedCode, list[int]] = weakref.WeakKeyDictionary()


def live_slots(frame: Frame) -> int:
    """Return a mask with a bit for each slot that a suspended frame may read, even if an exception resumes it."""
    code = frame.code
    if code not in _live:
        _live[code] = _analyse(code, frame.function.__code__)
    live, handler = _live[code], frame.pc and code.instructions[frame.pc - 1].handler
    return live[frame.pc] | (live[handler.target] if handler else 0)


def _analyse(code: DecodedCode, source: CodeType) -> list[int]:
    """Return the mask of live slots before each instruction."""
    instructions = code.instructions
    if not _READS_ALL.isdisjoint(source.co_names):
        return [-1] * (len(instructions) + 1)
    always = sum(1 << slot for slot in code.cell_slots) | ("__class__" in code.variables)  # `super()` reads slot 0
    live, has_changed = [always] * (len(instructions) + 1), True
    while has_changed:
        has_changed = False
        for pc in reversed(range(len(instructions))):
            instr = instructions[pc]
            after = 0 if instr.name in _NEVER_FALL_THROUGH else live[pc + 1]
            if dis.opmap[instr.name] in dis.hasjrel:
                after |= live[instr.value]
            reads, writes = slots_accessed(instr)
            before = always | reads | (after & ~writes) | (live[instr.handler.target] if instr.handler else 0)
            has_changed |= before != live[pc]
            live[pc] = before
    return live


def slots_accessed(instr: Instruction) -> tuple[int, int]:
    """Return the masks of the slots that an instruction reads and of those that it overwrites."""
    if "FAST" not in instr.name:
        return 0, 0
    slots = (1 << (instr.arg >> 4), 1 << (instr.arg & 15)) if instr.name.count("FAST") == 2 else (1 << instr.arg,)
    reads = writes = 0
    for verb, slot in zip(instr.name.replace("_BORROW", "").split("_")[::2], slots):
        if verb == "LOAD":
            reads |= slot & ~writes
        else:
            writes |= slot
    return reads, writes
