"""Keeps the backward from recomputing a value that it compares for equality, unless it would get the same bits.

The derivative of `amax` finds the elements that equal the saved maximum. Another kernel may round `cos` another way,
and then none would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jitcore.ir import prims
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.values import Proxy
from jitcore.passes.partition.recipes import Recipes


def _name(node: Node) -> str:
    return prims.short_name(node.op) if node.op.kind in prims.KINDS else ""


def _reached(values: Iterable[Proxy], inputs_of: Callable[[Proxy], Iterable[Proxy]]) -> set[Proxy]:
    found, pending = set[Proxy](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += inputs_of(value)
    return found


def without_compared(recipes: Recipes, backward: Trace, residuals: Iterable[Proxy]) -> Recipes:
    """Return the recipes, less the inexact ones for residuals that the backward compares with other residuals."""
    residuals = set(residuals)
    keeping = (node for node in backward.nodes if is_view(node) or _name(node) in ("abs", "cast", "copy"))
    sources = {out: node.inputs for node in keeping for out in node.outputs}
    storages = set()
    for node in backward.nodes:
        if _name(node) == "eq" or (node.op.kind is Kind.LIBRARY and node.op.name.startswith("aten.eq.")):
            sides = [_reached([value], lambda each: sources.get(each, ())) & residuals for value in node.inputs]
            if len(sides) == 2 and all(sides):
                storages |= {value.storage for side in sides for value in side}

    def is_inexact(value: Proxy) -> bool:
        steps = _reached([value], lambda each: recipes[each].inputs if each in recipes else ())
        nodes = (node for step in steps if step in recipes for node in recipes[step].nodes)
        return any(_name(node) in prims.TRANSCENDENTAL or node.op.kind is Kind.REDUCTION for node in nodes)

    return {
        value: recipe
        for value, recipe in recipes.items()
        if value.storage not in storages or recipe.first.checkpointed or is_view(recipe.first) or not is_inexact(value)
    }
