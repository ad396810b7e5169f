"""Writes the source of a linked trace, in which a verified kernel is launched without any Python function between.

Each kernel becomes an attempt at a direct launch, followed by a call of its Launcher if that attempt was not possible
or failed. So the same code serves before the first launch has been checked, and after another executor has taken over.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jitcore import _torch
from jitcore.executors.launcher import Launcher, Profiled
from jitcore.executors.protocol import Convention
from jitcore.ir.printer import Printer, tuple_source
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.values import Proxy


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
        self._allocated: set[Proxy] = set()  # by kernels, and so aligned

    def body(self, lines: list[str], trace: Trace, margin: str) -> None:
        if early := trace.nodes[: self.revocable]:
            lines.append(f"{margin}try:")
            self.nodes(lines, early, trace.ambient, f"{margin}    ")
            lines += [f"{margin}except Exception as _error:", f"{margin}    raise _Revocable(_error)"]
        super().body(lines, replace(trace, nodes=trace.nodes[self.revocable :]), margin)

    def callee(self, op: Op) -> str:
        if op not in self.targets:
            return super().callee(op)
        self.namespace[op.name] = self.targets[op].fn
        return op.name

    def statements(self, node: Node) -> list[str]:
        if node.op.kind is Kind.VIEW:
            return [self._view(node)]
        if (target := self.targets.get(node.op)) and target.convention:
            return self._launch(node, target.fn, target.convention)
        if node.op.kind is Kind.OPAQUE or not (target or node.op.name.startswith(("aten.", "prims."))):
            self._current.clear()  # it may switch the stream or the device
        return [self.statement(node)]

    def _view(self, node: Node) -> str:
        base, shape, strides, shift = node.args
        offset = "" if shift == 0 else f", {base.name}.storage_offset() + {self.expression(shift)}"
        return (
            f"{node.result.name} = {base.name}.as_strided({self.expression(shape)}, {self.expression(strides)}{offset})"
        )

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
        # The launcher may have been made for an equal kernel, whose values have other names.
        kernel, (n, reading) = launcher.kernel, self._context(convention.read_context)
        ours = dict(
            zip(
                (*kernel.region.inputs, *kernel.region.outputs), (*node.args[: len(kernel.region.inputs)], *node.result)
            )
        )
        self.namespace[table := f"_{node.op.name}"] = launcher.direct
        key = ", ".join([f"_context{n}", *map(self.expression, convention.bound_to)])
        attempt = [f"_launch, _sizes = {table}[{key}]"]
        addresses = {p: f"{ours[p].name}.data_ptr()" for p in convention.tensors}
        addresses |= {p: f"int({ours[p].name})" for p in convention.by_value}
        doubtful = {p: so for p, so in convention.aligned.items() if not (so and ours[p] in self._allocated)}
        attempt += _alignment_tests(doubtful, addresses)
        allocate = self.expression(convention.allocate) if convention.allocate else f"_empty{n}"
        for out in kernel.region.outputs:
            if donor := kernel.reuse.get(out):
                attempt.append(f"{ours[out].name} = {ours[donor].name}")
            else:
                attempt.append(f"{ours[out].name} = {allocate}{self.expression((*out.layout, out.dtype))}")
                self._allocated.add(ours[out])
        arguments = [
            *addresses.values(),
            *["*_sizes"] * bool(convention.bound_to),
            *map(self.expression, convention.numbers),
        ]
        call = f"_launch({tuple_source(arguments) if convention.packed else ', '.join(arguments)})"
        attempt.append(f"if {call}: raise IndexError" if convention.returns_status else call)
        # An error that is not passing comes again in the Launcher, which knows what to do about it.
        indirect = ["except Exception:", "    _launch = None", "if _launch is None:", f"    {self.statement(node)}"]
        return [*reading, "try:", *(f"    {line}" for line in attempt), *indirect]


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
