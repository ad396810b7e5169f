"""The lookasides for `backward`.

Where all of the history is the call's own, the trace gets one node that returns the gradients of the leaves. What the
engine would then do with each is recorded like the program's own code: the leaf's hooks, and the update of its `grad`.
Lowering can put the ops of the backward in the place of that node.

Anywhere else the trace calls the real `backward`, as an opaque node that cannot be undone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch import autograd
from jitcore.frontend import kinds
from jitcore.frontend.guards import batches
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import EngineRun, TensorContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.frontend.lookasides.torch import grad_attribute, stale_reads
from jitcore.frontend.lookasides.torch.tensors import call_opaque, is_argument, mark_irreversible
from jitcore.ir import gradients, wrapping
from jitcore.ir.values import leaves, values_in

# The engine may then run hooks and Functions that earlier segments made, which share Python state with this one.
AFTER_A_BOUNDARY = "the engine has to run its backward, after an earlier boundary"


@lookaside(Tensor.backward)
def _backward_method(
    rec: TensorContext,
    fn: Any,
    /,
    self: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    inputs: Any = None,
) -> None:
    if type(self) not in kinds.PLAIN_TENSORS and not wrapping.is_wrapper(self):
        return rec.fall_back(
            "it calls the backward of a subclass", fn, self, gradient, retain_graph, create_graph, inputs
        )
    return _backward(rec, torch.autograd.backward, self, gradient, retain_graph, create_graph, inputs=inputs)


def _as_list(given: Any) -> list[Any]:
    return [*given] if type(given) in (tuple, list) else [given]


@lookaside(torch.autograd.backward)
def _backward(
    rec: TensorContext,
    fn: Any,
    /,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    grad_variables: Any = None,
    inputs: Any = None,
) -> None:
    if inputs is not None and not kinds.is_tensor(inputs):  # it is often the generator `model.parameters()`
        inputs = rec.call(list, rec.call(dict.values, inputs) if type(inputs) is dict else inputs)
    args = tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs
    if reason := _fallback_reason(rec, args):
        return rec.fall_back(reason, fn, *args)
    roots, seeds, inputs = data.unpack(rec, (tensors, grad_tensors, inputs))
    roots, wanted = _as_list(roots), None if inputs is None else _as_list(inputs)
    seeds = [None] * len(roots) if seeds is None else _as_list(seeds)
    rec.builder.symbolic((roots, seeds, wanted))
    if rec.fallback or not all(map(_is_tracked, roots)):
        return rec.fall_back("its backward has no history to start from", fn, *args)
    return _record_backward(rec, args, roots, seeds, wanted)


def _record_backward(
    rec: TensorContext, args: tuple[Any, ...], roots: list[Any], seeds: list[Any], wanted: list[Any] | None
) -> None:
    """Record a call of `torch.autograd.backward` with `args`, of which the three lists are the unpacked tensors."""
    fn, (retain_graph, create_graph, grad_variables) = torch.autograd.backward, args[2:5]
    steps = autograd.steps_behind(roots)
    found = autograd.leaves_by_arrival(steps)
    older = inputs_with_history(rec)
    if _has_hooks_on_nodes(rec, found):
        return rec.fall_back("a leaf's node in the autograd graph has hooks", fn, *args)
    rec.dynamic.floats_vary = True  # an optimizer reads its step count with `item`
    is_plain = not rec.truth(create_graph) and grad_variables is None and len(seeds) == len(roots) and wanted != []
    if wanted:
        chosen = set(map(id, wanted))
        is_plain &= all(map(_is_tracked_leaf, wanted))
        found = [leaf for leaf in found if id(leaf) in chosen]
    if is_plain and found and _is_own_history(rec, steps, older) and _can_accumulate(rec, found):
        return _record_gradients(rec, roots, seeds, found, retain_graph is not None and rec.truth(retain_graph))
    if rec.follows_boundary:
        return rec.call_at_boundary(AFTER_A_BOUNDARY, fn, *args)
    return _record_engine_run(rec, fn, args, found, older)


def _fallback_reason(rec: TensorContext, args: tuple[Any, ...]) -> str | None:
    """Return why a backward with these arguments cannot be recorded in either way, or None if it can."""
    builder = rec.builder
    if rec.pure or builder.checkpointed or builder.is_in_function:
        return "it calls backward inside an autograd.Function or a checkpoint"
    if builder.transforms.is_open:
        return "it calls backward inside a torch.func transform or a level of forward-mode AD"
    if not is_argument(rec, args) or any(
        kinds.is_a(leaf, kinds.SCALARS) and builder.known(leaf) for leaf in leaves(args)
    ):
        return "it passes objects to backward"
    if not all(stale_reads.is_self_contained(rec, hook) for hook in builder.hooks):
        return "its backward runs a hook that the call has registered, and that may share Python state with the call"
    if any(stale_reads.may_read_writes(rec, backward) for backward in builder.backwards):
        return "it runs a backward that may read Python state that the call has written"
    return None


def _is_tracked(value: Any) -> bool:
    return kinds.is_tensor(value) and value.requires_grad


def _is_tracked_leaf(value: Any) -> bool:
    return _is_tracked(value) and value.is_leaf


def inputs_with_history(rec: TensorContext) -> list[Tensor]:
    """Return the inputs of the trace so far that are not leaves, and guard which ones those are."""
    tracked = [*filter(_is_tracked, rec.builder.inputs.values())]
    return [tensor for tensor in tracked if not _is_leaf(rec, tensor)]


def _is_leaf(rec: TensorContext, tensor: Any) -> bool:
    is_plain = type(tensor) in kinds.PLAIN_TENSORS
    return (is_plain and rec.sources.batches.lacks(tensor, batches.HISTORY)) or rec.sources.attribute(tensor, "is_leaf")


def _has_hooks_on_nodes(rec: TensorContext, found: list[Tensor]) -> bool:
    guarded = [leaf for leaf in found if rec.sources.get(leaf)]
    rec.sources.read_call(autograd.has_accumulator_hooks, *guarded)
    return autograd.has_accumulator_hooks(*found)


def _is_own_history(rec: TensorContext, steps: list[Any], older: list[Tensor]) -> bool:
    """Return whether the call has made all these steps, and they do nothing but pass gradients on to the leaves."""
    builder = rec.builder
    inner = [step for step in steps if not autograd.is_accumulator(step)]
    if any(autograd.sequence_number(step) < rec.flags.first_step for step in inner):
        return False
    if not {tensor.grad_fn for tensor in older}.isdisjoint(inner):  # another thread numbers its steps apart
        return False
    is_reentrant = any(
        "backward" in getattr(backward, "__code__", _backward.__code__).co_names for backward in builder.backwards
    )
    retains = any(node.op.fn is Tensor.retain_grad for node in builder.nodes)
    has_wrappers = any(map(wrapping.is_wrapper, builder.inputs.values()))
    return not (builder.hooks or is_reentrant or retains or has_wrappers)


def _can_accumulate(rec: TensorContext, found: list[Tensor]) -> bool:
    """Return whether each leaf is in the trace and not frozen, and has no `grad` or one that the engine adds to."""

    def suits(leaf: Any) -> bool:
        if not rec.builder.known(leaf) or not leaf.requires_grad or leaf.layout is not torch.strided:
            return False
        old = grad_attribute.read(rec, leaf)
        return old is None or (type(old) is Tensor and old.layout is torch.strided and not old.requires_grad)

    guarded = [leaf for leaf in found if rec.sources.get(leaf)]
    rec.sources.read_call(autograd.has_other_grad_dtype, *guarded)
    return not autograd.has_other_grad_dtype(*found) and all(map(suits, found))


def _hooks(rec: TensorContext, leaf: Tensor, table: Any) -> list[Any]:
    """Return and guard the hooks in one of a leaf's two tables."""
    hooks = table.__get__(leaf)
    if (hooks is None or not rec.sources.get(hooks)) and rec.sources.batches.lacks(leaf, batches.HOOKS[table]):
        return []
    return rec.call(list, rec.call(rec.call(getattr, rec.sources.slot(leaf, table), "values")))


# A backward in the trace


def _record_gradients(rec: TensorContext, roots: list[Any], seeds: list[Any], found: list[Any], retains: bool) -> None:
    builder = rec.builder
    options: dict[str, Any] = {"copies": True} if builder.backwards else {}  # a Function may return a tensor of its own
    args = roots, seeds, found, retains
    before = _gradient_states(builder.inputs.values())

    arrived: list[tuple[Tensor, Tensor | None]] = []

    def run() -> gradients.Gradients:
        with autograd.only_noting_gradients(found, arrived), torch.autograd.set_multithreading_enabled(not rec.dry):
            raw = rec.native(torch.autograd.grad, roots, found, seeds, retain_graph=retains, allow_unused=True)
        arrived.clear()
        if _overlap([*raw, *seeds]):
            rec.stop("eager would leave two gradients in the same memory")
            return _as_eager_keeps(found, raw, seeds)
        given = {_torch.storage_id(seed) for seed in seeds if seed is not None}
        return gradients.settled(found, raw, lambda each: bool(options) or _torch.storage_id(each) in given)

    try:
        results = builder.record(gradients.GRADIENTS, (args, options), run)
    except Exception:
        rec.stop("its backward raises")
        with torch.no_grad():  # eager has accumulated these by now
            for leaf, gradient in arrived:
                _accumulate(rec, leaf, *gradients.settled([leaf], (gradient,), lambda each: True))
        raise
    if before != _gradient_states(builder.inputs.values()):
        rec.stop("the backward of an autograd.Function changes the grad of a tensor")
    if not rec.fallback and (absent := tuple(n for n, result in enumerate(results) if result is None)):
        builder.nodes[-1].kwargs["absent"] = absent
    pending = [*zip(found, results)][::-1]
    del results
    with torch.no_grad():
        while pending:
            _accumulate(rec, *pending.pop())


def _gradient_states(objects: Iterable[Any]) -> dict[int, tuple[int, int]]:
    """Return the identity and the version of the `grad` of each leaf that has one."""
    grads = ((id(each), each.grad) for each in objects if kinds.is_tensor(each) and each.is_leaf)
    return {key: (id(grad), _torch.version(grad)) for key, grad in grads if grad is not None}


def _overlap(tensors: list[Any]) -> bool:
    """Return whether two of these tensors are different views of the same contiguous memory."""
    dense = {
        id(t): t for t in tensors if t is not None and t.layout is torch.strided and t.numel() and t.is_contiguous()
    }
    starts = [(_torch.storage_id(tensor), tensor.storage_offset()) for tensor in dense.values()]
    return len(set(starts)) < len(starts)


def _as_eager_keeps(found: list[Any], raw: gradients.Gradients, seeds: list[Any]) -> gradients.Gradients:
    """Return settled gradients, of which those that are different views of one tensor stay so."""
    others: list[Any] = [*raw, *seeds]

    def settle(leaf: Tensor, gradient: Tensor | None) -> Tensor | None:
        del others[0]
        return gradients.settled([leaf], (gradient,), lambda each: any(each is other for other in others))[0]

    return tuple(map(settle, found, raw))


def _accumulate(rec: TensorContext, leaf: Any, gradient: Any) -> None:
    """Record what the engine does with the gradient of a leaf."""
    own = gradient
    for hook in _hooks(rec, leaf, autograd.GRADIENT_HOOKS):
        if (result := rec.call(hook, gradient)) is not None:
            gradient = _checked_result(rec, result, gradient)
        own = None  # the hook may have kept it
    if gradient is None:
        return
    if (old := rec.call(getattr, leaf, "grad")) is not None:
        rec.call(Tensor.add_, old, gradient)
    elif gradient is own or gradient.layout is not torch.strided:
        rec.call(setattr, leaf, "grad", gradient)
    else:
        copy = partial(gradients.as_gradient, leaf, gradient)
        rec.call(setattr, leaf, "grad", rec.builder.record(gradients.AS_GRADIENT, ((leaf, gradient), {}), copy))
    for hook in _hooks(rec, leaf, autograd.ACCUMULATION_HOOKS):
        if rec.call(hook, leaf) is not None:
            rec.stop("its backward raises")
            raise RuntimeError("Tensor post accumulate grad hooks should return None.")


def _checked_result(rec: TensorContext, result: Any, gradient: Any) -> Any:
    """Return what a hook has returned for a gradient, or raise if the engine would refuse it."""
    if not kinds.is_tensor(result):
        rec.stop("its backward raises")
        raise TypeError(f"expected Variable, but hook returned '{type(result).__name__}'")
    if gradient is None or (result.dtype, result.device, result.shape) != (
        gradient.dtype,
        gradient.device,
        gradient.shape,
    ):
        rec.stop("its backward raises")
        raise RuntimeError("a hook has changed the type or the size of a gradient")
    return result


# A backward that the engine runs


def _leaves_behind(*tensors: Tensor) -> set[int]:
    return {id(step.variable) for step in autograd.steps_behind(tensors) if autograd.is_accumulator(step)}


def _all_hooks(rec: TensorContext, found: list[Any]) -> Iterator[Any]:
    for leaf in found:
        for table in (autograd.GRADIENT_HOOKS, autograd.ACCUMULATION_HOOKS):
            yield from _hooks(rec, leaf, table) if rec.sources.get(leaf) else (table.__get__(leaf) or {}).values()


def _record_engine_run(rec: TensorContext, fn: Any, args: tuple[Any, ...], found: list[Any], older: list[Any]) -> None:
    if rec.dry:
        rec.stop("planning cannot undo a backward that torch runs")
    if not all(stale_reads.is_self_contained(rec, hook) for hook in _all_hooks(rec, found)):
        return rec.fall_back(
            "a backward that torch runs has a hook that may share Python state with the call", fn, *args
        )
    script, inputs = rec.sources.script, [*rec.builder.inputs.values()]
    earlier = rec.flags.engine_run
    changed = {*(earlier.changed if earlier else ()), *map(id, grad_attribute.flush(rec))}
    outside = ""
    if older:  # these decide which leaves get a gradient
        arguments = ", ".join(map(rec.sources.expression, older))
        outside = script.bind("leaves_behind", f"{script.constant(_leaves_behind)}({arguments})")
    reached_outside, before = _leaves_behind(*older), _gradient_states(inputs)
    old = (each.grad for each in (*found, *inputs) if kinds.is_tensor(each) and each.is_leaf)
    accumulated = [gradient for gradient in old if gradient is not None and rec.builder.known(gradient)]
    call_opaque(rec, gradients.run_engine, accumulated, *args)
    if not rec.fallback:  # in another call, it may add to those that it has now left alone
        rec.builder.nodes[-1].writes = values_in((rec.builder.nodes[-1].writes, rec.builder.symbolic(accumulated)))
    mark_irreversible(rec)
    changed |= {*map(id, found), *(key for key, _ in _gradient_states(inputs).items() - before.items())}
    rec.flags.engine_run = EngineRun(changed, outside, reached_outside)
    return None
