"""Gives values of the trace to the results of a call that has just run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitcore.frontend import kinds, subclasses
from jitcore.frontend.dynamic.numbers import distinct_copy
from jitcore.frontend.guards.sources import GuardSources
from jitcore.frontend.value_table import ValueTable
from jitcore.ir import checks
from jitcore.ir.trace import Kind, Node, Op
from jitcore.ir.values import Proxy, Value

_MAX_RESULTS = 4096


def value_check(value: Value, expected: Any, kind: Kind) -> Node:
    """Return a node that checks that `value`, which a node of this `kind` computed, equals `expected`."""
    return Node(checks.CHECK_NUMBER if kind is Kind.NUMBER else checks.CHECK, (value, expected))


class Results:
    """The values that one call of `op` defines, which `capture` collects from the call's result."""

    def __init__(
        self, op: Op, values: ValueTable, sources: GuardSources, escaped: dict[int, Any], stop: Callable[[str], object]
    ) -> None:
        """Start with no values. `escaped` is `Builder.escaped`, and `stop` ends the recording."""
        self._op, self._values, self._sources, self._escaped, self._stop = op, values, sources, escaped, stop
        self.numbers: dict[Value, Any] = {}  # the results that are numbers or other atoms, with what they were
        self.tracked: set[Proxy] = set()  # the new tensors that require grad
        self.checks: list[Node] = []  # the checks that must follow the call's node

    def capture(self, item: Any) -> tuple[Any, Any]:
        """Define a value for each new object in `item`, which is the call's result or a part of it.

        Return the pattern for `Node.result`, and what the program gets in place of `item`. The pattern mirrors `item`,
        with None for each object that needs no new value.
        """
        if kinds.is_tensor(item):
            return self._capture_tensor(item), item
        if kinds.is_a(item, (tuple, list)) and not self._has_escaped(item):
            return self._capture_sequence(item)
        if item is None:
            return None, item
        if kinds.is_atom(item):
            return self._capture_atom(item)
        if self._values.known(item) or self._sources.get(item):
            return None, item
        return self._values.define(item), item

    def _has_escaped(self, item: Any) -> bool:
        """Return whether an object was a value of a Function's body, and has to keep its identity outside it."""
        return bool(self._op.bodies) and self._escaped.pop(id(item), None) is item

    def _capture_tensor(self, tensor: Any) -> Proxy | None:
        if self._values.known(tensor):
            return None
        if problem := subclasses.unsupported(tensor):
            self._stop(f"{self._op} returns {problem}")
            return None
        proxy = self._values.define(tensor)
        if tensor.requires_grad:
            self.tracked.add(proxy)
        return proxy

    def _capture_sequence(self, sequence: Any) -> tuple[Any, Any]:
        if len(sequence) > _MAX_RESULTS:
            self._stop(f"{self._op} returns more than {_MAX_RESULTS} values")
            return None, sequence
        pairs = [self.capture(item) for item in sequence]
        if any(new is not old for (_, new), old in zip(pairs, sequence)):
            sequence = type(sequence)(new for _, new in pairs)
        return tuple(pattern for pattern, _ in pairs), sequence

    def _capture_atom(self, atom: Any) -> tuple[Value, Any]:
        """Make an atom a run-time number if it can have an identity of its own, and otherwise a checked constant."""
        if kinds.can_be_run_time(atom):
            number = atom if self._has_escaped(atom) else distinct_copy(atom)  # the program may already hold it
            if number is not None:
                value = self._values.define(number)
                self.numbers[value] = number
                return value, number
        value = Value(self._values.names.fresh())
        self.numbers[value] = atom
        self.checks.append(value_check(value, atom, self._op.kind))
        return value, atom
