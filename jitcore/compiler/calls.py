"""Writes the source of a linked trace, in which a verified kernel is launched without any Python function between.

Each kernel becomes an attempt at a direct launch, followed by a call of its Launcher if that attempt was not possible
or failed. So the same code serves before the first launch has been checked, and after another executor has taken over.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jitcore import _torch
from jitcore.compiler import views
from jitcore.compiler.recycling import recycle
from jitcore.executors.launcher import Launcher, Profiled
from jitcore.executors.protocol import Convention
from jitcore.ir import prims, traits
from jitcore.ir.checks import CONFORM
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Kernel


class Revocable(Exception):
    """Wraps an error that a linked trace raised at a point where what it had done could still be taken back."""


class Target(NamedTuple):
    """What a node with a description is bound to."""

    fn: Any
    convention: Convention | None = None


class LinkedPrinter(Printer):
    """Its own names start with an underscore, which those of a trace never do."""

    def __init__(self, targets: Mapping[Op, Target], revocable: int) -> None:
        super().__init__()
        self.targets, self.revocable = targets, revocable
        self.namespace |= {"_Revocable": Revocable, "_Profiled": Profiled, "_profiling": _torch.profiling}
        self._contexts: dict[Callable[[], Any], int] = {}
        self._current: set[int] = set()  # the contexts that have been read since anything could have changed them
        self._fresh: set[Proxy] = set()  # allocated for a direct launch, and so aligned
        # A fresh output that is only reshaped is allocated in the shape of that view, which then need not be made.
        self._reshapes: dict[Proxy, Node] = {}
        self._factors: set[Node] = set()
        self._donors: dict[Proxy, Proxy] = {}

    def body(self, lines: list[str], trace: Trace, margin: str) -> None:
        self._reshapes = views.sole_reshapes(trace)
        trace, self._donors = recycle(trace, self._is_launched_directly, self._reshapes)
        self._factors = views.factor_views(trace)
        if early := trace.nodes[: self.revocable]:
            lines.append(f"{margin}try:")
            self.nodes(lines, early, trace.ambient, f"{margin}    ")
            lines += [f"{margin}except Exception as _error:", f"{margin}    raise _Revocable(_error)"]
        super().body(lines, replace(trace, nodes=trace.nodes[self.revocable :]), margin)

    def _is_launched_directly(self, node: Node) -> bool:
        return node.op in self.targets and self.targets[node.op].convention is not None

    def callee(self, op: Op) -> str:
        if op not in self.targets:
            return super().callee(op)
        self.namespace[op.name] = self.targets[op].fn
        return op.name

    def statements(self, node: Node) -> list[str]:
        if node.op.kind is Kind.VIEW:
            return self._view(node)
        if (target := self.targets.get(node.op)) and target.convention:
            return self._launch(node, target.fn, target.convention)
        if node.op.kind is Kind.OPAQUE or not (
            target or node.op.kind in prims.KINDS or node.op is CONFORM or traits.has(node, Trait.ATEN)
        ):
            self._current.clear()  # it may switch the stream or the device
        return [self.statement(node)]

    def _view(self, node: Node) -> list[str]:
        base, name = node.args[0], node.result.name
        if base in self._reshapes and base in self._fresh:
            return [f"{name} = {base.name}"]
        if node not in self._factors:
            return [f"{name} = {self._as_strided(node)}"]
        self.namespace[kept := f"_kept_{name}"] = views.KeptViews()
        make = f"{kept}.keep({base.name}, {self._as_strided(node)})"
        return [f"{name} = {kept}.get({base.name}.data_ptr())", f"if {name} is None: {name} = {make}"]

    def _as_strided(self, view: Node) -> str:
        base, shape, strides, shift = view.args
        offset = "" if shift == 0 else f", {base.name}.storage_offset() + {self.expression(shift)}"
        return f"{base.name}.as_strided({self.expression(shape)}, {self.expression(strides)}{offset})"

    def _context(self, read: Callable[[], Any]) -> tuple[int, list[str]]:
        """Return the number of a context, and the lines that read it unless it is current."""
        n = self._contexts.setdefault(read, len(self._contexts))
        if n in self._current:
            return n, []
        self._current.add(n)
        self.namespace[f"_read_context{n}"] = read
        return n, [
            f"_context{n}, _empty{n} = _read_context{n}()",
            f"if _profiling(): _context{n} = _Profiled(_context{n})",
        ]

    def _launch(self, node: Node, launcher: Launcher, convention: Convention) -> list[str]:
        """Return an attempt at a direct launch, and then the call of the Launcher."""
        n, reading = self._context(convention.read_context)
        self.namespace[table := f"_{node.op.name}"] = launcher.direct
        key = ", ".join([f"_context{n}", *map(self.expression, convention.bound_to)])
        allocate = self.expression(convention.allocate) if convention.allocate else f"_empty{n}"
        attempt = [f"_launch, _sizes = {table}[{key}]", *self._direct(node, launcher.kernel, convention, allocate)]
        reshaped = (self._reshapes[out] for out in node.outputs if out in self._reshapes and out in self._fresh)
        indirect = [self.statement(node), *(f"{view.args[0].name} = {self._as_strided(view)}" for view in reshaped)]
        # An error that lasts comes again in the Launcher, which knows what to do about it.
        handler = ["except Exception:", "    _launch = None", "if _launch is None:"]
        return [*reading, "try:", *_indented(attempt), *handler, *_indented(indirect)]

    def _direct(self, node: Node, kernel: Kernel, convention: Convention, allocate: str) -> list[str]:
        """Return the lines that test alignment, allocate the outputs and call `_launch`."""
        # `kernel` may be an equal one from another place, whose values have other names.
        inputs, outputs = kernel.region.inputs, kernel.region.outputs
        ours = dict(zip(inputs, node.args)) | dict(zip(outputs, node.result))
        addresses = {proxy: f"{ours[proxy].name}.data_ptr()" for proxy in convention.tensors}
        addresses |= {proxy: f"int({ours[proxy].name})" for proxy in convention.by_value}
        doubtful = {
            p: aligned for p, aligned in convention.aligned.items() if not aligned or ours[p] not in self._fresh
        }
        lines = _alignment_tests(doubtful, addresses)
        for out in outputs:
            if donor := kernel.reuse.get(out):
                lines.append(f"{ours[out].name} = {ours[donor].name}")
                continue
            shaped = self._reshapes[ours[out]].result if ours[out] in self._reshapes else out
            dead = self._donors.get(ours[out])
            memory = dead.name if dead else f"{allocate}{self.expression((*shaped.layout, out.dtype))}"
            lines.append(f"{ours[out].name} = {memory}")
            self._fresh.add(ours[out])
        sizes = ["*_sizes"] if convention.bound_to else []
        arguments = ", ".join([*addresses.values(), *sizes, *map(self.expression, convention.numbers)])
        if convention.pack:
            arguments = (
                f"({arguments},)" if convention.pack is tuple else f"{self.expression(convention.pack)}({arguments})"
            )
        return [
            *lines,
            f"if _launch({arguments}): raise IndexError" if convention.returns_status else f"_launch({arguments})",
        ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _alignment_tests(expected: Mapping[Proxy, bool], addresses: dict[Proxy, str]) -> list[str]:
    """Return lines that raise unless tensors are aligned as expected. `addresses` gets the variables that they set."""
    lines = []
    for number, proxy in enumerate(expected):
        lines.append(f"_address{number} = {addresses[proxy]}")
        addresses[proxy] = f"_address{number}"
    aligned = " | ".join(addresses[proxy] for proxy, is_so in expected.items() if is_so)
    faults = [f"({aligned}) & 15"] if aligned else []
    faults += [f"not {addresses[proxy]} & 15" for proxy, is_so in expected.items() if not is_so]
    return [*lines, f"if {' or '.join(faults)}: raise LookupError"] if faults else []
