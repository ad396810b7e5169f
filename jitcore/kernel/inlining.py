"""Decides which values get no loop of their own, and are computed again wherever they are used.

Most pointwise results are inlined. Matrix products with few rows add three rules:

- A product is inlined if a single loop uses it, which is then its *epilogue*. Where a value that follows from a product
  has several users, it is stored, so that the weights are read only once.
- What only the left operands of products use is their *prologue*. It is small beside the weights, so each program
  computes it for itself. That includes reductions along the dimension that the product sums over, as in a norm.
- What can be an epilogue is not made a prologue, since an epilogue is computed only once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from math import prod

from jitcore.ir import layout, prims
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel.arithmetic import costly_instructions
from jitcore.kernel.scalars import REDUCTIONS

# An inlined expression is at most this many primitives deep, and loads at most this many tensors.
_MAX_DEPTH, _MAX_LOADS = 48, 16
# A value that takes a costly primitive is not inlined into a user that would exceed both of these limits.
_RECOMPUTE_LIMIT = 4  # evaluations for each element of the value
_WORTH_A_LAUNCH = 1 << 24  # instructions in all
_STENCIL, _LARGEST_STEP = 4, 16  # a stencil has at least 4 reads, and at most 16 results for each element
_COLUMNS_OF_A_PROGRAM = 16  # about how many columns of a product share one evaluation of its prologue


class DataFlow:
    """Which primitive of a trace defines each tensor, and which nodes read and write it."""

    def __init__(self, trace: Trace) -> None:
        self.nodes = trace.nodes
        self.position = {node: position for position, node in enumerate(trace.nodes)}
        self.producer = {out: node for node in trace.nodes for out in node.outputs if node.op.kind in prims.KINDS}
        library_inputs = (value for node in trace.nodes if node.op.kind not in prims.KINDS for value in node.inputs)
        # These tensors have to be in memory, because something other than a kernel reads them.
        self.escaping = {self.base(value) for value in (*library_inputs, *trace.results)}
        # The nodes that read each tensor, directly or through views. A view itself is not a user.
        self.users: dict[Proxy, list[Node]] = defaultdict(list)
        self.writes: dict[Storage, list[int]] = {}  # the positions of the nodes that write to each storage
        for position, node in enumerate(trace.nodes):
            for base in {self.base(value) for value in node.inputs if node.op.kind is not Kind.VIEW}:
                self.users[base].append(node)
            for proxy in node.writes:
                self.writes.setdefault(proxy.storage, []).append(position)

    def base(self, proxy: Proxy) -> Proxy:
        """Return the tensor that `proxy` is a view of, through any number of view primitives, or else `proxy`."""
        while (node := self.producer.get(proxy)) and node.op.kind is Kind.VIEW:
            proxy = node.args[0]
        return proxy


def choose_inlined(flow: DataFlow, stored: Collection[Proxy]) -> set[Proxy]:
    """Return the values that get no loop. Those in `stored` are never among them."""
    if not any(node.op.kind is Kind.PRODUCT for node in flow.nodes):
        return _inlinable(flow, stored, {}, ())
    epilogues = _epilogues(flow)
    prologues = _prologues(flow, epilogues)
    # The ends of epilogues are found first. Otherwise the limits on an expression's size would cut it at other places.
    candidates = {node.result for node in flow.nodes if _is_candidate(node, prologues)}
    possible = {value for value in candidates if value not in stored and not _needs_memory(flow, value)}
    ends = (candidates - _without_repeated_products(flow, possible, epilogues)) & epilogues
    return _without_repeated_products(flow, _inlinable(flow, {*stored, *ends}, prologues, epilogues), epilogues)


def _without_repeated_products(flow: DataFlow, candidates: set[Proxy], epilogues: Collection[Proxy]) -> set[Proxy]:
    """Return the candidates less the epilogues that several loops use, and the reductions that lead to no product."""
    inlined = set(candidates)
    ends: dict[Proxy, set[Node]] = {}  # the loops, products and reductions in which each inlined value is computed
    for node in (node for node in reversed(flow.nodes) if node.outputs[:1] and node.outputs[0] in inlined):
        out, found = node.result, set[Node]()
        for user in flow.users[out]:
            found |= ends[user.result] if user.op.kind is Kind.POINTWISE and user.result in inlined else {user}
        if node.op.kind is Kind.REDUCTION:
            may_inline = all(_is_in_a_product(end, inlined) for end in found)
        else:
            is_in_one_loop = len(found) == 1 and all(end.op.kind in (Kind.POINTWISE, Kind.WRITE) for end in found)
            may_inline = is_in_one_loop or out not in epilogues or _is_better_redone(node)
        if may_inline:
            ends[out] = found
        else:
            inlined.remove(out)
    return inlined


def _is_in_a_product(node: Node, inlined: Collection[Proxy]) -> bool:
    return node.op.kind is Kind.PRODUCT or (node.op.kind is Kind.REDUCTION and node.result in inlined)


def _is_better_redone(node: Node) -> bool:
    """Return whether a primitive is a widening cast or a square, with which a norm starts from a stored value."""
    if node.op is prims.OPS["cast"]:
        return node.result.dtype.itemsize > node.args[0].dtype.itemsize
    return node.op is prims.OPS["mul"] and node.args[0] is node.args[1]


def _epilogues(flow: DataFlow) -> set[Proxy]:
    """Return the products, and the values that follow element by element from the last product that they depend on."""
    last: dict[Proxy, tuple[int, bool]] = {}  # the position of that product, and whether more than that lies between
    for position, node in enumerate(flow.nodes):
        if node.op.kind is Kind.PRODUCT:
            last[node.result] = position, False
        elif node.op.kind in (Kind.POINTWISE, Kind.REDUCTION):
            is_reduction, count = node.op.kind is Kind.REDUCTION, hint(node.result.numel)
            bases = (base for base in map(flow.base, node.inputs) if base in last)
            # A piece of a `cat` may be half as large as the result.
            if found := [(last[b][0], last[b][1] or is_reduction or count > 2 * hint(b.numel)) for b in bases]:
                last[node.result] = max(found)
    return {value for value, (_, is_interrupted) in last.items() if not is_interrupted}


def _prologues(flow: DataFlow, epilogues: Collection[Proxy]) -> dict[Proxy, set[Node]]:
    """Return the values that are used only to compute the left operands of products, each with those products."""
    found: dict[Proxy, set[Node]] = {}

    def products_through(user: Node, value: Proxy) -> set[Node] | None:
        if user.op.kind is not Kind.PRODUCT:
            return found.get(user.result) if user.op.kind in (Kind.POINTWISE, Kind.REDUCTION) else None
        return None if any(arg is not None and flow.base(arg) is value for arg in user.args[1:]) else {user}

    for node in (node for node in reversed(flow.nodes) if node.op.kind in (Kind.POINTWISE, Kind.REDUCTION)):
        out = node.result
        reached = [products_through(user, out) for user in flow.users[out]]
        if out in flow.escaping or not reached or None in reached or (out in epilogues and not _is_better_redone(node)):
            continue
        products = {product for group in reached for product in group or ()}
        if node.op.kind is Kind.POINTWISE or all(_reduces_like(node, product) for product in products):
            found[out] = products
    return found


def _reduces_like(reduction: Node, product: Node) -> bool:
    """Return whether a reduction combines as many terms as a product does, so that the two can share a variable."""
    if prims.short_name(reduction.op) not in REDUCTIONS:
        return False
    operand, dims = reduction.args
    return prod(operand.shape[dim] for dim in dims) == product.args[0].shape[-1]


def _is_candidate(node: Node, prologues: Collection[Proxy]) -> bool:
    kind = node.op.kind
    return kind in (Kind.POINTWISE, Kind.PRODUCT) or (kind is Kind.REDUCTION and node.result in prologues)


def _needs_memory(flow: DataFlow, value: Proxy) -> bool:
    return value in flow.escaping or value.storage in flow.writes or not layout.is_dense(*value.layout)


def _inlinable(
    flow: DataFlow, stored: Collection[Proxy], prologues: dict[Proxy, set[Node]], epilogues: Collection[Proxy]
) -> set[Proxy]:
    """Return the values that can be inlined without changing a result, and that are cheap enough to compute again."""
    candidates = [node for node in flow.nodes if _is_candidate(node, prologues) and node.result not in stored]
    last_evaluation, partly_read = _last_evaluations(flow, candidates), _partly_read(flow)
    checks_indices: set[Proxy] = set()
    loads: dict[Proxy, set[Proxy]] = {}  # the tensors that the expression of each inlined value loads
    depth: dict[Proxy, int] = {}
    instructions: dict[Proxy, int] = {}  # those of the costly primitives on the longest path to each inlined value
    for node in candidates:
        out, bases = node.result, [flow.base(value) for value in node.inputs]
        read = set().union(*(loads.get(base, {base}) for base in bases))
        level = 1 + max((depth.get(base, 0) for base in bases), default=0)
        if _needs_memory(flow, out):
            continue
        # Inlining moves the loads to the users, so it must not move them past a write.
        if _written_between(read, flow.writes, flow.position[node], last_evaluation[out]):
            continue
        if node.op is prims.OPS["in_range"] or not checks_indices.isdisjoint(bases):
            if out in partly_read:  # every index must be checked, whether or not its result is used
                continue
            checks_indices.add(out)
        work = _instructions(node, [instructions.get(base, 0) for base in bases])
        is_cheap = out in epilogues or _is_cheaper(flow, node, read, work, prologues.get(out))
        if level <= _MAX_DEPTH and len(read) <= _MAX_LOADS and is_cheap:
            loads[out], depth[out], instructions[out] = read, level, work
    return set(loads)


def _is_cheaper(flow: DataFlow, node: Node, loads: set[Proxy], instructions: int, products: set[Node] | None) -> bool:
    """Return whether it is cheaper to compute a node in each of its users than to give the node a loop.

    Inlined, the node reads `loads` again in every user, and repeats its costly `instructions` for each element of a
    user that broadcasts it. A loop of its own costs nothing if it is later fused with the users, and otherwise costs a
    store and a load for each user. `products` are those whose prologue the node is part of.
    """
    out, count, users = node.result, hint(node.result.numel), flow.users[node.result]
    if products:
        programs = sum(hint(product.result.shape[-1]) for product in products) // _COLUMNS_OF_A_PROGRAM
        return count * programs * costly_instructions(node) <= _WORTH_A_LAUNCH
    if _is_read_by_a_stencil(flow, out):
        return False
    if count == 1:
        return True
    evaluations = max(map(_evaluations, users), default=0)
    if evaluations > _RECOMPUTE_LIMIT * count and evaluations * instructions > _WORTH_A_LAUNCH:
        return False
    return len(users) < 2 or sum(min(t.nbytes, count * t.dtype.itemsize) for t in loads) <= 2 * out.nbytes


def _is_read_by_a_stencil(flow: DataFlow, value: Proxy) -> bool:
    """Return whether a large value is read through so many views that each element would be computed many times."""
    # Each lookup reads at places of its own, whereas the users of one view may share what they read.
    reads = ((user, view) for user in flow.users[value] for view in user.inputs if flow.base(view) is value)
    sizes = {user if user.op is prims.OPS["take"] else view: _evaluations(user) for user, view in reads}
    evaluations = sum(sizes.values())
    is_repeated = len(sizes) >= _STENCIL and evaluations > _RECOMPUTE_LIMIT * hint(value.numel)
    is_broadcast = any(size > _LARGEST_STEP * hint(value.numel) for size in sizes.values())
    return is_repeated and not is_broadcast and evaluations > _WORTH_A_LAUNCH


def _last_evaluations(flow: DataFlow, candidates: list[Node]) -> dict[Proxy, int]:
    """Return the last position at which each candidate's result would be computed if all of them were inlined."""
    last: dict[Node, int] = {}
    for node in reversed(candidates):
        ends = (last.get(user) or flow.position[user] for user in flow.users[node.result])
        last[node] = max([flow.position[node], *ends])
    return {node.result: position for node, position in last.items()}


def _partly_read(flow: DataFlow) -> set[Proxy]:
    """Return the tensors of which some user may read only a part, through a view or a lookup."""
    views = (node.result for node in flow.nodes if node.op.kind is Kind.VIEW)
    sliced = {flow.base(view) for view in views if not _shows_every_element(view, flow.base(view))}
    return sliced | {flow.base(node.args[0]) for node in flow.nodes if node.op is prims.OPS["take"]}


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
    if hint(node.result.numel) == 1 or node.op.kind is not Kind.POINTWISE:
        return 0
    return costly_instructions(node) + max(of_operands, default=0)


def _evaluations(user: Node) -> int:
    return hint((user.result or user.args[0]).numel)
