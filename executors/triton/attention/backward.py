"""Writes the backward kernel of attention, which computes each tile of weights again from the logsumexp.

The first programs of the grid own queries, and make their gradients and those of the score's operands. The others own
keys, and make the gradients of those and of the values, for all the heads that share them. So only the gradients of
operands need atomics.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jitcore.executors.triton.attention.emitter import (
    LN_2,
    LOG2_E,
    MINUS_INFINITY,
    Emitter,
    Step,
    ceil_div,
    mask_argument,
)
from jitcore.ir.sizes import Size, product
from jitcore.kernel.attention import BackwardKernel
from jitcore.kernel.attention.points import Element
from jitcore.kernel.index import Variable


class BackwardEmitter(Emitter):
    kernel: BackwardKernel

    def emit(self) -> None:
        kernel = self.kernel
        if kernel.sweeps_queries:
            with self._part(tile=ceil_div(self.i.size, self.blocks.x), h=self.h.size, b=self.b.size):
                self._own_queries()
        if kernel.sweeps_keys:
            with self._part(
                tile=ceil_div(self.j.size, self.blocks.x), key_head=kernel.inputs.key.shape[1], b=self.b.size
            ):
                self._own_keys()

    @contextmanager
    def _part(self, **sizes: Size) -> Iterator[None]:
        """Write the block for the next range of the grid, which has axes of these sizes."""
        first = self.programs
        bounds = self.size(first), self.size(first + product(sizes.values()))
        with self.block("if (tl.program_id(0) >= {}) & (tl.program_id(0) < {}):".format(*bounds)):
            self.split_program(first, **sizes)
            yield

    # What both kinds of program do

    def _load_queries(self) -> None:
        """Load what belongs to the current queries. One that keeps no key gets an `offset` that zeroes its weights."""
        kernel, masks = self.kernel, self.valid(self.i)
        rest = f"{mask_argument(masks)}{', other=0.0' if masks else ''}"
        self.load_rows("q", kernel.inputs.query, "h", self.i)
        self.load_rows("d_out", kernel.grad_out, "h", self.i)
        self.lines(
            f"offset = tl.load({self.of_queries(kernel.lse)}{rest})",
            f'offset = tl.where(offset == {MINUS_INFINITY}, float("inf"), offset * {LN_2})',
            f"mean = tl.load({self.of_queries(kernel.delta)}{rest})",
        )

    def _load_keys(self) -> None:
        self.load_rows("k", self.kernel.inputs.key, "key_head", self.j)
        self.load_rows("v", self.kernel.inputs.value, "key_head", self.j)

    def _weights(self, product_text: str, kept: str | None) -> None:
        """Write a tile of the softmax's results, from the text of the product of its queries and keys."""
        self.line(f"score = {product_text} * {self.scale}")
        self.give(self.kernel.point.score, "score")
        weights = f"flushed_exp2(({self.evaluate_tile(self.kernel.modified)} - offset) * {LOG2_E})"
        self.line(f"weights = {_or_zero(kept, weights)}")

    def _grad_score(self, product_text: str, kept: str | None) -> None:
        """Write a tile of the gradients of the scores, from the text of the gradients of the weights."""
        self.line(f"grad = weights * ({product_text} - mean)")
        self.give(self.kernel.point.grad, "grad")
        self.line(f"d_score = {_or_zero(kept, self.evaluate_tile(self.kernel.grad_score))}")

    # The programs that own queries

    def _own_queries(self) -> None:
        kernel, of_query = self.kernel, self.kernel.gradients[0]
        self.line(f"tile = {self.size(ceil_div(self.i.size, self.blocks.x) - 1)} - tile")
        self.line(f"key_head = h // {kernel.group}")
        self.own(self.i)
        self._load_queries()
        self.line(f"d_q = {self.zeros(kernel.head_sizes[0])}")
        by_rows = [n for n, (element, _) in enumerate(kernel.sums) if not self._follows(element, self.j)]
        self.lines(*(f"row_sum{n} = tl.zeros([{self.blocks.x}, 1], tl.float32)" for n in by_rows))
        self.hoist(kernel.roots)
        for step in self.sweep(kernel.runs):
            self._load_keys()
            kept = self.kept(step, checks_owned=bool(kernel.sums))
            self._weights(self.dot("q", "tl.trans(k)"), kept)
            self._grad_score(self.dot("d_out", "tl.trans(v)"), kept)
            if of_query:
                self.line(f"d_q = {self.dot(self.rounded('d_score'), 'k', 'd_q')}")
            self._sum_over_tile(kept)
        if of_query:
            self.store_rows(of_query, "h", f"d_q * {self.scale}")
        for n in by_rows:
            element = kernel.sums[n][0]
            is_per_query = self._follows(element, self.i)
            self._add(
                element, f"row_sum{n}" if is_per_query else f"tl.sum(row_sum{n})", self.valid(*[self.i] * is_per_query)
            )

    def _follows(self, element: Element, variable: Variable) -> bool:
        """Return whether the place of an element changes with a variable."""
        return any(self.varies_with(coordinate, variable) for coordinate in element.coordinates)

    def _sum_over_tile(self, kept: str | None) -> None:
        """Add up the gradients of the lookups. Those that go to one place are summed in registers first."""
        for n, (element, grad) in enumerate(self.kernel.sums):
            tile = _or_zero(kept, self.evaluate_tile(grad))
            if not self._follows(element, self.j):
                self.line(f"row_sum{n} += tl.sum({tile}, 1)[:, None]")
            elif not self._follows(element, self.i):
                self._add(element, f"tl.sum({tile}, 0)[None, :]", self.valid(self.j))
            else:
                self._add(element, tile, [kept] if kept else [])

    def _add(self, element: Element, text: str, masks: list[str]) -> None:
        pairs = zip(element.coordinates, element.tensor.strides)
        terms = (f"{self.evaluate(coordinate)} * {self.size(stride)}" for coordinate, stride in pairs)
        address = " + ".join((self.parameters[element.tensor], *terms))
        self.line(f'tl.atomic_add({address}, {text}{mask_argument(masks)}, sem="relaxed")')

    # The programs that own keys, whose tiles of scores are transposed

    def _own_keys(self) -> None:
        kernel, (_, of_key, of_value) = self.kernel, self.kernel.gradients
        self.own(self.j)
        self._load_keys()
        self.lines(f"d_k = {self.zeros(kernel.head_sizes[0])}", f"d_v = {self.zeros(kernel.head_sizes[1])}")
        with self.block(f"for member in range({kernel.group}):"):
            self.line(f"h = key_head * {kernel.group} + member")
            self.hoist([root for root in (kernel.keeps, kernel.modified, kernel.grad_score) if root])
            for step in self.sweep(kernel.runs_by_keys):
                self._accumulate_for_keys(step)
        if of_key:
            self.store_rows(of_key, "key_head", f"d_k * {self.scale}")
        if of_value:
            self.store_rows(of_value, "key_head", "d_v")

    def _accumulate_for_keys(self, step: Step) -> None:
        _, of_key, of_value = self.kernel.gradients
        self._load_queries()
        kept = self.kept(step)
        self._weights(self.dot("k", "tl.trans(q)"), kept)
        if of_value:
            self.line(f"d_v = {self.dot(self.rounded('weights'), 'd_out', 'd_v')}")
        if of_key:
            self._grad_score(self.dot("v", "tl.trans(d_out)"), kept)
            self.line(f"d_k = {self.dot(self.rounded('d_score'), 'q', 'd_k')}")


def _or_zero(kept: str | None, text: str) -> str:
    return f"tl.where({kept}, {text}, 0.0)" if kept else text
