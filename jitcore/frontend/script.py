"""The Python source of a prologue or an epilogue, written line by line."""

from __future__ import annotations

import builtins
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.guards.facts import Fact
from jitcore.interpreter import MISSING
from jitcore.ir import codegen
from jitcore.ir.printer import literal, tuple_source
from jitcore.ir.values import RESERVED, Names

# A trace may take these names for its values, but a script calls the builtins.
_UNRESERVED = [name for name in vars(builtins) if Names().fresh(name) == name]


class Script:
    def __init__(self, name: str) -> None:
        self.name = name
        self.names = Names((*RESERVED, *vars(builtins), name, "MISSING", "miss"))
        for builtin in _UNRESERVED:
            self.names.fresh(builtin)
        self.lines: list[str] = []
        self.facts: dict[int, Fact] = {}  # by the index of their lines
        self.guard_numbers: dict[int, int] = {}  # likewise
        self.namespace: dict[str, Any] = {"MISSING": MISSING, "miss": int}
        self._constants: dict[int, str] = {id(MISSING): "MISSING"}

    def constant(self, value: Any, hint: str = "") -> str:
        """An expression for an object that the generated function may keep alive."""
        if (text := literal(value)) is not None:
            return text
        if type(value) is tuple and len(value) <= 16:
            return tuple_source([self.constant(item) for item in value])
        return self.keep(value, hint)

    def keep(self, value: Any, hint: str = "") -> str:
        """A name for this very object."""
        if id(value) not in self._constants:
            named = callable(value) and (kinds.is_singleton(value) or type(value) is type(literal))
            label = str(getattr(value, "__qualname__", "")) if named else ""
            if vars(builtins).get(label) is value:
                self.namespace[label] = value  # in case the builtin is replaced
                return label
            name = self._constants[id(value)] = self.names.fresh(hint or label or type(value).__name__)
            self.namespace[name] = value
        return self._constants[id(value)]

    def describe_last_line(self, fact: Fact | None) -> None:
        if fact is not None:
            self.facts[len(self.lines) - 1] = fact

    def bind(self, hint: str, expression: str) -> str:
        name = self.names.fresh(hint or "v")
        self.lines.append(f"{name} = {expression}")
        return name

    def finish(self, parameters: list[str], result: str) -> tuple[Any, str]:
        """The function and its source."""
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))
        source = f"def {self.name}({', '.join(parameters)}):\n{body}"
        return codegen.define(self.name, source, self.namespace), source
