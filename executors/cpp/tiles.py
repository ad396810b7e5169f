"""The loop nest for transposed operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from jitcore.executors.cpp import loops, strips
from jitcore.executors.cpp.operations import HELD
from jitcore.kernel.description import Store
from jitcore.kernel.index import Index
from jitcore.kernel.scalars import Scalar


class Tiles(loops.Loops):
    """The loops of an elementwise subkernel with transposed operands, each of which passes through a tile on the stack.

    A task fills the tiles of the transposed loads along `x`, computes along `r`, and then empties the tiles of the
    transposed stores along `x`. So every tensor is read or written in the order of its own memory.
    """

    def _tile(self, dtype: torch.dtype) -> str:
        """Declare a tile, and return the text of its current element."""
        name, (rows, columns) = self.writer.fresh("tile"), loops.TILE
        self.writer.line(f"{HELD[dtype]} {name}[{rows}][{columns + 16}];")
        return f"{name}[x - x0][r - r0]"

    @contextmanager
    def _sweep(self, outer: str, inner: str, roots: Sequence[Scalar], stores: Sequence[Store]) -> Iterator[None]:
        """Open two loops over the task's tile, in which the caller will compute `roots` and make `stores`."""
        writer, steps = self.writer, loops.TILE["xr".index(inner)]
        with (
            writer.loop(outer, f"{outer}0", f"{outer}1"),
            strips.lanes(writer, inner, steps, writer.missing(roots), stores, target=strips.ahead_in(outer, steps)),
        ):
            yield

    def _is_transposed(self, index: Index) -> bool:
        return self.r in index.variables() and loops.runs_along(index, self.x) and not index.sources()

    def _task(self) -> None:
        """Write the work for the tile from `x0` to `x1` and from `r0` to `r1`."""
        writer, stores = self.writer, self.stores.per_element
        tiled_loads = {load: self._tile(load.dtype) for load in self.subkernel.loads if self._is_transposed(load.index)}
        tiled_stores = {store: self._tile(store.value.dtype) for store in stores if self._is_transposed(store.index)}
        if tiled_loads:
            with self._sweep("r", "x", [*tiled_loads], ()):
                writer.compute(tiled_loads)
                for load, cell in tiled_loads.items():
                    writer.line(f"{cell} = {writer.names[load]};")
        writer.names |= tiled_loads
        direct = [store for store in stores if store not in tiled_stores]
        with self._sweep("x", "r", self.final, direct):
            writer.compute(writer.missing(self.final))
            self._write(direct)
            for store, cell in tiled_stores.items():
                writer.line(f"{cell} = {writer.names[store.value]};")
        if tiled_stores:
            with self._sweep("r", "x", (), [*tiled_stores]):
                for store, cell in tiled_stores.items():
                    writer.store(store, cell)

    def emit(self) -> None:
        writer, (rows, columns) = self.writer, loops.TILE
        height, width = writer.split(self.x), writer.split(self.r)
        x_runs, x_tiles = self.size(self.x.size // height), self._chunks(height, rows)
        r_runs, r_tiles = self.size(self.r.size // width), self._chunks(width, columns)
        with writer.loop("task", 0, f"{x_runs} * {x_tiles} * {r_runs} * {r_tiles}", pragma=loops.PARALLEL_FOR):
            writer.line(f"const i64 band = task / {r_tiles} / {r_runs}, r_run = task / {r_tiles} % {r_runs};")
            writer.line(f"const i64 x_run = band / {x_tiles};")
            self._bounds("x", f"band % {x_tiles}", height, rows)
            self._bounds("r", f"task % {r_tiles}", width, columns)
            self._task()
