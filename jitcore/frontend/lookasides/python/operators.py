"""Lookasides for operators and conversions. They dispatch to special methods in the order that CPython does."""

from __future__ import annotations

import math
import operator
import types
from collections import deque
from typing import Any, Generic

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import lookaside, methods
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
# These modules call `id` only to tell objects apart, and other guards already cover which objects are distinct.
_MEMO_KEEPERS = ("copy", "dataclasses", "reprlib", "pprint")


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
    builtin = type(method) is types.WrapperDescriptorType and not kinds.container_base(obj)
    if builtin and method.__objclass__ in kinds.ATOMS and name not in ("mod", "mul", "rmul"):
        return data.call_pure(rec, method, obj, other) if data.is_data(rec, other, []) else NotImplemented
    if builtin and kinds.is_a(obj, (int, float, complex)) and not data.is_data(rec, other, []):
        return NotImplemented
    if kinds.is_tensor(obj) and _tensor_declines(rec, obj, name, other):
        return NotImplemented
    return rec.call(rec.special(obj, f"__{name}__"), other)


def _tensor_declines(rec: TensorContext, tensor: Any, name: str, other: Any) -> bool:
    """Return whether a tensor's method for an operator is sure to return `NotImplemented` for `other`."""
    if is_replaced(rec, tensor, name) or tensors.is_argument(rec, other):
        return False
    return all(rec.class_attribute(type(other), hook) is MISSING for hook in ("__torch_function__", "__array__"))


def _try_both_operands(rec: TensorContext, a: Any, b: Any, name: str, reflected: str) -> Any:
    """Try the method `name` of `a` and the reflected method of `b`, in CPython's order."""
    order = [(a, name, b), (b, reflected, a)]
    theirs = rec.class_attribute(type(b), f"__{reflected}__")
    overriding = name in _COMPARISONS or theirs is not rec.class_attribute(type(a), f"__{reflected}__")
    # Builtin sequences concatenate and repeat only once the other operand has declined.
    right_goes_first = name in ("add", "mul") and type(a) in _SEQUENCES and type(theirs) is types.FunctionType
    if type(a) is type(b) and name not in _COMPARISONS:
        order.pop()
    elif right_goes_first or (type(a) is not type(b) and type(a) in type(b).__mro__ and overriding):
        order.reverse()
    for obj, method, other in order:
        if (result := _try_method(rec, obj, method, other)) is not NotImplemented:
            return result
    return NotImplemented


@lookaside(*(getattr(operator, f"__{prefix}{name}__") for name in _BINARY_SYMBOLS for prefix in ("", "i")))
def _arithmetic(rec: TensorContext, fn: Any, a: Any, b: Any, /) -> Any:
    """Record a binary operator, or its in-place form."""
    name = _operator_name(fn)
    if _is_tensor_op(rec, a, b, name, f"r{name.removeprefix('i')}"):
        return tensors.call(rec, fn, a, b)
    if kinds.is_atom(a) and kinds.is_atom(b) and not any(kinds.is_a(x, tuple) for x in (a, b)):
        result = data.call_pure(rec, fn, a, b)
        if name.endswith("pow"):  # a negative exponent gives a float, and a negative base a complex number
            rec.builder.check_type(result)
        return result
    if name not in _BINARY_SYMBOLS:  # an in-place operator, which falls back on the plain one
        if (result := _try_method(rec, a, name, b)) is not NotImplemented:
            return result
        name = name[1:]
    if (result := _try_both_operands(rec, a, b, name, f"r{name}")) is NotImplemented:
        symbol = _BINARY_SYMBOLS[name] if name == _operator_name(fn) else f"{_BINARY_SYMBOLS[name].split()[0]}="
        raise TypeError(f"unsupported operand type(s) for {symbol}: {type(a).__name__!r} and {type(b).__name__!r}")
    return result


@lookaside(*(getattr(operator, name) for name in _COMPARISONS))
def _compare(rec: TensorContext, fn: Any, a: Any, b: Any, /) -> Any:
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


@lookaside(*methods((object, type(None)), "__eq__ __lt__ __le__ __gt__ __ge__"), *methods(type, "__or__ __ror__"))
def _default_comparison(rec: PythonContext, fn: Any, a: Any, b: Any, /) -> Any:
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


def equal(rec: PythonContext, a: Any, b: Any) -> bool:
    """Return whether two items are equal as containers test it, that is, by identity first."""
    return a is b or rec.truth(rec.call(operator.eq, a, b))


# For each function of one operand, the special methods that it tries in turn.
_UNARY: dict[Any, tuple[str, ...]] = {
    operator.neg: ("neg",), operator.pos: ("pos",), operator.invert: ("invert",), operator.inv: ("invert",),
    operator.abs: ("abs",), abs: ("abs",), round: ("round",), operator.index: ("index",),
    int: ("int", "index"), float: ("float", "index"), complex: ("complex", "float"),
    math.floor: ("floor",), math.ceil: ("ceil",), math.trunc: ("trunc",),
}  # fmt: skip


@lookaside(*_UNARY)
def _unary(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and not kinds.is_atom(args[0]):
        if kinds.is_tensor(args[0]) and not is_replaced(rec, args[0], _UNARY[fn][0]):
            return tensors.call(rec, fn, *args, **kwargs)
        for name in _UNARY[fn]:
            if (method := rec.special(args[0], f"__{name}__")) is not MISSING:
                return rec.call(method, *args[1:], **kwargs)
    return data.call_pure(rec, fn, *args, **kwargs)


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
def _power(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(operator.pow, *args) if len(args) == 2 and not kwargs else data.call_pure(rec, fn, *args, **kwargs)


@lookaside(bool, operator.truth, operator.not_)
def _truth(rec: TensorContext, fn: Any, value: Any = False, /) -> bool:
    if kinds.is_tensor(value) and not is_replaced(rec, value, "bool"):
        result = tensors.call(rec, operator.truth, value)
    elif type(value) in kinds.ATOMS or kinds.is_foreign_value(value):
        result = data.call_pure(rec, operator.truth, value)
    elif (method := rec.special(value, "__bool__")) is not MISSING:
        if type(result := rec.call(method)) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")
    else:
        result = rec.class_attribute(type(value), "__len__") is MISSING or rec.truth(rec.call(len, value))
    return result != (fn is operator.not_)


_PROTOCOLS: dict[Any, str] = {
    len: "__len__",
    hash: "__hash__",
    operator.getitem: "__getitem__",
    operator.setitem: "__setitem__",
    operator.delitem: "__delitem__",
}


@lookaside(*_PROTOCOLS)
def _call_special_method(rec: TensorContext, fn: Any, obj: Any, /, *args: Any) -> Any:
    if kinds.is_tensor(obj) and fn in (operator.getitem, operator.setitem) and not is_replaced(rec, obj, fn.__name__):
        return tensors.call(rec, fn, obj, *args)
    if (method := rec.special(obj, _PROTOCOLS[fn])) is not MISSING and method is not None:
        return rec.call(method, *args)
    if fn is operator.getitem and kinds.is_a(obj, type):
        own = rec.class_attribute(obj, "__class_getitem__")
        if type(own) is classmethod and Generic not in obj.__mro__:
            return rec.call(rec.bind_descriptor(own, None, obj), *args)
        return data.call_pure(rec, fn, obj, *args)  # a generic alias, such as list[int]
    return fn(obj, *args)  # raises


@lookaside(operator.contains)
def _contains(rec: PythonContext, fn: Any, container: Any, item: Any, /) -> bool:
    if (method := rec.special(container, "__contains__")) is not MISSING:
        return rec.truth(rec.call(method, item))
    iterator = rec.call(iter, container)
    while (candidate := rec.call(next, iterator, MISSING)) is not MISSING:
        if equal(rec, candidate, item):
            return True
    return False


@lookaside(id, object.__hash__)
def _address(rec: PythonContext, fn: Any, obj: Any, /) -> int:
    """Return the address of an object, and guard it if the object is older than the call."""
    memo_key = rec.frames and rec.frames[-1].globals.get("__name__") in _MEMO_KEEPERS
    return rec.sources.read_call(fn, obj) if rec.sources.get(obj) and not memo_key else fn(obj)
