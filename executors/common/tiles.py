"""Evaluates a region's primitives with torch one tile at a time, so that no large intermediate is ever whole.

A value is computed at given coordinates, from its operands at the coordinates that those map to. Only the results of
reductions and products are kept whole. This module shares no index arithmetic with the code generators, because it
is used to check their work.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore.executors.torch_eager import Adjust
from jitcore.ir import layout, prims
from jitcore.ir.sizes import Size, hint
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy, Storage

# A tile has as many elements as keep all the values that are computed for it within this many.
ELEMENTS_IN_FLIGHT = 1 << 22
_GPU_FACTOR = 8  # a GPU's tiles are this much larger, since small ones would make it wait for Python
_MAX_REPEATS = 32  # how often, on average, a node may be evaluated for one element
_COMBINE: dict[str, Any] = {"sum": torch.add, "amax": torch.maximum, "amin": torch.minimum}

Box = tuple[slice, ...]
Coordinates = tuple[Any, ...]  # for each dimension, 0 or an integer tensor; they broadcast against each other


class Untileable(Exception):
    """The region cannot be evaluated in tiles, and has to be evaluated whole."""


class _Read(NamedTuple):
    """A request for some elements of a tensor, as they are after the first `writes` writes to its storage."""

    tensor: Proxy
    at: Coordinates
    writes: int

    @property
    def key(self) -> tuple[Any, ...]:
        return self.tensor, self.writes, *map(id, self.at)


# A generator that computes one read. It yields each read that it depends on, and is sent that read's value.
_Steps = Generator[_Read, Tensor, Tensor]


def _boxes(shape: Sequence[int], limit: int) -> Iterator[Box]:
    """Cover a shape with boxes of at most `limit` elements. Short dimensions stay whole."""
    sides = list(shape)
    while prod(sides) > limit:
        longest = sides.index(max(sides))
        sides[longest] = (sides[longest] + 1) // 2
    cuts = ([slice(start, min(start + side, n)) for start in range(0, n, side)] for n, side in zip(shape, sides))
    return itertools.product(*cuts)


def _dot(at: Coordinates, strides: Sequence[Size], start: Size = 0) -> Any:
    """Return the offsets in memory of the elements at some coordinates."""
    return sum((coordinate * stride for coordinate, stride in zip(at, strides)), start)


def _broadcast_coordinates(tensor: Proxy, at: Coordinates) -> Coordinates:
    """Return the coordinates in an operand that is broadcast to `at`."""
    return tuple(0 if n == 1 else coordinate for n, coordinate in zip(tensor.shape, at[len(at) - tensor.ndim :]))


class Tiles:
    """Computes any box of any value of one region without symbols, for one set of inputs that it never writes."""

    def __init__(self, region: Trace, inputs: Sequence[Tensor], device: torch.device, adjust: Adjust | None) -> None:
        self.device, self.adjust, self.max_reads = device, adjust, _MAX_REPEATS * (len(region.nodes) + 1)
        self.whole: dict[Proxy, Tensor] = dict(zip(region.inputs, inputs))
        self.producers: dict[Proxy, Node] = {}
        self.writes: dict[Storage, list[Node]] = defaultdict(list)
        self.writes_before: dict[tuple[Node, Proxy], int] = {}
        for node in region.nodes:
            if prims.short_name(node.op) in ("cumsum", "put_"):
                raise Untileable("one of its elements may depend on any other")
            self.writes_before.update({(node, value): len(self.writes[value.storage]) for value in node.inputs})
            if node.op.kind is Kind.WRITE:
                self.writes[node.args[0].storage].append(node)
            elif node.op.kind is Kind.VIEW and node.args[0] in self.whole:
                self.whole[node.result] = node.op.fn(self.whole[node.args[0]], *node.args[1:])
            else:
                self.producers[node.result] = node

    def boxes(self, tensor: Proxy) -> Iterator[Box]:
        """Cover a tensor with boxes that are small enough to be evaluated."""
        return self._boxes(tensor, len(self.writes[tensor.storage]))

    def final(self, tensor: Proxy, box: Box) -> Tensor:
        """Return a box of a tensor as the region leaves it."""
        return self._tile(tensor, box, len(self.writes[tensor.storage]), {})

    def _boxes(self, tensor: Proxy, writes: int) -> Iterator[Box]:
        """Cover a tensor with boxes, after evaluating one element to count the reads that each element takes."""
        reads: dict[Any, Any] = {}
        self._tile(tensor, (slice(0, 1),) * tensor.ndim, writes, reads)
        budget = ELEMENTS_IN_FLIGHT * (1 if self.device.type == "cpu" else _GPU_FACTOR)
        return _boxes([hint(size) for size in tensor.shape], max(1, budget // len(reads)))

    def _tile(self, tensor: Proxy, box: Box, writes: int, done: dict[Any, Any]) -> Tensor:
        """Return a box of a tensor as it is after `writes` writes to its storage.

        Each read that this takes is added to `done`, which also keeps its coordinates alive, since their ids are in the
        key.
        """
        lines = (torch.arange(side.start, side.stop, device=self.device) for side in box)
        at = tuple(line.view(-1, *[1] * (tensor.ndim - 1 - dim)) for dim, line in enumerate(lines))
        # The stack is explicit, because a chain of primitives can be deeper than Python's own.
        first = _Read(tensor, _broadcast_coordinates(tensor, at), writes)
        stack, value = [(first, self._steps(first))], None
        while stack:
            read, steps = stack[-1]
            try:
                needed = steps.send(value)  # type: ignore[arg-type]
            except StopIteration as finished:
                value = finished.value
                done[stack.pop()[0].key] = read, value
                continue
            if len(done) > self.max_reads:
                raise Untileable("its values are read through too many different views")
            _, value = done.get(needed.key, (None, None))
            if value is None:
                stack.append((needed, self._steps(needed)))
        assert value is not None
        return value.expand([side.stop - side.start for side in box])

    def _operand(self, node: Node, tensor: Proxy, at: Coordinates) -> _Read:
        """Return the read of an operand as `node` sees it, which is before any later write."""
        return _Read(tensor, _broadcast_coordinates(tensor, at), self.writes_before[node, tensor])

    def _steps(self, read: _Read) -> _Steps:
        """Compute one read, by the rule for the node that last wrote or produced the tensor."""
        tensor, at, writes = read
        if writes:
            return (yield from self._overwritten(read))
        if tensor not in self.whole and self.producers[tensor].op.kind is Kind.REDUCTION:
            self.whole[tensor] = self._reduce(self.producers[tensor])
        if tensor not in self.whole and self.producers[tensor].op.kind is Kind.PRODUCT:
            self.whole[tensor] = self._multiply(self.producers[tensor])
        if tensor in self.whole:
            return self.whole[tensor][at]
        node = self.producers[tensor]
        return (yield from _MOVEMENTS.get(prims.short_name(node.op), Tiles._pointwise)(self, node, at))

    def _locate(self, tensor: Proxy, at: Coordinates, other: Proxy) -> tuple[Coordinates, Tensor]:
        """Find elements of `tensor` in another view of its storage. Return their coordinates, and which are in it."""
        if other.dtype is not tensor.dtype or layout.may_overlap(*other.layout):
            raise Untileable(f"{tensor} cannot be located in {other}")
        rest = torch.as_tensor(_dot(at, tensor.strides, tensor.offset - other.offset), device=self.device)
        found: list[Any] = [0] * other.ndim
        shape, strides = [hint(size) for size in other.shape], [hint(stride) for stride in other.strides]
        for dim in sorted((d for d, n in enumerate(shape) if n > 1), key=lambda d: -strides[d]):
            found[dim] = (rest // strides[dim]).clamp(0, shape[dim] - 1)
            rest = rest - found[dim] * strides[dim]
        return tuple(found), rest == 0

    def _overwritten(self, read: _Read) -> _Steps:
        """Compute a read of a storage that was written: from the last write where it reaches, else from before."""
        tensor, at, writes = read
        write = self.writes[tensor.storage][writes - 1]
        destination, source = write.args
        if (destination.dtype, destination.layout, destination.offset) == (tensor.dtype, tensor.layout, tensor.offset):
            return (yield self._operand(write, source, at))
        there, inside = self._locate(tensor, at, destination)
        new = yield self._operand(write, source, there)
        return torch.where(inside, new, (yield _Read(tensor, at, writes - 1)))

    def _reduce(self, node: Node) -> Tensor:
        """Return the whole result of a reduction, combining its partial results over the tiles of its operand."""
        if node.op is prims.OPS["partial_sums"]:
            return self._partial_sums(node)
        (operand, dims), out, name = node.args, node.result, prims.short_name(node.op)
        writes = self.writes_before[node, operand]
        # When there are few results, each may have many partial sums, whose rounding errors would add up.
        wide = name == "sum" and out.dtype.is_floating_point and out.numel < operand.numel // out.numel
        result = torch.empty(out.shape, dtype=torch.float64 if wide else out.dtype, device=self.device)
        for box in self._boxes(operand, writes):
            part = self._apply(node, [self._tile(operand, box, writes, {}), dims])
            target = result[tuple(slice(None) if dim in dims else side for dim, side in enumerate(box))]
            target.copy_(_COMBINE[name](target, part) if any(box[dim].start for dim in dims) else part)
        return result.to(out.dtype)

    def _multiply(self, node: Node) -> Tensor:
        """Return the whole result of a matrix product, from a few columns of its weights at a time."""
        left, right, bias = node.args

        def tile(operand: Proxy, box: Box) -> Tensor:
            if operand in self.whole and not self.writes_before[node, operand]:
                return self.whole[operand][box]
            return self._tile(operand, box, self.writes_before[node, operand], {})

        def whole(operand: Proxy) -> Tensor:
            return tile(operand, tuple(slice(0, size) for size in operand.shape))

        rows, biases = whole(left), None if bias is None else whole(bias).expand(node.result.shape)
        (*outer, columns), parts = right.shape, []
        first = next(self._boxes(right, self.writes_before[node, right]))
        width = max(1, prod(side.stop for side in first) // prod(outer))
        for start in range(0, columns, width):
            box = (*(slice(0, size) for size in outer), slice(start, min(start + width, columns)))
            parts.append(self._apply(node, [rows, tile(right, box), None if biases is None else biases[..., box[-1]]]))
        return torch.cat(parts, -1)

    def _partial_sums(self, node: Node) -> Tensor:
        (operand, parts), writes = node.args, self.writes_before[node, node.args[0]]
        (rows, columns), sums = operand.shape, []
        length = -(-rows // parts)
        for start in range(0, length * parts, length):
            run = self._tile(
                operand, (slice(min(start, rows), min(start + length, rows)), slice(0, columns)), writes, {}
            )
            sums.append(self._apply(node, [run, 1]) if len(run) else run.new_zeros(1, columns))
        return torch.cat(sums)

    def _apply(self, node: Node, args: list[Any]) -> Tensor:
        result = node.op.fn(*args)
        return self.adjust(node, args, result) if self.adjust else result

    def _pointwise(self, node: Node, at: Coordinates) -> _Steps:
        args = []
        for arg in node.args:
            args.append((yield self._operand(node, arg, at)) if isinstance(arg, Proxy) else arg)
        return self._apply(node, args)

    def _strided(self, node: Node, at: Coordinates) -> _Steps:
        """Compute a view from the tensor that owns its storage."""
        base = node.args[0]
        while self.producers[base].op.kind is Kind.VIEW:
            base = self.producers[base].args[0]
        return (yield _Read(base, self._locate(node.result, at, base)[0], 0))

    def _copy(self, node: Node, at: Coordinates) -> _Steps:
        return (yield self._operand(node, node.args[0], at))

    def _generated(self, node: Node, at: Coordinates) -> _Steps:
        """Compute a primitive that depends on positions alone."""
        yield from ()
        name, out = prims.short_name(node.op), node.result
        if name == "full":
            return torch.full((), node.args[1], dtype=out.dtype, device=self.device)
        return torch.as_tensor(_dot(at, node.args[1]), device=self.device)

    def _uniform(self, node: Node, at: Coordinates) -> _Steps:
        seed, offset, _, steps, pattern, _ = node.args
        if isinstance(offset, Proxy):  # it may be computed in the region
            offset = yield self._operand(node, offset, (0,))
        return prims.uniform_at(self.whole[seed], offset, torch.as_tensor(_dot(at, steps), device=self.device), pattern)

    def _embed(self, node: Node, at: Coordinates) -> _Steps:
        """Compute a piece that is placed in a larger tensor, as in padding and concatenation."""
        piece, rest, _, starts = node.args
        shifted = [torch.as_tensor(coordinate - start, device=self.device) for coordinate, start in zip(at, starts)]
        there = tuple(coordinate.clamp(0, n - 1) for coordinate, n in zip(shifted, piece.shape))
        outside = sum((a != b for a, b in zip(shifted, there)), torch.zeros((), dtype=torch.bool, device=self.device))
        inner = yield self._operand(node, piece, there)
        outer = (yield self._operand(node, rest, at)) if isinstance(rest, Proxy) else inner.new_full((), rest)
        return torch.where(outside, outer, inner)

    def _take(self, node: Node, at: Coordinates) -> _Steps:
        """Compute a lookup in a table, by reading the table at the indices that were read first."""
        table, index, dim = node.args
        dim += len(at) - table.ndim
        picked = yield self._operand(node, index, at)
        return (yield self._operand(node, table, (*at[:dim], picked, *at[dim + 1 :])))


# The primitives that do not simply read their operands at their own coordinates.
_MOVEMENTS: dict[str, Callable[[Tiles, Node, Coordinates], _Steps]] = {
    "strided": Tiles._strided,
    "copy": Tiles._copy,
    "embed": Tiles._embed,
    "take": Tiles._take,
    "uniform": Tiles._uniform,
    **dict.fromkeys(("full", "iota"), Tiles._generated),
}
