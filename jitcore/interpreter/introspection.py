"""Builtins that look at their caller's frame, which for interpreted code is ours."""

from __future__ import annotations

import builtins
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitcore.interpreter import code
from jitcore.interpreter.frame import MISSING, Frame

if TYPE_CHECKING:
    from jitcore.interpreter.machine import Interpreter


def _variable(vm: Interpreter, frame: Frame, slot: int) -> Any:
    cell = frame.cell(slot)
    return frame.slots[slot] if cell is None else vm.read_cell(cell)


def local_variables(vm: Interpreter, frame: Frame) -> Any:
    if frame.names is not None:
        return frame.names
    values = ((name, _variable(vm, frame, slot)) for slot, name in enumerate(frame.program.variables))
    return {name: value for name, value in values if value is not MISSING}


def implicit_super(vm: Interpreter, frame: Frame) -> Any:
    variables = frame.program.variables
    if not frame.function.__code__.co_argcount:
        raise RuntimeError("super(): no arguments")
    if "__class__" not in variables:
        raise RuntimeError("super(): __class__ cell not found")
    if (instance := _variable(vm, frame, 0)) is MISSING:
        raise RuntimeError("super(): arg[0] deleted")
    if (cls := _variable(vm, frame, variables.index("__class__"))) is MISSING:
        raise RuntimeError("super(): empty __class__ cell")
    return vm.call(super, cls, instance)


def _in_scope(run: Callable[..., Any]) -> Callable[..., Any]:
    def emulate(vm: Interpreter, frame: Frame, source: Any, scope: Any = None, names: Any = None, /, **kw: Any) -> Any:
        if scope is None and "globals" not in kw:
            scope, names = frame.globals, local_variables(vm, frame) if names is None else names
        return vm.caller()(run, source, *(() if "globals" in kw or "locals" in kw else (scope, names)), **kw)

    return emulate


def build_class(vm: Interpreter, frame: Frame, body: Any, name: str, /, *written: Any, **options: Any) -> Any:
    if not isinstance(body, types.FunctionType) or code.unsupported(body):
        return vm.call(operator.call, lambda: builtins.__build_class__(body, name, *written, **options))
    bases = written if all(isinstance(base, type) for base in written) else vm.call(types.resolve_bases, written)
    meta = options.pop("metaclass", type(bases[0]) if bases else type)
    for base in bases if isinstance(meta, type) else ():
        meta = type(base) if meta in type(base).__mro__ else meta
    prepare = vm.call(getattr, meta, "__prepare__", None)
    names = {} if prepare is None or meta is type else vm.call(prepare, name, bases, **options)
    vm.interpret(body, (), {}, names)
    if bases is not written:
        vm.call(operator.setitem, names, "__orig_bases__", written)
    return vm.call(meta, name, bases, names, **options)


_WITHOUT_ARGUMENTS: dict[int, Callable[..., Any]] = {
    id(super): implicit_super,
    id(locals): local_variables,
    id(vars): local_variables,
    id(globals): lambda vm, frame: frame.globals,
    id(dir): lambda vm, frame: sorted(local_variables(vm, frame)),
}
_WITH_ARGUMENTS: dict[int, Callable[..., Any]] = {
    id(eval): _in_scope(eval),
    id(exec): _in_scope(exec),
    id(builtins.__build_class__): build_class,
}


def emulation(fn: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    return (_WITH_ARGUMENTS if args else _WITHOUT_ARGUMENTS).get(id(fn))
