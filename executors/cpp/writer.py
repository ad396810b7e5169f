"""Scalar expressions, loads and stores of one section as lines of C++."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.cpp import operations
from jitcore.executors.cpp.operations import TYPES
from jitcore.ir.sizes import Size, divides, hint
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.description import Store, SubKernel
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.scalars import REDUCTIONS, Scalar, in_order

_LONGEST_PERIOD = 4


def _boundaries(index: Index, variable: Variable) -> Iterator[Size]:
    for digit, _ in index.terms:
        if digit.base == variable:
            yield from (digit.divisor, digit.divisor * digit.size)
        elif type(digit.base) is Index:
            yield from _boundaries(digit.base, variable)


class Writer:
    def __init__(
        self, subkernel: SubKernel, parameters: Parameters, lines: list[str], unread: Collection[Proxy]
    ) -> None:
        self.subkernel, self.parameters, self.lines, self.size = subkernel, parameters, lines, parameters.size
        self.names: dict[Scalar, str] = {}
        self.unread = unread  # the outputs whose memory is not an input's
        self.known: dict[ModularIndex, str] = {}  # the digits that are linear within the current strip
        self.blends: dict[Scalar, str] = {}  # conditions that hold in all lanes or in none, as masks of bits
        self.fetched: set[Scalar] = set()  # the loads that an earlier loop has brought into the cache
        self.staged: dict[Store, str] = {}  # where a store goes for now, instead of its tensor
        self.indent = "    "
        self._split: dict[Variable, Index] = {}
        self._serial = itertools.count()

    def _boundaries(self, variable: Variable) -> list[Size]:
        every = [scalar.index for scalar in self.subkernel.scalars] + [store.index for store in self.subkernel.stores]
        found = {size for index in every for size in _boundaries(index, variable)}
        return sorted((size for size in found if size != 1 and divides(size, variable.size)), key=hint)

    def period(self, variable: Variable) -> int:
        """The few steps after which indices repeat a pattern, as in interleaved pairs; 1 if they have none."""
        first, *rest = self._boundaries(variable) or [1]
        if type(first) is not int or first > _LONGEST_PERIOD or first == variable.size:
            return 1
        return first if all(divides(first, size) for size in rest) else 1

    def split(self, variable: Variable, period: int = 1, phase: int = 0) -> Size:
        """The length of the runs along which all indices are linear.

        Then `v` is `(v_run * length + v) * period + phase`.
        """
        length = next(
            (n for n in self._boundaries(variable) if type(n) is not int or n > _LONGEST_PERIOD), variable.size
        )
        parts = Variable(f"{variable.name}_run", variable.size // length), Variable(variable.name, length // period)
        self._split[variable] = indices.combine([*map(indices.of, parts)], [length, period], phase)
        return length // period

    def position(self, variable: Variable) -> str:
        return self.index(indices.of(variable))

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else self.indent + text)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._serial)}"

    def assign(self, kind: str, text: str, stem: str = "v") -> str:
        self.line(f"{kind} {(name := self.fresh(stem))} = {text};")
        return name

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        """Values computed inside are gone afterwards."""
        self.line(f"{header} {{".lstrip())
        outer, self.indent = dict(self.names), self.indent + "    "
        yield
        self.names, self.indent = outer, self.indent[:-4]
        self.line("}")

    def loop(
        self, name: str, start: object, end: object, step: int = 1, pragma: str = ""
    ) -> AbstractContextManager[None]:
        if pragma:
            self.line(f"#pragma omp {pragma}")
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        return self.block(f"for (i64 {name} = {start}; {name} < {end}; {advance})")

    def index(self, index: Index) -> str:
        return self.parameters.index(self.as_looped(index), self._variable, self.known)

    def base(self, digit: ModularIndex) -> str:
        return self.parameters.base(digit, self._variable, self.known)

    def _variable(self, variable: Variable) -> str:
        return self.names[variable.source] if variable.source else variable.name

    def as_looped(self, index: Index) -> Index:
        """In terms of the loops' variables."""
        return index.substitute(self._split)

    def element(self, tensor: Proxy, index: Index) -> str:
        return f"{self.parameters.tensors[tensor]}[{self.index(index)}]"

    def _load(self, scalar: Scalar) -> str:
        assert scalar.tensor
        return operations.widened(self.element(scalar.tensor, scalar.index), scalar.dtype)

    def _inside(self, scalar: Scalar) -> str:
        (low, high), text = map(self.size, scalar.value), self.index(scalar.index)
        return f"({text} >= {low}) & ({text} < {high})"

    def _in_range(self, scalar: Scalar) -> str:
        (low, size), index = map(self.size, scalar.value), self.names[scalar.operands[0]]
        valid = self.assign("const bool", f"({index} >= {low}) & ({index} < {size})")
        self.line(f"bad |= !{valid};")
        # Never a stray read. GCC 12 gathers at -1 for an index that it can trace back to a true condition.
        return f"({valid} ? {index} + ({index} < 0) * {size} : 0) ^ zero"

    def missing(self, roots: Sequence[Scalar]) -> list[Scalar]:
        return in_order(roots, self.names)

    def compute(self, scalars: Iterable[Scalar]) -> None:
        for scalar in (scalar for scalar in scalars if scalar not in self.names):
            if scalar.op in _SPECIAL:
                text = _SPECIAL[scalar.op](self, scalar)
            elif scalar.op == "where" and scalar.operands[0] in self.blends and scalar.dtype is not torch.bool:
                mask, choices = self.blends[scalar.operands[0]], (self.names[s] for s in scalar.operands[1:])
                text = operations.rounded(f"blend<{TYPES[scalar.dtype]}>({mask}, {', '.join(choices)})", scalar.dtype)
            else:
                text = operations.apply(scalar, [self.names[operand] for operand in scalar.operands])
            self.names[scalar] = self.assign(f"const {TYPES[scalar.dtype]}", text)

    def store(self, store: Store, value: str | None = None) -> None:
        exact = store.value.op not in ("constant", *REDUCTIONS, "across") and store.value.dtype is store.tensor.dtype
        text = operations.narrowed(value or self.names[store.value], store.tensor.dtype, exact)
        self.line(f"{self.staged.get(store) or self.element(store.tensor, store.index)} = {text};")


_SPECIAL: dict[str, Callable[[Writer, Scalar], str]] = {
    "load": Writer._load,
    "seed": lambda writer, scalar: writer.parameters.tensors[scalar.tensor] if scalar.tensor else "",
    "constant": lambda writer, scalar: operations.constant(writer.parameters.value(scalar.value), scalar.dtype),
    "index": lambda writer, scalar: writer.index(scalar.index),
    "inside": Writer._inside,
    "in_range": Writer._in_range,
}
