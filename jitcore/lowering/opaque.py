"""Decides which source nodes stay opaque before any is replayed, and adds the checks that an opaque Function needs."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from jitcore._torch import transforms
from jitcore.ir import checks, traits
from jitcore.ir.trace import Kind, Node
from jitcore.ir.traits import Trait
from jitcore.ir.transforms import UNWRAPPED
from jitcore.ir.values import Names, Proxy, Value, values_in
from jitcore.lowering.copying import with_body


def must_stay_opaque(node: Node) -> bool:
    """Return whether a source node is known to be unlowerable without trying it on fake tensors."""
    if node.op.kind is Kind.NUMBER:
        return False
    if node.op.kind is not Kind.SOURCE or any(isinstance(value, Proxy) and value.lazy for value in node.inputs):
        return True
    if _has_unsupported_wrapper(node):
        return True
    # The backward that a custom op registers is Python that nothing guards.
    differentiated = bool(node.observed and node.observed.tracked and node.mode and node.mode.grad)
    return differentiated and traits.has(node, Trait.CUSTOM)


def _has_unsupported_wrapper(node: Node) -> bool:
    """Return whether a node takes or gives a wrapper subclass that its plain tensors cannot stand in for."""
    proxies = (value for value in (*node.inputs, *node.outputs) if isinstance(value, Proxy))
    recipes = (member.wrapping for proxy in proxies for member in proxy.family if member.wrapping)
    return any(recipe.differentiates_inside or not recipe.complete for recipe in recipes)


def layout_follows_from_arguments(node: Node) -> bool:
    """Return whether the results of a node that `must_stay_opaque` need no check of their layouts at run time."""
    if node.op is checks.REBIND or (node.observed and node.observed.predictable):
        return True
    return node.op.fn is getattr and all(isinstance(value, Proxy) for value in values_in(node.args))


def with_checked_body(function: Node, dynamic_values: Container[Value]) -> Node:
    """Return the node of an opaque Function or transform, with a check of each layout that its body takes as constant.

    The new checks replace those that the recording put in the body, which also cover layouts that are `dynamic_values`.
    """
    body = function.op.bodies[0]
    unchecked = [node for node in body.nodes if node.op is not checks.CHECK_LAYOUT]
    return with_body(function, _with_layout_checks(unchecked, dynamic_values, body.names))


def _is_predictable_step(node: Node) -> bool:
    """Return whether a node is a common step of a transform whose layouts follow from those of its arguments."""
    if not node.in_transform or node.op.kind is not Kind.SOURCE or traits.has(node, Trait.CUSTOM):
        return False
    is_arithmetic = traits.has(node, Trait.POINTWISE | Trait.MATMUL) and traits.name(node) != "where"
    return is_arithmetic or node.op.fn in transforms.WRAPPERS or traits.name(node) in ("linear", "matmul")


def _with_layout_checks(nodes: list[Node], dynamic_values: Container[Value], names: Names) -> list[Node]:
    """Return the nodes, each followed by a layout check for each of its results that is not `dynamic_values`."""
    checked = []
    for node in nodes:
        if node.op.bodies:
            node = with_body(node, _with_layout_checks(node.op.bodies[0].nodes, dynamic_values, names))
        checked.append(node)
        for out in () if _is_predictable_step(node) else node.outputs:
            if isinstance(out, Proxy) and out not in dynamic_values:
                plain = replace(out, name=names.fresh(out.name), transformed=False) if out.transformed else out
                if out.transformed:
                    checked.append(Node(UNWRAPPED, (out,), {}, plain, location=node.location))
                test = Node(checks.CHECK_LAYOUT, (plain, out.dtype, *out.layout, out.name), location=node.location)
                checked.append(test)
    return checked
