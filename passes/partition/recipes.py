"""Finds the values of a forward that a backward can compute again, and the nodes that do so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from jitcore.ir import traits
from jitcore.ir.redrawing import GENERATOR_STATE, REDRAW
from jitcore.ir.trace import Kind, Node, Trace, free_values, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, leaves

Filter = Callable[[Node], bool]


class Recipe(NamedTuple):
    """How to compute a value again: the node that makes it, and then any that write to it in place."""

    nodes: tuple[Node, ...]
    inputs: tuple[Proxy, ...]

    @property
    def first(self) -> Node:
        return self.nodes[0]


Recipes = dict[Proxy, Recipe]


def is_cheap(node: Node) -> bool:
    return node.op.kind in (Kind.POINTWISE, Kind.VIEW)


def is_checkpointed(node: Node) -> bool:
    return bool(node.checkpointed)


def is_torchs(node: Node) -> bool:
    """Return whether a node is a primitive or an ATen op, and so has no effect that the trace does not show."""
    return node.op.kind is not Kind.LIBRARY or traits.has(node, Trait.ATEN)


def _draws(node: Node) -> bool:
    return traits.has(node, Trait.ATEN) and traits.draws(node.op.fn, node.args, node.kwargs)


def _has_generator(node: Node) -> bool:
    return any(isinstance(leaf, torch.Generator) for leaf in leaves((node.args, node.kwargs)))


def generator_states(trace: Trace, is_wanted: Filter, devices: Collection[str]) -> Trace:
    """Return the trace with a read of the generator's state before each wanted draw on these types of device."""
    nodes = []
    for node in trace.nodes:
        if node.op.random and is_wanted(node) and _draws(node) and not _has_generator(node):
            device = (*node.writes, *node.outputs)[0].device
            if device.type in devices:
                size = len(torch.get_rng_state()) if device.type == "cpu" else 16
                state = Proxy(trace.names.fresh("state"), torch.uint8, torch.device("cpu"), (size,), (1,))
                nodes.append(Node(GENERATOR_STATE, (device,), {}, state, (), node.location))
        nodes.append(node)
    return trace.derive("generator states", nodes)


def _repeated(node: Node, previous: Node | None) -> Node | None:
    """Return a node that gives the same results when it runs later, or None if there is none."""
    if previous and previous.op is GENERATOR_STATE:
        return replace(node, op=REDRAW, args=(node.op, *previous.args, previous.result, *node.args))
    # Attention counts as random even without dropout.
    is_harmless = node.op.random and traits.has(node, Trait.ATEN) and not _draws(node)
    return node if is_harmless or not node.op.ordered else None


def find_recipes(nodes: Sequence[Node], is_allowed: Filter, written_later: Collection[Storage] = ()) -> Recipes:
    """Return a recipe for each value that cheap or allowed nodes can compute again, with the same result.

    The recipes run after all of `nodes`, and possibly after writes to the storages `written_later`.
    """
    recipes: Recipes = {}
    overwritten = set(written_later)
    # For each storage, its writes and views so far, last first. A write that cannot be repeated is None.
    history: dict[Storage, list[Node | None]] = defaultdict(list, {storage: [None] for storage in written_later})
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        again = _repeated(node, nodes[position - 1] if position else None)
        again = again if is_cheap(node) or is_allowed(node) else None
        if is_view(node) and not node.writes:
            history[node.outputs[0].storage].append(node)
            recipes.update(dict.fromkeys(node.outputs if again else (), Recipe((node,), node.inputs)))
            continue
        own = {proxy.storage for proxy in node.writes}
        again = again if overwritten.isdisjoint({value.storage for value in node.inputs} - own) else None
        for storage in own:
            history[storage].append(again if len(own) == 1 and not node.outputs else None)
        overwritten |= own
        if again and not own and (recipe := _with_writes(again, history, overwritten)):
            recipes.update(dict.fromkeys(node.outputs, recipe))
    return recipes


def _with_writes(node: Node, history: dict[Storage, list[Node | None]], overwritten: set[Storage]) -> Recipe | None:
    """Return the recipe for a node's results as later writes leave them, or None if a write cannot be repeated."""
    if overwritten.isdisjoint(out.storage for out in node.outputs):
        return Recipe((node,), node.inputs)
    if len(node.outputs) != 1 or None in (later := history[node.outputs[0].storage]):
        return None
    needed, steps = set[Proxy](), []
    for step in filter(None, later):
        if step.writes or not needed.isdisjoint(step.outputs):
            steps.append(step)
            needed.update(step.inputs)
    whole = (node, *reversed(steps))
    return Recipe(whole, free_values(whole))
