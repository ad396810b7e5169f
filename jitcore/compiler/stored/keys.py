"""Describes everything that lowering and the passes read, so that equal descriptions mean equal results.

The rule is that nothing is taken on trust: an object that is not known to be fully described makes the trace
`Unkeyable`. That covers all code of the program's that compiling runs or asks about, which may read any state at all:
custom ops, autograd.Functions, tensor subclasses, the policies of checkpoints, and the user's passes and executors.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import re
import struct
import sys
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import operators, settings
from jitcore.compiler.pipeline import Pipeline
from jitcore.executors.cpp import toolchain
from jitcore.executors.registry import EXECUTORS
from jitcore.frontend import kinds
from jitcore.frontend.guards.definitions import Definition
from jitcore.ir import modes, prims
from jitcore.ir.sizes import Expression
from jitcore.ir.trace import Checkpoint, Kind, Location, Mode, Node, Observed, Op, Trace, Variation
from jitcore.ir.values import Names, Proxy, Sizes, Storage, Value

# The types whose `repr` says all.
_LITERALS = frozenset((
    int, bool, str, bytes, type(None), type(...), range, torch.dtype, torch.device, torch.layout, torch.memory_format,
    torch.Size,
))  # fmt: skip
_SEQUENCES = frozenset((tuple, list, Sizes, Mode, Observed, Variation))
# The fields are listed from the classes, so that a new one cannot be left out.
_FIELDS: dict[type, list[str]] = {
    cls: [field.name for field in fields(cls)] for cls in (Trace, Node, Op, Value, Proxy, Checkpoint)
}
_FIELDS |= {Storage: [], Names: [*vars(Names())], slice: ["start", "stop", "step"], complex: ["real", "imag"]}
_WITH_IDENTITY = frozenset((Op, Value, Proxy, Checkpoint, Storage, Names))
_OPS = (_torch.OpOverload, _torch.OpOverloadPacket)
_NAMED = (type, FunctionType, BuiltinFunctionType, *kinds.C_DESCRIPTORS, *kinds.C_SLOTS)
_TENSOR_CLASSES = (torch.Tensor, torch.nn.Parameter)
_PURE_MODULES = ("_operator", "math", "builtins")
_VARIABLE_PREFIXES = ("TORCH_", "PYTORCH_", "ATEN_")


class Unkeyable(Exception):
    """Raised for a trace whose compilation may depend on something that no key can describe."""


def _source_digest() -> str:
    """Return a digest of jitcore's own source, which may have been edited without a change of version."""
    root, found = Path(__file__).parents[2], hashlib.sha256()
    for folder, _, names in sorted(os.walk(root, followlinks=True)):
        for file in (Path(folder, name) for name in sorted(names) if re.fullmatch(r"\w+\.py", name)):
            found.update(b"%s\0%s\0" % (os.fsencode(file.relative_to(root)), file.read_bytes()))
    return found.hexdigest()


_SOURCE = _source_digest()  # this is read on import, since the files may change while the process runs the old code


@cache
def _builds() -> tuple[Any, ...]:
    return sys.version, torch.__config__.show(), *map(importlib.metadata.version, ("networkx", "sympy"))


def process_state() -> str:
    """Describe the versions of all that compiles, and the settings that it may read. A trace has its own modes."""
    replaced = operators.replaced_kernels()
    if traced := [name for name in replaced if any(word in name.rpartition("/")[2] for word in ("Auto", "Composite"))]:
        raise Unkeyable(f"the program has registered {traced[0]}")
    versions = _SOURCE, sys.modules["jitcore"].__version__, torch.__version__, _builds()
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES))
    switches = (
        _torch.interposed(),
        modes.current_gpu(),
        settings.for_compiler(),
        settings.kernel_settings(),
        settings.cpu_convolution_settings(),
        settings.einsum_settings(),
        settings.matmul_precision(torch.device("cpu")),
        [*map(settings.multiplies_slowly_on_cpu, prims.HALVES)],
    )
    # `x + y` is recorded as `operator.add`, whichever of torch's functions has been made `Tensor.__add__`.
    members = [item for cls in _TENSOR_CLASSES for item in vars(cls).items() if item[0] != "__slotnames__"]
    return repr((versions, variables, replaced, switches, [(name, _label(member)) for name, member in members]))


def compiler_for(pipeline: Pipeline, devices: set[torch.device]) -> str:
    """Describe what the passes learn from the executors and the options, for a trace on these devices."""
    executors = pipeline.executors
    if pipeline.user_passes or executors.has_claims or any(e not in EXECUTORS.values() for e in executors.executors):
        raise Unkeyable("it has a pass or an executor of the user's")
    chains = {str(d): [executor.name for executor in executors.chain(d)] for d in devices}
    machines = {str(device): executors.machine(device) for device in devices}
    compiler = toolchain.find().identity if any("cpp" in chain for chain in chains.values()) else None
    options = [(name, value) for name, value in vars(executors).items() if type(value) in (*_LITERALS, float)]
    return repr((sorted(chains.items()), sorted(machines.items()), compiler, options))


class Describer:
    """Turns traces and their parts into text. An object with an identity is spelt out once, and then numbered.

    A location is only numbered, so that moving a file or a line is no change. `borrowed` collects the objects that
    lowering shares with the source trace, and that a stored trace has to take from the process that loads it.
    """

    def __init__(self) -> None:
        self.borrowed: list[Any] = []
        self._numbers: dict[Any, int] = {}

    def source(self, trace: Trace) -> str:
        """Describe a source trace, without the text of its guards and effects, which compiling only passes on."""
        return self(replace(trace, prologue="", epilogue=""))

    def _each(self, items: Iterable[Any]) -> list[str]:
        """Describe some items. Most are literals, sizes or strides, and these take no call of their own."""
        return [
            repr(item)
            if type(item) in _LITERALS or (type(item) is tuple and _LITERALS.issuperset(map(type, item)))
            else self(item)
            for item in items
        ]

    def __call__(self, item: Any) -> str:
        kind = type(item)
        if kind in _LITERALS:
            return repr(item)
        if kind in _SEQUENCES:
            return f"{kind.__name__}({','.join(self._each(item))})"
        if kind in _WITH_IDENTITY:
            if item in self._numbers:
                return f"#{self._numbers[item]}"
            self._numbers[item] = len(self._numbers)
        if kind is Op:
            self.borrowed += (item, item.fn)
        elif kind is Storage or kind is Value:
            self.borrowed.append(item)
        if kind in _FIELDS:
            return f"{kind.__name__}({','.join(self._each(map(item.__getattribute__, _FIELDS[kind])))})"
        if kind is dict:
            return f"dict({','.join(map(self, item.items()))})"
        if kind is set or kind is frozenset:  # its values have been numbered already, since their order here is chance
            return f"set({','.join(sorted(map(self, item)))})"
        if issubclass(kind, Location):  # equal ones may lead to different instructions of the program
            self.borrowed.append(item)
            return f"@{[self._numbers.setdefault(key, len(self._numbers)) for key in (item, id(item))]}"
        if kind is float:
            return f"float({struct.pack('d', item).hex()})"  # a NaN has a sign
        return repr(item) if kind is Kind or issubclass(kind, Expression) else _function(item)


def _function(fn: Any) -> str:
    """Describe a function of torch, of jitcore or of Python itself. Raise Unkeyable for any other object."""
    kind = type(fn)
    if kind is FunctionType and _torch.is_operator(fn):
        # The recorder interprets a function that reaches the program's code, but one op may have replaced another.
        definitions = [Definition(fn, cls) for cls in _TENSOR_CLASSES]
        if not any(definition.is_patched for definition in definitions):
            return repr([_label(fn), *((name, _label(value)) for each in definitions for name, value in each.parts())])
    elif _is_known(fn):
        return _label(fn)
    raise Unkeyable(f"it uses {fn if issubclass(kind, _OPS) else fn.__qualname__ if kind in _NAMED else kind.__name__}")


def _is_known(fn: Any) -> bool:
    """Return whether the name of an object says all that it does, given the versions. None of its code is run."""
    kind = type(fn)
    if issubclass(kind, _OPS):
        return _torch.operator_name(fn).startswith("aten::")
    if kind is FunctionType:
        is_ours = str(fn.__globals__.get("__name__")).startswith("jitcore.")
        return is_ours and not fn.__closure__ and "<" not in fn.__qualname__
    if kind is type:
        return kinds.is_builtin_type(fn) and fn.__module__ == "builtins"
    return (kind is BuiltinFunctionType and fn.__module__ in _PURE_MODULES) or _torch.is_operator(fn)


def _label(value: Any) -> str:
    """Return the names of a function, class or module, the text of a constant, or else the name of the type."""
    kind = type(value)
    if kind in _LITERALS or kind is float or issubclass(kind, _OPS):
        return repr(value)
    if kind is tuple:
        return repr([*map(_label, value)])
    if kind is property:
        return _label(value.fget)
    if issubclass(kind, ModuleType):
        return repr(vars(value).get("__name__"))
    names = ("__module__", "__qualname__", "__name__") if issubclass(kind, _NAMED) else ()
    return repr([kind.__name__, *(getattr(value, name, None) for name in names)])
