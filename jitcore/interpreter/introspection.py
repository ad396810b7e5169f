"""Emulates the builtins that inspect their caller's frame, which would otherwise see the interpreter's own frame."""

from __future__ import annotations

import builtins
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from jitcore.interpreter import code
from jitcore.interpreter.frame import MISSING, Frame
from jitcore.interpreter.hooks import Hooks


def _variable(vm: Hooks, frame: Frame, slot: int) -> Any:
    """Return the value of the variable in a slot, looking through its cell if it has one."""
    cell = frame.cell(slot)
    return frame.slots[slot] if cell is None else vm.read_cell(cell)


def local_variables(vm: Hooks, frame: Frame) -> Any:
    """Return what `locals()` gives in an interpreted frame."""
    if frame.names is not None:
        return frame.names
    values = ((name, _variable(vm, frame, slot)) for slot, name in enumerate(frame.code.variables))
    return {name: value for name, value in values if value is not MISSING}


def implicit_super(vm: Hooks, frame: Frame) -> Any:
    """Return what `super()` without arguments gives in an interpreted frame."""
    variables = frame.code.variables
    if not frame.function.__code__.co_argcount:
        raise RuntimeError("super(): no arguments")
    if "__class__" not in variables:
        raise RuntimeError("super(): __class__ cell not found")
    if (instance := _variable(vm, frame, 0)) is MISSING:
        raise RuntimeError("super(): arg[0] deleted")
    if (cls := _variable(vm, frame, variables.index("__class__"))) is MISSING:
        raise RuntimeError("super(): empty __class__ cell")
    return vm.call(super, cls, instance)


def _with_frame_scope(run: Callable[..., Any]) -> Callable[..., Any]:
    """Return an emulation of `eval` or `exec` whose namespaces default to those of the interpreted frame."""

    def emulate(vm: Hooks, frame: Frame, source: Any, scope: Any = None, names: Any = None, /, **kw: Any) -> Any:
        if scope is None and "globals" not in kw:
            scope, names = frame.globals, local_variables(vm, frame) if names is None else names
        namespaces = () if "globals" in kw or "locals" in kw else (scope, names)
        return vm.caller()(run, source, *namespaces, **kw)

    return emulate


def build_class(vm: Hooks, frame: Frame, body: Any, name: str, /, *declared: Any, **options: Any) -> Any:
    """Do what `__build_class__` does for a `class` statement, but interpret the class's body."""
    if not isinstance(body, types.FunctionType) or code.unsupported(body):
        return vm.call(operator.call, lambda: builtins.__build_class__(body, name, *declared, **options))
    bases = declared if all(isinstance(base, type) for base in declared) else vm.call(types.resolve_bases, declared)
    meta = options.pop("metaclass", type(bases[0]) if bases else type)
    if isinstance(meta, type):
        for base in bases:
            if meta in type(base).__mro__:  # the most derived metaclass wins
                meta = type(base)
    prepare = vm.call(getattr, meta, "__prepare__", None)
    names = {} if prepare is None or meta is type else vm.call(prepare, name, bases, **options)
    vm.interpret(body, (), {}, names)
    if bases is not declared:
        vm.call(operator.setitem, names, "__orig_bases__", declared)
    return vm.call(meta, name, bases, names, **options)


def get_frame(vm: Hooks, frame: Frame, depth: int = 0, /) -> types.FrameType:
    """Do what `sys._getframe` does, with a real frame that has the line and the variables of each interpreted one."""
    outermost, *inner = (vm.caller(n) for n in reversed(range(len(vm.frames))))
    real = innermost = outermost(*inner, sys._getframe)
    for interpreted in reversed(vm.frames):
        real.f_locals.update(local_variables(vm, interpreted))
        real = real.f_back
    for _ in range(depth):
        if (innermost := innermost.f_back) is None:
            raise ValueError("call stack is not deep enough")
    return innermost


_WITHOUT_ARGUMENTS: dict[int, Callable[..., Any]] = {
    id(super): implicit_super,
    id(locals): local_variables,
    id(vars): local_variables,
    id(sys._getframe): get_frame,
    id(globals): lambda vm, frame: frame.globals,
    id(dir): lambda vm, frame: sorted(local_variables(vm, frame)),
}
_WITH_ARGUMENTS: dict[int, Callable[..., Any]] = {
    id(sys._getframe): get_frame,
    id(eval): _with_frame_scope(eval),
    id(exec): _with_frame_scope(exec),
    id(builtins.__build_class__): build_class,
}
EMULATED = frozenset((*_WITHOUT_ARGUMENTS, *_WITH_ARGUMENTS))  # the ids of the functions that may need it


def emulation(fn: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    """Return the emulation for a call of `fn`, or None if it needs none.

    An emulation takes the interpreter and the calling frame, followed by the call's own arguments.
    """
    return (_WITH_ARGUMENTS if args else _WITHOUT_ARGUMENTS).get(id(fn))
