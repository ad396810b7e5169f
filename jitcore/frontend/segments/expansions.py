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
    if not args:
        return None
    cls = type(args[0])
    if fn is _TYPE_CALL and instr.name.startswith("CALL") and kinds.is_a(args[0], type):
        has_plain_init = type(rec.class_attribute(args[0], "__init__")) is FunctionType
        has_plain_new = rec.class_attribute(args[0], "__new__") is object.__new__
        is_simple = has_plain_init and has_plain_new and rec.class_attribute(args[0], "__del__") is MISSING
        return (_instantiate, *args) if is_simple else None
    if fn is getattr and instr.name == "LOAD_ATTR" and "NULL" not in instr.text:
        found = rec.class_attribute(cls, args[1])
        is_plain = type(found) is property and rec.class_attribute(cls, "__getattribute__") is object.__getattribute__
        return (_read_property, *args, found, rec.class_attribute(cls, "__getattr__")) if is_plain else None
    if not instr.name.startswith("BINARY_"):
        return None
    if fn is operator.getitem and type(method := rec.class_attribute(cls, "__getitem__")) is FunctionType:
        return method, *args
    # An operand of a subclass may be asked first.
    if (name := _ARITHMETIC.get(fn)) and (type(args[1]) is cls or cls not in type(args[1]).__mro__):
        method = rec.class_attribute(cls, f"__{name}__")
        reflected = MISSING if type(args[1]) is cls else rec.class_attribute(type(args[1]), f"__r{name}__")
        return (_operate, method, reflected, instr.text, *args) if type(method) is FunctionType else None
    return None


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
