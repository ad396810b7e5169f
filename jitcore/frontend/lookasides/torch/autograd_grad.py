"""The lookaside for `torch.autograd.grad`.

If the call does nothing but compute gradients, lowering may put the ops of the backward in its place. Otherwise it is
an opaque node, in which the real engine runs.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from jitcore._torch import autograd, transforms
from jitcore.frontend import kinds
from jitcore.frontend.guards import batches
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.frontend.lookasides.torch import stale_reads
from jitcore.frontend.lookasides.torch.backward import AFTER_A_BOUNDARY, inputs_with_history
from jitcore.frontend.lookasides.torch.tensors import call_opaque, is_argument, mark_irreversible
from jitcore.ir import wrapping
from jitcore.ir.trace import Kind

_SIGNATURE = inspect.signature(torch.autograd.grad)
_TENSOR_PARAMETERS = ("outputs", "inputs", "grad_outputs")
_SWITCHES = ("retain_graph", "create_graph", "allow_unused", "materialize_grads")


@lookaside(torch.autograd.grad)
def _autograd_grad(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `torch.autograd.grad`, unless Python code that it runs could see stale state."""
    builder = rec.builder
    if builder.hooks or not is_argument(rec, (args, kwargs)):
        return rec.fall_back("it takes gradients through its own hooks", fn, *args, **kwargs)
    if any(stale_reads.may_read_writes(rec, backward) for backward in builder.backwards):
        return rec.fall_back(
            "it runs a backward that may read Python state that the call has written", fn, *args, **kwargs
        )
    arguments = _plain_arguments(*data.unpack(rec, (args, kwargs)))
    builder.symbolic(arguments)
    is_transformed = bool(arguments) and all(map(transforms.is_wrapped, arguments[0][1]))
    if rec.follows_boundary and not builder.transforms.is_open and inputs_with_history(rec):
        return rec.call_at_boundary(AFTER_A_BOUNDARY, fn, *args, **kwargs)
    if arguments and (is_transformed or _only_computes(rec, arguments[0][1])):
        result = builder.record(builder.op(fn, Kind.SOURCE), arguments, lambda: rec.native(fn, *args, **kwargs))
    else:
        result = call_opaque(rec, fn, *args, **kwargs)
    if not is_transformed and inputs_with_history(rec) and not (arguments and arguments[1]["retain_graph"]):
        mark_irreversible(rec)  # the call may have freed part of the caller's autograd graph
    return result


def _plain_arguments(args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the call's arguments as three lists and some switches, or None if it has any of the rarer arguments."""
    try:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
    except TypeError:
        return None
    roots, targets, seeds = (given.pop(name, None) for name in _TENSOR_PARAMETERS)
    roots, targets = _as_list(roots), _as_list(targets)
    seeds = [None] * len(roots) if seeds is None else _as_list(seeds)
    switches = {name: given.pop(name, _SIGNATURE.parameters[name].default) for name in _SWITCHES}
    is_usual = all(value is _SIGNATURE.parameters[name].default for name, value in given.items())
    is_usual &= all(value is None or type(value) is bool for value in switches.values())
    tensors = (*roots, *targets, *(seed for seed in seeds if seed is not None))
    if not (is_usual and roots and targets and all(type(tensor) in kinds.PLAIN_TENSORS for tensor in tensors)):
        return None
    if switches["retain_graph"] is None:
        switches["retain_graph"] = switches["create_graph"]
    return (roots, targets, seeds), switches


def _as_list(given: Any) -> list[Any]:
    return [*given] if type(given) in (tuple, list) else [given]


def _only_computes(rec: TensorContext, targets: list[Any]) -> bool:
    """Return whether taking the gradients of these tensors runs no hook and sets no `grad`, and guard that."""
    builder = rec.builder
    if builder.checkpointed or builder.is_in_function or rec.pure:
        return False
    if any(map(wrapping.is_wrapper, builder.inputs.values())):
        return False
    if any(node.op.fn is torch.Tensor.retain_grad for node in builder.nodes):
        return False
    with_history, older = {*map(id, inputs_with_history(rec))}, [each for each in targets if rec.sources.get(each)]
    if not with_history.isdisjoint(map(id, older)):  # the hooks of such a tensor are on its graph node, out of sight
        return False
    if not all(rec.sources.batches.lacks(leaf, batches.HOOKS[autograd.GRADIENT_HOOKS]) for leaf in older):
        return False
    return not rec.sources.read_call(autograd.has_other_grad_dtype, *older)
