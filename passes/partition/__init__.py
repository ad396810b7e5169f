"""Decides which values the forward saves for the backward, and which the backward recomputes.

The values that the backward reads are its residuals. Eager saves them all, but it is often cheaper to save an earlier
value and recompute the residuals from it inside a backward kernel. For `x.sin().cos()`, eager saves both `x` and
`x.sin()`, although `x` is enough. The cheapest set of values to save is a minimum cut of the forward's data flow,
between the values that cannot be recomputed and the residuals. It counts the bytes of each value that is saved, and the
instructions of each that is recomputed. `partition` finds that cut, and `recompute` rewrites the backward to start from
it. Both call their stage "cut".

`recipes.py` and `comparisons.py` say what can be recomputed, `cut.py` finds the cut, and `budget.py` serves the option
`memory_budget`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from jitcore.ir import prims
from jitcore.ir.redrawing import GENERATOR_STATE
from jitcore.ir.trace import Node, Trace, free_values, is_view
from jitcore.ir.values import Proxy, Storage, storages_of
from jitcore.passes.partition.budget import within_budget
from jitcore.passes.partition.comparisons import without_compared
from jitcore.passes.partition.cut import SavingCost, minimum_cut
from jitcore.passes.partition.recipes import Filter, Recipes, find_recipes, is_cheap, is_checkpointed, is_torchs

# Saving an input that eager would not save forbids the caller to overwrite it, so it has to spare this many bytes.
_HOLDING_PREMIUM = 1 << 20
# A value that the user has checkpointed costs this many times its bytes to save.
_CHECKPOINT_FACTOR = 1 << 10
_REACHABLE_BY_NUMPY = ("cpu",)


def recomputable_under(budget: float | None) -> Filter:
    """Return which nodes other than cheap ones a backward may run again, under this `memory_budget`."""
    return is_checkpointed if budget is None else lambda node: is_checkpointed(node) or is_torchs(node)


@dataclass(frozen=True)
class Memory:
    """What the partition has to know of the storages of a forward."""

    materialised: Collection[Storage]  # the forward writes these to memory anyway
    unsafe: Collection[Storage]  # these may change before the backward runs, and eager does not rely on them
    held_by_eager: Collection[Storage]
    written: Collection[Storage] = ()  # the backward itself writes these


def exposed_storages(
    forward: Trace, overwritable: Collection[Storage], parameters: Collection[Storage]
) -> set[Storage]:
    """Return the storages that the program may overwrite, and still expect its backward to work.

    Those are the ones that eager does not save, if they are returned or `overwritable`, or are inputs on the CPU, where
    a write through NumPy cannot be detected. The user may allow for `parameters`, and for what a checkpoint reads.
    """
    allowed = {*parameters, *(value.storage for node in forward.nodes if node.checkpointed for value in node.inputs)}
    on_cpu = {value.storage for value in forward.inputs if value.device.type in _REACHABLE_BY_NUMPY} - allowed
    return {*on_cpu, *overwritable, *storages_of(forward.outputs)} - storages_of(forward.saved)


def choose_saved(forward: Trace, backward: Trace, memory: Memory, budget: float | None) -> list[Proxy]:
    """Return the cheapest values of `forward` from which the residuals of `backward` can be computed."""
    saved_by_eager = set(forward.saved)
    residuals = [value for value in free_values(backward.nodes, backward.outputs) if value in saved_by_eager]
    recipes = _worth_recomputing(find_recipes(forward.nodes, is_checkpointed, memory.written), backward, memory)
    recipes = without_compared(recipes, backward, residuals)
    saved = minimum_cut(residuals, recipes, _saving_cost(forward, recipes, memory))
    if budget is None or budget == 1 or not saved:
        return saved
    recipes = find_recipes(forward.nodes, recomputable_under(budget), memory.written)
    recipes = without_compared(recipes, backward, residuals)
    return within_budget(forward, residuals, recipes, _saving_cost(forward, recipes, memory), saved, budget)


def partition(forward: Trace, backward: Trace, memory: Memory, budget: float | None) -> Trace:
    """Return `forward` with `saved` set by `choose_saved`."""
    saved = tuple(choose_saved(forward, backward, memory, budget))
    return replace(forward, stage="cut", nodes=without_unused_states(forward.nodes, set(saved)), saved=saved)


def without_unused_states(nodes: list[Node], saved: Collection[Proxy]) -> list[Node]:
    return [node for node in nodes if node.op is not GENERATOR_STATE or node.result in saved]


def _worth_recomputing(recipes: Recipes, backward: Trace, memory: Memory) -> Recipes:
    """Return the recipes, less those of values that are in memory anyway and that a backward library call reads.

    Recomputing one of those would take a kernel of its own.
    """
    library_calls = (node for node in backward.nodes if node.op.kind not in prims.KINDS)
    better_saved = {value.storage for node in library_calls for value in node.inputs}.intersection(memory.materialised)
    return {
        value: recipe
        for value, recipe in recipes.items()
        if recipe.first.checkpointed or is_view(recipe.first) or value.storage not in better_saved
    }


def _saving_cost(forward: Trace, recipes: Recipes, memory: Memory) -> SavingCost:
    """Return the function that gives the cost of saving each value of the forward."""
    inputs = storages_of(forward.inputs)

    def cost(value: Proxy) -> int | None:
        storage, recipe = value.storage, recipes.get(value)
        if storage in memory.unsafe or (recipe and is_view(recipe.first)):  # a view is made again from its base
            return None
        # The backward loads the value, and the forward has to store it first unless it is in memory anyway.
        traffic = value.nbytes if storage in memory.materialised or storage in inputs else 2 * value.nbytes
        if recipe and recipe.first.checkpointed:
            traffic *= _CHECKPOINT_FACTOR
        if storage in inputs and storage not in memory.held_by_eager:
            traffic += _HOLDING_PREMIUM
        return 1 + traffic

    return cost


def with_recomputation(
    nodes: list[Node], results: Iterable[Proxy], recipes: Recipes, given: Iterable[Proxy]
) -> list[Node] | None:
    """Return the nodes of a backward, with copies of the forward's nodes just before the first use of each residual.

    Return None if the `given` values do not suffice.
    """
    available, found = set(given), list[Node]()

    def provide(wanted: Iterable[Proxy]) -> bool:
        """Append the nodes that recompute the wanted values, and return whether that was possible."""
        stack = list(wanted)[::-1]
        while stack:
            if stack[-1] in available:
                stack.pop()
            elif (recipe := recipes.get(stack[-1])) is None:
                return False
            elif missing := [value for value in recipe.inputs if value not in available]:
                stack += missing[::-1]
            else:
                for node in recipe.nodes:
                    found.append(_without_results(node, available))
                    available.update(node.outputs)
        return True

    last_reader = {value.storage: node for node in nodes for value in node.inputs}
    made = {out.storage for node in nodes if not is_view(node) for out in node.outputs}
    # No node from this position on frees memory. A library call that runs there has fewer tensors alive beside it.
    growing_from = 0
    for node in nodes:
        start = len(found)
        if not provide(node.inputs):
            return None
        if not all(map(is_cheap, again := found[start:])):
            needed = set(free_values(again))
            defining = (n + 1 for n in range(growing_from, start) if not needed.isdisjoint(found[n].outputs))
            position = max(defining, default=growing_from)
            found[position:] = [*again, *found[position:start]]
            growing_from = len(found)
        found.append(node)
        available.update(node.outputs)
        if not is_view(node) and any(v.storage in made and last_reader[v.storage] is node for v in node.inputs):
            growing_from = len(found)
    return found if provide(results) else None


def recompute(
    backward: Trace, forward: Trace, saved: Collection[Proxy], cotangents: tuple[Proxy, ...], budget: float | None
) -> Trace | None:
    """Return `backward` as a function of the saved values and the cotangents, or None if those do not suffice."""
    recipes = find_recipes(forward.nodes, recomputable_under(budget))
    if (nodes := with_recomputation(backward.nodes, backward.results, recipes, (*saved, *cotangents))) is None:
        return None
    held = tuple(value for value in free_values(nodes, backward.outputs) if value not in cotangents)
    return replace(backward, stage="cut", inputs=(*held, *cotangents), nodes=nodes)


def _without_results(node: Node, defined: Collection[Proxy]) -> Node:
    """Return a copy of a node that leaves out those of its several results that were saved, and so are defined."""
    if isinstance(node.result, (tuple, list)):
        return replace(node, result=tuple(None if out in defined else out for out in node.result))
    return replace(node)
