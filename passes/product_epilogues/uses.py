"""Where each value of a trace is defined, and which nodes use each storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from jitcore.ir import prims, traits
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of


class Uses:
    """The definitions and uses in one trace. A view primitive is not a use, since it touches no element."""

    def __init__(self, trace: Trace) -> None:
        self.nodes, self.inputs, self.results = trace.nodes, storages_of(trace.inputs), storages_of(trace.results)
        self.position = {node: position for position, node in enumerate(trace.nodes)}
        self.producer = {out: node for node in trace.nodes for out in node.outputs}
        self.users: dict[Storage, list[Node]] = defaultdict(list)
        self.views: dict[Storage, list[Node]] = defaultdict(list)
        for node in trace.nodes:
            for storage in storages_of(node.inputs):
                (self.views if node.op.kind is Kind.VIEW else self.users)[storage].append(node)

    def base(self, value: Proxy) -> Proxy:
        """Return the tensor that `value` is a view of, through any number of view primitives, or else `value`."""
        while (node := self.producer.get(value)) and node.op.kind is Kind.VIEW:
            value = node.args[0]
        return value

    def sole_user(self, value: Proxy) -> Node | None:
        """Return the only node that uses a temporary, or None if there are others or the caller gets it."""
        users = self.users[value.storage]
        return users[0] if len(users) == 1 and value.storage not in self.results else None

    def escapes(self, value: Proxy) -> bool:
        """Return whether a value has to be in memory, because something other than a kernel reads it."""
        by_library = (user.op.kind not in prims.KINDS for user in self.users[value.storage])
        return value.storage in self.results or any(by_library)

    def between(self, first: Node, last: Node) -> list[Node]:
        return self.nodes[self.position[first] + 1 : self.position[last]]

    def is_ready(self, value: Proxy, first: Node, last: Node) -> bool:
        """Return whether a value that `last` reads is already there at `first`, and is not written in between."""
        producer = self.producer.get(self.base(value))
        is_defined = producer is None or self.position[producer] < self.position[first]
        return is_defined and not any(value.storage in storages_of(node.writes) for node in self.between(first, last))

    def can_delay(self, product: Node, last: Node, further: Sequence[Proxy] = ()) -> bool:
        """Return whether a product may run at `last`, and read its own and some `further` operands there.

        Past another library call, it would keep its operands alive for too long.
        """
        operands = storages_of((*product.inputs, *further))
        passed = self.between(product, last)
        return all(node.op.kind in prims.KINDS and operands.isdisjoint(storages_of(node.writes)) for node in passed)

    def is_dead_after(self, value: Proxy, last: Node) -> bool:
        """Return whether a value's memory is the trace's own, and nothing uses it after `last`.

        A custom op may go on using memory that it was given or has handed out, as a collective does.
        """
        users, producer = self.users[value.storage], self.producer.get(self.base(value))
        if producer is None or value.storage in self.inputs or value.storage in self.results or users[-1] is not last:
            return False
        return all(node.op.kind in prims.KINDS or traits.has(node, Trait.ATEN) for node in (producer, *users))
