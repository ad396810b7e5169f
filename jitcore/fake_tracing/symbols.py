"""Between the symbols of a trace and those that fake tensors carry, whose environment collects the guards."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import sizes
from jitcore.ir.sizes import Expression, Factor, Formula, Size, Sym, Symbol, Undecided
from jitcore.ir.trace import Location
from jitcore.ir.values import Names, Proxy, leaves

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class Symbols:
    """Each symbol has a stage: 0 if the arguments give it, and a later one if an opaque node does."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.stage = 0
        self.tolerant = False  # of ops that fix a restless symbol
        self.stages: dict[Symbol, int] = {}
        self.guards: dict[str, tuple[Formula, Location | None]] = {}
        self._ours: dict[Any, Symbol] = {}
        self._theirs: dict[Factor, Any] = {}
        self._restless: list[Any] = []
        self._converted: dict[Any, Size] = {}
        self._large: set[Any] = set()
        self._collected = self._replaced = 0

    def __bool__(self) -> bool:
        return bool(self.stages)

    @cached_property
    def env(self) -> Any:
        return _torch.shape_environment()

    def new(self, name: str, hint: Any, *, is_size: bool = False, restless: bool = False, stage: int = -1) -> Any:
        """A `restless` one is known to change often, so an op that needs its value had better stay opaque."""
        symbol = Symbol(name, hint, 2 if is_size else None)
        theirs = self._theirs[symbol] = _torch.new_symbol(self.env, name, hint, is_size=is_size)
        self._ours[theirs.node.expr], self.stages[symbol] = symbol, self.stage if stage < 0 else stage
        self._restless += [theirs] * restless
        if is_size:  # the environment takes this for granted
            self._guard(Formula("({0} >= 2)", (symbol,)), None)
        return symbol if type(hint) is float else sizes.of(symbol)

    @contextmanager
    def borrowing(self, values: Any) -> Iterator[None]:
        """Take on the symbols in some proxies and numbers of a lowered trace.

        Its guards are final, so this raises Undecided if the block assumes any more of them.
        """
        proxies = [value for value in values if isinstance(value, Proxy)]
        numbers: Any = [
            n for n in leaves([values, *((p.layout, p.offset) for p in proxies)]) if isinstance(n, Expression)
        ]
        lows: dict[Any, Any] = {f: f.low for n in numbers for f in (n.factors if type(n) is Sym else [n])}
        for index, (factor, low) in enumerate(lows.items()):
            theirs = _torch.new_symbol(self.env, f"b{index}", factor.hint, is_size=(low or 0) >= 2)
            self._theirs[factor], self._ours[theirs.node.expr], self.stages[factor] = theirs, factor, 0
            if low is not None:
                bool(theirs >= low)
        for size in (size for proxy in proxies for size in proxy.shape):
            bool(self.to_torch(size) >= 2)
        known = len(self.env.guards) if lows else 0
        try:
            yield
        finally:
            for factor, low in lows.items():
                factor.low = low
        if lows and len(self.env.guards) > known:
            raise Undecided("it depends on a size that changes")

    def stage_of(self, numbers: Any) -> int:
        return max((self.stages[symbol] for symbol in sizes.symbols_of(numbers)), default=0)

    # Conversions

    def to_torch(self, number: Any) -> Any:
        if type(number) is Sym:
            return sum(math.prod(map(self._factor, fs), start=scale) for fs, scale in number.terms.items())
        return self._factor(number) if isinstance(number, Factor) else number

    def _factor(self, factor: Factor) -> Any:
        if factor not in self._theirs:
            self._theirs[factor] = factor.at({symbol: self._theirs[symbol] for symbol in factor.symbols})
        return self._theirs[factor]

    def from_torch(self, number: Any) -> Any:
        if not isinstance(number, _SYMBOLIC):
            return bool(number) if isinstance(number, torch.SymBool) else number
        expression = number.node.expr
        if isinstance(number, torch.SymInt):
            return self._size(expression)
        if expression.is_number:
            return float(expression)
        return self._ours[expression] if expression.is_Symbol else Formula(*self._template(expression))

    def dimension(self, size: Any) -> Size:
        """A tensor's size. Like eager, the trace treats 0 and 1 apart."""
        if isinstance(size, torch.SymInt) and size.node.expr not in self._large:
            if not size >= 2:
                return int(size)
            self._large.add(size.node.expr)
            if type(found := self.from_torch(size)) is Sym and len(found.factors) == 1:
                factor, constant = found.factors[0], found.terms.get((), 0)
                if found.terms.keys() <= {(), (factor,)} and (scale := found.terms[factor,]) > 0:
                    factor.at_least(-((constant - 2) // scale))
        return self.from_torch(size)

    def _symbol(self, theirs: Any) -> Symbol:
        """Of the symbols that are known to be equal to this one, the first."""
        return next(ours for other, ours in self._ours.items() if self.env.replace(other) == theirs or other == theirs)

    def _template(self, expression: Any, exact: bool = False) -> tuple[str, tuple[Any, ...]]:
        free = sorted(expression.free_symbols, key=lambda theirs: self._ours[theirs].serial)
        slots = {theirs.name: f"{{{n}}}" for n, theirs in enumerate(free)}
        text = re.sub(r"\w+", lambda word: slots.get(word[0], word[0]), _torch.python_source(expression))
        return f"({text})", tuple(self._ours[theirs] if exact else self._symbol(theirs) for theirs in free)

    def _size(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if self._replaced != len(self.env.replacements):
            self._replaced, self._converted = len(self.env.replacements), {}
        if expression not in self._converted:
            self._converted[expression] = self._convert(expression)
        return self._converted[expression]

    def _convert(self, expression: Any) -> Size:
        parts = expression.args
        if expression.is_Symbol:
            return sizes.of(self._symbol(expression))
        whole = all(part.is_integer for part in parts)
        if whole and (expression.is_Add or expression.is_Mul):
            return (sum if expression.is_Add else math.prod)(map(self._size, parts))
        if whole and expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
            return math.prod([self._size(parts[0])] * int(parts[1]))
        if type(expression).__name__ == "Max" and len(parts) == 2 and parts[0] == 1:  # how strides guard against 0
            inner = self._size(parts[1])
            if parts[1] in self._large or sizes.below(0, inner):
                return inner
        size = sizes.opaque(*self._template(expression), self._lower_bound(expression))
        self._theirs[size.factors[0]] = self.env.create_symintnode(expression, hint=size.hint)
        return size

    def _lower_bound(self, expression: Any) -> int | None:
        bound = self.env.bound_sympy(expression).lower
        return int(bound) if bound.is_Integer else None

    # What the environment has learnt

    def collect(self, location: Location | None) -> bool:
        """Take over its new guards. Returns whether they fix the value of a restless symbol."""
        if not self or self._collected == len(self.env.guards):
            return False
        for guard in self.env.guards[self._collected :]:
            self._guard(Formula(*self._template(guard.expr, exact=True)), location)
        self._collected, before = len(self.env.guards), len(self._restless)
        self._restless = [theirs for theirs in self._restless if not theirs.node.expr.is_number]
        return len(self._restless) < before and not self.tolerant

    def fix(self, numbers: Any, location: Location | None) -> None:
        for number in numbers:
            int(self.to_torch(number))
        self.collect(location)

    def _guard(self, condition: Formula, location: Location | None) -> None:
        self.guards.setdefault(repr(condition), (condition, location))

    def simplify(self, number: Any, stage: int) -> Any:
        """In the terms that later guards have brought, as far as those are known at `stage`."""
        if type(number) is not Sym or not self.env.replacements:
            return number
        simpler = self.from_torch(self.to_torch(number))
        return simpler if self.stage_of([simpler]) <= stage else number

    def close(self) -> None:
        """Passes rely on each bound and equality from the stage of its symbols on, so each becomes a guard there."""
        self.collect(None)
        for factor, theirs in list(self._theirs.items()):
            if not isinstance(theirs, torch.SymInt):
                continue
            size = sizes.of(factor)
            simpler = self.from_torch(theirs)
            if simpler != size:
                if self.stage:
                    self._guard(Formula("({0} == {1})", (size, simpler)), None)
                continue
            factor.at_least(self._lower_bound(theirs.node.expr))
            if factor.low is not None:
                self._guard(Formula("({0} >= {1})", (size, factor.low)), None)
