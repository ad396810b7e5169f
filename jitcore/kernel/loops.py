"""A trace as loops. Only some values get a loop; the rest are inlined, views included, into those that use them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from jitcore.ir import layout, prims
from jitcore.ir.sizes import below, hint
from jitcore.ir.trace import Kind, Node, Trace, free_values
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel import index as indices
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import Scalar, Scalars, in_order

_MAX_DEPTH, _MAX_LOADS = 48, 16
_RECOMPUTE_LIMIT = 4  # how often a transcendental may be evaluated for each of its results
_WORTH_A_LAUNCH = 1 << 20  # evaluations
_COSTLY = frozenset(prims.TRANSCENDENTAL) - {"rsqrt"}

Coordinates = tuple[Index, ...]


class Access(NamedTuple):
    tensor: Proxy  # never a view
    index: Index  # type: ignore[assignment]
    stores: bool = False


@dataclass(eq=False)
class Loop:
    """For each point of `variables`: store `body`, after reducing it over `reduced` if there are any."""

    node: Node
    position: int
    variables: tuple[Variable, ...]
    reduced: tuple[Variable, ...]
    body: Scalar
    accesses: list[Access]  # the loads, then the store


class LoopNest:
    def __init__(self, trace: Trace) -> None:
        self.position = {node: position for position, node in enumerate(trace.nodes)}
        self.maker = {out: node for node in trace.nodes for out in node.outputs if node.op.kind in prims.KINDS}
        outside = (value for node in trace.nodes if node.op.kind not in prims.KINDS for value in node.inputs)
        self.escaping = {self.base(value) for value in (*outside, *trace.results)}
        self.inlined = self._choose_inlined(trace)
        self._scalars = Scalars()
        self._values: dict[tuple[Proxy, Coordinates], Scalar] = {}
        own_loop = (Kind.POINTWISE, Kind.REDUCTION, Kind.WRITE)
        self.loops = {n: self._loop(n) for n in trace.nodes if n.op.kind in own_loop and n.result not in self.inlined}

    def base(self, proxy: Proxy) -> Proxy:
        while (node := self.maker.get(proxy)) and node.op.kind is Kind.VIEW:
            proxy = node.args[0]
        return proxy

    def _choose_inlined(self, trace: Trace) -> set[Proxy]:
        users: dict[Proxy, list[Node]] = defaultdict(list)
        writes: dict[Storage, list[int]] = defaultdict(list)
        for node, position in self.position.items():
            for base in {self.base(value) for value in node.inputs} if node.op.kind is not Kind.VIEW else ():
                users[base].append(node)
            for proxy in node.writes:
                writes[proxy.storage].append(position)
        # The last moment at which an inlined value could be evaluated.
        horizon: dict[Proxy, int] = {}
        pointwise = [node for node in trace.nodes if node.op.kind is Kind.POINTWISE]
        for node in reversed(pointwise):
            ends = [
                horizon.get(u.result, 0) if u.op.kind is Kind.POINTWISE else self.position[u]
                for u in users[node.result]
            ]
            horizon[node.result] = max([self.position[node], *ends])
        views = (node.result for node in trace.nodes if node.op.kind is Kind.VIEW)
        partly_read = {self.base(view) for view in views if not _covers(view, self.base(view))}
        partly_read.update(self.base(node.args[0]) for node in pointwise if node.op is prims.OPS["take"])
        validating: set[Proxy] = set()
        loads: dict[Proxy, set[Proxy]] = {}
        depth: dict[Proxy, int] = {}
        for node in pointwise:
            out, bases = node.result, [self.base(value) for value in node.inputs]
            read = set().union(*(loads.get(base, {base}) for base in bases))
            level = 1 + max((depth.get(base, 0) for base in bases), default=0)
            start, end = self.position[node], horizon[out]
            overwritten = any(start < at <= end for tensor in read for at in writes.get(tensor.storage, ()))
            if out in self.escaping or out.storage in writes or overwritten or not layout.is_dense(*out.layout):
                continue
            if node.op is prims.OPS["in_range"] or not validating.isdisjoint(bases):
                if out in partly_read:  # every index must be checked, whether or not its result is used
                    continue
                validating.add(out)
            if level <= _MAX_DEPTH and len(read) <= _MAX_LOADS and _cheaper_inlined(node, read, users[out]):
                loads[out], depth[out] = read, level
        return set(loads)

    def _offset(self, proxy: Proxy, at: Coordinates) -> Access:
        base = self.base(proxy)
        return Access(base, indices.combine(at, proxy.strides, proxy.offset - base.offset))

    def _value(self, proxy: Proxy, at: Coordinates) -> Scalar:
        if (proxy, at) not in self._values:
            if proxy in self.inlined:
                value = self._compute(self.maker[proxy], at)
            elif (access := self._offset(proxy, at)).tensor in self.inlined:
                value = self._value(access.tensor, indices.unravel(access.index, *access.tensor.layout))
            else:
                value = self._scalars.make("load", proxy.dtype, (), access.tensor, access.index)
            self._values[proxy, at] = value
        return self._values[proxy, at]

    def _operand(self, arg: Any, at: Coordinates, dtype: torch.dtype) -> Scalar:
        if not isinstance(arg, Proxy):
            return self._scalars.make("constant", prims.compute_dtype(dtype), value=arg)
        own = at[len(at) - arg.ndim :]
        return self._value(arg, tuple(Index() if size == 1 else i for size, i in zip(arg.shape, own)))

    def _compute(self, node: Node, at: Coordinates) -> Scalar:
        name, dtype, make = prims.short_name(node.op), node.result.dtype, self._scalars.make
        if name == "full":
            return make("constant", dtype, value=node.args[1])
        if name == "iota":
            return make("index", dtype, index=indices.combine(at, node.args[1]))
        if name == "copy":
            return self._operand(node.args[0], at, dtype)
        if name in _MOVERS:
            return _MOVERS[name](self, at, *node.args)
        args = node.args[:1] if name == "cast" else node.args
        shared = [arg for arg in args if isinstance(arg, Proxy)][-1].dtype
        return make(name, dtype, tuple(self._operand(arg, at, shared) for arg in args))

    def _embed(self, at: Coordinates, x: Proxy, rest: Any, shape: Any, starts: Any) -> Scalar:
        # Coordinates wrap around, so every load is in bounds even where its value is not used.
        own = tuple(
            i._replace(constant=i.constant + -start % size).digit(1, size) if size != full else i
            for i, start, size, full in zip(at, starts, x.shape, shape)
        )
        value, other = self._value(x, own), self._operand(rest, at, x.dtype)
        for index, start, size in zip(at, starts, x.shape):
            if below(index.largest, start) or below(start + size - 1, index.constant):
                value = other
            elif not (below(start - 1, index.constant) and below(index.largest, start + size)):
                test = self._scalars.make("inside", torch.bool, index=index, value=(start, start + size))
                value = self._scalars.make("where", x.dtype, (test, value, other))
        return value

    def _take(self, at: Coordinates, x: Proxy, index: Proxy, dim: int) -> Scalar:
        position, make = self._operand(index, at, index.dtype), self._scalars.make
        chosen = indices.of(Variable("i", x.shape[dim], position))
        value = self._operand(x, (*at[:dim], chosen, *at[dim + 1 :]), x.dtype)
        if position in in_order([value]):
            return value
        # All rows are alike, but the index still has to be computed, since that is what checks it.
        return make("where", x.dtype, (make("eq", torch.bool, (position, position)), value, value))

    def _in_range(self, at: Coordinates, index: Proxy, *limits: int) -> Scalar:
        return self._scalars.make("in_range", index.dtype, (self._operand(index, at, index.dtype),), value=limits)

    def _uniform(self, at: Coordinates, seed: Proxy, shape: Any, device: Any) -> Scalar:
        make, position = self._scalars.make, indices.combine(at, layout.contiguous_strides(shape))
        key = self._value(seed, (Index(),)) if seed.ndim else make("seed", seed.dtype, (), seed)
        return make("uniform", torch.float32, (key, make("index", torch.int64, index=position)))

    def _loop(self, node: Node) -> Loop:
        kind = node.op.kind
        shape = node.result.shape if kind is Kind.POINTWISE else node.args[0].shape
        variables = tuple(Variable(f"d{dim}", size) for dim, size in enumerate(shape))
        at = tuple(map(indices.of, variables))
        dims = node.args[1] if kind is Kind.REDUCTION else ()
        if kind is Kind.POINTWISE:
            body = self._compute(node, at)
        else:
            source = node.args[kind is Kind.WRITE]
            body = self._operand(source, at, source.dtype)
        target = self._offset(node.result or node.args[0], tuple(Index() if d in dims else i for d, i in enumerate(at)))
        loads = [Access(scalar.tensor, scalar.index) for scalar in in_order([body]) if scalar.tensor]
        kept = tuple(variable for variable in variables if variable.size != 1)
        return Loop(
            node,
            self.position[node],
            kept,
            tuple(variables[d] for d in dims),
            body,
            [*loads, target._replace(stores=True)],
        )

    def inputs_of(self, loop: Loop) -> tuple[Proxy, ...]:
        """What its primitives take. It may never load some of them, such as a piece of a `cat` that is sliced away."""
        return free_values(self.nodes_of([loop]))

    def nodes_of(self, loops: list[Loop]) -> list[Node]:
        """The primitives that some loops stand for, in the trace's order."""
        found = {loop.node for loop in loops}
        pending = list(found)
        while pending:
            for value in pending.pop().inputs:
                node = self.maker.get(value)
                if node and node not in found and (value in self.inlined or node.op.kind is Kind.VIEW):
                    found.add(node)
                    pending.append(node)
        return sorted(found, key=self.position.__getitem__)


_MOVERS: dict[str, Callable[..., Scalar]] = {
    "embed": LoopNest._embed,
    "take": LoopNest._take,
    "in_range": LoopNest._in_range,
    "uniform": LoopNest._uniform,
}


def _covers(view: Proxy, base: Proxy) -> bool:
    """Whether a view shows every element of a dense tensor."""
    kept = [(size, stride) for size, stride in zip(*view.layout) if stride != 0]
    shape, strides = tuple(size for size, _ in kept), tuple(stride for _, stride in kept)
    return prod(shape) == base.numel and layout.is_dense(shape, strides)


def _cheaper_inlined(node: Node, loads: set[Proxy], users: list[Node]) -> bool:
    """A loop of its own costs nothing if it ends up in its users' kernel, and else a store and loads."""
    out, count = node.result, hint(node.result.numel)
    if count == 1:
        return True
    costly = prims.short_name(node.op) in _COSTLY
    if costly and any(
        hint((u.result or u.args[0]).numel) > max(_RECOMPUTE_LIMIT * count, _WORTH_A_LAUNCH) for u in users
    ):
        return False
    return len(users) < 2 or sum(min(t.nbytes, count * t.dtype.itemsize) for t in loads) <= 2 * out.nbytes
