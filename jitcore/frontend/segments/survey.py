"""Finds out whether the instruction at a boundary runs tensor ops, which would then count as a fallback.

The instruction is watched once, when its segment is recorded. The answer changes no result, so it may be approximate:
what C code calls is not seen.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch.dynamo import is_marked_as_disabled
from jitcore.frontend import kinds, origins
from jitcore.interpreter import Interpreter, unsupported
from jitcore.interpreter.stack import MAX_DEPTH
from jitcore.ir import traits
from jitcore.ir.trace import Kind, Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy

# After this many calls the survey ends, so that it does not interpret a long computation.
_MAX_CALLS = 5000
# These take data into or out of torch, or ask about a tensor, so there is nothing in them to compile.
_CONVERSIONS = frozenset((
    "numpy", "from_numpy", "frombuffer", "from_dlpack", "as_tensor", "asarray", "tensor", "tolist", "item", "cpu",
    "detach", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__", "__format__", "__repr__", "__len__",
    "__bool__", "__float__", "__int__", "__index__", "__hash__", "size", "dim", "numel", "stride", "element_size",
    "is_contiguous", "is_floating_point",
))  # fmt: skip
# Code that names one of these may look at its callers' frames, which only CPython can show it.
_INTROSPECTIVE = frozenset(("_getframe", "currentframe", "warn"))
_TESTS = (operator.truth, operator.is_, operator.is_not, operator.not_)


def is_tensor_op(node: Node) -> bool:
    return node.op.kind is not Kind.NUMBER and bool(node.writes or any(isinstance(out, Proxy) for out in node.outputs))


def is_conversion(fn: Any) -> bool:
    return getattr(fn, "__name__", "") in _CONVERSIONS


def _runs_tensor_ops(fn: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a call is an op, or belongs to a part of torch that runs ops out of the survey's sight."""
    operands = (item for arg in args for item in (arg if type(arg) is tuple else (arg,)))
    if any(type(operand).__name__ == "ndarray" for operand in operands):  # an op converts it, so it has to really run
        return False
    if _torch.is_operator(fn):
        return not is_conversion(fn) and not traits.has(fn, Trait.EXTERNAL_EFFECT)
    if type(fn) is types.BuiltinFunctionType and fn.__module__ == "_operator":
        return fn not in _TESTS and any(map(kinds.is_tensor, args[:2])) and not kinds.container_base(args[0])
    if kinds.is_a(fn, (torch.jit.ScriptFunction, torch.ScriptMethod)):
        return True
    return type(fn) in kinds.C_BOUND and fn.__name__ in ("apply", "run_backward")


class Survey:
    """Makes the calls of one unrecorded instruction, and calls `on_ops` before the first tensor op among them."""

    def __init__(self, vm: Interpreter, on_ops: Callable[[], None]) -> None:
        self._vm, self._on_ops, self._calls_left = vm, on_ops, _MAX_CALLS

    def end(self) -> None:
        self._calls_left = 0

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        vm = self._vm
        if self._calls_left <= 0 or is_marked_as_disabled(fn):
            return vm.native(fn, *args, **kwargs)
        self._calls_left -= 1
        if type(fn) is types.MethodType:
            return self.call(fn.__func__, (fn.__self__, *args), kwargs)
        if type(fn) is functools.partial and not hasattr(functools, "Placeholder"):
            return self.call(fn.func, (*fn.args, *args), fn.keywords | kwargs)
        unbound = getattr(type(fn.__self__), fn.__name__, fn) if kinds.is_bound_builtin(fn) else fn
        if _runs_tensor_ops(unbound, args) or self._hides_ops(fn, args):
            self.end()
            self._on_ops()
        elif type(fn) is types.FunctionType and self._can_follow(fn):
            return vm.interpret(fn, args, kwargs)
        elif type(method := _call_method(fn)) is types.FunctionType:
            return self.call(method, (fn, *args), kwargs)
        return vm.native(fn, *args, **kwargs)

    def _can_follow(self, fn: types.FunctionType) -> bool:
        code = fn.__code__
        if self._is_out_of_reach(fn) or code.co_flags & inspect.CO_GENERATOR or origins.is_ours(code):
            return False
        return _INTROSPECTIVE.isdisjoint(code.co_names) and not origins.is_foreign(fn) and not _torch.is_operator(fn)

    def _hides_ops(self, fn: Any, args: tuple[Any, ...]) -> bool:
        """Return whether a call gives tensors to code that may use torch, and that the survey cannot follow."""
        if type(fn) is not types.FunctionType or _torch.is_operator(fn) or not any(map(kinds.is_tensor, args)):
            return False
        return not origins.is_foreign(fn) and self._is_out_of_reach(fn)

    def _is_out_of_reach(self, fn: types.FunctionType) -> bool:
        # Dynamo would go on to trace the interpreter's own frames.
        return bool(unsupported(fn)) or len(self._vm.frames) >= MAX_DEPTH or origins.is_transform(fn.__code__)


def _call_method(obj: Any) -> Any:
    """Return the `__call__` of an object's class, without running any of the program's code."""
    return next((vars(cls)["__call__"] for cls in type(obj).__mro__ if "__call__" in vars(cls)), None)
