"""A table of instructions for each version of Python, each written as its changes to the one before."""

from __future__ import annotations

import dis
import importlib
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from jitcore.interpreter import exceptions
from jitcore.interpreter import opcodes as ops
from jitcore.interpreter.frame import MISSING, Exit, Frame
from jitcore.interpreter.opcodes import Opcode, applying, consuming, nothing, opcode, pushing

if TYPE_CHECKING:
    from jitcore.interpreter.code import Instruction as Step
    from jitcore.interpreter.machine import Interpreter as VM

_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 8: "__closure__", 16: "__annotate__"}


def _function(f: Frame, code: Any, parts: dict[str, Any]) -> FunctionType:
    function = FunctionType(code, f.globals, closure=parts.pop("__closure__", None))
    for name, part in parts.items():
        setattr(function, name, dict(zip(part[::2], part[1::2])) if name == "__annotations__" else part)
    return function


def _load_attribute(vm: VM, f: Frame, step: Step, obj: Any, method: int) -> None:
    value = vm.call(getattr, obj, step.value)
    f.stack += [MISSING, value] if method else [value]


def _converted(vm: VM, conversion: int, value: Any) -> Any:
    return vm.call(ops.CONVERSIONS[conversion], value) if conversion else value


# Python 3.11

PY311: dict[str, Opcode] = {
    **ops.COMMON,
    **{f"POP_JUMP_{way}_IF_{test}": run for way in ("FORWARD", "BACKWARD") for test, run in ops.BRANCHES.items()},
    "PRECALL": nothing,
    "UNARY_POSITIVE": applying(operator.pos),
    "LIST_TO_TUPLE": pushing(1, lambda vm, step, items: tuple(items)),
    "PREP_RERAISE_STAR": pushing(2, lambda vm, step, *operands: exceptions.merge_group(*operands)),
    "LOAD_ATTR": lambda vm, f, step: _load_attribute(vm, f, step, f.stack.pop(), False),
    "LOAD_METHOD": lambda vm, f, step: _load_attribute(vm, f, step, f.stack.pop(), True),
    "LOAD_CLASSDEREF": lambda vm, f, step: ops.load_from(vm, f, step, f.names, ops.load_cell),
}


@opcode("KW_NAMES", table=PY311)
def _keywords(vm: VM, f: Frame, step: Step) -> None:
    f.keywords = f.function.__code__.co_consts[step.arg]


@opcode("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP", table=PY311)
def _short_circuit(vm: VM, f: Frame, step: Step) -> None:
    if vm.truth(f.stack[-1]) == ("TRUE" in step.name):
        f.pc = step.value
    else:
        f.stack.pop()


@opcode("FOR_ITER", table=PY311)
def _for_iter_and_clean_up(vm: VM, f: Frame, step: Step) -> None:
    if ops.for_iter(vm, f, step):
        del f.stack[-2:]


@opcode("SEND", table=PY311)
def _send_and_clean_up(vm: VM, f: Frame, step: Step) -> None:
    if ops.send(vm, f, step):
        del f.stack[-2]


@opcode("MAKE_FUNCTION", table=PY311)
def _make_function(vm: VM, f: Frame, step: Step) -> None:
    code = f.stack.pop()
    names = [name for flag, name in _FUNCTION_PARTS.items() if step.arg & flag]
    f.stack.append(_function(f, code, dict(zip(names, f.pop_many(len(names))))))


@opcode("FORMAT_VALUE", table=PY311)
def _format_value(vm: VM, f: Frame, step: Step) -> None:
    spec = f.stack.pop() if step.arg & 4 else ""
    f.stack.append(vm.call(format, _converted(vm, step.arg & 3, f.stack.pop()), spec))


# Python 3.12

INTRINSICS: dict[str, Callable[..., Any]] = {
    "INTRINSIC_UNARY_POSITIVE": lambda vm, value: vm.call(operator.pos, value),
    "INTRINSIC_LIST_TO_TUPLE": lambda vm, items: tuple(items),
    "INTRINSIC_STOPITERATION_ERROR": lambda vm, error: error,  # the real generator around the frame converts it
    "INTRINSIC_PREP_RERAISE_STAR": lambda vm, *operands: exceptions.merge_group(*operands),
}


def _native_intrinsic(stub: Any, placeholder: str, number: int) -> Callable[..., Any]:
    """An intrinsic that Python has no name for, run by a function whose one operator is replaced with it."""
    code, count = bytearray(stub.__code__.co_code), stub.__code__.co_argcount
    at = next(step.offset for step in dis.get_instructions(stub) if step.opname == placeholder)
    code[at : at + 2] = dis.opmap[f"CALL_INTRINSIC_{count}"], number
    run = FunctionType(stub.__code__.replace(co_code=bytes(code)), {})
    return lambda vm, *operands: run(*operands)


# Type parameters and `type` statements only make new objects, and evaluate nothing of the program's.
for _count, _stub, _placeholder in ((1, lambda a: -a, "UNARY_NEGATIVE"), (2, lambda a, b: a is b, "IS_OP")):
    for _number, _name in enumerate(getattr(dis, f"_intrinsic_{_count}_descs", ())):
        if any(word in _name for word in ("TYPE", "PARAMSPEC", "GENERIC")):
            INTRINSICS[_name] = _native_intrinsic(_stub, _placeholder, _number)


def _discarding(run: Opcode) -> Opcode:
    def discard(vm: VM, f: Frame, step: Step) -> None:
        run(vm, f, step)

    return discard


PY312: dict[str, Opcode] = {
    **PY311,
    **{f"POP_JUMP_IF_{test}": run for test, run in ops.BRANCHES.items()},
    "FOR_ITER": _discarding(ops.for_iter),
    "END_FOR": consuming(2, lambda vm, step, iterator, item: None),
    "SEND": _discarding(ops.send),
    "END_SEND": pushing(2, lambda vm, step, receiver, value: value),
    "CLEANUP_THROW": ops.COMMON["RERAISE"],  # SEND has already taken any StopIteration
    "RETURN_CONST": lambda vm, f, step: Exit(step.value, True),
    "LOAD_FAST_CHECK": ops.COMMON["LOAD_FAST"],
    "LOAD_ATTR": lambda vm, f, step: _load_attribute(vm, f, step, f.stack.pop(), step.arg & 1),
    "LOAD_LOCALS": lambda vm, f, step: f.stack.append(f.names),
    "LOAD_FROM_DICT_OR_DEREF": lambda vm, f, step: ops.load_from(vm, f, step, f.stack.pop(), ops.load_cell),
    "LOAD_FROM_DICT_OR_GLOBALS": lambda vm, f, step: ops.load_from(vm, f, step, f.stack.pop(), ops.load_global),
    "BINARY_SLICE": pushing(3, lambda vm, step, box, *ends: vm.call(operator.getitem, box, slice(*ends))),
    "STORE_SLICE": consuming(4, lambda vm, step, new, box, *ends: vm.call(operator.setitem, box, slice(*ends), new)),
    "CALL_INTRINSIC_1": pushing(1, lambda vm, step, value: INTRINSICS[step.text](vm, value)),
    "CALL_INTRINSIC_2": pushing(2, lambda vm, step, *values: INTRINSICS[step.text](vm, *values)),
}


@opcode("LOAD_FAST_AND_CLEAR", table=PY312)
def _take_variable(vm: VM, f: Frame, step: Step) -> None:
    f.stack.append(f.slots[step.arg])
    f.slots[step.arg] = MISSING


@opcode("LOAD_SUPER_ATTR", table=PY312)
def _load_super_attribute(vm: VM, f: Frame, step: Step) -> None:
    fn, *args = f.pop_many(3)
    _load_attribute(vm, f, step, vm.call(fn, *args) if step.arg & 2 or fn is super else vm.call(fn), step.arg & 1)


# Python 3.13

PY313: dict[str, Opcode] = {
    **PY312,
    "END_FOR": ops.pop,
    "TO_BOOL": pushing(1, lambda vm, step, value: vm.truth(value)),
    "CALL_KW": lambda vm, f, step: ops.call(vm, f, step.arg, f.stack.pop()),
    "CONVERT_VALUE": pushing(1, lambda vm, step, value: _converted(vm, step.arg, value)),
    "FORMAT_SIMPLE": pushing(1, lambda vm, step, value: vm.call(format, value, "")),
    "FORMAT_WITH_SPEC": applying(format, 2),
}


@opcode("MAKE_FUNCTION", table=PY313)
def _make_function_from_parts(vm: VM, f: Frame, step: Step) -> None:
    # A closure cannot be set afterwards, so take the instructions that set the parts along with this one.
    code, parts = f.stack.pop(), {}
    while (following := f.program.instructions[f.pc]).name == "SET_FUNCTION_ATTRIBUTE":
        parts[_FUNCTION_PARTS[following.arg]] = f.stack.pop()
        f.pc += 1
    f.stack.append(_function(f, code, parts))


PY313["SET_FUNCTION_ATTRIBUTE"] = nothing


@opcode("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST", table=PY313)
def _two_variables(vm: VM, f: Frame, step: Step) -> None:
    for loads, slot in (
        (step.name.startswith("LOAD"), step.arg >> 4),
        (not step.name.endswith("STORE_FAST"), step.arg & 15),
    ):
        if loads:
            ops.load_fast(f, slot)
        else:
            ops.store_fast(vm, f, slot)


# Python 3.14

_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)

PY314: dict[str, Opcode] = {
    **PY313,
    "NOT_TAKEN": nothing,
    "POP_ITER": ops.pop,
    "LOAD_SMALL_INT": pushing(0, lambda vm, step: step.arg),
    "LOAD_COMMON_CONSTANT": pushing(0, lambda vm, step: _COMMON_CONSTANTS[step.arg]),
    "LOAD_FAST_BORROW": ops.COMMON["LOAD_FAST"],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _two_variables,
    "CALL_FUNCTION_EX": lambda vm, f, step: ops.call_unpacked(vm, f, f.stack.pop()),
}


@opcode("LOAD_SPECIAL", table=PY314)
def _load_special(vm: VM, f: Frame, step: Step) -> None:
    f.stack += [MISSING, ops.context_method(vm, f.stack.pop(), step.text)]


@opcode("BUILD_INTERPOLATION", table=PY314)
def _build_interpolation(vm: VM, f: Frame, step: Step) -> None:
    spec = f.stack.pop() if step.arg & 1 else ""
    cls = importlib.import_module("string.templatelib").Interpolation
    f.stack.append(vm.call(cls, *f.pop_many(2), (None, "s", "r", "a")[step.arg >> 2], spec))


@opcode("BUILD_TEMPLATE", table=PY314)
def _build_template(vm: VM, f: Frame, step: Step) -> None:
    strings, fields = f.pop_many(2)
    parts = [part for pair in zip(strings, fields) for part in pair]
    f.stack.append(vm.call(importlib.import_module("string.templatelib").Template, *parts, strings[-1]))


# Empty on any other version, whose functions then all run in eager.
OPCODES = {(3, 11): PY311, (3, 12): PY312, (3, 13): PY313, (3, 14): PY314}.get(sys.version_info[:2], {})
