"""Traces as Python source."""

from __future__ import annotations

import keyword
import linecache
import math
import os
from typing import Any

import torch

from jitcore.ir.sizes import Expression
from jitcore.ir.trace import Location, Mode, Node, Op, Trace
from jitcore.ir.values import Proxy, Sizes, Value

_SELF_NAMING = (bool, int, str, bytes, range, type(None), torch.dtype, torch.layout, torch.memory_format)


def one_line(text: str) -> str:
    """Text from the user's program, made safe for a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def tuple_source(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def keyword_source(name: str, value: str) -> str:
    """A keyword argument, whose name may be any text."""
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{name}={value}" if plain else f"**{{{str.__repr__(name)}: {value}}}"


def literal(value: Any) -> str | None:
    """Source that evaluates to an immutable constant, if there is any."""
    kind = type(value)
    if kind in _SELF_NAMING:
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
    """Writes traces, and collects the objects that their source refers to."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.nodes_by_line: dict[int, Node] = {}

    def module(self, trace: Trace) -> str:
        """The trace, then every trace that it contains."""
        traces = [trace, *trace.siblings]
        for outer in traces:
            traces.extend(body for node in outer.nodes for body in node.op.bodies)
        return "\n\n".join(map(self.function, traces))

    def function(self, trace: Trace) -> str:
        names = [value.name for value in trace.inputs]
        parameters = [*(["boxed"] if trace.boxed else names), *(symbol.name for symbol in trace.symbols)]
        lines = [f"# stage: {one_line(trace.stage)}", f"def {trace.name}({', '.join(parameters)}):"]
        if trace.boxed:
            lines += [f"    {tuple_source(names)} = boxed", "    boxed.clear()"]
        lines += [f"    # {one_line(value.describe())}" for value in trace.inputs if isinstance(value, Proxy)]
        self.body(lines, trace, "    ")
        return "\n".join(lines) + "\n"

    def body(self, lines: list[str], trace: Trace, margin: str) -> None:
        """Append the lines of a trace's nodes, and of its return."""
        self.nodes(lines, trace.nodes, trace.ambient, margin)
        saved = f", {self.expression(trace.saved)}" if trace.saved else ""
        lines.append(f"{margin}return {self.expression(trace.outputs)}{saved}")

    def nodes(self, lines: list[str], nodes: list[Node], ambient: Mode | None, margin: str) -> None:
        location, block = None, ""
        for node in nodes:
            header = _mode_header(node.mode, ambient)
            if header and header != block:
                lines.append(margin + header)
            block = header
            indent = margin + "    " * bool(block)
            if node.location and node.location != location:
                location = node.location
                lines.append(f"{indent}# {_quote(location)}")
            for statement in self.statements(node):
                lines.append(indent + statement)
                self.nodes_by_line[len(lines)] = node
            if node.frees:
                lines.append(f"{indent}del {', '.join(value.name for value in node.frees)}")

    def statements(self, node: Node) -> list[str]:
        return [self.statement(node)]

    def statement(self, node: Node) -> str:
        arguments = [self.expression(arg) for arg in node.args]
        arguments += [keyword_source(key, self.expression(arg)) for key, arg in node.kwargs.items()]
        text = f"{self.callee(node.op)}({', '.join(arguments)})"
        if node.outputs:
            text = f"{_target(node.result)} = {text}"
        notes = [out.describe() for out in node.outputs if isinstance(out, Proxy)]
        notes += [f"writes {proxy.name}" for proxy in node.writes]
        return f"{text}  # {one_line('; '.join(notes))}" if notes else text

    def callee(self, op: Op) -> str:
        if "." not in op.name:
            self.namespace[op.name] = op.fn
        return op.name

    def expression(self, value: Any) -> str:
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


def _target(result: Any) -> str:
    if isinstance(result, (tuple, list)):
        return tuple_source([_target(item) for item in result])
    return "_" if result is None else result.name


def _quote(location: Location) -> str:
    source = linecache.getline(location.file, location.line).strip()
    return one_line(f"{os.path.basename(location.file)}:{location.line}: {source}")


def _mode_header(mode: Mode | None, ambient: Mode | None) -> str:
    if mode is None or ambient is None or mode == ambient:
        return ""
    fields: tuple[str, ...] = ("inference",) if mode.below_autograd else ("inference", "grad", "autocast")
    if mode.inference == ambient.inference:
        fields = tuple(name for name in fields if getattr(mode, name) != getattr(ambient, name))
    if not mode.below_autograd and mode.attention != ambient.attention:
        fields += ("attention",)
    settings = ", ".join(f"{name}={getattr(mode, name)}" for name in fields)
    managers = [f"mode({settings})"] * bool(settings) + ["below_autograd()"] * mode.below_autograd
    return f"with {', '.join(managers)}:" if managers else ""
