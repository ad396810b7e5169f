"""The loop nest whose SIMD lanes run along `x`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

from jitcore.executors.cpp import loops, strips
from jitcore.executors.cpp.operations import HELD, TYPES
from jitcore.executors.cpp.writer import Writer
from jitcore.ir.sizes import Size, hint
from jitcore.kernel.description import Store
from jitcore.kernel.scalars import Scalar

_ENOUGH_TASKS = 32  # for any number of threads


def _sums_doubles(reduction: Scalar) -> bool:
    """Return whether a reduction adds float64 values, other than ones that were only cast from a narrower type."""
    return loops.is_float_sum(reduction) and reduction.dtype.itemsize == 8 and reduction.operands[0].op != "cast"


class Columns(loops.Loops):
    """The loops of an elementwise subkernel, or of one that reduces across memory or over very short rows.

    Each task takes a range of `x`, whose values are called columns here, and loops over `r` outside the SIMD loop.
    """

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self.period = writer.period(self.x) if self.r.size == 1 else 1
        self.length = writer.split(self.x, self.period)
        # A task keeps arrays as wide as itself on the stack, so a large subkernel gets narrower tasks.
        is_small = len(self.subkernel.scalars) <= 128
        self.widest = loops.MAX_COLUMNS if is_small else max(loops.MAX_COLUMNS // 8, loops.MIN_COLUMNS)
        self.prefetch: strips.PrefetchTarget | None = None
        if self.r.size != 1:
            self.prefetch = strips.ahead_in("r", self.length)
        elif self.length * self.period != self.x.size and hint(self.length) < loops.MAX_COLUMNS:
            self.prefetch = strips.ahead_in("x_run", self.length)

    def _lanes(self, roots: Sequence[Scalar] = (), stores: Sequence[Store] = ()) -> AbstractContextManager[None]:
        """Open a SIMD loop over the task's columns, in which the caller will compute `roots` and make `stores`."""
        needed = self.writer.missing([*roots, *(store.value for store in stores)])
        in_rows = any(self.r in self.subkernel.depends[scalar] for scalar in needed) or self.r.size == 1
        return strips.lanes(self.writer, "x", self.length, needed, stores, target=self.prefetch if in_rows else None)

    def _array(self, kind: str) -> str:
        """Declare an array with an element for each column of the task, and return the text of the current element."""
        name = self.writer.fresh("column")
        self.writer.line(f"{kind} {name}[{self.widest}];")
        return f"{name}[x - x0]"

    def _hoist(self, roots: Sequence[Scalar]) -> None:
        """Compute into arrays, once for each column, the values under `roots` that do not vary with `r`."""
        writer = self.writer
        invariant = self._without_r(roots)
        varying = [scalar for scalar in writer.missing(roots) if self.r in self.subkernel.depends[scalar]]
        wanted = {*roots, *(operand for scalar in varying for operand in scalar.operands)}
        if arrays := {scalar: self._array(HELD[scalar.dtype]) for scalar in invariant if scalar in wanted}:
            with self._lanes(invariant):
                writer.compute(invariant)
                for scalar, array in arrays.items():
                    writer.line(f"{array} = {writer.names[scalar]};")
        writer.names |= arrays

    def _reduce(self, reductions: list[Scalar], stores: Sequence[Store]) -> None:
        """Write one round of reductions, and make `stores` in the same pass."""
        writer, operands = self.writer, [reduction.operands[0] for reduction in reductions]
        self._hoist([*operands, *(store.value for store in stores)])
        short = type(self.r.size) is int and self.r.size <= loops.SUM_BLOCK // 16
        totals = {s: self._array(TYPES[s.dtype] if short else loops.total_type(s)) for s in reductions}
        # A long float32 sum has a float64 total. A float64 sum has no wider type, so it uses Kahan's compensation.
        compensated = [s for s in reductions if not short and _sums_doubles(s)]
        errors = {reduction: self._array("double") for reduction in compensated}
        with self._lanes():
            for reduction, array in (*totals.items(), *errors.items()):
                writer.line(f"{array} = {loops.initial_total(reduction)};")
        with writer.loop("r", 0, self.size(self.r.size)), self._lanes(operands, stores):
            writer.compute(writer.missing(operands))
            for reduction, total in totals.items():
                self._accumulate(reduction, total, errors.get(reduction))
            self._write(stores)
        writer.names |= {reduction: f"{TYPES[reduction.dtype]}({total})" for reduction, total in totals.items()}

    def _accumulate(self, reduction: Scalar, total: str, carried_error: str | None) -> None:
        """Add the operand of a reduction to its total. `carried_error` holds what the previous addition lost."""
        writer, value = self.writer, self.writer.names[reduction.operands[0]]
        if carried_error:
            value = writer.assign("const double", f"{value} + {carried_error}")
            error = writer.assign("const double", f"{value} - (({total} + {value}) - {total})")
            # After an infinity the error is not finite, and must not be carried on.
            writer.line(f"{carried_error} = {error} - {error} == 0 ? {error} : 0;")
        writer.line(f"{total} = {loops.combined(reduction, total, value)};")

    def _width(self, length: Size) -> int | str:
        """Return how many columns a task takes. Wide tasks read long stretches of memory, but each thread needs one."""
        if self.r.size == 1:
            return loops.TASK_ELEMENTS
        indices = [load.index for load in self.subkernel.loads] + [store.index for store in self.stores.per_element]
        narrow = loops.MIN_COLUMNS
        if any(self.x in index.variables() and loops.runs_along(index, self.r) for index in indices):
            return narrow  # each lane reads a cache line of its own, and all those have to stay in the nearest cache
        if hint(self.x.size // length) >= _ENOUGH_TASKS:
            return self.widest
        last = f"({self.size(length)} - 1)"
        pieces = self.writer.assign("const i64", f"({last} / {self.widest} / threads + 1) * threads", "pieces")
        return self.writer.assign("const i64", f"({last} / {pieces} / {narrow} + 1) * {narrow}", "width")

    def _interleave(self) -> None:
        """Write a SIMD loop in which each lane does one whole period. The compiler vectorises that, but not `x % 2`."""
        with strips.lanes(self.writer, "x", self.length, (), ()):
            for phase in range(self.period):
                self.writer.split(self.x, self.period, phase)
                with self.writer.block():
                    self._write(self.stores.per_row)

    def emit(self) -> None:
        writer, length = self.writer, self.length
        per_element, per_row = self.stores.per_element, self.stores.per_row
        width = self._width(length)
        chunks = self._chunks(length, width)
        writer.compute(scalar for scalar in self.subkernel.scalars if not self.subkernel.depends[scalar])
        runs = self.size(self.x.size // (length * self.period))
        with writer.loop("task", 0, f"{runs} * {chunks}", pragma=loops.PARALLEL_FOR):
            writer.line(f"const i64 x_run = task / {chunks};")
            self._bounds("x", f"task % {chunks}", length, width)
            for reductions in self.rounds:
                self._reduce(reductions, per_element if self._has_final_pass(reductions) else [])
            if per_element and not self.merged:
                self._hoist([store.value for store in (*per_row, *per_element)])
                with writer.loop("r", 0, self.size(self.r.size)), self._lanes((), per_element):
                    self._write(per_element)
            if self.period > 1:
                self._interleave()
            elif per_row:
                with self._lanes((), per_row):
                    self._write(per_row)
