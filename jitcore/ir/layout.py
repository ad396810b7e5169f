"""Stride arithmetic, and the rules by which eager PyTorch chooses the strides of a result.

Torch's Python copies of these rules take tensors rather than our sizes, and differ from eager where a size is 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import TypeVar, overload

from jitcore.ir.sizes import Size, are_fixed, below, hint, hints, product

T = TypeVar("T")
# A symbolic size of a tensor is never 0 or 1, so comparing a size with either is right for every call.
Shape = tuple[Size, ...]
Layout = tuple[Shape, Shape]  # sizes and strides


def _cached_if_fixed(fn: Callable[[Shape, Shape], T]) -> Callable[[Shape, Shape], T]:
    """Remember the answers for layouts without symbols, of which a model has few and about which passes ask often."""
    cached = lru_cache(maxsize=1024)(fn)

    @wraps(fn)
    def answer(shape: Shape, strides: Shape) -> T:
        return (cached if are_fixed((*shape, *strides)) else fn)(tuple(shape), tuple(strides))

    return answer


def strides_in_order(shape: Shape, inner_first: Sequence[int]) -> Shape:
    """Return dense strides for `shape`, with the dimensions nested in the order `inner_first`."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for dim in inner_first:
        strides[dim] = step
        step *= shape[dim] if shape[dim] != 0 else 1
    return tuple(strides)


@overload
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]: ...
@overload
def contiguous_strides(shape: Shape) -> Shape: ...
def contiguous_strides(shape: Shape) -> Shape:
    return strides_in_order(shape, range(len(shape) - 1, -1, -1))


def equivalent(shape: Shape, a: Shape, b: Shape) -> bool:
    """Return whether two sets of strides address the same elements in the same order."""
    return 0 in shape or all(x == y for size, x, y in zip(shape, a, b) if size != 1)


@overload
def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int: ...
@overload
def span(shape: Shape, strides: Shape) -> Size: ...
def span(shape: Shape, strides: Shape) -> Size:
    """Return how many elements of storage lie from a tensor's first element to its last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


@_cached_if_fixed
def may_overlap(shape: Shape, strides: Shape) -> bool:
    """Return whether two elements may share an address. False is certain, while True may be a false alarm."""
    reach: Size = 0  # the largest offset that the dimensions seen so far can address
    for stride, size in sorted(((s, n) for n, s in zip(shape, strides) if n not in (0, 1)), key=hints):
        if stride != reach + 1 and not below(reach, stride):
            return True
        reach += (size - 1) * stride
    return False


@_cached_if_fixed
def is_dense(shape: Shape, strides: Shape) -> bool:
    """Return whether the elements fill a block of memory with no gaps and no overlap."""
    return 0 in shape or (not may_overlap(shape, strides) and span(shape, strides) == product(shape))


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Return whether a layout is dense, with dimension 1 innermost and the others in their usual order."""
    return equivalent(shape, strides, strides_in_order(shape, [1, *range(len(shape) - 1, 1, -1), 0]))


@_cached_if_fixed
def distinct_elements(shape: Shape, strides: Shape) -> int:
    """Return an upper bound on how many distinct addresses the tensor has in the recorded call."""
    sizes, steps = hints(shape), hints(strides)
    return min(hint(product(size for size, step in zip(sizes, steps) if step)), span(sizes, steps))


def explain_strides(shape: Shape, sizes: Sequence[int], strides: Sequence[int], gap: Callable[[int], Size]) -> Shape:
    """Express the concrete `strides` of a tensor with concrete `sizes` in terms of its symbolic `shape`.

    A stride that equals another dimension's size times its stride becomes that product. For any other dimension,
    `gap(dim)` supplies the stride.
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
    """Return the strides with which an operand is read when it is broadcast to `shape`."""
    sizes, strides = layout
    missing = len(shape) - len(sizes)
    return (0,) * missing + tuple(s if n == full else 0 for n, s, full in zip(sizes, strides, shape[missing:]))


def _dimension_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """Return the dimensions of an elementwise result, innermost first, as eager's TensorIterator orders them.

    `operands` holds each operand's strides. The first operand that can order a pair of dimensions decides that pair.
    """
    sizes, operand_strides = hints(shape), [hints(strides) for strides in operands]

    def compare(a: int, b: int) -> int:
        for strides in operand_strides:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] - strides[b]
                if sizes[a] > sizes[b]:
                    return 1
        return 0

    # The comparison is not transitive, so only the same insertion sort as eager's gives the same order.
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
    """Return the strides that eager gives an elementwise result. A Python number is an operand of shape ()."""
    if all(sizes == shape for sizes, _ in operands):
        formats = [contiguous_strides(shape)]
        if len(shape) == 4:
            formats.append(strides_in_order(shape, (1, 3, 2, 0)))  # channels last
        for candidate in formats:
            if all(equivalent(shape, strides, candidate) for _, strides in operands):
                return candidate
        if is_dense(*operands[0]) and all(operand == operands[0] for operand in operands):
            return operands[0][1]
    return strides_in_order(shape, _dimension_order(shape, [broadcast_strides(o, shape) for o in operands]))


def preserved_strides(shape: Shape, strides: Shape) -> Shape:
    """Return the strides that `clone` and `empty_like` give their result for an input with this layout."""
    return strides if is_dense(shape, strides) else strides_in_order(shape, _dimension_order(shape, [strides]))
