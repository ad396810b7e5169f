"""Lets attention read grouped keys and values where they lie, and not from a copy that repeats each head.

A model with fewer heads of keys than of queries often repeats the former before attention, which in generation copies
the whole cache for every token. repeats.py finds such a copy. The call then takes one of three forms:

    kernel                         form
    flash, cuDNN                   They take grouped heads as they are.
    efficient, or flash on a CPU   With one position, a group's queries become the rows of one head.
    efficient                      With more, each group becomes a batch, in which the keys have a head stride of 0.

A `bmm` with a repeated right operand, as in attention that is written out, takes a group's matrices as rows too.
Only the first form is used where nothing fuses, since the others may round differently or need small copies.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from jitcore.ir import layout, prims, traits
from jitcore.ir.checks import ALIGN, VECTOR_BYTES
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, divides, hint, hints
from jitcore.ir.trace import Location, Node, Op, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.passes.grouped_heads.repeats import Repeat, Repeats

_ON_CPU = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_EFFICIENT = "aten._scaled_dot_product_efficient_attention.default"
_PRODUCT = "aten.bmm.default"
_GROUPING = (
    _ON_CPU,
    "aten._scaled_dot_product_flash_attention.default",
    "aten._scaled_dot_product_cudnn_attention.default",
)


def grouped_heads(trace: Trace, fuses: Callable[[torch.device], bool]) -> Trace:
    """Return the trace with no repeated operands for attention and `bmm`. `dead_code` then removes their copies."""
    applies = any(node.op.name in (*_GROUPING, _EFFICIENT, _PRODUCT) for node in trace.nodes)
    return trace.derive("grouped heads", _Rewriter(trace, fuses).run() if applies else trace.nodes)


def _split_heads(x: Proxy, times: Size) -> tuple[Shape, Shape]:
    """Return the layout of `x`, which is [batch, heads, ...], as [batch, heads / times, times, ...]."""
    (batch, heads, *sizes), (outer, step, *strides) = x.layout
    return (batch, heads // times, times, *sizes), (outer, step * times, step, *strides)


def _joined_stride(shape: Shape, strides: Shape, dim: int) -> Size | None:
    """Return the stride of dimensions `dim` and `dim + 1` taken as one, or None if they have none."""
    if shape[dim + 1] == 1:
        return strides[dim]
    return strides[dim + 1] if shape[dim] == 1 or strides[dim] == strides[dim + 1] * shape[dim + 1] else None


def _is_readable(repeat: Repeat) -> bool:
    """Return whether attention's kernels accept the layout of the keys or values that were repeated."""
    vector = 1 if repeat.source.device.type == "cpu" else VECTOR_BYTES // repeat.source.dtype.itemsize
    has_aligned_rows = repeat.strides[-1] == 1 and all(divides(vector, stride) for stride in repeat.strides[:-1])
    return has_aligned_rows and not layout.may_overlap(repeat.shape, repeat.strides)


class _Rewriter:
    """Rewrites the nodes of one trace. Each method that takes a node appends its replacement, if it has one."""

    def __init__(self, trace: Trace, fuses: Callable[[torch.device], bool]) -> None:
        self._trace, self._fuses, self._repeats = trace, fuses, Repeats(trace)
        self._used = {*trace.results, *(value for node in trace.nodes for value in node.inputs)}
        self._bases: dict[Proxy, Proxy] = {}
        self._nodes: list[Node] = []
        self._location: Location | None = None

    def run(self) -> list[Node]:
        for node in self._trace.nodes:
            start, self._location = len(self._nodes), node.location
            if node.op.name in (*_GROUPING, _EFFICIENT):
                self._attention(node)
            elif node.op.name == _PRODUCT:
                self._product(node)
            elif traits.has(node, Trait.ATEN) and traits.has(node, Trait.VIEW) and node.inputs:
                base = node.inputs[0]
                alike = (out for out in node.outputs if out.storage is base.storage and out.dtype is base.dtype)
                self._bases.update((out, base) for out in alike if not base.lazy)
            if len(self._nodes) == start:
                self._nodes.append(node)
        return self._nodes

    # Views and copies

    def _append(self, op: Op, args: tuple[Any, ...], out: Proxy) -> Proxy:
        self._nodes.append(Node(op, args, {}, out, (), self._location))
        return out

    def _new(self, like: Proxy, shape: Shape, strides: Shape) -> Proxy:
        return Proxy(self._trace.names.fresh(), like.dtype, like.device, shape, strides)

    def _view(self, x: Proxy, shape: Shape, strides: Shape) -> Proxy:
        """Return a view that starts where `x` does. It is taken of the base of `x`, or is that base if it fits."""
        base = x
        while (base.layout, base.offset) != ((shape, strides), x.offset):
            if base not in self._bases:
                view = replace(x, name=self._trace.names.fresh(), shape=shape, strides=strides)
                return self._append(prims.OPS["strided"], (base, shape, strides, x.offset - base.offset), view)
            base = self._bases[base]
        return base

    def _joined(self, x: Proxy, shape: Shape, strides: Shape, dim: int) -> Proxy:
        """Return a view of `x` with dimensions `dim` and `dim + 1` taken as one. It is copied first if need be."""
        if _joined_stride(shape, strides, dim) is None:
            kept = tuple(1 if s == 0 and d not in (dim, dim + 1) else n for d, (n, s) in enumerate(zip(shape, strides)))
            vector = VECTOR_BYTES // x.dtype.itemsize
            padded = (*kept[:-1], kept[-1] if divides(vector, kept[-1]) else (kept[-1] // vector + 1) * vector)
            arguments = self._view(x, kept, strides), 0.0, padded, (0,) * len(shape)
            x = self._append(prims.OPS["embed"], arguments, self._new(x, padded, layout.contiguous_strides(padded)))
            strides = tuple(stride if size == full else 0 for size, full, stride in zip(kept, shape, x.strides))
        size, stride = shape[dim] * shape[dim + 1], _joined_stride(shape, strides, dim)
        assert stride is not None
        return self._view(x, (*shape[:dim], size, *shape[dim + 2 :]), (*strides[:dim], stride, *strides[dim + 2 :]))

    def _unrepeated(self, repeat: Repeat) -> Proxy:
        """Return the keys or values with each head once, at an address that the kernel accepts."""
        view = self._view(repeat.source, repeat.shape, repeat.strides)
        if view.device.type == "cpu":
            return view
        return self._append(ALIGN, (view,), replace(view, name=self._trace.names.fresh(view.name)))

    # Attention

    def _call(self, node: Node, operands: list[Proxy], mask: Proxy | None, out: Proxy) -> None:
        """Append the attention of `node` on other operands, with `out` as its only result."""
        args, kwargs = [*operands, *node.args[3:]], node.kwargs
        if mask and node.op.name == _ON_CPU:
            kwargs = kwargs | {"attn_mask": mask}
        elif mask:
            args[3] = mask
        result = (out, *[None] * (len(node.result) - 1))
        self._nodes.append(
            replace(node, args=tuple(args), kwargs=kwargs, result=result, unverified=True, confirmed=frozenset())
        )

    def _call_regrouped(
        self, node: Node, operands: list[Proxy], mask: Proxy | None, times: Size, order: list[int]
    ) -> None:
        """Append attention on regrouped queries, and give its result the shape and the strides of eager's.

        `order` is how the kernel nests that result's dimensions, innermost first, when its heads are split in groups.
        """
        query, out = operands[0], node.result[0]
        shape, wanted = _split_heads(out, times)
        actual, sizes = layout.strides_in_order(shape, order), (*query.shape[:3], out.shape[3])
        is_cpu = node.op.name == _ON_CPU
        strides = layout.preserved_strides(*query.layout) if is_cpu else layout.strides_in_order(sizes, (3, 1, 2, 0))
        raw = self._new(out, sizes, strides)
        if layout.equivalent(shape, actual, wanted):
            self._call(node, operands, mask, raw := replace(raw, storage=out.storage))
        else:
            self._call(node, operands, mask, raw)
            copy = replace(self._new(out, shape, wanted), storage=out.storage)
            raw = self._append(prims.OPS["copy"], (self._view(raw, shape, actual), shape), copy)
        self._append(prims.OPS["strided"], (raw, *out.layout, 0), out)

    def _attention(self, node: Node) -> None:
        named = traits.named_arguments(node.op.fn, node.args, node.kwargs)
        query, mask = named["query"], named.get("attn_mask", named.get("attn_bias"))
        if not self._is_plain_inference(node, named["dropout_p"]) or isinstance(mask, torch.Tensor):
            return
        keys, values = (self._grouped(node, operand) for operand in node.args[1:3])
        if not (keys and values and keys.times == values.times and _is_readable(keys) and _is_readable(values)):
            return
        fuses = self._fuses(query.device)
        has_rows = fuses and query.shape[2] == 1 and not named["is_causal"]
        if node.op.name == _ON_CPU and has_rows and query.strides[3] == 1:
            self._as_rows(node, keys, values, mask)
        elif node.op.name == _EFFICIENT and fuses:
            self._efficient(node, keys, values, mask, has_rows)
        elif node.op.name in _GROUPING and keys.source is not node.args[1]:
            self._call(node, [query, self._unrepeated(keys), self._unrepeated(values)], None, node.result[0])

    def _is_plain_inference(self, node: Node, dropout_p: Any) -> bool:
        """Return whether a call has no dropout, whose numbers go by heads, and no backward reads its other results."""
        has_operands = all(isinstance(x, Proxy) and x.ndim == 4 and x.numel != 0 for x in node.args[:3])
        return has_operands and dropout_p == 0 and self._used.isdisjoint(node.outputs[1:])

    def _grouped(self, node: Node, operand: Proxy) -> Repeat | None:
        """Return keys or values that serve several heads of queries each, or None if each head has its own."""
        heads = node.args[0].shape[1]
        if operand.shape[1] == heads:
            return self._repeats.find(node, operand, 1)
        is_grouped = node.op.name == _ON_CPU and divides(operand.shape[1], heads)
        return Repeat(operand, *operand.layout, heads // operand.shape[1]) if is_grouped else None

    def _rows(self, x: Proxy, times: Size) -> Proxy:
        """Return a view of queries or a mask for one position, in which the heads of a group are rows."""
        shape, strides = _split_heads(x, times)
        return self._view(x, (*shape[:3], shape[4]), (*strides[:3], strides[4]))

    def _as_rows(self, node: Node, keys: Repeat, values: Repeat, mask: Proxy | None) -> None:
        query, order = self._rows(node.args[0], keys.times), [4, 3, 1, 2, 0]
        if node.op.name == _ON_CPU:  # its result has the layout of its queries
            strides = hints(layout.preserved_strides(*query.layout))
            order = [4, 3, *sorted(range(3), key=strides.__getitem__)]
        if mask and mask.ndim == 4 and mask.shape[1] != 1:
            mask = self._rows(mask, keys.times)
        self._call_regrouped(node, [query, self._unrepeated(keys), self._unrepeated(values)], mask, keys.times, order)

    def _efficient(self, node: Node, keys: Repeat, values: Repeat, mask: Proxy | None, has_rows: bool) -> None:
        """Make each group a batch of its own. For one position, the kernel's result then has eager's layout."""
        times = keys.times
        if any(_joined_stride(repeat.shape, repeat.strides, 0) is None for repeat in (keys, values)):
            if has_rows:
                self._as_rows(node, keys, values, mask)
            return
        if not has_rows and not _pays(node, keys, mask):
            return

        def queried(x: Proxy) -> Proxy:
            x = self._joined(x, *_split_heads(x, times), 0)
            return self._rows(x, times) if has_rows else x

        def shared(repeat: Repeat) -> Proxy:
            (batch, groups, *sizes), (outer, step, *strides) = repeat.shape, repeat.strides
            shape = (batch, groups, 1 if has_rows else times, *sizes)
            return self._joined(self._unrepeated(repeat), shape, (outer, step, step if has_rows else 0, *strides), 0)

        operands = [queried(node.args[0]), shared(keys), shared(values)]
        self._call_regrouped(node, operands, mask and queried(mask), times, [4, 2, 3, 1, 0])

    # Products

    def _product(self, node: Node) -> None:
        left, out = node.args[0], node.result
        if not self._fuses(out.device) or out.dtype not in prims.FLOATS or left.numel == 0 or out.numel == 0:
            return
        if not (right := self._repeats.find(node, node.args[1], 0)):
            return
        shape = (right.shape[0], right.times, *left.shape[1:])
        strides = (left.strides[0] * right.times, *left.strides)
        if left.lazy or (_joined_stride(shape, strides, 1) is None and left.nbytes >= node.args[1].nbytes):
            return
        operands = self._joined(left, shape, strides, 1), self._view(right.source, right.shape, right.strides)
        sizes = (*operands[0].shape[:2], out.shape[2])
        raw = replace(self._new(out, sizes, layout.contiguous_strides(sizes)), storage=out.storage)
        self._nodes.append(replace(node, args=operands, result=raw))
        self._append(prims.OPS["strided"], (raw, *out.layout, 0), out)


def _pays(node: Node, keys: Repeat, mask: Proxy | None) -> bool:
    """Return whether a batch for each group copies less, of the queries, the result and the mask, than it spares."""
    query, key, value = node.args[:3]
    if query.shape[2] == 1:  # the kernel would take the heads as rows by itself, and mishandles large groups
        return False
    copied = query.nbytes + node.result[0].nbytes
    if mask and _joined_stride(*_split_heads(mask, keys.times), 0) is None:
        copied += mask.nbytes * hint(keys.shape[1])
    return copied < key.nbytes + value.nbytes
