"""The lookasides for activation checkpointing."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils import checkpoint

from jitcore import _torch
from jitcore.frontend import origins
from jitcore.frontend.builder import Builder
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.frontend.recomputation import Recomputation
from jitcore.ir import codegen
from jitcore.ir.trace import Checkpoint, Kind, Node, Observed, Op, Trace, free_values
from jitcore.ir.values import Proxy, storages_of

_OPTIONS = ("use_reentrant", "preserve_rng_state", "determinism_check", "early_stop")


@lookaside(checkpoint.checkpoint)
def _checkpoint(rec: TensorContext, fn: Any, /, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the real `checkpoint`, and mark the nodes of `function` as checkpointed.

    The reentrant variant is an `autograd.Function`, and is interpreted like any other.
    """
    if kwargs.get("use_reentrant") is not False:
        return rec.call(rec.call(getattr, fn, "__wrapped__"), function, *args, **kwargs)
    builder, region = rec.builder, Checkpoint()
    if "context_fn" in kwargs:
        contexts = _contexts(rec, region, kwargs["context_fn"])
        kwargs["context_fn"] = lambda: contexts
    pending = [rec]  # the autograd graph keeps `recorded_once`, which must not keep the recorder alive

    recompute = function

    def recorded_once(*inner_args: Any, **inner_kwargs: Any) -> Any:
        nonlocal recompute
        if not pending:  # the backward of the recorded call is recomputing, which it does in eager
            if variables := still_recorded():
                variables.compare()
            return recompute(*inner_args, **inner_kwargs)
        inner = (recorder := pending.pop()).builder
        flags, attentions = recorder.flags, recorder.flags.attentions
        outer, inner.checkpointed = inner.checkpointed, region if torch.is_grad_enabled() else None
        try:
            with _noting_variables(recorder, still_recorded()):
                return recorder.call(function, *inner_args, **inner_kwargs)
        finally:
            inner.checkpointed = outer
            if flags.attentions > attentions:
                recompute = partial(_as_when_recorded, partial(recorder.plain_class(), dry=recorder.dry), function)

    recomputation = Recomputation(rec.location(), recorded_once, (*args, *kwargs.values()), builder)
    still_recorded = weakref.ref(recomputation)
    preserves = kwargs.get("preserve_rng_state", True)
    if not preserves and _torch.is_capturing():
        reason = "it checkpoints without the RNG state during a CUDA graph capture, where its draws cannot be told"
        return rec.fall_back(reason, fn, function, *args, **kwargs)
    start, before = len(builder.nodes), None if preserves else _random_states()
    try:
        result = fn.__wrapped__(recorded_once, *args, **kwargs)
    except Exception:
        if _writes_an_input(builder, builder.nodes[start:]):
            rec.stop("a checkpointed function raises after writing to an older tensor")
        raise
    recomputation.finish(builder.nodes[start:])
    rec.flags.recomputations.append(recomputation)
    if not preserves and _random_states() != before:
        rec.stop("it checkpoints random ops without the RNG state, so that eager draws again in the backward")
    if torch.is_grad_enabled() and not rec.fallback and _writes_an_input(builder, builder.nodes[start:]):
        _leave_to_torch(rec, region, start, args, {name: kwargs[name] for name in _OPTIONS if name in kwargs})
    return result


@contextmanager
def _noting_variables(rec: TensorContext, recomputation: Any) -> Iterator[None]:
    """Tell `recomputation` of the variables that the block reads, as well as any checkpoint around it."""
    outer = rec.sources.on_variable

    def note(holder: Any, key: Any) -> None:
        recomputation.note_read(
            holder, key, bool(rec.frames) and not origins.is_torch(rec.frames[-1].function.__code__)
        )
        if outer:
            outer(holder, key)

    rec.sources.on_variable = note
    try:
        yield
    finally:
        rec.sources.on_variable = outer


def _as_when_recorded(new_recorder: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` under a recorder whose trace is dropped.

    The node of `flex_attention` saves other tensors than eager does, and a checkpoint has to see the same ones again.
    """
    recorder = new_recorder()
    try:
        return recorder.run(function, args, kwargs)
    finally:
        recorder.release()


def _contexts(rec: TensorContext, region: Checkpoint, context_fn: Any) -> Any:
    """Return the result of a `context_fn`, in which the contexts of a selective checkpoint do nothing.

    Their policy goes to `region`. It decides only what is saved, so it needs no guards.
    """
    rec.builder.awaits_policy = region
    try:
        contexts = rec.call(context_fn)
    finally:
        rec.builder.awaits_policy = None
    if type(contexts) is not tuple or any(type(context) is not nullcontext for context in contexts):
        rec.stop("it checkpoints with a context_fn that is not that of a selective checkpoint")
    return contexts


@lookaside(checkpoint.create_selective_checkpoint_contexts)
def _selective(rec: TensorContext, fn: Any, /, policy_fn_or_list: Any, *args: Any, **kwargs: Any) -> Any:
    if (region := rec.builder.awaits_policy) is None:
        return rec.fall_back("it makes selective contexts outside a checkpoint", fn, policy_fn_or_list, *args, **kwargs)
    fn(policy_fn_or_list, *args, **kwargs)  # this raises eager's errors
    region.saves = partial(_saves, policy_fn_or_list)
    return nullcontext(), nullcontext()


def _saves(policy: Any, op: Any, *args: Any, **kwargs: Any) -> bool:
    """Return whether the policy of a selective checkpoint saves the results of a call of an ATen op."""
    if not callable(policy):
        return op in policy
    answer = policy(checkpoint.SelectiveCheckpointContext(is_recompute=False), op, *args, **kwargs)
    return answer is True or answer in (checkpoint.CheckpointPolicy.MUST_SAVE, checkpoint.CheckpointPolicy.PREFER_SAVE)


def _writes_an_input(builder: Builder, nodes: list[Node]) -> bool:
    return any(builder.is_input_storage(proxy.storage) for node in nodes for proxy in node.writes)


def _run_checkpointed(body: Callable[..., Any], saved: list[int], options: dict[str, Any], *args: Any) -> Any:
    """Run `body` under `checkpoint`, which checks the versions of the `saved` arguments alone."""
    if not torch.is_grad_enabled():
        return body(*args)
    return checkpoint.checkpoint(lambda held, *_: body(*held), args, *(args[n] for n in saved), **options)


def _leave_to_torch(
    rec: TensorContext, region: Checkpoint, start: int, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Replace the nodes from `start` on with one that runs them under the real `checkpoint`.

    They write to an older tensor, as a batch norm does. Eager's backward does so again, if it recomputes that far.
    """
    builder = rec.builder
    nodes = builder.nodes[start:]
    if region.saves or builder.checkpointed or not all(_is_plain_call(node, region) for node in nodes):
        rec.stop("a checkpointed function writes to an older tensor, which eager would do twice")
        return
    alive = {value for reference, value in builder.table.values() if reference() is not None}
    inputs, outputs = free_values(nodes), tuple(out for node in nodes for out in node.outputs if out in alive)
    written = storages_of(proxy for node in nodes for proxy in node.writes)
    writes = tuple(value for value in inputs if isinstance(value, Proxy) and value.storage in written)
    body = codegen.to_function(Trace("checkpointed", inputs, nodes, outputs, builder.names, ambient=builder.mode()))
    saved = [inputs.index(value) for value in map(builder.known, args) if value in inputs]
    op = Op(builder.names.fresh("checkpoint"), partial(_run_checkpointed, body, saved, options), Kind.OPAQUE)
    node = Node(op, inputs, {}, outputs, writes, nodes[0].location, builder.mode())
    node.note = "it writes to an older tensor, which its backward has to do again"
    node.observed = _merged([each.observed for each in nodes if each.observed], node)
    builder.nodes[start:] = [node]


def _is_plain_call(node: Node, region: Checkpoint) -> bool:
    return (
        node.op.kind is Kind.SOURCE and node.checkpointed is region and bool(node.observed and not node.observed.caught)
    )


def _merged(observed: list[Observed], node: Node) -> Observed:
    """Return what was observed of a node that stands for several others."""
    inputs = set(node.args)
    return Observed(
        {proxy: is_leaf for each in reversed(observed) for proxy, is_leaf in each.tracked.items() if proxy in inputs},
        frozenset(node.outputs).intersection(proxy for each in observed for proxy in each.tracked_results),
        irreversible=any(each.irreversible for each in observed),
        predictable=True,
        version_bumped=node.writes,
    )


def _random_states() -> list[Any]:
    """Return the states of the default generators of the CPU and of each CUDA device."""
    with _torch.without_modes():
        return [source.get_state().tolist() for source in (torch.default_generator, *torch.cuda.default_generators)]
