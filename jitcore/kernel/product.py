"""The description of a matrix product with fixed sizes, which an executor may run in place of torch's library."""

from __future__ import annotations

from typing import NamedTuple


class Strides(NamedTuple):
    """The strides of a batch of matrices, in elements."""

    batch: int
    row: int
    column: int


class Product(NamedTuple):
    """The sizes and strides of `bias + left @ right` in float32, whose result is contiguous.

    The rows of the bias are contiguous too, and `bias_row` is the stride between them. It is None if there is no bias.
    """

    batches: int
    rows: int
    columns: int
    depth: int  # the length of the dimension that is summed over
    left: Strides
    right: Strides
    bias_row: int | None
