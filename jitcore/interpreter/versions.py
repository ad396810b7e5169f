"""The table of instructions for each version of Python. Each table is written as changes to the previous one."""

from __future__ import annotations

import dis
import importlib
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from jitcore.interpreter import exceptions
from jitcore.interpreter import opcodes as ops
from jitcore.interpreter.frame import MISSING, Exit, Frame
from jitcore.interpreter.hooks import Hooks
from jitcore.interpreter.instructions import Instruction
from jitcore.interpreter.opcodes import Opcode, applying, consuming, nothing, opcode, pushing

# The attribute of a new function that each flag of MAKE_FUNCTION or SET_FUNCTION_ATTRIBUTE stands for.
_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 8: "__closure__", 16: "__annotate__"}


def _function(vm: Hooks, frame: Frame, code: Any, parts: dict[str, Any]) -> FunctionType:
    """Return a new function for a code object, with the attributes in `parts`."""
    parts = {name: vm.read_items(part) if type(part) is tuple else part for name, part in parts.items()}
    function = FunctionType(code, frame.globals, closure=parts.pop("__closure__", None))
    for name, part in parts.items():
        setattr(function, name, dict(zip(part[::2], part[1::2])) if name == "__annotations__" else part)
    return function


def _load_attribute(vm: Hooks, frame: Frame, instr: Instruction, obj: Any, method: int) -> None:
    """Push an attribute of `obj`. If `method` is set, it is about to be called and so takes two stack slots."""
    value = vm.call(getattr, obj, instr.value)
    frame.stack += [MISSING, value] if method else [value]


def _converted(vm: Hooks, conversion: int, value: Any) -> Any:
    """Apply the `!s`, `!r` or `!a` conversion of an f-string's field, if it has one."""
    return vm.call(ops.CONVERSIONS[conversion], value) if conversion else value


# Python 3.11

PY311: dict[str, Opcode] = {
    **ops.COMMON,
    **{f"POP_JUMP_{way}_IF_{test}": run for way in ("FORWARD", "BACKWARD") for test, run in ops.BRANCHES.items()},
    "PRECALL": nothing,
    "UNARY_POSITIVE": applying(operator.pos),
    "LIST_TO_TUPLE": pushing(1, lambda vm, instr, items: tuple(vm.read_items(items))),
    "PREP_RERAISE_STAR": pushing(2, lambda vm, instr, *operands: exceptions.merge_group(*operands)),
    "LOAD_ATTR": lambda vm, frame, instr: _load_attribute(vm, frame, instr, frame.stack.pop(), False),
    "LOAD_METHOD": lambda vm, frame, instr: _load_attribute(vm, frame, instr, frame.stack.pop(), True),
    "LOAD_CLASSDEREF": lambda vm, frame, instr: ops.load_from(vm, frame, instr, frame.names, ops.load_cell),
}


@opcode("KW_NAMES", table=PY311)
def _keywords(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.keywords = frame.function.__code__.co_consts[instr.arg]


@opcode("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP", table=PY311)
def _short_circuit(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    if vm.truth(frame.stack[-1]) == ("TRUE" in instr.name):
        frame.pc = instr.value
    else:
        frame.stack.pop()


@opcode("FOR_ITER", table=PY311)
def _for_iter_and_clean_up(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    if ops.for_iter(vm, frame, instr):
        del frame.stack[-2:]


@opcode("SEND", table=PY311)
def _send_and_clean_up(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    if ops.send(vm, frame, instr):
        del frame.stack[-2]


@opcode("MAKE_FUNCTION", table=PY311)
def _make_function(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    code = frame.stack.pop()
    names = [name for flag, name in _FUNCTION_PARTS.items() if instr.arg & flag]
    frame.stack.append(_function(vm, frame, code, dict(zip(names, frame.pop_many(len(names))))))


@opcode("FORMAT_VALUE", table=PY311)
def _format_value(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    spec = frame.stack.pop() if instr.arg & 4 else ""
    frame.stack.append(vm.call(format, _converted(vm, instr.arg & 3, frame.stack.pop()), spec))


# Python 3.12

# The functions that CALL_INTRINSIC_1 and CALL_INTRINSIC_2 can call, by the names that `dis` gives them.
INTRINSICS: dict[str, Callable[..., Any]] = {
    "INTRINSIC_UNARY_POSITIVE": lambda vm, value: vm.call(operator.pos, value),
    "INTRINSIC_LIST_TO_TUPLE": lambda vm, items: tuple(vm.read_items(items)),
    "INTRINSIC_STOPITERATION_ERROR": lambda vm, error: error,  # the real generator around the frame converts it
    "INTRINSIC_PREP_RERAISE_STAR": lambda vm, *operands: exceptions.merge_group(*operands),
}


def _native_intrinsic(stub: Any, placeholder: str, number: int) -> Callable[..., Any]:
    """Return an implementation that has CPython run the intrinsic `number`, which Python code cannot call directly.

    It is a copy of the function `stub`, in whose bytecode the instruction `placeholder` is replaced with the intrinsic.
    """
    code, count = bytearray(stub.__code__.co_code), stub.__code__.co_argcount
    at = next(instr.offset for instr in dis.get_instructions(stub) if instr.opname == placeholder)
    code[at : at + 2] = dis.opmap[f"CALL_INTRINSIC_{count}"], number
    run = FunctionType(stub.__code__.replace(co_code=bytes(code)), {})
    return lambda vm, *operands: run(*operands)


# The intrinsics for type parameters and `type` statements can run natively, since they only make new objects and run
# none of the program's code.
for _count, _stub, _placeholder in ((1, lambda a: -a, "UNARY_NEGATIVE"), (2, lambda a, b: a is b, "IS_OP")):
    for _number, _name in enumerate(getattr(dis, f"_intrinsic_{_count}_descs", ())):
        if any(word in _name for word in ("TYPE", "PARAMSPEC", "GENERIC")):
            INTRINSICS[_name] = _native_intrinsic(_stub, _placeholder, _number)


def _discarding(run: Opcode) -> Opcode:
    """Return an opcode that runs `run` and drops its result, which the evaluation loop would take for a signal."""

    def discard(vm: Hooks, frame: Frame, instr: Instruction) -> None:
        run(vm, frame, instr)

    return discard


PY312: dict[str, Opcode] = {
    **PY311,
    **{f"POP_JUMP_IF_{test}": run for test, run in ops.BRANCHES.items()},
    "FOR_ITER": _discarding(ops.for_iter),
    "END_FOR": consuming(2, lambda vm, instr, iterator, item: None),
    "SEND": _discarding(ops.send),
    "END_SEND": pushing(2, lambda vm, instr, receiver, value: value),
    "CLEANUP_THROW": ops.COMMON["RERAISE"],  # SEND has already taken any StopIteration
    "RETURN_CONST": lambda vm, frame, instr: Exit(instr.value, True),
    "LOAD_FAST_CHECK": ops.COMMON["LOAD_FAST"],
    "LOAD_ATTR": lambda vm, frame, instr: _load_attribute(vm, frame, instr, frame.stack.pop(), instr.arg & 1),
    "LOAD_LOCALS": lambda vm, frame, instr: frame.stack.append(frame.names),
    "LOAD_FROM_DICT_OR_DEREF": lambda vm, frame, instr: ops.load_from(
        vm, frame, instr, frame.stack.pop(), ops.load_cell
    ),
    "LOAD_FROM_DICT_OR_GLOBALS": lambda vm, frame, instr: ops.load_from(
        vm, frame, instr, frame.stack.pop(), ops.load_global
    ),
    "BINARY_SLICE": pushing(3, lambda vm, instr, container, *ends: vm.call(operator.getitem, container, slice(*ends))),
    "STORE_SLICE": consuming(
        4, lambda vm, instr, new, container, *ends: vm.call(operator.setitem, container, slice(*ends), new)
    ),
    "CALL_INTRINSIC_1": pushing(1, lambda vm, instr, value: INTRINSICS[instr.text](vm, value)),
    "CALL_INTRINSIC_2": pushing(2, lambda vm, instr, *values: INTRINSICS[instr.text](vm, *values)),
}


@opcode("LOAD_FAST_AND_CLEAR", table=PY312)
def _take_variable(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.stack.append(frame.slots[instr.arg])
    frame.slots[instr.arg] = MISSING


@opcode("LOAD_SUPER_ATTR", table=PY312)
def _load_super_attribute(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    fn, *args = frame.pop_many(3)
    _load_attribute(
        vm, frame, instr, vm.call(fn, *args) if instr.arg & 2 or fn is super else vm.call(fn), instr.arg & 1
    )


# Python 3.13

PY313: dict[str, Opcode] = {
    **PY312,
    "END_FOR": ops.pop,
    "TO_BOOL": pushing(1, lambda vm, instr, value: vm.truth(value)),
    "CALL_KW": lambda vm, frame, instr: ops.call(vm, frame, instr.arg, frame.stack.pop()),
    "CONVERT_VALUE": pushing(1, lambda vm, instr, value: _converted(vm, instr.arg, value)),
    "FORMAT_SIMPLE": pushing(1, lambda vm, instr, value: vm.call(format, value, "")),
    "FORMAT_WITH_SPEC": applying(format, 2),
}


@opcode("LOAD_GLOBAL", table=PY313)
def _load_global_before_null(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    """Push a global, and then NULL if asked. In Python 3.14, that NULL may be the absent keywords of `f(*GLOBAL)`."""
    ops.load_global(vm, frame, instr)
    if instr.arg & 1:
        frame.stack.append(MISSING)


@opcode("MAKE_FUNCTION", table=PY313)
def _make_function_from_parts(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    # A closure cannot be set afterwards, so this also consumes the instructions that set the function's attributes.
    code, parts = frame.stack.pop(), {}
    while (following := frame.code.instructions[frame.pc]).name == "SET_FUNCTION_ATTRIBUTE":
        parts[_FUNCTION_PARTS[following.arg]] = frame.stack.pop()
        frame.pc += 1
    frame.stack.append(_function(vm, frame, code, parts))


PY313["SET_FUNCTION_ATTRIBUTE"] = nothing


@opcode("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST", table=PY313)
def _two_variables(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    """Run two fused loads or stores of local variables, whose slots are the two halves of the argument."""
    first, second = instr.arg >> 4, instr.arg & 15
    if instr.name.startswith("LOAD"):
        ops.load_fast(frame, first)
    else:
        ops.store_fast(vm, frame, first)
    if instr.name.endswith("STORE_FAST"):
        ops.store_fast(vm, frame, second)
    else:
        ops.load_fast(frame, second)


# Python 3.14

_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)

PY314: dict[str, Opcode] = {
    **PY313,
    "NOT_TAKEN": nothing,
    "POP_ITER": ops.pop,
    "LOAD_SMALL_INT": pushing(0, lambda vm, instr: instr.arg),
    "LOAD_COMMON_CONSTANT": pushing(0, lambda vm, instr: _COMMON_CONSTANTS[instr.arg]),
    "LOAD_FAST_BORROW": ops.COMMON["LOAD_FAST"],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _two_variables,
    "CALL_FUNCTION_EX": lambda vm, frame, instr: ops.call_unpacked(vm, frame, frame.stack.pop()),
}


@opcode("LOAD_SPECIAL", table=PY314)
def _load_special(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.stack += [MISSING, ops.context_method(vm, frame.stack.pop(), instr.text)]


@opcode("BUILD_INTERPOLATION", table=PY314)
def _build_interpolation(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    spec = frame.stack.pop() if instr.arg & 1 else ""
    cls = importlib.import_module("string.templatelib").Interpolation
    frame.stack.append(vm.call(cls, *frame.pop_many(2), (None, "s", "r", "a")[instr.arg >> 2], spec))


@opcode("BUILD_TEMPLATE", table=PY314)
def _build_template(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    strings, fields = map(vm.read_items, frame.pop_many(2))
    parts = [part for pair in zip(strings, fields) for part in pair]
    frame.stack.append(vm.call(importlib.import_module("string.templatelib").Template, *parts, strings[-1]))


# The table for the running version of Python. It is empty on an unsupported version, where every call runs in eager.
OPCODES = {(3, 11): PY311, (3, 12): PY312, (3, 13): PY313, (3, 14): PY314}.get(sys.version_info[:2], {})
