"""Prints traces as Python source. Users read the same source that `codegen` compiles and runs."""

from __future__ import annotations

import keyword
import linecache
import math
import os
from functools import cache
from typing import Any

import torch

from jitcore.ir.sizes import Expression
from jitcore.ir.trace import Location, Mode, Node, Op, Trace
from jitcore.ir.values import Proxy, Sizes, Value

# The types whose `repr` is source that evaluates to an equal object.
_REPR_IS_SOURCE = (bool, int, str, bytes, range, type(None), torch.dtype, torch.layout, torch.memory_format)


def one_line(text: str) -> str:
    """Replace line breaks and other unprintable characters with spaces, so that `text` is safe in a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def tuple_source(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def keyword_source(name: str, value: str) -> str:
    """Return source for a keyword argument, whose name need not be an identifier."""
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{name}={value}" if plain else f"**{{{str.__repr__(name)}: {value}}}"


def literal(value: Any) -> str | None:
    """Return source that evaluates to an immutable constant or a symbolic number, or None for any other object."""
    kind = type(value)
    if kind in _REPR_IS_SOURCE:
        # Python refuses to convert a very long int to decimal.
        return hex(value) if kind is int and value.bit_length() > 4096 else repr(value)
    if kind is float:
        sign = "-" if math.copysign(1, value) < 0 else ""
        return repr(value) if math.isfinite(value) else f"{sign}math.{abs(value)}"
    if kind is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if kind is torch.device:
        return f"torch.device({str(value)!r})"
    if isinstance(value, Expression):
        return repr(value)
    if kind is torch.Size:
        return f"torch.Size({list(value)})"
    return "..." if value is Ellipsis else None


class Printer:
    """A writer of Python source for traces.

    `namespace` collects the objects that the source refers to by name. `nodes_by_line` maps each line number within a
    function to the node that the line runs.
    """

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.nodes_by_line: dict[int, Node] = {}
        # Set for code that will run. It then holds each recorded function itself, whatever later patches its path.
        self.binds_paths = False
        self._quote = cache(_quote)

    def module(self, trace: Trace) -> str:
        """Return the source of a trace, followed by that of its siblings and of every nested trace."""
        traces = [trace, *trace.siblings]
        for outer in traces:
            traces.extend(body for node in outer.nodes for body in node.op.bodies)
        return "\n\n".join(map(self.function, traces))

    def function(self, trace: Trace) -> str:
        """Return the source of one function definition for a trace."""
        names = [value.name for value in trace.inputs]
        parameters = [*(["boxed"] if trace.boxed else names), *(symbol.name for symbol in trace.symbols)]
        lines = [f"# stage: {one_line(trace.stage)}", f"def {trace.name}({', '.join(parameters)}):"]
        if trace.comment:
            lines.insert(1, f"# {one_line(trace.comment)}")
        if trace.boxed:
            lines += [f"    {tuple_source(names)} = boxed", "    boxed.clear()"]
        lines += [f"    # {one_line(value.describe())}" for value in trace.inputs if isinstance(value, Proxy)]
        self.body(lines, trace, "    ")
        return "\n".join(lines) + "\n"

    def body(self, lines: list[str], trace: Trace, margin: str) -> None:
        """Append the lines for a trace's nodes and its return statement, indented by `margin`."""
        self.nodes(lines, trace.nodes, trace.ambient, margin)
        saved = f", {self.expression(trace.saved)}" if trace.saved else ""
        lines.append(f"{margin}return {self.expression(trace.outputs)}{saved}")

    def nodes(self, lines: list[str], nodes: list[Node], ambient: Mode | None, margin: str) -> None:
        """Append the lines for `nodes`. Consecutive nodes with the same mode share one `with` block."""
        location, block = None, ""
        for node in nodes:
            header = _mode_header(node.mode, ambient)
            if header and header != block:
                lines.append(margin + header)
            block = header
            indent = margin + "    " if block else margin
            if node.location and node.location != location:
                location = node.location
                lines.append(f"{indent}# {self._quote(location)}")
            for statement in self.statements(node):
                lines.append(indent + statement)
                self.nodes_by_line[len(lines)] = node
            if node.frees:
                lines.append(f"{indent}del {', '.join(value.name for value in node.frees)}")

    def statements(self, node: Node) -> list[str]:
        """Return the lines that run a node. The link step overrides this to launch kernels directly."""
        return [self.statement(node)]

    def statement(self, node: Node) -> str:
        """Return the line that calls a node's op, with a comment on its results and writes."""
        arguments = [self.expression(arg) for arg in node.args]
        arguments += [keyword_source(key, self.expression(arg)) for key, arg in node.kwargs.items()]
        text = f"{self.callee(node.op)}({', '.join(arguments)})"
        if node.outputs:
            text = f"{_target(node.result)} = {text}"
        notes = [out.describe() for out in node.outputs if isinstance(out, Proxy)]
        notes += [f"writes {proxy.name}" for proxy in node.writes]
        return f"{text}  # {one_line('; '.join(notes))}" if notes else text

    def callee(self, op: Op) -> str:
        """Return the name by which the source calls an op, and add the op to `namespace` if it has no dotted path."""
        if "." not in op.name:
            self.namespace[op.name] = op.fn
        elif self.binds_paths and op.name.startswith(("torch.", "F.", "math.")):
            self.namespace[name := f"_{op.name.replace('.', '_')}"] = op.fn
            return name
        return op.name

    def expression(self, value: Any) -> str:
        """Return source for an argument. An object that has no literal is added to `namespace`."""
        kind = type(value)
        if isinstance(value, Value):
            return value.name
        if kind is tuple:
            return tuple_source([self.expression(item) for item in value])
        if kind is list:
            return f"[{', '.join(map(self.expression, value))}]"
        if kind is Sizes:
            return f"torch.Size({self.expression(list(value))})"
        if kind is dict:
            return f"{{{', '.join(f'{self.expression(k)}: {self.expression(v)}' for k, v in value.items())}}}"
        if kind is slice:
            return f"slice{self.expression((value.start, value.stop, value.step))}"
        if kind is Op:
            return self.callee(value)
        if (text := literal(value)) is None:
            self.namespace[text := f"_constant{len(self.namespace)}"] = value
        return text


def format_trace(trace: Trace) -> str:
    """Return the source of a trace and of the traces in it. This is what `repr(trace)` gives."""
    return Printer().module(trace)


def _target(result: Any) -> str:
    """Return the left-hand side of the assignment that unpacks a node's result."""
    if isinstance(result, (tuple, list)):
        return tuple_source([_target(item) for item in result])
    return "_" if result is None else result.name


def _quote(location: Location) -> str:
    """Return the file name, number and text of a line of the user's program."""
    source = linecache.getline(location.file, location.line).strip()
    return one_line(f"{os.path.basename(location.file)}:{location.line}: {source}")


def _settings_to_switch(mode: Mode, ambient: Mode) -> list[str]:
    """Return the names of the settings that must be passed to `modes.mode` to get from `ambient` to `mode`."""
    # Below autograd, only inference mode makes a difference.
    fields = ["inference"] if mode.below_autograd else ["inference", "grad", "autocast"]
    # Entering or leaving inference mode resets other settings, so then all of them are given.
    if mode.inference == ambient.inference:
        fields = [name for name in fields if getattr(mode, name) != getattr(ambient, name)]
    if not mode.below_autograd and mode.attention != ambient.attention:
        fields.append("attention")
    return fields


def _mode_header(mode: Mode | None, ambient: Mode | None) -> str:
    """Return the `with` line that switches from `ambient` to `mode`, or "" if no switch is needed."""
    if mode is None or ambient is None or mode == ambient:
        return ""
    settings = ", ".join(f"{name}={getattr(mode, name)}" for name in _settings_to_switch(mode, ambient))
    managers = [f"mode({settings})"] if settings else []
    if mode.below_autograd:
        managers.append("below_autograd()")
    return f"with {', '.join(managers)}:" if managers else ""
