"""Writes the forward kernel of attention, which takes an online softmax over the tiles of keys."""

from __future__ import annotations

from jitcore.executors.triton.attention.emitter import LOG2_E, MINUS_INFINITY, Emitter, Step, ceil_div, mask_argument
from jitcore.ir.sizes import Size
from jitcore.kernel.attention import ForwardKernel


class ForwardEmitter(Emitter):
    """Each program owns a tile of the queries of one head, or of a group of heads if they have few.

    It keeps the largest score so far in `top`, the sum of the weights in `total`, and the weighted values in `mixed`.
    The last two are relative to `top`, and shrink whenever that grows.
    """

    kernel: ForwardKernel

    def emit(self) -> None:
        kernel, rows = self.kernel, self.blocks.x
        query, _, value = kernel.inputs[:3]
        if kernel.packs_heads:
            self._own_packed_heads()
        else:
            self._own_queries()
        self.load_rows("q", query, "h", self.i)
        self.lines(
            f"top = tl.full([{rows}, 1], {MINUS_INFINITY}, tl.float32)",
            f"total = tl.zeros([{rows}, 1], tl.float32)",
            f"mixed = {self.zeros(value.shape[3])}",
        )
        self.hoist(kernel.roots)
        for step in self.sweep(kernel.runs, kernel.parts):
            self._accumulate(step)
        self._finish()

    def _split_program(self, **sizes: Size) -> None:
        parts = {"part": self.kernel.parts} if self.kernel.parts > 1 else {}
        self.split_program(0, **sizes, **parts, b=self.b.size)

    def _own_queries(self) -> None:
        tiles = ceil_div(self.i.size, self.blocks.x)
        self._split_program(tile=tiles, h=self.h.size)
        self.line(f"tile = {self.size(tiles - 1)} - tile  # under a causal mask, the longest sweeps start first")
        self.line(f"key_head = h // {self.kernel.group}")
        self.own(self.i)

    def _own_packed_heads(self) -> None:
        """Make each row of the tile a query of one of the heads in a group. Spare rows repeat the last head."""
        group, queries = self.kernel.group, self.i.size
        self._split_program(tile=ceil_div(group * queries, self.blocks.x), key_head=self.kernel.inputs.key.shape[1])
        self.line(f"rows = {self.rows_of_tile}")
        self.line(f"h = key_head * {group} + tl.minimum(rows // {queries}, {group - 1})")
        self.own_as(self.i, f"rows % {queries}", f"rows < {group * queries}")

    @property
    def _scales_late(self) -> bool:
        """Whether the scale can be part of the factor that turns a difference of scores into a power of two."""
        scale = self.kernel.inputs.scale
        return self.kernel.modified is self.kernel.point.score and isinstance(scale, float) and 1e-6 < scale < 1e6

    @property
    def _to_log2(self) -> str:
        return repr(self.kernel.inputs.scale * float(LOG2_E)) if self._scales_late else LOG2_E

    def _accumulate(self, step: Step) -> None:
        kernel = self.kernel
        self.load_rows("k", kernel.inputs.key, "key_head", self.j)
        self.line(f"score = {self.dot('q', 'tl.trans(k)')}" + ("" if self._scales_late else f" * {self.scale}"))
        self.give(kernel.point.score, "score")
        modified, kept = self.evaluate_tile(kernel.modified), self.kept(step)
        self.lines(
            f"logits = {f'tl.where({kept}, {modified}, {MINUS_INFINITY})' if kept else modified}",
            "new_top = tl.maximum(top, tl.max(logits, 1)[:, None])",
            f"shift = tl.where(new_top == {MINUS_INFINITY}, 0.0, new_top)",
            f"weights = flushed_exp2((logits - shift) * {self._to_log2})",
            f"shrink = flushed_exp2((top - shift) * {self._to_log2})",
            "top = new_top",
            "total = tl.fma(total, shrink, tl.sum(weights, 1)[:, None])",
        )
        self.load_rows("v", kernel.inputs.value, "key_head", self.j)
        self.line(f"mixed = {self.dot(self.rounded('weights'), 'v', 'mixed * shrink')}")

    def _finish(self) -> None:
        """Store the results. A query that keeps no key gets zeros, and minus infinity for its statistics."""
        named, masks = self.kernel.named, mask_argument(self.valid(self.i))
        in_out, in_rows = (
            f" + part * {self.size(self.i.size * named[name].strides[2])}" if self.kernel.parts > 1 else ""
            for name in ("out", "lse")
        )
        lse, maxima = (self.of_queries(named[name]) + in_rows for name in ("lse", "maxima"))
        self.store_rows(named["out"], "h", "mixed * tl.where(total == 0.0, 0.0, 1.0 / total)", in_out)
        self.lines(
            f"top *= {self._to_log2}",
            'log_total = tl.where(top == float("inf"), 0.0, libdevice.log2(total))',
            f"tl.store({lse}, top + log_total{masks})",
            f"tl.store({maxima}, tl.where(log_total == log_total, top, log_total){masks})",
        )
