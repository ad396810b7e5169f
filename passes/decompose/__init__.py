"""Rewrites ATen ops as primitives, on the devices for which an executor fuses kernels.

An ATen trace enters. In the trace that leaves, each op whose rule accepted it has become primitives, which `fuse` turns
into kernels, and every result has the layout that it had before. All other ops stay calls of torch. Start with
`decompose` below, and then read builder.py for the notation that rules are written in.

To add a fused op:

1. Find its ATen name and arguments in the stage "lower" of `jitcore.last_traces`. A rule is keyed by that name without
   the overload: "gelu" for `aten.gelu.default`. It also serves the in-place op and the `_foreach_` op.
2. If the op is elementwise, add a row to a `define_elementwise` table in pointwise.py or activations.py. The formula
   takes the op's arguments, with its tensors cast to the result's dtype, or to float32 for a half type. A table with
   `floats=True` is for ops on floats only:

       "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),

   If the op compares a tensor with a number argument, write a rule like `_threshold` in activations.py instead, because
   eager may round that number to a half type first. For an op that is not elementwise, write a function in the file for
   the op's family. A new file has to be imported below.

       @rule("_softmax_backward_data")
       def _softmax_backward(builder: PrimBuilder, grad: TensorExpr, y: TensorExpr, dim: int, dtype: Any) -> TensorExpr:
           grad, y = grad.upcast(), y.upcast()
           return y * (grad - (grad * y).sum(y.dims(dim), whole_rows=True))

   Give the parameters the schema's order and defaults, and its names for those that are keyword-only. A rule whose
   parameters do not fit a call is passed over without an error, and a trace leaves out default arguments, so read the
   schema: `print(torch.ops.aten.NAME.default._schema)`. The builder gives each result eager's dtype, shape and
   strides, so a rule can ignore `keepdim` and layouts.
3. Call `require(condition)` for whatever the rule does not handle, and torch will run those calls.
4. The derivative is torch's. If the backward trace calls an op such as `gelu_backward`, give that a rule too.
5. Test it against eager, as docs/contributing.md describes.

The rules are not torch's own decompositions because those ignore how each device rounds (see division.py), never split
a reduction, and have to be traced on fake tensors, which is slower and can add guards on sizes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from jitcore import _torch
from jitcore.ir import layout, prims, traits
from jitcore.ir.sizes import Undecided, below
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves
from jitcore.kernel.machines import Machine
from jitcore.passes.dead_code import dead_code
from jitcore.passes.decompose import (  # noqa: F401  (importing them registers their rules)
    activations,
    division,
    factories,
    indexing,
    losses,
    norms,
    pointwise,
    random,
    rearranging,
    reductions,
    resampling,
)
from jitcore.passes.decompose.builder import PrimBuilder
from jitcore.passes.decompose.foreach import per_tensor
from jitcore.passes.decompose.rules import LOOKUP_RULES, RULES, Decline, Rule
from jitcore.passes.overwrites import overwrites

Machines = Callable[[torch.device], Machine | None]  # None for a device on which no executor fuses


def decompose(trace: Trace, machines: Machines, numbers: random.Source | None = None) -> Trace:
    """Return the trace with primitives in place of each op that has a rule and can be fused on its device.

    Lookups such as `x[i]` are decomposed only if a bad index would still raise, with the same writes made as in eager.
    Random ops are decomposed only if there is a source of `numbers`.
    """
    rules = RULES | random.rules(numbers) if numbers else RULES
    # A kernel checks an index when it gets to it, which may be after a write that eager would not have reached.
    if trace.written().isdisjoint(value.storage for value in trace.inputs):
        used = {*trace.results, *(value for node in trace.nodes for value in node.inputs)}
        with_lookups = _rewrite(trace, machines, rules, used)
        # A lookup whose values turn out not to matter, as in `zeros_like(x[i])`, would lose its check as dead code.
        checks = _count_index_checks(with_lookups)
        if checks == 0 or checks == _count_index_checks(dead_code(overwrites(with_lookups))):
            return with_lookups
    return _rewrite(trace, machines, rules, set())


def _count_index_checks(trace: Trace) -> int:
    return sum(node.op is prims.OPS["in_range"] for node in trace.nodes)


def _rewrite(trace: Trace, machines: Machines, rules: dict[str, Rule], used: set[Proxy]) -> Trace:
    """Return the trace with `rules` applied, and with the lookups decomposed whose results are in `used`."""
    with_lookups = rules | LOOKUP_RULES
    bases: dict[Proxy, Proxy] = {}

    def primitives(node: Node) -> list[Node] | None:
        if (machine := _machine_for(node, machines)) is None:
            return None
        if is_view(node) and not node.writes:
            return _as_strided_views(node, bases)
        return _apply_rule(node, trace, rules if used.isdisjoint(node.outputs[:1]) else with_lookups, machine)

    def rewritten(node: Node) -> list[Node]:
        nodes: list[Node] = []
        # A foreach op is decomposed for all of its tensors or for none.
        for part in per_tensor(node) or [indexing.without_empty_pieces(node)]:
            if (found := primitives(part)) is None:
                return [node]
            nodes += found
        return nodes

    return trace.derive("decompose", [new for node in trace.nodes for new in rewritten(node)])


def _machine_for(node: Node, machines: Machines) -> Machine | None:
    """Return the machine that a node can be fused for, or None if kernels cannot handle its op or its arguments."""
    tensors = (*node.inputs, *node.outputs)
    if node.op.kind is not Kind.LIBRARY or not traits.has(node, Trait.ATEN) or len({t.device for t in tensors}) != 1:
        return None
    if any(isinstance(leaf, (torch.Tensor, complex)) for leaf in leaves((node.args, node.kwargs))):
        return None
    if any(t.numel == 0 for t in (*node.inputs, *node.outputs[:1])) or not all(map(_is_supported, tensors)):
        return None
    return machines(tensors[0].device)


def _is_supported(tensor: Proxy) -> bool:
    """Return whether a kernel can address a tensor.

    Index arithmetic relies on every symbolic size being over 1 and on no stride being negative, in every call.
    """
    if tensor.dtype not in prims.DTYPES or tensor.lazy:
        return False
    sizes_bounded = all(type(size) is int or below(1, size) for size in tensor.shape)
    return sizes_bounded and all(below(-1, stride) for stride in tensor.strides)


def _as_strided_views(node: Node, bases: dict[Proxy, Proxy]) -> list[Node] | None:
    """Return one `strided` primitive for each result of a view op, or None if a result is empty or changes dtype.

    `bases` records the tensor that each view was taken of, so that a view of a view refers straight to that tensor.
    """
    base = bases.get(node.inputs[0], node.inputs[0])
    if any(out.numel == 0 or out.dtype is not base.dtype or out.storage is not base.storage for out in node.outputs):
        return None
    bases.update(dict.fromkeys(node.outputs, base))
    view = prims.OPS["strided"]
    return [
        replace(node, op=view, args=(base, *out.layout, out.offset - base.offset), kwargs={}, result=out)
        for out in node.outputs
    ]


def _apply_rule(node: Node, trace: Trace, rules: dict[str, Rule], machine: Machine) -> list[Node] | None:
    """Return the primitives that a node's rule gives, or None if there is no rule or the rule declines."""
    name = traits.name(node)
    # An op such as `add_` uses the rule of `add`, and the builder writes that rule's result to the first argument.
    in_place = name not in rules and traits.has(node, Trait.IN_PLACE) and node.writes == node.args[:1]
    rule = rules.get(name.removesuffix("_") if in_place else name)
    if rule is None or any(layout.may_overlap(*t.layout) for t in (*node.outputs, *node.writes)):
        return None
    if _takes_numbers_for_tensors(node):
        return None
    has_out_argument = any(leaf in node.writes for leaf in leaves(node.kwargs))
    if has_out_argument or any(out.offset != 0 for out in node.outputs):
        return None
    try:
        return PrimBuilder(node, trace.names, machine, in_place=in_place).apply(rule)
    except (Decline, Undecided):
        return None


def _takes_numbers_for_tensors(node: Node) -> bool:
    """Return whether a call has a Python number in place of each tensor, as `torch.add(9, 2)` has."""
    return not node.inputs and any(str(parameter.type) == "Tensor" for parameter in _torch.schema(node.op.fn).arguments)
