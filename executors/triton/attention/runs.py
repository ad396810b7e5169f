"""Writes the kernel that finds which blocks a mask keeps. It takes the same steps as `MaskRuns` does with torch."""

from __future__ import annotations

from jitcore.executors.triton.attention.emitter import Emitter, Step, ceil_div
from jitcore.ir.attention.lowered import FULL, PARTIAL, SLOTS
from jitcore.ir.sizes import divides
from jitcore.kernel.attention import RunsKernel

_KINDS = {"partial": PARTIAL, "full": FULL}


class RunsEmitter(Emitter):
    """Each program evaluates the mask along one row of blocks, and keeps that row's runs in registers."""

    kernel: RunsKernel

    def emit(self) -> None:
        kernel, block = self.kernel, self.kernel.block
        owned = self.j if kernel.by_keys else self.i
        self.split_program(0, tile=ceil_div(owned.size, block), h=self.h.size, b=self.b.size)
        self.own(owned)
        self.hoist(kernel.roots)
        self.line(f"points = tl.minimum({self.size(owned.size)} - tile * {block}, {block}) * {block}")
        self.line(f"slots = tl.arange(0, {SLOTS})")
        for kind in _KINDS:
            self.line(f"{kind}_starts, {kind}_ends = tl.zeros([{SLOTS}], tl.int32), tl.zeros([{SLOTS}], tl.int32)")
            self.line(f"{kind}_count, was_{kind} = tl.full([], 0, tl.int32), tl.full([], 0, tl.int1)")
        length, ratio = self.swept.size, block // self.blocks.r
        with self.block(f"for block in range({self.size(ceil_div(length, block))}):"):
            self.line(f"counts = tl.zeros({list(self.blocks)}, tl.int32)")
            with self.steps(f"block * {ratio}, (block + 1) * {ratio}", is_ragged=not divides(block, length)):
                self.line(f"counts += {self.kept(Step(applies_mask=True), checks_owned=True)}.to(tl.int32)")
            self._classify()
        row = self.address(kernel.named["runs"], "b", "h", "tile")
        for kind, number in _KINDS.items():
            self.line(
                f"tl.store({row} + {2 * number * SLOTS} + slots, tl.where(slots == 0, {kind}_count, {kind}_starts))"
            )
            self.line(f"tl.store({row} + {(2 * number + 1) * SLOTS} + slots, {kind}_ends)")

    def _classify(self) -> None:
        """Write the statements that add the current block to a run."""
        self.lines(
            "count, number = tl.sum(counts), tl.full([], block, tl.int32)",
            f"has_room = partial_count < {SLOTS - 1}",
            f"is_full = (count == points) & has_room & (was_full | (full_count < {SLOTS - 1}))",
            "is_partial = (count > 0) & ~is_full",
            "opens_partial, opens_full = is_partial & ~was_partial & has_room, is_full & ~was_full",
        )
        for kind in _KINDS:
            self.lines(
                f"{kind}_count += opens_{kind}.to(tl.int32)",
                f"{kind}_starts = tl.where(opens_{kind} & (slots == {kind}_count), number, {kind}_starts)",
                f"{kind}_ends = tl.where(is_{kind} & (slots == {kind}_count), number + 1, {kind}_ends)",
                f"was_{kind} = is_{kind}",
            )
