"""Finds the random number generators that a trace draws from, and saves and restores their states."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import checks, streams, traits
from jitcore.ir.nesting import calls, walk
from jitcore.ir.trace import Kind, Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import leaves

GENERATOR_TYPES = (torch.Generator, random.Random)
# Pairs of a generator and its state. A CUDA generator's is None during a graph capture, where it cannot be read or set.
States = list[tuple[Any, Any]]
# These functions can set the generator of a device on which the trace has no tensor.
_SEEDING = (torch.random.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all, torch.cuda.set_rng_state)


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """Return the default generators of the CPU and of the GPUs among `devices`."""
    gpus = torch.cuda.default_generators
    return [torch.default_generator, *(gpus[d.index] for d in devices if d.type == "cuda" and d.index < len(gpus))]


def _may_draw_anywhere(node: Node) -> bool:
    """Return whether a node is a custom op or a call that was not lowered, and so could use any generator."""
    if traits.has(node, Trait.CUSTOM) or node.op.fn is checks.check_raises:  # the op may succeed this time
        return True
    if node.op.kind is not Kind.OPAQUE or not node.observed or node.op.fn in (streams.order, streams.switch):
        return False
    return not (traits.only_computes_numbers(node) or traits.has(node, Trait.DATA_DEPENDENT_SIZES))


def may_draw(node: Node) -> bool:
    """Return whether a node may change the state of any generator."""
    return any(map(_may_draw_anywhere, walk([node]))) or any(True for _ in _devices_drawn_on([node]))


def _devices_drawn_on(nodes: Iterable[Node]) -> Iterator[torch.device]:
    """Yield the devices whose default generators these nodes may draw from."""
    for node in (node for node in walk(nodes) if node.op.random and not node.op.bodies):
        if not isinstance(node.op.fn, _torch.OpOverload) or traits.draws(node.op.fn, node.args, node.kwargs):
            yield from (value.device for value in (*node.writes, *node.outputs[:1]))
            yield from (leaf for leaf in leaves(node.args) if type(leaf) is torch.device)


def drawn_from(nodes: list[Node], candidates: Iterable[torch.Generator]) -> list[torch.Generator]:
    """Return the generators among `candidates` that these nodes can change, or all of torch's if a node sets a seed."""
    if any(calls(node, *_SEEDING) for node in nodes):
        return [torch.default_generator, *torch.cuda.default_generators]
    if any(map(_may_draw_anywhere, walk(nodes))):
        return list(candidates)
    return certainly_drawn_from(nodes, candidates)


def certainly_drawn_from(nodes: list[Node], candidates: Iterable[torch.Generator]) -> list[torch.Generator]:
    """Return the generators among `candidates` on whose device one of these nodes runs a random op."""
    devices = set(_devices_drawn_on(nodes))
    return [generator for generator in candidates if generator.device in devices]


def _is_cuda(generator: Any) -> bool:
    return (
        generator is not torch.default_generator
        and not isinstance(generator, random.Random)
        and generator.device.type == "cuda"
    )


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return None if _is_cuda(generator) and _torch.is_capturing() else generator.get_state()


def save(generators: Iterable[Any]) -> States:
    return [(generator, _state(generator)) for generator in generators]


def changed(states: States) -> list[Any]:
    """Return the generators that are no longer in these states. One whose state cannot be read is left out."""
    pairs = ((generator, state, _state(generator)) for generator, state in states if state is not None)
    return [generator for generator, state, now in pairs if now is not None and not _is_same_state(state, now)]


def _is_same_state(first: Any, second: Any) -> bool:
    # Comparing tensors would release the GIL, and so let another thread draw before the caller acts on the answer.
    if isinstance(first, torch.Tensor):
        first, second = (ctypes.string_at(state.data_ptr(), state.nbytes) for state in (first, second))
    return first == second


def can_restore(states: States) -> bool:
    """Return whether `restore` would put back every one of these states."""
    return all(state is not None and not (_is_cuda(generator) and _torch.is_capturing()) for generator, state in states)


def restore(states: States) -> None:
    """Put back saved states in order. Those of CUDA generators are skipped if either side is in a graph capture."""
    for generator, state in states:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif not _is_cuda(generator):
            generator.set_state(state)
        elif state is not None and not _torch.is_capturing():
            _torch.generator_alias(generator).set_state(state)
