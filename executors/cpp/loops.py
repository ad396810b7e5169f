"""The loops of one section in C++. The innermost always runs along memory, and the compiler makes it SIMD."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from jitcore.executors.cpp import operations, streams
from jitcore.executors.cpp.operations import HELD, TYPES
from jitcore.executors.cpp.writer import Writer
from jitcore.ir.sizes import Size, hint
from jitcore.kernel.description import Store, SubKernel
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.iteration_space import fastest_term
from jitcore.kernel.scalars import REDUCTIONS, Scalar, identity, in_order

_SHARED = "for schedule(static) nowait"
_ELEMENTS, _COLUMNS, _TILE = 8192, 4096, (64, 256)
_SUM_BLOCK = 512  # terms that are summed apart and then added to a float64 total, so that errors do not pile up
_NARROW = 64  # columns, which divide an eighth of `_COLUMNS`
_LANES = 16  # of the widest vectors
_PLENTY = 32  # tasks, for any number of threads
_LONGEST_KEPT = 1 << 17  # elements of a row
_COSTLY = (*operations.LIBRARY, "uniform")


def _rounds(subkernel: SubKernel) -> list[list[Scalar]]:
    """The reductions, grouped so that each group needs only those before it."""
    depth: dict[Scalar, int] = {}
    rounds: dict[int, list[Scalar]] = {}
    for scalar in subkernel.scalars:
        depth[scalar] = max((depth[operand] for operand in scalar.operands), default=0) + (scalar.op in REDUCTIONS)
        if scalar.op in REDUCTIONS:
            rounds.setdefault(depth[scalar], []).append(scalar)
    return [rounds[level] for level in sorted(rounds)]


def _runs_along(index: Index, variable: Variable) -> bool:
    return (digit := fastest_term(index)) is not None and digit.base == variable


def _rounds_off(reduction: Scalar) -> bool:
    return reduction.op == "sum" and reduction.dtype.is_floating_point


def _total_type(reduction: Scalar) -> str:
    return "double" if _rounds_off(reduction) else TYPES[reduction.dtype]


def _start(reduction: Scalar) -> str:
    return operations.constant(identity(reduction.op, reduction.dtype), reduction.dtype)


def _combined(reduction: Scalar, total: str, value: str) -> str:
    op = {"sum": "add", "amax": "maximum", "amin": "minimum"}[reduction.op]
    return operations.apply(Scalar(op, reduction.dtype, reduction.operands), [total, value])


class Loops:
    def __init__(self, writer: Writer) -> None:
        self.writer, self.subkernel, self.size = writer, writer.subkernel, writer.size
        self.x, self.r, self.rounds = self.subkernel.x, self.subkernel.r, _rounds(self.subkernel)
        stores = [store for store in self.subkernel.stores if not store.per_group]
        self.along = [store for store in stores if self.r in store.index.variables()]
        self.once = [store for store in stores if store not in self.along]

        self.across = [scalar for scalar in self.subkernel.scalars if scalar.op == "across"]
        self.last = [*(store.value for store in self.along), *(scalar.operands[0] for scalar in self.across)]
        # What the last round of reductions has no part in is stored during that round, and takes no pass of its own.
        needed = set(in_order(self.last))
        self.merged = bool(self.rounds) and needed.isdisjoint(self.rounds[-1])

    def _without_r(self, roots: Sequence[Scalar]) -> list[Scalar]:
        return [scalar for scalar in self.writer.missing(roots) if self.r not in self.subkernel.depends[scalar]]

    def _write(self, stores: Sequence[Store]) -> None:
        self.writer.compute(self.writer.missing([store.value for store in stores]))
        for store in stores:
            self.writer.store(store)

    def _chunks(self, length: Size, most: int | str) -> int | str:
        if type(length) is int and type(most) is int:
            return -(-length // most)
        return f"(({self.size(length)} + {most} - 1) / {most})"

    def _bounds(self, name: str, chunk: str, length: Size, most: int | str) -> None:
        """Define where the chunk with this number starts and ends in a run."""
        if self._chunks(length, most) == 1:
            self.writer.line(f"const i64 {name}0 = 0, {name}1 = {length};")
        else:
            end = f"{name}0 + {most} < {self.size(length)} ? {name}0 + {most} : {self.size(length)}"
            self.writer.line(f"const i64 {name}0 = {chunk} * {most}, {name}1 = {end};")


class Columns(Loops):
    """Lanes run along `x`: an elementwise section, or one that reduces across memory."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self.period = writer.period(self.x) if self.r.size == 1 else 1
        self.length = writer.split(self.x, self.period)
        # A task keeps arrays as wide as itself on the stack.
        self.widest = _COLUMNS if len(self.subkernel.scalars) <= 128 else max(_COLUMNS // 8, _NARROW)
        self.later: streams.Later | None = None
        if self.r.size != 1:
            self.later = streams.later("r", self.length)
        elif self.length * self.period != self.x.size and hint(self.length) < _COLUMNS:
            self.later = streams.later("x_run", self.length)

    def _lanes(self, roots: Sequence[Scalar] = (), stores: Sequence[Store] = ()) -> AbstractContextManager[None]:
        needed = self.writer.missing([*roots, *(store.value for store in stores)])
        in_rows = any(self.r in self.subkernel.depends[s] for s in needed) or self.r.size == 1
        return streams.lanes(self.writer, "x", self.length, needed, stores, later=self.later if in_rows else None)

    def _array(self, kind: str) -> str:
        self.writer.line(f"{kind} {(name := self.writer.fresh('column'))}[{self.widest}];")
        return f"{name}[x - x0]"

    def _hoist(self, roots: Sequence[Scalar]) -> None:
        """Compute once for each column what does not vary with `r`."""
        writer = self.writer
        early, later = self._without_r(roots), [s for s in writer.missing(roots) if self.r in self.subkernel.depends[s]]
        wanted = {*roots, *(operand for scalar in later for operand in scalar.operands)}
        if arrays := {s: self._array(HELD[s.dtype]) for s in early if s in wanted}:
            with self._lanes(early):
                writer.compute(early)
                for scalar, array in arrays.items():
                    writer.line(f"{array} = {writer.names[scalar]};")
        writer.names |= arrays

    def _reduce(self, reductions: list[Scalar], stores: Sequence[Store]) -> None:
        writer, operands = self.writer, [reduction.operands[0] for reduction in reductions]
        self._hoist([*operands, *(store.value for store in stores)])
        short = type(self.r.size) is int and self.r.size <= _SUM_BLOCK // 16
        totals = {s: self._array(TYPES[s.dtype] if short else _total_type(s)) for s in reductions}
        # A float32 sum has its wider total. A float64 one keeps what each addition lost.
        lost = {s: self._array("double") for s in reductions if not short and _rounds_off(s) and s.dtype.itemsize == 8}
        with self._lanes():
            for reduction, array in (*totals.items(), *lost.items()):
                writer.line(f"{array} = {_start(reduction)};")
        with writer.loop("r", 0, self.size(self.r.size)), self._lanes(operands, stores):
            writer.compute(writer.missing(operands))
            for reduction, total in totals.items():
                term = writer.names[reduction.operands[0]]
                if array := lost.get(reduction, ""):
                    term = writer.assign("const double", f"{term} + {array}")
                    error = writer.assign("const double", f"{term} - (({total} + {term}) - {total})")
                    writer.line(f"{array} = {error} - {error} == 0 ? {error} : 0;")  # not past an infinity
                writer.line(f"{total} = {_combined(reduction, total, term)};")
            self._write(stores)
        writer.names |= {reduction: f"{TYPES[reduction.dtype]}({total})" for reduction, total in totals.items()}

    def _width(self, length: Size) -> int | str:
        """Of one task. Wide ones read memory in long stretches, but every thread needs one."""
        if self.r.size == 1:
            return _ELEMENTS
        indices = [load.index for load in self.subkernel.loads] + [store.index for store in self.along]
        if any(self.x in index.variables() and _runs_along(index, self.r) for index in indices):
            return _NARROW  # the lanes cross memory, and their lines have to stay in the nearest cache
        if hint(self.x.size // length) >= _PLENTY:
            return self.widest
        last = f"({self.size(length)} - 1)"
        pieces = self.writer.assign("const i64", f"({last} / {self.widest} / threads + 1) * threads", "pieces")
        return self.writer.assign("const i64", f"({last} / {pieces} / {_NARROW} + 1) * {_NARROW}", "width")

    def _interleave(self) -> None:
        """Each lane does one whole period, since the compiler vectorises such groups but not `x % 2`."""
        with streams.lanes(self.writer, "x", self.length, (), ()):
            for phase in range(self.period):
                self.writer.split(self.x, self.period, phase)
                with self.writer.block():
                    self._write(self.once)

    def emit(self) -> None:
        writer, length = self.writer, self.length
        chunks = self._chunks(length, most := self._width(length))
        writer.compute(scalar for scalar in self.subkernel.scalars if not self.subkernel.depends[scalar])
        with writer.loop("task", 0, f"{self.size(self.x.size // (length * self.period))} * {chunks}", pragma=_SHARED):
            writer.line(f"const i64 x_run = task / {chunks};")
            self._bounds("x", f"task % {chunks}", length, most)
            for reductions in self.rounds:
                self._reduce(reductions, self.along if self.merged and reductions is self.rounds[-1] else [])
            if self.along and not self.merged:
                self._hoist([store.value for store in (*self.once, *self.along)])
                with writer.loop("r", 0, self.size(self.r.size)), self._lanes((), self.along):
                    self._write(self.along)
            if self.period > 1:
                self._interleave()
            elif self.once:
                with self._lanes((), self.once):
                    self._write(self.once)


class Rows(Loops):
    """Lanes run along `r`. A row is read again from the cache for each round of reductions."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self.length = writer.split(self.r)
        self.most = self.length  # the steps of the innermost loop
        self.buffers: dict[Scalar, str] = {}  # for what is computed once and used in several passes
        self.sums: dict[Scalar, str] = {}  # across the rows of a group

    def _worth_keeping(self) -> list[Scalar]:
        """What is costly, and needed by several passes over a row."""
        reductions = {scalar for group in self.rounds for scalar in group}
        passes = [*([scalar.operands[0] for scalar in group] for group in self.rounds), self.last]
        passes[-2:] = [passes[-2] + passes[-1]] if self.merged else passes[-2:]
        uses = Counter(scalar for roots in passes for scalar in in_order(roots, reductions))
        costly = (
            s for s, count in uses.items() if count > 1 and s.op in _COSTLY and self.r in self.subkernel.depends[s]
        )
        return list(costly) if hint(self.r.size) <= _LONGEST_KEPT else []

    def _buffer(self, scalar: Scalar) -> str:
        """A row of this thread's own."""
        self.writer.line(f"Row<{HELD[scalar.dtype]}> {(name := self.writer.fresh('row'))}({self.size(self.r.size)});")
        return f"{name}.data[{self.writer.position(self.r)}]"

    @contextmanager
    def _runs(self, blocked: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            if self.length != self.r.size:
                stack.enter_context(self.writer.loop("r_run", 0, self.size(self.r.size // self.length)))
            chunks = self._chunks(self.length, _SUM_BLOCK) if blocked else 1
            self.most = self.length if chunks == 1 else _SUM_BLOCK
            if chunks != 1:
                stack.enter_context(self.writer.loop("block", 0, chunks))
                self._bounds("r", "block", self.length, _SUM_BLOCK)
            else:
                stack.enter_context(self.writer.block())
                self.writer.line(f"const i64 r0 = 0, r1 = {self.size(self.length)};")
            yield

    @contextmanager
    def _lanes(self, roots: Sequence[Scalar], clauses: str = "", stores: Sequence[Store] = ()) -> Iterator[None]:
        writer, needed = self.writer, self.writer.missing(roots)
        # What is left over from whole vectors runs one by one, which can be most of a short row's time.
        if type(self.length) is int and self.length <= 8 * _LANES and self.length % _LANES >= 4:
            clauses += f" simdlen({_LANES // 2})"
        with streams.lanes(writer, "r", self.most, needed, stores, clauses):
            writer.compute(needed)
            for scalar in (scalar for scalar in needed if scalar in self.buffers):
                writer.line(f"{self.buffers[scalar]} = {writer.names[scalar]};")
            yield

    def _finish(self) -> None:
        self._write(self.along)
        for scalar, total in self.sums.items():
            self.writer.line(f"{total} += {self.writer.names[scalar.operands[0]]};")

    def _reduce(self, reductions: list[Scalar], finishes: bool) -> None:
        writer, operands = self.writer, [*(reduction.operands[0] for reduction in reductions), *self.last * finishes]
        writer.compute(self._without_r(operands))
        kept = {scalar: self.buffers[scalar] for scalar in writer.missing(operands) if scalar in self.buffers}
        totals = {
            reduction: writer.assign(_total_type(reduction), _start(reduction), "total") for reduction in reductions
        }
        with self._runs(blocked=any(map(_rounds_off, reductions))):
            parts = {s: writer.assign(TYPES[s.dtype], _start(s), "part") for s in reductions}
            # OpenMP's own max and min skip NaN.
            flags = {
                s: writer.assign("int", "0", "nan") for s in reductions if s.op != "sum" and s.dtype.is_floating_point
            }
            clauses = [f" reduction({_CLAUSES[s.op][0]}:{part})" for s, part in parts.items()]
            clauses += [f" reduction(|:{flag})" for flag in flags.values()]
            with self._lanes(operands, "".join(clauses), self.along * finishes):
                for reduction, part in parts.items():
                    value = writer.names[reduction.operands[0]]
                    writer.line(f"{part} = {_CLAUSES[reduction.op][1].format(part, value)};")
                    writer.line(f"{flags[reduction]} |= {value} != {value};") if reduction in flags else None
                if finishes:
                    self._finish()
            for reduction, part in parts.items():
                writer.line(f'if ({flags[reduction]}) {part} = __builtin_nan("");') if reduction in flags else None
                writer.line(f"{totals[reduction]} = {_combined(reduction, totals[reduction], part)};")
        writer.names |= kept | {s: writer.assign(f"const {TYPES[s.dtype]}", total) for s, total in totals.items()}

    def _row(self) -> None:
        writer = self.writer
        for reductions in self.rounds:
            self._reduce(reductions, self.merged and reductions is self.rounds[-1])
        writer.compute(self._without_r([*(store.value for store in self.once), *self.last * (not self.merged)]))
        if self.last and not self.merged:
            with self._runs(), self._lanes(self.last, "", self.along):
                self._finish()
        self._write(self.once)

    def emit(self) -> None:
        writer, group = self.writer, self.subkernel.group
        self.buffers = {scalar: self._buffer(scalar) for scalar in self._worth_keeping()}
        sums = self.sums = {scalar: self._buffer(scalar) for scalar in self.across}
        if not group:
            with writer.loop("x", 0, self.size(self.x.size), pragma=_SHARED):
                self._row()
            return
        with writer.loop("p", 0, self.size(self.x.size // group), pragma=_SHARED):
            with self._runs(), self._lanes([]):
                for total in sums.values():
                    writer.line(f"{total} = 0;")
            with writer.loop("x", f"p * {group}", f"(p + 1) * {group}"):
                self._row()
            writer.names |= sums
            with self._runs(), self._lanes([]):
                self._write([store for store in self.subkernel.stores if store.per_group])


_CLAUSES = {
    "sum": ("+", "{0} + {1}"),
    "amax": ("max", "{1} > {0} ? {1} : {0}"),
    "amin": ("min", "{1} < {0} ? {1} : {0}"),
}


class Tiles(Loops):
    """An elementwise section with transposed operands, which pass through a tile on the stack."""

    def _tile(self, dtype: torch.dtype) -> str:
        self.writer.line(f"{HELD[dtype]} {(name := self.writer.fresh('tile'))}[{_TILE[0]}][{_TILE[1] + 16}];")
        return name

    @contextmanager
    def _sweep(self, outer: str, inner: str, roots: Sequence[Scalar], stores: Sequence[Store]) -> Iterator[None]:
        writer, most = self.writer, _TILE["xr".index(inner)]
        with (
            writer.loop(outer, f"{outer}0", f"{outer}1"),
            streams.lanes(writer, inner, most, writer.missing(roots), stores, later=streams.later(outer, most)),
        ):
            yield

    def _is_transposed(self, index: Index) -> bool:
        return self.r in index.variables() and _runs_along(index, self.x) and not index.sources()

    def emit(self) -> None:
        writer = self.writer
        height, width = writer.split(self.x), writer.split(self.r)
        runs, down = self.size(self.x.size // height), self._chunks(height, _TILE[0])
        across, sideways = self.size(self.r.size // width), self._chunks(width, _TILE[1])
        with writer.loop("task", 0, f"{runs} * {down} * {across} * {sideways}", pragma=_SHARED):
            writer.line(f"const i64 band = task / {sideways} / {across}, r_run = task / {sideways} % {across};")
            writer.line(f"const i64 x_run = band / {down};")
            self._bounds("x", f"band % {down}", height, _TILE[0])
            self._bounds("r", f"task % {sideways}", width, _TILE[1])
            loads = {
                s: f"{self._tile(s.dtype)}[x - x0][r - r0]"
                for s in self.subkernel.loads
                if self._is_transposed(s.index)
            }
            late = {
                s: f"{self._tile(s.value.dtype)}[x - x0][r - r0]" for s in self.along if self._is_transposed(s.index)
            }
            if loads:
                with self._sweep("r", "x", [*loads], ()):
                    writer.compute(loads)
                    for load, cell in loads.items():
                        writer.line(f"{cell} = {writer.names[load]};")
            writer.names |= loads
            direct = [store for store in self.along if store not in late]
            with self._sweep("x", "r", self.last, direct):
                writer.compute(writer.missing(self.last))
                self._write(direct)
                for store, cell in late.items():
                    writer.line(f"{cell} = {writer.names[store.value]};")
            if late:
                with self._sweep("r", "x", (), [*late]):
                    for store, cell in late.items():
                        writer.store(store, cell)


def loops_for(writer: Writer) -> Columns | Rows | Tiles:
    subkernel = writer.subkernel
    length = subkernel.r.size
    short = type(length) is int and length < _LANES
    if length == 1 or (subkernel.reduces and (subkernel.by_columns or short) and not subkernel.group):
        return Columns(writer)
    return Rows(writer) if subkernel.reduces else Tiles(writer)
