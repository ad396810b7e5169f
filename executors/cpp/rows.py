"""The loop nest whose SIMD lanes run along `r`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jitcore.executors.cpp import loops, operations, strips
from jitcore.executors.cpp.operations import HELD, TYPES
from jitcore.executors.cpp.writer import Writer
from jitcore.ir.sizes import hint
from jitcore.kernel.description import Store
from jitcore.kernel.scalars import Scalar, in_order

_MAX_BUFFERED = 1 << 17  # elements of a row
_COSTLY = (*operations.LIBRARY, "uniform")
# For each reduction, its operator in OpenMP's `reduction` clause, and the text that adds a value to a partial result.
_OPENMP_OPERATORS = {"sum": "+", "amax": "max", "amin": "min"}
_UPDATES = {"sum": "{0} + {1}", "amax": "{1} > {0} ? {1} : {0}", "amin": "{1} < {0} ? {1} : {0}"}


class Rows(loops.Loops):
    """The loops of a subkernel that reduces along memory. Each round of reductions reads the row again, from cache."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self.length = writer.split(self.r)
        self.max_steps = self.length  # of the innermost loop
        self.buffers: dict[Scalar, str] = {}  # for the values that are computed once and used in several passes
        self.sums: dict[Scalar, str] = {}  # the buffers of the sums across the rows of a group

    def _worth_buffering(self) -> list[Scalar]:
        """Return the costly expressions that several passes over a row need."""
        if hint(self.r.size) > _MAX_BUFFERED:
            return []
        reductions = {scalar for group in self.rounds for scalar in group}
        passes = [[scalar.operands[0] for scalar in group] for group in self.rounds]
        if self.merged:
            passes[-1] += self.final
        else:
            passes.append(self.final)
        uses = Counter(scalar for roots in passes for scalar in in_order(roots, reductions))
        return [s for s, count in uses.items() if count > 1 and s.op in _COSTLY and self.r in self.subkernel.depends[s]]

    def _buffer(self, scalar: Scalar) -> str:
        """Declare a buffer of one row for each thread, and return the text of its current element."""
        name = self.writer.fresh("row")
        self.writer.line(f"Row<{HELD[scalar.dtype]}> {name}({self.size(self.r.size)});")
        return f"{name}.data[{self.writer.position(self.r)}]"

    @contextmanager
    def _runs(self, blocked: bool = False) -> Iterator[None]:
        """Open the loops over the runs of a row, and define `r0` and `r1`. With `blocked`, cut each run into blocks."""
        with ExitStack() as stack:
            if self.length != self.r.size:
                stack.enter_context(self.writer.loop("r_run", 0, self.size(self.r.size // self.length)))
            chunks = self._chunks(self.length, loops.SUM_BLOCK) if blocked else 1
            self.max_steps = self.length if chunks == 1 else loops.SUM_BLOCK
            if chunks != 1:
                self.writer.line("#pragma GCC unroll 1")  # GCC does not vectorise the copies of a reduction
                stack.enter_context(self.writer.loop("block", 0, chunks))
                self._bounds("r", "block", self.length, loops.SUM_BLOCK)
            else:
                stack.enter_context(self.writer.block())
                self.writer.line(f"const i64 r0 = 0, r1 = {self.size(self.length)};")
            yield

    @contextmanager
    def _lanes(self, roots: Sequence[Scalar], clauses: str = "", stores: Sequence[Store] = ()) -> Iterator[None]:
        """Open a SIMD loop from `r0` to `r1` that computes `roots` and fills the buffers. The caller makes `stores`."""
        writer, needed, lanes = self.writer, self.writer.missing(roots), loops.LANES
        # The elements left over from whole vectors run one by one, which can take most of a short row's time.
        if type(self.length) is int and self.length <= 8 * lanes and self.length % lanes >= 4:
            clauses += f" simdlen({lanes // 2})"
        with strips.lanes(writer, "r", self.max_steps, needed, stores, clauses):
            writer.compute(needed)
            for scalar in needed:
                if scalar in self.buffers:
                    writer.line(f"{self.buffers[scalar]} = {writer.names[scalar]};")
            yield

    def _final_pass(self) -> None:
        """Write the body of the final pass, which makes the stores for one element and adds to the group's sums."""
        self._write(self.stores.per_element)
        for scalar, total in self.sums.items():
            self.writer.line(f"{total} += {self.writer.names[scalar.operands[0]]};")

    def _reduce(self, reductions: list[Scalar]) -> None:
        """Write one round of reductions, which share a pass over the row."""
        writer, roots = self.writer, [reduction.operands[0] for reduction in reductions]
        if self._has_final_pass(reductions):
            roots += self.final
        writer.compute(self._without_r(roots))
        buffered = {scalar: self.buffers[scalar] for scalar in writer.missing(roots) if scalar in self.buffers}
        totals = {s: writer.assign(loops.total_type(s), loops.initial_total(s), "total") for s in reductions}
        with self._runs(blocked=any(map(loops.is_float_sum, reductions))):
            self._reduce_block(reductions, roots, totals)
        writer.names |= buffered | {s: writer.assign(f"const {TYPES[s.dtype]}", total) for s, total in totals.items()}

    def _reduce_block(self, reductions: list[Scalar], roots: Sequence[Scalar], totals: dict[Scalar, str]) -> None:
        """Reduce the elements from `r0` to `r1` in a SIMD loop, and add each partial result to its total."""
        writer, is_final = self.writer, self._has_final_pass(reductions)
        parts = {s: writer.assign(TYPES[s.dtype], loops.initial_total(s), "part") for s in reductions}
        # OpenMP's own max and min skip NaN, so a flag records whether there was one.
        flags = {s: writer.assign("int", "0", "nan") for s in reductions if s.op != "sum" and s.dtype.is_floating_point}
        clauses = [f" reduction({_OPENMP_OPERATORS[s.op]}:{part})" for s, part in parts.items()]
        clauses += [f" reduction(|:{flag})" for flag in flags.values()]
        with self._lanes(roots, "".join(clauses), self.stores.per_element if is_final else []):
            for reduction, part in parts.items():
                value = writer.names[reduction.operands[0]]
                writer.line(f"{part} = {_UPDATES[reduction.op].format(part, value)};")
                if reduction in flags:
                    writer.line(f"{flags[reduction]} |= {value} != {value};")
            if is_final:
                self._final_pass()
        for reduction, part in parts.items():
            if reduction in flags:
                writer.line(f'if ({flags[reduction]}) {part} = __builtin_nan("");')
            writer.line(f"{totals[reduction]} = {loops.combined(reduction, totals[reduction], part)};")

    def _row(self) -> None:
        """Write all the work for one row."""
        for reductions in self.rounds:
            self._reduce(reductions)
        final = [] if self.merged else self.final
        self.writer.compute(self._without_r([*(store.value for store in self.stores.per_row), *final]))
        if final:
            with self._runs(), self._lanes(final, "", self.stores.per_element):
                self._final_pass()
        self._write(self.stores.per_row)

    def emit(self) -> None:
        writer, group = self.writer, self.subkernel.group
        self.buffers = {scalar: self._buffer(scalar) for scalar in self._worth_buffering()}
        self.sums = {scalar: self._buffer(scalar) for scalar in self.group_sums}
        if not group:
            with writer.loop("x", 0, self.size(self.x.size), pragma=loops.PARALLEL_FOR):
                self._row()
            return
        with writer.loop("p", 0, self.size(self.x.size // group), pragma=loops.PARALLEL_FOR):
            with self._runs(), self._lanes([]):
                for total in self.sums.values():
                    writer.line(f"{total} = 0;")
            with writer.loop("x", f"p * {group}", f"(p + 1) * {group}"):
                self._row()
            writer.names |= self.sums
            with self._runs(), self._lanes([]):
                self._write(self.stores.per_group)
