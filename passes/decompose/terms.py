"""The notation that decompositions are written in: terms, whose operators append primitives."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, partialmethod
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import layout, prims
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression, Size, divides, hint, hints
from jitcore.ir.trace import Kind, Node, Op, Renaming
from jitcore.ir.values import Names, Proxy, Storage, leaves, map_leaves
from jitcore.kernel.machines import Machine

# Called with an PrimBuilder, then the op's arguments with terms for tensors. Returns a term for each result.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

# A large reduction with too few results to fill a GPU is done in two steps.
_SPLIT_ABOVE = 1 << 16  # elements
_SPLIT_WHOLE_ROWS_ABOVE = 1 << 21
_PARTS, _LONG_ROW = 256, 512
_RESULTS_OF_A_PROGRAM = {"along memory": 1, "across memory": 32}
_LEAST_PART = {"along memory": 4096, "across memory": 4}
_EMPTY = Op("aten.empty_strided.default", torch.ops.aten.empty_strided.default, Kind.LIBRARY)


class Decline(Exception):
    """This call is left to torch."""


def require(condition: Any) -> None:
    if not condition:
        raise Decline


def rule(*names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        table.update(dict.fromkeys(names, fn))
        return fn

    return register


def as_element(number: Any, dtype: torch.dtype) -> Any:
    """A Python number as an operand of a primitive. Eager's overflow rules vary by op, so it keeps those."""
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


class TensorExpr:
    """A tensor under construction. Any pointwise primitive is a method."""

    def __init__(self, builder: PrimBuilder, proxy: Proxy) -> None:
        self.builder, self.proxy = builder, proxy
        self.dtype, self.shape, self.ndim = proxy.dtype, proxy.shape, proxy.ndim

    def __getattr__(self, name: str) -> Callable[..., TensorExpr]:
        return partial(self.builder.pointwise, name, self)

    def _forward(self, name: str, *others: Any) -> TensorExpr:
        return self.builder.pointwise(name, self, *others)

    def _reflected(self, name: str, other: Any) -> TensorExpr:
        return self.builder.pointwise(name, other, self)

    __add__, __radd__ = partialmethod(_forward, "add"), partialmethod(_reflected, "add")
    __sub__, __rsub__ = partialmethod(_forward, "sub"), partialmethod(_reflected, "sub")
    __mul__, __rmul__ = partialmethod(_forward, "mul"), partialmethod(_reflected, "mul")
    __truediv__, __rtruediv__ = partialmethod(_forward, "div"), partialmethod(_reflected, "div")
    __and__, __or__ = partialmethod(_forward, "bitwise_and"), partialmethod(_forward, "bitwise_or")
    __lt__, __le__ = partialmethod(_forward, "lt"), partialmethod(_forward, "le")
    __gt__, __ge__ = partialmethod(_forward, "gt"), partialmethod(_forward, "ge")
    __neg__, __invert__ = partialmethod(_forward, "neg"), partialmethod(_forward, "bitwise_not")

    def to(self, dtype: torch.dtype) -> TensorExpr:
        return self if dtype is self.dtype else self.builder.emit("cast", self.proxy, dtype)

    def wide(self) -> TensorExpr:
        return self.to(prims.compute_dtype(self.dtype))

    def where(self, a: Any, b: Any) -> TensorExpr:
        """`a` where this is true, and `b` elsewhere."""
        dtype = next(x.dtype for x in (a, b) if isinstance(x, TensorExpr))
        return self.builder.emit(
            "where", self.proxy, *(x.proxy if isinstance(x, TensorExpr) else as_element(x, dtype) for x in (a, b))
        )

    def full(self, value: Any, shape: Shape = ()) -> TensorExpr:
        return self.builder.full(value, self.dtype, shape)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: Size = 0) -> TensorExpr:
        base, name = self.proxy, self.builder.names.fresh()
        out = replace(base, name=name, shape=tuple(shape), strides=tuple(strides), offset=base.offset + shift)
        return self.builder.append("strided", (base, *out.layout, shift), out)

    def narrow(self, dim: int, start: Size, length: Size) -> TensorExpr:
        shape, strides = self.proxy.layout
        return self.view((*shape[:dim], length, *shape[dim + 1 :]), strides, start * strides[dim])

    def reshape(self, shape: Sequence[int]) -> TensorExpr:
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
        """One dimension as two, of which the outer has size `parts`."""
        require(divides(parts, self.shape[dim]))
        (shape, strides), inner = self.proxy.layout, self.shape[dim] // parts
        return self.view(
            (*shape[:dim], parts, inner, *shape[dim + 1 :]), (*strides[:dim], strides[dim] * inner, *strides[dim:])
        )

    def reduce(self, name: str, dims: Sequence[int], *, whole_rows: bool = False) -> TensorExpr:
        """Keeps the reduced dimensions. With `whole_rows`, a row stays in one program, to be used again there."""
        dims = [dim for dim in dims if self.shape[dim] > 1]
        parts, inner, outer = self.in_parts(dims, whole_rows, pad=name == "sum")
        return parts.reduce_once(name, inner).reduce_once(name, outer).reshape(self.reduced_shape(dims))

    def reduce_once(self, name: str, dims: Sequence[int]) -> TensorExpr:
        dims = tuple(sorted(dim for dim in dims if self.shape[dim] > 1))
        return self.builder.emit(name, self.proxy, dims) if dims else self

    def reduced_shape(self, dims: Sequence[int]) -> list[int]:
        return [1 if dim in dims else size for dim, size in enumerate(self.shape)]

    def in_parts(
        self, dims: Sequence[int], whole_rows: bool, pad: bool = False
    ) -> tuple[TensorExpr, list[int], list[int]]:
        """A view, the dimensions of it to reduce first, and those that are left for a second step.

        Each part is a run of memory, so that a kernel over the rows can also make the first step of a column sum.
        With `pad`, zeros may fill up the last parts of a symbolic size.
        """
        shape, strides = hints(self.shape), hints(self.proxy.strides)
        count, numel = hint(self.count(dims)), math.prod(shape)
        if not dims or numel <= (_SPLIT_WHOLE_ROWS_ABOVE if whole_rows else _SPLIT_ABOVE):
            return self, list(dims), []
        innermost = min((d for d in range(self.ndim) if shape[d] > 1), key=lambda d: strides[d] or math.inf)
        side = "along memory" if innermost in dims else "across memory"
        wanted = min(_PARTS * (1 if side == "across memory" else 4), count // _LEAST_PART[side])
        if (
            side == "along memory"
            and shape[innermost] >= _LONG_ROW
            and _PARTS <= count // shape[innermost] <= _SPLIT_ABOVE
        ):
            wanted = count // shape[innermost]  # one part a row, as the kernel that makes the rows has it
        if (
            numel // count * (4 if whole_rows else 1)
            >= self.builder.machine.enough_programs * _RESULTS_OF_A_PROGRAM[side]
        ):
            return self, list(dims), []
        inner, outer = sorted(dims, key=lambda dim: -strides[dim]), []
        while len(inner) > 1 and shape[inner[0]] <= wanted:
            wanted //= shape[inner[0]]
            outer.append(inner.pop(0))
        cut = inner[0]
        whole, parts = self._parts(cut, wanted, pad)
        if parts == 1:
            return self, inner, outer
        return whole.split(cut, parts), [d + (d >= cut) for d in inner], [cut, *(d + (d > cut) for d in outer)]

    def _parts(self, dim: int, wanted: int, pad: bool) -> tuple[TensorExpr, Size]:
        """This or a padded copy, and a number of parts near `wanted` that divides its size."""
        size = self.shape[dim]
        if type(size) is int:
            return self, max((n for n in range(2, wanted + 1) if size % n == 0), default=1)
        length = 1 << (size.hint // max(wanted, 1)).bit_length()
        if wanted < 2 or not (pad or divides(length, size)):
            return self, 1
        if divides(length, size):
            return self, size // length
        parts = size // length + 2  # a symbolic size is never 1
        shape = (*self.shape[:dim], parts * length, *self.shape[dim + 1 :])
        zero, strides = as_element(0, self.dtype), layout.preserved_strides(shape, self.proxy.strides)
        return self.builder.emit("embed", self.proxy, zero, shape, (0,) * self.ndim, strides=strides), parts

    def count(self, dims: Sequence[int]) -> Size:
        return math.prod(self.shape[dim] for dim in dims)

    def sum(self, dims: Sequence[int], *, whole_rows: bool = False) -> TensorExpr:
        return self.reduce("sum", dims, whole_rows=whole_rows)

    def mean(self, dims: Sequence[int], *, whole_rows: bool = False) -> TensorExpr:
        return self.sum(dims, whole_rows=whole_rows) / self.count(dims)

    def dims(self, dim: Any) -> list[int]:
        """An op's `dim` argument as positions; none stands for all."""
        chosen = [dim] if isinstance(dim, int) else dim
        return [d % self.ndim for d in chosen] if chosen and self.ndim else list(range(self.ndim))


@cache
def _signature(fn: Rule) -> inspect.Signature:
    return inspect.signature(fn)


class PrimBuilder:
    """Collects the primitives for one node."""

    def __init__(self, node: Node, name: str, names: Names, in_place: bool, machine: Machine) -> None:
        self.machine = machine
        self.node, self.name, self.names, self.in_place = node, name, names, in_place
        self.out: Proxy = (node.writes if in_place else node.outputs or node.writes)[0]
        self.nodes: list[Node] = []
        self._unwritten = set(node.writes)
        self._renaming = Renaming()

    def append(self, name: str, args: tuple[Any, ...], out: Any, writes: tuple[Proxy, ...] = ()) -> TensorExpr:
        source = self.node
        self.nodes.append(
            Node(
                prims.OPS[name],
                args,
                {},
                out,
                writes,
                source.location,
                origin=self.name,
                checkpointed=source.checkpointed,
            )
        )
        return TensorExpr(self, out or writes[0])

    def emit(self, name: str, *args: Any, strides: Shape | None = None) -> TensorExpr:
        dtype, device, shape, natural = prims.infer(name, args)
        return self.append(
            name, args, Proxy(self.names.fresh(), dtype, device, shape, strides or natural, 0, Storage())
        )

    def pointwise(self, name: str, *operands: Any) -> TensorExpr:
        dtype = next(x.dtype for x in operands if isinstance(x, TensorExpr))
        return self.emit(name, *(x.proxy if isinstance(x, TensorExpr) else as_element(x, dtype) for x in operands))

    def full(self, value: Any, dtype: torch.dtype, shape: Shape = ()) -> TensorExpr:
        return self.emit("full", shape, rounded(as_element(value, dtype), dtype), dtype, self.out.device)

    def iota(self, shape: Sequence[int], dim: int) -> TensorExpr:
        """Each position's coordinate along `dim`, in a shape that broadcasts to `shape`."""
        sizes = tuple(size if d == dim else 1 for d, size in enumerate(shape))
        return self.emit("iota", sizes, tuple(int(d == dim) for d in range(len(shape))), self.out.device)

    def uniform(self, shape: Shape) -> TensorExpr:
        """Numbers in [0, 1) that a kernel draws itself."""
        seed = Proxy(self.names.fresh("seed"), torch.int64, torch.device("cpu"), (), ())
        self.nodes.append(Node(prims.SEED, (self.out.device,), {}, seed, (), self.node.location))
        return self.emit("uniform", seed, shape, self.out.device)

    def write(self, destination: TensorExpr, value: TensorExpr) -> None:
        value = value.to(destination.dtype)
        if value.proxy.storage is destination.proxy.storage:
            value = self.emit("copy", value.proxy, value.shape)
        require(layout.broadcast_shape(value.shape, destination.shape) == destination.shape)
        self.append("copy_", (destination.proxy, value.proxy), None, (destination.proxy,))
        self._unwritten.discard(destination.proxy)

    def apply(self, fn: Rule) -> list[Node]:
        args, kwargs = map_leaves(
            lambda x: TensorExpr(self, x) if isinstance(x, Proxy) else x, (self.node.args, self.node.kwargs)
        )
        try:
            _signature(fn).bind(self, *args, **kwargs)
        except TypeError:  # an overload that the rule does not know
            raise Decline from None
        results = fn(self, *args, **kwargs)
        if self.in_place:
            self.write(args[0], results)
        else:
            for out, term in zip(leaves(self.node.result), leaves(results), strict=True):
                if out is not None and out.numel == 0:
                    self.nodes.append(Node(_EMPTY, out.layout, {"dtype": out.dtype, "device": out.device}, out))
                elif out is not None:
                    require(term is not None)
                    self._define(out, term.to(out.dtype))
        require(not self._unwritten)
        return [self._renaming.node(node) for node in self.nodes]

    def _define(self, out: Proxy, term: TensorExpr) -> None:
        """Give a result the layout that eager gives it."""
        if term.shape != out.shape and term.proxy.numel == out.numel:
            term = term.reshape(out.shape)
        proxy = term.proxy
        fresh = any(n.result is proxy and n.op.kind is not Kind.VIEW for n in self.nodes)
        viewed = any(n.op.kind is Kind.VIEW and n.args[0] is proxy for n in self.nodes)
        if fresh and not viewed and proxy.shape == out.shape and proxy not in self._renaming.values:
            self._renaming.add(proxy, out)
        else:
            require(layout.broadcast_shape(proxy.shape, out.shape) == out.shape)
            self.append("copy", (proxy, out.shape), out)


def rounded(number: Any, dtype: torch.dtype) -> Any:
    """A number as a tensor of `dtype` would hold it."""
    if dtype not in prims.HALVES:
        return number
    require(not isinstance(number, Expression))
    with _torch.without_modes():
        return torch.tensor(float(number), dtype=torch.float32, device="cpu").to(dtype).item()
