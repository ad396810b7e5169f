"""Code objects decoded for the interpreter."""

from __future__ import annotations

import dis
import inspect
import sys
import weakref
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from jitcore.interpreter.versions import INTRINSICS, OPCODES

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_position: bool


class Instruction(NamedTuple):
    run: Any
    name: str
    arg: int
    value: Any  # what `arg` stands for; for a jump, the index of its target
    text: str
    line: int
    handler: Handler | None


class DecodedCode:
    """A code object's instructions, with jumps and exception handlers resolved to indices."""

    def __init__(self, code: CodeType) -> None:
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.variables = (*code.co_varnames, *cells, *code.co_freevars)
        self.first_free = len(self.variables) - len(code.co_freevars)
        self.cell_slots = {
            i for i, name in enumerate(self.variables) if i >= self.first_free or name in code.co_cellvars
        }
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        bytecode = dis.Bytecode(code)
        raw = list(bytecode)
        index = {step.offset: i for i, step in enumerate(raw)}
        handlers = {
            offset: Handler(index[entry.target], entry.depth, entry.lasti)
            for entry in bytecode.exception_entries  # type: ignore[attr-defined]
            for offset in range(entry.start, entry.end, 2)
        }
        self.instructions: list[Instruction] = []
        line = code.co_firstlineno
        for step in raw:
            line = (step.positions and step.positions.lineno) or line
            value = index[step.argval] if step.opcode in dis.hasjrel else step.argval
            run, handler = OPCODES.get(step.opname), handlers.get(step.offset)
            self.instructions.append(Instruction(run, step.opname, step.arg or 0, value, step.argrepr, line, handler))
        unknown = [i.name for i in self.instructions if i.run is None]
        unknown += [i.text for i in self.instructions if i.name.startswith("CALL_INTR") and i.text not in INTRINSICS]
        self.problem = "async code" if code.co_flags & _ASYNC else f"the instruction {unknown[0]}" if unknown else None


# By identity, since code objects from different files can be equal.
_programs: dict[int, DecodedCode] = {}


def decode(code: CodeType) -> DecodedCode:
    if id(code) not in _programs:
        _programs[id(code)] = DecodedCode(code)
        weakref.finalize(code, _programs.pop, id(code), None).atexit = False
    return _programs[id(code)]


def unsupported(function: FunctionType) -> str | None:
    """What keeps the interpreter from running a function, if anything."""
    if not OPCODES:
        return f"the bytecode of Python {sys.version_info.major}.{sys.version_info.minor}"
    return decode(function.__code__).problem


@cache
def _binder(names: tuple[str, ...], positional_only: int, positional: int, star: bool, star_star: bool) -> CodeType:
    """Code with the given signature that returns its arguments."""
    slots = [f"a{i}" for i in range(len(names))]
    named = len(names) - star - star_star
    parameters = slots[:positional]
    if positional_only:
        parameters.insert(positional_only, "/")
    if star or named > positional:
        parameters.append(f"*{slots[named]}" if star else "*")
    parameters += slots[positional:named] + [f"**{slot}" for slot in slots[-1:] if star_star]
    binder: Callable[..., Any] = eval(f"lambda {', '.join(parameters)}: ({''.join(f'{s}, ' for s in slots)})")
    return binder.__code__.replace(co_varnames=names)


def bind(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The values of a function's parameters. CPython does the work, so that its errors are the real ones."""
    code = function.__code__
    star, star_star = bool(code.co_flags & inspect.CO_VARARGS), bool(code.co_flags & inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + star + star_star
    if len(args) == count == code.co_argcount and not kwargs:
        return args
    stub = _binder(code.co_varnames[:count], code.co_posonlyargcount, code.co_argcount, star, star_star)
    binder = FunctionType(stub, {}, function.__name__, function.__defaults__)
    binder.__kwdefaults__, binder.__qualname__ = function.__kwdefaults__, function.__qualname__
    return binder(*args, **kwargs)
