"""Writes the Python source of a generated function, such as a prologue or an epilogue, and compiles it."""

from __future__ import annotations

import builtins
import types
from typing import Any

from jitcore.frontend import kinds
from jitcore.interpreter import MISSING
from jitcore.ir import codegen
from jitcore.ir.printer import literal, tuple_source
from jitcore.ir.values import RESERVED, Names

# The builtins whose names `Names` would hand out. A trace may use them for its values, but a script calls builtins.
_UNRESERVED_BUILTINS = [name for name in vars(builtins) if Names().fresh(name) == name]
_MAX_INLINE_TUPLE = 16


class Script:
    """The body of one generated function, as a list of lines, together with the globals that those lines name."""

    def __init__(self, name: str, **predefined: Any) -> None:
        """Start a function called `name`, whose globals hold `MISSING` and the objects in `predefined`."""
        self.name = name
        self.namespace: dict[str, Any] = {"MISSING": MISSING, **predefined}
        self.names = Names((*RESERVED, *vars(builtins), name, *self.namespace))
        for builtin in _UNRESERVED_BUILTINS:
            self.names.fresh(builtin)
        self.lines: list[str] = []
        self._global_names: dict[int, str] = {id(MISSING): "MISSING"}  # by the id of each object in `namespace`

    def constant(self, value: Any, hint: str = "") -> str:
        """Return an expression for `value`: a literal if possible, and otherwise a global that keeps it alive."""
        if (text := literal(value)) is not None:
            return text
        if type(value) is tuple and len(value) <= _MAX_INLINE_TUPLE:
            return tuple_source([self.constant(item) for item in value])
        return self.global_name(value, hint)

    def global_name(self, value: Any, hint: str = "") -> str:
        """Return the name of a global that holds `value` itself, so that the script can test its identity."""
        if id(value) not in self._global_names:
            has_name = callable(value) and (kinds.is_singleton(value) or type(value) is types.FunctionType)
            label = str(getattr(value, "__qualname__", "")) if has_name else ""
            if vars(builtins).get(label) is value:
                self.namespace[label] = value  # the program may replace the builtin later
                return label
            name = self._global_names[id(value)] = self.names.fresh(hint or label or type(value).__name__)
            self.namespace[name] = value
        return self._global_names[id(value)]

    def bind(self, hint: str, expression: str) -> str:
        """Append a line that assigns `expression` to a new variable, and return the variable's name."""
        name = self.names.fresh(hint or "v")
        self.lines.append(f"{name} = {expression}")
        return name

    def finish(self, parameters: list[str], result: str) -> tuple[Any, str]:
        """Compile the lines as a function that returns the expression `result`. Return the function and its source."""
        source = self.source(parameters, result)
        return codegen.define(self.name, source, self.namespace), source

    def source(self, parameters: list[str], result: str) -> str:
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))
        return f"def {self.name}({', '.join(parameters)}):\n{body}"
