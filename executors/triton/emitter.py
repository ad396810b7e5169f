"""A kernel description as Triton source: its loops, and the order in which things happen in them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.triton import operations
from jitcore.executors.triton.reductions import Reduction, one_pass
from jitcore.executors.triton.schedule import Blocks, Extents, Schedule, blocks_in, programs
from jitcore.executors.triton.writer import Writer
from jitcore.ir.sizes import Size, divides
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Kernel, Store, distinct_bytes
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import REDUCTIONS, Scalar

_LARGEST_BLOCK = 1 << 14


def _reach(index: Index) -> Iterator[Size]:
    yield from (index.constant, index.largest)
    yield from (size for digit, _ in index.terms if type(digit.base) is Index for size in _reach(digit.base))


def reaches(kernel: Kernel) -> list[Size]:
    """The extremes of a kernel's indices."""
    found: list[Size] = []
    for subkernel in kernel.subkernels:
        indices = [scalar.index for scalar in subkernel.scalars] + [store.index for store in subkernel.stores]
        found += (subkernel.x.size + _LARGEST_BLOCK, subkernel.r.size + _LARGEST_BLOCK)
        found += (size for index in indices for size in _reach(index))
    return list(dict.fromkeys(found))


def needs_64_bits(extremes: Iterable[int]) -> bool:
    return max(map(abs, extremes)) >= 2**31


class _SubKernelEmitter:
    def __init__(self, writer: Writer, blocks: Blocks, extent: int, reuse: dict[Proxy, Proxy]) -> None:
        self.reuse = reuse
        self.writer, self.subkernel, self.blocks = writer, writer.subkernel, blocks
        self.looped = self.subkernel.reduces and blocks.r < extent
        self.bytes_loaded = 0  # by the loops over r, each counted apart
        self.across = [scalar for scalar in self.subkernel.scalars if scalar.op == "across"]
        self._loops = 0

    def _lanes(self, variable: Variable, start: str, block: int, limit: Size) -> tuple[str, bool]:
        axis = "" if self.subkernel.r.size == 1 else "[:, None]" if variable == self.subkernel.x else "[None, :]"
        return f"{start}tl.arange(0, {block}){self.writer.widen}{axis}", not divides(block, limit)

    def _define(self, variable: Variable, start: str, block: int) -> None:
        text, ragged = self._lanes(variable, start, block, variable.size)
        valid = f"{self.writer.variable(variable)} < {self.writer.size(variable.size)}" if ragged else None
        self.writer.define(variable, text, valid)

    @contextmanager
    def _loop(self, size: Size, step: int) -> Iterator[str]:
        self._loops += 1
        start = f"start{self._loops}{self.writer.suffix}"
        with self.writer.block(f"for {start} in range(0, {self.writer.size(size)}, {step}):"):
            yield start

    @contextmanager
    def _over_row(self, roots: Sequence[Scalar]) -> Iterator[str]:
        """Compute `roots` for each block of the row. What does not vary along it is computed once, before."""
        writer, subkernel = self.writer, self.subkernel
        writer.compute(s for s in writer.missing(roots) if not self.looped or subkernel.r not in subkernel.depends[s])
        with self._loop(subkernel.r.size, self.blocks.r) if self.looped else nullcontext("") as start:
            if self.looped:
                self._define(subkernel.r, f"{start} + ", self.blocks.r)
                writer.compute(needed := writer.missing(roots))
                self.bytes_loaded += distinct_bytes(subkernel.traffic(s for s in needed if s.op == "load"))
            yield start

    def _rounds(self) -> list[list[Reduction]]:
        """The reductions, grouped so that each group needs only those before it."""
        depth: dict[Scalar, int] = {}
        rounds: dict[int, list[Reduction]] = {}
        for scalar in self.subkernel.scalars:
            depth[scalar] = max((depth[operand] for operand in scalar.operands), default=0)
            if scalar.op in REDUCTIONS:
                kind, operand = one_pass(self.subkernel, scalar) if self.looped else (Reduction, scalar.operands[0])
                depth[scalar] = depth[operand] + 1
                rounds.setdefault(depth[scalar], []).append(kind(self.writer, self.blocks, scalar, operand))
        return [rounds[level] for level in sorted(rounds)]

    def _reduce(self, reductions: list[Reduction]) -> None:
        running = reductions if self.looped else []
        for reduction in running:
            reduction.start()
        with self._over_row([reduction.operand for reduction in reductions]) as start:
            for reduction in running:
                reduction.step(start)
        for reduction in reductions:
            self.writer.names[reduction.scalar] = self.writer.assign(
                reduction.finish() if running else reduction.at_once()
            )

    def _store(self, stores: list[Store]) -> None:
        # Several threads may hold one element, and all must have loaded it before one stores it.
        if not {self.reuse.get(s.tensor, s.tensor) for s in stores}.isdisjoint(
            load.tensor for load in self.subkernel.loads
        ):
            self.writer.line("tl.debug_barrier()")
        for store in stores:
            self.writer.store(store, self.writer.names[store.value])

    def _summand(self, across: Scalar) -> str:
        value = f"tl.broadcast_to({self.writer.names[across.operands[0]]}, [{self.blocks.x}, {self.blocks.r}])"
        zero = operations.constant(0, across.dtype)
        return "".join(f"tl.where({mask}, {value}, {zero})" for mask in self.writer.mask([self.subkernel.x])) or value

    def _finish_group(self, totals: dict[Scalar, str]) -> None:
        writer, stores = self.writer, [store for store in self.subkernel.stores if store.per_group]
        for across, total in totals.items():
            writer.names[across] = writer.assign(f"tl.sum({total}, 0)[None, :]")
        writer.compute(writer.missing([store.value for store in stores]))
        self._store(stores)

    def _rows(self, totals: dict[Scalar, str]) -> None:
        """Everything for one block of rows. Sums across rows go to `totals`, or to memory if there are none."""
        writer, subkernel = self.writer, self.subkernel
        for reductions in self._rounds():
            self._reduce(reductions)
        stores = [store for store in subkernel.stores if not store.per_group]
        along = [store for store in stores if subkernel.r in store.index.variables()]
        once = [store for store in stores if store not in along]
        writer.compute(writer.missing([store.value for store in once]))
        if along or self.across:
            with self._over_row([store.value for store in along] + [across.operands[0] for across in self.across]):
                self._store(along)
                for across, total in totals.items():
                    writer.line(f"{total} = {total} + {self._summand(across)}")
                if not totals:
                    self._finish_group({across: self._summand(across) for across in self.across})
        self._store(once)

    def _group(self, program: str) -> None:
        writer, subkernel, blocks = self.writer, self.subkernel, self.blocks
        writer.define(Variable("p", 0), program, None)
        first_row, several = f"p{writer.suffix} * {subkernel.group}", subkernel.group > blocks.x
        totals = {}
        if several:
            totals = {
                s: writer.assign(operations.constant(0, s.dtype, str(list(blocks))), "total") for s in self.across
            }
            writer.compute(scalar for scalar in subkernel.scalars if subkernel.x not in subkernel.depends[scalar])
        with self._loop(subkernel.group, blocks.x) if several else nullcontext("0") as start:
            text, ragged = self._lanes(subkernel.x, f"{start} + ", blocks.x, subkernel.group)
            row = writer.assign(text, "row")
            writer.define(subkernel.x, f"{first_row} + {row}", f"{row} < {subkernel.group}" if ragged else None)
            self._rows(totals)
        if several:
            self._finish_group(totals)

    def emit(self, program: str) -> None:
        subkernel, blocks = self.subkernel, self.blocks
        tiles = self.writer.size(1 if subkernel.reduces else blocks_in(subkernel.r.size, blocks.r))
        if subkernel.r.size != 1 and not self.looped:
            self._define(subkernel.r, f"{program} % {tiles} * {blocks.r} + " if tiles != "1" else "", blocks.r)
        if subkernel.group:
            self._group(program)
        else:
            self._define(subkernel.x, f"{program}{f' // {tiles}' * (tiles != '1')} * {blocks.x} + ", blocks.x)
            self._rows({})


class KernelEmitter:
    """`parameters` are the region's inputs that the kernel takes, then its outputs; `numbers` follow them.

    It takes `seeds` by value.
    """

    def __init__(self, kernel: Kernel, schedule: Schedule, extents: Extents, wide: bool) -> None:
        numbers, lines = Parameters(kernel, "//"), list[str]()
        self.parameters, self.seeds = numbers.tensors, numbers.seeds
        self.programs: Size = 0
        self.bytes_reread = 0
        for number, (subkernel, blocks) in enumerate(zip(kernel.subkernels, schedule.blocks)):
            alone = len(kernel.subkernels) == 1
            writer = Writer(subkernel, numbers, lines, "" if alone else f"_{number}", wide)
            first, self.programs = numbers.size(self.programs), self.programs + programs(subkernel, blocks)
            header = (
                ""
                if alone
                else f"if (tl.program_id(0) >= {first}) & (tl.program_id(0) < {numbers.size(self.programs)}):"
            )
            with nullcontext() if alone else writer.block(header):
                emitter = _SubKernelEmitter(writer, blocks, extents[number][1], kernel.reuse)
                emitter.emit(
                    f"(tl.program_id(0) - {first}){writer.widen}" if number else f"tl.program_id(0){writer.widen}"
                )
            if emitter.looped:
                once = subkernel.traffic(load for load in subkernel.loads if subkernel.r in subkernel.depends[load])
                self.bytes_reread += emitter.bytes_loaded - distinct_bytes(once)
        self.numbers = numbers.numbers
        # Triton would take a bare float for a float32.
        typed = (f"{name}: tl.float64" if type(number.hint) is float else name for number, name in self.numbers)
        widened = (f"    {name} = tl.full([], {name}, tl.int64)" for name in numbers.factors.values() if wide)
        header = f"def {kernel.name}({', '.join((*self.parameters.values(), *typed))}):"
        self.source = "\n".join(["@triton.jit", header, *widened, *lines, ""])
