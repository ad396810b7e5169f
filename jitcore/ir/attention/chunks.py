"""Runs attention with torch's own operators, one chunk of the queries at a time.

Those operators store every score. Up to `MAX_SCORES` there is one chunk, and the call is eager's. Beyond that, memory
grows only with the length, so that a call which only kernels have room for can still be recorded and checked.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore._torch import flex
from jitcore.ir.attention.functions import Operands, PointFunction
from jitcore.ir.checks import conform

MAX_SCORES = 1 << 24


class Inputs(NamedTuple):
    """The arguments of attention, as tensors or as proxies."""

    query: Any
    key: Any
    value: Any
    scale: Any
    score_operands: Operands
    mask_operands: Operands

    @property
    def sizes(self) -> tuple[Any, ...]:
        """The numbers of batches, heads, queries and keys."""
        return *self.query.shape[:3], self.key.shape[2]

    @property
    def result_shape(self) -> tuple[Any, ...]:
        return *self.query.shape[:3], self.value.shape[3]

    @property
    def gradient_shapes(self) -> list[tuple[Any, ...]]:
        """The shapes of the gradients of query, key and value, before any sum over batches that share their keys."""
        return [(self.query.shape[0], *tensor.shape[1:]) for tensor in self[:3]]


def strides_like(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[Any, ...]:
    """Return the strides that torch gives a result: dense, in the order of `strides`, and 1 in the last dimension."""
    result, step = [1] * 4, shape[3]
    for dim in sorted((2, 1, 0), key=strides.__getitem__):
        result[dim], step = step, step * shape[dim]
    return tuple(result)


def empty_like(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a result of this shape, laid out after the argument `like`."""
    return like.new_empty_strided(shape, strides_like(shape, like.stride()), dtype=dtype)


class _Chunk(NamedTuple):
    queries: tuple[slice, slice, slice]  # the batches, heads and positions
    keys: tuple[slice, slice]  # the batches and heads

    def shifted(self, function: Callable[..., Any], first: int) -> Callable[..., Any]:
        """Return `function` for points that are counted from the start of this chunk, and begin at argument `first`."""

        def call(*args: Any) -> Any:
            point = (p + part.start if part.start else p for p, part in zip(args[first:], self.queries))
            return function(*args[:first], *point, *args[first + 3 :])

        return call


def _chunks(inputs: Inputs) -> Iterator[_Chunk]:
    (batches, heads, queries, keys), key_heads = inputs.sizes, inputs.key.shape[1]
    group = heads // key_heads
    room = max(MAX_SCORES // (group * keys), 1)
    steps = max(room // (queries * key_heads), 1), max(room // queries, 1), room
    for b, h, i in itertools.product(*map(range, (0, 0, 0), (batches, key_heads, queries), steps)):
        in_batches, in_heads = slice(b, b + steps[0]), slice(h * group, (h + steps[1]) * group)
        yield _Chunk((in_batches, in_heads, slice(i, i + steps[2])), (in_batches, slice(h, h + steps[1])))


def _is_one_chunk(inputs: Inputs) -> bool:
    batches, heads, queries, keys = inputs.sizes
    return batches * heads * queries * keys <= MAX_SCORES


def _parts(inputs: Inputs, chunk: _Chunk) -> tuple[Tensor, ...]:
    """Return the query, key and value of a chunk."""
    shared = (tensor.expand(inputs.query.shape[0], -1, -1, -1)[chunk.keys] for tensor in (inputs.key, inputs.value))
    return inputs.query[chunk.queries], *shared


@dataclass(frozen=True, eq=False)
class Attention:
    """What is fixed about one call of `flex_attention`, and the ways to run that with torch.

    `blocks` is the flat form of its BlockMask, with a number in place of each tensor. Eager reads none of those
    tensors: only the mask function decides what is kept.
    """

    score: PointFunction
    mask: PointFunction
    blocks: tuple[Any, ...]
    allows_tf32: bool

    def whole(self, inputs: Inputs, chunk: _Chunk | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Make eager's call, for all the queries or for a chunk. Return the result, the logsumexp and the maxima."""
        score, score_tensors = self.score.bound(inputs.score_operands)
        mask, mask_tensors = self.mask.bound(inputs.mask_operands)
        tensors = _parts(inputs, chunk) if chunk else inputs[:3]
        if chunk:
            score, mask = chunk.shifted(score, 1), chunk.shifted(mask, 0)
        return flex.forward(*tensors, score, (*self.blocks, mask), inputs.scale, {}, score_tensors, mask_tensors)

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """Return what `whole` does, in bounded memory. Gradients must be off."""
        if _is_one_chunk(inputs):
            return self.whole(inputs)
        results: list[Tensor] = []
        for chunk in _chunks(inputs):
            parts = self.whole(inputs, chunk)
            if not results:
                statistics = (part.new_empty(inputs.sizes[:3]) for part in parts[1:])
                results = [empty_like(inputs.result_shape, inputs.query), *statistics]
            for result, part in zip(results, parts):
                result[chunk.queries] = part
        return tuple(results)

    def backward(self, inputs: Inputs, outcome: Sequence[Any], sums: Sequence[Tensor | None]) -> list[Tensor]:
        """Return the gradients of query, key and value, and add those of the score's operands to the `sums` given.

        `outcome` holds the result, the logsumexp, and their gradients. The last of those may be None.
        """
        operands = tuple(
            operand.detach().requires_grad_(total is not None) if isinstance(operand, Tensor) else operand
            for operand, total in zip(inputs.score_operands, sums)
        )
        totals = [total for operand, total in zip(operands, sums) if isinstance(operand, Tensor)]
        score, score_tensors = self.score.bound(operands)
        score_tensors = tuple(t.detach().requires_grad_(total is not None) for t, total in zip(score_tensors, totals))
        mask, mask_tensors = self.mask.bound(inputs.mask_operands)
        derivative = flex.score_derivative(score, inputs.query, score_tensors)
        if outcome[-1] is None:  # which torch 2.10 does not accept
            outcome = *outcome[:-1], torch.zeros_like(outcome[1])

        def of_chunk(chunk: _Chunk) -> list[Tensor]:
            rows = (tensor[chunk.queries] for tensor in outcome)
            functions = chunk.shifted(score, 1), chunk.shifted(derivative, 1), (*self.blocks, chunk.shifted(mask, 0))
            *gradients, of_operands = flex.backward(
                *_parts(inputs, chunk), *rows, *functions, inputs.scale, {}, score_tensors, mask_tensors
            )
            for total, part in zip(totals, of_operands):
                if total is not None:
                    total.add_(part.view_as(total))
            return gradients

        pairs = [*zip(inputs.gradient_shapes, inputs[:3])]
        if _is_one_chunk(inputs):
            found = of_chunk(_Chunk((slice(None),) * 3, (slice(None),) * 2))
            return [conform(g, t.dtype, shape, strides_like(shape, t.stride())) for g, (shape, t) in zip(found, pairs)]
        wide = torch.promote_types(inputs.query.dtype, torch.float32)
        of_query, of_key, of_value = empty_like(*pairs[0]), *(empty_like(*pair, wide).zero_() for pair in pairs[1:])
        for chunk in _chunks(inputs):
            of_query[chunk.queries], key_part, value_part = of_chunk(chunk)
            of_key[chunk.keys].add_(key_part)
            of_value[chunk.keys].add_(value_part)
        return [of_query, of_key.to(inputs.key.dtype), of_value.to(inputs.value.dtype)]
