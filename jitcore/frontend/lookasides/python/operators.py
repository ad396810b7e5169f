"""Lookasides for binary operators and subscripts. They dispatch to special methods in the order that CPython does."""

from __future__ import annotations

import functools
import operator
import types
from collections import deque
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.python.stand_ins import equal, iterate
from jitcore.frontend.lookasides.registry import lookaside, methods, refuse
from jitcore.frontend.lookasides.torch import tensors
from jitcore.frontend.lookasides.torch.patches import is_replaced
from jitcore.interpreter import MISSING
from jitcore.ir.checks import same

_BINARY_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "** or pow()",
    "matmul": "@", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
# For each comparison, its reflection and its symbol in a TypeError. Equality never raises one.
_COMPARISONS = {
    "lt": ("gt", "<"),
    "le": ("ge", "<="),
    "gt": ("lt", ">"),
    "ge": ("le", ">="),
    "eq": ("eq", ""),
    "ne": ("ne", ""),
}
_SEQUENCES = (list, tuple, deque, str, bytes)
_SEQUENCE_OPERATORS = ("add", "iadd", "mul", "rmul", "imul")


def _operator_name(fn: Any) -> str:
    return fn.__name__.rstrip("_")


def _is_tensor_op(rec: TensorContext, a: Any, b: Any, name: str, reflected: str) -> bool:
    """Return whether an operator on `a` and `b` goes straight to one of torch's own methods."""
    tensor, other, method = (a, b, name) if kinds.is_tensor(a) else (b, a, reflected)
    number = type(other) in (bool, int, float, complex) or kinds.is_numpy_scalar(other)
    return kinds.is_tensor(tensor) and (number or kinds.is_tensor(other)) and not is_replaced(rec, tensor, method)


def _try_method(rec: TensorContext, obj: Any, name: str, other: Any) -> Any:
    """Record `obj.__name__(other)` for the given `name`. Return `NotImplemented` if it is missing or declines."""
    method = rec.class_attribute(type(obj), f"__{name}__")
    if method is MISSING:
        return NotImplemented
    if type(method) is types.WrapperDescriptorType and method.__objclass__ in kinds.ATOMS:
        takes_objects = name in ("mod", "add", "mul", "rmul") and method.__objclass__ in (str, bytes)
        if not (takes_objects or kinds.is_a(other, (*kinds.SCALARS, bytes)) or kinds.is_atom(other)):
            return NotImplemented
    if kinds.is_tensor(obj) and _tensor_declines(rec, obj, name, other):
        return NotImplemented
    return data.call_special(rec, method, obj, other)


def _tensor_declines(rec: TensorContext, tensor: Any, name: str, other: Any) -> bool:
    """Return whether a tensor's method for an operator is sure to return `NotImplemented` for `other`."""
    if is_replaced(rec, tensor, name):
        return False
    if name in ("radd", "rmul") and type(other) in _SEQUENCES:
        return True
    if tensors.is_argument(rec, other):
        return False
    return all(rec.class_attribute(type(other), hook) is MISSING for hook in ("__torch_function__", "__array__"))


def _try_both_operands(rec: TensorContext, a: Any, b: Any, name: str, reflected: str) -> Any:
    """Try the method `name` of `a` and the reflected method of `b`, in CPython's order."""
    order = [(a, name, b), (b, reflected, a)]
    theirs = rec.class_attribute(type(b), f"__{reflected}__")
    overriding = name in _COMPARISONS or theirs is not rec.class_attribute(type(a), f"__{reflected}__")
    if type(a) is type(b) and name not in _COMPARISONS:
        order.pop()
    elif type(a) is not type(b) and data.is_subtype(rec, type(b), type(a)) and overriding:
        order.reverse()
    for obj, method, other in order:
        if (
            not _waits(rec, obj, method, other)
            and (result := _try_method(rec, obj, method, other)) is not NotImplemented
        ):
            return result
    return NotImplemented


def _is_sequence_operator(rec: PythonContext, obj: Any, name: str) -> bool:
    """Return whether `obj.__name__` concatenates or repeats a builtin sequence.

    CPython tries such a method last, unless a subclass defines the other side of the same operator.
    """
    if name not in _SEQUENCE_OPERATORS or not kinds.is_a(obj, _SEQUENCES):
        return False
    method = rec.class_attribute(type(obj), f"__{name}__")
    if type(method) is not types.WrapperDescriptorType or (method.__objclass__ is torch.Size and name == "add"):
        return False
    if name == "iadd":  # a subclass inherits this one as if it were a number's
        return kinds.is_builtin_type(type(obj))
    return name == "imul" or not data.overrides(rec, type(obj), f"__{name[-3:]}__", f"__r{name[-3:]}__")


def _waits(rec: PythonContext, obj: Any, name: str, other: Any) -> bool:
    """Return whether a method has to leave an operator to a builtin sequence, which is tried last."""
    if _is_sequence_operator(rec, obj, name):
        return True
    is_count = kinds.is_numpy_scalar(obj) and hasattr(obj, "__index__")
    return is_count and name in ("mul", "rmul") and kinds.is_a(other, _SEQUENCES)


def _try_sequences(rec: TensorContext, a: Any, b: Any, name: str, *, in_place: bool) -> Any:
    """Concatenate or repeat a builtin sequence, once the methods for numbers have declined."""
    for method in (f"i{name}", name) if in_place else (name,):
        if _is_sequence_operator(rec, a, method):
            return _try_method(rec, a, method, b)
    # For an in-place operator, CPython takes every class that is written in Python for a sequence.
    if name == "mul" and _is_sequence_operator(rec, b, "rmul") and (not in_place or kinds.is_atom(a)):
        return _try_method(rec, b, "rmul", a)
    return NotImplemented


@lookaside(*(getattr(operator, f"__{prefix}{name}__") for name in _BINARY_SYMBOLS for prefix in ("", "i")))
def _arithmetic(rec: TensorContext, fn: Any, a: Any, b: Any, /) -> Any:
    """Record a binary operator, or its in-place form."""
    if data.are_constant_scalars(rec, a, b):
        rec.effects.updates.note_arithmetic(fn, a, b, result := fn(a, b))
        return result
    name = _operator_name(fn)
    if _is_tensor_op(rec, a, b, name, f"r{name.removeprefix('i')}"):
        return tensors.call(rec, fn, a, b)
    if kinds.is_atom(a) and kinds.is_atom(b) and not any(kinds.is_a(x, tuple) for x in (a, b)):
        result = data.call_pure(rec, fn, a, b)
        rec.effects.updates.note_arithmetic(fn, a, b, result)
        # A negative exponent gives a float, and a negative base a complex number.
        if name.endswith("pow") and not (type(a) is float and not rec.builder.known(a) and a > 0):
            rec.builder.check_type(result)
        return result
    if in_place := name not in _BINARY_SYMBOLS:  # an in-place operator falls back on the plain one
        if not _waits(rec, a, name, b) and (result := _try_method(rec, a, name, b)) is not NotImplemented:
            return result
        name = name[1:]
    if (result := _try_both_operands(rec, a, b, name, f"r{name}")) is not NotImplemented:
        return result
    if (result := _try_sequences(rec, a, b, name, in_place=in_place)) is NotImplemented:
        symbol = f"{_BINARY_SYMBOLS[name].split()[0]}=" if in_place else _BINARY_SYMBOLS[name]
        raise TypeError(f"unsupported operand type(s) for {symbol}: {type(a).__name__!r} and {type(b).__name__!r}")
    return result


@lookaside(operator.concat)
def _concatenate(rec: TensorContext, fn: Any, a: Any, b: Any, /) -> Any:
    if _is_sequence_operator(rec, a, "add"):
        return _try_method(rec, a, "add", b)
    return rec.fall_back(f"it concatenates {kinds.describe(a)}", fn, a, b)


@lookaside(*(getattr(operator, name) for name in _COMPARISONS))
def _compare(rec: TensorContext, fn: Any, a: Any, b: Any, /) -> Any:
    if data.are_constant_scalars(rec, a, b):
        return fn(a, b)
    reflected, symbol = _COMPARISONS[fn.__name__]
    if _is_tensor_op(rec, a, b, fn.__name__, reflected):
        return tensors.call(rec, fn, a, b)
    if kinds.is_atom(a) and kinds.is_atom(b):
        return data.call_pure(rec, fn, a, b)
    if (result := _try_both_operands(rec, a, b, fn.__name__, reflected)) is not NotImplemented:
        return result
    if symbol:
        raise TypeError(f"{symbol!r} not supported between instances of {type(a).__name__!r} and {type(b).__name__!r}")
    return (a is b) == (fn is operator.eq)


@lookaside(*methods((object, type(None)), "__eq__ __lt__ __le__ __gt__ __ge__"))
def _default_comparison(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    return fn(a, b)


@lookaside(*methods(type, "__or__ __ror__"))
def _union_of_types(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
    if kinds.is_a(b, kinds.TYPE_FORMS):
        data.specialize(rec, b)
    return fn(a, b)


@lookaside(*methods((object, type(None)), "__ne__"))
def _default_unequal(rec: TensorContext, fn: Any, a: Any, b: Any, /) -> Any:
    """Record the default `!=`, which negates the result of `__eq__`."""
    result = _try_method(rec, a, "eq", b)
    return result if result is NotImplemented else not rec.truth(result)


@lookaside(*methods((types.MethodType, *kinds.C_BOUND), "__eq__ __ne__"))
def _compare_methods(rec: PythonContext, fn: Any, /, *operands: Any) -> Any:
    for method in (m for m in operands if type(m) is types.MethodType or kinds.is_bound_builtin(m)):
        for field in ("__func__" if type(method) is types.MethodType else "__qualname__", "__self__"):
            rec.sources.attribute(method, field)
    return fn(*operands)


@lookaside(operator.is_, operator.is_not)
def _identical(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> bool:
    """Record `is` or `is not`. Run-time numbers are copies, so the test is made on the objects that they replaced."""
    originals = rec.sources.originals
    if type(a) is type(b) and a is not b and (id(a) in originals or id(b) in originals):
        data.specialize(rec, (a, b))
        a, b = (originals.get(id(x), (x, x))[1] for x in (a, b))
    if type(a) is int is type(b) and a is not b:  # CPython shares small ints, but a run-time int is a copy
        data.specialize(rec, (a, b))
        a = b if same(a, b) and -5 <= a <= 256 else a
    return fn(a, b)


@lookaside(divmod)
def _divmod(rec: TensorContext, fn: Any, a: Any, b: Any, /) -> Any:
    if type(a) in (int, float) and type(b) in (int, float) and b:  # as two calls, each can give a run-time number
        return data.call_pure(rec, operator.floordiv, a, b), data.call_pure(rec, operator.mod, a, b)
    if kinds.is_atom(a) and kinds.is_atom(b):
        return data.call_pure(rec, fn, a, b)
    if (result := _try_both_operands(rec, a, b, "divmod", "rdivmod")) is NotImplemented:
        raise TypeError(f"unsupported operand type(s) for divmod(): {type(a).__name__!r} and {type(b).__name__!r}")
    return result


@lookaside(pow)
def _power(rec: PythonContext, fn: Any, /, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return rec.call(operator.pow, base, exp)
    if not kinds.is_atom((base, exp, mod)):
        return rec.fall_back("it passes objects to pow with a modulus", fn, base, exp, mod)
    return data.call_pure(rec, fn, base, exp, mod)


_PROTOCOLS: dict[Any, str] = {
    operator.getitem: "__getitem__",
    operator.setitem: "__setitem__",
    operator.delitem: "__delitem__",
}


@lookaside(*_PROTOCOLS)
def _call_special_method(rec: TensorContext, fn: Any, obj: Any, /, *args: Any) -> Any:
    if kinds.is_tensor(obj) and fn in (operator.getitem, operator.setitem) and not is_replaced(rec, obj, fn.__name__):
        return tensors.call(rec, fn, obj, *args)
    if (method := rec.class_attribute(type(obj), _PROTOCOLS[fn])) is not MISSING:
        result = data.call_special(rec, method, obj, *args)
        return result if fn is operator.getitem else None
    if fn is operator.getitem and kinds.is_a(obj, type):
        return _subscript_class(rec, obj, *args)
    return refuse(rec, fn, obj, *args)


def _subscript_class(rec: PythonContext, cls: type, key: Any) -> Any:
    """Record `cls[key]`. The standard library makes a generic alias of it, such as `list[int]`."""
    method = rec.class_attribute(cls, "__class_getitem__")
    function = rec.sources.attribute(method, "__func__") if type(method) is classmethod else method
    if type(function) is types.FunctionType and function.__module__ != "typing":
        return rec.call(rec.bind_descriptor(method, None, cls), key)
    return data.call_pure(rec, operator.getitem, cls, key)


@lookaside(operator.contains)
def _contains(rec: PythonContext, fn: Any, container: Any, item: Any, /) -> bool:
    if (method := rec.class_attribute(type(container), "__contains__")) is not MISSING:
        return rec.truth(data.call_special(rec, method, container, item))
    return any(map(functools.partial(_is_item, rec, item), iterate(rec, container)))


def _is_item(rec: PythonContext, item: Any, candidate: Any) -> bool:
    return equal(rec, candidate, item)
