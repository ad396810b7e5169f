"""The op that stands for `create_mask` in a source trace, alone or as the first step of `create_block_mask`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch import flex
from jitcore.ir.attention import chunks
from jitcore.ir.attention.functions import PointFunction


def in_bands(positions: Sequence[Tensor], dim: int, block: int) -> Iterator[list[Tensor]]:
    """Yield four vectors of positions, cut along `dim` into whole blocks so that each part has few enough points."""
    across = max(torch.Size(len(vector) for n, vector in enumerate(positions) if n != dim).numel(), 1)
    for band in positions[dim].split(max(chunks.MAX_SCORES // (across * block), 1) * block):
        yield [*positions[:dim], band, *positions[dim + 1 :]]


@dataclass(frozen=True, eq=False)
class MaskMaker:
    """The callable of the node. It takes four sizes, a device, and a tuple of what the function has captured.

    Without keywords it returns the mask. With those of torch's reduction to blocks, it returns what that does, and
    never holds all of a large mask. On fake tensors it does, since the kernel that is made of those ops will not.
    """

    function: PointFunction

    def __call__(self, sizes: Sequence[int], device: Any, captured: tuple[Any, ...], **blocks: Any) -> Any:
        operands = self.function.operands(captured)
        positions = [torch.arange(0, size, device=device) for size in sizes]
        if not blocks:
            found = self.function.over(positions, operands)
            return torch.where(torch.isneginf(found), False, True) if self.function.takes_score else found
        is_fake = isinstance(positions[0], _torch.FakeTensor) or positions[0].is_meta
        bands = [positions] if is_fake else in_bands(positions, 2, blocks["Q_BLOCK_SIZE"])
        kinds = zip(*(flex.reduce_mask(self.function.over(band, operands), **blocks) for band in bands))
        return tuple(None if parts[0] is None else torch.cat(parts, 2).contiguous() for parts in kinds)
