"""Substitutes indices for the variables of scalar expressions."""

from __future__ import annotations

from collections.abc import Mapping

from jitcore.ir.sizes import below
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import Scalar, ScalarTable, in_order

StoredValues = dict[tuple[Proxy, Index], Scalar]  # what has been stored so far, by tensor and index


class Substitution:
    """Rewrites expressions under one assignment of their variables, into the table `scalars`.

    A load of an element in `stored` becomes the stored value. An entry that the caller puts in `rewritten` takes the
    place of that expression.
    """

    def __init__(
        self, assignment: Mapping[Variable, Index], scalars: ScalarTable, stored: StoredValues | None = None
    ) -> None:
        # It also gets the indirect variables, since the expressions behind them are rewritten too.
        self._assignment = dict(assignment)
        self._scalars, self._stored = scalars, {} if stored is None else stored
        self._indices: dict[Index, Index] = {}
        self.rewritten: dict[Scalar, Scalar] = {}

    def index(self, index: Index) -> Index:
        """Return an index after the substitution. The sources of its indirect variables must have been rewritten."""
        if not index.terms:
            return index
        if index not in self._indices:
            for variable in index.variables():
                if variable.source:
                    self._assignment[variable] = indices.of(variable._replace(source=self.rewritten[variable.source]))
            self._indices[index] = index.substitute(self._assignment)
        return self._indices[index]

    def scalar(self, root: Scalar) -> Scalar:
        """Return an expression after the substitution."""
        for scalar in in_order([root], self.rewritten):
            index = self.index(scalar.index)
            # An expression with an index gets its operands from that index.
            operands = () if scalar.index.terms else tuple(self.rewritten[operand] for operand in scalar.operands)
            known = self._stored.get((scalar.tensor, index)) if scalar.tensor else _chosen(scalar, operands)
            self.rewritten[scalar] = known or self._scalars.make(
                scalar.op, scalar.dtype, operands, scalar.tensor, index, scalar.value
            )
        return self.rewritten[root]


def _chosen(scalar: Scalar, operands: tuple[Scalar, ...]) -> Scalar | None:
    """Return the operand that a `where` takes if it tests a position whose outcome is now known, and otherwise None."""
    if scalar.op != "where" or operands[0].op != "inside" or scalar.operands[0].operands:
        return None
    test, inner, outer = operands
    (start, end), index = test.value, test.index
    if below(index.largest, start) or below(end - 1, index.constant):
        return outer if outer.dtype is scalar.dtype else None
    is_inside = below(start - 1, index.constant) and below(index.largest, end)
    return inner if is_inside and inner.dtype is scalar.dtype else None
