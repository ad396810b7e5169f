"""Reads and steers the autograd engine, its hooks and its version counters."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any

import torch

C: Any = torch._C

FunctionBase: type = C._FunctionBase  # the C base class of an autograd.Function's `ctx`
InferenceGuard: type = C._InferenceMode  # the context manager behind `torch.inference_mode`
set_grad_enabled = C._set_grad_enabled
keeps_graph = C._autograd._get_current_graph_task_keep_graph  # the `retain_graph` of the running backward pass
current_autograd_node = C._current_autograd_node  # the graph node that the engine is running, or None
next_sequence_number = C._autograd._get_sequence_nr  # the number that this thread's next graph node will get
bump_versions = C._increment_version
_register_hook = torch.Tensor.register_hook  # a program may replace it with a wrapper that calls this one
set_versions = C._autograd._unsafe_set_version_counter
is_whole_pass = torch.autograd.Variable._execution_engine.is_checkpoint_valid  # it was given no `inputs`
# The descriptors of a tensor's `grad`, and of its two tables of hooks, each of which is None or a dict.
GRAD, GRADIENT_HOOKS, ACCUMULATION_HOOKS = map(
    vars(C.TensorBase).get, ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")
)
_dtype, _grad_dtype = attrgetter("dtype"), attrgetter("grad_dtype")
_gradient_hooks, _accumulation_hooks = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")

# The attributes in which `save_for_backward`, `mark_dirty` and `mark_non_differentiable` leave their arguments on an
# autograd.Function's `ctx`, until `apply` takes them. They are not in `vars(ctx)`.
CONTEXT_SLOTS = ("to_save", "dirty_tensors", "non_differentiable")
# The attribute in which the metaclass of autograd.Function keeps the class of a Function's graph nodes.
NODE_CLASS_ATTRIBUTE = "_backward_cls"


def version(tensor: torch.Tensor) -> int:
    """Return a tensor's count of writes, or 0 for an inference tensor, which keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def sequence_number(node: Any) -> int:
    """Return the number of a node of the autograd graph. Each thread numbers its nodes in order of creation."""
    return node._sequence_nr()


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is one of the zero tensors of autograd's formulas, which have no memory."""
    return tensor._is_zerotensor()


def untied_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias that passes gradients on to `tensor`'s history without keeping `tensor` itself alive."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """Return the innermost pair of pack and unpack hooks for saved tensors, or None if there is none."""
    return C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Remove all of this thread's saved-tensor hooks for the duration of the block."""
    removed = []
    while hooks := saved_tensor_hooks():
        removed.append(hooks)
        C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            C._autograd._push_saved_tensors_default_hooks(*hooks)


def checks_for_nan() -> bool:
    """Return whether anomaly mode has the engine test each gradient for NaN."""
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def without_nan_checks() -> AbstractContextManager[None]:
    """Return a context in which the engine can run on fake tensors, whose values anomaly mode cannot test."""
    return torch.autograd.set_detect_anomaly(True, check_nan=False) if checks_for_nan() else nullcontext()


def register_hook(tensor: torch.Tensor, hook: Any) -> Any:
    """Call `tensor.register_hook`, after bringing the tensor's `grad_fn` up to date.

    Without that, torch crashes on a view that has not been used since its base was written. Removing dead code can
    leave such a view.
    """
    _ = tensor.grad_fn
    return _register_hook(tensor, hook)


def hook_table(tensor: Any) -> dict[int, Any]:
    """Install and return the dict that `tensor.register_hook` will fill. Like the hooks, it outlives the tensor."""
    hooks: dict[int, Any] = OrderedDict()
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(tensor)
    return hooks


def requested_gradients() -> list[Any] | None:
    """Return the `inputs` of all the backward passes under way, or None if no such pass can be found.

    The engine does not say which gradients it captures, so they are read from the frames that called it. The stacks of
    all threads are searched, since on CUDA the caller waits in another thread.
    """
    entry = torch.autograd.graph._engine_run_backward.__code__
    found: list[Any] | None = None
    frame: Any
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is entry:
                args = frame.f_locals["args"]
                found = [*(found or ()), *(args[3] if len(args) > 3 else frame.f_locals["kwargs"].get("inputs", ()))]
            frame = frame.f_back
    return found


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Have the engine call a function when the running backward pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(node: Any) -> bool:
    """Return whether the running backward pass runs a node of the graph, or returns the gradient that reaches it."""
    try:
        return C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses to answer for a leaf whose gradient `autograd.grad` returns
        return True


def wanted_inputs(node: Any) -> tuple[int, ...]:
    """Return the numbers of those edges of a node along which the running backward pass needs a gradient."""
    return tuple(n for n, (parent, _) in enumerate(node.next_functions) if parent is not None and will_run(parent))


def has_hooks(tensors: Iterable[Any]) -> bool:
    """Return whether one of these tensors has a hook for its gradient."""
    return any(map(_gradient_hooks, tensors)) or any(map(_accumulation_hooks, tensors))


@contextmanager
def without_hooks(tensors: Iterable[Any]) -> Iterator[None]:
    """Keep the engine from calling the hooks that `register_hook` has put on these tensors."""
    removed = [(hooks, dict(hooks)) for hooks in map(_gradient_hooks, tensors) if hooks]
    try:
        for hooks, _ in removed:
            hooks.clear()
        yield
    finally:
        for hooks, contents in removed:
            hooks.update(contents)


@contextmanager
def only_noting_gradients(leaves: Sequence[Any], arrived: list[tuple[Any, Any]]) -> Iterator[None]:
    """Have the engine append each leaf and its gradient to `arrived`, in place of calling the leaf's hooks."""
    tables = [*map(_gradient_hooks, leaves)]
    with without_hooks(leaves):
        handles = [leaf.register_hook(lambda grad, leaf=leaf: arrived.append((leaf, grad))) for leaf in leaves]
        try:
            yield
        finally:
            for leaf, handle, table in zip(leaves, handles, tables):
                handle.remove()
                if table is None:
                    leaf._backward_hooks = None


def has_accumulator_hooks(*leaves: Any) -> bool:
    """Return whether Python code has hooked the graph node that accumulates the gradient of one of the leaves."""
    # Such a node refers to its leaf, and lives only as long as something else refers to it.
    for leaf in (leaf for leaf, count in zip(leaves, map(C.TensorBase._use_count, leaves)) if count > 1):
        if leaf.requires_grad and leaf.is_leaf:
            node = torch.autograd.graph.get_gradient_edge(leaf).node
            for register in (node.register_hook, node.register_prehook):
                with register(print) as handle:
                    if len(handle.hooks_dict_ref() or ()) > 1:
                        return True
    return False


def has_other_grad_dtype(*leaves: Any) -> bool:
    """Return whether one of the leaves has been told to take gradients of another dtype than its own."""
    return [*map(_grad_dtype, leaves)] != [*map(_dtype, leaves)]


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())


def is_accumulator(step: Any) -> bool:
    return type(step) is C._functions.AccumulateGrad


def saves_tensors(step: object) -> bool:
    """Return whether a graph node is of a class that can hold saved tensors, which a backward pass frees."""
    step_class: type = type(step)
    return _has_saved_slots(step_class)


@cache
def _has_saved_slots(step_class: type) -> bool:
    return any(name.startswith("_raw_saved") for name in dir(step_class))


def steps_behind(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Return the nodes of the autograd graph behind some tensors, each after those to which it passes gradients."""
    order: list[Any] = []
    seen: set[Any] = {None}
    edge_of = torch.autograd.graph.get_gradient_edge
    stack: list[tuple[Any, bool]] = [(t.grad_fn or edge_of(t).node, False) for t in tensors]
    while stack:
        step, expanded = stack.pop()
        if expanded:
            order.append(step)
        elif step not in seen:
            seen.add(step)
            stack += [(step, True), *((parent, False) for parent, _ in step.next_functions)]
    return order


def leaves_by_arrival(steps: Iterable[Any]) -> list[torch.Tensor]:
    """Return the leaves of a graph in the order in which the engine, which runs later nodes first, finishes them."""
    last: dict[Any, None] = {}
    for step in sorted(steps, key=sequence_number, reverse=True):
        for accumulator in filter(is_accumulator, (step, *(parent for parent, _ in step.next_functions))):
            last.pop(accumulator, None)
            last[accumulator] = None
    return [accumulator.variable for accumulator in last]


def graph_task() -> int:
    """Return the id of the backward pass that is running."""
    return C._current_graph_task_id()


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor of which `tensor` is a view, or `tensor` itself if it is not a view."""
    return tensor if tensor._base is None else tensor._base
