"""The instructions that can be recorded only on objects which the same segment has made."""

from __future__ import annotations

import gc
import weakref
from types import CellType, FunctionType, GeneratorType
from typing import Any

import torch

from jitcore.frontend import iterators, kinds
from jitcore.frontend.lookasides.python import stand_ins
from jitcore.interpreter import Frame
from jitcore.interpreter.instructions import Instruction
from jitcore.interpreter.liveness import slots_accessed

# These look into exception groups without guards.
_ON_GROUPS = frozenset(("CHECK_EG_MATCH", "PREP_RERAISE_STAR", "INTRINSIC_PREP_RERAISE_STAR"))
_CELL_CONTENTS = vars(CellType)["cell_contents"]
_MAX_WRAPPERS = 6


def has_finalizer(obj: Any, depth: int = 0) -> bool:
    """Return whether freeing an object can be noticed, as it can for a file or a suspended generator."""
    if kinds.is_tensor(obj):
        return any(type(ref) is weakref.ref and ref.__callback__ is None for ref in weakref.getweakrefs(obj))
    if kinds.is_singleton(obj) or kinds.is_a(obj, (torch.nn.Module, FunctionType)):
        return False
    if type(obj) is GeneratorType:
        return obj.gi_suspended
    if any("__del__" in vars(cls) for cls in type(obj).__mro__):
        return True
    if any(type(ref) is weakref.ref for ref in weakref.getweakrefs(obj)):
        return True
    if stand_ins.is_stand_in(obj):
        return has_finalizer(obj.value, depth + 1)
    # An iterator such as `enumerate` or `zip` may be all that holds a generator.
    wraps = kinds.is_builtin_type(type(obj)) and hasattr(type(obj), "__next__") and type(obj) not in iterators.LEAVES
    if (wraps or (depth and type(obj) is tuple)) and depth < _MAX_WRAPPERS:
        return any(has_finalizer(inner, depth + 1) for inner in gc.get_referents(obj))
    return False


def unrecordable(frame: Frame, instr: Instruction, *, is_outermost: bool) -> str | None:
    """Return why the next instruction of a frame has to be a boundary in a segment that is not the first, if it has."""
    name, dropped = instr.name, list[Any]()
    if name == "YIELD_VALUE":
        return "it yields"
    if name in _ON_GROUPS or instr.text in _ON_GROUPS:
        return "it handles an exception group"
    if name in ("POP_TOP", "POP_ITER"):
        dropped = frame.stack[-1:]
    elif name in ("STORE_DEREF", "DELETE_DEREF"):
        dropped = [kinds.slot_value(_CELL_CONTENTS, list.__getitem__(frame.slots, instr.arg))]
    elif name.startswith("RETURN_") and not is_outermost:
        dropped = list.copy(frame.slots)
    elif overwritten := slots_accessed(instr)[1]:
        dropped = [value for slot, value in enumerate(list.copy(frame.slots)) if overwritten >> slot & 1]
    # A hit would free it only in the epilogue, after effects that come later in the program.
    return "it drops an object that has a finalizer" if any(map(has_finalizer, dropped)) else None
