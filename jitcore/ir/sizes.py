"""Symbolic numbers: polynomials for tensor sizes, and formulas for the other numbers that the host computes.

A symbolic number may change between calls, but it is not a value (a proxy) of a trace. A pass treats it as a constant
whose value is unknown: `==` holds only between identical expressions, and an ordering raises `Undecided` unless its
answer is the same in every call. Heuristics use `hint`, which is the value in the recorded call.

The polynomials are our own because passes compute with sizes constantly, and SymPy takes 15 to 30 times as long.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeGuard, overload

import torch

from jitcore._process import cached_property

Size: TypeAlias = "int | Sym"
Number: TypeAlias = "int | float | Expression"
_serial = itertools.count()
_SCOPE = {"math": math, "torch": torch}  # the globals that the source of a formula may name
_PLAIN = frozenset((int,))


class Undecided(Exception):
    """Raised when the answer to a question depends on numbers that change between calls."""


class Expression:
    """The base class of symbolic numbers. Its `repr` is Python source in terms of `symbols`."""

    hint: Any  # the value in the recorded call
    symbols: tuple[Symbol, ...]

    @cached_property
    def _code(self) -> CodeType:
        return compile(repr(self), "<size>", "eval")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_code"}  # code cannot be pickled

    def at(self, values: Mapping[Symbol, Any]) -> Any:
        """Evaluate this expression with the given value for each symbol."""
        return eval(self._code, _SCOPE, {symbol.name: values[symbol] for symbol in self.symbols})

    def _infix(self, template: str, other: object) -> Formula:
        if not isinstance(other, (int, float, Expression)):
            return NotImplemented
        return Formula(template, (self, other))

    def __add__(self, other: Number) -> Number:
        return self._infix("({0} + {1})", other)

    def __radd__(self, other: Number) -> Number:
        return self._infix("({1} + {0})", other)

    def __sub__(self, other: Number) -> Number:
        return self._infix("({0} - {1})", other)

    def __rsub__(self, other: Number) -> Number:
        return self._infix("({1} - {0})", other)

    def __mul__(self, other: Number) -> Number:
        return self._infix("({0} * {1})", other)

    def __rmul__(self, other: Number) -> Number:
        return self._infix("({1} * {0})", other)

    def __truediv__(self, other: Number) -> Formula:
        return self._infix("({0} / {1})", other)

    def __rtruediv__(self, other: Number) -> Formula:
        return self._infix("({1} / {0})", other)

    def _undecided(self, *other: object) -> NoReturn:
        raise Undecided(f"it depends on the value of {self}")

    def _undecided_order(self, other: Number) -> bool:
        self._undecided()

    def __bool__(self) -> bool:
        self._undecided()

    __lt__ = __le__ = __gt__ = __ge__ = _undecided_order
    if not TYPE_CHECKING:  # so that mypy rejects a symbolic number where a concrete one is needed
        __abs__ = __index__ = __float__ = _undecided


class Factor(Expression):
    """An indivisible factor of a polynomial's term: a symbol or a formula.

    `low` is the lower bound of an integer factor, if a guard enforces one. `serial` orders factors by creation.
    """

    def __init__(self, low: int | None = None) -> None:
        self.low, self.serial = low, next(_serial)

    def at_least(self, low: int | None) -> None:
        """Raise the lower bound to `low`, unless the bound is already higher."""
        self.low = max((bound for bound in (low, self.low) if bound is not None), default=None)


class Symbol(Factor):
    """A named number, which is a variable in the generated code."""

    def __init__(self, name: str, hint: Any, low: int | None = None) -> None:
        super().__init__(low)
        self.name, self.hint, self.symbols = name, hint, (self,)
        self.meaning = ""  # a description for the user, if the name alone does not say what the symbol is

    def __repr__(self) -> str:
        return self.name


class Formula(Factor):
    """An arbitrary Python expression, written as a format string `template` that is filled with `args`.

    The template must bind as tightly as a name does, so it has to bring its own parentheses.
    """

    def __init__(self, template: str, args: tuple[Any, ...]) -> None:
        super().__init__()
        self.template, self.args, self.symbols = template, args, symbols_of(args)

    @cached_property
    def hint(self) -> Any:
        return self.at({symbol: symbol.hint for symbol in self.symbols})

    def __repr__(self) -> str:
        return self.template.format(*map(operand, self.args))


Terms = dict[tuple[Factor, ...], int]  # the coefficient of each product of factors; () keys the constant term
_FACTORS: weakref.WeakValueDictionary[Any, Formula] = weakref.WeakValueDictionary()


def operand(number: Any) -> str:
    """Return source for `number`, in parentheses if it needs them to be the operand of any operator."""
    text = repr(number) if not isinstance(number, float) or math.isfinite(number) else f"float('{number}')"
    return f"({text})" if text.startswith("-") or (type(number) is Sym and not text.isidentifier()) else text


def of(factor: Factor) -> Sym:
    """Return the polynomial that consists of `factor` alone."""
    return Sym({(factor,): 1})


def opaque(template: str, args: tuple[Any, ...], low: int | None = None) -> Sym:
    """Return a size for an integer formula that is not a polynomial in its arguments, such as a floor division.

    Formulas with the same template and arguments share one factor, so the sizes compare equal.
    """
    factor = _FACTORS.setdefault((template, args), Formula(template, args))
    factor.at_least(low)
    return of(factor)


def is_opaque_size(formula: Formula) -> bool:
    """Return whether `opaque` made a formula."""
    return _FACTORS.get((formula.template, formula.args)) is formula


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Sym) else {(): size} if size else {}


def _collect(pairs: Iterable[tuple[tuple[Factor, ...], int]]) -> Size:
    """Sum (factors, coefficient) pairs, combining like terms. A constant result is a plain int."""
    terms: Terms = {}
    for factors, scale in pairs:
        terms[factors] = terms.get(factors, 0) + scale
    terms = {factors: scale for factors, scale in terms.items() if scale}
    return Sym(terms) if any(terms) else terms.get((), 0)


def _rank(factors: tuple[Factor, ...]) -> tuple[int, list[int]]:
    """Return the sort key of a term: highest degree first, and then oldest factors first."""
    return -len(factors), [factor.serial for factor in factors]


def _is_integer(number: object) -> TypeGuard[Size]:
    return isinstance(number, (int, Sym))


class Sym(Expression):
    """A symbolic size: a polynomial in factors, with integer coefficients. A constant is an int and never a `Sym`."""

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]))) if len(terms) > 1 else terms
        self._hash = hash(tuple(self.terms.items()))

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(dict.fromkeys(factor for factors in self.terms for factor in factors))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_of(self.factors)

    @cached_property
    def hint(self) -> int:
        return sum(scale * math.prod(factor.hint for factor in factors) for factors, scale in self.terms.items())

    def source(self, name: Callable[[Any], str] = repr) -> str:
        """Return this polynomial as source code, in which `name` spells each factor."""
        terms = []
        for factors, scale in self.terms.items():
            parts = [name(factor) for factor in factors]
            if scale != 1 or not factors:
                parts.insert(0, str(scale))
            terms.append("*".join(parts))
        return " + ".join(terms).replace("+ -", "- ").replace("- 1*", "- ")

    def __repr__(self) -> str:
        return self.source()

    def __reduce__(self) -> tuple[Any, ...]:
        return Sym, (self.terms,)  # the hash depends on the identity of the factors, so it must be computed again

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Sym and self.terms == other.terms

    @overload
    def __add__(self, other: Size) -> Size: ...
    @overload
    def __add__(self, other: Number) -> Number: ...
    def __add__(self, other: Number) -> Number:
        if not _is_integer(other):
            return super().__add__(other)
        return _collect((*self.terms.items(), *_terms(other).items()))

    @overload
    def __mul__(self, other: Size) -> Size: ...
    @overload
    def __mul__(self, other: Number) -> Number: ...
    def __mul__(self, other: Number) -> Number:
        if not _is_integer(other):
            return super().__mul__(other)
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((tuple(sorted(a + b, key=lambda f: f.serial)), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    @overload
    def __sub__(self, other: Size) -> Size: ...
    @overload
    def __sub__(self, other: Number) -> Number: ...
    def __sub__(self, other: Number) -> Number:
        return self + -other if _is_integer(other) else super().__sub__(other)

    @overload
    def __rsub__(self, other: Size) -> Size: ...
    @overload
    def __rsub__(self, other: Number) -> Number: ...
    def __rsub__(self, other: Number) -> Number:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]

    def __lt__(self, other: Number) -> bool:
        return _decide(self, other)

    def __gt__(self, other: Number) -> bool:
        return _decide(other, self)

    def __le__(self, other: Number) -> bool:
        return not _decide(other, self)

    def __ge__(self, other: Number) -> bool:
        return not _decide(self, other)

    def __bool__(self) -> bool:
        if below(0, self) or below(self, 0):
            return True
        self._undecided()


def product(factors: Iterable[Size]) -> Size:
    """Return the product of sizes. This is `math.prod`, with a type that admits symbolic sizes."""
    return math.prod(factors)


def lowest(size: Size) -> int | None:
    """Return a lower bound of `size`, or None if the bounds of its factors do not give one."""
    if not isinstance(size, Sym):
        return size
    lows = {factor: factor.low for factor in size.factors if factor.low is not None}
    if len(lows) < len(size.factors):
        return None
    terms = size.terms.items()
    if _coefficients_positive(size.terms) and min(lows.values()) >= 0:
        return sum(scale * math.prod(lows[factor] for factor in factors) for factors, scale in terms)
    # Rewrite the polynomial in terms of how far each factor is above its bound. If no coefficient is then negative,
    # the constant term is a lower bound.
    shifted = _terms(sum(scale * product(of(f) + lows[f] for f in factors) for factors, scale in terms))
    return shifted.get((), 0) if _coefficients_positive(shifted) else None


def _coefficients_positive(terms: Terms) -> bool:
    """Return whether every term but the constant one has a positive coefficient."""
    return all(scale > 0 for factors, scale in terms.items() if factors)


def below(a: Size, b: Size) -> bool:
    """Return whether `a < b` is known to hold in every call."""
    if type(a) is int is type(b):
        return a < b
    return (gap := lowest(b - a)) is not None and gap > 0


def _decide(a: Number, b: Number) -> bool:
    """Return `a < b`, or raise `Undecided` unless the answer is known to be the same in every call."""
    if not (_is_integer(a) and _is_integer(b) and (below(a, b) or below(b, a + 1))):
        raise Undecided(f"it depends on whether {a} < {b}")
    return hint(a) < hint(b)


def _long_division(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Return a quotient and a remainder such that the divisor's leading term divides no term of the remainder."""
    leading, step = next(iter(_terms(divisor).items()))
    quotient: Size = 0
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
    """Return `divmod(size, divisor)` for a positive divisor, as polynomials if possible and otherwise as formulas."""
    quotient, rest = _long_division(size, divisor)
    if rest == 0:
        return quotient, 0
    if type(rest) is int and type(divisor) is int:
        return quotient + rest // divisor, rest % divisor
    for whole, part in ((quotient, rest), (0, size)):
        if below(-1, part) and below(part, divisor):
            return whole, part
    least = _lowest_quotient(size, divisor)
    return opaque("({0} // {1})", (size, divisor), least), opaque("({0} % {1})", (size, divisor), 0)


def _lowest_quotient(size: Size, divisor: Size) -> int | None:
    """Return a lower bound of `size // divisor` for a positive divisor, or None if none is known."""
    low = lowest(size)
    if low is None:
        return None
    if type(divisor) is int:
        return low // divisor
    return 0 if low >= 0 else None


def divides(divisor: Size, size: Size) -> bool:
    """Return whether `size` is known to be a multiple of `divisor` in every call."""
    if type(size) is int is type(divisor):
        return size % divisor == 0
    return _long_division(size, divisor)[1] == 0


@overload
def hint(number: Size) -> int: ...
@overload
def hint(number: object) -> Any: ...
def hint(number: object) -> Any:
    """Return the value of a symbolic number in the recorded call. Any other object is returned unchanged."""
    return number.hint if isinstance(number, Expression) else number


@overload
def hints(numbers: Iterable[Size]) -> tuple[int, ...]: ...
@overload
def hints(numbers: Iterable[object]) -> tuple[Any, ...]: ...
def hints(numbers: Iterable[object]) -> tuple[Any, ...]:
    """Return the `hint` of each of `numbers`."""
    return tuple([number.hint if isinstance(number, Expression) else number for number in numbers])


@overload
def evaluate(number: Size, values: Mapping[Symbol, Any]) -> int: ...
@overload
def evaluate(number: object, values: Mapping[Symbol, Any]) -> Any: ...
def evaluate(number: object, values: Mapping[Symbol, Any]) -> Any:
    """Return the value of a symbolic number, given those of its symbols. Any other object is returned unchanged."""
    return number.at(values) if isinstance(number, Expression) else number


def are_fixed(sizes: Iterable[Size]) -> bool:
    """Return whether some sizes are all plain ints."""
    return _PLAIN.issuperset(map(type, sizes))


def symbols_of(numbers: Iterable[object]) -> tuple[Symbol, ...]:
    """Return the symbols that occur in `numbers`, each once, in the order of their first occurrence."""
    return tuple(dict.fromkeys(s for number in numbers if isinstance(number, Expression) for s in number.symbols))
