"""Gives the prologue an expression for each run-time number that it can compute before the trace runs.

Those are the dynamic inputs, the sizes of the input tensors, and whatever pure calls make of them. A guard can then
look up a key that changes, or repeat a call whose arguments do.
"""

from __future__ import annotations

from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.guards.facts import PlainRead
from jitcore.frontend.guards.tracker import SourceTracker
from jitcore.frontend.value_table import ValueTable
from jitcore.ir.printer import keyword_source, tuple_source
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy, Sizes, Value, values_in

_MAX_DEPTH = 32  # of the calls that lead to one number
_DISPLAYS = {slice: "slice{}", list: "[*{}]", Sizes: "torch.Size({})"}


class Expressions:
    """The prologue's expressions for the run-time numbers of one recording."""

    def __init__(self, table: ValueTable, sources: SourceTracker, inputs: dict[Value, str]) -> None:
        """Start from `inputs`, the live table of the prologue's variable for each dynamic input."""
        self._table, self._sources, self._inputs = table, sources, inputs
        self._makers: dict[Value, Node] = {}  # for each number that the prologue could compute, the node that does
        self._depths: dict[Value, int] = {}
        self._computed: dict[Value, str] = {}  # the variable for each of those that it has been made to compute

    def note(self, node: Node) -> None:
        """Note a node that only computes with sizes and numbers."""
        depth = 1 + max((self._depths.get(value, 0) for value in node.inputs), default=0)
        if depth <= _MAX_DEPTH and all(map(self._is_known, node.inputs)):
            results = node.result if type(node.result) is tuple else (node.result,)
            for value in (result for result in results if type(result) is Value):
                self._makers[value], self._depths[value] = node, depth

    def _is_known(self, value: Value) -> bool:
        if isinstance(value, Proxy):
            return not value.wrapping and value in self._table.inputs
        return value in self._inputs or value in self._makers

    def has(self, obj: Any) -> bool:
        """Return whether the program's object is a run-time number that the prologue can compute."""
        return type(value := self._table.known(obj)) is Value and self._is_known(value)

    def of(self, obj: Any) -> str | None:
        """Return the prologue's variable for a run-time number, or None if it has none and cannot compute one."""
        return self._variable(self._table.known(obj)) if self.has(obj) else None

    def _variable(self, value: Value) -> str:
        if isinstance(value, Proxy):
            return self._sources.expression(self._table.inputs[value])
        if value in self._inputs:
            return self._inputs[value]
        if value not in self._computed:
            node, script = self._makers[value], self._sources.script
            expression = self.call(node.op.fn, node.args, node.kwargs)
            if type(node.result) is tuple:
                expression += f"[{node.result.index(value)}]"
            variable = self._computed[value] = script.bind(value.name, expression)
            script.describe_last_line(PlainRead(expression, variable))
        return self._computed[value]

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Return the expression for a call whose arguments hold constants, older objects and known values."""
        texts = [*map(self._tree, args), *(keyword_source(name, self._tree(arg)) for name, arg in kwargs.items())]
        callee = source.variable if (source := self._sources.by_id.get(id(fn))) else self._sources.script.constant(fn)
        return f"{callee}({', '.join(texts)})"

    def _tree(self, tree: Any) -> str:
        if isinstance(tree, Value):
            return self._variable(tree)
        if type(tree) is dict:
            return f"{{{', '.join(f'{self._tree(key)}: {self._tree(item)}' for key, item in tree.items())}}}"
        if type(tree) not in (list, tuple) and (not values_in(tree) or kinds.is_atom(tree)):
            return self._sources.expression(tree)
        parts = (tree.start, tree.stop, tree.step) if type(tree) is slice else tree
        return _DISPLAYS.get(type(tree), "{}").format(tuple_source([*map(self._tree, parts)]))
