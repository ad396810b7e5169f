"""Adds to a compiled forward the nodes that do what autograd would have done around its ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from jitcore import _torch
from jitcore.compiler.fragment import CompiledFragment
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.values import Value, storages_of
from jitcore.runtime import rng
from jitcore.runtime.backward.node import AttachBackward
from jitcore.runtime.backward.rerun import worth_copying

_COUNT_WRITES = Op("count_writes", _torch.bump_versions, Kind.OPAQUE)
_COPY_STATE = Op("copy_state", lambda *tensors: [tensor.clone() for tensor in tensors], Kind.OPAQUE)


class Bookkeeper:
    """Counts the writes of each compiled fragment of one source trace, and attaches its backward."""

    def __init__(self, source: Trace, on_overwritten_input: Callable[[], None]) -> None:
        self.source, self._on_overwritten_input = source, on_overwritten_input
        self.generators = rng.generators(source.devices())
        self._state = storages_of(source.inputs) & source.written()

    def attach(self, compiled: CompiledFragment, nodes: list[Node]) -> list[Node]:
        """A fragment's nodes, with the bookkeeping that autograd would have done."""
        fragment, trace, names = compiled.fragment, compiled.stages[-1], self.source.names
        if fragment.counted:
            nodes.append(Node(_COUNT_WRITES, (fragment.counted,), mode=nodes[0].mode if nodes else None))
        if not compiled.tape:
            return nodes
        seeds: tuple[Value, ...] = ()
        if any(node.op.random for node in nodes) and (generators := rng.drawn_from(nodes, self.generators)):
            seeds = (Value(names.fresh("seeds")),)
            nodes.insert(
                0, Node(Op(names.fresh("rng_state"), partial(rng.save, generators), Kind.OPAQUE), (), {}, seeds[0])
            )
        options: dict[str, Any] = {"numbers": fragment.symbols} if fragment.symbols else {}
        if copied := worth_copying(fragment, self._state):
            options["copies"] = Value(names.fresh("copies"))
            originals = tuple(fragment.source.inputs[position] for position in copied)
            nodes.insert(0, Node(_COPY_STATE, originals, {}, options["copies"]))
        op = Op(
            names.fresh("attach_backward"), AttachBackward(compiled, copied, self._on_overwritten_input), Kind.OPAQUE
        )
        assert self.source.ambient
        mode = self.source.ambient._replace(grad=True, inference=False)
        args = (fragment.source.inputs, compiled.renaming(fragment.outputs), list(trace.saved), *seeds)
        return [*nodes, Node(op, args, options, mode=mode)]
