"""Finds how a loop that contains matrix products is to be traversed, so that it reads each weight once.

A product with few rows is inlined into the loop that uses its result, as the expression `dot`, which sums over the
loop's variable `k`. That loop may have any shape. For rotary embeddings it is something like this:

    for b, head, d:  out[b, head, d] = q(b, 128*head + d) * cos[d] + q(b, 128*head + (d + 64) % 128) * sin[d]

`find_contraction` cuts the loop's variables into digits, and sorts those by which coordinates of the products they
affect. Here `b` is a row, and `head` and `d % 64` are columns. The two values of `d // 64` need the same two elements
of the product, so that digit is *unrolled*: one point computes both elements, and makes both stores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from jitcore.ir.sizes import hint
from jitcore.ir.trace import Node
from jitcore.kernel import index as indices
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.scalars import Scalar, in_order

MAX_ROWS = 16
_MAX_DOTS = 4  # at one point; each has accumulators of its own


class Element(NamedTuple):
    """One element of a product that a loop computes, with its coordinates and its `dot` expression."""

    node: Node
    batch: Index
    row: Index
    column: Index
    dot: Scalar


class Axes(NamedTuple):
    """The variables that number the results of a loop with products, outermost first."""

    batch: Variable  # both operands vary with it
    row: Variable  # only the left operands vary with it
    copy: Variable  # it is unrolled
    column: Variable  # only the right operands vary with it

    @property
    def flat(self) -> Index:
        """Return the number of a result, which is the value of `x` in the loop's iteration space."""
        sizes = [hint(variable.size) for variable in self]
        return indices.combine([*map(indices.of, self)], [prod(sizes[n + 1 :]) for n in range(len(sizes))])


class Contraction(NamedTuple):
    """The traversal of a loop with products: its `axes`, and each of its variables in terms of `x` and `r`."""

    axes: Axes
    assignment: dict[Variable, Index]


def _modular_indices(index: Index) -> Iterator[ModularIndex]:
    """Yield the modular indices of variables in an index, including those of nested indices."""
    for modular, _ in index.terms:
        yield from [modular] if type(modular.base) is Variable else _modular_indices(modular.base)


def _digits(variables: Sequence[Variable], coordinates: Iterable[Index]) -> list[ModularIndex] | None:
    """Cut variables wherever a coordinate does, and return the pieces, outermost first, or None if cuts do not nest."""
    cuts = {variable: {1, hint(variable.size)} for variable in variables}
    for modular in (modular for index in coordinates for modular in _modular_indices(index)):
        if modular.base not in cuts:
            return None
        cuts[modular.base] |= {hint(modular.divisor), hint(modular.divisor * modular.size)}
    pairs = [(variable, *pair) for variable in variables for pair in pairwise(sorted(cuts[variable], reverse=True))]
    if any(high % low or high > hint(variable.size) for variable, high, low in pairs):
        return None
    return [ModularIndex(variable, low, high // low) for variable, high, low in pairs]


def _used_by(digits: Sequence[ModularIndex], coordinates: Iterable[Index]) -> set[ModularIndex]:
    """Return the digits that some coordinates vary with."""
    parts = [modular for index in coordinates for modular in _modular_indices(index)]
    return {d for d in digits for m in parts if m.base == d.base and m.divisor <= d.divisor < m.divisor * m.size}


def _arrange(groups: Sequence[Sequence[ModularIndex]], depth: Variable) -> Contraction:
    """Return the traversal whose four axes are made of these groups of digits."""
    axes = Axes(*(Variable(name, prod(digit.size for digit in group)) for name, group in zip("bmux", groups)))
    x = Variable("x", prod(variable.size for variable in axes))
    assignment: dict[Variable, Index] = defaultdict(Index)
    step = 1
    for digit in reversed([digit for group in groups for digit in group]):
        value = indices.of(x).floordiv_mod(step, digit.size)
        assignment[digit.base] = indices.combine([assignment[digit.base], value], [1, digit.divisor])
        step *= hint(digit.size)
    return Contraction(axes, {**assignment, depth: indices.of(Variable("r", depth.size))})


def _is_efficient(contraction: Contraction, elements: Sequence[Element]) -> bool:
    """Return whether a traversal reads no weight twice, and each operand varies only with the axes that it may."""
    axes = contraction.axes
    x, flat = Variable("x", prod(variable.size for variable in axes)), axes.flat
    distinct: dict[Node, set[tuple[Index, ...]]] = defaultdict(set)
    for copy in range(hint(axes.copy.size)):
        split = {x: flat.substitute({axes.copy: Index(copy)})}
        for node, *coordinates, dot in elements:
            distinct[node].add(tuple(c.substitute(contraction.assignment).substitute(split) for c in coordinates))
            for operand, barred in zip(dot.operands, (axes.column, axes.row)):
                used = (scalar.index for scalar in in_order([operand]) if scalar.index.terms)
                if any(barred in i.substitute(contraction.assignment).substitute(split).variables() for i in used):
                    return False
    columns = hint(axes.batch.size * axes.column.size)
    reads_once = all(len(found) * columns <= n.result.numel // n.result.shape[-2] for n, found in distinct.items())
    return reads_once and hint(axes.row.size) <= MAX_ROWS and sum(map(len, distinct.values())) <= _MAX_DOTS


def find_contraction(variables: Sequence[Variable], elements: Sequence[Element]) -> Contraction | None:
    """Return the traversal of a loop over `variables` that computes these elements, or None if there is no good one."""
    depths = {Variable("k", element.node.args[0].shape[-1]) for element in elements}
    if len(depths) != 1 or any(type(variable.size) is not int for variable in variables):
        return None
    (depth,) = depths
    _, of_batches, of_rows, of_columns, _ = zip(*elements)
    if (digits := _digits(variables, of_batches + of_rows + of_columns)) is None:
        return None
    by_left, by_right = _used_by(digits, of_batches + of_rows), _used_by(digits, of_batches + of_columns)
    batch = [digit for digit in digits if digit in by_left and digit in by_right]
    rows = [digit for digit in digits if digit in by_left and digit not in by_right]
    columns = [digit for digit in digits if digit not in by_left]
    for unrolled in ([], *([digit] for digit in columns if digit.size == 2)):
        contraction = _arrange([batch, rows, unrolled, [digit for digit in columns if digit not in unrolled]], depth)
        if _is_efficient(contraction, elements):
            return contraction
    return None
