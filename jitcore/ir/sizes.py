"""Numbers that change between calls: polynomials for sizes, and formulas for whatever else the host computes.

They are not values of a trace. To a pass they are constants that it cannot read: `==` holds only between identical
expressions, and an ordering raises `Undecided` unless it holds for every call. Heuristics go by `hint`.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property, partialmethod
from typing import Any, TypeAlias

import torch

Size: TypeAlias = "int | Sym"
_serial = itertools.count()
_SCOPE = {"math": math, "torch": torch}


class Undecided(Exception):
    """The answer depends on numbers that change between calls."""


class Expression:
    """`repr` gives Python source in terms of `symbols`, and `hint` is its value in the recorded call."""

    hint: Any
    symbols: tuple[Symbol, ...]

    @cached_property
    def _code(self) -> Any:
        return compile(repr(self), "<size>", "eval")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_code"}

    def at(self, values: Mapping[Symbol, Any]) -> Any:
        return eval(self._code, _SCOPE, {symbol.name: values[symbol] for symbol in self.symbols})

    def _infix(self, template: str, other: Any) -> Any:
        if not isinstance(other, (int, float, Expression)):
            return NotImplemented
        return Formula(template, (self, other))

    def _undecided(self, *other: Any) -> bool:
        raise Undecided(f"it depends on the value of {self}")

    __add__, __radd__ = partialmethod(_infix, "({0} + {1})"), partialmethod(_infix, "({1} + {0})")
    __sub__, __rsub__ = partialmethod(_infix, "({0} - {1})"), partialmethod(_infix, "({1} - {0})")
    __mul__, __rmul__ = partialmethod(_infix, "({0} * {1})"), partialmethod(_infix, "({1} * {0})")
    __truediv__, __rtruediv__ = partialmethod(_infix, "({0} / {1})"), partialmethod(_infix, "({1} / {0})")
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __abs__ = __index__ = __float__ = _undecided


class Factor(Expression):
    """What a polynomial is made of. `low` bounds an integer from below, where a guard sees to that."""

    def __init__(self, low: int | None = None) -> None:
        self.low, self.serial = low, next(_serial)

    def at_least(self, low: int | None) -> None:
        self.low = max((bound for bound in (low, self.low) if bound is not None), default=None)


class Symbol(Factor):
    """A variable of the generated code."""

    def __init__(self, name: str, hint: Any, low: int | None = None) -> None:
        super().__init__(low)
        self.name, self.hint, self.symbols = name, hint, (self,)
        self.meaning = ""  # in the user's terms, where the name does not tell

    def __repr__(self) -> str:
        return self.name


class Formula(Factor):
    """`template` filled with `args`. It binds as tightly as a name does."""

    def __init__(self, template: str, args: tuple[Any, ...]) -> None:
        super().__init__()
        self.template, self.args, self.symbols = template, args, symbols_of(args)

    @cached_property
    def hint(self) -> Any:
        return self.at({symbol: symbol.hint for symbol in self.symbols})

    def __repr__(self) -> str:
        return self.template.format(*map(operand, self.args))


Terms = dict[tuple[Factor, ...], int]
_FACTORS: weakref.WeakValueDictionary[Any, Formula] = weakref.WeakValueDictionary()


def operand(number: Any) -> str:
    """Source that can stand beside any operator."""
    text = repr(number) if not isinstance(number, float) or math.isfinite(number) else f"float('{number}')"
    return f"({text})" if text.startswith("-") or (type(number) is Sym and not text.isidentifier()) else text


def of(factor: Factor) -> Size:
    return Sym({(factor,): 1})


def opaque(template: str, args: tuple[Any, ...], low: int | None = None) -> Size:
    """An integer that is no polynomial of its arguments. Equal ones are one factor."""
    factor = _FACTORS.setdefault((template, args), Formula(template, args))
    factor.at_least(low)
    return of(factor)


def _terms(size: Size) -> Terms:
    return size.terms if type(size) is Sym else {(): size} if size else {}


def _collect(pairs: Iterable[tuple[tuple[Factor, ...], int]]) -> Size:
    terms: Terms = {}
    for factors, scale in pairs:
        terms[factors] = terms.get(factors, 0) + scale
    terms = {factors: scale for factors, scale in terms.items() if scale}
    return Sym(terms) if any(terms) else terms.get((), 0)


def _rank(factors: tuple[Factor, ...]) -> tuple[int, list[int]]:
    return -len(factors), [factor.serial for factor in factors]


def _is_integer(number: Any) -> bool:
    return isinstance(number, (int, Sym))


class Sym(Expression):
    """A polynomial with integer coefficients that is not constant."""

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]))) if len(terms) > 1 else terms
        self._hash = hash(tuple(self.terms.items()))

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(dict.fromkeys(factor for factors in self.terms for factor in factors))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:  # type: ignore[override]
        return symbols_of(self.factors)

    @cached_property
    def hint(self) -> int:
        return sum(scale * math.prod(factor.hint for factor in factors) for factors, scale in self.terms.items())

    def source(self, name: Any = repr) -> str:
        terms = ([str(scale)] * (scale != 1 or not fs) + [*map(name, fs)] for fs, scale in self.terms.items())
        return " + ".join("*".join(term) for term in terms).replace("+ -", "- ").replace("- 1*", "- ")

    def __repr__(self) -> str:
        return self.source()

    def __reduce__(self) -> tuple[Any, ...]:
        return Sym, (self.terms,)  # its hash goes by the identity of its factors

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Sym and self.terms == other.terms

    def __add__(self, other: Any) -> Any:
        if not _is_integer(other):
            return super().__add__(other)
        return _collect((*self.terms.items(), *_terms(other).items()))

    def __mul__(self, other: Any) -> Any:
        if not _is_integer(other):
            return super().__mul__(other)
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((tuple(sorted(a + b, key=lambda f: f.serial)), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_integer(other) else super().__sub__(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]

    def __lt__(self, other: Any) -> bool:
        return _decide(self, other)

    def __gt__(self, other: Any) -> bool:
        return _decide(other, self)

    def __le__(self, other: Any) -> bool:
        return not _decide(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _decide(self, other)

    def __bool__(self) -> bool:
        return below(0, self) or below(self, 0) or self._undecided()


def lowest(size: Size) -> int | None:
    """A lower bound, if the bounds of the factors give one."""
    if type(size) is not Sym:
        return size
    if any(factor.low is None for factor in size.factors):
        return None
    lows: Any = {factor: factor.low for factor in size.factors}
    if all(scale > 0 and all(lows[f] >= 0 for f in factors) for factors, scale in size.terms.items() if factors):
        return sum(scale * math.prod(map(lows.get, factors)) for factors, scale in size.terms.items())
    # In terms of how far each factor is above its bound, no coefficient may be negative.
    shifted = _terms(sum(scale * math.prod(of(f) + lows[f] for f in fs) for fs, scale in size.terms.items()))
    return shifted.get((), 0) if all(scale > 0 for factors, scale in shifted.items() if factors) else None


def below(a: Size, b: Size) -> bool:
    """Whether `a < b` in every call."""
    if type(a) is int is type(b):
        return a < b
    return (gap := lowest(b - a)) is not None and gap > 0


def _decide(a: Any, b: Any) -> bool:
    if not (_is_integer(a) and _is_integer(b) and (below(a, b) or below(b, a + 1))):
        raise Undecided(f"it depends on whether {a} < {b}")
    return hint(a) < hint(b)


def _long_division(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Takes out every term that the divisor's leading term divides."""
    leading, step = next(iter(_terms(divisor).items()))
    quotient = 0
    while True:
        for factors, scale in _terms(size).items():
            if scale % step == 0 and all(factors.count(f) >= leading.count(f) for f in leading):
                rest = list(factors)
                for factor in leading:
                    rest.remove(factor)
                term = _collect([(tuple(rest), scale // step)])
                quotient, size = quotient + term, size - term * divisor
                break
        else:
            return quotient, size


def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`divmod`, for a positive divisor."""
    quotient, rest = _long_division(size, divisor)
    if type(rest) is int and (rest == 0 or type(divisor) is int):
        return (quotient + rest // divisor, rest % divisor) if rest else (quotient, 0)
    for whole, part in ((quotient, rest), (0, size)):
        if below(-1, part) and below(part, divisor):
            return whole, part
    low = lowest(size)
    least = None if low is None else low // divisor if type(divisor) is int else 0 if low >= 0 else None
    return opaque("({0} // {1})", (size, divisor), least), opaque("({0} % {1})", (size, divisor), 0)


def divides(divisor: Size, size: Size) -> bool:
    """Whether `size` is a multiple of `divisor` in every call."""
    if type(size) is int is type(divisor):
        return size % divisor == 0
    return _long_division(size, divisor)[1] == 0


def hint(number: Any) -> Any:
    return number.hint if isinstance(number, Expression) else number


def hints(numbers: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(hint, numbers))


def evaluate(number: Any, values: Mapping[Symbol, Any]) -> Any:
    return number.at(values) if isinstance(number, Expression) else number


def symbols_of(numbers: Iterable[Any]) -> tuple[Symbol, ...]:
    return tuple(dict.fromkeys(s for number in numbers if isinstance(number, Expression) for s in number.symbols))
