"""The notation that decomposition rules are written in.

A rule computes with `TensorExpr` objects much as it would with tensors. Each operation on them appends a primitive to
the `PrimBuilder` of the op that is being decomposed. Unlike tensors, they do not promote dtypes: the operands of a
primitive must already have the same dtype, which a Python number takes too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import layout, prims, traits
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression, Size, divides, hint, hints
from jitcore.ir.trace import Kind, Node, Op, Renaming
from jitcore.ir.values import Names, Proxy, leaves, map_leaves
from jitcore.kernel.machines import CPU, Machine
from jitcore.passes.decompose import split_reductions
from jitcore.passes.decompose.ranges import Ranges
from jitcore.passes.decompose.rules import Rule, require, require_signature
from jitcore.passes.decompose.split_reductions import plan_split, sums_columns

_EMPTY = Op("aten.empty_strided.default", torch.ops.aten.empty_strided.default, Kind.LIBRARY)


def as_element(number: Any, dtype: torch.dtype) -> Any:
    """Return a Python number as an operand for a primitive that computes in `dtype`.

    A number that is out of range declines the call, because what eager does on overflow varies from op to op.
    """
    if isinstance(number, Expression):
        require(dtype.is_floating_point or (dtype is torch.int64 and type(number.hint) is int))
        return number
    require(type(number) in (bool, int, float))
    if dtype is torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        require(not math.isfinite(number) or abs(number) <= torch.finfo(prims.compute_dtype(dtype)).max)
        return float(number)
    require(math.isfinite(number) and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)
    return int(number)


def rounded(number: Any, dtype: torch.dtype) -> Any:
    """Return a number rounded to `dtype` if that is a half type, and otherwise unchanged.

    A primitive on a half type takes its numbers in float32, so a rule calls this where eager rounds the number first.
    """
    if dtype not in prims.HALVES:
        return number
    require(not isinstance(number, Expression))
    with _torch.without_modes():
        return torch.tensor(float(number), dtype=torch.float32, device="cpu").to(dtype).item()


class TensorExpr:
    """A tensor inside a rule. Every pointwise primitive is available as a method, as in `x.exp()` and `x.maximum(0)`.

    The operators `+ - * / & | ~ < <= > >=` work too. A power is spelt `x.pow(y)`, and equality `x.eq(y)` or `x.ne(y)`.
    """

    def __init__(self, builder: PrimBuilder, proxy: Proxy) -> None:
        self.builder, self.proxy = builder, proxy
        self.dtype, self.shape, self.ndim = proxy.dtype, proxy.shape, proxy.ndim

    def __getattr__(self, name: str) -> Callable[..., TensorExpr]:
        if name not in prims.OPS:
            raise AttributeError(
                f"{name!r} is not a primitive; see jitcore/ir/prims.py, and the helpers in pointwise.py"
            )
        return partial(self.builder.pointwise, name, self)

    def _operator(self, name: str, *others: Any) -> TensorExpr:
        return self.builder.pointwise(name, self, *others)

    def _reflected(self, name: str, other: Any) -> TensorExpr:
        return self.builder.pointwise(name, other, self)

    __add__, __radd__ = partialmethod(_operator, "add"), partialmethod(_reflected, "add")
    __sub__, __rsub__ = partialmethod(_operator, "sub"), partialmethod(_reflected, "sub")
    __mul__, __rmul__ = partialmethod(_operator, "mul"), partialmethod(_reflected, "mul")
    __truediv__, __rtruediv__ = partialmethod(_operator, "div"), partialmethod(_reflected, "div")
    __and__, __or__ = partialmethod(_operator, "bitwise_and"), partialmethod(_operator, "bitwise_or")
    __lt__, __le__ = partialmethod(_operator, "lt"), partialmethod(_operator, "le")
    __gt__, __ge__ = partialmethod(_operator, "gt"), partialmethod(_operator, "ge")
    __neg__, __invert__ = partialmethod(_operator, "neg"), partialmethod(_operator, "bitwise_not")

    def to(self, dtype: torch.dtype) -> TensorExpr:
        return self if dtype is self.dtype else self.builder.emit("cast", self.proxy, dtype)

    def upcast(self) -> TensorExpr:
        """Return this tensor as float32 if it has a half type, so that what follows is rounded only at the end."""
        return self.to(prims.compute_dtype(self.dtype))

    def where(self, a: Any, b: Any) -> TensorExpr:
        """Return `a` where this tensor is true, and `b` elsewhere. One of the two may be a number."""
        return self.builder.emit("where", self.proxy, *_operands((a, b)))

    def full(self, value: Any, shape: Shape = ()) -> TensorExpr:
        """Return a constant with the dtype of this tensor."""
        return self.builder.full(value, self.dtype, shape)

    def view(self, shape: Sequence[Size], strides: Sequence[Size], shift: Size = 0) -> TensorExpr:
        """Return a view with the given layout, which starts `shift` elements after this tensor's first."""
        base, name = self.proxy, self.builder.names.fresh()
        out = replace(base, name=name, shape=tuple(shape), strides=tuple(strides), offset=base.offset + shift)
        return self.builder.append("strided", (base, *out.layout, shift), out)

    def narrow(self, dim: int, start: Size, length: Size) -> TensorExpr:
        shape, strides = self.proxy.layout
        return self.view((*shape[:dim], length, *shape[dim + 1 :]), strides, start * strides[dim])

    def reshape(self, shape: Sequence[Size]) -> TensorExpr:
        """Return this tensor in another shape. It is copied unless it is contiguous or only sizes of 1 change."""
        if tuple(shape) == self.shape:
            return self
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            steps = (stride for n, stride in zip(*self.proxy.layout) if n != 1)
            return self.view(shape, [1 if n == 1 else next(steps) for n in shape])
        contiguous = layout.contiguous_strides(self.shape)
        source = self
        if not layout.equivalent(self.shape, self.proxy.strides, contiguous):
            source = self.builder.emit("copy", self.proxy, self.shape, strides=contiguous)
        return source.view(shape, layout.contiguous_strides(tuple(shape)))

    def split(self, dim: int, parts: Size) -> TensorExpr:
        """Return a view in which dimension `dim` has become two, of which the outer has size `parts`."""
        require(divides(parts, self.shape[dim]))
        (shape, strides), inner = self.proxy.layout, self.shape[dim] // parts
        return self.view(
            (*shape[:dim], parts, inner, *shape[dim + 1 :]), (*strides[:dim], strides[dim] * inner, *strides[dim:])
        )

    def reduce(self, name: str, dims: Sequence[int], *, whole_rows: bool = False) -> TensorExpr:
        """Return the reduction `name` over `dims`, which stay with size 1. A large reduction may take two steps.

        Pass `whole_rows` if the result is combined with this tensor again, as in a softmax. That is cheap only while a
        row stays in one program, so the reduction is then split less readily.
        """
        dims = [dim for dim in dims if self.shape[dim] > 1]
        if name == "sum" and self._needs_uneven_parts(dims, whole_rows):
            partial = self.builder.emit(
                "partial_sums", self.reshape([self.count(dims), self.shape[-1]]).proxy, split_reductions.PARTS
            )
            return partial.reduce_once(name, [0]).reshape(self.reduced_shape(dims))
        parts, inner, outer = self.split_reduction(dims, whole_rows, pad=name == "sum")
        return parts.reduce_once(name, inner).reduce_once(name, outer).reshape(self.reduced_shape(dims))

    def _needs_uneven_parts(self, dims: Sequence[int], whole_rows: bool) -> bool:
        """Return whether this is a large sum down the columns of rows that cannot be split into equal parts."""
        if whole_rows or not self.builder.in_triton or not sums_columns(*self.proxy.layout, dims):
            return False
        split = plan_split(hints(self.shape), hints(self.proxy.strides), dims, self.builder.machine, whole_rows=False)
        if split is None or type(self.count(dims)) is not int:
            return split is not None
        return 4 * self._divisible(split.inner[0], split.parts, False)[1] < split.parts

    def reduce_once(self, name: str, dims: Sequence[int]) -> TensorExpr:
        """Return the reduction `name` over `dims` as a single primitive, however large it is."""
        dims = tuple(sorted(dim for dim in dims if self.shape[dim] > 1))
        return self.builder.emit(name, self.proxy, dims) if dims else self

    def reduced_shape(self, dims: Sequence[int]) -> list[Size]:
        return [1 if dim in dims else size for dim, size in enumerate(self.shape)]

    def split_reduction(
        self, dims: Sequence[int], whole_rows: bool, pad: bool = False
    ) -> tuple[TensorExpr, list[int], list[int]]:
        """Prepare a reduction over `dims`. Return an operand, and its dimensions for the first and second steps.

        The operand has the elements of this tensor, possibly with one dimension split in two. If one step is enough,
        the second list is empty. With `pad`, zeros may be added to make a symbolic size divisible.
        """
        machine = self.builder.machine
        split = plan_split(hints(self.shape), hints(self.proxy.strides), dims, machine, whole_rows=whole_rows)
        if split is None:
            return self, list(dims), []
        divided = split.inner[0]
        padded, parts = self._divisible(divided, split.parts, pad)
        if parts == 1:
            return self, split.inner, split.outer
        # `divided` now counts the parts, and every dimension from there on has moved up by one.
        inner = [dim + (dim >= divided) for dim in split.inner]
        outer = [divided, *(dim + (dim > divided) for dim in split.outer)]
        return padded.split(divided, parts), inner, outer

    def _divisible(self, dim: int, wanted: int, pad: bool) -> tuple[TensorExpr, Size]:
        """Return this tensor or a padded copy, and a number of parts near `wanted` that divides its size at `dim`."""
        size = self.shape[dim]
        if type(size) is int:
            return self, max((n for n in range(2, wanted + 1) if size % n == 0), default=1)
        length = 1 << (hint(size) // max(wanted, 1)).bit_length()
        if wanted < 2 or not (pad or divides(length, size)):
            return self, 1
        if divides(length, size):
            return self, size // length
        parts = size // length + 2  # one more would do, but a symbolic size must never be 1
        shape = (*self.shape[:dim], parts * length, *self.shape[dim + 1 :])
        zero, strides = as_element(0, self.dtype), layout.preserved_strides(shape, self.proxy.strides)
        return self.builder.emit("embed", self.proxy, zero, shape, (0,) * self.ndim, strides=strides), parts

    def count(self, dims: Sequence[int]) -> Size:
        """Return how many elements a reduction over `dims` combines into each result."""
        return math.prod(self.shape[dim] for dim in dims)

    def sum(self, dims: Sequence[int], *, whole_rows: bool = False) -> TensorExpr:
        return self.reduce("sum", dims, whole_rows=whole_rows)

    def mean(self, dims: Sequence[int], *, whole_rows: bool = False) -> TensorExpr:
        return self.sum(dims, whole_rows=whole_rows) / self.count(dims)

    def dims(self, dim: Any) -> list[int]:
        """Return an op's `dim` argument as a list of non-negative dimensions. None or an empty list means all."""
        chosen = [dim] if isinstance(dim, int) else dim
        return [d % self.ndim for d in chosen] if chosen and self.ndim else list(range(self.ndim))


def _operands(operands: Sequence[Any]) -> list[Any]:
    """Return operands as the arguments of a primitive. Numbers take the dtype of the first tensor."""
    if (dtype := next((x.dtype for x in operands if isinstance(x, TensorExpr)), None)) is None:
        raise TypeError("one operand of a primitive must be a tensor; make one with `x.full(number)`")
    return [x.proxy if isinstance(x, TensorExpr) else as_element(x, dtype) for x in operands]


class PrimBuilder:
    """Collects the primitives that take the place of one ATen node.

    `out` is the node's first result, or the tensor that it writes if it is `in_place`. Rules read the result's dtype,
    shape and device from it. Where eager's kernels differ by device, a rule follows those of the CPU if `for_cpu`, and
    otherwise CUDA's. Triton's interpreter stands in for a GPU, so it gets CUDA's although its tensors are on the CPU.
    A rule may emit the primitives in `prims.ONLY_IN_TRITON` only if `in_triton` is true.
    """

    def __init__(
        self, node: Node, names: Names, machine: Machine, ranges: Ranges, *, in_place: bool, in_triton: bool
    ) -> None:
        self.ranges = ranges
        self.node, self.names, self.machine, self.in_place = node, names, machine, in_place
        self.out: Proxy = (node.writes if in_place else node.outputs or node.writes)[0]
        self.for_cpu, self.in_triton = machine == CPU, in_triton
        self.nodes: list[Node] = []
        self._origin = traits.name(node)
        self._unwritten = set(node.writes)
        self._renaming = Renaming()

    def append(self, name: str, args: tuple[Any, ...], out: Proxy | None, writes: tuple[Proxy, ...] = ()) -> TensorExpr:
        """Append the primitive `name`, which defines `out` or else writes to a tensor, and return that tensor."""
        op, location, checkpointed = prims.OPS[name], self.node.location, self.node.checkpointed
        self.nodes.append(Node(op, args, {}, out, writes, location, origin=self._origin, checkpointed=checkpointed))
        return TensorExpr(self, out or writes[0])

    def emit(self, name: str, *args: Any, strides: Shape | None = None) -> TensorExpr:
        """Append the primitive `name` on proxies and constants, and return its result, whose layout is inferred."""
        dtype, device, shape, natural = prims.infer(name, args)
        return self.append(name, args, Proxy(self.names.fresh(), dtype, device, shape, strides or natural))

    def pointwise(self, name: str, *operands: Any) -> TensorExpr:
        """Append the pointwise primitive `name` on `TensorExpr` objects and numbers, and return its result."""
        return self.emit(name, *_operands(operands))

    def full(self, value: Any, dtype: torch.dtype, shape: Shape = ()) -> TensorExpr:
        return self.emit("full", shape, rounded(as_element(value, dtype), dtype), dtype, self.out.device)

    def operand(self, x: Any, dtype: torch.dtype) -> Any:
        """Return a tensor cast to `dtype`, or a number rounded to it. The kernel rounds a number that changes."""
        if isinstance(x, Expression) and dtype in prims.HALVES:
            x = self.full(x, torch.float32)
        return x.to(dtype) if isinstance(x, TensorExpr) else rounded(x, dtype)

    def iota(self, shape: Sequence[Size], dim: int) -> TensorExpr:
        """Return each element's coordinate along `dim`, in a shape that broadcasts to `shape`."""
        sizes = tuple(size if d == dim else 1 for d, size in enumerate(shape))
        return self.emit("iota", sizes, tuple(int(d == dim) for d in range(len(shape))), self.out.device)

    def apart_from(self, destination: TensorExpr, value: TensorExpr) -> TensorExpr:
        """Return `value`, or a copy if it shares memory with `destination`, so that it is read before the write."""
        is_shared = value.proxy.storage is destination.proxy.storage
        return self.emit("copy", value.proxy, value.shape) if is_shared else value

    def write(self, destination: TensorExpr, value: TensorExpr) -> None:
        """Write `value`, cast and broadcast, to one of the tensors that the op writes."""
        value = self.apart_from(destination, value.to(destination.dtype))
        require(layout.broadcast_shape(value.shape, destination.shape) == destination.shape)
        self.append("copy_", (destination.proxy, value.proxy), None, (destination.proxy,))
        self._unwritten.discard(destination.proxy)

    def apply(self, rule: Rule) -> list[Node]:
        """Run a rule on the node's arguments, and return the primitives that define its results and make its writes."""
        args, kwargs = map_leaves(
            lambda x: TensorExpr(self, x) if isinstance(x, Proxy) else x, (self.node.args, self.node.kwargs)
        )
        require_signature(rule, self, *args, **kwargs)
        results = rule(self, *args, **kwargs)
        if self.in_place and results is args[0]:  # the rule has made the write itself
            self._unwritten.discard(self.out)
        elif self.in_place:
            self.write(args[0], results)
        else:
            for out, value in zip(leaves(self.node.result), leaves(results), strict=True):
                if out is not None and out.numel == 0:
                    self.nodes.append(Node(_EMPTY, out.layout, {"dtype": out.dtype, "device": out.device}, out))
                elif out is not None:
                    require(value is not None)
                    self._define(out, value.to(out.dtype))
        require(not self._unwritten)
        return [self._renaming.node(node) for node in self.nodes]

    def _define(self, out: Proxy, value: TensorExpr) -> None:
        """Define `out`, a result of the node with eager's layout, as the elements of `value`.

        The primitive that computes `value` defines `out` directly if nothing relies on its own layout. Otherwise a
        `copy` does.
        """
        if value.shape != out.shape and value.proxy.numel == out.numel:
            value = value.reshape(out.shape)
        proxy = value.proxy
        fresh = any(n.result is proxy and n.op.kind is not Kind.VIEW for n in self.nodes)
        viewed = any(n.op.kind is Kind.VIEW and n.args[0] is proxy for n in self.nodes)
        if fresh and not viewed and proxy.shape == out.shape and proxy not in self._renaming.values:
            self._renaming.add(proxy, out)
        else:
            require(layout.broadcast_shape(proxy.shape, out.shape) == out.shape)
            self.append("copy", (proxy, out.shape), out)
