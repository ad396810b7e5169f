"""Writes the source of a linked trace, which launches each checked kernel without calling a Python function.

Each kernel becomes an attempt at a direct launch, followed by a call of its Launcher if that attempt was not possible
or failed. So the same code serves before the first launch has been checked, and after another executor has taken over.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jitcore import _torch
from jitcore.compiler import views
from jitcore.compiler.recycling import recycle
from jitcore.executors.launcher import Launcher, Profiled
from jitcore.executors.protocol import Convention
from jitcore.ir import prims, traits
from jitcore.ir.checks import CONFORM, check
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Kernel

_OPERATORS: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.pow: "{} ** {}",
    operator.neg: "-{}",
}


class RecoverableError(Exception):
    """Wraps an error that a linked trace raised early enough for the run to be rolled back."""


class Target(NamedTuple):
    """What linked code calls for a kernel or a CUDA graph."""

    fn: Any  # a kernel's Launcher, or the callable that runs a graph
    convention: Convention | None = None  # how to launch the kernel directly, if that is possible


class LinkedPrinter(Printer):
    """Prints a trace as the Python that runs.

    The variables that it adds start with an underscore, so they cannot clash with the names of a trace.
    """

    def __init__(self, targets: Mapping[Op, Target], recoverable: int) -> None:
        super().__init__()
        self.targets, self.recoverable = targets, recoverable
        self.namespace |= {"_RecoverableError": RecoverableError, "_Profiled": Profiled, "_profiling": _torch.profiling}
        # A context is what a launch depends on besides its arguments, such as the stream. Each reader gets a number.
        self._contexts: dict[Callable[[], Any], int] = {}
        self._valid_contexts: set[int] = (
            set()
        )  # the contexts that have been read since anything could have changed them
        self._fresh: set[Proxy] = set()  # outputs that were allocated for a direct launch, and so are aligned
        # A fresh output that is only reshaped is allocated in the shape of that view, which then need not be made.
        self._reshapes: dict[Proxy, Node] = {}
        self._kept_views: set[Node] = set()  # the views that are kept between calls
        self._donors: dict[Proxy, Proxy] = {}  # for some outputs, the dead value whose memory they take

    def body(self, lines: list[str], trace: Trace, margin: str) -> None:
        self._reshapes = views.sole_reshapes(trace)
        trace, self._donors = recycle(trace, self._is_launched_directly, self._reshapes)
        self._kept_views = views.matmul_operand_views(trace)
        if early := trace.nodes[: self.recoverable]:
            lines.append(f"{margin}try:")
            self.nodes(lines, early, trace.ambient, f"{margin}    ")
            lines += [f"{margin}except Exception as _error:", f"{margin}    raise _RecoverableError(_error)"]
        super().body(lines, replace(trace, nodes=trace.nodes[self.recoverable :]), margin)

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
        if line := self._on_numbers(node):
            return [line]
        if self._may_change_context(node):
            self._valid_contexts.clear()
        return [self.statement(node)]

    def _on_numbers(self, node: Node) -> str | None:
        """Return a line without a call for arithmetic on numbers, of which an optimizer has much, or else None."""
        if node.op.kind is not Kind.OPAQUE or node.observed or any(isinstance(v, Proxy) for v in node.inputs):
            return None
        if node.op.name.startswith("operator.") and node.op.fn in _OPERATORS and node.outputs and not node.kwargs:
            operands = (f"({self.expression(argument)})" for argument in node.args)
            return f"{node.result.name} = {_OPERATORS[node.op.fn].format(*operands)}"
        if node.op.fn is check and type(expected := node.args[1]) is str:
            value = self.expression(node.args[0])
            return f"if type({value}) is not str or {value} != {expected!r}: {self.statement(node)}"
        return None

    def _may_change_context(self, node: Node) -> bool:
        """Return whether a node may run arbitrary code, which could switch the stream or the device."""
        if node.op.kind is Kind.OPAQUE:
            return True
        is_ours = node.op in self.targets or node.op.kind in prims.KINDS or node.op is CONFORM
        return not (is_ours or traits.has(node, Trait.ATEN))

    def _view(self, node: Node) -> list[str]:
        """Return the lines for a view, which avoid making it where they can."""
        base, name = node.args[0], node.result.name
        if base in self._reshapes and base in self._fresh:
            return [f"{name} = {base.name}"]
        if node not in self._kept_views:
            return [f"{name} = {self._as_strided(node)}"]
        self.namespace[kept := f"_kept_{name}"] = views.KeptViews()
        make = f"{kept}.keep({base.name}, {self._as_strided(node)})"
        return [f"{name} = {kept}.get({base.name}.data_ptr())", f"if {name} is None: {name} = {make}"]

    def _as_strided(self, view: Node) -> str:
        base, shape, strides, shift = view.args
        offset = "" if shift == 0 else f", {base.name}.storage_offset() + {self.expression(shift)}"
        return f"{base.name}.as_strided({self.expression(shape)}, {self.expression(strides)}{offset})"

    def _context(self, read: Callable[[], Any]) -> tuple[int, list[str]]:
        """Return the number of a context, and the lines that read it, or no lines if its last reading still holds."""
        n = self._contexts.setdefault(read, len(self._contexts))
        if n in self._valid_contexts:
            return n, []
        self._valid_contexts.add(n)
        self.namespace[f"_read_context{n}"] = read
        return n, [
            f"_context{n}, _empty{n} = _read_context{n}()",
            f"if _profiling(): _context{n} = _Profiled(_context{n})",
        ]

    def _launch(self, node: Node, launcher: Launcher, convention: Convention) -> list[str]:
        """Return the lines that attempt a direct launch of a kernel, and call its Launcher if that fails."""
        n, reading = self._context(convention.read_context)
        self.namespace[table := f"_{node.op.name}"] = launcher.direct
        key = ", ".join([f"_context{n}", *map(self.expression, convention.bound_to)])
        allocate = self.expression(convention.allocate) if convention.allocate else f"_empty{n}"
        attempt = [f"_launch, _sizes = {table}[{key}]", *self._direct(node, launcher.kernel, convention, allocate)]
        reshaped = (self._reshapes[out] for out in node.outputs if out in self._reshapes and out in self._fresh)
        indirect = [self.statement(node), *(f"{view.args[0].name} = {self._as_strided(view)}" for view in reshaped)]
        # The error is dropped. If its cause persists, the Launcher meets it too, and knows what to do about it.
        handler = ["except Exception:", "    _launch = None", "if _launch is None:"]
        return [*reading, "try:", *_indented(attempt), *handler, *_indented(indirect)]

    def _direct(self, node: Node, kernel: Kernel, convention: Convention, allocate: str) -> list[str]:
        """Return the lines that test alignment, allocate the outputs and call `_launch`."""
        # `kernel` may be an equal one from another place in the trace, whose values have other names.
        actual = dict(zip(kernel.region.inputs, node.args)) | dict(zip(kernel.region.outputs, node.result))
        addresses = {proxy: f"{actual[proxy].name}.data_ptr()" for proxy in convention.tensors}
        addresses |= {proxy: f"int({actual[proxy].name})" for proxy in convention.by_value}
        to_test = {
            proxy: is_aligned
            for proxy, is_aligned in convention.aligned.items()
            if not (is_aligned and actual[proxy] in self._fresh)
        }
        tests = _alignment_tests(to_test, addresses)
        return [*tests, *self._allocations(kernel, actual, allocate), self._call(convention, addresses.values())]

    def _allocations(self, kernel: Kernel, actual: Mapping[Proxy, Proxy], allocate: str) -> list[str]:
        """Return the lines that give each output its memory. `actual` maps the kernel's values to the trace's."""
        lines = []
        for formal in kernel.region.outputs:
            output = actual[formal]
            if overwritten := kernel.reuse.get(formal):
                view = "" if overwritten.layout == formal.layout else f".as_strided{self.expression(formal.layout)}"
                lines.append(f"{output.name} = {actual[overwritten].name}{view}")
                continue
            shaped = self._reshapes[output].result if output in self._reshapes else formal
            donor = self._donors.get(output)
            memory = donor.name if donor else f"{allocate}{self.expression((*shaped.layout, formal.dtype))}"
            lines.append(f"{output.name} = {memory}")
            self._fresh.add(output)
        return lines

    def _call(self, convention: Convention, addresses: Iterable[str]) -> str:
        """Return the line that calls `_launch` with these addresses."""
        sizes = ["*_sizes"] if convention.bound_to else []
        arguments = ", ".join([*addresses, *sizes, *map(self.expression, convention.numbers)])
        if convention.pack is tuple:
            arguments = f"({arguments},)"
        elif convention.pack:
            arguments = f"{self.expression(convention.pack)}({arguments})"
        return f"if _launch({arguments}): raise IndexError" if convention.returns_status else f"_launch({arguments})"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _alignment_tests(expected: Mapping[Proxy, bool], addresses: dict[Proxy, str]) -> list[str]:
    """Return lines that raise unless each tensor's address is, or is not, a multiple of 16 as `expected`.

    The lines store these addresses in variables, whose names replace the expressions in `addresses`.
    """
    lines = []
    for number, proxy in enumerate(expected):
        lines.append(f"_address{number} = {addresses[proxy]}")
        addresses[proxy] = f"_address{number}"
    aligned = " | ".join(addresses[proxy] for proxy, is_aligned in expected.items() if is_aligned)
    faults = [f"({aligned}) & 15"] if aligned else []
    faults += [f"not {addresses[proxy]} & 15" for proxy, is_aligned in expected.items() if not is_aligned]
    return [*lines, f"if {' or '.join(faults)}: raise LookupError"] if faults else []
