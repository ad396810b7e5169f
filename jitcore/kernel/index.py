"""Index expressions, which give the offset of an element as a function of loop variables.

An `Index` is a constant plus a sum of terms, and each term is a coefficient times a `ModularIndex`, which stands for
`base // divisor % size`. For example, let `x` count through the 32 elements of a [4, 8] tensor. The row is
`x // 8 % 4` and the column is `x % 8`. With strides (1, 4), the element is at offset `x // 8 % 4 + 4 * (x % 8)`. With
strides (8, 1), it is at `8 * (x // 8 % 4) + x % 8`, which simplifies to `x`.

Every function here returns a normal form, so fusion tests whether two accesses touch the same element with `==`. That
test may miss an equality, but never reports a false one. SymPy is not used because fusion simplifies indices for every
merge that it tries, and needs only this one form.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from jitcore.ir.sizes import Size, below, divides, hint


class Variable(NamedTuple):
    """An integer in `range(size)`: a loop variable or, if it has a `source`, an index that is read from a tensor."""

    name: str
    size: Size
    source: Any = None  # the `Scalar` that gives the value of an indirect variable


class ModularIndex(NamedTuple):
    """The expression `base // divisor % size`. The base is a `Variable`, or an `Index` that would not simplify."""

    base: Any
    divisor: Size
    size: Size


Term = tuple[ModularIndex, Size]  # a modular index and its positive coefficient


class Index(NamedTuple):
    """The expression `constant + sum(coefficient * modular for modular, coefficient in terms)`."""

    constant: Size = 0
    terms: tuple[Term, ...] = ()

    @property
    def largest(self) -> Size:
        """Return an upper bound on the value of this index. `constant` is a lower bound."""
        return self.constant + sum((modular.size - 1) * scale for modular, scale in self.terms)

    @property
    def is_flat(self) -> bool:
        """Return whether the base of every term is a variable, and none is a nested index."""
        return all(type(modular.base) is Variable for modular, _ in self.terms)

    @property
    def is_indirect(self) -> bool:
        return bool(self.sources())

    def variables(self) -> set[Variable]:
        """Return the variables in this index, including those of nested indices."""
        found = (({m.base} if type(m.base) is Variable else m.base.variables()) for m, _ in self.terms)
        return set().union(*found)

    def distinct(self) -> int:
        """Return an upper bound on how many distinct values this index takes, at the sizes of the recorded call."""
        reach = sum((hint(modular.size) - 1) * hint(scale) for modular, scale in self.terms)
        return min(prod(hint(modular.size) for modular, _ in self.terms), reach + 1)

    def sources(self) -> tuple[Any, ...]:
        """Return the scalar expressions that give the values of this index's indirect variables."""
        found = (((m.base.source,) if type(m.base) is Variable else m.base.sources()) for m, _ in self.terms)
        return tuple(dict.fromkeys(source for sources in found for source in sources if source))

    def _divide(self, divisor: Size) -> tuple[Index, Index]:
        """Return `high` and `low` such that this index equals `high * divisor + low`.

        Terms that cannot be divided go to `low`, so the two are the quotient and the remainder only if `low` stays
        below the divisor.
        """
        high: list[Term] = []
        low: list[Term] = []
        for modular, scale in self.terms:
            if divides(divisor, scale):
                high.append((modular, scale // divisor))
            elif divides(scale, divisor) and divides(ratio := divisor // scale, modular.size):
                low.append((modular._replace(size=ratio), scale))
                high.append((ModularIndex(modular.base, modular.divisor * ratio, modular.size // ratio), 1))
            else:
                low.append((modular, scale))
        return _normalise(self.constant // divisor, high), _normalise(self.constant % divisor, low)

    def floordiv_mod(self, divisor: Size, size: Size) -> Index:
        """Return `self // divisor % size`, simplified. With `r < 8`, for example, `(8*x + r) // 8` is `x`."""
        if size == 1:
            return Index()
        quotient, rest = self._divide(divisor)
        if not below(rest.largest, divisor):
            return _normalise(0, [(ModularIndex(self, divisor, size), 1)])
        low = quotient._divide(size)[1]
        return low if below(low.largest, size) else _normalise(0, [(ModularIndex(low, 1, size), 1)])

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        """Return this index with each variable in `values` replaced by the index given for it, simplified."""

        def value(modular: ModularIndex) -> Index:
            if type(modular.base) is not Variable:
                return modular.base.substitute(values).floordiv_mod(modular.divisor, modular.size)
            whole = values[modular.base] if modular.base in values else of(modular.base)
            return whole if modular.size == modular.base.size else whole.floordiv_mod(modular.divisor, modular.size)

        parts = [value(modular) for modular, _ in self.terms]
        return combine(parts, [scale for _, scale in self.terms], self.constant)


def of(variable: Variable) -> Index:
    """Return the index whose value is that of one variable."""
    return _normalise(0, [(ModularIndex(variable, 1, variable.size), 1)])


def combine(parts: Sequence[Index], scales: Sequence[Size], constant: Size = 0) -> Index:
    """Return `constant` plus each part times its scale. Given coordinates and strides, that is an element's offset."""
    terms = [(modular, own * scale) for part, scale in zip(parts, scales) for modular, own in part.terms]
    return _normalise(constant + sum(part.constant * scale for part, scale in zip(parts, scales)), terms)


def unravel(index: Index, sizes: Sequence[Size], strides: Sequence[Size]) -> tuple[Index, ...]:
    """Return the coordinates of the element at offset `index` in a dense tensor. This is the inverse of `combine`."""
    return tuple(index.floordiv_mod(stride, size) for size, stride in zip(sizes, strides))


def _sort_key(term: Term) -> tuple[str, int, int]:
    modular = term[0]
    base = modular.base
    name = base.name if type(base) is Variable and not base.source else str(base)
    return name, hint(modular.divisor), hint(modular.size)


def _normalise(constant: Size, terms: Iterable[Term]) -> Index:
    """Return the normal form of a sum: zero terms are dropped, like terms are added, and the rest are sorted.

    Adjacent ranges of one base are also joined, so that `x % 8 + 8 * (x // 8 % 4)` becomes `x % 32`.
    """
    scales: dict[ModularIndex, Size] = {}
    for modular, scale in terms:
        if modular.size != 1 and scale != 0:
            scales[modular] = scales.get(modular, 0) + scale
    if len(scales) < 2:
        return Index(constant, tuple(scales.items()))
    first, *others = sorted(scales.items(), key=_sort_key)
    joined = [first]
    for modular, scale in others:
        last, last_scale = joined[-1]
        adjacent = last.base == modular.base and modular.divisor == last.divisor * last.size
        if adjacent and scale == last_scale * last.size:
            joined[-1] = last._replace(size=last.size * modular.size), last_scale
        else:
            joined.append((modular, scale))
    return Index(constant, tuple(joined))
