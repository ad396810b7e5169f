"""What the three loop nests of the C++ executor share: those in `columns.py`, `rows.py` and `tiles.py`.

In each of them the innermost loop runs along memory, for the compiler to vectorise, and OpenMP divides the outermost
loop among threads. One iteration of that outermost loop is called a task.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from jitcore.executors.common.subkernels import COMBINING_OPS, classify_stores, group_sums, reduction_rounds
from jitcore.executors.cpp import operations
from jitcore.executors.cpp.writer import Writer
from jitcore.ir.sizes import Size
from jitcore.kernel.description import Store
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.iteration_space import fastest_term
from jitcore.kernel.scalars import Scalar, identity, in_order

PARALLEL_FOR = "for schedule(static) nowait"
# Tests shrink these sizes to make small tensors take the paths of large ones, so read them through this module.
TASK_ELEMENTS = 8192  # in one task of an elementwise subkernel
MAX_COLUMNS = 4096  # the most in one task of a reduction across memory
MIN_COLUMNS = 64  # the fewest columns in such a task; it divides an eighth of the most
TILE = (64, 256)  # the rows and columns of a tile of a transposed operand
SUM_BLOCK = 512  # values that are summed separately and then added to a float64 total, so that errors do not pile up
LANES = 16  # in the widest vectors


def runs_along(index: Index, variable: Variable) -> bool:
    """Return whether an access takes its smallest steps through memory along this variable."""
    return (modular := fastest_term(index)) is not None and modular.base == variable


def is_float_sum(reduction: Scalar) -> bool:
    return reduction.op == "sum" and reduction.dtype.is_floating_point


def total_type(reduction: Scalar) -> str:
    """Return the C++ type of a reduction's running total."""
    return "double" if is_float_sum(reduction) else operations.TYPES[reduction.dtype]


def initial_total(reduction: Scalar) -> str:
    """Return the text of a reduction's result over no values."""
    return operations.constant(identity(reduction.op, reduction.dtype), reduction.dtype)


def combined(reduction: Scalar, total: str, value: str) -> str:
    """Return the text of a reduction's running total after one more value."""
    return operations.apply(Scalar(COMBINING_OPS[reduction.op], reduction.dtype, reduction.operands), [total, value])


class Loops(ABC):
    """Writes the loop nest of one subkernel."""

    def __init__(self, writer: Writer) -> None:
        self.writer, self.subkernel, self.size = writer, writer.subkernel, writer.size
        self.x, self.r, self.rounds = self.subkernel.x, self.subkernel.r, reduction_rounds(self.subkernel)
        self.stores, self.group_sums = classify_stores(self.subkernel), group_sums(self.subkernel)
        # What the final pass over a row computes for each element, once the reductions are known.
        self.final = [store.value for store in self.stores.per_element] + [s.operands[0] for s in self.group_sums]
        # If the final pass needs no result of the last round of reductions, the two are merged into one pass.
        self.merged = bool(self.rounds) and set(in_order(self.final)).isdisjoint(self.rounds[-1])

    @abstractmethod
    def emit(self) -> None:
        """Write the loop nest."""

    def _has_final_pass(self, reductions: list[Scalar]) -> bool:
        """Return whether the final pass is merged into this round of reductions."""
        return self.merged and reductions is self.rounds[-1]

    def _without_r(self, roots: Sequence[Scalar]) -> list[Scalar]:
        """Return the expressions that `roots` still need and that do not vary along a row."""
        return [scalar for scalar in self.writer.missing(roots) if self.r not in self.subkernel.depends[scalar]]

    def _write(self, stores: Sequence[Store]) -> None:
        """Compute the values of some stores, and then make them."""
        self.writer.compute(self.writer.missing([store.value for store in stores]))
        for store in stores:
            self.writer.store(store)

    def _chunks(self, length: Size, chunk_size: int | str) -> int | str:
        """Return how many chunks cover `length` elements, as a number if it is known and else as text."""
        if type(length) is int and type(chunk_size) is int:
            return -(-length // chunk_size)
        return f"(({self.size(length)} + {chunk_size} - 1) / {chunk_size})"

    def _bounds(self, name: str, chunk: str, length: Size, chunk_size: int | str) -> None:
        """Define `<name>0` and `<name>1` as the start and end of the chunk with this number, in a run of `length`."""
        if self._chunks(length, chunk_size) == 1:
            self.writer.line(f"const i64 {name}0 = 0, {name}1 = {length};")
        else:
            end = f"{name}0 + {chunk_size} < {self.size(length)} ? {name}0 + {chunk_size} : {self.size(length)}"
            self.writer.line(f"const i64 {name}0 = {chunk} * {chunk_size}, {name}1 = {end};")
