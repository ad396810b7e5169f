"""The instructions that mean the same in every supported version of Python."""

from __future__ import annotations

import builtins
import itertools
import operator
import sys
from collections.abc import Callable
from types import CellType
from typing import TYPE_CHECKING, Any

from jitcore.interpreter import exceptions, patterns
from jitcore.interpreter.frame import MISSING, Exit, Frame, Reraise, Thrown

if TYPE_CHECKING:
    from jitcore.interpreter.code import Instruction as Step
    from jitcore.interpreter.machine import Interpreter as VM

Opcode = Callable[["VM", Frame, "Step"], Any]
COMMON: dict[str, Opcode] = {}

_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul",
    "<<": "lshift", ">>": "rshift", "&": "and", "|": "or", "^": "xor",
}  # fmt: skip
_BINARY = {
    **{symbol: getattr(operator, f"__{name}__") for symbol, name in _ARITHMETIC.items()},
    **{f"{symbol}=": getattr(operator, f"__i{name}__") for symbol, name in _ARITHMETIC.items()},
    "[]": operator.getitem,
}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
CONVERSIONS = (None, str, repr, ascii)


def opcode(*names: str, table: dict[str, Opcode] = COMMON) -> Callable[[Opcode], Opcode]:
    def register(run: Opcode) -> Opcode:
        table.update(dict.fromkeys(names, run))
        return run

    return register


def nothing(vm: VM, f: Frame, step: Step) -> None:
    pass


def pushing(count: int, compute: Callable[..., Any]) -> Opcode:
    """An instruction that replaces `count` values with `compute(vm, step, *values)`."""
    return lambda vm, f, step: f.stack.append(compute(vm, step, *f.pop_many(count)))


def consuming(count: int, act: Callable[..., Any]) -> Opcode:
    def run(vm: VM, f: Frame, step: Step) -> None:
        act(vm, step, *f.pop_many(count))

    return run


def applying(fn: Callable[..., Any], count: int = 1) -> Opcode:
    return pushing(count, lambda vm, step, *values: vm.call(fn, *values))


def building(make: Callable[..., Any], per_item: int = 1) -> Opcode:
    return lambda vm, f, step: f.stack.append(make(vm, f.pop_many(step.arg * per_item)))


def collecting(method: Callable[..., Any], count: int = 1) -> Opcode:
    """An instruction that adds to a container further down the stack."""

    def run(vm: VM, f: Frame, step: Step) -> None:
        values = f.pop_many(count)
        vm.call(method, f.stack[-step.arg], *values)

    return run


def branching(test: Callable[[VM, Any], bool]) -> Opcode:
    def run(vm: VM, f: Frame, step: Step) -> None:
        if test(vm, f.stack.pop()):
            f.pc = step.value

    return run


BRANCHES = {
    "TRUE": branching(lambda vm, value: vm.truth(value)),
    "FALSE": branching(lambda vm, value: not vm.truth(value)),
    "NONE": branching(lambda vm, value: value is None),
    "NOT_NONE": branching(lambda vm, value: value is not None),
}
pop = consuming(1, lambda vm, step, value: None)

COMMON |= dict.fromkeys(("NOP", "RESUME", "EXTENDED_ARG"), nothing)
COMMON |= {
    "POP_TOP": pop,
    "PUSH_NULL": pushing(0, lambda vm, step: MISSING),
    "LOAD_CONST": pushing(0, lambda vm, step: step.value),
    "LOAD_ASSERTION_ERROR": pushing(0, lambda vm, step: AssertionError),
    "LOAD_BUILD_CLASS": pushing(0, lambda vm, step: builtins.__build_class__),
    "RETURN_GENERATOR": pushing(0, lambda vm, step: None),
    "COPY": lambda vm, f, step: f.stack.append(f.stack[-step.arg]),
    "RETURN_VALUE": lambda vm, f, step: Exit(f.stack.pop(), True),
    "YIELD_VALUE": lambda vm, f, step: Exit(f.stack.pop(), False),
    "UNARY_NEGATIVE": applying(operator.neg),
    "UNARY_INVERT": applying(operator.invert),
    "UNARY_NOT": pushing(1, lambda vm, step, value: not vm.truth(value)),
    "BINARY_OP": pushing(2, lambda vm, step, a, b: vm.call(_BINARY[step.text], a, b)),
    "IS_OP": pushing(2, lambda vm, step, a, b: vm.call(operator.is_, a, b) != step.arg),
    "CONTAINS_OP": pushing(2, lambda vm, step, item, box: vm.call(operator.contains, box, item) != step.arg),
    "BINARY_SUBSCR": applying(operator.getitem, 2),
    "STORE_SUBSCR": consuming(3, lambda vm, step, value, box, key: vm.call(operator.setitem, box, key, value)),
    "DELETE_SUBSCR": consuming(2, lambda vm, step, box, key: vm.call(operator.delitem, box, key)),
    "STORE_ATTR": consuming(2, lambda vm, step, value, obj: vm.call(setattr, obj, step.value, value)),
    "DELETE_ATTR": consuming(1, lambda vm, step, obj: vm.call(delattr, obj, step.value)),
    "GET_ITER": applying(iter),
    "GET_YIELD_FROM_ITER": applying(iter),
    "GET_LEN": lambda vm, f, step: f.stack.append(vm.call(len, f.stack[-1])),
    "BUILD_TUPLE": building(lambda vm, items: tuple(items)),
    "BUILD_LIST": building(lambda vm, items: items),
    "BUILD_SET": building(lambda vm, items: vm.call(set, items)),
    "BUILD_MAP": building(lambda vm, flat: vm.call(dict, list(zip(flat[::2], flat[1::2]))), 2),
    "BUILD_SLICE": building(lambda vm, items: slice(*items)),
    "BUILD_STRING": building(lambda vm, items: vm.call(str.join, "", items)),
    "BUILD_CONST_KEY_MAP": lambda vm, f, step: f.stack.append(dict(zip(f.stack.pop(), f.pop_many(step.arg)))),
    "LIST_APPEND": collecting(list.append),
    "LIST_EXTEND": collecting(list.extend),
    "SET_ADD": collecting(set.add),
    "SET_UPDATE": collecting(set.update),
    "MAP_ADD": collecting(operator.setitem, 2),
    "MATCH_MAPPING": lambda vm, f, step: f.stack.append(vm.has_flag(type(f.stack[-1]), patterns.MAPPING)),
    "MATCH_SEQUENCE": lambda vm, f, step: f.stack.append(vm.has_flag(type(f.stack[-1]), patterns.SEQUENCE)),
    "MATCH_KEYS": lambda vm, f, step: f.stack.append(patterns.match_keys(vm, *f.stack[-2:])),
    "MATCH_CLASS": pushing(3, lambda vm, step, *operands: patterns.match_class(vm, step.arg, *operands)),
    "RERAISE": lambda vm, f, step: Reraise(f.stack.pop()),
}


@opcode("SWAP")
def _swap(vm: VM, f: Frame, step: Step) -> None:
    f.stack[-1], f.stack[-step.arg] = f.stack[-step.arg], f.stack[-1]


@opcode("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
def _jump(vm: VM, f: Frame, step: Step) -> None:
    f.pc = step.value


@opcode("COMPARE_OP")
def _compare(vm: VM, f: Frame, step: Step) -> None:
    result = vm.call(getattr(operator, _COMPARISONS[step.value]), *f.pop_many(2))
    f.stack.append(vm.truth(result) if step.text.startswith("bool") else result)


# Variables


def _bound(f: Frame, slot: int, value: Any) -> Any:
    if value is not MISSING:
        return value
    name, problem = f.program.variables[slot], "where it is not associated with a value"
    if slot >= f.program.first_free:
        raise NameError(f"cannot access free variable {name!r} {problem} in enclosing scope", name=name)
    raise UnboundLocalError(f"cannot access local variable {name!r} {problem}")


def load_fast(f: Frame, slot: int) -> None:
    f.stack.append(_bound(f, slot, f.slots[slot]))


def store_fast(vm: VM, f: Frame, slot: int) -> None:
    f.slots[slot] = value = f.stack.pop()
    vm.assigned(f, f.program.variables[slot], value)


COMMON |= dict.fromkeys(("LOAD_FAST", "LOAD_CLOSURE"), lambda vm, f, step: load_fast(f, step.arg))
COMMON["STORE_FAST"] = lambda vm, f, step: store_fast(vm, f, step.arg)


@opcode("DELETE_FAST")
def _delete_fast(vm: VM, f: Frame, step: Step) -> None:
    _bound(f, step.arg, f.slots[step.arg])
    f.slots[step.arg] = MISSING


@opcode("MAKE_CELL")
def _make_cell(vm: VM, f: Frame, step: Step) -> None:
    value = f.slots[step.arg]
    f.slots[step.arg] = CellType() if value is MISSING else CellType(value)


@opcode("COPY_FREE_VARS")
def _copy_free_variables(vm: VM, f: Frame, step: Step) -> None:
    f.slots[f.program.first_free :] = f.function.__closure__ or ()


@opcode("LOAD_DEREF")
def load_cell(vm: VM, f: Frame, step: Step) -> None:
    f.stack.append(_bound(f, step.arg, vm.read_cell(f.slots[step.arg])))


@opcode("STORE_DEREF")
def _store_cell(vm: VM, f: Frame, step: Step) -> None:
    vm.assigned(f, step.value, f.stack[-1])
    vm.write_cell(f.slots[step.arg], f.stack.pop())


@opcode("DELETE_DEREF")
def _delete_cell(vm: VM, f: Frame, step: Step) -> None:
    _bound(f, step.arg, vm.read_cell(f.slots[step.arg]))
    vm.write_cell(f.slots[step.arg], MISSING)


def _undefined(name: str) -> NameError:
    return NameError(f"name {name!r} is not defined", name=name)


def load_global(vm: VM, f: Frame, step: Step) -> None:
    value = vm.read_variable(f.globals, step.value)
    if value is MISSING and (value := vm.read_variable(f.builtins, step.value)) is MISSING:
        raise _undefined(step.value)
    f.stack.append(value)


@opcode("LOAD_GLOBAL")
def _load_global_callable(vm: VM, f: Frame, step: Step) -> None:
    if step.arg & 1:
        f.stack.append(MISSING)
    load_global(vm, f, step)


def load_from(vm: VM, f: Frame, step: Step, names: Any, otherwise: Opcode) -> None:
    try:
        f.stack.append(vm.call(operator.getitem, names, step.value))
        return
    except KeyError:
        pass
    otherwise(vm, f, step)


def _store_into(namespace: Callable[[Frame], Any]) -> Opcode:
    def run(vm: VM, f: Frame, step: Step) -> None:
        vm.call(operator.setitem, namespace(f), step.value, f.stack.pop())

    return run


def _delete_from(namespace: Callable[[Frame], Any]) -> Opcode:
    def run(vm: VM, f: Frame, step: Step) -> None:
        if not vm.call(operator.contains, namespace(f), step.value):
            raise _undefined(step.value)
        vm.call(operator.delitem, namespace(f), step.value)

    return run


COMMON |= {
    "LOAD_NAME": lambda vm, f, step: load_from(vm, f, step, f.names, load_global),
    "STORE_NAME": _store_into(lambda f: f.names),
    "DELETE_NAME": _delete_from(lambda f: f.names),
    "STORE_GLOBAL": _store_into(lambda f: f.globals),
    "DELETE_GLOBAL": _delete_from(lambda f: f.globals),
}


@opcode("SETUP_ANNOTATIONS")
def _setup_annotations(vm: VM, f: Frame, step: Step) -> None:
    if not vm.call(operator.contains, f.names, "__annotations__"):
        vm.call(operator.setitem, f.names, "__annotations__", {})


@opcode("IMPORT_NAME")
def _import_name(vm: VM, f: Frame, step: Step) -> None:
    level, wanted = f.pop_many(2)
    f.stack.append(vm.call(builtins.__import__, step.value, f.globals, None, wanted, level))


@opcode("IMPORT_FROM")
def _import_from(vm: VM, f: Frame, step: Step) -> None:
    module = f.stack[-1]
    value = vm.call(getattr, module, step.value, MISSING)
    if value is MISSING and (value := vm.read_variable(sys.modules, f"{module.__name__}.{step.value}")) is MISSING:
        where = getattr(module, "__file__", None) or "unknown location"
        raise ImportError(f"cannot import name {step.value!r} from {module.__name__!r} ({where})", name=module.__name__)
    f.stack.append(value)


# Calls. A callable takes two stack slots, of which one may be empty; which one differs between versions.


def call(vm: VM, f: Frame, count: int, keywords: tuple[str, ...]) -> None:
    kwargs = dict(zip(keywords, f.pop_many(len(keywords))))
    first, second, *args = f.pop_many(count - len(keywords) + 2)
    head = (second,) if first is MISSING else (first,) if second is MISSING else (first, second)
    f.stack.append(vm.call(*head, *args, **kwargs))


@opcode("CALL")
def _call(vm: VM, f: Frame, step: Step) -> None:
    keywords, f.keywords = f.keywords, ()
    call(vm, f, step.arg, keywords)


def call_unpacked(vm: VM, f: Frame, kwargs: Any) -> None:
    first, second, args = f.pop_many(3)
    keywords = {} if kwargs is MISSING else vm.call(dict, kwargs)
    f.stack.append(vm.call(second if first is MISSING else first, *vm.call(tuple, args), **keywords))


COMMON["CALL_FUNCTION_EX"] = lambda vm, f, step: call_unpacked(vm, f, f.stack.pop() if step.arg & 1 else MISSING)


@opcode("DICT_UPDATE", "DICT_MERGE")
def _merge(vm: VM, f: Frame, step: Step) -> None:
    other = f.stack.pop()
    if type(other) is not dict and not vm.call(hasattr, other, "keys"):
        raise TypeError(f"{type(other).__name__!r} object is not a mapping")
    target, entries = f.stack[-step.arg], vm.call(dict, other)
    if step.name == "DICT_MERGE" and (repeated := [key for key in entries if key in target]):
        raise TypeError(f"got multiple values for keyword argument {repeated[0]!r}")
    target.update(entries)


# Iteration


def _unpacking(vm: VM, value: Any) -> Any:
    if vm.class_attribute(type(value), "__iter__") is vm.class_attribute(type(value), "__getitem__") is MISSING:
        raise TypeError(f"cannot unpack non-iterable {type(value).__name__} object")
    return vm.call(iter, value)


@opcode("UNPACK_SEQUENCE")
def _unpack(vm: VM, f: Frame, step: Step) -> None:
    items = vm.call(list, vm.call(itertools.islice, _unpacking(vm, f.stack.pop()), step.arg + 1))
    if len(items) < step.arg:
        raise ValueError(f"not enough values to unpack (expected {step.arg}, got {len(items)})")
    if len(items) > step.arg:
        raise ValueError(f"too many values to unpack (expected {step.arg})")
    f.stack += reversed(items)


@opcode("UNPACK_EX")
def _unpack_starred(vm: VM, f: Frame, step: Step) -> None:
    items, before, after = vm.call(list, _unpacking(vm, f.stack.pop())), step.arg & 0xFF, step.arg >> 8
    if len(items) < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {len(items)})")
    end = len(items) - after
    f.stack += reversed([*items[:before], items[before:end], *items[end:]])


def for_iter(vm: VM, f: Frame, step: Step) -> bool:
    """Push the next item, or MISSING and jump. True if it jumped."""
    f.stack.append(vm.call(next, f.stack[-1], MISSING))
    if f.stack[-1] is MISSING:
        f.pc = step.value
    return f.stack[-1] is MISSING


def _delegate(vm: VM, receiver: Any, value: Any) -> Any:
    if type(value) is not Thrown:
        return vm.call(next, receiver) if value is None else vm.call(vm.call(getattr, receiver, "send"), value)
    closing = isinstance(value.error, GeneratorExit)
    method = vm.call(getattr, receiver, "close" if closing else "throw", None)
    if method is not None and not closing:
        return vm.call(method, value.error)
    if method is not None:
        vm.call(method)
    raise value.error


def send(vm: VM, f: Frame, step: Step) -> bool:
    """One round of `yield from`. True if the receiver finished."""
    try:
        f.stack[-1] = _delegate(vm, *f.stack[-2:])
    except StopIteration as stop:
        f.stack[-1], f.pc = stop.value, step.value
        return True
    return False


# Exceptions


def _instance(vm: VM, error: Any, role: str) -> Any:
    if isinstance(error, type) and issubclass(error, BaseException):
        error = vm.call(error)
    if not isinstance(error, BaseException):
        raise TypeError(f"{role} must derive from BaseException")
    return error


@opcode("RAISE_VARARGS")
def _raise(vm: VM, f: Frame, step: Step) -> Reraise:
    if not step.arg:
        if (current := vm.call(sys.exception)) is None:
            raise RuntimeError("No active exception to reraise")
        return Reraise(current)
    error, *cause = f.pop_many(step.arg)
    error = _instance(vm, error, "exceptions")
    if cause:
        raise error from None if cause[0] is None else _instance(vm, cause[0], "exception causes")
    raise error


@opcode("PUSH_EXC_INFO")
def _push_exception(vm: VM, f: Frame, step: Step) -> None:
    # A generator has exception state of its own, apart from its caller's.
    f.stack.insert(-1, f.handled if f.program.is_generator else sys.exception())
    f.handled = f.stack[-1]
    exceptions.set_handled(f.handled)


@opcode("POP_EXCEPT")
def _pop_exception(vm: VM, f: Frame, step: Step) -> None:
    f.handled = f.stack.pop()
    exceptions.set_handled(f.handled)


def _classes(vm: VM, expected: Any) -> Any:
    return vm.call(tuple, expected) if isinstance(expected, tuple) else expected


@opcode("CHECK_EXC_MATCH")
def _match_exception(vm: VM, f: Frame, step: Step) -> None:
    f.stack[-1] = exceptions.matches(f.stack[-2], _classes(vm, f.stack[-1]))


@opcode("CHECK_EG_MATCH")
def _match_group(vm: VM, f: Frame, step: Step) -> None:
    error, expected = f.pop_many(2)
    match, rest = exceptions.split_group(error, _classes(vm, expected))
    f.stack += [rest, match]
    if match is not None:
        exceptions.set_handled(match)


def context_method(vm: VM, manager: Any, name: str) -> Any:
    if (method := vm.special(manager, name)) is MISSING:
        raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
    return method


@opcode("BEFORE_WITH")
def _enter(vm: VM, f: Frame, step: Step) -> None:
    manager = f.stack.pop()
    enter, leave = context_method(vm, manager, "__enter__"), context_method(vm, manager, "__exit__")
    f.stack += [leave, vm.call(enter)]


@opcode("WITH_EXCEPT_START")
def _exit_with_exception(vm: VM, f: Frame, step: Step) -> None:
    error = f.stack[-1]
    f.stack.append(vm.call(f.stack[-4], type(error), error, error.__traceback__))
