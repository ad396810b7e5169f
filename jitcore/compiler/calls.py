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
from jitcore.compiler import arena, views
from jitcore.compiler.recycling import recycle
from jitcore.executors.launcher import Launcher, Profiled, profiled
from jitcore.executors.protocol import Convention, Function
from jitcore.ir import prims, traits
from jitcore.ir.checks import ALIGN, CONFORM, check
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of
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
    """What linked code calls for a kernel, a small product or a CUDA graph."""

    fn: Any  # a kernel's Launcher, or the callable that runs a product or a graph
    convention: Convention | None = None  # how to launch it directly, if that is possible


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
        self._bases: dict[Proxy, Proxy] = {}  # the base that stands in for each view of which only the address is used
        self._kept_views: set[Node] = set()  # the views that are kept between calls
        self._sole_owners: set[Proxy] = set()  # the outputs that the caller must not find to be views
        self._donors: dict[Proxy, Proxy] = {}  # for some outputs, the dead value whose memory they take
        self._offsets: dict[Proxy, int] = {}  # for the outputs that lie in the arena, where
        self._in_arena: set[Storage] = set()

    def body(self, lines: list[str], trace: Trace, margin: str) -> None:
        self._reshapes, self._bases = unmade = views.unmade_views(trace)
        aliases = {*self._bases, *(view.result for view in self._reshapes.values())}
        nbytes, self._offsets = arena.plan(trace, self._convention, aliases)
        self._in_arena = storages_of(self._offsets)
        if self._offsets:
            self.namespace |= {"_allocate_arena": arena.allocate, "_as_tensor": arena.as_tensor}
            lines.append(f"{margin}_arena, _start = _allocate_arena({nbytes})")
        trace, self._donors = recycle(trace, self._convention, unmade, self._in_arena)
        self._kept_views, self._sole_owners = views.matmul_operand_views(trace), views.sole_owners(trace)
        if early := trace.nodes[: self.recoverable]:
            lines.append(f"{margin}try:")
            self.nodes(lines, early, trace.ambient, f"{margin}    ")
            lines += [f"{margin}except Exception as _error:", f"{margin}    raise _RecoverableError(_error)"]
        super().body(lines, replace(trace, nodes=trace.nodes[self.recoverable :]), margin)

    def _convention(self, node: Node) -> Convention | None:
        """Return how a node is launched directly, or None if it is not."""
        return self.targets[node.op].convention if node.op in self.targets else None

    def _is_in_arena(self, value: Any) -> bool:
        return isinstance(value, Proxy) and value.storage in self._in_arena

    def callee(self, op: Op) -> str:
        if op not in self.targets:
            return super().callee(op)
        self.namespace[op.name] = self.targets[op].fn
        return op.name

    def statements(self, node: Node) -> list[str]:
        if node.op.kind is Kind.VIEW:
            return self._view(node)
        if (target := self.targets.get(node.op)) and target.convention:
            write = self._multiply if views.is_small_product(node) else self._launch
            return write(node, target.fn, target.convention)
        if line := self._on_numbers(node):
            return [line]
        if arena.is_item(node) and self._is_in_arena(node.args[0]):
            return self._item(node)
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

    def _item(self, node: Node) -> list[str]:
        """Return the lines that read the only element of a temporary in the arena."""
        held, c_type = node.args[0].name, arena.C_TYPES[node.args[0].dtype]
        self.namespace[at := f"_{c_type.__name__}_at"] = c_type.from_address
        return [f"if type({held}) is int: {node.result.name} = {at}({held}).value", f"else: {self.statement(node)}"]

    def _may_change_context(self, node: Node) -> bool:
        """Return whether a node may run arbitrary code, which could switch the stream or the device."""
        if node.op.kind is Kind.OPAQUE:
            return True
        is_ours = node.op in self.targets or node.op.kind in prims.KINDS or node.op in (ALIGN, CONFORM)
        return not (is_ours or traits.has(node, Trait.ATEN))

    def _view(self, node: Node) -> list[str]:
        """Return the lines for a view, which avoid making it where they can."""
        base, name = node.args[0], node.result.name
        if node.result in self._bases or (base in self._reshapes and base in self._fresh):
            return [f"{name} = {base.name}"]
        if node not in self._kept_views:
            return [f"{name} = {self._as_strided(node)}"]
        self.namespace[kept := f"_kept_{name}"] = views.KeptViews()
        make = f"{kept}.keep({base.name}, {self._as_strided(node)})"
        return [f"{name} = {kept}.get({base.name}.data_ptr())", f"if {name} is None: {name} = {make}"]

    def _as_strided(self, view: Node) -> str:
        base, shape, strides, shift = view.args
        offset = "" if shift == 0 else f", {base.name}.storage_offset() + {self.expression(shift)}"
        text = f"{base.name}.as_strided({self.expression(shape)}, {self.expression(strides)}{offset})"
        return self._detached(text, view.result)

    def _detached(self, view: str, value: Proxy) -> str:
        """Return the text of a view that defines `value`, with its base forgotten if the caller cannot have that."""
        return f"{view}.detach()" if value in self._sole_owners else view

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

    def _multiply(self, node: Node, function: Function, convention: Convention) -> list[str]:
        """Return the lines that allocate the result of a small product and launch it."""
        n, reading = self._context(convention.read_context)
        *bias, left, right = node.args
        name = f"_multiply_{node.result.name}"
        self.namespace |= {name: function, "_profiled": profiled}
        arguments = ", ".join(tensor.name for tensor in (left, right, node.result, *bias))
        in_range = f"_profiled({_torch.operator_name(node.op.fn)!r}, {name}, {arguments})"
        launch = f"{name}({arguments}) if type(_context{n}) is not _Profiled else {in_range}"
        return [*reading, self._allocation(node.result, f"_empty{n}"), launch]

    def _launch(self, node: Node, launcher: Launcher, convention: Convention) -> list[str]:
        """Return the lines that attempt a direct launch of a kernel, and call its Launcher if that fails."""
        n, reading = self._context(convention.read_context)
        self.namespace[table := f"_{node.op.name}"] = launcher.direct
        key = ", ".join([f"_context{n}", *map(self.expression, convention.bound_to)])
        allocate = self.expression(convention.allocate) if convention.allocate else f"_empty{n}"
        attempt = [f"_launch, _sizes = {table}[{key}]", *self._direct(node, launcher.kernel, convention, allocate)]
        reshaped = (self._reshapes[out] for out in node.outputs if out in self._reshapes and out in self._fresh)
        held = filter(self._is_in_arena, node.inputs)
        indirect = [f"{v.name} = _as_tensor{self.expression((v, *v.layout, v.dtype))}" for v in held]
        indirect += [self.statement(node), *(f"{view.args[0].name} = {self._as_strided(view)}" for view in reshaped)]
        # The error is dropped. If its cause persists, the Launcher meets it too, and knows what to do about it.
        handler = ["except Exception:", "    _launch = None", "if _launch is None:"]
        return [*reading, "try:", *_indented(attempt), *handler, *_indented(indirect)]

    def _direct(self, node: Node, kernel: Kernel, convention: Convention, allocate: str) -> list[str]:
        """Return the lines that test alignment, allocate the outputs and call `_launch`."""
        # `kernel` may be an equal one from another place in the trace, whose values have other names.
        actual = dict(zip(kernel.region.inputs, node.args)) | dict(zip(kernel.region.outputs, node.result))
        suffix = "" if convention.takes_tensors else ".data_ptr()"
        addresses = {proxy: actual[proxy].name + suffix for proxy in convention.tensors}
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
            overwritten = kernel.reuse.get(formal)
            if overwritten and not self._is_in_arena(output) and not self._is_in_arena(actual[overwritten]):
                memory = actual[overwritten].name
                if overwritten.layout != formal.layout:
                    memory = self._detached(f"{memory}.as_strided{self.expression(formal.layout)}", output)
                lines.append(f"{output.name} = {memory}")
            else:
                lines.append(self._allocation(output, allocate))
        return lines

    def _allocation(self, output: Proxy, allocate: str) -> str:
        """Return the line that gives an output its place in the arena, the memory of its donor, or else new memory."""
        self._fresh.add(output)
        if output in self._offsets:
            return f"{output.name} = _start + {self._offsets[output]}"
        shaped = self._reshapes[output].result if output in self._reshapes else output
        donor = self._donors.get(output)
        memory = donor.name if donor else f"{allocate}{self.expression((*shaped.layout, output.dtype))}"
        return f"{output.name} = {memory}"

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
