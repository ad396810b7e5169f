"""Scalar expressions, loads and stores of one subkernel as lines of Triton."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.triton import operations
from jitcore.ir import prims
from jitcore.ir.sizes import below
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Store, SubKernel
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import REDUCTIONS, Scalar, in_order

Condition = tuple[Scalar, bool]


def _conditions(subkernel: SubKernel) -> dict[Scalar, frozenset[Condition]]:
    """For each expression, the tests of position under which alone it is used: a piece of a `cat`, say."""
    found: dict[Scalar, frozenset[Condition]] = {store.value: frozenset() for store in subkernel.stores}
    for scalar in reversed(subkernel.scalars):
        inherited = frozenset() if scalar.op in (*REDUCTIONS, "across", "in_range") else found[scalar]
        selects = scalar.op == "where" and scalar.operands[0].op == "inside" and not scalar.operands[0].operands
        for position, operand in enumerate(scalar.operands):
            own = inherited | {(scalar.operands[0], position == 1)} if selects and position else inherited
            found[operand] = found.get(operand, own) & own
    return found


class Writer:
    def __init__(self, subkernel: SubKernel, parameters: Parameters, lines: list[str], suffix: str, wide: bool) -> None:
        self.subkernel, self.pointers, self.lines, self.suffix = subkernel, parameters.tensors, lines, suffix
        self.parameters, self.size, self.value = parameters, parameters.size, parameters.value
        self.widen = ".to(tl.int64)" if wide else ""
        self.ragged: set[Variable] = set()
        self.names: dict[Scalar, str] = {}
        self.indent = "    "
        self._conditions = _conditions(subkernel)
        self._serial = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def assign(self, text: str, stem: str = "v") -> str:
        name = f"{stem}{next(self._serial)}{self.suffix}"
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Values computed inside are gone afterwards."""
        self.line(header)
        outer, self.indent = dict(self.names), self.indent + "    "
        yield
        self.names, self.indent = outer, self.indent[:-4]

    def variable(self, variable: Variable) -> str:
        return self.names[variable.source] if variable.source else variable.name + self.suffix

    def define(self, variable: Variable, text: str, valid: str | None) -> None:
        """`valid` tells the lanes of a ragged block that are real."""
        self.line(f"{self.variable(variable)} = {text}")
        if valid:
            self.ragged.add(variable)
            self.line(f"{self.variable(variable)}_mask = {valid}")

    def mask(self, variables: Iterable[Variable]) -> list[str]:
        return sorted(f"{self.variable(variable)}_mask" for variable in self.ragged.intersection(variables))

    def index(self, index: Index) -> str:
        return self.parameters.index(index, self.variable)

    def _address(self, tensor: Proxy, index: Index) -> str:
        return self.pointers[tensor] + (f" + ({self.index(index)})" if index != Index() else "")

    def _load(self, scalar: Scalar) -> str:
        assert scalar.tensor
        varies = self.subkernel.depends[scalar]
        masks = self.mask(varies)
        tests = [
            (self._inside(test), holds)
            for test, holds in self._conditions[scalar]
            if frozenset() < self.subkernel.depends[test] <= varies
        ]
        masks += sorted(f"({text})" if holds else f"~({text})" for text, holds in tests)
        text = f"tl.load({self._address(scalar.tensor, scalar.index)}{_keyword(masks)})"
        return f"{text}.to(tl.float32)" if scalar.dtype in prims.HALVES else text

    def _position(self, scalar: Scalar) -> str:
        index = scalar.index
        return (
            f"({self.index(index)})"
            if index.terms
            else operations.constant(self.value(index.constant), prims.INTEGERS[-1])
        )

    def _inside(self, scalar: Scalar) -> str:
        (low, high), text = scalar.value, self._position(scalar)
        if low != 0 and not below(scalar.index.largest, high):
            return f"({text} >= {self.size(low)}) & ({text} < {self.size(high)})"
        return f"{text} >= {self.size(low)}" if low != 0 else f"{text} < {self.size(high)}"

    def _in_range(self, scalar: Scalar) -> str:
        (low, size), index = map(self.size, scalar.value), self.names[scalar.operands[0]]
        valid = self.assign(f"({index} >= {low}) & ({index} < {size})")
        masks = _keyword(self.mask(self.subkernel.depends[scalar]))
        self.line(f'tl.device_assert({valid}, "an index is out of range for a dimension of size {size}"{masks})')
        wrapped = f"tl.where({index} < 0, {index} + {size}, {index})" if low != "0" else index
        return f"tl.where({valid}, {wrapped}, 0)"  # never a stray read

    def _expression(self, scalar: Scalar) -> str:
        if scalar.op in _SPECIAL:
            return _SPECIAL[scalar.op](self, scalar)
        return operations.apply(scalar, [self.names[operand] for operand in scalar.operands])

    def missing(self, roots: Sequence[Scalar]) -> list[Scalar]:
        return in_order(roots, self.names)

    def compute(self, scalars: Iterable[Scalar]) -> None:
        for scalar in scalars:
            self.names[scalar] = self.assign(self._expression(scalar))

    def store(self, store: Store, value: str) -> None:
        subkernel, variables = self.subkernel, store.index.variables()
        address = self._address(store.tensor, store.index)
        if subkernel.x.size == 1:  # it is always 0, but gives the address the shape of the value
            address, variables = f"{address} + {self.variable(subkernel.x)}", variables | {subkernel.x}
        narrow = f".to({operations.TYPES[store.tensor.dtype]})" if store.tensor.dtype in prims.HALVES else ""
        self.line(f"tl.store({address}, {value}{narrow}{_keyword(self.mask(variables))})")


def _keyword(masks: list[str]) -> str:
    return f", mask={' & '.join(masks)}" if masks else ""


_SPECIAL: dict[str, Callable[[Writer, Scalar], str]] = {
    "load": Writer._load,
    "seed": lambda writer, scalar: writer.pointers[scalar.tensor] if scalar.tensor else "",
    "constant": lambda writer, scalar: operations.constant(writer.value(scalar.value), scalar.dtype),
    "index": lambda writer, scalar: f"{writer._position(scalar)}.to(tl.int64)",
    "inside": Writer._inside,
    "in_range": Writer._in_range,
}
