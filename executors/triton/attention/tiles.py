"""Lists the tiles that an attention kernel may use, and tells whether a binary with one of them fits its GPU.

A program *owns* `Blocks.x` queries or keys, and sweeps over the other kind `Blocks.r` at a time.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any, cast

from jitcore.executors.triton.blocks import Blocks, Extents, Schedule, power_of_two
from jitcore.kernel.attention import AttentionKernel, BackwardKernel, ForwardKernel, RunsKernel

SMALLEST = 16  # `tl.dot` takes no dimension below this
_PIPELINE_BYTES = 96 << 10  # the shared memory for the tiles that are being loaded ahead

# Each row is the owned positions, the swept positions and the warps. They need fewer registers from row to row.
_LADDER = ((128, 64, 4), (128, 64, 8), (128, 32, 8), (64, 32, 4), (32, 32, 8), (32, 16, 8), (16, 16, 8))


def padded(size: int) -> int:
    """Return the size of the smallest tile that holds `size` elements."""
    return max(power_of_two(size), SMALLEST)


def _row_bytes(kernel: ForwardKernel | BackwardKernel) -> int:
    """Return the bytes of one key and one value in a tile."""
    return sum(map(padded, kernel.head_sizes)) * kernel.inputs.key.dtype.itemsize


def schedules(kernel: AttentionKernel, extents: Extents) -> list[Schedule]:
    """Return a kernel's schedules, best first. `extents` holds bounds on the numbers of queries and keys."""
    ((queries, keys),) = extents
    if not isinstance(kernel, (ForwardKernel, BackwardKernel)):
        owned = min(keys if cast(RunsKernel, kernel).by_keys else queries, kernel.block)
        steps = (min(points // owned, kernel.block) for points in (4096, 1024))
        return [Schedule(max(owned // 16, 4), (Blocks(owned, swept),)) for swept in dict.fromkeys(steps)]
    if isinstance(kernel, ForwardKernel) and kernel.packs_heads:
        queries = padded(kernel.inputs.sizes[2] * kernel.group)
    is_backward = isinstance(kernel, BackwardKernel)
    first = max(_row_bytes(kernel) - 1, 255).bit_length() - 8 + is_backward  # a row more each time the bytes double
    if kernel.inputs.query.dtype.itemsize == 4 and not kernel.allows_tf32:
        first += 2  # without tensor cores, each thread holds whole rows of the operands
    most = (max(queries, keys),) * 2 if is_backward else (queries, keys)
    found = []
    for *sides, warps in _LADDER[min(first, len(_LADDER) - 1) :]:
        owned, swept = (min(side, bound, kernel.block) for side, bound in zip(sides, most))
        found.append(Schedule(warps if owned == sides[0] else 4, (Blocks(owned, swept),)))
    return list(dict.fromkeys(found))


def stages(kernel: AttentionKernel, schedule: Schedule) -> int:
    """Return how many steps of a sweep are in flight at a time."""
    if not isinstance(kernel, (ForwardKernel, BackwardKernel)):
        return 1
    return 3 if 3 * schedule.blocks[0].r * _row_bytes(kernel) <= _PIPELINE_BYTES else 2


def stack_bytes(compiled: Any) -> int:
    """Return the local memory that each thread of a CompiledKernel uses, which is where it spills registers."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.kernel)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return max(map(int, re.findall(r"STACK:(\d+)", usage)), default=0)
