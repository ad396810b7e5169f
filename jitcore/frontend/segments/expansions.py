"""Polyfills for the ways in which C calls a method of the program, so that a boundary can lie inside that method.

A lookaside cannot be suspended, but a polyfill is interpreted like the program's own code. One is used only for an
instruction at which a recording has stopped inside the method.
"""

from __future__ import annotations

import operator
from types import FunctionType
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.interpreter import MISSING
from jitcore.interpreter.instructions import Instruction

_TYPE_CALL = vars(type)["__call__"]
_ARITHMETIC = {
    getattr(operator, f"__{name}__"): name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "lshift", "rshift", "and", "or", "xor")
}


def find(rec: PythonContext, instr: Instruction, fn: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Return a Python function and the arguments with which it does what `fn(*args)` does, or None if there is none.

    `instr` is making that call, and the function's result has to be all that it pushes.
    """
    if fn is _TYPE_CALL and instr.name.startswith("CALL") and args and kinds.is_a(args[0], type):
        return (_instantiate, *args) if _has_only_init(rec, args[0]) else None
    if fn is getattr and instr.name == "LOAD_ATTR" and "NULL" not in instr.text:
        found = rec.class_attribute(cls := type(args[0]), args[1])
        is_plain = type(found) is property and rec.class_attribute(cls, "__getattribute__") is object.__getattribute__
        return (_read_property, *args, found, rec.class_attribute(cls, "__getattr__")) if is_plain else None
    return _find_operator(rec, instr.text, fn, *args) if instr.name.startswith("BINARY_") else None


def _has_only_init(rec: PythonContext, cls: type) -> bool:
    has_init = type(rec.class_attribute(cls, "__init__")) is FunctionType
    has_default_new = rec.class_attribute(cls, "__new__") is object.__new__
    return has_init and has_default_new and rec.class_attribute(cls, "__del__") is MISSING


def _find_operator(rec: PythonContext, symbol: str, fn: Any, a: Any, b: Any) -> tuple[Any, ...] | None:
    name = "getitem" if fn is operator.getitem else _ARITHMETIC.get(fn)
    if (
        not name
        or kinds.is_tensor(a)
        or type(method := rec.class_attribute(type(a), f"__{name}__")) is not FunctionType
    ):
        return None
    if name == "getitem":
        return method, a, b
    if type(a) is type(b):
        return _operate, method, MISSING, symbol, a, b
    reflected = rec.class_attribute(type(b), f"__r{name}__")
    is_asked_first = type(a) in type(b).__mro__  # as a subclass may be
    return None if is_asked_first else (_operate, method, reflected, symbol, a, b)


def _instantiate(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = object.__new__(cls)
    if (result := cls.__init__(instance, *args, **kwargs)) is not None:
        raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return instance


def _read_property(obj: Any, name: str, found: Any, otherwise: Any) -> Any:
    try:
        return found.fget(obj)
    except AttributeError:
        if otherwise is MISSING:
            raise
    return otherwise(obj, name)


def _operate(method: Any, reflected: Any, symbol: str, a: Any, b: Any) -> Any:
    result = method(a, b)
    if result is NotImplemented and reflected is not MISSING:
        result = reflected(b, a)
    if result is NotImplemented:
        raise TypeError(f"unsupported operand type(s) for {symbol}: {type(a).__name__!r} and {type(b).__name__!r}")
    return result
