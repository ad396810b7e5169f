"""Divides the keys of a forward with few queries among several programs, as generating a token needs."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from jitcore.ir import layout
from jitcore.ir.attention.chunks import Inputs, strides_like
from jitcore.ir.attention.lowered import SplitForward
from jitcore.ir.sizes import hint, hints
from jitcore.ir.trace import Kind, Node, Op
from jitcore.ir.values import Names, Proxy
from jitcore.kernel.attention.description import packs_heads
from jitcore.kernel.machines import Machine
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.ranges import Ranges

_MOST_QUERIES, _MOST_PARTS = 16, 64
_KEYS_OF_A_PART = 256  # with fewer, a program does not repay its start and the launch that joins the parts
_GROWN_CACHE = 4096  # a number of keys that changes is taken to reach this
_JOIN = Op("aten.logsumexp.default", torch.ops.aten.logsumexp.default, Kind.LIBRARY)  # it only names that launch


def results_in_parts(inputs: Inputs, parts: int, names: Names) -> tuple[Proxy, ...]:
    """Return new proxies for the results of a Forward if `parts` is 1, and otherwise for those of a SplitForward."""
    query, (batches, heads, queries, size) = inputs.query, inputs.result_shape
    shape = batches, heads, parts * queries, size
    dtype, strides = torch.float32, layout.contiguous_strides(shape)
    if parts == 1:
        dtype, strides = query.dtype, strides_like(shape, hints(query.strides))
    rows = torch.float32, query.device, shape[:3], layout.contiguous_strides(shape[:3])
    result = Proxy(names.fresh("attended"), dtype, query.device, shape, strides)
    return result, Proxy(names.fresh("lse"), *rows), Proxy(names.fresh("maxima"), *rows)


def split_keys(node: Node, names: Names, machine: Machine) -> list[Node]:
    """Return a prepared forward as it is, or as a SplitForward and the primitives that join its parts."""
    inputs = Inputs(*node.args)
    batches, heads, queries, keys = inputs.sizes
    if type(queries) is not int or queries > _MOST_QUERIES:
        return [node]
    is_packed = packs_heads(inputs, node.kwargs["runs"], node.kwargs["block"])
    programs = hint(batches) * (inputs.key.shape[1] if is_packed else heads)
    expected = keys if type(keys) is int else max(hint(keys), _GROWN_CACHE)
    parts = min(machine.enough_programs // programs, expected // _KEYS_OF_A_PART, _MOST_PARTS)
    if parts < 4:
        return [node]
    step: Any = node.op.fn
    split: Any = SplitForward(step.attention, step.formulas, parts)
    results = results_in_parts(inputs, parts, names)
    join = Node(_JOIN, (*results, parts), {}, node.result, (), node.location, checkpointed=node.checkpointed)
    builder = PrimBuilder(join, names, machine, Ranges(()), in_place=False, in_triton=True)
    return [replace(node, op=replace(node.op, fn=split), result=results), *builder.apply(_joined)]


def _joined(builder: PrimBuilder, result: TensorExpr, lse: TensorExpr, maxima: TensorExpr, parts: int) -> Any:
    """Do what `SplitForward.merged` does."""

    def shares(lse: TensorExpr) -> tuple[TensorExpr, TensorExpr, TensorExpr]:
        top = lse.reduce_once("amax", [2])
        top = (builder.pointwise("abs", top) < math.inf).where(top, 0.0)
        weights = builder.pointwise("exp2", lse - top)
        return top, weights, weights.reduce_once("sum", [2])

    result, lse, maxima = (each.split(2, parts) for each in (result, lse, maxima))
    # Each element of the result takes the shares anew, so that all its reductions are in one kernel.
    _, weights, total = shares(lse.view(result.shape, (*lse.proxy.strides, 0)))
    mixed = builder.pointwise("eq", total, 0.0).where(0.0, (weights * result).reduce_once("sum", [2]) / total)
    top, _, total = shares(lse)
    return mixed, top + builder.pointwise("log2", total), maxima.reduce_once("amax", [2])
