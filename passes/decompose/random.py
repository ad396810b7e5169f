"""Rules for random ops whose numbers are drawn inside kernels.

A number depends only on a seed, an offset and a position, so the backward can draw a mask again instead of loading it.
Each rule gets its numbers from a *source*. `EagerNumbers` gives those that eager's CUDA kernels would draw, and
`fast_numbers` gives those of `fast_random=True`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from jitcore.ir import layout, philox, prims, traits
from jitcore.ir.sizes import Size, are_fixed, below, divides, hint, hints
from jitcore.ir.trace import Node, Op, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel import eager_draws
from jitcore.kernel.eager_draws import Draw
from jitcore.kernel.machines import Machine
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.rules import Rule, require, rule

_RULES: dict[str, Rule] = {}  # each takes a source before the builder
_WORTH_A_GRAPH = 16 << 20  # bytes; a smaller draw saves less time than a further CUDA graph takes to launch
_LARGEST_FILL = 1 << 31  # bytes; eager fills a larger tensor in several launches

Source = Callable[[PrimBuilder, Proxy, bool], TensorExpr]  # it takes the op's tensor, and whether the op is a dropout
RuleFinder = Callable[[Draw, Machine, torch.device], eager_draws.Rule | None]


def rules(source: Source) -> dict[str, Rule]:
    """Return the table of rules that take their numbers from `source`."""
    return {name: partial(found, source) for name, found in _RULES.items()}


def _host_scalars(builder: PrimBuilder, op: Op, args: tuple[Any, ...], *names: str) -> tuple[Proxy, ...]:
    """Append a call of `op`, whose results are scalars on the host, and return them."""
    results = tuple(Proxy(builder.names.fresh(name), torch.int64, torch.device("cpu"), (), ()) for name in names)
    builder.nodes.append(Node(op, args, {}, results if len(names) > 1 else results[0], (), builder.node.location))
    return results


def fast_numbers(builder: PrimBuilder, like: Proxy, is_dropout: bool) -> TensorExpr:
    """Return numbers from a seed that torch draws. Neighbours in memory share a call of Philox."""
    (seed,) = _host_scalars(builder, prims.SEED, (like.device,), "seed")
    steps = layout.preserved_strides(*like.layout)
    return builder.emit("uniform", seed, 0, like.shape, steps, philox.CONSECUTIVE, like.device)


def _longest_vector(count: Size, limit: int) -> int:
    """Return the largest power of two up to `limit` that divides `count`. It must be the same in every call."""
    require(type(count) is int or divides(limit, count))
    return (hint(count) | limit) & -(hint(count) | limit)


@dataclass
class EagerNumbers:
    """The source of the numbers that eager would draw in one forward trace. It declines what it cannot be sure of.

    Eager's dropout depends on its operand's address. That is known for the storages that the trace allocates, and for
    the `guarded` ones, which each call checks. `in_graph` says that the trace is to be replayed as CUDA graphs.
    """

    trace: Trace
    find_rule: RuleFinder
    guarded: Collection[Storage]
    in_graph: bool
    _taken: set[Node] = field(default_factory=set)

    def __post_init__(self) -> None:
        allocating = (node for node in self.trace.nodes if traits.has(node, Trait.ATEN) and not is_view(node))
        self._aligned = {*self.guarded, *(out.storage for node in allocating for out in node.outputs)}
        self._drawing = [node for node in self.trace.nodes if traits.may_draw_in_fragment(node)]

    def _describe(self, like: Proxy, is_dropout: bool) -> Draw:
        is_dense = layout.is_dense(*like.layout)
        require(is_dense == layout.is_dense(hints(like.shape), hints(like.strides)))
        if not is_dropout:
            require(is_dense and below(like.numel * like.dtype.itemsize, _LARGEST_FILL))
            require(like.dtype is not torch.float64)  # eager makes one from two words
            return Draw(False, like.dtype)
        if not is_dense:  # with symbolic strides, it might be dense in another call
            require(are_fixed((*like.shape, *like.strides)))
            return Draw(True, like.dtype, is_dense=False)
        require(like.storage in self._aligned)
        limit = eager_draws.VECTOR_BYTES // like.dtype.itemsize
        return Draw(True, like.dtype, True, _longest_vector(like.numel, limit), _longest_vector(like.offset, limit))

    def __call__(self, builder: PrimBuilder, like: Proxy, is_dropout: bool) -> TensorExpr:
        # No offset can be reserved during a replay, so a graph ends between one of torch's draws and the next of ours.
        if self.in_graph and like.nbytes < _WORTH_A_GRAPH:
            require(self._taken.issuperset(self._drawing[: self._drawing.index(builder.node)]))
        draw = self._describe(like, is_dropout)
        found = self.find_rule(draw, builder.machine, like.device)
        require(found)
        assert found
        self._taken.add(builder.node)
        state = _host_scalars(builder, prims.RESERVE, (like.device, found.reserved(like.numel)), "seed", "offset")
        steps = like.strides if draw.in_memory_order else layout.contiguous_strides(like.shape)
        return builder.emit("uniform", *state, like.shape, steps, found.pattern, like.device)


@rule("native_dropout", table=_RULES)
def _dropout(source: Source, builder: PrimBuilder, x: TensorExpr, p: Any, train: bool | None) -> Any:
    require(train is not False and x.dtype.is_floating_point and type(p) is float and 0 < p < 1)
    wide = x.upcast()
    kept = 1 - p if wide.dtype is torch.float64 else ctypes.c_float(1 - p).value
    keep = source(builder, x.proxy, True).to(wide.dtype) < kept
    return wide * keep.to(wide.dtype) * (1 / kept), keep


@rule("bernoulli", table=_RULES)
def _bernoulli(source: Source, builder: PrimBuilder, x: TensorExpr, p: Any = 0.5) -> TensorExpr:
    require(builder.in_place and isinstance(p, float) and 0 <= p <= 1)
    numbers = source(builder, builder.out, False)
    # A number may be 1, so eager's test fails now and then even at a probability of 1.
    return numbers <= p if source is fast_numbers else numbers < p


@rule("rand", "rand_like", table=_RULES)
def _rand(source: Source, builder: PrimBuilder, like: Any, **options: Any) -> TensorExpr:
    require(builder.out.dtype in (*prims.HALVES, torch.float32) and options.get("generator") is None)
    numbers = source(builder, builder.out, False).to(builder.out.dtype)
    return numbers.eq(1).where(0, numbers)
