"""The part of writing a subkernel's source that is the same in Triton and in C++."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jitcore.executors.common.index_printer import Parameters
from jitcore.kernel.description import SubKernel
from jitcore.kernel.index import Variable
from jitcore.kernel.scalars import Scalar, in_order

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
    "bitwise_left_shift": "<<", "bitwise_right_shift": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
# Format strings for the primitives that both languages write as the same infix operator.
INFIX_TEMPLATES = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()}


class SourceWriter:
    """Appends the statements of one subkernel to `lines`, and tracks which scalar expressions are in scope.

    `suffix` ends every variable's name, which keeps the variables of different subkernels apart.
    """

    def __init__(self, subkernel: SubKernel, parameters: Parameters, lines: list[str], suffix: str = "") -> None:
        self.subkernel, self.parameters, self.lines, self.suffix = subkernel, parameters, lines, suffix
        self.size, self.value = parameters.size, parameters.value
        self.names: dict[Scalar, str] = {}  # the text that stands for each expression in scope
        self.indent = "    "
        self._serial = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def fresh(self, stem: str) -> str:
        """Return a variable name that this subkernel has not used."""
        return f"{stem}{next(self._serial)}{self.suffix}"

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Forget afterwards the expressions that are computed inside."""
        names = dict(self.names)
        yield
        self.names = names

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Indent the lines written inside, and forget afterwards the expressions that they computed."""
        indent = self.indent
        self.indent += "    "
        with self.forgetting():
            yield
        self.indent = indent

    def variable(self, variable: Variable) -> str:
        """Return the name of a loop variable, or of the value that an indirect index has loaded."""
        return self.names[variable.source] if variable.source else variable.name + self.suffix

    def missing(self, roots: Sequence[Scalar]) -> list[Scalar]:
        """Return the expressions that `roots` need and that are not in scope, each after its operands."""
        return in_order(roots, self.names)

    def seed(self, scalar: Scalar) -> str:
        """Return the name of the parameter that holds a seed, which is passed by value."""
        assert scalar.tensor
        return self.parameters.tensors[scalar.tensor]
