"""Turns each node that `prepare_attention` has chosen or added into the launch of a kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from jitcore.ir.attention.chunks import Inputs
from jitcore.ir.attention.lowered import Backward, Forward, MaskRuns, SplitForward, Step
from jitcore.ir.trace import Kind, Node, Op, Trace, symbols_in, unlinked
from jitcore.ir.values import Names
from jitcore.kernel.attention import AttentionKernel, BackwardKernel, ForwardKernel, RunsKernel
from jitcore.kernel.attention.points import Point
from jitcore.kernel.machines import Machine
from jitcore.passes.attention.splitting import results_in_parts


def attention_kernels(trace: Trace, machines: Callable[[torch.device], Machine]) -> Trace:
    """Return the trace with a kernel in place of each such node."""

    def launch(node: Node) -> Node:
        if not (isinstance(node.op.fn, MaskRuns) or (isinstance(node.op.fn, Step) and node.kwargs)):
            return node
        name, describe = _KINDS[type(node.op.fn)]
        node = replace(_with_all_results(node, trace.names), origin=name)
        symbols = symbols_in([node], node.inputs)
        region = Trace(
            trace.names.fresh(f"fused_{name}"), node.inputs, [node], node.outputs, trace.names, "fuse", symbols=symbols
        )
        machine = machines((*node.outputs, *node.writes)[0].device)
        kernel = describe(node, name=f"fused_{name}", region=region, subkernels=[], machine=machine)
        op = Op(region.name, unlinked, Kind.KERNEL, bodies=(region,), description=kernel)
        return Node(op, (*region.inputs, *symbols), {}, region.outputs, node.writes, node.location)

    return trace.derive("attention kernels", [*map(launch, trace.nodes)])


def _with_all_results(node: Node, names: Names) -> Node:
    """Return a forward with a proxy for each result. A backward that runs it again leaves out those that were saved."""
    if not isinstance(node.op.fn, (Forward, SplitForward)) or all(node.result):
        return node
    spare = results_in_parts(Inputs(*node.args), getattr(node.op.fn, "parts", 1), names)
    return replace(node, result=tuple(out or other for out, other in zip(node.result, spare)))


def _runs(node: Node, **common: Any) -> AttentionKernel:
    fn: Any = node.op.fn
    sizes, _, operands = node.args
    point = Point(sizes)
    (keeps,) = point.evaluate(fn.formula, (*point.positions, *operands))
    return RunsKernel(point=point, keeps=keeps, block=fn.block, by_keys=fn.by_keys, **common)


def _of_either_direction(node: Node) -> dict[str, Any]:
    """Return the fields that a forward kernel and a backward kernel have in common, but for the score."""
    step: Any = node.op.fn
    inputs = Inputs(*node.args[: len(Inputs._fields)])
    point, runs = Point(inputs.sizes), node.kwargs.get("runs")
    (keeps,) = point.evaluate(step.formulas.mask, (*point.positions, *inputs.mask_operands))
    has_mask = runs or node.kwargs.get("runs_by_keys")
    fields = {"point": point, "inputs": inputs, "keeps": keeps if has_mask else None, "runs": runs}
    return fields | {"block": node.kwargs["block"], "allows_tf32": step.attention.allows_tf32}


def _forward(node: Node, **common: Any) -> AttentionKernel:
    fields = _of_either_direction(node)
    point, operands = fields["point"], fields["inputs"].score_operands
    (modified,) = point.evaluate(node.op.bodies[0], (point.score, *point.positions, *operands))
    return ForwardKernel(modified=modified, parts=getattr(node.op.fn, "parts", 1), **fields, **common)


def _backward(node: Node, **common: Any) -> AttentionKernel:
    fields, formula = _of_either_direction(node), node.op.bodies[0]
    point, operands = fields["point"], fields["inputs"].score_operands
    (_, lse, grad_out, _), totals = node.args[-2:]
    modified, grad_score, *lookups = point.evaluate(formula, (point.score, *point.positions, point.grad, *operands))
    formals = formula.inputs[len(formula.inputs) - len(operands) :]
    looked_in = {step.result: step.args[0] for step in formula.nodes if step.args and step.args[0] in formals}
    sums = []
    for element, grad in zip(formula.outputs[2::2], lookups[1::2]):
        if total := totals[formals.index(looked_in[element])]:
            sums.append((point.looked_up[element]._replace(tensor=total), grad))
    tensors = {"lse": lse, "grad_out": grad_out, "gradients": node.result, "delta": node.kwargs["delta"]}
    tensors["runs_by_keys"] = node.kwargs.get("runs_by_keys")
    return BackwardKernel(modified=modified, grad_score=grad_score, sums=sums, **tensors, **fields, **common)


_KINDS: dict[type, tuple[str, Callable[..., AttentionKernel]]] = {
    MaskRuns: ("mask_runs", _runs),
    Forward: ("flex_attention", _forward),
    SplitForward: ("flex_attention", _forward),
    Backward: ("flex_attention_backward", _backward),
}
