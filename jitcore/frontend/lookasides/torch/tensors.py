"""Calls of the torch API. Each becomes one node, or a constant where the guards settle its answer."""

from __future__ import annotations

import copy
import enum
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from jitcore import _torch
from jitcore._torch.settings import attention_order
from jitcore.frontend import kinds
from jitcore.frontend.builder import Watch, needs_value, opaque
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch import reach, switches, transfers
from jitcore.frontend.lookasides.torch.writes import silent_writes
from jitcore.interpreter import MISSING
from jitcore.ir import checks, rnn, traits
from jitcore.ir.trace import Kind, Node, Op
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves, map_leaves

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _names(
    "size dim ndimension stride numel nelement __len__ is_contiguous is_floating_point is_complex is_signed "
    "element_size get_device is_conj is_neg is_inference is_same_size result_type promote_types can_cast dim_order "
    "broadcast_shapes has_names _is_zerotensor _parse_to"
)
_ABOUT_SIZES = _names("size stride numel nelement __len__ is_contiguous is_same_size dim_order broadcast_shapes")
_METADATA_FIELDS = _names(
    "shape dtype device ndim layout requires_grad itemsize nbytes names is_cpu is_cuda is_meta is_mps is_xpu is_xla "
    "is_ipu is_mtia is_maia is_vulkan is_mkldnn is_nested is_quantized is_sparse is_sparse_csr"
)
_VIEW_FIELDS = _names("T mT H mH real imag")
_UNRECORDABLE = _names(
    "backward numpy __array__ __array_wrap__ __dlpack__ storage untyped_storage _typed_storage apply_ map_ map2_ "
    "share_memory_ from_numpy frombuffer from_file _make_subclass as_subclass "
    "register_post_accumulate_grad_hook"
)
# These act on the tensor object or its place in the autograd graph.
_GRAPH_EDITS = _names("requires_grad_ detach_ retain_grad register_hook setattr set_")


def _is_leaf(leaf: Any) -> bool:
    names_dtype = any(leaf is cls for cls in (bool, int, float, complex, torch.Tensor)) or kinds.is_tensor_type(leaf)
    return needs_value(leaf) or kinds.is_atom(leaf) or kinds.is_a(leaf, (enum.Enum, *kinds.SCALARS)) or names_dtype


def is_argument(rec: Recorder, value: Any) -> bool:
    """Whether an op can be given `value` without running the program's code."""
    return all(_is_leaf(leaf) for leaf in leaves(data.unpacked(rec, value)))


def _guard_offsets(rec: Recorder, tensor: Any) -> None:
    """A tensor's offset is left unguarded unless the program depends on it."""
    builder = rec.builder
    proxy = builder.value_of(tensor)
    rec.dynamic.frozen |= tensor in rec.dynamic
    for value, obj in builder.inputs.items():
        if proxy and isinstance(value, Proxy) and value.storage is proxy.storage and (shadow := rec.sources.get(obj)):
            rec.sources.guard_value(f"{shadow.variable}.storage_offset()", value.offset, f"the offset of {shadow.path}")


@family(_torch.is_operator)
@family(kinds.is_tensor_type)
@lookaside(torch.Tensor)
def call(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    builder, name = rec.builder, getattr(fn, "__name__", "")
    qualified = _torch.operator_name(fn)
    if name in _UNRECORDABLE or traits.has(fn, Trait.EXTERNAL_EFFECT):
        return rec.fall_back(f"it calls {name}, which a trace cannot replay", fn, *args, **kwargs)
    if (body := _torch.custom_op_body(qualified)) and reach.sees_writes(rec, body):
        reason = f"the custom op {qualified} may read Python state that the call has written"
        return rec.fall_back(reason, fn, *args, **kwargs)
    if name in ("size", "stride"):  # the answer is a constant, so a dimension given as a tensor has to be one too
        args = (*args[:1], *(data.index(rec, dim) for dim in args[1:]))
        kwargs = {key: data.index(rec, dim) for key, dim in kwargs.items()}
    plain = data.unpacked(rec, (args, kwargs))
    if odd := [leaf for leaf in leaves(plain) if not _is_leaf(leaf)]:
        if type(fn) is types.FunctionType:
            return rec.enter(fn, *args, **kwargs)
        return rec.fall_back(f"it passes {kinds.describe(odd[0])} to {name}", fn, *args, **kwargs)
    for leaf in leaves(plain):
        if kinds.is_a(leaf, kinds.SCALARS) and not kinds.is_atom(leaf):  # the trace holds it, so its value is guarded
            data.specialized(rec, leaf)
    if traits.has(fn, Trait.ADDRESSES_STORAGE):
        _guard_offsets(rec, next(filter(kinds.is_tensor, leaves(plain))))
    if name in _ABOUT_SIZES and rec.dynamic.observer and (found := _ask_about_sizes(rec, fn, plain)) is not MISSING:
        return found
    if name in _METADATA or name == "storage_offset" or (name == "type" and len(args) + len(kwargs) == 1):
        map_leaves(lambda leaf: builder.value_of(leaf) if kinds.is_tensor(leaf) else builder.specialize(leaf), plain)
        return fn(*args, **kwargs)
    tensors = [leaf for leaf in leaves(plain) if kinds.is_tensor(leaf)]
    operator_name = traits.name(fn)
    if operator_name == "pin_memory" and tensors:  # it returns its argument if that is pinned, which no guard covers
        call_opaque(rec, torch.Tensor.is_pinned, tensors[0])
    # On fake tensors too, cuDNN's RNNs would use and replace the dropout state that torch keeps for the device.
    recurrent = traits.has(fn, Trait.RECURRENT) and any(map(rnn.runs_in_cudnn, tensors))
    if recurrent and rec.dry and rnn.has_dropout(*plain):
        rec.stop("planning cannot undo the draws of a cuDNN RNN's dropout; plan it in eval mode or on meta tensors")
    stays_opaque = recurrent or transfers.pins(operator_name, kwargs) or name in _GRAPH_EDITS
    op = builder.op(fn, Kind.OPAQUE if stays_opaque else Kind.SOURCE)
    if name in _GRAPH_EDITS and rec.dry and rec.sources.get(args[0]):
        rec.stop(f"planning cannot undo {name} on an argument")
    switches.guard_for_op(rec, fn, tensors)
    try:
        result = _record(rec, op, plain, args, kwargs, silent_writes(fn, *plain))
    except Exception as error:
        if any(type(t) is _torch.FakeTensor or t.is_meta for t in tensors) and _needs_values(error):
            rec.stop(f"{name} needs the values of a meta or fake tensor")
        raise
    if operator_name in transfers.COPIES and not rec.fallback and builder.nodes[-1].op is op:
        transfers.keep_in_order(rec, builder.nodes[-1])
    if name in _GRAPH_EDITS and rec.sources.get(args[0]):
        _mark_irreversible(rec)
    return result


def _record(rec: Recorder, op: Op, plain: Any, args: Any, kwargs: dict[str, Any], writes: Any = ()) -> Any:
    order = attention_order()
    try:
        return rec.builder.record(op, plain, lambda: rec.native(op.fn, *args, **kwargs), writes)
    finally:
        switches.follow_attention_order(rec, order)


def _ask_about_sizes(rec: Recorder, fn: Any, plain: Any) -> Any:
    """The answer as run-time numbers, or MISSING if it is a constant."""
    builder, (args, kwargs) = rec.builder, plain
    for leaf in leaves(plain):
        if kinds.is_tensor(leaf):
            builder.value_of(leaf)
        elif leaf not in rec.dynamic:
            builder.specialize(leaf)
    if not any(leaf in rec.dynamic for leaf in leaves(plain)):
        return MISSING
    result = fn(*args, **kwargs)
    fn, args = (torch.Tensor.size, (*args, 0)) if fn.__name__ == "__len__" else (fn, args)
    node = Node(builder.op(fn, Kind.NUMBER), *builder.symbolic((args, kwargs)))
    return builder.finish(node, Watch(builder, []), result)


def _needs_values(error: Exception) -> bool:
    return type(error).__module__.startswith("torch.") or isinstance(error, NotImplementedError) or "meta" in str(error)


def _mark_irreversible(rec: Recorder) -> None:
    node = next((node for node in reversed(rec.builder.nodes) if node.observed), None)
    if node and node.observed and not rec.fallback:
        node.observed = node.observed._replace(irreversible=True)


def call_opaque(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call that lowering leaves as it is. Its arguments may be any objects."""
    plain = data.unpacked(rec, (args, kwargs))
    for leaf in leaves(plain):
        if not _is_leaf(leaf):
            rec.publish(leaf)
    return _record(rec, rec.builder.op(fn, Kind.OPAQUE), plain, args, kwargs)


@lookaside(_torch.CustomOpDef.__call__)
def _call_custom_op(rec: Recorder, fn: Any, definition: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(rec.call(getattr, definition, "_opoverload"), *args, **kwargs)


@family(lambda fn: type(fn) is torch.jit.ScriptFunction)
def _call_scripted(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not rec.sources.get(fn) or not is_argument(rec, (args, kwargs)):
        return rec.fall_back("it passes objects to TorchScript", fn, *args, **kwargs)
    rec.sources.guard_identity(fn)
    return call_opaque(rec, fn, *args, **kwargs)


@lookaside(torch.Tensor.register_hook)
def _register_hook(rec: Recorder, fn: Any, tensor: Any, hook: Any) -> Any:
    if rec.dry and rec.sources.get(tensor):
        rec.stop("planning cannot undo a hook on an argument")
    handle = call_opaque(rec, _torch.register_hook, tensor, hook)
    rec.builder.has_hooks = True
    if rec.sources.get(tensor):
        _mark_irreversible(rec)
    return handle


@lookaside(torch.utils.hooks.RemovableHandle.remove)
def _remove_hook(rec: Recorder, fn: Any, handle: Any, /) -> None:
    if rec.builder.known(handle):
        call_opaque(rec, fn, handle)
    else:
        rec.enter(fn, handle)


@lookaside(torch.autograd.grad)
def _differentiate(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if rec.builder.has_hooks or not is_argument(rec, (args, kwargs)):
        return rec.fall_back("it takes gradients through its own hooks", fn, *args, **kwargs)
    if any(reach.sees_writes(rec, backward) for backward in rec.builder.backwards):
        return rec.fall_back(
            "it runs a backward that may read Python state that the call has written", fn, *args, **kwargs
        )
    result = call_opaque(rec, fn, *args, **kwargs)
    if any(not t.is_leaf for t in rec.builder.inputs.values() if kinds.is_tensor(t)):
        _mark_irreversible(rec)  # it may have freed part of the caller's graph
    return result


@lookaside(torch.autograd.Variable, _torch.make_subclass)
def _wrap(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A new tensor object, such as a Parameter, on another's memory."""
    return call_opaque(rec, fn, *args, **kwargs)


def _deep_copy(tensor: torch.Tensor, shared: types.SimpleNamespace) -> torch.Tensor:
    return copy.deepcopy(tensor, shared.memo)


@lookaside(torch.Tensor.__deepcopy__, torch.nn.Parameter.__deepcopy__)
def _copy_deeply(rec: Recorder, fn: Any, tensor: Any, memo: Any, /) -> Any:
    if (
        rec.effects.outlives(memo)
        or rec.truth(rec.call(vars, tensor))
        or (tensor.is_leaf and rec.call(getattr, tensor, "grad") is not None)
    ):
        return rec.fall_back("it deep-copies a tensor that has a gradient or attributes", fn, tensor, memo)
    # Copies of views share their memory, so each run has a memo of its own.
    return call_opaque(rec, _deep_copy, tensor, memo.setdefault(_deep_copy, types.SimpleNamespace(memo={})))


@lookaside(torch.utils.hooks.BackwardHook.setup_input_hook, torch.utils.hooks.BackwardHook.setup_output_hook)
def _hook_module(rec: Recorder, fn: Any, hook: Any, values: Any, /) -> Any:
    """A module's backward hooks hang on graph nodes that pass its arguments and results through."""
    many = kinds.is_a(values, tuple)
    parts = rec.call(list, values) if many else [values]
    passed = call_opaque(rec, fn, hook, tuple(part if kinds.is_tensor(part) else None for part in parts))
    rec.builder.has_hooks = True
    parts = [new if kinds.is_tensor(old) else old for old, new in zip(parts, passed)]
    if all(new is None or not new.requires_grad for new in passed):
        return values
    return parts[0] if not many else tuple(parts) if type(values) is tuple else rec.call(type(values), *parts)


def format_tensor(rec: Recorder, fn: Any, tensor: Any, /, *spec: Any) -> Any:
    builder = rec.builder
    if tensor.requires_grad:  # the text names its grad_fn, so eager's own op has to make it
        proxy = builder.value_of(tensor)
        for node in (node for node in builder.nodes if proxy in node.outputs or proxy in node.writes):
            node.op = opaque(node.op)
    return call_opaque(rec, fn, tensor, *spec)


def read_attribute(rec: Recorder, tensor: Any, descriptor: Any) -> Any:
    name, builder = descriptor.__name__, rec.builder
    if name in _METADATA_FIELDS:
        builder.value_of(tensor)
        if name == "shape" and tensor in rec.dynamic:
            return call(rec, torch.Tensor.size, tensor)
        if name == "nbytes" and tensor in rec.dynamic:
            return rec.call(operator.mul, call(rec, torch.Tensor.numel, tensor), tensor.itemsize)
        return descriptor.__get__(tensor)
    if name in _VIEW_FIELDS:
        return call(rec, getattr, tensor, name)
    if name in ("data", "_version"):
        return call_opaque(rec, getattr, tensor, name)
    if name == "grad":
        return rec.sources.slot(tensor, descriptor)
    if name in ("is_leaf", "grad_fn") and builder.value_of(tensor):
        # Nothing in the call makes a leaf of a tensor with history, so the guard can hold whenever it is read.
        rec.sources.attribute(tensor, "is_leaf")
        if name == "is_leaf" or tensor.is_leaf:
            return descriptor.__get__(tensor)
        if not builder.is_input_storage(builder.known(tensor).storage) and kinds.is_builtin_type(type(tensor.grad_fn)):
            return (
                tensor.grad_fn
            )  # its class follows from the trace; to keep it or call its methods stops the recording
        if rec.sources.get(tensor) and not any(builder.known(tensor) in node.writes for node in builder.nodes):
            return rec.sources.slot(tensor, descriptor)
    return rec.fall_back(f"it reads a tensor's {name}", descriptor.__get__, tensor)


def read_wrapper(rec: Recorder, tensor: Any, name: str) -> Any:
    """One of the tensors in a wrapper that the trace knows, or MISSING for any other attribute."""
    proxy = rec.builder.known(tensor)
    if proxy is None or proxy.wrapping is None:
        return MISSING
    if name in proxy.wrapping.names:
        return call_opaque(rec, getattr, tensor, name)
    if name not in (*getattr(type(tensor), "__slots__", ()), *vars(tensor), "__dict__"):
        return MISSING
    changed = any(node.op is checks.REBIND and node.result is proxy for node in rec.builder.nodes)
    if changed or not (rec.sources.get(tensor) or proxy.wrapping.complete):
        rec.stop(f"it reads the {name} of a {type(tensor).__name__}, which an op has set")
    rec.dynamic.frozen |= tensor in rec.dynamic and not rec.sources.get(tensor)  # it may hold sizes
    return MISSING


def write_attribute(rec: Recorder, tensor: Any, name: str, value: Any) -> None:
    if value is MISSING:
        rec.fall_back(f"it deletes a tensor's {name}", delattr, tensor, name)
    elif name in ("real", "imag"):
        rec.call(operator.setitem, rec.call(getattr, tensor, name), ..., value)
    else:
        call(rec, setattr, tensor, name, value)
