"""Sizes and indices as text, which Triton and C++ spell alike but for division."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jitcore.ir import codegen
from jitcore.ir.sizes import Expression, Size, Sym, below, hint
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Kernel
from jitcore.kernel.index import Index, ModularIndex, Variable


class Parameters:
    """What a kernel takes: the `tensors` that it touches and then its outputs, and then `numbers`.

    It takes `seeds` by value. An index multiplies factors itself, so that a compiler sees what divides it.
    """

    def __init__(self, kernel: Kernel, division: str) -> None:
        scalars = [scalar for subkernel in kernel.subkernels for scalar in subkernel.scalars]
        touched = {s.tensor for s in scalars} | {s.tensor for subkernel in kernel.subkernels for s in subkernel.stores}
        self.seeds = {scalar.tensor for scalar in scalars if scalar.op == "seed" and scalar.tensor}
        inputs = [proxy for proxy in kernel.region.inputs if proxy in touched]
        self.tensors: dict[Proxy, str] = {proxy: f"in{n}" for n, proxy in enumerate(inputs)}
        self.tensors |= {proxy: f"out{n}" for n, proxy in enumerate(kernel.region.outputs)}
        self.factors: dict[Expression, str] = {}
        self._values: dict[Expression, str] = {}
        self._division = division

    @property
    def numbers(self) -> list[tuple[Expression, str]]:
        """The integers, and then the floats in an order that does not depend on the schedule."""
        floats = sorted(
            (pair for pair in self._values.items() if type(pair[0].hint) is float), key=lambda pair: repr(pair[0])
        )
        return [*self.factors.items(), *(pair for pair in self._values.items() if pair not in floats), *floats]

    def size(self, size: Size) -> str:
        if type(size) is not Sym:
            return str(size)
        text = size.source(lambda factor: self.factors.setdefault(factor, f"size{len(self.factors)}"))
        return text if text.isidentifier() else f"({text})"

    def value(self, number: Any) -> Any:
        """A constant as it is, or the name of a parameter that the host computes."""
        return (
            self._values.setdefault(number, f"number{len(self._values)}") if isinstance(number, Expression) else number
        )

    def base(self, digit: ModularIndex, name: Callable[[Variable], str], known: Mapping[ModularIndex, str]) -> str:
        return name(digit.base) if type(digit.base) is Variable else f"({self.index(digit.base, name, known)})"

    def _digit(self, digit: ModularIndex, name: Callable[[Variable], str], known: Mapping[ModularIndex, str]) -> str:
        text = self.base(digit, name, known)
        bound = digit.base.size if type(digit.base) is Variable else digit.base.largest + 1
        text += f" {self._division} {self.size(digit.divisor)}" if digit.divisor != 1 else ""
        return text + ("" if below(bound - 1, digit.divisor * digit.size) else f" % {self.size(digit.size)}")

    def index(self, index: Index, name: Callable[[Variable], str], known: Mapping[ModularIndex, str] = {}) -> str:
        """`known` has simpler spellings for some digits."""
        terms = sorted(index.terms, key=lambda term: -hint(term[1]))
        parts = [
            (known.get(digit) or self._digit(digit, name, known)) + (f" * {self.size(scale)}" if scale != 1 else "")
            for digit, scale in terms
        ]
        return " + ".join([*parts, *([self.size(index.constant)] if index.constant != 0 or not parts else [])])


def calculator(kernel: Kernel, tree: Any) -> Callable[..., Any]:
    """A function from the values of the kernel's symbols to those of the expressions in `tree`."""
    if not kernel.region.symbols:
        return lambda: tree
    return codegen.to_function(Trace("sizes", (), [], tree, kernel.region.names, symbols=kernel.region.symbols))
