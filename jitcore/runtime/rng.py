"""The state of random number generators."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import streams, traits
from jitcore.ir.nesting import calls, walk
from jitcore.ir.trace import Kind, Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import leaves

SOURCES = (torch.Generator, random.Random)
# The state is None for a CUDA generator during a graph capture, where it can be neither read nor set.
States = list[tuple[Any, Any]]
# These set generators that no tensor of the trace need name.
SEEDING = (torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all, torch.cuda.set_rng_state)


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    gpus = torch.cuda.default_generators
    return [torch.default_generator, *(gpus[d.index] for d in devices if d.type == "cuda" and d.index < len(gpus))]


def _may_draw_anywhere(node: Node) -> bool:
    """Return whether a node is a custom op or a call that was not lowered, and so could use any generator."""
    if traits.has(node, Trait.CUSTOM):
        return True
    if node.op.kind is not Kind.OPAQUE or not node.observed or node.op.fn in (streams.order, streams.switch):
        return False
    return not traits.only_computes_numbers(node)


def _devices_drawn_on(nodes: Iterable[Node]) -> Iterator[torch.device]:
    for node in (node for node in walk(nodes) if node.op.random and not node.op.bodies):
        if not isinstance(node.op.fn, _torch.OpOverload) or traits.draws(node.op.fn, node.args, node.kwargs):
            yield from (value.device for value in (*node.writes, *node.outputs[:1]))
            yield from (leaf for leaf in leaves(node.args) if type(leaf) is torch.device)


def drawn_from(nodes: list[Node], candidates: Iterable[torch.Generator]) -> list[torch.Generator]:
    """Return those of a trace's generators that some of its lowered or opaque nodes can change."""
    if any(calls(node, *SEEDING) for node in nodes):
        return [torch.default_generator, *torch.cuda.default_generators]
    if any(map(_may_draw_anywhere, walk(nodes))):
        return list(candidates)
    devices = set(_devices_drawn_on(nodes))
    return [generator for generator in candidates if generator.device in devices]


def _is_cuda(source: Any) -> bool:
    return (
        source is not torch.default_generator and not isinstance(source, random.Random) and source.device.type == "cuda"
    )


def _state(source: Any) -> Any:
    if isinstance(source, random.Random):
        return source.getstate()
    return None if _is_cuda(source) and _torch.is_capturing() else source.get_state()


def save(sources: Iterable[Any]) -> States:
    return [(source, _state(source)) for source in sources]


def can_restore(states: States) -> bool:
    """Return whether `restore` would put back every one of these states."""
    return all(state is not None and not (_is_cuda(source) and _torch.is_capturing()) for source, state in states)


def restore(states: States) -> None:
    for source, state in states:
        if isinstance(source, random.Random):
            source.setstate(state)
        elif not _is_cuda(source):
            source.set_state(state)
        elif state is not None and not _torch.is_capturing():
            _torch.sharing_state(source).set_state(state)
