"""Detects when Python code that runs inside the trace could read stale state.

The epilogue repeats the call's writes to Python objects only after the trace has run. The body of a custom op, or a
backward that the trace runs, would therefore miss a write that it sees in eager.
"""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from jitcore._process import watching_calls
from jitcore._torch import operators
from jitcore.frontend import kinds
from jitcore.frontend.effects import set_slot
from jitcore.frontend.guards.sources import GuardSource
from jitcore.frontend.lookasides.context import PythonContext

# The search does not enter these packages.
_LIBRARIES = ("torch", "triton", "numpy")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


def _names_in(code: types.CodeType) -> set[str]:
    """Return the names of the globals and attributes that `code` or its nested functions use."""
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if type(inner) is types.CodeType))


def _references(obj: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    """Return the namespaces in which code could look up names through `obj`, and the objects that it holds directly."""
    if kinds.is_a(obj, types.ModuleType):
        return [] if obj.__name__.partition(".")[0] in _LIBRARIES else [vars(obj)], []
    if type(obj) is types.FunctionType:
        return [obj.__globals__], [*(obj.__closure__ or ()), *(obj.__defaults__ or ())]
    if type(obj) is types.MethodType:
        return [], [obj.__func__, obj.__self__]
    if type(obj) is types.CellType:
        return [], [kinds.slot_value(vars(types.CellType)["cell_contents"], obj)]
    return [], []


def _mentioned(function: Any) -> tuple[dict[int, Any], set[tuple[int, str]]]:
    """Return what `function` names, directly or through the functions that it names.

    The dict holds objects by their ids. The set holds global variables, each as the id of a namespace and a name.
    """
    objects: dict[int, Any] = {}
    variables: set[tuple[int, str]] = set()
    pending: list[tuple[Any, set[str]]] = [(function, set())]
    while pending:
        obj, names = pending.pop()
        if not kinds.is_a(obj, types.ModuleType):  # a module is visited again for each function that names it
            if id(obj) in objects:
                continue
            objects[id(obj)] = obj
        if type(obj) is types.FunctionType:
            names = _names_in(obj.__code__)
        scopes, found = _references(obj)
        new = [(scope, name) for scope in scopes for name in names if (id(scope), name) not in variables]
        variables.update((id(scope), name) for scope, name in new)
        pending += [(item, names) for item in (*found, *(scope[name] for scope, name in new if name in scope))]
    return objects, variables


def names_reached(function: Any) -> set[str]:
    """Return the names that `function` and its helpers use, and the class names of the objects behind those."""
    objects, variables = _mentioned(function)
    return {name for _, name in variables} | {type(obj).__name__ for obj in objects.values()}


def _owners(source: GuardSource | None) -> Iterator[Any]:
    """Yield the object of a guard source, and then each object through which it was reached."""
    while source:
        yield source.value
        source = source.parent


def may_read_writes(rec: PythonContext, function: Any) -> bool:
    """Return whether `function` may read Python state that the call has written so far.

    This is judged from the names in its code, so state that it reaches in other ways goes unnoticed.
    """
    effects = rec.effects
    if not effects.log and not effects.context:
        return False
    objects, variables = _mentioned(function)
    for effect in effects.log:
        args = effect.args[1:] if effect.fn is set_slot else effect.args  # `set_slot` takes a descriptor first
        target, key, *_ = (*args, None, None)
        if type(key) is str and (id(target), key) in variables:
            return True
        owners = () if kinds.is_atom(target) else (target, *_owners(rec.sources.get(target)))
        if any(id(owner) in objects or rec.builder.known(owner) for owner in owners):  # named, or handed to an op
            return True
    return any(id(variable) in objects for variable in effects.context)


def is_self_contained(rec: PythonContext, function: Any) -> bool:
    """Return whether a function can run inside the trace, since it shares only tensors and constants with the call."""
    if type(function) is not types.FunctionType or may_read_writes(rec, function):
        return False
    objects = _mentioned(function)[0].values()
    codes = [each.__code__ for each in objects if type(each) is types.FunctionType]
    for code in codes:
        codes += (inner for inner in code.co_consts if type(inner) is types.CodeType)
    stores = any(step.opname in _STORES for code in codes for step in dis.get_instructions(code))
    others = (each for each in objects if type(each) not in (types.FunctionType, types.CellType))
    is_inert = all(kinds.is_atom(each) or kinds.is_tensor(each) for each in others)
    return is_inert and not stores and not any("print" in code.co_names for code in codes)


@contextmanager
def watching_kernels(rec: PythonContext, op: Any) -> Iterator[None]:
    """Stop the recording if a Python kernel that a custom op runs in the block may read what the call has written.

    The dispatcher does not give out the kernels that `Library.impl` has registered, so they are found as they run.
    """
    kernels: dict[types.CodeType, types.FunctionType] = {}

    def note(frame: types.FrameType) -> None:
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        if code not in kernels and package not in (*_LIBRARIES, "jitcore") and package not in sys.stdlib_module_names:
            cells = tuple(types.CellType(frame.f_locals.get(name)) for name in code.co_freevars)
            kernels[code] = types.FunctionType(code, frame.f_globals, closure=cells)

    has_written = rec.effects.log or rec.effects.context
    with watching_calls(note) if has_written and operators.python_kernels(op) else nullcontext():
        yield
    if any(may_read_writes(rec, kernel) for kernel in kernels.values()):
        rec.stop(f"the custom op {op} may read Python state that the call has written")
