"""Lookasides for the functions of one operand, such as `-`, `int`, `bool` and `len`, which check a method's result."""

from __future__ import annotations

import math
import operator
import sys
import warnings
from collections import OrderedDict
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import lookaside, refuse
from jitcore.frontend.lookasides.torch import tensors
from jitcore.frontend.lookasides.torch.patches import is_replaced
from jitcore.interpreter import MISSING

# These modules call `id` only to tell objects apart, and other guards already cover which objects are distinct.
_MEMO_KEEPERS = ("copy", "dataclasses", "reprlib", "pprint")

# Each call of a module tests its tables of hooks. The length of these containers is never a run-time number.
_OFTEN_TESTED = (OrderedDict, dict, tuple)

# For each function of one operand, the special methods that it tries in turn.
_UNARY: dict[Any, tuple[str, ...]] = {
    operator.neg: ("neg",), operator.pos: ("pos",), operator.invert: ("invert",), operator.inv: ("invert",),
    operator.abs: ("abs",), abs: ("abs",), round: ("round",), operator.index: ("index",),
    int: ("int", "index"), float: ("float", "index"), complex: ("complex", "float", "index"),
    math.floor: ("floor", "float", "index"), math.ceil: ("ceil", "float", "index"), math.trunc: ("trunc",),
}  # fmt: skip
# The class that each conversion method has to return an instance of.
_CONVERTS_TO = {"int": int, "index": int, "float": float, "complex": complex}


@lookaside(*_UNARY)
def _unary(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and not kinds.is_atom(args[0]):
        if kinds.is_tensor(args[0]) and not is_replaced(rec, args[0], _UNARY[fn][0]):
            return tensors.call(rec, fn, *args, **kwargs)
        if (result := _try_unary_methods(rec, fn, *args, **kwargs)) is not MISSING:
            return result
    return data.call_pure(rec, fn, *args, **kwargs)


def _try_unary_methods(rec: PythonContext, fn: Any, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `fn(obj, ...)` through a special method, or return `MISSING` if none applies."""
    if fn is operator.index and kinds.is_a(obj, int):
        return data.plain_value(rec, obj)
    options = [*args, *kwargs.values()]
    if (options and fn is not round) or (fn is complex and kinds.is_a(obj, str)):
        return MISSING
    for name in _UNARY[fn]:
        if (method := rec.special(obj, f"__{name}__")) is MISSING:
            continue
        if name == "float" and fn is not float and kinds.is_a(obj, float):  # only `float` itself asks a float
            return rec.call(fn, data.plain_value(rec, obj))
        result = rec.call(method, *(option for option in options if option is not None))
        if name in _CONVERTS_TO:
            number = _converted(rec, result, name)
            return number if name == _UNARY[fn][0] else rec.call(fn, number)
        return result
    return MISSING


def _converted(rec: PythonContext, result: Any, name: str) -> Any:
    """Check the result of the conversion method `__name__`, and return it as a plain number."""
    cls = _CONVERTS_TO[name]
    if type(result) is cls or type(result) in kinds.SYMBOLIC:
        return result
    problem = f"__{name}__ returned non-{cls.__name__} (type {type(result).__name__})"
    if not kinds.is_a(result, cls):
        raise TypeError(problem)
    rec.call(warnings.warn, problem, DeprecationWarning)
    return int(result) if type(result) is bool else data.plain_value(rec, result)


@lookaside(bool, operator.truth, operator.not_)
def _truth(rec: TensorContext, fn: Any, value: Any = False, /) -> bool:
    if type(value) in _OFTEN_TESTED:
        result = rec.sources.length(value) > 0
    elif kinds.is_tensor(value) and not is_replaced(rec, value, "bool"):
        result = tensors.call(rec, operator.truth, value)
    elif type(value) in kinds.ATOMS or kinds.is_foreign_value(value):
        result = data.call_pure(rec, operator.truth, value)
    elif (method := rec.special(value, "__bool__")) is not MISSING:
        if type(result := rec.call(method)) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")
    else:
        result = rec.class_attribute(type(value), "__len__") is MISSING or rec.truth(rec.call(len, value))
    return result != (fn is operator.not_)


@lookaside(len)
def _length(rec: PythonContext, fn: Any, obj: Any, /) -> int:
    if (method := rec.class_attribute(type(obj), "__len__")) is MISSING:
        return refuse(rec, fn, obj)
    length = data.call_special(rec, method, obj)
    if not data.is_hook(method) or kinds.is_tensor(obj) or type(length) in kinds.SYMBOLIC:
        return length
    length = length if type(length) is int else rec.call(int, rec.call(operator.index, length))
    if rec.truth(rec.call(operator.lt, length, 0)):
        raise ValueError("__len__() should return >= 0")
    return length


def _as_hash(number: int) -> int:
    """Return the hash of an object whose `__hash__` gives `number`."""
    return int(number) if number != -1 and -sys.maxsize - 1 <= number <= sys.maxsize else hash(number)


@lookaside(hash)
def _hash(rec: PythonContext, fn: Any, obj: Any, /) -> int:
    if (method := rec.class_attribute(type(obj), "__hash__")) is None:
        return refuse(rec, fn, obj)
    result = data.call_special(rec, method, obj)
    if not data.is_hook(method):
        return result
    if not kinds.is_a(result, int):
        raise TypeError("__hash__ method should return an integer")
    return data.call_pure(rec, _as_hash, data.plain_value(rec, result))


@lookaside(id, object.__hash__)
def _address(rec: PythonContext, fn: Any, obj: Any, /) -> int:
    """Return the address of an object, and guard it if the object is older than the call."""
    memo_key = rec.frames and rec.frames[-1].globals.get("__name__") in _MEMO_KEEPERS
    return rec.sources.read_call(fn, obj) if rec.sources.get(obj) and not memo_key else fn(obj)
