"""Converts between the symbols of a trace and torch's symbolic numbers, and collects the guards on them.

Fake tensors carry torch's SymInts, which hold SymPy expressions and log a guard whenever code branches on them. Traces
hold the expressions of `jitcore.ir.sizes`, which never add a guard, so passes can use them after the guards are final.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from jitcore._process import cached_property
from jitcore._torch import symbolic
from jitcore.ir import sizes
from jitcore.ir.sizes import Expression, Factor, Formula, Size, Sym, Symbol, Undecided
from jitcore.ir.trace import Location
from jitcore.ir.values import Names, Proxy, leaves


class Symbols:
    """The symbols of one attempt at lowering, each paired with one of torch's. It is false while it has no symbols.

    A symbol's *epoch* is the number of opaque nodes that have run before its value is known. The call's arguments give
    the symbols of epoch 0. A *volatile* symbol is one whose value is known to change often. An op that needs the value
    of a volatile symbol should stay opaque, because a guard on that value would keep failing.
    """

    def __init__(self, names: Names) -> None:
        self.names = names
        self.epoch = 0  # the epoch that lowering has reached
        self.may_specialize_volatile = False
        self.guards: dict[str, tuple[Formula, Location | None]] = {}  # by their source text
        self._epochs: dict[Symbol, int] = {}
        self._by_sympy: dict[Any, Symbol] = {}  # jitcore's symbol for each SymPy symbol
        self._in_torch: dict[Factor, Any] = {}  # the SymInt or SymFloat for each factor
        self._volatile: list[Any] = []  # the SymInts and SymFloats of the volatile symbols not yet specialized
        self._at_least_two: set[Any] = set()  # the SymPy expressions that are guarded to be 2 or more
        self._guards_collected = 0
        self._converted: dict[Any, Size] = {}  # a cache for `_size`, valid until the environment replaces a symbol
        self._replacements_seen = 0

    def __bool__(self) -> bool:
        return bool(self._epochs)

    @cached_property
    def env(self) -> Any:
        """Torch's shape environment. It is made on first use, so that a trace without symbols does not pay for it."""
        return symbolic.shape_environment()

    def new(
        self, name: str, hint: Any, *, is_size: bool = False, volatile: bool = False, epoch: int | None = None
    ) -> Any:
        """Return a new symbol with the recorded value `hint`: a Sym for an int, and a Symbol for a float.

        By default the symbol belongs to the current epoch.
        """
        symbol = Symbol(name, hint, 2 if is_size else None)
        number = symbolic.new_symbol(self.env, name, hint, is_size=is_size)
        self._pair(symbol, number, self.epoch if epoch is None else epoch)
        if volatile:
            self._volatile.append(number)
        if is_size:  # the environment assumes this without logging a guard
            self._guard(Formula("({0} >= 2)", (symbol,)), None)
        return symbol if type(hint) is float else sizes.of(symbol)

    def _pair(self, symbol: Symbol, number: Any, epoch: int) -> None:
        self._in_torch[symbol] = number
        self._by_sympy[symbolic.expression_of(number)] = symbol
        self._epochs[symbol] = epoch

    @contextmanager
    def using_symbols_of(self, values: Any) -> Iterator[None]:
        """Make the symbols in some proxies and numbers of a lowered trace usable on fake tensors within the block.

        The guards of a lowered trace are final, so this raises Undecided if the block needs a further guard.
        """
        proxies = [value for value in values if isinstance(value, Proxy)]
        numbers: Any = [
            n for n in leaves([values, *((p.layout, p.offset) for p in proxies)]) if isinstance(n, Expression)
        ]
        lows: dict[Any, Any] = {f: f.low for n in numbers for f in (n.factors if type(n) is Sym else [n])}
        self._assume_known_bounds(lows, proxies)
        known = symbolic.guard_count(self.env) if lows else 0
        try:
            yield
        finally:
            for factor, low in lows.items():  # `dimension` may have raised a bound that no guard backs
                factor.low = low
        if lows and symbolic.guard_count(self.env) > known:
            raise Undecided("it depends on a size that changes")

    def _assume_known_bounds(self, lows: dict[Any, int | None], proxies: list[Proxy]) -> None:
        """Give each factor a symbol in torch, and tell the environment the bounds that a lowered trace guarantees."""
        for index, (factor, low) in enumerate(lows.items()):
            number = symbolic.new_symbol(self.env, f"b{index}", factor.hint, is_size=(low or 0) >= 2)
            self._pair(factor, number, 0)
            if low is not None:
                bool(number >= low)  # branching on a comparison is how the environment learns it
        for proxy in proxies:
            for size in proxy.shape:
                bool(self.to_torch(size) >= 2)

    def epoch_of(self, numbers: Iterable[Any]) -> int:
        """Return the first epoch in which all the symbols in some numbers are known."""
        return max((self._epochs[symbol] for symbol in sizes.symbols_of(numbers)), default=0)

    # Conversions

    def to_torch(self, number: Any) -> Any:
        """Return the SymInt or SymFloat for one of jitcore's expressions. Anything else is returned as it is."""
        if type(number) is Sym:
            return sum(math.prod(map(self._factor, fs), start=scale) for fs, scale in number.terms.items())
        return self._factor(number) if isinstance(number, Factor) else number

    def _factor(self, factor: Factor) -> Any:
        if factor not in self._in_torch:
            self._in_torch[factor] = factor.at({symbol: self._in_torch[symbol] for symbol in factor.symbols})
        return self._in_torch[factor]

    def from_torch(self, number: Any) -> Any:
        """Return jitcore's expression for a SymInt or a SymFloat.

        A SymBool becomes its recorded value, which adds a guard. Anything else is returned as it is.
        """
        if not isinstance(number, (torch.SymInt, torch.SymFloat)):
            return bool(number) if isinstance(number, torch.SymBool) else number
        expression = symbolic.expression_of(number)
        if isinstance(number, torch.SymInt):
            return self._size(expression)
        if expression.is_number:
            return float(expression)
        return self._by_sympy[expression] if expression.is_Symbol else Formula(*self._template(expression))

    def dimension(self, size: Any) -> Size:
        """Convert one size of a fake tensor, and guard that the size is either 2 or more, or exactly as recorded.

        Eager treats sizes of 0 and 1 differently from all others, so a symbolic size never takes those values.
        """
        if isinstance(size, torch.SymInt) and symbolic.expression_of(size) not in self._at_least_two:
            if not size >= 2:
                return int(size)
            self._at_least_two.add(symbolic.expression_of(size))
            _raise_lower_bound(self.from_torch(size))
        return self.from_torch(size)

    def _representative(self, symbol: Any) -> Symbol:
        """Return the oldest of jitcore's symbols that is known to equal a SymPy symbol."""
        return next(
            ours
            for other, ours in self._by_sympy.items()
            if symbolic.with_replacements(self.env, other) == symbol or other == symbol
        )

    def _template(self, expression: Any, exact: bool = False) -> tuple[str, tuple[Any, ...]]:
        """Return a SymPy expression as the template and the arguments of a Formula.

        With `exact`, no symbol is replaced by an equal one. A guard needs that, since it may be what makes them equal.
        """
        free = sorted(expression.free_symbols, key=lambda symbol: self._by_sympy[symbol].serial)
        slots = {symbol.name: f"{{{n}}}" for n, symbol in enumerate(free)}
        text = re.sub(r"\w+", lambda word: slots.get(word[0], word[0]), symbolic.python_source(expression))
        return f"({text})", tuple(self._by_sympy[symbol] if exact else self._representative(symbol) for symbol in free)

    def _size(self, expression: Any) -> Size:
        """Return the Size for an integer SymPy expression, from the cache if possible."""
        if expression.is_Integer:
            return int(expression)
        if self._replacements_seen != (replacements := symbolic.replacement_count(self.env)):
            self._replacements_seen, self._converted = replacements, {}
        if expression not in self._converted:
            self._converted[expression] = self._convert(expression)
        return self._converted[expression]

    def _convert(self, expression: Any) -> Size:
        """Return an integer SymPy expression as a polynomial. Any part that is not a polynomial becomes one factor."""
        parts = expression.args
        if expression.is_Symbol:
            return sizes.of(self._representative(expression))
        integral = all(part.is_integer for part in parts)
        if integral and expression.is_Add:
            return sum(map(self._size, parts))
        if integral and expression.is_Mul:
            return math.prod(map(self._size, parts))
        if integral and expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
            return math.prod([self._size(parts[0])] * int(parts[1]))
        # Torch computes strides from `max(1, size)`, in case a size is 0.
        if symbolic.is_maximum(expression) and len(parts) == 2 and parts[0] == 1:
            inner = self._size(parts[1])
            if parts[1] in self._at_least_two or sizes.below(0, inner):
                return inner
        size = sizes.opaque(*self._template(expression), symbolic.lower_bound(self.env, expression))
        assert isinstance(size, Sym)
        self._in_torch[size.factors[0]] = symbolic.symint_of(self.env, expression, size.hint)
        return size

    # Guards

    def collect_guards(self, location: Location | None) -> bool:
        """Add the environment's new guards to `guards`, and attribute them to `location`.

        Return whether they specialize a volatile symbol, unless `may_specialize_volatile` allows that.
        """
        if not self or self._guards_collected == symbolic.guard_count(self.env):
            return False
        for condition in symbolic.guards_from(self.env, self._guards_collected):
            self._guard(Formula(*self._template(condition, exact=True)), location)
        self._guards_collected, before = symbolic.guard_count(self.env), len(self._volatile)
        self._volatile = [number for number in self._volatile if not symbolic.expression_of(number).is_number]
        return len(self._volatile) < before and not self.may_specialize_volatile

    def specialize(self, numbers: Iterable[Size], location: Location | None) -> None:
        """Guard that each of some integers keeps its recorded value."""
        for number in numbers:
            int(self.to_torch(number))
        self.collect_guards(location)

    def _guard(self, condition: Formula, location: Location | None) -> None:
        self.guards.setdefault(repr(condition), (condition, location))

    def simplify(self, number: Any, epoch: int) -> Any:
        """Rewrite a number by the equalities that guards have established, unless the result is unknown in `epoch`."""
        if type(number) is not Sym or not symbolic.replacement_count(self.env):
            return number
        simpler = self.from_torch(self.to_torch(number))
        return simpler if self.epoch_of([simpler]) <= epoch else number

    def guard_derived_facts(self) -> None:
        """Add a guard for each lower bound and equality that the environment has derived.

        Passes rely on such a fact from the epoch of its own symbols on. The guards that imply the fact may be checked
        only in a later epoch, so it needs a guard of its own.
        """
        self.collect_guards(None)
        for factor, number in list(self._in_torch.items()):
            if not isinstance(number, torch.SymInt):
                continue
            size = sizes.of(factor)
            simpler = self.from_torch(number)
            if simpler != size:
                if self.epoch:
                    self._guard(Formula("({0} == {1})", (size, simpler)), None)
                continue
            factor.at_least(symbolic.lower_bound(self.env, symbolic.expression_of(number)))
            if factor.low is not None:
                self._guard(Formula("({0} >= {1})", (size, factor.low)), None)


def _raise_lower_bound(size: Size) -> None:
    """Given that `size` is at least 2, bound its factor from below if `size` is `scale * factor + constant`."""
    if type(size) is Sym and len(size.factors) == 1:
        factor, constant = size.factors[0], size.terms.get((), 0)
        if size.terms.keys() <= {(), (factor,)} and (scale := size.terms[factor,]) > 0:
            factor.at_least(-((constant - 2) // scale))
