"""Turns a trace of primitives into loops, each of which stores one tensor.

Every reduction and every write gets a loop, and so does a pointwise result that has to be in memory or is dear to
compute twice. All other pointwise results are inlined into the loops that use them, and views become index arithmetic.
For `x` of shape [8, 4], `(x.t() + 1).sum(1)` is a single loop:

    for d0 in range(4): out[d0] = sum(load(x, d0 + 4*d1) + 1 for d1 in range(8))

A loop is not yet a kernel. The `fuse` pass merges loops, and a value that passes between two loops of one kernel stays
in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from jitcore.ir import layout, prims
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, below, hint
from jitcore.ir.trace import Kind, Node, Trace, free_values
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel import index as indices
from jitcore.kernel.arithmetic import costly_instructions
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import Scalar, ScalarTable, in_order

# An inlined expression is at most this many primitives deep, and loads at most this many tensors.
_MAX_DEPTH, _MAX_LOADS = 48, 16
# A value that takes a costly primitive is not inlined into a user that would exceed both of these limits.
_RECOMPUTE_LIMIT = 4  # evaluations for each element of the value
_WORTH_A_LAUNCH = 1 << 24  # instructions in all
_STENCIL, _LARGEST_STEP = 4, 16  # a stencil has at least 4 reads, and at most 16 results for each element
_LOOP_KINDS = (Kind.POINTWISE, Kind.REDUCTION, Kind.WRITE)

Coordinates = tuple[Index, ...]  # one index for each dimension of a tensor


class Access(NamedTuple):
    """A load or a store of the element that lies `index` elements after the first one of `tensor`."""

    tensor: Proxy  # never the result of a view primitive
    index: Index  # type: ignore[assignment]  # it hides `tuple.index`
    stores: bool = False


@dataclass(eq=False)
class Loop:
    """A nest of loops over `variables` that computes `body`, reduces it over `reduced` if any, and stores it."""

    node: Node  # the primitive whose result or write is stored
    position: int  # of that node in the trace
    variables: tuple[Variable, ...]  # one for each dimension whose size is not 1, the reduced ones included
    reduced: tuple[Variable, ...]
    body: Scalar
    accesses: list[Access]  # the loads, then the store

    @property
    def loads(self) -> list[Access]:
        return self.accesses[:-1]

    @property
    def store(self) -> Access:
        return self.accesses[-1]

    @property
    def parts(self) -> int:
        """Return how many groups the loop makes of its rows if it is that of `partial_sums`, and otherwise 0."""
        return self.node.args[1] if self.node.op is prims.OPS["partial_sums"] else 0

    @property
    def unreduced(self) -> list[Variable]:
        """Return the variables that the loop does not reduce over. It stores one element for each of their points."""
        return [variable for variable in self.variables if variable not in self.reduced]


class TraceLoops:
    """The loops of one trace, with a record of which values were inlined into them."""

    def __init__(self, trace: Trace) -> None:
        self.position = {node: position for position, node in enumerate(trace.nodes)}
        self.producer = {out: node for node in trace.nodes for out in node.outputs if node.op.kind in prims.KINDS}
        library_inputs = (value for node in trace.nodes if node.op.kind not in prims.KINDS for value in node.inputs)
        # These tensors have to be in memory, because something other than a kernel reads them.
        self.escaping = {self.base(value) for value in (*library_inputs, *trace.results)}
        self.inlined = self._choose_inlined(trace)
        builder = _LoopBuilder(self)
        stored = (node for node in trace.nodes if node.op.kind in _LOOP_KINDS and node.result not in self.inlined)
        self.loops = {node: builder.loop(node) for node in stored}

    def base(self, proxy: Proxy) -> Proxy:
        """Return the tensor that `proxy` is a view of, through any number of view primitives, or else `proxy`."""
        while (node := self.producer.get(proxy)) and node.op.kind is Kind.VIEW:
            proxy = node.args[0]
        return proxy

    def inputs_of(self, loop: Loop) -> tuple[Proxy, ...]:
        """Return the tensors that the primitives of a loop take.

        The loop may never load some of them, such as a piece of a `cat` that is sliced away.
        """
        return free_values(self.nodes_of([loop]))

    def nodes_of(self, loops: list[Loop]) -> list[Node]:
        """Return the primitives that some loops stand for, inlined ones and views included, in the trace's order."""
        found = {loop.node for loop in loops}
        pending = list(found)
        while pending:
            for value in pending.pop().inputs:
                node = self.producer.get(value)
                if node and node not in found and (value in self.inlined or node.op.kind is Kind.VIEW):
                    found.add(node)
                    pending.append(node)
        return sorted(found, key=self.position.__getitem__)

    def _choose_inlined(self, trace: Trace) -> set[Proxy]:
        """Return the pointwise results that get no loop, and are computed again wherever they are used."""
        pointwise = [node for node in trace.nodes if node.op.kind is Kind.POINTWISE]
        users, writes = self._users(), self._write_positions()
        last_evaluation = self._last_evaluations(pointwise, users)
        partly_read = self._partly_read(trace)
        checks_indices: set[Proxy] = set()
        loads: dict[Proxy, set[Proxy]] = {}  # the tensors that the expression of each inlined value loads
        depth: dict[Proxy, int] = {}
        instructions: dict[Proxy, int] = {}  # those of the costly primitives on the longest path to each inlined value
        for node in pointwise:
            out, bases = node.result, [self.base(value) for value in node.inputs]
            read = set().union(*(loads.get(base, {base}) for base in bases))
            level = 1 + max((depth.get(base, 0) for base in bases), default=0)
            if out in self.escaping or out.storage in writes or not layout.is_dense(*out.layout):
                continue
            # Inlining moves the loads to the users, so it must not move them past a write.
            if _written_between(read, writes, self.position[node], last_evaluation[out]):
                continue
            if node.op is prims.OPS["in_range"] or not checks_indices.isdisjoint(bases):
                if out in partly_read:  # every index must be checked, whether or not its result is used
                    continue
                checks_indices.add(out)
            work = _instructions(node, [instructions.get(base, 0) for base in bases])
            if self._is_read_by_a_stencil(out, users[out]):
                continue
            if level <= _MAX_DEPTH and len(read) <= _MAX_LOADS and _cheaper_inlined(node, read, users[out], work):
                loads[out], depth[out], instructions[out] = read, level, work
        return set(loads)

    def _is_read_by_a_stencil(self, value: Proxy, users: list[Node]) -> bool:
        """Return whether a large value is read through so many views that each element would be computed many times."""
        # Each lookup reads at places of its own, whereas the users of one view may share what they read.
        reads = ((user, view) for user in users for view in user.inputs if self.base(view) is value)
        sizes = {user if user.op is prims.OPS["take"] else view: _evaluations(user) for user, view in reads}
        evaluations = sum(sizes.values())
        is_repeated = len(sizes) >= _STENCIL and evaluations > _RECOMPUTE_LIMIT * hint(value.numel)
        is_broadcast = any(size > _LARGEST_STEP * hint(value.numel) for size in sizes.values())
        return is_repeated and not is_broadcast and evaluations > _WORTH_A_LAUNCH

    def _users(self) -> dict[Proxy, list[Node]]:
        """Return the nodes that read each tensor, directly or through views. A view itself is not a user."""
        users: dict[Proxy, list[Node]] = defaultdict(list)
        for node in self.position:
            if node.op.kind is not Kind.VIEW:
                for base in {self.base(value) for value in node.inputs}:
                    users[base].append(node)
        return users

    def _write_positions(self) -> dict[Storage, list[int]]:
        """Return the positions of the nodes that write to each storage."""
        writes: dict[Storage, list[int]] = {}
        for node, position in self.position.items():
            for proxy in node.writes:
                writes.setdefault(proxy.storage, []).append(position)
        return writes

    def _last_evaluations(self, pointwise: list[Node], users: dict[Proxy, list[Node]]) -> dict[Proxy, int]:
        """Return the last position at which each pointwise result would be computed if all of them were inlined."""
        last: dict[Proxy, int] = {}
        for node in reversed(pointwise):
            ends = [
                last.get(user.result, 0) if user.op.kind is Kind.POINTWISE else self.position[user]
                for user in users[node.result]
            ]
            last[node.result] = max([self.position[node], *ends])
        return last

    def _partly_read(self, trace: Trace) -> set[Proxy]:
        """Return the tensors of which some user may read only a part, through a view or a lookup."""
        views = (node.result for node in trace.nodes if node.op.kind is Kind.VIEW)
        sliced = {self.base(view) for view in views if not _shows_every_element(view, self.base(view))}
        return sliced | {self.base(node.args[0]) for node in trace.nodes if node.op is prims.OPS["take"]}


def _written_between(tensors: set[Proxy], writes: dict[Storage, list[int]], start: int, end: int) -> bool:
    """Return whether any of the tensors is written after position `start` and no later than position `end`."""
    return any(start < position <= end for tensor in tensors for position in writes.get(tensor.storage, ()))


def _shows_every_element(view: Proxy, base: Proxy) -> bool:
    """Return whether a view contains every element of the dense tensor `base`."""
    kept = [(size, stride) for size, stride in zip(*view.layout) if stride != 0]
    shape, strides = tuple(size for size, _ in kept), tuple(stride for _, stride in kept)
    return prod(shape) == base.numel and layout.is_dense(shape, strides)


def _instructions(node: Node, of_operands: list[int]) -> int:
    """Return the costly instructions for each element of a node's result. A scalar is computed once in each thread."""
    if hint(node.result.numel) == 1:
        return 0
    return costly_instructions(node) + max(of_operands, default=0)


def _evaluations(user: Node) -> int:
    return hint((user.result or user.args[0]).numel)


def _cheaper_inlined(node: Node, loads: set[Proxy], users: list[Node], instructions: int) -> bool:
    """Return whether it is cheaper to compute a node in each of its users than to give the node a loop.

    Inlined, the node reads `loads` again in every user, and repeats its costly `instructions` for each element of a
    user that broadcasts it. A loop of its own costs nothing if it is later fused with the users, and otherwise costs a
    store and a load for each user.
    """
    out, count = node.result, hint(node.result.numel)
    if count == 1:
        return True
    evaluations = max(map(_evaluations, users), default=0)
    if evaluations > _RECOMPUTE_LIMIT * count and evaluations * instructions > _WORTH_A_LAUNCH:
        return False
    return len(users) < 2 or sum(min(t.nbytes, count * t.dtype.itemsize) for t in loads) <= 2 * out.nbytes


def _loop_shape(node: Node) -> Shape:
    """Return the sizes of the loop of a primitive."""
    if node.op is prims.OPS["put_"]:
        return prims.taken_shape(node.args[0], *node.args[2:])
    return node.result.shape if node.op.kind is Kind.POINTWISE else node.args[0].shape


class _LoopBuilder:
    """Builds loops and their scalar expressions. In each method, `at` is the coordinates of the element wanted."""

    def __init__(self, analysis: TraceLoops) -> None:
        self._analysis = analysis
        self._scalars = ScalarTable()
        self._elements: dict[tuple[Proxy, Coordinates], Scalar] = {}

    def loop(self, node: Node) -> Loop:
        """Return the loop that stores the result of a primitive, or makes its write."""
        name, shape = prims.short_name(node.op), _loop_shape(node)
        variables = tuple(Variable(f"d{dim}", size) for dim, size in enumerate(shape))
        stored_at = at = tuple(map(indices.of, variables))
        reduced_dims = () if node.op.kind is not Kind.REDUCTION else (0,) if name == "partial_sums" else node.args[1]
        if node.op.kind is Kind.POINTWISE:
            body = self._compute(node, at)
        else:
            source = node.args[1] if node.op.kind is Kind.WRITE else node.args[0]
            body = self._operand(source, at, source.dtype)
        if name == "put_":
            _, stored_at = self._looked_up(at, node.args[0], *node.args[2:])
            place = self._scalars.make("index", torch.int64, index=stored_at[node.args[3]])
            body = self._scalars.make("put", body.dtype, (body, place))
        elif name == "partial_sums":
            stored_at = indices.of(Variable("p", node.args[1])), at[1]
        elif name != "cumsum":
            stored_at = tuple(Index() if dim in reduced_dims else index for dim, index in enumerate(at))
        store = self._access(node.result or node.args[0], stored_at)._replace(stores=True)
        loads = [Access(scalar.tensor, scalar.index) for scalar in in_order([body]) if scalar.tensor]
        varying = tuple(variable for variable in variables if variable.size != 1)
        reduced = tuple(variables[dim] for dim in reduced_dims)
        return Loop(node, self._analysis.position[node], varying, reduced, body, [*loads, store])

    def _access(self, proxy: Proxy, at: Coordinates) -> Access:
        """Return the place of one element of `proxy`, as an offset into the tensor that `proxy` is a view of."""
        base = self._analysis.base(proxy)
        return Access(base, indices.combine(at, proxy.strides, proxy.offset - base.offset))

    def _element(self, proxy: Proxy, at: Coordinates) -> Scalar:
        """Return the expression for one element of a tensor: its computation if it is inlined, and otherwise a load."""
        if (proxy, at) not in self._elements:
            inlined = self._analysis.inlined
            if proxy in inlined:
                value = self._compute(self._analysis.producer[proxy], at)
            elif (access := self._access(proxy, at)).tensor in inlined:
                value = self._element(access.tensor, indices.unravel(access.index, *access.tensor.layout))
            else:
                value = self._scalars.make("load", proxy.dtype, (), access.tensor, access.index)
            self._elements[proxy, at] = value
        return self._elements[proxy, at]

    def _operand(self, arg: Any, at: Coordinates, dtype: torch.dtype) -> Scalar:
        """Return the expression for an argument of a primitive. A tensor is broadcast, and a number takes `dtype`."""
        if not isinstance(arg, Proxy):
            return self._scalars.make("constant", prims.compute_dtype(dtype), value=arg)
        trailing = at[len(at) - arg.ndim :]
        return self._element(arg, tuple(Index() if size == 1 else i for size, i in zip(arg.shape, trailing)))

    def _compute(self, node: Node, at: Coordinates) -> Scalar:
        """Return the expression that computes one element of the result of a pointwise primitive."""
        name, dtype, make = prims.short_name(node.op), node.result.dtype, self._scalars.make
        if name == "full":
            return make("constant", dtype, value=node.args[1])
        if name == "iota":
            return make("index", dtype, index=indices.combine(at, node.args[1]))
        if name == "copy":
            return self._operand(node.args[0], at, dtype)
        if name in _INDEXING_PRIMITIVES:
            return _INDEXING_PRIMITIVES[name](self, at, *node.args)
        args = node.args[:1] if name == "cast" else node.args
        # The last tensor has the operands' dtype, even in `where`, whose first one is the condition.
        operand_dtype = [arg for arg in args if isinstance(arg, Proxy)][-1].dtype
        return make(name, dtype, tuple(self._operand(arg, at, operand_dtype) for arg in args))

    def _embed(self, at: Coordinates, x: Proxy, rest: Any, shape: Shape, starts: Shape) -> Scalar:
        """Return an element of `x` where `at` lies in the box that begins at `starts`, and one of `rest` elsewhere."""
        # Coordinates wrap around, so every load is in bounds even where its value is not used.
        inner = tuple(
            i._replace(constant=i.constant + -start % size).floordiv_mod(1, size) if size != full else i
            for i, start, size, full in zip(at, starts, x.shape, shape)
        )
        value, other = self._element(x, inner), self._operand(rest, at, x.dtype)
        for index, start, size in zip(at, starts, x.shape):
            if below(index.largest, start) or below(start + size - 1, index.constant):  # never inside
                value = other
            elif not (below(start - 1, index.constant) and below(index.largest, start + size)):  # not always inside
                test = self._scalars.make("inside", torch.bool, index=index, value=(start, start + size))
                value = self._scalars.make("where", x.dtype, (test, value, other))
        return value

    def _looked_up(self, at: Coordinates, x: Proxy, index: Proxy, dim: int) -> tuple[Scalar, Coordinates]:
        """Return an element of the tensor `index`, and coordinates in `x` that have it in place of the one at `dim`."""
        position = self._operand(index, at, index.dtype)
        return position, (*at[:dim], indices.of(Variable("i", x.shape[dim], position)), *at[dim + 1 :])

    def _take(self, at: Coordinates, x: Proxy, index: Proxy, dim: int) -> Scalar:
        """Return the element of `x` whose coordinate along `dim` is read from the tensor `index`."""
        (position, there), make = self._looked_up(at, x, index, dim), self._scalars.make
        value = self._operand(x, there, x.dtype)
        if position in in_order([value]):
            return value
        # `x` is the same all along `dim`, but the index still has to be computed, since that is what checks it.
        return make("where", x.dtype, (make("eq", torch.bool, (position, position)), value, value))

    def _in_range(self, at: Coordinates, index: Proxy, *limits: Size) -> Scalar:
        """Return an element of `index`, checked against the limits."""
        return self._scalars.make("in_range", index.dtype, (self._operand(index, at, index.dtype),), value=limits)

    def _uniform(self, at: Coordinates, seed: Proxy, offset: Any, shape: Shape, steps: Shape, *rest: Any) -> Scalar:
        """Return a random number that depends only on the seed, the offset and the element's position."""
        make, position = self._scalars.make, indices.combine(at, steps)

        def state(part: Any) -> Scalar:
            is_on_host = isinstance(part, Proxy) and not part.ndim
            return make("seed", torch.int64, (), part) if is_on_host else self._operand(part, (Index(),), torch.int64)

        operands = state(seed), state(offset), make("index", torch.int64, index=position)
        return make("uniform", torch.float32, operands, value=rest[0])


# The pointwise primitives whose elements depend on coordinates or that check indices.
_INDEXING_PRIMITIVES: dict[str, Callable[..., Scalar]] = {
    "embed": _LoopBuilder._embed,
    "take": _LoopBuilder._take,
    "in_range": _LoopBuilder._in_range,
    "uniform": _LoopBuilder._uniform,
}
