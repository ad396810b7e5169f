"""`torch.compile(fn, backend="jitcore")`: Dynamo's graph goes to the same recorder, on its first real call."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from jitcore import options as option_parser
from jitcore.executors.registry import validate
from jitcore.frontend import Recorder
from jitcore.frontend.lookasides.registry import family
from jitcore.frontend.lookasides.torch import tensors
from jitcore.inspection.owners import Graph
from jitcore.runtime.function import wrap


def backend(
    graph: torch.fx.GraphModule, example_inputs: Any, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The example inputs are ignored: their strides may be a fake kernel's guess."""
    if mode not in (None, "default"):
        raise ValueError(f"the jitcore backend has no mode {mode!r}; pass jit's keywords in options=")
    for module in graph.modules():
        if recompile := getattr(module, "real_recompile", None):  # a lazy graph has no code yet
            recompile()
    jitted = wrap(graph.forward, option_parser.parse(options or {}, validate))
    jitted._cache.sizes_seen.declared = _symbolic_inputs(graph)
    run = Graph(jitted).run
    return lambda *args: run(*args)  # Dynamo sets attributes on it


def _symbolic_inputs(graph: torch.fx.GraphModule) -> dict[int, tuple[bool, ...]]:
    """What Dynamo has made symbolic, after a change or for `mark_dynamic`, is so from the first recording."""
    examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    numbers = [example.shape if isinstance(example, torch.Tensor) else (example,) for example in examples]
    flags = [tuple(isinstance(number, torch.SymInt) for number in each) for each in numbers]
    return {position: each for position, each in enumerate(flags) if any(each)}


def _is_higher_order(name: str) -> Callable[[Any], bool]:
    return lambda fn: isinstance(fn, torch._ops.HigherOrderOperator) and fn.name() == name


def _as_function(forward: Any, backward: Any, marks: dict[str, Any]) -> Any:
    """The autograd.Function that Dynamo took apart into two graphs."""
    run_forward, run_backward = forward.forward, backward.forward
    dirty, constant = (tuple(marks.get(name, ())) for name in ("dirty_idx", "non_differentiable_idx"))
    # In torch 2.10 both graphs take an unused `ctx`, and the backward leaves out what the forward closed over.
    unused = (None,) * ("args_tensor_mask" in marks)

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            result, kept = run_forward(*unused, *args)
            results = result if isinstance(result, tuple) else (result,)
            ctx.mark_dirty(*[results[index] for index in dirty])
            ctx.mark_non_differentiable(*[results[index] for index in constant])
            ctx.save_for_backward(*[value if isinstance(value, torch.Tensor) else None for value in kept])
            ctx.others = [None if isinstance(value, torch.Tensor) else value for value in kept]
            return result

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            kept = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others)]
            result = run_backward(*unused, *grads, *kept)
            results = tuple(result) if isinstance(result, (list, tuple)) else (result,)
            return results + (None,) * (len(ctx.needs_input_grad) - len(results))

    return Traced


@family(_is_higher_order("autograd_function_apply"))
def _apply_function(rec: Recorder, fn: Any, forward: Any, backward: Any, /, *args: Any, **marks: Any) -> Any:
    rec.sources.guard_identity(forward)
    rec.sources.guard_identity(backward)
    function = _as_function(forward, backward, marks)
    return rec.call(rec.call(getattr, function, "apply"), *args)


@family(_is_higher_order("tag_activation_checkpoint"))
def _checkpoint(rec: Recorder, fn: Any, body: Any, /, *args: Any, **options: Any) -> Any:
    # Which values a selective policy saves changes no result.
    return rec.call(checkpoint, rec.call(getattr, body, "forward"), *args, use_reentrant=False)


@family(lambda fn: type(fn) is types.FunctionType and fn.__name__ == "_lower_version_count_by_1")
def _assign_data(rec: Recorder, fn: Any, tensor: torch.Tensor, /) -> Any:
    """The last step of Dynamo's `x.data = y`."""
    return tensors.call_opaque(rec, fn, tensor)
