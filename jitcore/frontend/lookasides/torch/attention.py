"""The lookasides for `flex_attention`, for its operator in Dynamo's graphs, and for `create_mask`.

The Python code of `flex_attention` and `create_block_mask` is interpreted, so their checks and errors are eager's. The
score function and the mask function are recorded on tensors of one element, and become the bodies of one node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import flex
from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch.control_flow import problem_with
from jitcore.ir import checks, traits
from jitcore.ir.attention import FlexAttention, MaskMaker, PointFunction
from jitcore.ir.attention.chunks import Attention
from jitcore.ir.attention.functions import POSITIONS
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, leaves, storages_of

Recorded = tuple[PointFunction, tuple[Any, ...]]  # a function, and the tensors and numbers that it has captured


class _Unrecordable(Exception):
    """Raised when a function cannot be a body. Its text is a clause about that function."""


def _is_called_by(rec: TensorContext, name: str) -> bool:
    return bool(rec.frames) and flex.is_code_of(rec.frames[-1].function.__code__, name)


def _obstacle(rec: TensorContext) -> str | None:
    """Return where the program is, if a node with bodies cannot be recorded there."""
    return "a backward" if rec.pure else "a torch.func transform" if rec.builder.transforms.is_open else None


# The steps around the operator


@family(flex.is_entry_point)
def _flex_attention(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if place := _obstacle(rec):
        return rec.fall_back(f"it calls flex_attention in {place}", fn, *args, **kwargs)
    flex.import_dynamo()
    return rec.enter(fn, *args, **kwargs)


@family(flex.validates_device)
def _validate_device(rec: TensorContext, fn: Any, query: Any, /, *others: Any) -> Any:
    """Let a plan take meta tensors, which stand for a GPU's."""
    return None if rec.dry and rec.call(getattr, query, "is_meta") else rec.enter(fn, query, *others)


@family(flex.marks_static)
def _mark_static(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Skip the marks that `flex_attention` sets only under Dynamo."""
    return None if _is_called_by(rec, "flex_attention") else rec.enter(fn, *args, **kwargs)


@family(flex.looks_for_symbols)
def _has_unbacked_symbols(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Say no when torch 2.14 checks a block mask. Reading the offsets of the queries would fix their sizes."""
    return not _is_called_by(rec, "_validate_block_mask_shape") and rec.enter(fn, *args, **kwargs)


@lookaside(torch.compile)
def _compile(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep recording a `create_block_mask` that hands itself to Dynamo, as it does for `_compile=True`."""
    return args[0] if _is_called_by(rec, "create_block_mask") else rec.enter(fn, *args, **kwargs)


@family(flex.annotates)
def _annotate(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return nullcontext()


@family(flex.makes_empty_block_mask)
def _empty_block_mask(rec: TensorContext, fn: Any, query: Any, key: Any, /) -> Any:
    """Make the block mask of a call that has none, without the checked stores by which torch transposes its block."""
    cls, block_size = flex.empty_block_mask_parts()
    options = {"dtype": torch.int32, "device": rec.call(getattr, query, "device")}
    blocks = rec.call(torch.ones, (1,) * 3, **options), rec.call(torch.zeros, (1,) * 4, **options), None, None
    return rec.call(cls, (1, 1), *blocks, *blocks, block_size, flex.keeps_everything())


@family(flex.transposes_blocks)
def _transpose_blocks(rec: TensorContext, fn: Any, counts: Any, indices: Any, /, *columns: Any) -> Any:
    """Transpose the blocks that `create_block_mask` has listed, without torch's stores at indices.

    Those could raise, so they would keep all the work alive in a call that never reads the blocks. Here each row of
    `indices` is known to be a permutation, whose inverse gives each block's place in the list. From torch 2.14
    on, it is also given the number of `columns`, which is then the length of such a row.
    """
    if not any(flex.is_code_of(frame.function.__code__, "create_block_mask") for frame in rec.frames):
        return rec.enter(fn, counts, indices, *columns)
    dense = rec.call(torch.lt, rec.call(torch.argsort, indices, -1), rec.call(torch.unsqueeze, counts, -1))
    return rec.call(flex.block_lister(), rec.call(torch.transpose, dense, -2, -1))


# The nodes


@family(flex.is_operator)
def _operator(rec: TensorContext, fn: Any, /, *args: Any) -> Any:
    """Record the operator. In Dynamo's graphs it has two more arguments, with what its functions have captured."""
    query, key, value, score_mod, block_mask, scale, _, *lifted = args
    in_eager = fn if lifted else flex.forward_through_dynamo
    if place := _obstacle(rec):
        return rec.fall_back(f"it calls flex_attention in {place}", in_eager, *args)

    def record() -> Any:
        *blocks, mask_mod = rec.call(tuple, block_mask)
        of_score, of_mask = lifted or ((), ())
        # A kernel is written for the number and the size of its heads, however often those change.
        data.specialize(rec, [rec.call(torch.Tensor.size, t, dim) for t in (query, key, value) for dim in (1, 3)])
        # These are the types that Dynamo shows the functions, and so the ones that they see in eager.
        device, tracked = rec.call(getattr, query, "device"), rec.call(getattr, query, "requires_grad")
        dtypes = rec.call(getattr, query, "dtype"), *[torch.int32] * len(POSITIONS)
        score, of_score = _record_function(rec, score_mod, dtypes, device, of_score, tracked=tracked)
        mask_mod = flex.keeps_everything() if mask_mod is None else mask_mod
        mask, of_mask = _record_function(rec, mask_mod, dtypes[1:], device, of_mask)
        data.specialize(rec, block_size := flex.block_size(tuple(blocks)))
        outline = *(None if part is None else 1 for part in blocks[:-2]), *block_size
        allows_tf32 = device.type != "cpu" and rec.sources.read_call(flex.allows_tf32)
        call = FlexAttention(Attention(score, mask, outline, allows_tf32))
        arguments = query, key, value, scale, of_score, of_mask
        has_no_values = rec.builder.is_in_branch or query.is_meta or type(query) is _torch.FakeTensor
        rec.flags.attentions += 1
        op = _op(rec, "flex_attention", call, *score.traces, *mask.traces)
        return _run(rec, op, call.without_values if has_no_values else call, *arguments)

    return _or_in_eager(rec, "flex_attention", record, lambda: rec.native(in_eager, *args))


@dataclass
class _PendingMask:
    """What `create_block_mask` gets in place of its mask, and hands straight on to the reduction to blocks."""

    fn: Any
    args: tuple[Any, ...]


@family(flex.makes_mask)
def _create_mask(
    rec: TensorContext, fn: Any, /, mod_fn: Any, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, device: Any = None
) -> Any:
    pending = _PendingMask(fn, (mod_fn, B, H, Q_LEN, KV_LEN, device))
    if _is_called_by(rec, "create_block_mask"):
        return pending
    return _record_mask(rec, pending, {}, lambda: rec.native(fn, *pending.args))


@family(flex.reduces_mask)
def _reduce_mask(rec: TensorContext, fn: Any, mask: Any, /, *args: Any, **blocks: Any) -> Any:
    if type(mask) is not _PendingMask:
        return rec.enter(fn, mask, *args, **blocks)
    data.specialize(rec, blocks)
    return _record_mask(rec, mask, blocks, lambda: rec.native(fn, rec.native(mask.fn, *mask.args), **blocks))


def _record_mask(rec: TensorContext, mask: _PendingMask, blocks: dict[str, Any], in_eager: Callable[[], Any]) -> Any:
    def record() -> Any:
        function, *sizes, device = mask.args
        if place := _obstacle(rec):
            raise _Unrecordable(f"is called in {place}")
        if device is None:
            device = rec.call(torch.accelerator.current_accelerator) or "cpu"
        data.specialize(rec, device)
        classify, takes_score = flex.classifier()
        dtypes = [torch.int64] * len(POSITIONS)
        if rec.call(classify, function) is takes_score:
            dtypes.insert(0, torch.get_default_dtype())
        recorded, captured = _record_function(rec, function, dtypes, device, (), under_dynamo=False)
        sizes[:2] = (1 if size is None else size for size in sizes[:2])
        op = _op(rec, "create_mask", MaskMaker(recorded), *recorded.traces)
        return _run(rec, op, op.fn, tuple(sizes), device, captured, **blocks)

    return _or_in_eager(rec, "create_mask", record, in_eager)


def _op(rec: TensorContext, name: str, fn: Any, *bodies: Trace) -> Op:
    return Op(rec.builder.names.fresh(name), fn, Kind.SOURCE, bodies=bodies)


def _run(rec: TensorContext, op: Op, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`, and append a node of `op` for that call."""
    if not all(kinds.is_tensor(leaf) or kinds.is_atom(leaf) for leaf in leaves((args, kwargs))):
        raise _Unrecordable("comes with arguments that are neither tensors nor numbers")
    return rec.builder.record(op, (args, kwargs), lambda: rec.native(fn, *args, **kwargs))


def _or_in_eager(rec: TensorContext, name: str, record: Callable[[], Any], in_eager: Callable[[], Any]) -> Any:
    """Return `record()`. If that fails, make eager's call, which raises eager's error if the program is at fault."""
    try:
        return record()
    except _Unrecordable as error:
        problem = str(error)
    except Exception as error:
        if flex.ends_recomputation(error):
            raise
        problem = f"cannot be recorded: {type(error).__name__}"
    reason = f"a function of its {name} {problem}"
    try:
        result = in_eager()
    except Exception:
        if rec.may_catch():
            rec.stop(reason)
        raise
    rec.stop(reason)
    return result


# Recording a function


def _record_function(
    rec: TensorContext,
    function: Any,
    dtypes: Sequence[torch.dtype],
    device: Any,
    extras: Any,
    *,
    tracked: bool = False,
    under_dynamo: bool = True,
) -> Recorded:
    """Record `function(*point, *extras)` for a point of these dtypes. With `tracked`, the score requires grad.

    The function runs at the first point, and not on fake tensors, so that what it leaves in a cache is real. It may
    have no other effects if eager would run it `under_dynamo`.
    """
    builder, effects = rec.builder, len(rec.effects.log)
    objects = {value: reference() for reference, value in builder.table.values()}
    outer, builder.nodes = builder.nodes, []
    try:
        with _at_one_point(rec, under_dynamo=under_dynamo):
            point = [torch.zeros((), dtype=dtype, device=device) for dtype in dtypes]
            point[0].requires_grad_(tracked)
            own = tuple(map(builder.values.define, point, ("score", *POSITIONS)[-len(point) :]))
            result = rec.call(function, *point, *extras)
        if rec.fallback or not kinds.is_tensor(result):
            raise _Unrecordable("returns no tensor")
        output = builder.value_of(result)
    finally:
        nodes, builder.nodes = builder.nodes, outer
    nodes = _without_numbers(rec, own, nodes)
    logged = [leaf for effect in rec.effects.log[effects:] for leaf in leaves(effect.args)]
    inside = {*own, *(out for node in nodes for out in node.outputs)}
    if logged and (under_dynamo or not inside.isdisjoint(map(builder.known, logged))):
        raise _Unrecordable("has side effects")
    recorded = _divided(rec, "score" if len(own) > len(POSITIONS) else "mask", own, nodes, output)
    objects |= builder.inputs | {value: reference() for reference, value in builder.table.values()}
    return recorded, tuple(objects[value] for value in recorded.prologue.inputs)


@contextmanager
def _at_one_point(rec: TensorContext, *, under_dynamo: bool) -> Iterator[None]:
    """Have `x[i]` be a gather in each op of the block, and hide what those ops save from a checkpoint."""
    builder, flags, before = rec.builder, rec.flags, rec.builder.around
    outer = builder.is_in_function, flags.is_in_attention

    @contextmanager
    def around(arguments: Any) -> Iterator[None]:
        with before(arguments), flex.tensor_lookups():
            yield

    builder.around, builder.is_in_function, flags.is_in_attention = around, True, under_dynamo
    try:
        with _torch.without_saved_tensor_hooks():
            yield
    finally:
        builder.around, (builder.is_in_function, flags.is_in_attention) = before, outer


def _without_numbers(rec: TensorContext, own: tuple[Value, ...], nodes: list[Node]) -> list[Node]:
    """Move to the outer trace the nodes that compute or check numbers from older numbers and sizes. Return the rest."""
    inside, rest = set(own), []
    for node in nodes:
        has_tensors = any(isinstance(value, Proxy) for value in (*node.inputs, *node.outputs))
        if inside.isdisjoint(node.inputs) and (node.op.kind is Kind.NUMBER or not has_tensors):
            rec.builder.nodes.append(node)
        else:
            rest.append(node)
            inside.update(node.outputs)
    if any(node.op.fn in checks.TESTS for node in rest):
        raise _Unrecordable("depends on the values of its tensors")
    if any(node.op.bodies for node in rest):
        raise _Unrecordable("applies an autograd.Function or another operator that takes functions")
    if problem := problem_with(rest, own):
        raise _Unrecordable(problem)
    return rest


def _divided(rec: TensorContext, name: str, own: tuple[Value, ...], nodes: list[Node], output: Value) -> PointFunction:
    """Divide a function's nodes between its prologue and its body. Both get the constants of one element."""
    written = storages_of(proxy for node in nodes for proxy in node.writes)
    varying, prologue, body = set(own), [], []
    for node in nodes:
        # `vmap` has to see a draw, in order to refuse it.
        is_pinned = traits.has(node, Trait.DRAWS) or not written.isdisjoint(storages_of(node.outputs))
        if is_pinned or not varying.isdisjoint(node.inputs):
            body.append(node)
            varying.update(node.outputs)
            continue
        prologue.append(node)
        takes_tensors = any(isinstance(value, Proxy) for value in node.inputs)
        if not takes_tensors and all(isinstance(out, Proxy) and not out.ndim for out in node.outputs):
            body.append(node)
    operands = tuple(value for value in free_values(body, [output]) if value not in own)
    needed = {*operands, *(value for node in prologue for value in node.inputs)}
    prologue = [node for node in prologue if node not in body or not needed.isdisjoint(node.outputs)]
    names, mode = rec.builder.names, rec.builder.mode()
    return PointFunction(
        Trace(
            names.fresh(f"{name}_operands"), free_values(prologue, operands), prologue, operands, names, ambient=mode
        ),
        Trace(names.fresh(f"{name}_mod"), (*own, *operands), body, (output,), names, ambient=mode),
    )
