"""Guesses how a size that a function returns follows from the sizes that it was given.

Lowering can reason about `2 * batch`, while a new symbol would cost guards at each op that takes it. The trace checks
the guess. If it is wrong, the next recording has a sample that contradicts it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

_MAX_FACTORS = 3
_MAX_CANDIDATES = 8


class Product(NamedTuple):
    """The product of the arguments at some positions, times a constant."""

    positions: tuple[int, ...]
    scale: Fraction


def fit(samples: Sequence[tuple[Sequence[int], int]], candidates: Sequence[int]) -> Product | None:
    """Return the simplest product of the arguments at the `candidates` that gives the result of each sample, if any.

    A sample holds the arguments and the result of one call. At least two results must differ.
    """
    if len({result for _, result in samples}) < 2:
        return None
    fitting = []
    for count in range(1, _MAX_FACTORS + 1):
        for positions in itertools.combinations(candidates[:_MAX_CANDIDATES], count):
            pairs = [(result, math.prod(arguments[n] for n in positions)) for arguments, result in samples]
            if all(result > 0 and product > 0 for result, product in pairs):
                scales = {Fraction(result, product) for result, product in pairs}
                fitting += [Product(positions, *scales)] if len(scales) == 1 else []
    return min(fitting, key=lambda product: product.scale.numerator * product.scale.denominator, default=None)
