"""Stride arithmetic, and the rules by which eager lays out a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from jitcore.ir.sizes import Size, below, hints

# A symbolic size of a tensor is never 0 or 1.
Shape = tuple[Size, ...]
Layout = tuple[Shape, Shape]  # sizes and strides


def strides_in_order(shape: Shape, inner_first: Sequence[int]) -> Shape:
    """Gapless strides whose dimensions nest in the given order."""
    strides, step = [0] * len(shape), 1
    for dim in inner_first:
        strides[dim] = step
        step *= shape[dim] if shape[dim] != 0 else 1
    return tuple(strides)


def contiguous_strides(shape: Shape) -> Shape:
    return strides_in_order(shape, range(len(shape) - 1, -1, -1))


def equivalent(shape: Shape, a: Shape, b: Shape) -> bool:
    """Whether two sets of strides address the same elements in the same order."""
    return 0 in shape or all(x == y for size, x, y in zip(shape, a, b) if size != 1)


def span(shape: Shape, strides: Shape) -> Size:
    """How many elements lie from the first to the last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False only if every element has an address of its own."""
    reach = 0
    for stride, size in sorted(((s, n) for n, s in zip(shape, strides) if n not in (0, 1)), key=hints):
        if stride != reach + 1 and not below(reach, stride):
            return True
        reach += (size - 1) * stride
    return False


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill a block of memory, each once."""
    return 0 in shape or (not may_overlap(shape, strides) and span(shape, strides) == prod(shape))


def distinct_elements(shape: Shape, strides: Shape) -> int:
    """In the recorded call."""
    shape, strides = hints(shape), hints(strides)
    return min(prod(size for size, stride in zip(shape, strides) if stride), span(shape, strides))


def explain_strides(shape: Shape, sizes: Shape, strides: Shape, gap: Callable[[int], Size]) -> Shape:
    """The `strides` of a tensor with concrete `sizes`, in terms of its symbolic `shape`.

    `gap` gives the stride of a dimension that does not start where another ends.
    """
    known: dict[int, Size] = {0: 0, 1: 1}
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        if strides[dim] not in known:
            known[strides[dim]] = gap(dim)
        known.setdefault(strides[dim] * sizes[dim], known[strides[dim]] * shape[dim])
    return tuple(known[stride] for stride in strides)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))


def broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    """The strides with which an operand is read across `shape`."""
    sizes, strides = layout
    missing = len(shape) - len(sizes)
    return (0,) * missing + tuple(s if n == full else 0 for n, s, full in zip(sizes, strides, shape[missing:]))


def _dimension_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """Innermost first. The first operand with an opinion on a pair of dimensions decides."""
    shape, operands = hints(shape), [hints(strides) for strides in operands]

    def compare(a: int, b: int) -> int:
        for strides in operands:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] - strides[b]
                if shape[a] > shape[b]:
                    return 1
        return 0

    # An insertion sort, since the comparison is not transitive and eager's answer is the one that counts.
    order = list(range(len(shape) - 1, -1, -1))
    for moving in range(1, len(order)):
        for earlier in range(moving - 1, -1, -1):
            verdict = compare(order[earlier], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
    return order


def pointwise_strides(shape: Shape, operands: Sequence[Layout]) -> Shape:
    """The strides that eager gives the result of an elementwise op. A Python number is an operand of shape ()."""
    if all(sizes == shape for sizes, _ in operands):
        formats = [contiguous_strides(shape), *([strides_in_order(shape, (1, 3, 2, 0))] if len(shape) == 4 else [])]
        for candidate in formats:
            if all(equivalent(shape, strides, candidate) for _, strides in operands):
                return candidate
        if is_dense(*operands[0]) and all(operand == operands[0] for operand in operands):
            return operands[0][1]
    return strides_in_order(shape, _dimension_order(shape, [broadcast_strides(o, shape) for o in operands]))


def preserved_strides(shape: Shape, strides: Shape) -> Shape:
    """The strides of `clone` and `empty_like`."""
    return strides if is_dense(shape, strides) else strides_in_order(shape, _dimension_order(shape, [strides]))
