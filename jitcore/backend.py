"""The backend for `torch.compile(fn, backend="jitcore")`.

Dynamo's graph is treated as a Python function, and is recorded like any other on its first real call. The lookasides in
this module handle the operators that occur only in such graphs.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from jitcore import options as option_parser
from jitcore._torch import dynamo, frames, transforms
from jitcore.executors.registry import validate
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import family
from jitcore.frontend.lookasides.torch import tensors
from jitcore.inspection.owners import DynamoGraph
from jitcore.runtime.backward import chain, links, node, rerun, state
from jitcore.runtime.function import wrap

# The options for each mode of torch.compile. Kernels are tuned in every mode.
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True},
    "max-autotune-no-cudagraphs": {},
}


def backend(
    graph: torch.fx.GraphModule, example_inputs: Any, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Return a jitted callable that runs one of Dynamo's graphs. `options` holds keywords of `jitcore.jit`.

    The example inputs are ignored, because their strides may come from a fake kernel that differs from the real one.
    """
    if (mode := mode or "default") not in _MODES:
        raise ValueError(f"unknown mode {mode!r}; the valid ones are {', '.join(map(repr, _MODES))}")
    dynamo.generate_code(graph)
    _hide_backward_from_dynamo()
    jitted = wrap(graph.forward, option_parser.parse(_MODES[mode] | (options or {}), validate))
    jitted._cache.shape_profile.declared = _symbolic_inputs(graph)
    run = DynamoGraph(jitted).run
    called = {getattr(each.target, "__name__", "") for each in graph.graph.nodes}  # a wrapper may have the name
    if called.isdisjoint(opener.__name__ for opener in transforms.OPENERS):
        return lambda *args: run(*args)  # Dynamo sets attributes on the result, which a bound method would refuse

    def run_transforms(*args: Any) -> Any:
        # The graph has lost the `with` blocks that would undo the steps of a transform after an error.
        with transforms.unwinding(enters_dual_level=transforms.ENTER_DUAL_LEVEL.__name__ in called):
            return run(*args)

    return run_transforms


@functools.cache
def _hide_backward_from_dynamo() -> None:
    """Keep Dynamo out of our autograd nodes, which run under it when a compiled function takes gradients."""
    for module in (chain, links, node, rerun, state):
        members = [member for member in vars(module).values() if getattr(member, "__module__", "") == module.__name__]
        members += [method for member in members if isinstance(member, type) for method in vars(member).values()]
        for function in filter(inspect.isfunction, (getattr(member, "__func__", member) for member in members)):
            frames.keep_dynamo_out_of(function.__code__)


def _symbolic_inputs(graph: torch.fx.GraphModule) -> dict[int, tuple[bool, ...]]:
    """Return which sizes of each input Dynamo has made symbolic, by position. An int counts as a single size.

    Dynamo does so after it has seen a size change, or for `mark_dynamic`. These sizes are dynamic from the first
    recording.
    """
    examples = dynamo.example_inputs(graph)
    numbers = [example.shape if isinstance(example, torch.Tensor) else (example,) for example in examples]
    flags = [tuple(isinstance(number, torch.SymInt) for number in each) for each in numbers]
    return {position: each for position, each in enumerate(flags) if any(each)}


def _as_function(forward: Any, backward: Any, keywords: dict[str, Any]) -> Any:
    """Rebuild the `autograd.Function` that Dynamo split into a forward graph and a backward graph."""
    run_forward, run_backward = forward.forward, backward.forward
    dirty, non_differentiable, leading = dynamo.function_options(keywords)

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            result, residuals = run_forward(*leading, *args)
            results = result if isinstance(result, tuple) else (result,)
            ctx.mark_dirty(*[results[index] for index in dirty])
            ctx.mark_non_differentiable(*[results[index] for index in non_differentiable])
            ctx.save_for_backward(*[value if isinstance(value, torch.Tensor) else None for value in residuals])
            ctx.others = [None if isinstance(value, torch.Tensor) else value for value in residuals]
            return result

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            residuals = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others)]
            result = run_backward(*leading, *grads, *residuals)
            results = tuple(result) if isinstance(result, (list, tuple)) else (result,)
            # In torch 2.10 the graph gives no gradients for the tensors that the forward closed over.
            return results + (None,) * (len(ctx.needs_input_grad) - len(results))

    return Traced


@family(dynamo.applies_function)
def _apply_function(rec: PythonContext, fn: Any, forward: Any, backward: Any, /, *args: Any, **keywords: Any) -> Any:
    rec.sources.guard_identity(forward)
    rec.sources.guard_identity(backward)
    function = _as_function(forward, backward, keywords)
    return rec.call(rec.call(getattr, function, "apply"), *args)


@family(dynamo.checkpoints)
def _checkpoint(rec: PythonContext, fn: Any, body: Any, /, *args: Any, **options: Any) -> Any:
    """Record a checkpointed subgraph. A selective policy is ignored, since what is saved changes no result."""
    return rec.call(checkpoint, rec.call(getattr, body, "forward"), *args, use_reentrant=False)


@family(dynamo.lowers_version)
def _assign_data(rec: TensorContext, fn: Any, tensor: torch.Tensor, /) -> Any:
    """Record the last step of Dynamo's `x.data = y` as an opaque node."""
    return tensors.call_opaque(rec, fn, tensor)
