"""The ops that stand for attention in a lowered trace. Each runs with torch unless a pass makes a kernel of it.

A kernel skips blocks by a table of *runs*, which `MaskRuns` derives from the mask function.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, log, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore.ir.attention.chunks import Attention, Inputs
from jitcore.ir.attention.functions import Operands, PointFunction
from jitcore.ir.attention.masks import in_bands
from jitcore.ir.sizes import hints
from jitcore.ir.trace import Kind, Node, Op, Trace


def lookup(tensor: Tensor, *indices: Any) -> Tensor:
    return tensor[indices]


# One element of an operand. It occurs only in the traces of `Formulas`.
LOOKUP = Op("lookup", lookup, Kind.LIBRARY)


class Formulas(NamedTuple):
    """The two functions as traces of lookups and ATen ops, or later of primitives, on tensors of one element.

    `mask` takes a point and the mask's operands, and returns whether the point is kept. `score` takes a score, a point
    and the score's operands, and returns the new score. In a backward it also takes that one's gradient, before the
    operands. It then also returns the gradient of the old score, and the result and the gradient of some lookups.
    """

    score: Trace
    mask: Trace


@dataclass(frozen=True, eq=False)
class Step:
    """One direction of attention. It has `formulas` if both functions compute with single elements only.

    A node that is to become a kernel has keywords, for what only that kernel needs. They are never passed.
    """

    attention: Attention
    formulas: Formulas | None


def score_bytes(node: Node) -> int:
    """Return the size of the matrix of scores that eager makes for a node, which is 0 unless that is a Step."""
    if not isinstance(node.op.fn, Step):
        return 0
    inputs = Inputs(*node.args[: len(Inputs._fields)])
    return prod(hints(inputs.sizes)) * max(inputs.query.dtype.itemsize, 4)


class Forward(Step):
    """Takes the fields of `Inputs`, and returns the result, the logsumexp and the maxima of the scores."""

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return self.attention.forward(Inputs(*inputs))


@dataclass(frozen=True, eq=False)
class SplitForward(Step):
    """A forward that divides the keys among `parts` in any way, so that a few queries still fill a GPU.

    It returns float32 results for each part, one after another along the dimension of the queries. `merged` joins them.
    """

    parts: int

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        with torch.no_grad():
            result, *statistics = self.attention.forward(Inputs(*inputs))
        rest = (self.parts - 1) * result.shape[2]  # the first part has all the keys
        empty = (torch.constant_pad_nd(each, (0, rest), -inf) for each in statistics)
        return torch.constant_pad_nd(result.float(), (0, 0, 0, rest)), *empty

    def merged(self, *results: Tensor) -> list[Tensor]:
        """Return what `Forward` would, but in float32."""
        result, logsumexp, maxima = (each.unflatten(2, (self.parts, -1)) for each in results)
        whole = (logsumexp * log(2)).logsumexp(2, keepdim=True) / log(2)
        shares = torch.where(logsumexp == -inf, 0, (logsumexp - whole).exp2())
        return [(result * shares[..., None]).sum(2), whole.squeeze(2), maxima.amax(2)]


class Backward(Step):
    """Takes the fields of `Inputs` and the last two arguments of `Attention.backward`, and does what that does."""

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        *inputs, outcome, sums = args
        with torch.no_grad():
            return tuple(self.attention.backward(Inputs(*inputs), outcome, sums))


SLOTS = 32  # the first slot holds the number of runs
PARTIAL, FULL = 0, 1


@dataclass(frozen=True, eq=False)
class MaskRuns:
    """Finds the square blocks of a mask that keep anything. It takes four sizes, a device and the mask's operands.

    The result is indexed by batch, head, block of queries, kind, side and slot. A run is a range of blocks of keys, and
    the two sides are its start and its end. A run of the kind FULL keeps every point, and one of the kind PARTIAL needs
    the mask function. When the slots run out, the last partial run takes in all that follows. So the table grows only
    with the length. With `by_keys`, queries and keys change places.
    """

    mask: PointFunction
    formula: Trace
    block: int
    by_keys: bool

    def __call__(self, sizes: tuple[int, ...], device: torch.device, operands: Operands) -> Tensor:
        positions = [torch.arange(size, device=device) for size in sizes]
        counts = [self._counts(band, operands) for band in in_bands(positions, 2 + self.by_keys, self.block)]
        kept = torch.cat(counts, 2)
        heights = (sizes[2 + self.by_keys] - self.block * torch.arange(kept.shape[2], device=device)).clamp(
            max=self.block
        )
        return _runs(kept > 0, kept == heights[:, None] * self.block)

    def _counts(self, positions: list[Tensor], operands: Operands) -> Tensor:
        """Return how many points each block keeps."""
        mask = self.mask.over(positions, operands)
        mask = mask.mT if self.by_keys else mask
        padded = torch.constant_pad_nd(mask, (0, -mask.shape[3] % self.block, 0, -mask.shape[2] % self.block))
        return padded.unflatten(3, (-1, self.block)).unflatten(2, (-1, self.block)).sum((3, 5), dtype=torch.int32)


def _runs(keeps_some: Tensor, keeps_all: Tensor) -> Tensor:
    """Return the table of runs for some rows of blocks. The kernel takes the same steps."""
    table = keeps_some.new_zeros((*keeps_some.shape[:3], 2, 2, SLOTS), dtype=torch.int32)
    slots = torch.arange(SLOTS, device=table.device)
    partial_count, full_count = (table[..., kind, 0, :1] for kind in (PARTIAL, FULL))
    was_partial = was_full = torch.zeros_like(keeps_some[..., :1])
    for block, (some, every) in enumerate(zip(keeps_some.split(1, 3), keeps_all.split(1, 3))):
        has_room = partial_count < SLOTS - 1
        is_full = every & has_room & (was_full | (full_count < SLOTS - 1))
        is_partial = some & ~is_full
        openings = is_partial & ~was_partial & has_room, is_full & ~was_full
        for kind, count, belongs, opens in zip(
            (PARTIAL, FULL), (partial_count, full_count), (is_partial, is_full), openings
        ):
            count += opens
            table[..., kind, 0, :].masked_fill_(opens & (slots == count), block)
            table[..., kind, 1, :].masked_fill_(belongs & (slots == count), block + 1)
        was_partial, was_full = is_partial, is_full
    return table
