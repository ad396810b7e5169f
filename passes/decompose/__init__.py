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
from functools import partial

import torch

from jitcore import _torch
from jitcore.ir import gradients, layout, prims, traits
from jitcore.ir.sizes import Undecided, below
from jitcore.ir.trace import Kind, Node, Renaming, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, leaves, storages_of
from jitcore.kernel.machines import Machine
from jitcore.passes.dead_code import dead_code
from jitcore.passes.decompose import (  # noqa: F401  (importing them registers their rules)
    activations,
    division,
    factories,
    float8,
    indexing,
    losses,
    norms,
    pointwise,
    pooling,
    random,
    rearranging,
    reductions,
    resampling,
    scatters,
)
from jitcore.passes.decompose.builder import PrimBuilder
from jitcore.passes.decompose.complex_numbers import ComplexAsPairs
from jitcore.passes.decompose.foreach import per_tensor
from jitcore.passes.decompose.products import PRODUCT_RULES
from jitcore.passes.decompose.ranges import Ranges
from jitcore.passes.decompose.repeats import Repeats
from jitcore.passes.decompose.rules import RULES, Decline, Rule
from jitcore.passes.overwrites import overwrites

Machines = Callable[[torch.device], Machine | None]  # None for a device on which no executor fuses
# These treat a scalar on the host like one on their device. Arithmetic does not: it rounds the two differently.
_COPYING = ("to_copy", "copy", "fill", "where", "masked_fill", "index_put", "index_fill")


def decompose(
    trace: Trace, machines: Machines, in_triton: Callable[[torch.device], bool], numbers: random.Source | None
) -> Trace:
    """Return the trace with primitives in place of each op that has a rule and can be fused on its device.

    Lookups such as `x[i]` are decomposed only if a bad index would still raise, with the same writes made as in eager.
    Random ops are decomposed only if there is a source of `numbers`.
    """
    rules = RULES | random.rules(numbers) if numbers else RULES
    used = {*trace.results, *(value for node in trace.nodes for value in node.inputs)} - _exposed_to_writes(trace)
    with_lookups = _Rewriter(trace, machines, in_triton, rules, used).run()
    # A lookup whose values turn out not to matter, as in `zeros_like(x[i])`, would lose its check as dead code.
    checks = _count_index_checks(with_lookups.nodes)
    if checks == 0 or checks == _count_index_checks(dead_code(overwrites(with_lookups)).nodes):
        return with_lookups
    return _Rewriter(trace, machines, in_triton, rules, set()).run()


def few_rows(trace: Trace, machines: Machines, is_wanted: Callable[[Node, bool], bool]) -> Trace:
    """Return the trace with the primitive `matmul` in place of each matrix product that has few rows and `is_wanted`.

    That function is also told whether primitives compute the product's weights from the trace's inputs, so that they
    would have to be stored only for the library's sake.
    """
    products = [node for node in trace.nodes if traits.name(node).removesuffix("_") in PRODUCT_RULES]
    computed = _computed_weights(trace) if products else set()
    rewriter = _Rewriter(trace, machines, lambda device: False, PRODUCT_RULES, set())
    rewritten = {}
    for node in products:
        weights = node.args[0 if traits.name(node) == "mv" else -1]
        if isinstance(weights, Proxy) and is_wanted(node, weights.storage in computed):
            rewritten[node] = rewriter.primitives(node)
    return trace.derive("few rows", [new for node in trace.nodes for new in rewritten.get(node) or [node]])


def _computed_weights(trace: Trace) -> set[Storage]:
    """Return the temporaries that pointwise primitives compute from the trace's inputs and from any integers."""
    sources, found = storages_of(trace.inputs), set()
    for node in (node for node in trace.nodes if node.op.kind is Kind.POINTWISE):
        if all(x.storage in sources or x.storage in found or not x.dtype.is_floating_point for x in node.inputs):
            found.add(node.result.storage)
    return found - storages_of(trace.results)


def _exposed_to_writes(trace: Trace) -> set[Proxy]:
    """Return the tensors whose lookups must stay torch's, since the trace writes to an input on the CPU.

    A kernel checks an index when it gets to it, which may be after a write that eager would not have reached. On a GPU
    nobody can see that, since a bad index ends the process's use of the device. Nothing is fused across the start of a
    backward, and a backward only repeats the indices of its forward.
    """
    on_cpu = storages_of(value for value in trace.inputs if value.device.type == "cpu")
    writing = [n for n, node in enumerate(trace.nodes) if not on_cpu.isdisjoint(storages_of(node.writes))]
    if not writing:
        return set()
    start = next((n for n in reversed(range(writing[0])) if trace.nodes[n].op is gradients.ENDS), 0)
    exposed = (value for node in trace.nodes[start:] for value in (*node.outputs, *node.writes))
    return {value for value in exposed if value.device.type == "cpu"}


def _count_index_checks(nodes: list[Node]) -> int:
    return sum(node.op is prims.OPS["in_range"] for node in nodes)


def _is_host_constant(node: Node) -> bool:
    """Return whether a node makes a scalar on the host from a number, as `torch.tensor(2)` and `x[i] = 2` do."""
    is_constant = traits.has(node, Trait.ATEN) and traits.name(node) in ("full", "scalar_tensor") and not node.inputs
    return is_constant and node.result.device.type == "cpu" and not node.result.ndim


class _Rewriter:
    """Applies `rules` to a trace. Kernels check the indices of only those ops whose result or destination is `used`."""

    def __init__(
        self,
        trace: Trace,
        machines: Machines,
        in_triton: Callable[[torch.device], bool],
        rules: dict[str, Rule],
        used: set[Proxy],
    ) -> None:
        self._trace, self._machines, self._in_triton, self._used = trace, machines, in_triton, used
        self._rules, self._ranges = rules, Ranges(written := trace.written())
        self._host_constants = {
            n.result: n for n in trace.nodes if _is_host_constant(n) and n.result.storage not in written
        }
        self._bases: dict[Proxy, Proxy] = {}
        self._repeats = Repeats(trace.names)
        self._complex = ComplexAsPairs(trace, self.primitives)

    def run(self) -> Trace:
        return self._trace.derive("decompose", [new for node in self._trace.nodes for new in self._rewritten(node)])

    def _rewritten(self, node: Node) -> list[Node]:
        if any(isinstance(value, Proxy) and value.dtype.is_complex for value in (*node.inputs, *node.outputs)):
            return self._complex.rewritten(node)
        if not node.writes and is_view(node):  # half of a model's nodes are views, and nothing below concerns them
            return [node] if (views := self.primitives(node)) is None else views
        if norms.sums_in_half_precision(node):
            return [node]
        if traits.name(node) == "cudnn_batch_norm_backward" and self._machines(node.args[0].device):
            node = norms.without_workspace(node)
        nodes: list[Node] = []
        # A foreach op is decomposed for all of its tensors or for none.
        for part in per_tensor(node) or self._with_device_constants(indexing.without_empty_pieces(node)):
            if (found := self.primitives(part)) is None:
                return [node]
            nodes += found
        return nodes

    def _with_device_constants(self, node: Node) -> list[Node]:
        """Return a node that only copies a constant from the host, after a node that makes it on the device instead."""
        found = [value for value in node.inputs if value in self._host_constants]
        if len(found) != 1 or not traits.has(node, Trait.ATEN) or traits.name(node).strip("_") not in _COPYING:
            return [node]
        (constant,), device = found, (*node.outputs, *node.writes)[0].device
        if device == constant.device:
            return [node]
        moved = Proxy(self._trace.names.fresh(constant.name), constant.dtype, device, (), ())
        return [replace(self._host_constants[constant], result=moved), Renaming([(constant, moved)]).node(node)]

    def primitives(self, node: Node, rule: Rule | None = None) -> list[Node] | None:
        """Return the primitives that `rule` or else the node's own rule gives, or None if torch has to run the node."""
        if node.op.kind is not Kind.LIBRARY or not traits.has(node, Trait.ATEN):
            return None
        if is_view(node) and not node.writes:
            return _machine_for(node, self._machines) and _as_strided_views(node, self._bases)
        apply_rule = partial(self._apply_rule, node, rule)
        nodes = apply_rule() if rule else self._repeats.primitives(node, apply_rule)
        if nodes is None or (_count_index_checks(nodes) and self._used.isdisjoint((*node.outputs, *node.writes)[:1])):
            return None
        self._ranges.note(nodes)
        return nodes

    def _apply_rule(self, node: Node, rule: Rule | None) -> list[Node] | None:
        if (machine := _machine_for(node, self._machines)) is None:
            return None
        name, rules = traits.name(node), self._rules
        # An op such as `add_` uses the rule of `add`, and the builder writes that rule's result to the first argument.
        in_place = name not in rules and traits.has(node, Trait.IN_PLACE) and node.writes == node.args[:1]
        rule = rule or rules.get(name.removesuffix("_") if in_place else name)
        if rule is None or not _suits_a_rule(node):
            return None
        in_triton = self._in_triton((*node.inputs, *node.outputs)[0].device)
        if float8.is_left_to_torch(node, in_triton):
            return None
        try:
            return PrimBuilder(
                node, self._trace.names, machine, self._ranges, in_place=in_place, in_triton=in_triton
            ).apply(rule)
        except (Decline, Undecided):
            return None


def _machine_for(node: Node, machines: Machines) -> Machine | None:
    """Return the machine that a call of an ATen op can be fused for, or None if kernels cannot take its arguments."""
    tensors = (*node.inputs, *node.outputs)
    if len({t.device for t in tensors}) != 1:
        return None
    if any(issubclass(kind, (torch.Tensor, complex)) for kind in {*map(type, leaves((node.args, node.kwargs)))}):
        return None
    if any(0 in t.shape for t in (*node.inputs, *node.outputs[:1])) or not all(map(_is_supported, tensors)):
        return None
    return machines(tensors[0].device)


def _is_supported(tensor: Proxy) -> bool:
    """Return whether a kernel can address a tensor.

    Index arithmetic relies on every symbolic size being over 1 and on no stride being negative, in every call.
    """
    if tensor.dtype not in (*prims.DTYPES, *prims.FLOAT8) or tensor.lazy:
        return False
    if tensor.is_fixed:  # torch has no negative strides
        return True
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
        node.replace(op=view, args=(base, *out.layout, out.offset - base.offset), kwargs={}, result=out)
        for out in node.outputs
    ]


def _suits_a_rule(node: Node) -> bool:
    """Return whether a call is of the ordinary kind that rules are written for."""
    if any(layout.may_overlap(*t.layout) for t in (*node.outputs, *node.writes)) or _takes_numbers_for_tensors(node):
        return False
    if any(_overlaps_in_part(written, read) for written in node.writes for read in node.inputs):
        return False  # eager's result depends on the order in which it visits the elements
    has_out_argument = any(leaf in node.writes for leaf in leaves(node.kwargs))
    return not has_out_argument and all(out.offset == 0 for out in node.outputs)


def _overlaps_in_part(a: Proxy, b: Proxy) -> bool:
    """Return whether two tensors may hold one element at different positions."""
    if a.storage is not b.storage:
        return False
    if a.dtype.itemsize == b.dtype.itemsize and (a.offset, a.shape) == (b.offset, b.shape):
        return not layout.equivalent(a.shape, a.strides, b.strides)

    def ends_before(first: Proxy, second: Proxy) -> bool:
        end = (first.offset + layout.span(*first.layout)) * first.dtype.itemsize
        return below(end - 1, second.offset * second.dtype.itemsize)

    return not (ends_before(a, b) or ends_before(b, a))


def _takes_numbers_for_tensors(node: Node) -> bool:
    """Return whether a call has a Python number in place of each tensor, as `torch.add(9, 2)` has."""
    return not node.inputs and any(str(parameter.type) == "Tensor" for parameter in _torch.schema(node.op.fn).arguments)
