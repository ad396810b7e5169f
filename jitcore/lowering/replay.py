"""Runs source nodes on fake tensors, and holds the results to what the recording observed."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from jitcore import _torch
from jitcore.fake_tracing.tracer import Specialized, Tracer, Unlowerable, aten, library_op, symbolic_strides
from jitcore.ir import layout, modes, traits, wrapping
from jitcore.ir.layout import Layout
from jitcore.ir.sizes import hint, hints
from jitcore.ir.trace import Kind, Node, Renaming, Trace, symbols_in
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, Value, map_leaves, storages_of
from jitcore.logs import Progress
from jitcore.lowering.indexing import KEEPING_SYMBOLS
from jitcore.lowering.numbers import Numbers
from jitcore.lowering.wrappers import members

_REASONS = {
    "DynamicOutputShapeException": "the sizes of its results depend on values",
    "DataDependentOutputException": "it reads a tensor's value",
}


def _pairs(pattern: Any, result: Any) -> list[tuple[Proxy, Any]]:
    if isinstance(pattern, tuple):
        if not isinstance(result, (tuple, list)) or len(pattern) != len(result):
            raise Unlowerable("its fake kernel returns something else")
        return [pair for part, item in zip(pattern, result) for pair in _pairs(part, item)]
    return [] if pattern is None else [(pattern, result)]


def _with_members(pairs: list[tuple[Proxy, Any]]) -> list[tuple[Proxy, Any]]:
    found = [members(seen, fake) for seen, fake in pairs]
    if None in found:
        raise Unlowerable("it wraps its results differently on fake tensors")
    return [pair for family in found for pair in family or ()]


def _facts(proxy: Proxy) -> tuple[Any, ...]:
    return proxy.dtype, proxy.device, hints(proxy.shape), proxy.lazy


class Replay:
    def __init__(self, tracer: Tracer, numbers: Numbers, repeated: Collection[Node]) -> None:
        self.tracer, self.numbers = tracer, numbers
        self.repeated = repeated  # nodes that also run outside the fragment, and define their proxies there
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
        progress = Progress("lowering", len(nodes))
        for done, node in enumerate(nodes):
            progress(done)
            start = len(self.tracer.nodes)
            self._sequence.append(_torch.next_sequence_number())
            self._nodes.append(node)
            try:
                self._lower(node)
            except Unlowerable as error:
                error.node = node
                raise
            except Exception as error:
                reason = _REASONS.get(type(error).__name__, f"{type(error).__name__}: {error}")
                raise Unlowerable(reason, node) from error
            for lowered in self.tracer.nodes[start:]:
                lowered.checkpointed = node.checkpointed
            self.blame(node)

    def blame(self, node: Node) -> None:
        """Put the latest guards down to a node. One with a list of results has to fix their number."""
        if self.tracer.symbols.collect(node.location) and not traits.has(node, Trait.RETURNS_LIST):
            raise Specialized(node)

    def stand_in(self, proxy: Proxy) -> torch.Tensor:
        return self.tracer.placeholder(proxy)

    def infer(self, node: Node) -> dict[Proxy, Layout]:
        """The layouts of an opaque node's results, or nothing if fake tensors do not tell."""
        assert node.mode
        self.fakes = {value: self.stand_in(value) for value in node.inputs if isinstance(value, Proxy)}
        found = {}
        with contextlib.suppress(Exception), self.tracer.active():
            pairs = _pairs(node.result, self._call(replace(node, mode=node.mode._replace(grad=False))))
            for seen, fake in _with_members([pair for pair in pairs if isinstance(pair[0], Proxy)]):
                if hints((got := self.tracer.geometry(fake))[0]) == hints(seen.shape):
                    found[seen] = got[0], symbolic_strides(got[0], hints(seen.strides), got[1])
        self.tracer.symbols.collect(node.location)
        return found

    def _fake(self, leaf: Any) -> Any:
        if isinstance(leaf, Proxy):
            return self.fakes[leaf]
        if type(leaf) is Value and type(leaf := self.numbers.resolve(leaf)) is Value:
            raise Unlowerable("it takes an object that is only known at run time")
        return self.tracer.symbols.to_torch(leaf)

    def _call(self, node: Node) -> Any:
        assert node.mode
        args, kwargs = map_leaves(self._fake, (node.args, node.kwargs))
        self.tracer.locate = lambda: node.location
        if node.mode.casts is not None and node.mode.casts != self._casts:
            self._casts = node.mode.casts
            torch.clear_autocast_cache()
        grad = node.mode.grad and not node.mode.inference
        caching = node.mode.casts is not None
        with modes.mode(grad=grad, autocast=node.mode.autocast, cache=caching, attention=node.mode.attention):
            if not node.op.bodies:
                return (KEEPING_SYMBOLS.get(node.op.fn, node.op.fn) if self.tracer.symbols else node.op.fn)(
                    *args, **kwargs
                )
            function: Any = node.op.fn
            return function.lowered(lambda *_: self._body(function.forward), args, self._note_backward)

    def _body(self, trace: Trace) -> list[torch.Tensor]:
        for node in trace.nodes:
            self._lower(node)
        return [self._fake(value) for value in trace.outputs]

    def _note_backward(self, function: Any, trace: Trace, guard: Callable[[], Any]) -> None:
        self.backward_traces.setdefault(function, trace)
        self.backward_guards.append(guard)

    def _lower(self, node: Node) -> None:
        tracer = self.tracer
        if node.op.kind is Kind.NUMBER:
            self.numbers.evaluate(node, self.stand_in)
            return
        start, fakes_start = len(tracer.nodes), len(tracer.fakes)
        tracer.has_dtensors |= bool(node.observed and node.observed.communicates)
        pairs = self._results(node)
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
            pairs = self._results(node)
            tracer.corrections = {}
            if self._corrections(node, pairs, start):
                raise Unlowerable("its fake kernel gives wrong strides")
        self._adopt(node, pairs, start, fakes_start, verified=not corrections)

    @contextlib.contextmanager
    def _counting_writes(self, node: Node) -> Iterator[None]:
        """Views learn of a write from the version, which fake kernels such as the `_foreach_` ones leave alone."""
        counted = node.observed.counted if node.observed else ()
        fakes = [self.fakes[proxy] for proxy in counted if proxy in self.fakes]
        before = [*map(_torch.version, fakes)]
        yield
        _torch.bump_versions([fake for fake, version in zip(fakes, before) if _torch.version(fake) == version])

    def _results(self, node: Node) -> list[tuple[Proxy, Any]]:
        wrappers = [self.fakes[value] for value in node.inputs if isinstance(value, Proxy) and value.wrapping]
        before = [*map(wrapping.state, wrappers)]
        with self._counting_writes(node):
            pairs = _pairs(node.result, self._call(node))
        if before != [*map(wrapping.state, wrappers)]:
            raise Unlowerable("it changes a wrapper in place")
        numbers: dict[Value, Any] = {
            seen: self.tracer.symbols.from_torch(got) for seen, got in pairs if not isinstance(seen, Proxy)
        }
        self.numbers.values.update(numbers)
        return _with_members([(seen, fake) for seen, fake in pairs if seen not in numbers])

    def _corrections(self, node: Node, pairs: list[tuple[Proxy, Any]], start: int) -> dict[tuple[int, int], Any]:
        """The strides to force on ATen results so that they match the observed ones."""
        tracer, found = self.tracer, {}
        given = storages_of(node.inputs)
        for seen, fake in pairs:
            if seen in node.outputs:
                self._check_history(node, seen, fake, given)
            if seen.wrapping:
                if map_leaves(hint, tracer.geometry(fake)[:2]) != map_leaves(hint, seen.layout):
                    raise Unlowerable("its fake kernel lays out a wrapper differently")
                continue
            got = tracer.proxy_of(fake)
            if not isinstance(got, Proxy) or _facts(got) != _facts(seen):
                raise Unlowerable("its fake kernel gives another dtype or shape")
            aliases = seen.storage in given or got.storage in given
            if (aliases and got.storage is not seen.storage) or (
                hint(got.offset) != hint(seen.offset) and seen.numel != 0
            ):
                raise Unlowerable("its fake kernel aliases differently")
            if (guessed := hints(got.strides)) != (strides := hints(seen.strides)):
                index = next((i for i in range(start, len(tracer.nodes)) if got in tracer.nodes[i].outputs), None)
                shared = index is None or any(value.storage is got.storage for value in tracer.nodes[index].inputs)
                if index is None or (shared and not layout.equivalent(hints(seen.shape), strides, guessed)):
                    raise Unlowerable("its fake kernel gives wrong strides")
                found[index, tracer.nodes[index].outputs.index(got)] = strides
        return found

    def _check_history(self, node: Node, seen: Proxy, fake: torch.Tensor, given: set[Storage]) -> None:
        assert node.observed
        if any(fake is self.fakes.get(value) for value in node.inputs):
            raise Unlowerable("its fake kernel returns its argument")
        if not node.op.bodies and fake.requires_grad != (seen in node.observed.tracked_results):
            raise Unlowerable("it tracks gradients differently on fake tensors")
        if fake.requires_grad and fake.is_leaf and seen.storage not in given:
            raise Unlowerable("it makes a leaf", layout_known=True)

    def _adopt(self, node: Node, pairs: list[tuple[Proxy, Any]], start: int, fakes_start: int, verified: bool) -> None:
        """Let the ATen nodes define the source node's own proxies."""
        tracer = self.tracer
        self.fakes.update(pairs)
        for seen, fake in pairs if self.numbers.varying else ():
            shape, strides, offset = tracer.geometry(fake)
            if seen not in self.numbers.varying and (shape, strides) != seen.layout:
                raise Unlowerable("its sizes vary, though the recording took them for constants")
            seen.shape, seen.strides, seen.offset = shape, strides, offset if seen.numel != 0 else seen.offset
        if node in self.repeated:
            return
        pairs = [pair for pair in pairs if not pair[0].wrapping]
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
            # The fake kernel and eager agree, which is as good as a check, unless a library may differ for other sizes.
            is_steady = traits.has(lowered, Trait.POINTWISE) or not symbols_in([lowered])
            if verified and is_steady and traits.has(lowered, Trait.ATEN):
                lowered.confirmed = frozenset(out.name for out in lowered.outputs if out.storage in observed)
