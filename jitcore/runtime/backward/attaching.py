"""Adds to a compiled forward, which runs below autograd, the nodes that do what autograd would have done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jitcore import _torch
from jitcore.compiler.fragment import CompiledFragment
from jitcore.ir.trace import Kind, Node, Op, Renaming, Trace
from jitcore.ir.values import Names, Value, storages_of
from jitcore.runtime import rng
from jitcore.runtime.backward.node import AttachBackward, mark_spent
from jitcore.runtime.backward.rerun import inputs_to_copy
from jitcore.runtime.backward.state import BackwardSpec

_COUNT_WRITES = Op("count_writes", _torch.bump_versions, Kind.OPAQUE)
_MARK_SPENT = Op("mark_spent", mark_spent, Kind.OPAQUE)
_COPY_STATE = Op("copy_state", lambda *tensors: [tensor.clone() for tensor in tensors], Kind.OPAQUE)


class AutogradAttacher:
    """Adds autograd's bookkeeping to each compiled fragment of one source trace."""

    def __init__(self, source: Trace, on_overwritten_input: Callable[[], None]) -> None:
        self._source, self._on_overwritten_input = source, on_overwritten_input
        self._generators = rng.generators(source.devices())
        self._written_inputs = storages_of(source.inputs) & source.written()

    def attach(self, compiled: CompiledFragment, nodes: list[Node]) -> tuple[list[Node], Renaming]:
        """Return a fragment's nodes, followed by nodes that bump the versions it wrote and attach its backward.

        In front go the nodes that save what a rerun in eager would need: small inputs, and the states of generators.
        Also return the views that later nodes have to use in place of some outputs.
        """
        fragment, names = compiled.fragment, compiled.stages[-1].names
        if fragment.version_bumped:
            nodes = [*nodes, Node(_COUNT_WRITES, (fragment.version_bumped,), mode=nodes[0].mode if nodes else None)]
        assert self._source.ambient
        mode = self._source.ambient._replace(grad=True, inference=False)
        if fragment.spent:
            nodes = [*nodes, Node(_MARK_SPENT, compiled.renaming(fragment.spent), mode=mode)]
        if not compiled.tape:
            return nodes, Renaming()

        args = [fragment.source.inputs, compiled.renaming(fragment.outputs), list(compiled.stages[-1].saved)]
        kwargs: dict[str, Any] = {"numbers": fragment.symbols} if fragment.symbols else {}
        if save_states := self._save_rng_states(nodes, names):
            nodes = [save_states, *nodes]
            args.append(save_states.result)
        if copied := inputs_to_copy(fragment, self._written_inputs):
            kwargs["copies"] = Value(names.fresh("copies"))
            originals = tuple(fragment.source.inputs[position] for position in copied)
            nodes = [Node(_COPY_STATE, originals, {}, kwargs["copies"]), *nodes]

        spec = BackwardSpec(compiled, copied, self._on_overwritten_input)
        op = Op(names.fresh("attach_backward"), AttachBackward(spec), Kind.OPAQUE)
        bases = compiled.renaming(tuple(compiled.tape.outputs[index] for index in compiled.tape.views))
        views = tuple(replace(base, name=names.fresh(base.name)) for base in bases)
        return [*nodes, Node(op, tuple(args), kwargs, views or None, mode=mode)], Renaming(zip(bases, views))

    def _save_rng_states(self, nodes: list[Node], names: Names) -> Node | None:
        """Return a node that saves the states of the generators that `nodes` draw from, or None if there are none."""
        if not any(node.op.random for node in nodes) or not (generators := rng.drawn_from(nodes, self._generators)):
            return None
        op = Op(names.fresh("rng_state"), partial(rng.save, generators), Kind.OPAQUE)
        return Node(op, (), {}, Value(names.fresh("seeds")))
