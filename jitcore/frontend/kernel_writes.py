"""Finds out from the source of a user's Triton kernel which of its arguments it may write through.

Each variable is given the parameters that it may have been computed from, wherever in the kernel that happens. A value
that was loaded comes from none. A parameter counts as written if it reaches any call that is not known to leave memory
alone, so the answer errs towards too many.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

# The functions and methods of Triton that write through their first argument alone, and return no pointer.
_STORES = ("store", "store_tensor_descriptor", "atomic_")
# Those that write nothing. The first kind returns no pointer, and the second may return one that it was given.
_LOADS = {"load", "load_tensor_descriptor", "assume", "static_assert", "static_print", "device_assert", "device_print"}
_MOVES = {
    "advance", "broadcast_to", "cast", "expand_dims", "make_block_ptr", "make_tensor_descriptor", "max_constancy",
    "max_contiguous", "multiple_of", "permute", "reshape", "to", "trans", "where",
}  # fmt: skip
_METADATA = ("dtype", "type", "shape", "block_shape", "numel")
_KERNEL_MODULES = ("triton.runtime.jit", "triton.runtime.interpreter", "triton.experimental.gluon._runtime")
_TL = "triton.language"
_MAX_DEPTH = 16  # of helpers that call helpers


class Accesses(NamedTuple):
    """What a kernel or a helper may do with its parameters, which are given by their names."""

    written: frozenset[str]
    returned: frozenset[str]
    makes_pointers: bool  # it may turn a number into a pointer, and so reach memory that it was not given


def is_jitted(obj: Any) -> bool:
    """Return whether `obj` is a result of `triton.jit`, for a GPU or for the interpreter."""
    is_tritons = any(cls.__module__ in _KERNEL_MODULES for cls in type(obj).__mro__)
    return is_tritons and type(vars(obj).get("fn")) is types.FunctionType


@lru_cache(maxsize=1024)
def accesses(function: types.FunctionType, depth: int = 0) -> Accesses:
    """Return what the Python function behind a result of `triton.jit` may do with its parameters."""
    parameters = frozenset(inspect.signature(function).parameters)
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return Accesses(parameters, parameters, True)
    if depth > _MAX_DEPTH or not isinstance(definition, ast.FunctionDef):
        return Accesses(parameters, parameters, True)
    return _Analysis(function, parameters, depth).run(definition)


class _Analysis:
    """The flow of one function's parameters through its body."""

    def __init__(self, function: types.FunctionType, parameters: frozenset[str], depth: int) -> None:
        self._function, self._depth = function, depth
        self._origins: dict[str, set[str]] = defaultdict(set, {name: {name} for name in parameters})
        self._written: set[str] = set()
        self._returned: set[str] = set()
        self._makes_pointers = False

    def run(self, definition: ast.FunctionDef) -> Accesses:
        nodes, size = [node for statement in definition.body for node in ast.walk(statement)], -1
        while size != (size := sum(map(len, self._origins.values()))):  # a loop may carry a pointer backwards
            for node in nodes:
                self._visit(node)
        return Accesses(frozenset(self._written), frozenset(self._returned), self._makes_pointers)

    def _visit(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                self._assign(targets, value)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr():
                self._assign([node.target], node.value)
            case ast.For() | ast.comprehension():
                self._assign([node.target], node.iter)
            case ast.withitem(optional_vars=ast.expr() as target):
                self._assign([target], node.context_expr)
            case ast.Return():
                self._returned |= self._origins_of(node.value)
            case ast.Call():
                self._call(node)
            case ast.Attribute(attr="pointer_type") | ast.Name(id="pointer_type"):
                self._makes_pointers = True

    def _assign(self, targets: list[Any], value: ast.AST | None) -> None:
        found = self._origins_of(value)
        for name in (node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)):
            self._origins[name] |= found

    def _origins_of(self, *nodes: ast.AST | None) -> set[str]:
        """Return the parameters to whose memory the value of any of these expressions may point."""
        found: set[str] = set()
        for node in filter(None, nodes):
            if isinstance(node, ast.Name):
                found |= self._origins.get(node.id, set())
            elif isinstance(node, ast.Call):
                found |= self._call(node)
            elif not isinstance(node, ast.Compare) and getattr(node, "attr", "") not in _METADATA:
                found |= self._origins_of(*ast.iter_child_nodes(node))
        return found

    def _call(self, call: ast.Call) -> set[str]:
        """Note what a call may write through, and return the parameters to whose memory its result may point."""
        callee = self._resolve(call.func)
        name, is_method = self._tritons_name(call.func)
        if not name and is_jitted(callee) and (found := self._call_helper(callee.fn, call)) is not None:
            return found
        everything = self._origins_of(call.func, *call.args, *call.keywords)
        if name in _LOADS:
            return set()
        if name.startswith(_STORES) and (is_method or call.args):
            self._written |= self._origins_of(call.func if is_method else call.args[0])
            return set()
        if name not in _MOVES:
            self._written |= everything
        return everything

    def _tritons_name(self, callee: ast.AST) -> tuple[str, bool]:
        """Return the name of the function or method of Triton's language that is called, or "", and which it is."""
        if not isinstance(callee, ast.Attribute):
            found = self._resolve(callee)
            is_tritons = str(getattr(found, "__module__", "")).startswith(_TL)
            return getattr(found, "__name__", "") if is_tritons else "", False
        if (owner := self._resolve(callee.value)) is None:
            return callee.attr, True
        return callee.attr if isinstance(owner, types.ModuleType) and owner.__name__.startswith(_TL) else "", False

    def _call_helper(self, helper: types.FunctionType, call: ast.Call) -> set[str] | None:
        """Do what `_call` does for another function of the user's. Return None if the arguments cannot be matched."""
        inner = accesses(helper, self._depth + 1)
        self._makes_pointers |= inner.makes_pointers
        if any(isinstance(arg, ast.Starred) for arg in call.args) or helper.__code__.co_flags & inspect.CO_VARARGS:
            return None
        given = dict(zip(inspect.signature(helper).parameters, call.args))
        for keyword in call.keywords:
            if keyword.arg is None:
                return None
            given[keyword.arg] = keyword.value
        self._written |= self._origins_of(*map(given.get, inner.written))
        return self._origins_of(*map(given.get, inner.returned))

    def _resolve(self, node: ast.AST) -> Any:
        """Return the object that a global's name or a module's attribute stands for, or None for any other node."""
        code = self._function.__code__
        if isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, types.ModuleType) else None
        if not isinstance(node, ast.Name) or node.id in (*code.co_varnames, *code.co_cellvars):
            return None
        cells = dict(zip(code.co_freevars, self._function.__closure__ or ()))
        return cells[node.id].cell_contents if node.id in cells else self._function.__globals__.get(node.id)
