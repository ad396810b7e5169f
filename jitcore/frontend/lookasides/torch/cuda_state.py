"""Lookasides for the current CUDA device and stream, events, and the rest of `torch.cuda` and `torch.accelerator`.

Until a call first acts on a stream, each of its queries about streams becomes a guard. After that the prologue could
not get the same answers, so each query becomes a node. The current device is always a constant: the state guard fixes
it at the start of the call, and every switch is to a known device.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import callables
from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.frontend.lookasides.torch import patches
from jitcore.frontend.lookasides.torch.tensors import call_opaque
from jitcore.ir import streams
from jitcore.ir.trace import Kind, Node
from jitcore.ir.values import Proxy

_STREAMS = (torch.Stream, _torch.CudaStreamBase, torch.cuda.Stream)
_EVENTS = (torch.Event, _torch.CudaEventBase, torch.cuda.Event)


def _record_through(rec: TensorContext, marker: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call of `fn` as an opaque node of `streams.order` or `streams.switch`, which later layers recognise."""
    rec.sources.guard_identity(fn)
    return call_opaque(rec, marker, fn, *args, **kwargs)


def _is_on_cuda(rec: PythonContext, stream: Any) -> bool:
    """Return whether `stream` is a CUDA stream, and guard its device, which a switch to it makes current."""
    return kinds.is_a(stream, _STREAMS) and rec.call(getattr, stream, "device").type == "cuda"


# Facts about the machine


@lookaside(torch.cuda.get_device_properties, torch.cuda.get_device_capability, torch.cuda.is_bf16_supported)
@lookaside(torch.cuda.current_device, torch.cuda.init, _torch.initialise_cuda)
def _query_machine(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return an answer that is the same in every call that starts on the same device, and so needs no guard."""
    # Programs imitate another GPU by patching what these two ask.
    if fn.__name__ in ("get_device_capability", "is_bf16_supported") and patches.is_patched(rec, fn):
        return rec.enter(fn, *args, **kwargs)
    if not data.specialize(rec, (args, kwargs)):
        return rec.fall_back(f"it passes an object to {kinds.describe(fn)}", fn, *args, **kwargs)
    if not kinds.is_atom(result := fn(*args, **kwargs)):
        rec.sources.guard_identity(result)
    return result


# Queries about streams


@lookaside(torch.cuda.current_stream, torch.cuda.default_stream, torch.accelerator.current_stream)
@lookaside(torch.cuda.is_current_stream_capturing, *methods(_STREAMS, "is_capturing __eq__ __ne__"))
def query_streams(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a query about streams: as a guard if the prologue would get the same answer, and else as a node."""
    if any(map(kinds.is_tensor, given := (*args, *kwargs.values()))):
        return rec.fall_back(f"it passes a tensor to {kinds.describe(fn)}", fn, *args, **kwargs)
    for argument in given:
        rec.builder.specialize(argument)
    if rec.flags.acted_on_streams:
        return _record_through(rec, streams.order, fn, *args, **kwargs)
    if not rec.sources.reachable(given):
        return call_opaque(rec, fn, *args, **kwargs)
    return rec.sources.read_call(fn, *args, **kwargs)


def is_run_time_object(rec: PythonContext, obj: Any) -> bool:
    """Return whether `obj` is a stream or an event that each run of the trace makes anew."""
    return kinds.is_a(obj, (*_STREAMS, *_EVENTS)) and not rec.sources.get(obj)


def read_attribute(rec: TensorContext, obj: Any, name: str) -> Any:
    """Read a field of a stream or an event that the trace makes. Only a stream's device is a constant."""
    if name.startswith("device") and kinds.is_a(obj, _STREAMS):
        return getattr(obj, name)
    return call_opaque(rec, getattr, obj, name)


@lookaside(torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event)
def _create(rec: TensorContext, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not data.specialize(rec, (args, kwargs)):
        return rec.fall_back(f"it passes an object to {kinds.describe(cls)}", cls, *args, **kwargs)
    return call_opaque(rec, cls, *args, **kwargs)


# Actions on streams and devices


@lookaside(*methods(_STREAMS, "wait_event wait_stream record_event query synchronize"))
@lookaside(*methods(_EVENTS, "record wait query elapsed_time synchronize"), torch.Tensor.record_stream)
@lookaside(torch.cuda.synchronize, torch.accelerator.synchronize)
def _order_work(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call that waits for, marks or polls the work on a stream, without switching streams."""
    rec.effects.stop_if_forbidden()
    rec.flags.acted_on_streams = True
    return _record_through(rec, streams.order, fn, *args, **kwargs)


_MEMORY = (
    "empty_cache memory_allocated max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats"
)


@lookaside(*(vars(module)[name] for module in (torch.cuda, torch.accelerator) for name in _MEMORY.split()))
@lookaside(torch.cuda.mem_get_info)
def _use_allocator(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_opaque(rec, fn, *args, **kwargs)


def _switch(rec: TensorContext, fn: Any, /, *args: Any) -> Any:
    """Record a call that changes the current stream or device.

    When it follows an earlier switch, a node first tells the allocator which older tensors the stream that is being
    left has used, since the trace may free them sooner than the program does.
    """
    rec.effects.stop_if_forbidden()
    if rec.flags.switched_streams and (used := _used_since_switch(rec.builder.nodes)):
        rec.builder.append(Node(rec.builder.op(streams.record_use, Kind.OPAQUE), used))
    rec.flags.acted_on_streams = True
    rec.flags.switched_streams = True
    return _record_through(rec, streams.switch, fn, *args)


def _used_since_switch(nodes: list[Node]) -> tuple[Proxy, ...]:
    """Return the CUDA tensors that are older than the last switch, and have been used since."""
    used: dict[Any, None] = {}
    for node in reversed(nodes):
        if node.op.fn is streams.switch:
            break
        for out in node.outputs:
            used.pop(out, None)
        used.update(dict.fromkeys(node.inputs if node.op.kind is not Kind.NUMBER else ()))
    return tuple(v for v in used if isinstance(v, Proxy) and v.device.type == "cuda")


@lookaside(torch.cuda.set_stream, torch.accelerator.set_stream, *methods(torch.Stream, "__enter__"))
def _set_stream(rec: TensorContext, fn: Any, /, stream: Any) -> Any:
    if stream is None:
        return fn(stream)
    if not _is_on_cuda(rec, stream):
        return rec.fall_back("it switches to a stream that is not CUDA's", fn, stream)
    return _switch(rec, fn, stream)


@lookaside(*methods(torch.Stream, "__exit__"))
def _leave_stream(rec: TensorContext, fn: Any, stream: Any, /, *error: Any) -> Any:
    if not rec.flags.switched_streams:
        return rec.fall_back("it leaves a stream's block that began before the call", fn, stream, *error)
    return _switch(rec, fn, stream, None, None, None)


@family(_torch.sets_device)
def _set_device(rec: TensorContext, fn: Any, index: Any, /) -> Any:
    """Record a switch of the current device, which `torch.cuda.device` and similar blocks come down to.

    Most often it names the device that is current already, and then it leaves no node.
    """
    if type(index) is not int or not (index < 0 or torch.cuda.is_available()):
        return rec.fall_back("it changes the current device of an accelerator other than CUDA", fn, index)
    rec.builder.specialize(index)
    if index < 0 or index == torch.cuda.current_device():
        return fn(index)
    previous = torch.cuda.current_device()
    return None if _switch(rec, fn, index) is None else previous


# cuDNN


@lookaside(torch.nn.RNNBase.flatten_parameters)
def _flatten_weights(rec: TensorContext, fn: Any, /, self: Any) -> Any:
    """Record `flatten_parameters` as one opaque node if the weights are on CUDA, and else interpret it.

    On CUDA it compares the addresses of the weights and moves them, but changes none of their values.
    """
    weights = rec.call(list, rec.call(getattr, self, callables.RNN_WEIGHTS))
    if weights and kinds.is_tensor(weights[0]) and rec.call(getattr, weights[0], "is_cuda"):
        return call_opaque(rec, fn, self)
    return rec.enter(fn, self)
