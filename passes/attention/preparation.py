"""Chooses the nodes of attention that become kernels, and gives them formulas of primitives and their other inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from jitcore._torch import flex, settings
from jitcore.ir import layout, prims
from jitcore.ir.attention.chunks import Inputs
from jitcore.ir.attention.functions import Operands
from jitcore.ir.attention.lowered import LOOKUP, SLOTS, Backward, Formulas, MaskRuns, Step
from jitcore.ir.sizes import below
from jitcore.ir.trace import Kind, Node, Op, Renaming, Trace
from jitcore.ir.values import Proxy, Value, map_leaves
from jitcore.kernel.attention.points import Point, is_expressible
from jitcore.kernel.machines import Machine
from jitcore.kernel.scalars import Scalar, in_order
from jitcore.passes.attention.splitting import split_keys
from jitcore.passes.dead_code import dead_code
from jitcore.passes.decompose import Machines, decompose
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.ranges import Ranges
from jitcore.passes.overwrites import overwrites

_DTYPES = (*prims.HALVES, torch.float32)
_LARGEST_HEAD = 256
_BLOCKS = (128, 64, 32)


def prepare_attention(trace: Trace, machines: Machines, in_triton: Callable[[torch.device], bool]) -> Trace:
    """Return the trace with keywords on each node of attention that a kernel can run, and a note on the others."""
    shared_ops: dict[Any, Op] = {}
    nodes = []
    for node in trace.nodes:
        is_offered = isinstance(node.op.fn, Step) and in_triton(node.args[0].device)
        machine = machines(node.args[0].device) if is_offered else None
        nodes += _Preparation(trace, node, machine, shared_ops).nodes() if machine else [node]
    return trace.derive("prepare attention", nodes)


def _obstacle(inputs: Inputs, others: list[Proxy]) -> str | None:
    """Return why no kernel takes these tensors, or None if one does."""
    query = inputs.query
    if query.dtype not in _DTYPES or any(tensor.dtype is not query.dtype for tensor in inputs[1:3]):
        return "kernels take query, key and value in one dtype, of float16, bfloat16 and float32"
    fixed = [tensor.shape[dim] for tensor in inputs[:3] for dim in (1, 3)]
    if any(type(size) is not int for size in fixed) or max(query.shape[3], inputs.value.shape[3]) > _LARGEST_HEAD:
        return f"kernels take heads of a fixed size, up to {_LARGEST_HEAD}"
    if any(tensor.device != query.device for tensor in others):
        return "one of its functions captures a tensor on another device"
    if not all(not t.lazy and t.numel != 0 and all(below(-1, stride) for stride in t.strides) for t in others):
        return "kernels cannot address one of its tensors"
    return None


class _Preparation:
    """Prepares one node. Equal masks get one op from `shared_ops`, so that their tables are common subexpressions."""

    def __init__(self, trace: Trace, node: Node, machine: Machine, shared_ops: dict[Any, Op]) -> None:
        self._names, self._node, self._machine, self._shared_ops = trace.names, node, machine, shared_ops
        self._step: Step = cast(Step, node.op.fn)
        self._inputs = Inputs(*node.args[: len(Inputs._fields)])
        self._device = self._inputs.query.device
        wanted = min(flex.block_size(self._step.attention.blocks))
        self._block = next((block for block in _BLOCKS if block <= wanted), _BLOCKS[-1])
        self._before: list[Node] = []

    def nodes(self) -> list[Node]:
        """Return the nodes that take the place of this one."""
        node, inputs = self._node, self._inputs
        if obstacle := _obstacle(inputs, [*node.inputs]):
            return [replace(node, note=obstacle)]
        if node.writes and settings.for_compiler().deterministic:
            return [replace(node, note="a kernel would sum the gradients of captured tensors in no fixed order")]
        if not (formulas := self._formulas()):
            return [replace(node, note="one of its functions does more than look up and compute single elements")]
        if formulas.score.outputs[0].dtype is not torch.float32 or formulas.mask.outputs[0].dtype is not torch.bool:
            return [replace(node, note="kernels take scores in float32, and masks of bool")]
        keywords: dict[str, Any] = {"block": self._block}
        is_backward = isinstance(self._step, Backward)
        if not is_backward or node.result[0] or node.writes:
            keywords["runs"] = self._runs(formulas.mask, by_keys=False)
        if is_backward and any(node.result[1:]):
            keywords["runs_by_keys"] = self._runs(formulas.mask, by_keys=True)
        if is_backward:
            keywords["delta"] = self._delta(*node.args[-2])
        op = replace(node.op, fn=cast(Any, replace(self._step, formulas=formulas)), bodies=formulas)
        node = replace(node, op=op, kwargs=keywords, unverified=False)
        return [*self._before, *([node] if is_backward else split_keys(node, self._names, self._machine))]

    def _formulas(self) -> Formulas | None:
        if (formulas := self._step.formulas) is None:
            return None
        found = Formulas(*map(self._in_primitives, formulas, self._inputs[-2:]))
        return found if all(map(is_expressible, found)) else None

    def _in_primitives(self, formula: Trace, operands: Operands) -> Trace:
        """Return a formula as primitives, with the node's own numbers, and with its constants on the node's device."""
        given = zip(formula.inputs[len(formula.inputs) - len(operands) :], operands)
        numbers = {formal: operand for formal, operand in given if type(formal) is Value}
        defined = (out for node in formula.nodes for out in node.outputs)
        moved = Renaming((out, replace(out, device=self._device)) for out in defined if out.device != self._device)

        def argument(leaf: Any) -> Any:
            return numbers[leaf] if type(leaf) is Value else self._device if type(leaf) is torch.device else leaf

        renamed = map(moved.node, formula.nodes)
        nodes = [replace(n, args=map_leaves(argument, n.args), kwargs=map_leaves(argument, n.kwargs)) for n in renamed]
        tensors = tuple(value for value in formula.inputs if value not in numbers)
        in_aten = dead_code(replace(formula.derive("lower", nodes, moved), inputs=tensors))
        decomposed = dead_code(overwrites(decompose(in_aten, lambda _: self._machine, lambda _: True, None)))
        return replace(decomposed, inputs=formula.inputs, stage="decompose")

    def _runs(self, mask: Trace, *, by_keys: bool) -> Proxy | None:
        """Add the node that finds the runs of the mask, and return its table. Return None if the mask keeps all."""
        operands = self._inputs.mask_operands
        point = Point(self._inputs.sizes)
        (keeps,) = point.evaluate(mask, (*point.positions, *operands))
        if keeps.op == "constant" and keeps.value:
            return None
        varies = point.used_positions(keeps)
        sizes = *(size if used else 1 for size, used in zip(self._inputs.sizes[:2], varies)), *self._inputs.sizes[2:]
        if (key := (_spelled(keeps, operands), self._block, by_keys)) not in self._shared_ops:
            fn = MaskRuns(self._step.attention.mask, mask, self._block, by_keys)
            self._shared_ops[key] = Op(self._names.fresh("mask_runs"), fn, Kind.LIBRARY, bodies=(mask,))
        shape = *sizes[:2], (sizes[2 + by_keys] + self._block - 1) // self._block, 2, 2, SLOTS
        table = Proxy(self._names.fresh("runs"), torch.int32, self._device, shape, layout.contiguous_strides(shape))
        self._before.append(
            Node(self._shared_ops[key], (sizes, self._device, operands), {}, table, (), self._node.location)
        )
        return table

    def _delta(self, result: Proxy, logsumexp: Proxy, grad: Proxy, grad_logsumexp: Proxy | None) -> Proxy:
        """Add the primitives for what the softmax's derivative subtracts in each row, and return that."""

        def rule(builder: PrimBuilder, result: TensorExpr, grad: TensorExpr, of_logsumexp: Any) -> TensorExpr:
            total = (result.upcast() * grad.upcast()).reduce_once("sum", [3]).reshape(result.shape[:3])
            return total if of_logsumexp is None else total - of_logsumexp * (1 / math.log(2))

        shape = logsumexp.shape
        delta = Proxy(self._names.fresh("delta"), torch.float32, self._device, shape, layout.contiguous_strides(shape))
        node = Node(_SOFTMAX_BACKWARD, (result, grad, grad_logsumexp), {}, delta, (), self._node.location)
        builder = PrimBuilder(node, self._names, self._machine, Ranges(()), in_place=False, in_triton=True)
        self._before += builder.apply(rule)
        return delta


# It only gives a name to the kernel that computes `delta`.
_SOFTMAX_BACKWARD = replace(LOOKUP, fn=torch.ops.aten._softmax_backward_data.default)


def _spelled(root: Scalar, operands: Operands) -> str:
    """Return a text that is equal for two masks if they compute the same from their operands."""
    numbers = {scalar: n for n, scalar in enumerate(in_order([root]))}
    places = {operand: n for n, operand in enumerate(operands) if isinstance(operand, Proxy)}
    steps = [(s.op, s.dtype, [numbers[o] for o in s.operands], s.tensor and places[s.tensor], s.value) for s in numbers]
    return repr((steps, [None if operand in places else operand for operand in operands]))
