"""Compiles traces and other generated source into functions whose lines show in tracebacks and debuggers."""

from __future__ import annotations

import itertools
import linecache
import math
import operator
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import bindings, checks, gradients, modes, prims, redrawing, traits
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.traits import Trait

_serial = itertools.count()
_PRIMS = (
    *prims.OPS.values(),
    prims.SEED,
    prims.DEVICE_SEED,
    prims.RESERVE,
    prims.DEVICE_RESERVE,
    prims.DEVICE_NUMBERS,
    gradients.GRADIENTS,
    gradients.AS_GRADIENT,
    redrawing.GENERATOR_STATE,
    redrawing.REDRAW,
    *checks.CHECKS,
    checks.ALIGN,
    checks.CONFORM,
    checks.REBIND,
    checks.NAME,
    checks.REFUSE_OVERFLOW,
    checks.UNWRAP,
    checks.WAIT,
)
# The globals of all generated code.
NAMESPACE = {
    "torch": torch,
    "F": torch.nn.functional,
    "aten": torch.ops.aten,
    "prims": SimpleNamespace(**{prims.short_name(op): op.fn for op in _PRIMS}),
    "operator": operator,
    "math": math,
    "mode": modes.mode,
    "below_autograd": _torch.below_autograd,
}


# Takes the source of a module and the name of its file. `compiler/stored` puts a cache in its place.
to_code: Callable[[str, str], CodeType] = partial(compile, mode="exec", dont_inherit=True)


def globals_for(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return new globals for generated code that also uses the names in `namespace`."""
    return {"__name__": "jitcore.generated", **NAMESPACE, **namespace}


def define(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """Run `source` with `namespace` added to its globals, and return the function that it binds to `name`.

    The source stays in `linecache` for as long as the function lives.
    """
    file = f"<jitcore {name} {next(_serial)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(to_code(source, file), scope := globals_for(namespace))
    result = scope.pop(name)
    weakref.finalize(result, linecache.cache.pop, file, None).atexit = False
    return result


def to_function(trace: Trace, printer: Printer | None = None) -> Any:
    """Compile a trace into a Python function. Pass a `printer` to customise the source or to read its line table."""
    printer = printer or Printer()
    printer.binds_paths = True
    source = printer.function(trace)
    namespace = dict(printer.namespace)
    if any(node.op.kind is Kind.LIBRARY for node in trace.nodes) and not any(map(_needs_real_aten, trace.nodes)):
        namespace["aten"] = bindings.aten_for(trace.nodes)
    return define(trace.name, source, namespace)


def _needs_real_aten(node: Node) -> bool:
    """Return whether a node's code may use `aten` other than to call an overload, which `aten_for` cannot serve."""
    return node.op in (checks.CHECK_RAISES, redrawing.REDRAW) or (
        traits.has(node, Trait.ATEN) and isinstance(node.op.fn, _torch.OpOverloadPacket)
    )


# The namespaces in which `path_to` looks for a function, by their names in generated code.
_NAMESPACES = {
    "torch.Tensor": torch.Tensor,
    "torch": torch,
    "F": torch.nn.functional,
    "operator": operator,
    "math": math,
    **{f"torch.{name}": getattr(torch, name) for name in ("linalg", "fft", "special", "autograd", "Generator")},
}


def path_to(fn: Any) -> str | None:
    """Return a dotted name by which generated code can reach `fn`, or None if there is none."""
    if isinstance(fn, (_torch.OpOverload, _torch.OpOverloadPacket)):
        return str(fn) if str(fn).startswith("aten.") else f"torch.ops.{fn}"
    name = getattr(fn, "__name__", "")
    for prefix, owner in _NAMESPACES.items():
        attribute = name.removeprefix(f"{prefix.rpartition('.')[2]}_")  # `torch.linalg.norm` is called "linalg_norm"
        found = getattr(owner, attribute, None) if isinstance(owner, type) else vars(owner).get(attribute)
        if found is fn:
            return f"{prefix}.{attribute}"
    return None
