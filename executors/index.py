"""Index expressions: sums of scaled digits of loop variables, kept in a form in which equal means identical."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple


class Variable(NamedTuple):
    name: str
    size: int
    source: Any = None  # for an indirect index, the scalar expression that gives its value


class Digit(NamedTuple):
    """`base // divisor % size`, where the base is a Variable or, if nothing simpler will do, an Index."""

    base: Any
    divisor: int
    size: int


class Index(NamedTuple):
    constant: int = 0
    terms: tuple[tuple[Digit, int], ...] = ()  # each with a positive coefficient

    @property
    def largest(self) -> int:
        return self.constant + sum((digit.size - 1) * scale for digit, scale in self.terms)

    @property
    def is_flat(self) -> bool:
        return all(type(digit.base) is Variable for digit, _ in self.terms)

    def variables(self) -> set[Variable]:
        found = (({d.base} if type(d.base) is Variable else d.base.variables()) for d, _ in self.terms)
        return set().union(*found)

    def distinct(self) -> int:
        """How many values it takes, or a bound on that."""
        return min(prod(digit.size for digit, _ in self.terms), self.largest - self.constant + 1)

    def sources(self) -> tuple[Any, ...]:
        """The expressions behind its indirect variables."""
        found = (((d.base.source,) if type(d.base) is Variable else d.base.sources()) for d, _ in self.terms)
        return tuple(dict.fromkeys(source for sources in found for source in sources if source))

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        """`high` and `low` such that this is `high * divisor + low`."""
        high, low = [], []
        for digit, scale in self.terms:
            ratio = divisor // scale
            if scale % divisor == 0:
                high.append((digit, scale // divisor))
            elif divisor % scale == 0 and digit.size % ratio == 0:
                low.append((digit._replace(size=ratio), scale))
                high.append((Digit(digit.base, digit.divisor * ratio, digit.size // ratio), 1))
            else:
                low.append((digit, scale))
        return _normal(self.constant // divisor, high), _normal(self.constant % divisor, low)

    def digit(self, divisor: int, size: int) -> Index:
        if size == 1:
            return Index()
        quotient, rest = self._divide(divisor)
        if rest.largest >= divisor:
            return _normal(0, [(Digit(self, divisor, size), 1)])
        low = quotient._divide(size)[1]
        return low if low.largest < size else _normal(0, [(Digit(low, 1, size), 1)])

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        def value(digit: Digit) -> Index:
            if type(digit.base) is not Variable:
                return digit.base.substitute(values).digit(digit.divisor, digit.size)
            whole = values[digit.base] if digit.base in values else of(digit.base)
            return whole if digit.size == digit.base.size else whole.digit(digit.divisor, digit.size)

        return combine([value(digit) for digit, _ in self.terms], [scale for _, scale in self.terms], self.constant)


def of(variable: Variable) -> Index:
    return _normal(0, [(Digit(variable, 1, variable.size), 1)])


def combine(parts: Sequence[Index], scales: Sequence[int], constant: int = 0) -> Index:
    terms = [(digit, own * scale) for part, scale in zip(parts, scales) for digit, own in part.terms]
    return _normal(constant + sum(part.constant * scale for part, scale in zip(parts, scales)), terms)


def unravel(index: Index, sizes: Sequence[int], strides: Sequence[int]) -> tuple[Index, ...]:
    """The coordinates of an offset into a dense tensor."""
    return tuple(index.digit(stride, size) for size, stride in zip(sizes, strides))


def _normal(constant: int, terms: Iterable[tuple[Digit, int]]) -> Index:
    scales: dict[Digit, int] = {}
    for digit, scale in terms:
        if digit.size > 1 and scale:
            scales[digit] = scales.get(digit, 0) + scale
    if len(scales) < 2:
        return Index(constant, tuple(scales.items()))
    merged: list[tuple[Digit, int]] = []
    for digit, scale in sorted(scales.items(), key=lambda term: (str(term[0].base), term[0].divisor, term[0].size)):
        last, last_scale = merged[-1] if merged else (Digit(None, 0, 0), 0)
        if last.base == digit.base and digit.divisor == last.divisor * last.size and scale == last_scale * last.size:
            merged[-1] = last._replace(size=last.size * digit.size), last_scale
        else:
            merged.append((digit, scale))
    return Index(constant, tuple(merged))
