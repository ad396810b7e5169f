"""Turns generated source into functions that show in tracebacks and debuggers."""

from __future__ import annotations

import itertools
import linecache
import math
import operator
import weakref
from types import SimpleNamespace
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import bindings, checks, modes, prims, traits
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.traits import Trait

_serial = itertools.count()
_PRIMS = (
    *prims.OPS.values(),
    prims.SEED,
    prims.DEVICE_SEED,
    *checks.CHECKS,
    checks.CONFORM,
    checks.REBIND,
    checks.NAME,
    checks.UNWRAP,
    checks.WAIT,
)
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


def define(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """Run `source` and return what it binds to `name`."""
    file = f"<jitcore {name} {next(_serial)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {"__name__": "jitcore.generated", **NAMESPACE, **namespace}
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    result = scope.pop(name)
    weakref.finalize(result, linecache.cache.pop, file, None).atexit = False
    return result


def to_function(trace: Trace, printer: Printer | None = None) -> Any:
    printer = printer or Printer()
    source = printer.function(trace)
    calls_aten = any(node.op.kind is Kind.LIBRARY for node in trace.nodes) and not any(map(_holds_an_op, trace.nodes))
    return define(
        trace.name, source, printer.namespace | ({"aten": bindings.aten_for(trace.nodes)} if calls_aten else {})
    )


def _holds_an_op(node: Node) -> bool:
    """Whether its code names a part of `aten` that is not an overload which it calls."""
    return node.op is checks.CHECK_RAISES or (
        traits.has(node, Trait.ATEN) and isinstance(node.op.fn, _torch.OpOverloadPacket)
    )


_HOMES = {
    "torch.Tensor": torch.Tensor,
    "torch": torch,
    "F": torch.nn.functional,
    "operator": operator,
    "math": math,
    **{f"torch.{name}": getattr(torch, name) for name in ("linalg", "fft", "special", "autograd", "Generator")},
}


def path_to(fn: Any) -> str | None:
    """A dotted name by which generated code reaches `fn`."""
    if isinstance(fn, (_torch.OpOverload, _torch.OpOverloadPacket)):
        return str(fn) if str(fn).startswith("aten.") else f"torch.ops.{fn}"
    name = getattr(fn, "__name__", "")
    for prefix, home in _HOMES.items():
        attribute = name.removeprefix(f"{prefix.rpartition('.')[2]}_")
        found = getattr(home, attribute, None) if isinstance(home, type) else vars(home).get(attribute)
        if found is fn:
            return f"{prefix}.{attribute}"
    return None
