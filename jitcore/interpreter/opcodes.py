"""The instructions that mean the same in every supported version of Python, and helpers for defining the others.

Each implementation follows the description of its instruction in the documentation of the `dis` module. Whatever could
run the program's code goes through `vm.call`, so that a subclass of the interpreter sees it.
"""

from __future__ import annotations

import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from jitcore.interpreter import exceptions, patterns
from jitcore.interpreter.frame import MISSING, Exit, Frame, Reraise, Thrown
from jitcore.interpreter.hooks import Hooks
from jitcore.interpreter.instructions import Instruction

# The implementation of an instruction. It returns None to go on to the next one, or else an `Exit` or a `Reraise`.
Opcode = Callable[[Hooks, Frame, Instruction], Any]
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
    """Return a decorator that registers a function in `table` as the implementation of these instructions."""

    def register(run: Opcode) -> Opcode:
        table.update(dict.fromkeys(names, run))
        return run

    return register


def nothing(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    pass


def pushing(count: int, compute: Callable[..., Any]) -> Opcode:
    """Return an opcode that replaces the top `count` values with `compute(vm, instr, *values)`."""
    return lambda vm, frame, instr: frame.stack.append(compute(vm, instr, *frame.pop_many(count)))


def consuming(count: int, act: Callable[..., Any]) -> Opcode:
    """Return an opcode that pops `count` values, calls `act(vm, instr, *values)` and pushes nothing."""

    def run(vm: Hooks, frame: Frame, instr: Instruction) -> None:
        act(vm, instr, *frame.pop_many(count))

    return run


def applying(fn: Callable[..., Any], count: int = 1) -> Opcode:
    """Return an opcode that replaces the top `count` values with the result of calling `fn` on them."""
    return pushing(count, lambda vm, instr, *values: vm.call(fn, *values))


def building(make: Callable[..., Any], per_item: int = 1) -> Opcode:
    """Return an opcode that replaces `instr.arg` items, each of `per_item` values, with `make(vm, values)`."""
    return lambda vm, frame, instr: frame.stack.append(make(vm, frame.pop_many(instr.arg * per_item)))


def collecting(method: Callable[..., Any], count: int = 1) -> Opcode:
    """Return an opcode that pops `count` values and adds them, by `method`, to a container lower on the stack."""

    def run(vm: Hooks, frame: Frame, instr: Instruction) -> None:
        values = frame.pop_many(count)
        vm.call(method, frame.stack[-instr.arg], *values)

    return run


def branching(test: Callable[[Hooks, Any], bool]) -> Opcode:
    """Return an opcode that pops a value, and jumps if `test(vm, value)` is true."""

    def run(vm: Hooks, frame: Frame, instr: Instruction) -> None:
        if test(vm, frame.stack.pop()):
            frame.pc = instr.value

    return run


BRANCHES = {
    "TRUE": branching(lambda vm, value: vm.truth(value)),
    "FALSE": branching(lambda vm, value: not vm.truth(value)),
    "NONE": branching(lambda vm, value: value is None),
    "NOT_NONE": branching(lambda vm, value: value is not None),
}
pop = consuming(1, lambda vm, instr, value: None)

COMMON |= dict.fromkeys(("NOP", "RESUME", "EXTENDED_ARG"), nothing)
COMMON |= {
    "POP_TOP": pop,
    "PUSH_NULL": lambda vm, frame, instr: frame.stack.append(MISSING),
    "LOAD_CONST": lambda vm, frame, instr: frame.stack.append(instr.value),
    "LOAD_ASSERTION_ERROR": pushing(0, lambda vm, instr: AssertionError),
    "LOAD_BUILD_CLASS": lambda vm, frame, instr: frame.stack.append(_builtin(vm, frame, "__build_class__")),
    "RETURN_GENERATOR": pushing(0, lambda vm, instr: None),
    "COPY": lambda vm, frame, instr: frame.stack.append(frame.stack[-instr.arg]),
    "RETURN_VALUE": lambda vm, frame, instr: Exit(frame.stack.pop(), True),
    "YIELD_VALUE": lambda vm, frame, instr: Exit(frame.stack.pop(), False),
    "UNARY_NEGATIVE": applying(operator.neg),
    "UNARY_INVERT": applying(operator.invert),
    "UNARY_NOT": pushing(1, lambda vm, instr, value: not vm.truth(value)),
    "IS_OP": pushing(2, lambda vm, instr, a, b: vm.call(operator.is_, a, b) != instr.arg),
    "CONTAINS_OP": pushing(
        2, lambda vm, instr, item, container: vm.call(operator.contains, container, item) != instr.arg
    ),
    "BINARY_SUBSCR": applying(operator.getitem, 2),
    "STORE_SUBSCR": consuming(
        3, lambda vm, instr, value, container, key: vm.call(operator.setitem, container, key, value)
    ),
    "DELETE_SUBSCR": consuming(2, lambda vm, instr, container, key: vm.call(operator.delitem, container, key)),
    "STORE_ATTR": consuming(2, lambda vm, instr, value, obj: vm.call(setattr, obj, instr.value, value)),
    "DELETE_ATTR": consuming(1, lambda vm, instr, obj: vm.call(delattr, obj, instr.value)),
    "GET_ITER": applying(iter),
    "GET_YIELD_FROM_ITER": applying(iter),
    "GET_LEN": lambda vm, frame, instr: frame.stack.append(vm.call(len, frame.stack[-1])),
    "BUILD_TUPLE": building(lambda vm, items: tuple(items)),
    "BUILD_LIST": building(lambda vm, items: items),
    "BUILD_SET": building(lambda vm, items: vm.call(set, items)),
    "BUILD_MAP": building(lambda vm, flat: vm.call(dict, list(zip(flat[::2], flat[1::2]))) if flat else {}, 2),
    "BUILD_SLICE": building(lambda vm, items: slice(*items)),
    "BUILD_STRING": building(lambda vm, items: vm.call(str.join, "", items)),
    "BUILD_CONST_KEY_MAP": lambda vm, frame, instr: frame.stack.append(
        dict(zip(frame.stack.pop(), frame.pop_many(instr.arg)))
    ),
    "LIST_APPEND": collecting(list.append),
    "LIST_EXTEND": collecting(list.extend),
    "SET_ADD": collecting(set.add),
    "SET_UPDATE": collecting(set.update),
    "MAP_ADD": collecting(operator.setitem, 2),
    "MATCH_MAPPING": lambda vm, frame, instr: frame.stack.append(vm.has_flag(type(frame.stack[-1]), patterns.MAPPING)),
    "MATCH_SEQUENCE": lambda vm, frame, instr: frame.stack.append(
        vm.has_flag(type(frame.stack[-1]), patterns.SEQUENCE)
    ),
    "MATCH_KEYS": lambda vm, frame, instr: frame.stack.append(patterns.match_keys(vm, *frame.stack[-2:])),
    "MATCH_CLASS": pushing(3, lambda vm, instr, *operands: patterns.match_class(vm, instr.arg, *operands)),
    "RERAISE": lambda vm, frame, instr: Reraise(frame.stack.pop()),
}


@opcode("SWAP")
def _swap(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.stack[-1], frame.stack[-instr.arg] = frame.stack[-instr.arg], frame.stack[-1]


@opcode("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
def jump(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.pc = instr.value


@opcode("BINARY_OP")
def _binary(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    stack = frame.stack
    stack.append(vm.call(_BINARY[instr.text], stack.pop(-2), stack.pop()))


@opcode("COMPARE_OP")
def _compare(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    result = vm.call(getattr(operator, _COMPARISONS[instr.value]), *frame.pop_many(2))
    frame.stack.append(vm.truth(result) if instr.text.startswith("bool") else result)


# Variables


def _bound(frame: Frame, slot: int, value: Any) -> Any:
    """Return `value`, which was read from a slot, or raise CPython's error if the variable is unbound."""
    if value is not MISSING:
        return value
    name, problem = frame.code.variables[slot], "where it is not associated with a value"
    if slot >= frame.code.first_free:
        raise NameError(f"cannot access free variable {name!r} {problem} in enclosing scope", name=name)
    raise UnboundLocalError(f"cannot access local variable {name!r} {problem}")


def load_fast(frame: Frame, slot: int) -> None:
    value = frame.slots[slot]
    frame.stack.append(_bound(frame, slot, value) if value is MISSING else value)


def store_fast(vm: Hooks, frame: Frame, slot: int) -> None:
    frame.slots[slot] = value = frame.stack.pop()
    vm.assigned(frame, frame.code.variables[slot], value)


COMMON |= dict.fromkeys(("LOAD_FAST", "LOAD_CLOSURE"), lambda vm, frame, instr: load_fast(frame, instr.arg))
COMMON["STORE_FAST"] = lambda vm, frame, instr: store_fast(vm, frame, instr.arg)


@opcode("DELETE_FAST")
def _delete_fast(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    _bound(frame, instr.arg, frame.slots[instr.arg])
    frame.slots[instr.arg] = MISSING


@opcode("MAKE_CELL")
def _make_cell(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    value = frame.slots[instr.arg]
    frame.slots[instr.arg] = types.CellType() if value is MISSING else types.CellType(value)


@opcode("COPY_FREE_VARS")
def _copy_free_variables(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.slots[frame.code.first_free :] = frame.function.__closure__ or ()


@opcode("LOAD_DEREF")
def load_cell(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.stack.append(_bound(frame, instr.arg, vm.read_cell(frame.slots[instr.arg])))


@opcode("STORE_DEREF")
def _store_cell(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    vm.assigned(frame, instr.value, frame.stack[-1])
    vm.write_cell(frame.slots[instr.arg], frame.stack.pop())


@opcode("DELETE_DEREF")
def _delete_cell(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    _bound(frame, instr.arg, vm.read_cell(frame.slots[instr.arg]))
    vm.write_cell(frame.slots[instr.arg], MISSING)


def _undefined(name: str) -> NameError:
    return NameError(f"name {name!r} is not defined", name=name)


def _builtin(vm: Hooks, frame: Frame, name: str) -> Any:
    """Return the builtin that a statement calls, which the program may have replaced."""
    if (value := vm.read_variable(frame.builtins, name)) is MISSING:
        raise _undefined(name)
    return value


def load_global(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    value = vm.read_variable(frame.globals, instr.value)
    if value is MISSING and (value := vm.read_variable(frame.builtins, instr.value)) is MISSING:
        raise _undefined(instr.value)
    frame.stack.append(value)


@opcode("LOAD_GLOBAL")
def _load_global_callable(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    if instr.arg & 1:
        frame.stack.append(MISSING)
    load_global(vm, frame, instr)


def load_from(vm: Hooks, frame: Frame, instr: Instruction, names: Any, otherwise: Opcode) -> None:
    """Push a variable from the mapping `names`, or run the opcode `otherwise` if the mapping lacks it."""
    try:
        frame.stack.append(vm.call(operator.getitem, names, instr.value))
        return
    except KeyError:
        pass
    otherwise(vm, frame, instr)


def _store_into(namespace: Callable[[Frame], Any]) -> Opcode:
    """Return an opcode that stores a variable in the mapping that `namespace(frame)` gives."""

    def run(vm: Hooks, frame: Frame, instr: Instruction) -> None:
        vm.call(operator.setitem, namespace(frame), instr.value, frame.stack.pop())

    return run


def _delete_from(namespace: Callable[[Frame], Any]) -> Opcode:
    """Return an opcode that deletes a variable from the mapping that `namespace(frame)` gives."""

    def run(vm: Hooks, frame: Frame, instr: Instruction) -> None:
        if not vm.call(operator.contains, namespace(frame), instr.value):
            raise _undefined(instr.value)
        vm.call(operator.delitem, namespace(frame), instr.value)

    return run


COMMON |= {
    "LOAD_NAME": lambda vm, frame, instr: load_from(vm, frame, instr, frame.names, load_global),
    "STORE_NAME": _store_into(lambda frame: frame.names),
    "DELETE_NAME": _delete_from(lambda frame: frame.names),
    "STORE_GLOBAL": _store_into(lambda frame: frame.globals),
    "DELETE_GLOBAL": _delete_from(lambda frame: frame.globals),
}


@opcode("SETUP_ANNOTATIONS")
def _setup_annotations(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    if not vm.call(operator.contains, frame.names, "__annotations__"):
        vm.call(operator.setitem, frame.names, "__annotations__", {})


@opcode("IMPORT_NAME")
def _import_name(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    level, wanted = frame.pop_many(2)
    frame.stack.append(vm.call(_builtin(vm, frame, "__import__"), instr.value, frame.globals, None, wanted, level))


@opcode("IMPORT_FROM")
def _import_from(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    module = frame.stack[-1]
    value = vm.call(getattr, module, instr.value, MISSING)
    if value is MISSING and (value := vm.read_variable(sys.modules, f"{module.__name__}.{instr.value}")) is MISSING:
        where = getattr(module, "__file__", None) or "unknown location"
        raise ImportError(
            f"cannot import name {instr.value!r} from {module.__name__!r} ({where})", name=module.__name__
        )
    frame.stack.append(value)


# Calls. A callable takes two stack slots. One of them may be MISSING, and which one depends on the version of Python.


def call(vm: Hooks, frame: Frame, count: int, keywords: tuple[str, ...]) -> None:
    """Replace a callable and its `count` arguments with the result. `keywords` names the last of the arguments."""
    kwargs = dict(zip(keywords, frame.pop_many(len(keywords)))) if keywords else {}
    first, second, *args = frame.pop_many(count - len(keywords) + 2)
    if first is MISSING:
        result = vm.call(second, *args, **kwargs)
    elif second is MISSING:
        result = vm.call(first, *args, **kwargs)
    else:
        result = vm.call(first, second, *args, **kwargs)
    frame.stack.append(result)


@opcode("CALL")
def _call(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    keywords, frame.keywords = frame.keywords, ()
    call(vm, frame, instr.arg, keywords)


def call_unpacked(vm: Hooks, frame: Frame, kwargs: Any) -> None:
    """Replace a callable and its iterable of arguments with the result. `kwargs` is a mapping or MISSING."""
    first, second, args = frame.pop_many(3)
    keywords = {} if kwargs is MISSING else vm.call(dict, kwargs)
    # This drops the iterable before the call, which may close a generator.
    args = vm.read_items(args) if type(args) is tuple else vm.call(tuple, args)
    frame.stack.append(vm.call(second if first is MISSING else first, *args, **keywords))


COMMON["CALL_FUNCTION_EX"] = lambda vm, frame, instr: call_unpacked(
    vm, frame, frame.stack.pop() if instr.arg & 1 else MISSING
)


@opcode("DICT_UPDATE", "DICT_MERGE")
def _merge(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    other = frame.stack.pop()
    if type(other) is not dict and not vm.call(hasattr, other, "keys"):
        raise TypeError(f"{type(other).__name__!r} object is not a mapping")
    target, entries = frame.stack[-instr.arg], vm.call(dict, other)
    if instr.name == "DICT_MERGE" and (repeated := [key for key in entries if key in vm.read_items(target)]):
        raise TypeError(f"got multiple values for keyword argument {repeated[0]!r}")
    vm.call(dict.update, target, entries)


# Iteration


def _unpacking(vm: Hooks, value: Any) -> Any:
    """Return an iterator over a value that is being unpacked, or raise CPython's error if it is not iterable."""
    if vm.class_attribute(type(value), "__iter__") is vm.class_attribute(type(value), "__getitem__") is MISSING:
        raise TypeError(f"cannot unpack non-iterable {type(value).__name__} object")
    return vm.call(iter, value)


@opcode("UNPACK_SEQUENCE")
def _unpack(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    if type(frame.stack[-1]) is tuple:
        items = vm.read_items(frame.stack.pop())
    else:
        items = vm.call(list, vm.call(itertools.islice, _unpacking(vm, frame.stack.pop()), instr.arg + 1))
    if len(items) < instr.arg:
        raise ValueError(f"not enough values to unpack (expected {instr.arg}, got {len(items)})")
    if len(items) > instr.arg:
        raise ValueError(f"too many values to unpack (expected {instr.arg})")
    frame.stack += reversed(items)


@opcode("UNPACK_EX")
def _unpack_starred(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    items, before, after = vm.call(list, _unpacking(vm, frame.stack.pop())), instr.arg & 0xFF, instr.arg >> 8
    if len(items) < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {len(items)})")
    end = len(items) - after
    frame.stack += reversed([*items[:before], items[before:end], *items[end:]])


def for_iter(vm: Hooks, frame: Frame, instr: Instruction) -> bool:
    """Push the iterator's next item. If it is exhausted, push MISSING, jump and return True."""
    frame.stack.append(vm.call(next, frame.stack[-1], MISSING))
    if frame.stack[-1] is MISSING:
        frame.pc = instr.value
    return frame.stack[-1] is MISSING


def _delegate(vm: Hooks, receiver: Any, value: Any) -> Any:
    """Pass a sent value or a thrown exception to the inner iterator of `yield from`, and return what it yields."""
    if type(value) is not Thrown:
        return vm.call(next, receiver) if value is None else vm.call(vm.call(getattr, receiver, "send"), value)
    closing = isinstance(vm.read_items(value).error, GeneratorExit)
    method = vm.call(getattr, receiver, "close" if closing else "throw", None)
    if method is not None and not closing:
        return vm.call(method, value.error)
    if method is not None:
        vm.call(method)
    raise value.error


def send(vm: Hooks, frame: Frame, instr: Instruction) -> bool:
    """Run one round of `yield from`. If the inner iterator has finished, jump and return True."""
    try:
        frame.stack[-1] = _delegate(vm, *frame.stack[-2:])
    except StopIteration as stop:
        frame.stack[-1], frame.pc = stop.value, instr.value
        return True
    return False


# Exceptions


def _instance(vm: Hooks, error: Any, role: str) -> Any:
    """Return the exception for an operand of `raise`, which may be a class. `role` names the operand in errors."""
    if issubclass(type(error), type) and issubclass(error, BaseException):
        error = vm.call(error)
    if not issubclass(type(error), BaseException):
        raise TypeError(f"{role} must derive from BaseException")
    return error


@opcode("RAISE_VARARGS")
def _raise(vm: Hooks, frame: Frame, instr: Instruction) -> Reraise:
    if not instr.arg:
        if (current := vm.call(sys.exception)) is None:
            raise RuntimeError("No active exception to reraise")
        return Reraise(current)
    error, *cause = frame.pop_many(instr.arg)
    error = _instance(vm, error, "exceptions")
    if cause:
        cause[0] = None if cause[0] is None else _instance(vm, cause[0], "exception causes")
        vm.call(types.GetSetDescriptorType.__set__, vars(BaseException)["__cause__"], error, cause[0])
    raise error


@opcode("PUSH_EXC_INFO")
def _push_exception(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    # A generator has its own exception state, separate from its caller's.
    frame.stack.insert(-1, frame.handled if frame.code.is_generator else sys.exception())
    frame.handled = frame.stack[-1]
    exceptions.set_handled(frame.handled)


@opcode("POP_EXCEPT")
def _pop_exception(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.handled = frame.stack.pop()
    exceptions.restore_handled(frame.handled)


def _classes(vm: Hooks, expected: Any) -> Any:
    """Return the operand of an `except` clause. A tuple is read through `vm.call`, so that a subclass sees the read."""
    return vm.call(tuple, expected) if isinstance(expected, tuple) else expected


@opcode("CHECK_EXC_MATCH")
def _match_exception(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    frame.stack[-1] = exceptions.matches(frame.stack[-2], _classes(vm, frame.stack[-1]))


@opcode("CHECK_EG_MATCH")
def _match_group(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    error, expected = frame.pop_many(2)
    match, rest = exceptions.split_group(error, _classes(vm, expected))
    frame.stack += [rest, match]
    if match is not None:
        exceptions.set_handled(match)


def context_method(vm: Hooks, manager: Any, name: str) -> Any:
    """Return the bound `__enter__` or `__exit__` of a context manager, or raise CPython's error if it has none."""
    if (method := vm.special(manager, name)) is MISSING:
        missed = f" (missed {name} method)" if name == "__exit__" or sys.version_info >= (3, 14) else ""
        raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol{missed}")
    return method


@opcode("BEFORE_WITH")
def _enter(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    manager = frame.stack.pop()
    enter, leave = context_method(vm, manager, "__enter__"), context_method(vm, manager, "__exit__")
    frame.stack += [leave, vm.call(enter)]


@opcode("WITH_EXCEPT_START")
def _exit_with_exception(vm: Hooks, frame: Frame, instr: Instruction) -> None:
    error = frame.stack[-1]
    frame.stack.append(vm.call(frame.stack[-4], type(error), error, error.__traceback__))
