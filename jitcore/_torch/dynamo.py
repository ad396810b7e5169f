"""Recognises the marks, wrappers and operators that `torch.compile` leaves in a program or a graph."""

from __future__ import annotations

import os
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator

_WRAPPERS = (os.path.join("torch", "_compile.py"), os.path.join("torch", "_dynamo", "eval_frame.py"))


def marked_dynamic(tensor: torch.Tensor) -> tuple[bool, ...]:
    """Return, for each dimension of a tensor, whether it was given to `mark_dynamic` or `maybe_mark_dynamic`."""
    marks = [vars(tensor).get(name, ()) for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")]
    return tuple(any(dim in each for each in marks) for dim in range(tensor.ndim))


def only_disables_dynamo(fn: Any) -> bool:
    """Return whether `fn` is a wrapper made by `torch.compiler.disable`, or by torch's internal version of it."""
    return type(fn) is FunctionType and fn.__code__.co_filename.endswith(_WRAPPERS) and "__wrapped__" in vars(fn)


def is_marked_as_disabled(fn: Any) -> bool:
    """Return whether `fn` is what `torch.compiler.disable` has made of a callable that is not torch's own."""
    if not only_disables_dynamo(fn) or not vars(fn).get("_torchdynamo_disable"):
        return False
    return not str(getattr(fn.__wrapped__, "__module__", "")).startswith("torch.")


def tags_modules_for_dynamo(fn: Any) -> bool:
    """Return whether `fn` is the hook that `torch.compile` patches into `Module.__init__` to track new modules."""
    return (
        type(fn) is FunctionType and fn.__qualname__ == "GenerationTracker.tag" and fn.__module__.startswith("torch.")
    )


def generate_code(graph: torch.fx.GraphModule) -> None:
    """Generate the `forward` methods of a graph and its subgraphs, which Dynamo puts off until their first call."""
    for module in graph.modules():
        if recompile := getattr(module, "real_recompile", None):
            recompile()


def example_inputs(graph: torch.fx.GraphModule) -> list[Any]:
    """Return the fake tensor or number that Dynamo traced with for each input of a graph, or None if it noted none."""
    return [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]


def applies_function(fn: Any) -> bool:
    """Return whether `fn` is the operator that applies an `autograd.Function`, given graphs of its two methods."""
    return isinstance(fn, HigherOrderOperator) and fn.name() == "autograd_function_apply"


def checkpoints(fn: Any) -> bool:
    """Return whether `fn` is the operator that runs a subgraph under activation checkpointing."""
    return isinstance(fn, HigherOrderOperator) and fn.name() == "tag_activation_checkpoint"


def lowers_version(fn: Any) -> bool:
    """Return whether `fn` is the last step of Dynamo's `x.data = y`, which takes back a bump of the version counter."""
    return type(fn) is FunctionType and fn.__name__ == "_lower_version_count_by_1"


class FunctionOptions(NamedTuple):
    """What the keywords of the operator that `applies_function` recognises say about the Function."""

    dirty: tuple[int, ...]  # the positions of the results that are arguments which the forward wrote to
    non_differentiable: tuple[int, ...]  # the positions of the results that have no gradient
    leading_arguments: tuple[None, ...]  # what both graphs take before their real arguments


def function_options(keywords: dict[str, Any]) -> FunctionOptions:
    """Decode the keywords of the operator that `applies_function` recognises."""
    takes_ctx = "args_tensor_mask" in keywords  # in torch 2.10, both graphs take an unused `ctx`
    return FunctionOptions(
        tuple(keywords.get("dirty_idx", ())),
        tuple(keywords.get("non_differentiable_idx", ())),
        (None,) if takes_ctx else (),
    )
