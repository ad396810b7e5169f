"""Prints sizes and indices as source text. Triton and C++ write them alike, except for integer division."""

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
    """The parameters of a generated kernel, and a printer for the expressions that use them.

    A kernel takes `tensors` (the inputs that it touches, then its outputs) and then `numbers`. The tensors in `seeds`
    are passed by value. Printing an expression adds the numbers that it needs. A symbolic size is passed as its
    `factors` and multiplied in the kernel, so that the compiler can see what divides it.
    """

    def __init__(self, kernel: Kernel, division: str) -> None:
        """Name the kernel's tensors. `division` is the language's operator for integer division."""
        scalars = [scalar for subkernel in kernel.subkernels for scalar in subkernel.scalars]
        touched = {s.tensor for s in scalars} | {s.tensor for subkernel in kernel.subkernels for s in subkernel.stores}
        self.seeds = {scalar.tensor for scalar in scalars if scalar.op == "seed" and scalar.tensor}
        inputs = [proxy for proxy in kernel.region.inputs if proxy in touched]
        self.tensors: dict[Proxy, str] = {proxy: f"in{n}" for n, proxy in enumerate(inputs)}
        self.tensors |= {proxy: f"out{n}" for n, proxy in enumerate(kernel.region.outputs)}
        # The position of each input that the kernel takes, and whether it takes the value and not the address.
        self.inputs = [(n, proxy in self.seeds) for n, proxy in enumerate(kernel.region.inputs) if proxy in touched]
        self.factors: dict[Expression, str] = {}
        self._values: dict[Expression, str] = {}
        self._division = division

    @property
    def numbers(self) -> list[tuple[Expression, str]]:
        """Each number and its name: the integers, then the floats in an order that no schedule affects."""
        floats = sorted(
            (pair for pair in self._values.items() if type(pair[0].hint) is float), key=lambda pair: repr(pair[0])
        )
        return [*self.factors.items(), *(pair for pair in self._values.items() if pair not in floats), *floats]

    def size(self, size: Size) -> str:
        """Return the text of a size, in parentheses if it needs them."""
        if type(size) is not Sym:
            return str(size)
        text = size.source(lambda factor: self.factors.setdefault(factor, f"size{len(self.factors)}"))
        return text if text.isidentifier() else f"({text})"

    def value(self, number: Any) -> Any:
        """Return a constant unchanged, or for a symbolic number the name of a parameter that the host computes."""
        return (
            self._values.setdefault(number, f"number{len(self._values)}") if isinstance(number, Expression) else number
        )

    def base(
        self, modular: ModularIndex, name: Callable[[Variable], str], simplified: Mapping[ModularIndex, str]
    ) -> str:
        """Return the text of the value that a modular index divides."""
        return (
            name(modular.base) if type(modular.base) is Variable else f"({self.index(modular.base, name, simplified)})"
        )

    def _modular_index(
        self, modular: ModularIndex, name: Callable[[Variable], str], simplified: Mapping[ModularIndex, str]
    ) -> str:
        """Return the text of `base // divisor % size`, without a division or a remainder that has no effect."""
        text = self.base(modular, name, simplified)
        bound = modular.base.size if type(modular.base) is Variable else modular.base.largest + 1
        text += f" {self._division} {self.size(modular.divisor)}" if modular.divisor != 1 else ""
        return text + ("" if below(bound - 1, modular.divisor * modular.size) else f" % {self.size(modular.size)}")

    def index(self, index: Index, name: Callable[[Variable], str], simplified: Mapping[ModularIndex, str] = {}) -> str:
        """Return the text of an index.

        `name` returns the text of a variable, and `simplified` has cheaper text for some modular indices.
        """
        terms = sorted(index.terms, key=lambda term: -hint(term[1]))
        parts = []
        for modular, scale in terms:
            text = simplified.get(modular) or self._modular_index(modular, name, simplified)
            parts.append(text if scale == 1 else f"{text} * {self.size(scale)}")
        if index.constant != 0 or not parts:
            parts.append(self.size(index.constant))
        return " + ".join(parts)


def size_evaluator(kernel: Kernel, tree: Any) -> Callable[..., Any]:
    """Return a function that takes the values of the kernel's symbols and evaluates the expressions in `tree`."""
    if not kernel.region.symbols:
        return lambda: tree
    return codegen.to_function(Trace("sizes", (), [], tree, kernel.region.names, symbols=kernel.region.symbols))
