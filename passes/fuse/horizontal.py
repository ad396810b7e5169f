"""Horizontal fusion: independent kernels become the subkernels of one launch, which saves launches but no traffic."""

from __future__ import annotations

from collections.abc import Collection

from jitcore.ir.sizes import hint
from jitcore.ir.trace import Kind
from jitcore.ir.values import Storage
from jitcore.kernel.iteration_space import IterationSpace
from jitcore.passes.fuse.grouping import FusionGraph, Group
from jitcore.passes.stream_gradients import BATCH_BYTES

_MAX_SUBKERNELS, _MAX_ARGUMENTS = 32, 160
_OLDER_CANDIDATES = 4  # how many launches before the latest one may still be joined
_LONGEST_DELAY = 8 * BATCH_BYTES
_SMALL = 1 << 22  # an iteration space with more points than this is large


def fuse_horizontally(graph: FusionGraph, gradients: Collection[Storage]) -> None:
    """Merge each kernel into the latest of the few launches before it that it can share.

    The earlier launch is thereby delayed. A small kernel may be delayed past library calls, but a large one may not,
    because it would keep its operands alive for longer. Nor is any delayed past more than a few batches of `gradients`,
    which would hold up the batch that it belongs to.
    """
    candidates: list[Group] = []
    passed = 0  # the bytes of gradients that library calls have made since the candidates were last dropped
    for group in graph.order():
        if group.node:
            if group.node.op.kind is not Kind.VIEW:
                candidates = [other for other in candidates if not _large_spaces(other)]
                passed += sum(out.nbytes for out in group.node.outputs if out.storage in gradients)
            if passed >= _LONGEST_DELAY:
                candidates, passed = [], 0
            continue
        if group.spaces[0].group:  # a kernel that sums across groups of rows keeps its own launch
            continue
        # With like beside like, many reductions of two steps take two launches, and not a chain of them.
        ranked = sorted(reversed(candidates), key=lambda other: other.spaces[0].r.size != group.spaces[0].r.size)
        earlier = next((other for other in ranked if _can_share_a_launch(graph, other, group)), None)
        if earlier:
            graph.contract(earlier, group, [*earlier.loops, *group.loops], [*earlier.spaces, *group.spaces])
        else:
            candidates = [*candidates[-_OLDER_CANDIDATES:], group]


def _large_spaces(group: Group) -> list[IterationSpace]:
    return [space for space in group.spaces if hint(space.x.size * space.r.size) > _SMALL]


def _can_share_a_launch(graph: FusionGraph, a: Group, b: Group) -> bool:
    """Return whether `b` can join `a`, whose members all come before it in the graph's order."""
    if a.device != b.device or len(a.spaces) >= _MAX_SUBKERNELS:
        return False
    # A launch has one number of warps, and the best number for a large kernel depends on the length of its rows.
    if len({space.r.size for space in (*_large_spaces(a), *_large_spaces(b))}) > 1:
        return False
    accessed = {access.tensor for loop in (*a.loops, *b.loops) for access in loop.accesses}
    inputs = accessed.difference(a.results, b.results)
    arguments = len(inputs) + len(graph.outputs_of(a)) + len(graph.outputs_of(b))
    return arguments <= _MAX_ARGUMENTS and not graph.waits_for(b, a)
