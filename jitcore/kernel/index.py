"""Index expressions: sums of scaled digits of loop variables, kept in a form in which equal means identical."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from jitcore.ir.sizes import Size, below, divides, hint


class Variable(NamedTuple):
    name: str
    size: Size
    source: Any = None  # for an indirect index, the scalar expression that gives its value


class ModularIndex(NamedTuple):
    """`base // divisor % size`, where the base is a Variable or, if nothing simpler will do, an Index."""

    base: Any
    divisor: Size
    size: Size


class Index(NamedTuple):
    constant: Size = 0
    terms: tuple[tuple[ModularIndex, Size], ...] = ()  # each with a positive coefficient

    @property
    def largest(self) -> Size:
        return self.constant + sum((digit.size - 1) * scale for digit, scale in self.terms)

    @property
    def is_flat(self) -> bool:
        return all(type(digit.base) is Variable for digit, _ in self.terms)

    def variables(self) -> set[Variable]:
        found = (({d.base} if type(d.base) is Variable else d.base.variables()) for d, _ in self.terms)
        return set().union(*found)

    def distinct(self) -> int:
        """How many values it takes in the recorded call, or a bound on that."""
        reach = sum((hint(digit.size) - 1) * hint(scale) for digit, scale in self.terms)
        return min(prod(hint(digit.size) for digit, _ in self.terms), reach + 1)

    def sources(self) -> tuple[Any, ...]:
        """The expressions behind its indirect variables."""
        found = (((d.base.source,) if type(d.base) is Variable else d.base.sources()) for d, _ in self.terms)
        return tuple(dict.fromkeys(source for sources in found for source in sources if source))

    def _divide(self, divisor: Size) -> tuple[Index, Index]:
        """`high` and `low` such that this is `high * divisor + low`."""
        high, low = [], []
        for digit, scale in self.terms:
            if divides(divisor, scale):
                high.append((digit, scale // divisor))
            elif divides(scale, divisor) and divides(ratio := divisor // scale, digit.size):
                low.append((digit._replace(size=ratio), scale))
                high.append((ModularIndex(digit.base, digit.divisor * ratio, digit.size // ratio), 1))
            else:
                low.append((digit, scale))
        return _normal(self.constant // divisor, high), _normal(self.constant % divisor, low)

    def digit(self, divisor: Size, size: Size) -> Index:
        if size == 1:
            return Index()
        quotient, rest = self._divide(divisor)
        if not below(rest.largest, divisor):
            return _normal(0, [(ModularIndex(self, divisor, size), 1)])
        low = quotient._divide(size)[1]
        return low if below(low.largest, size) else _normal(0, [(ModularIndex(low, 1, size), 1)])

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        def value(digit: ModularIndex) -> Index:
            if type(digit.base) is not Variable:
                return digit.base.substitute(values).digit(digit.divisor, digit.size)
            whole = values[digit.base] if digit.base in values else of(digit.base)
            return whole if digit.size == digit.base.size else whole.digit(digit.divisor, digit.size)

        return combine([value(digit) for digit, _ in self.terms], [scale for _, scale in self.terms], self.constant)


def of(variable: Variable) -> Index:
    return _normal(0, [(ModularIndex(variable, 1, variable.size), 1)])


def combine(parts: Sequence[Index], scales: Sequence[Size], constant: Size = 0) -> Index:
    terms = [(digit, own * scale) for part, scale in zip(parts, scales) for digit, own in part.terms]
    return _normal(constant + sum(part.constant * scale for part, scale in zip(parts, scales)), terms)


def unravel(index: Index, sizes: Sequence[Size], strides: Sequence[Size]) -> tuple[Index, ...]:
    """The coordinates of an offset into a dense tensor."""
    return tuple(index.digit(stride, size) for size, stride in zip(sizes, strides))


def _order(term: tuple[ModularIndex, Size]) -> tuple[Any, ...]:
    base = term[0].base
    name = base.name if type(base) is Variable and not base.source else str(base)
    return name, hint(term[0].divisor), hint(term[0].size)


def _normal(constant: Size, terms: Iterable[tuple[ModularIndex, Size]]) -> Index:
    scales: dict[ModularIndex, Size] = {}
    for digit, scale in terms:
        if digit.size != 1 and scale != 0:
            scales[digit] = scales.get(digit, 0) + scale
    if len(scales) < 2:
        return Index(constant, tuple(scales.items()))
    merged: list[tuple[ModularIndex, Size]] = []
    for digit, scale in sorted(scales.items(), key=_order):
        last, last_scale = merged[-1] if merged else (ModularIndex(None, 0, 0), 0)
        if last.base == digit.base and digit.divisor == last.divisor * last.size and scale == last_scale * last.size:
            merged[-1] = last._replace(size=last.size * digit.size), last_scale
        else:
            merged.append((digit, scale))
    return Index(constant, tuple(merged))
