"""The lookaside for torch's ops, and the functions by which other lookasides record a node.

A call of an op becomes one node of the source trace. A query of metadata leaves no node and gives a constant, unless it
asks about a dynamic size.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import callables, flex, operators, transforms
from jitcore._torch.settings import attention_order
from jitcore.frontend import kinds, subclasses
from jitcore.frontend.builder import ArgumentSnapshot, needs_value
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch import numpy_scalars, patches, stale_reads, switches, transfers
from jitcore.frontend.lookasides.torch.writes import attempted_writes, first_tensor, silent_writes
from jitcore.interpreter import MISSING
from jitcore.ir import gradients, rnn, traits
from jitcore.ir.trace import Kind, Node, Op
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The functions and methods whose answers follow from metadata, which the guards and checks fix.
_METADATA = _names(
    "size dim ndimension stride numel nelement __len__ is_contiguous is_floating_point is_complex is_signed "
    "element_size get_device is_conj is_neg is_inference is_same_size result_type promote_types can_cast dim_order "
    "broadcast_shapes has_names _is_zerotensor _parse_to"
)
# Those among them whose answers depend on sizes or strides, which may be dynamic.
_SIZE_QUERIES = _names("size stride numel nelement __len__ is_contiguous is_same_size dim_order broadcast_shapes")
# These expose a tensor's memory, run Python code from C, or act on the autograd graph in ways that a trace cannot.
_UNRECORDABLE = _names(
    "numpy __array__ __array_wrap__ __dlpack__ storage untyped_storage _typed_storage apply_ map_ map2_ "
    "share_memory_ from_numpy frombuffer from_file _make_subclass as_subclass "
    "register_post_accumulate_grad_hook"
)
# These change the tensor object or its place in the autograd graph, so they are opaque nodes.
_GRAPH_EDITS = _names("requires_grad_ detach_ retain_grad register_hook setattr set_")
_INDEX_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_SEQUENCE_METHODS = ("__iter__", "__getitem__", "__len__")


def _is_plain_argument(leaf: Any) -> bool:
    """Return whether a node can take `leaf` as it is: a tensor, a generator, a constant, or a class like `float`."""
    if needs_value(leaf) or kinds.is_atom(leaf) or kinds.is_a(leaf, (enum.Enum, *kinds.SCALARS)):
        return True
    return any(leaf is cls for cls in (bool, int, float, complex, torch.Tensor)) or kinds.is_tensor_type(leaf)


def is_argument(rec: PythonContext, value: Any) -> bool:
    """Return whether an op can be given `value` without running any of the program's code."""
    return all(_is_plain_argument(leaf) for leaf in leaves(data.unpack(rec, value)))


def _guard_offsets(rec: TensorContext, tensor: Any) -> None:
    """Guard the storage offset of every input that shares memory with `tensor`.

    Offsets are not guarded by default, since few programs depend on them.
    """
    builder = rec.builder
    proxy = builder.value_of(tensor)
    rec.dynamic.frozen |= tensor in rec.dynamic
    for value, obj in builder.inputs.items():
        if proxy and isinstance(value, Proxy) and value.storage is proxy.storage and (source := rec.sources.get(obj)):
            rec.sources.guard_value(f"{source.variable}.storage_offset()", value.offset, f"the offset of {source.path}")


@family(_torch.is_operator)
@family(kinds.is_tensor_type)
@lookaside(torch.Tensor)
def call(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run and record a call of a torch function, a tensor method, or a Python operator on tensors."""
    name = _builtin_name(fn)
    if reason := _fallback_reason(rec, fn, name):
        return rec.fall_back(reason, fn, *args, **kwargs)
    if name in ("size", "stride"):  # the answer is a constant, so a dimension given as a tensor has to be one too
        args = (*args[:1], *(_as_dimension(rec, dim) for dim in args[1:]))
        kwargs = {key: _as_dimension(rec, given) if key == "dim" else given for key, given in kwargs.items()}
    arguments, objects = _unpacked(rec, fn, (args, kwargs))
    if objects := objects or [*_overriding(rec, (*args, *kwargs.values()))]:
        if type(fn) is types.FunctionType:
            return rec.enter(fn, *args, **kwargs)
        return rec.fall_back(f"it passes {kinds.describe(objects[0])} to {name or fn}", fn, *args, **kwargs)
    if patches.is_patched(rec, fn, first_tensor(*arguments)):
        return rec.enter(fn, *args, **kwargs)
    if numpy_scalars.are_among(rec, arguments):
        if type(fn) is types.FunctionType:  # it may compute with them by NumPy's rules
            return rec.enter(fn, *args, **kwargs)
        arguments = numpy_scalars.as_python_numbers(rec, fn, arguments)
    _guard_arguments(rec, fn, arguments)
    if name in _SIZE_QUERIES and rec.dynamic.observer:
        answer = _query_dynamic_sizes(rec, fn, arguments)
        if answer is not MISSING:
            return answer
    if _reads_metadata(name, len(args) + len(kwargs)):
        _make_constant(rec, arguments, keeps_numbers=name == "result_type")
        return fn(*args, **kwargs)
    with stale_reads.watching_kernels(rec, fn) if _has_unknown_kernels(fn) else nullcontext():
        return _record_op(rec, fn, name, arguments, args, kwargs)


def _unpacked(rec: PythonContext, fn: Any, given: Any) -> tuple[Any, list[Any]]:
    """Return the arguments of `fn` as a node holds them, and the objects among them that no node can take."""
    # The constructor of a wrapper subclass is Python code, which may keep an argument or read its fields by name.
    arguments = data.unpack(rec, given, exact=kinds.is_a(fn, type) and hasattr(fn, "__tensor_flatten__"))
    return arguments, [x for x in leaves(arguments) if not (_is_plain_argument(x) or kinds.is_named_constant(x))]


@lookaside(torch.Tensor.requires_grad_)
def _require_grad(rec: TensorContext, fn: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `requires_grad_`, unless the call has given the tensor a history. A node would end the fragment."""
    is_own = type(tensor) is torch.Tensor and rec.builder.known(tensor) and not rec.sources.get(tensor)
    turns_on = not kwargs and len(args) < 2 and all(flag is True for flag in args)
    if is_own and turns_on and tensor.grad_fn is not None and not rec.builder.transforms.is_open:
        return tensor
    return call(rec, fn, tensor, *args, **kwargs)


def _edits_graph(name: str, tensors: list[Any]) -> bool:
    """Return whether a call has to be opaque for changing a tensor object or its place in the autograd graph.

    A transform makes leaves of its own wrappers, which never leave the node that lowering makes of it.
    """
    return name in _GRAPH_EDITS and not (name == "requires_grad_" and any(map(transforms.is_wrapped, tensors)))


def _as_dimension(rec: PythonContext, dim: Any) -> Any:
    """Return a dimension that is a number or a tensor of one integer as a constant, and anything else unchanged."""
    is_integer = kinds.is_tensor(dim) and rec.call(getattr, dim, "ndim") == 0 and dim.dtype in _INDEX_DTYPES
    return data.as_index(rec, dim) if is_integer or kinds.is_atom(dim) else dim


def _builtin_name(fn: Any) -> str:
    """Return the name under which this module's tables list `fn`, or "" for a custom op, whose name means nothing."""
    if not _torch.operator_name(fn):
        return getattr(fn, "__name__", "")
    name = traits.name(fn)
    # An overload that reads metadata is recorded like any other op.
    return name if not name or name in _GRAPH_EDITS else fn.__name__


def _overriding(rec: PythonContext, arguments: Iterable[Any]) -> Iterator[Any]:
    """Yield the numbers, strings and containers among the arguments whose classes change how torch reads them."""
    for argument in arguments:
        if type(argument) in kinds.ATOMS or kinds.is_tensor(argument) or kinds.is_a(argument, type):
            continue
        is_sequence = kinds.is_a(argument, (tuple, list))
        hooks = ("__torch_function__", *(_SEQUENCE_METHODS if is_sequence else ()))
        found = (rec.class_attribute(type(argument), hook) for hook in hooks)
        if any(method is not MISSING and type(method) not in kinds.C_DESCRIPTORS for method in found):
            yield argument
        elif is_sequence:
            yield from _overriding(rec, kinds.contents(argument))


def _fallback_reason(rec: PythonContext, fn: Any, name: str) -> str | None:
    """Return why `fn` cannot be recorded here whatever its arguments are, or None if it can."""
    if name in _UNRECORDABLE or traits.has(fn, Trait.EXTERNAL_EFFECT):
        return f"it calls {name or fn}, which a trace cannot replay"
    qualified = _torch.operator_name(fn)
    if (body := _torch.custom_op_body(qualified)) and stale_reads.may_read_writes(rec, body):
        return f"the custom op {qualified} may read Python state that the call has written"
    return None


def _guard_arguments(rec: TensorContext, fn: Any, arguments: Any) -> None:
    """Add the guards that the arguments of `fn` need beyond those that every input of a trace has."""
    for leaf in leaves(arguments):
        # The trace holds an instance of a subclass of a number or of str as a constant.
        if kinds.is_a(leaf, kinds.SCALARS) and not kinds.is_atom(leaf):
            data.specialize(rec, leaf)
        elif kinds.is_named_constant(leaf):
            data.specialize(rec, data.unpack(rec, leaf))
    if traits.has(fn, Trait.ADDRESSES_STORAGE) and (tensor := first_tensor(*arguments)) is not None:
        _guard_offsets(rec, tensor)


def _reads_metadata(name: str, argument_count: int) -> bool:
    """Return whether a call only reads metadata. `Tensor.type` does so unless it is given a type to convert to."""
    return name in _METADATA or name == "storage_offset" or (name == "type" and argument_count == 1)


def _make_constant(rec: PythonContext, arguments: Any, *, keeps_numbers: bool) -> None:
    """Guard the metadata of the tensors among the arguments and specialize the numbers, so that a query is constant.

    Pass `keeps_numbers` if the answer depends only on the type of a number, which is the same in every call.
    """
    for leaf in leaves(arguments):
        if kinds.is_tensor(leaf):
            rec.builder.value_of(leaf)
        elif not keeps_numbers:
            rec.builder.specialize(leaf)


def _record_op(rec: TensorContext, fn: Any, name: str, arguments: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op and append its node. `arguments` is the unpacked form of `(args, kwargs)`."""
    tensors = [leaf for leaf in leaves(arguments) if kinds.is_tensor(leaf)]
    if problem := _unsupported_tensor(rec, tensors):
        return rec.fall_back(f"it uses {problem}", fn, *args, **kwargs)
    if transfers.pins_argument(fn) and tensors:  # it returns its argument if that is pinned, which no guard covers
        call_opaque(rec, torch.Tensor.is_pinned, tensors[0])
    edits_graph = _edits_graph(name, tensors)
    is_opaque = _is_cudnn_rnn(fn, tensors) or transfers.pins(fn, kwargs) or edits_graph or _is_composed_in_python(fn)
    op = rec.builder.op(fn, Kind.OPAQUE if is_opaque else Kind.SOURCE)
    if rec.dry:
        _stop_if_irreversible(rec, fn, name, arguments, tensors)
    switches.guard_for_op(rec, fn, tensors)
    try:
        result = _record(rec, op, arguments, args, kwargs, silent_writes(fn, *arguments))
    except Exception as error:
        _stop_if_values_are_missing(rec, name or fn, tensors, error)
        rec.builder.note_attempted_writes(attempted_writes(fn, *arguments), tensors)
        raise
    transfers.keep_in_order(rec, op)
    if edits_graph and rec.sources.get(first_tensor(*arguments)) and not gradients.sets_requires_grad(fn, args):
        mark_irreversible(rec)
    return result


def _unsupported_tensor(rec: PythonContext, tensors: list[Any]) -> str | None:
    """Describe one of these tensors that a trace cannot take, or return None if it can take them all."""
    return next(filter(None, (subclasses.unsupported(t) for t in tensors if not rec.builder.known(t))), None)


def _is_composed_in_python(fn: Any) -> bool:
    """Return whether `fn` is a custom op with a kernel in Python that lowering would run once, without any guards."""
    keys = operators.python_kernels(fn) if _has_unknown_kernels(fn) else ()
    return any(key.startswith(("CompositeImplicit", "Autograd", "Autocast")) for key in keys)


def _has_unknown_kernels(fn: Any) -> bool:
    """Return whether `fn` is a custom op that neither communicates nor was made by `torch.library.custom_op`."""
    is_custom = traits.has(fn, Trait.CUSTOM) and not traits.has(fn, Trait.COLLECTIVE)
    return is_custom and not _torch.custom_op_body(_torch.operator_name(fn))


def _is_cudnn_rnn(fn: Any, tensors: list[Any]) -> bool:
    """Return whether a call runs one of cuDNN's RNNs.

    Lowering must not run these. Even on fake tensors they use and replace the dropout state of the device.
    """
    return traits.has(fn, Trait.RECURRENT) and any(map(rnn.runs_in_cudnn, tensors))


def _stop_if_irreversible(rec: PythonContext, fn: Any, name: str, arguments: Any, tensors: list[Any]) -> None:
    """Stop a dry run before an op whose effect could not be undone."""
    args, kwargs = arguments
    if _is_cudnn_rnn(fn, tensors) and rnn.has_dropout(args, kwargs):
        rec.stop("planning cannot undo the draws of a cuDNN RNN's dropout; plan it in eval mode or on meta tensors")
    if name in _GRAPH_EDITS and rec.sources.get(first_tensor(args, kwargs)):
        rec.stop(f"planning cannot undo {name} on an argument")


def _record(rec: TensorContext, op: Op, arguments: Any, args: Any, kwargs: dict[str, Any], writes: Any = ()) -> Any:
    """Run `op` and append its node. `writes` lists the tensors that it may write without bumping their version."""
    order = attention_order()
    try:
        return rec.builder.record(op, arguments, lambda: rec.native(op.fn, *args, **kwargs), writes)
    finally:
        switches.follow_attention_order(rec, order)


def _query_dynamic_sizes(rec: TensorContext, fn: Any, arguments: Any) -> Any:
    """Record a query of sizes so that it gives run-time numbers. Return `MISSING` if no argument is dynamic."""
    builder, (args, kwargs) = rec.builder, arguments
    for leaf in leaves(arguments):
        if kinds.is_tensor(leaf):
            builder.value_of(leaf)
        elif leaf not in rec.dynamic:
            builder.specialize(leaf)
    if not any(leaf in rec.dynamic for leaf in leaves(arguments)):
        return MISSING
    result = fn(*args, **kwargs)
    fn, args = (torch.Tensor.size, (*args, 0)) if fn.__name__ == "__len__" else (fn, args)
    node = Node(builder.op(fn, Kind.NUMBER), *builder.symbolic((args, kwargs)))
    return builder.finish(node, ArgumentSnapshot(builder, []), result)


def _stop_if_values_are_missing(rec: TensorContext, op: Any, tensors: list[Any], error: Exception) -> None:
    """Stop if an op has raised `error` only because its tensors have no values."""
    if _needs_values(error) and rec.builder.is_in_branch:
        rec.stop(f"a function of its torch.cond or torch.while_loop calls {op}, whose sizes may depend on values")
    if _needs_values(error) and any(type(t) is _torch.FakeTensor or t.is_meta for t in tensors):
        rec.stop(f"{op} needs the values of a meta or fake tensor")


def _needs_values(error: Exception) -> bool:
    """Return whether an error looks like torch's refusal to compute without the values of a tensor."""
    if flex.ends_recomputation(error):
        return False
    return type(error).__module__.startswith("torch.") or isinstance(error, NotImplementedError) or "meta" in str(error)


def mark_irreversible(rec: TensorContext) -> None:
    """Note that the effect of the op that was recorded last cannot be undone."""
    node = next((node for node in reversed(rec.builder.nodes) if node.observed), None)
    if node and node.observed and not rec.fallback:
        node.observed = node.observed._replace(irreversible=True)


def call_opaque(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call and record it as an opaque node, which lowering leaves as it is. It may take any objects."""
    arguments = data.unpack(rec, (args, kwargs))
    for leaf in leaves(arguments):
        if not _is_plain_argument(leaf):
            rec.publish(leaf)
    return _record(rec, rec.builder.op(fn, Kind.OPAQUE), arguments, args, kwargs)


@lookaside(_torch.CustomOpDef.__call__)
def _call_custom_op(rec: PythonContext, fn: Any, definition: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call of a `torch.library.custom_op` as a call of its operator."""
    return rec.call(rec.call(getattr, definition, callables.CUSTOM_OP_OVERLOAD), *args, **kwargs)


@family(lambda fn: type(fn) is torch.jit.ScriptFunction)
def _call_scripted(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call of a TorchScript function as one opaque node."""
    if not rec.sources.get(fn) or not is_argument(rec, (args, kwargs)):
        return rec.fall_back("it passes objects to TorchScript", fn, *args, **kwargs)
    rec.sources.guard_identity(fn)
    return call_opaque(rec, fn, *args, **kwargs)
