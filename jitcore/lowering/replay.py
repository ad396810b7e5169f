"""Runs source nodes on fake tensors, and holds the results to what the recording observed."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection
from typing import Any

import torch

from jitcore import _torch, modes
from jitcore.ir import layout
from jitcore.ir.trace import Node, Renaming, Trace
from jitcore.ir.values import Proxy, Value, map_leaves
from jitcore.lowering.tracer import Tracer, Unlowerable, aten, library_op


def _pairs(pattern: Any, result: Any) -> list[tuple[Proxy, Any]]:
    if isinstance(pattern, tuple):
        if not isinstance(result, (tuple, list)) or len(pattern) != len(result):
            raise Unlowerable("its fake kernel returns something else")
        return [pair for part, item in zip(pattern, result) for pair in _pairs(part, item)]
    return [] if pattern is None else [(pattern, result)]


class Replay:
    def __init__(self, tracer: Tracer, repeated: Collection[Node]) -> None:
        self.tracer = tracer
        self.repeated = repeated  # nodes that also run outside the region, and define their proxies there
        self.fakes: dict[Value, torch.Tensor] = {}
        self.backward_guards: list[Callable[[], Any]] = []
        self.backward_traces: dict[Any, Trace] = {}
        self._sequence: list[int] = []
        self._nodes: list[Node] = []
        self._casts: int | None = None

    def running_backward(self) -> Node | None:
        """The source node whose derivative the autograd engine is at."""
        current = _torch.current_autograd_node()
        return self._nodes[bisect.bisect_right(self._sequence, current._sequence_nr()) - 1] if current else None

    def run(self, nodes: list[Node]) -> None:
        for node in nodes:
            start = len(self.tracer.nodes)
            self._sequence.append(_torch.next_sequence_number())
            self._nodes.append(node)
            try:
                self._lower(node)
            except Unlowerable as error:
                error.node = node
                raise
            except Exception as error:
                raise Unlowerable(f"{type(error).__name__}: {error}", node) from error
            for lowered in self.tracer.nodes[start:]:
                lowered.checkpointed = node.checkpointed

    def _call(self, node: Node) -> Any:
        assert node.mode
        args, kwargs = map_leaves(lambda x: self.fakes[x] if isinstance(x, Value) else x, (node.args, node.kwargs))
        self.tracer.locate = lambda: node.location
        if node.mode.casts is not None and node.mode.casts != self._casts:
            self._casts = node.mode.casts
            torch.clear_autocast_cache()
        grad = node.mode.grad and not node.mode.inference
        caching = node.mode.casts is not None
        with modes.mode(grad=grad, autocast=node.mode.autocast, cache=caching, attention=node.mode.attention):
            if not node.op.bodies:
                return node.op.fn(*args, **kwargs)
            function: Any = node.op.fn
            return function.lowered(lambda *_: self._body(function.forward), args, self._note_backward)

    def _body(self, trace: Trace) -> list[torch.Tensor]:
        for node in trace.nodes:
            self._lower(node)
        return [self.fakes[value] for value in trace.outputs]

    def _note_backward(self, function: Any, trace: Trace, guard: Callable[[], Any]) -> None:
        self.backward_traces.setdefault(function, trace)
        self.backward_guards.append(guard)

    def _lower(self, node: Node) -> None:
        tracer = self.tracer
        start, fakes_start = len(tracer.nodes), len(tracer.fakes)
        pairs = _pairs(node.result, self._call(node))
        corrections = self._corrections(node, pairs, start)
        if corrections:
            if (
                node.op.bodies
                or node.mode
                and node.mode.casts is not None
                or any(n.writes for n in tracer.nodes[start:])
            ):
                raise Unlowerable("its fake kernel gives wrong strides")
            del tracer.nodes[start:]
            tracer.corrections = corrections
            pairs = _pairs(node.result, self._call(node))
            tracer.corrections = {}
            if self._corrections(node, pairs, start):
                raise Unlowerable("its fake kernel gives wrong strides")
        self._adopt(node, pairs, start, fakes_start, verified=not corrections)

    def _corrections(self, node: Node, pairs: list[tuple[Proxy, Any]], start: int) -> dict[tuple[int, int], Any]:
        """The strides to force on ATen results so that they match the observed ones."""
        assert node.observed
        tracer, found = self.tracer, {}
        given = {value.storage for value in node.inputs}
        for seen, fake in pairs:
            got = tracer.proxy_of(fake)
            if not isinstance(got, Proxy) or (got.dtype, got.device, got.shape, got.lazy) != (
                seen.dtype,
                seen.device,
                seen.shape,
                seen.lazy,
            ):
                raise Unlowerable("its fake kernel gives another dtype or shape")
            aliases = seen.storage in given or got.storage in given
            if (aliases and got.storage is not seen.storage) or (got.offset != seen.offset and seen.numel):
                raise Unlowerable("its fake kernel aliases differently")
            if any(fake is self.fakes[value] for value in node.inputs):
                raise Unlowerable("its fake kernel returns its argument")
            if not node.op.bodies and fake.requires_grad != (seen in node.observed.tracked_results):
                raise Unlowerable("it tracks gradients differently on fake tensors")
            if fake.requires_grad and fake.is_leaf and not aliases:
                raise Unlowerable("it makes a leaf", layout_known=True)
            if got.strides != seen.strides:
                index = next((i for i in range(start, len(tracer.nodes)) if got in tracer.nodes[i].outputs), None)
                shared = index is None or any(value.storage is got.storage for value in tracer.nodes[index].inputs)
                if index is None or (shared and not layout.equivalent(seen.shape, seen.strides, got.strides)):
                    raise Unlowerable("its fake kernel gives wrong strides")
                found[index, tracer.nodes[index].outputs.index(got)] = seen.strides
        return found

    def _adopt(self, node: Node, pairs: list[tuple[Proxy, Any]], start: int, fakes_start: int, verified: bool) -> None:
        """Let the ATen nodes define the source node's own proxies."""
        tracer = self.tracer
        self.fakes.update(pairs)
        if node in self.repeated:
            return
        makers = {out: lowered for lowered in tracer.nodes[start:] for out in lowered.outputs}
        renaming = Renaming()
        aliases = []
        for seen, fake in pairs:
            got = tracer.proxy_of(fake)
            if got in makers and got not in renaming.values:
                renaming.add(got, seen)
            else:
                aliases.append((seen, fake))
        observed = {seen.storage for seen, _ in pairs}
        tracer.rename(start, fakes_start, renaming)
        for seen, fake in aliases:
            tracer.nodes.append(
                Node(library_op(aten.detach.default), (tracer.proxy_of(fake),), {}, seen, (), node.location)
            )
            tracer.bind(fake, seen)
        for lowered in tracer.nodes[start:]:
            # The fake kernel and eager agree, which is as good as a check.
            if (
                verified
                and lowered.op.name.startswith("aten.")
                and all(out.storage in observed for out in lowered.outputs)
            ):
                lowered.unverified = False
