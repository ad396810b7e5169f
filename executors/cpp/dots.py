"""The loop nest of a subkernel that computes matrix products with few rows.

Each thread computes the left operands once, into buffers. A task takes a range of columns. It computes a small tile of
weights at a time into an array of floats, whatever they are unpacked from, and a fixed routine multiplies that tile by
all the rows. The epilogue then runs over the task's columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from jitcore.executors.cpp import loops, strips
from jitcore.executors.cpp.rows import Rows
from jitcore.executors.cpp.writer import Writer
from jitcore.ir.sizes import hint
from jitcore.kernel.description import ProductSubKernel
from jitcore.kernel.scalars import Scalar

# A tile has `_TILE_COLUMNS` by `_TILE_TERMS` weights if they lie along the terms, and otherwise `_TILE_DEPTH` terms of
# all the task's columns.
_TILE_COLUMNS, _TILE_TERMS, _TILE_DEPTH = 4, 256, 8
_TASK_COLUMNS = 16
_COLD = 1 << 16  # bytes; weights of this size are prefetched
_TOTALS_OF_A_TASK = 4096  # if the weights lie along the columns; they have to stay in the nearest cache

HELPERS = {
    "multiply_terms": f"""\
#if defined(__AVX512F__)
#define FLOATS 16
#elif defined(__AVX__)
#define FLOATS 8
#else
#define FLOATS 4
#endif
typedef float Floats __attribute__((vector_size(4 * FLOATS), aligned(4)));
template <int ROWS> __attribute__((noinline, optimize("fp-contract=fast"))) static void multiply_terms(
    Floats (*sums)[{_TILE_COLUMNS}], const float* left, i64 depth, const float (*tile)[{_TILE_TERMS}], i64 count) {{
    constexpr int AT_ONCE = ROWS < 3 ? ROWS : ROWS == 4 ? 2 : 3;  // as many as have registers
    Floats parts[AT_ONCE][{_TILE_COLUMNS}] = {{}};
    i64 k = 0;
    for (; k + FLOATS <= count; k += FLOATS)
#pragma GCC unroll 4
        for (int m = 0; m < AT_ONCE; ++m)
#pragma GCC unroll 4
            for (int c = 0; c < {_TILE_COLUMNS}; ++c)
                parts[m][c] += *(const Floats*)(left + m * depth + k) * *(const Floats*)(tile[c] + k);
#pragma GCC unroll 4
    for (int m = 0; m < AT_ONCE; ++m)
#pragma GCC unroll 4
        for (int c = 0; c < {_TILE_COLUMNS}; ++c) sums[m][c] += parts[m][c];
    for (; k < count; ++k)
        for (int m = 0; m < AT_ONCE; ++m)
            for (int c = 0; c < {_TILE_COLUMNS}; ++c) sums[m][c][k % FLOATS] += left[m * depth + k] * tile[c][k];
    if constexpr (ROWS > AT_ONCE)
        multiply_terms<ROWS - AT_ONCE>(sums + AT_ONCE, left + AT_ONCE * depth, depth, tile, count);
}}
static inline float sum_of(Floats lanes) {{
#pragma GCC unroll 4
    for (int half = FLOATS / 2; half; half /= 2)
#pragma GCC unroll 8
        for (int n = 0; n < half; ++n) lanes[n] += lanes[n + half];
    return lanes[0];
}}""",
    "multiply_columns": f"""\
template <int ROWS, int WIDTH> __attribute__((noinline, optimize("fp-contract=fast"))) static void multiply_columns(
    float (*totals)[WIDTH], const float* left, i64 depth, const float (*tile)[WIDTH], i64 count, i64 width) {{
    for (int m = 0; m < ROWS; ++m) {{
        float factors[{_TILE_DEPTH}];
        for (int k = 0; k < {_TILE_DEPTH}; ++k) factors[k] = k < count ? left[m * depth + k] : 0;
#pragma omp simd
        for (i64 c = 0; c < width; ++c) {{
            float part = 0;
#pragma GCC unroll {_TILE_DEPTH}
            for (int k = 0; k < {_TILE_DEPTH}; ++k) part += factors[k] * tile[k][c];
            totals[m][c] += part;
        }}
    }}
}}""",
}


class Dots(Rows):
    """The loops of a subkernel with products. The reductions of its prologue are written as those of any row."""

    subkernel: ProductSubKernel

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        subkernel = self.subkernel
        self.rows, self.depth = hint(subkernel.row.size), hint(self.r.size)
        self.lefts = {left: writer.fresh("left") for left in dict.fromkeys(dot.operands[0] for dot in subkernel.dots)}
        self.totals = {dot: writer.fresh("totals") for dot in subkernel.dots}
        # A model's weights are read once for each token, so they have left the cache even if each is small.
        writer.cold = {s.tensor for s in subkernel.weights if s.tensor and s.tensor.nbytes >= _COLD}
        self.widest = _TASK_COLUMNS
        if subkernel.by_columns:
            self.widest = min(1024, _TOTALS_OF_A_TASK // (self.rows * len(self.totals)) // 64 * 64)

    def _prologue(self) -> None:
        """Fill the buffer of each left operand, for all the rows of the current matrix."""
        writer, roots = self.writer, list(self.lefts)
        with writer.loop("m", 0, self.rows):
            for reductions in self.rounds:
                self._reduce(reductions)
            writer.compute(self._without_r(roots))
            with self._runs(), self._lanes(roots):
                for left, buffer in self.lefts.items():
                    writer.line(f"{buffer}.data[m * {self.depth} + {writer.position(self.r)}] = {writer.names[left]};")

    def _weights(
        self, dot: Scalar, name: str, steps: int, ahead: strips.PrefetchTarget
    ) -> AbstractContextManager[None]:
        """Open a SIMD loop over the variable `name`, in which the caller will compute the right operand of a dot."""
        needed = self.writer.missing(dot.operands[1:])
        if name == "r" and self.writer.period(self.r) > 1:  # a test of position has another outcome in each phase
            needed = [scalar for scalar in needed if scalar.op == "load"]
        return strips.lanes(self.writer, name, steps, needed, (), target=ahead)

    def _value(self, dot: Scalar) -> str:
        """Compute the right operand of a dot, and return its name."""
        self.writer.compute(self.writer.missing(dot.operands[1:]))
        return self.writer.names[dot.operands[1]]

    @contextmanager
    def _tiles_of_terms(self, period: int) -> Iterator[str]:
        """Open the loops over the tiles of a column, define `r0` and `r1`, and yield the text of its first term."""
        writer, length = self.writer, self.writer.split(self.r, period)
        steps = _TILE_TERMS // period
        with (
            writer.loop("r_run", 0, self.depth // (length * period)),
            writer.loop("block", 0, self._chunks(length, steps)),
        ):
            self._bounds("r", "block", length, steps)
            yield f"(r_run * {length} + r0) * {period}"

    def _along_terms(self, dot: Scalar) -> None:
        """Compute the task's totals of a dot whose weights are contiguous along the terms."""
        writer, period = self.writer, self.writer.period(self.r)
        with writer.loop("first", "x0", "x1", _TILE_COLUMNS):
            writer.line(f"Floats sums[{self.rows}][{_TILE_COLUMNS}] = {{}};")
            with self._tiles_of_terms(period) as start:
                writer.line(f"alignas(64) float tile[{_TILE_COLUMNS}][{_TILE_TERMS}];")
                with writer.loop("c", 0, _TILE_COLUMNS):
                    writer.line("const i64 x = first + c < x1 ? first + c : first;")
                    with self._weights(dot, "r", _TILE_TERMS, strips.PrefetchTarget("x", _TILE_COLUMNS)):
                        for phase in range(period):  # the compiler vectorises whole periods, but not `r % 2`
                            writer.split(self.r, period, phase)
                            with writer.block():
                                writer.line(f"tile[c][(r - r0) * {period} + {phase}] = {self._value(dot)};")
                left = f"{self.lefts[dot.operands[0]]}.data + {start}"
                writer.line(f"multiply_terms<{self.rows}>(sums, {left}, {self.depth}, tile, (r1 - r0) * {period});")
            with writer.loop("m", 0, self.rows), writer.loop("c", 0, _TILE_COLUMNS):
                writer.line(f"{self.totals[dot]}[m][first - x0 + c] = sum_of(sums[m][c]);")

    def _along_columns(self, dot: Scalar) -> None:
        """Compute the task's totals of a dot whose weights are contiguous along the columns."""
        writer = self.writer
        writer.line(f"__builtin_memset({self.totals[dot]}, 0, sizeof {self.totals[dot]});")
        with writer.loop("first", 0, self.depth, _TILE_DEPTH):
            writer.line(f"const i64 count = least({_TILE_DEPTH}, {self.depth} - first);")
            writer.line(f"alignas(64) float tile[{_TILE_DEPTH}][{self.widest}];")
            ahead = strips.PrefetchTarget("r", _TILE_DEPTH)
            with writer.loop("r", "first", "first + count"), self._weights(dot, "x", self.widest, ahead):
                writer.line(f"tile[r - first][x - x0] = {self._value(dot)};")
            writer.line(f"__builtin_memset(tile + count, 0, ({_TILE_DEPTH} - count) * sizeof *tile);")
            arguments = f"{self.totals[dot]}, {self.lefts[dot.operands[0]]}.data + first, {self.depth}, tile"
            writer.line(f"multiply_columns<{self.rows}>({arguments}, count, x1 - x0);")

    def _epilogue(self) -> None:
        writer, stores = self.writer, self.subkernel.stores
        writer.names |= {dot: f"{totals}[m][x - x0]" for dot, totals in self.totals.items()}
        needed = writer.missing([store.value for store in stores])
        with writer.loop("m", 0, self.rows), strips.lanes(writer, "x", self.widest, needed, ()):
            self._write(stores)

    def emit(self) -> None:
        writer, subkernel, columns = self.writer, self.subkernel, hint(self.x.size)
        for buffer in self.lefts.values():
            writer.line(f"Row<float> {buffer}({self.rows * self.depth});")
        writer.line("i64 buffered = -1;")
        width: int | str = self.widest
        if subkernel.by_columns:  # wide tasks read long stretches of memory, but each thread needs one
            pieces = f"(({columns - 1} / {self.widest} / threads + 1) * threads)"
            width = writer.assign("const i64", f"({columns - 1} / {pieces} / 16 + 1) * 16", "width")
        chunks = self._chunks(columns, width)
        with writer.loop("task", 0, f"{subkernel.batch.size} * {chunks}", pragma=loops.PARALLEL_FOR):
            writer.line(f"const i64 b = task / {chunks};")
            with writer.block("if (b != buffered)"):
                writer.line("buffered = b;")
                self._prologue()
            writer.unsplit(self.r)
            self._bounds("x", f"task % {chunks}", columns, width)
            for dot, totals in self.totals.items():
                writer.line(f"alignas(64) float {totals}[{self.rows}][{self.widest}];")
                (self._along_columns if subkernel.by_columns else self._along_terms)(dot)
            self._epilogue()
