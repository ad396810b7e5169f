"""The current CUDA device and stream, events, and the rest of `torch.cuda` and `torch.accelerator`.

Until a call first acts on a stream, what it asks about streams is a guard. From there on each question is a node.
The current device is always a constant: the state guard covers it at the start, and every switch is to a known one.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.frontend.lookasides.torch.tensors import call_opaque
from jitcore.ir import streams
from jitcore.ir.trace import Kind, Node
from jitcore.ir.values import Proxy

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_STREAMS = (torch.Stream, _torch.CudaStreamBase, torch.cuda.Stream)
_EVENTS = (torch.Event, _torch.CudaEventBase, torch.cuda.Event)
_ACTED: weakref.WeakSet[Recorder] = weakref.WeakSet()
_SWITCHED: weakref.WeakSet[Recorder] = weakref.WeakSet()


def has_acted(rec: Recorder) -> bool:
    """Return whether the call has done something that the prologue's answers about streams could not reflect."""
    return rec in _ACTED


def _node(rec: Recorder, op: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    rec.sources.guard_identity(fn)
    return call_opaque(rec, op, fn, *args, **kwargs)


def _is_on_cuda(rec: Recorder, stream: Any) -> bool:
    """Return whether this is a CUDA stream. Reading its device guards it, since a switch makes that one current."""
    return kinds.is_a(stream, _STREAMS) and rec.call(getattr, stream, "device").type == "cuda"


# Facts of the machine


@lookaside(torch.cuda.get_device_properties, torch.cuda.get_device_capability, torch.cuda.is_bf16_supported)
@lookaside(torch.cuda.current_device, torch.cuda.init, _torch.initialise_cuda)
def _constant(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not data.specialized(rec, (args, kwargs)):
        return rec.fall_back(f"it passes an object to {kinds.describe(fn)}", fn, *args, **kwargs)
    if not kinds.is_atom(result := fn(*args, **kwargs)):
        rec.sources.guard_identity(result)
    return result


# Questions


@lookaside(torch.cuda.current_stream, torch.cuda.default_stream, torch.accelerator.current_stream)
@lookaside(torch.cuda.is_current_stream_capturing, *methods(_STREAMS, "is_capturing __eq__ __ne__"))
def ask(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a question about streams, as a guard where the prologue would get the same answer."""
    if any(map(kinds.is_tensor, given := (*args, *kwargs.values()))):
        return rec.fall_back(f"it passes a tensor to {kinds.describe(fn)}", fn, *args, **kwargs)
    for argument in given:
        rec.builder.specialize(argument)
    if has_acted(rec):
        return _node(rec, streams.order, fn, *args, **kwargs)
    if not rec.sources.reachable(given):
        return call_opaque(rec, fn, *args, **kwargs)
    return rec.sources.read_call(fn, *args, **kwargs)


def is_run_time_object(rec: Recorder, obj: Any) -> bool:
    """Return whether this is a stream or an event that each run of the trace makes anew."""
    return kinds.is_a(obj, (*_STREAMS, *_EVENTS)) and not rec.sources.get(obj)


def read_attribute(rec: Recorder, obj: Any, name: str) -> Any:
    """Read a field of such an object. Only a stream's device follows from the guards."""
    if name.startswith("device") and kinds.is_a(obj, _STREAMS):
        return getattr(obj, name)
    return call_opaque(rec, getattr, obj, name)


@lookaside(torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event)
def _create(rec: Recorder, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not data.specialized(rec, (args, kwargs)):
        return rec.fall_back(f"it passes an object to {kinds.describe(cls)}", cls, *args, **kwargs)
    return call_opaque(rec, cls, *args, **kwargs)


# Actions


@lookaside(*methods(_STREAMS, "wait_event wait_stream record_event query synchronize"))
@lookaside(*methods(_EVENTS, "record wait query elapsed_time synchronize"), torch.Tensor.record_stream)
@lookaside(torch.cuda.synchronize, torch.accelerator.synchronize)
def _order(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    rec.effects.permit()
    _ACTED.add(rec)
    return _node(rec, streams.order, fn, *args, **kwargs)


_MEMORY = (
    "empty_cache memory_allocated max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats"
)


@lookaside(*(vars(home)[name] for home in (torch.cuda, torch.accelerator) for name in _MEMORY.split()))
@lookaside(torch.cuda.mem_get_info)
def _use_allocator(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_opaque(rec, fn, *args, **kwargs)


def _switch(rec: Recorder, fn: Any, /, *args: Any) -> Any:
    rec.effects.permit()
    if rec in _SWITCHED and (used := _used_since_switch(rec.builder.nodes)):
        rec.builder.append(Node(rec.builder.op(streams.record_use, Kind.OPAQUE), used))
    _ACTED.add(rec)
    _SWITCHED.add(rec)
    return _node(rec, streams.switch, fn, *args)


def _used_since_switch(nodes: list[Node]) -> tuple[Proxy, ...]:
    """Return the CUDA tensors that are older than the last switch, and have been used since."""
    used: dict[Any, None] = {}
    for node in reversed(nodes):
        if node.op.fn is streams.switch:
            break
        for out in node.outputs:
            used.pop(out, None)
        used.update(dict.fromkeys(node.inputs if node.op.kind is not Kind.NUMBER else ()))
    return tuple(v for v in used if isinstance(v, Proxy) and v.device.type == "cuda" and not v.wrapping)


@lookaside(torch.cuda.set_stream, torch.accelerator.set_stream, *methods(torch.Stream, "__enter__"))
def _set_stream(rec: Recorder, fn: Any, /, stream: Any) -> Any:
    if stream is None:
        return fn(stream)
    if not _is_on_cuda(rec, stream):
        return rec.fall_back("it switches to a stream that is not CUDA's", fn, stream)
    return _switch(rec, fn, stream)


@lookaside(*methods(torch.Stream, "__exit__"))
def _leave_stream(rec: Recorder, fn: Any, stream: Any, /, *error: Any) -> Any:
    if rec not in _SWITCHED:
        return rec.fall_back("it leaves a stream's block that began before the call", fn, stream, *error)
    return _switch(rec, fn, stream, None, None, None)


@family(_torch.sets_device)
def _set_device(rec: Recorder, fn: Any, index: Any, /) -> Any:
    """`torch.cuda.device` and the like come down to these. Most often they name the device that is current."""
    if type(index) is not int or not (index < 0 or torch.cuda.is_available()):
        return rec.fall_back("it changes the current device of an accelerator other than CUDA", fn, index)
    rec.builder.specialize(index)
    if index < 0 or index == torch.cuda.current_device():
        return fn(index)
    previous = torch.cuda.current_device()
    return None if _switch(rec, fn, index) is None else previous


# cuDNN


@lookaside(torch.nn.RNNBase.flatten_parameters)
def _flatten_weights(rec: Recorder, fn: Any, module: Any, /) -> Any:
    """On CUDA it compares the addresses of the weights and moves them, so it is one node. No value changes."""
    weights = rec.call(list, rec.call(getattr, module, "_flat_weights"))
    if weights and kinds.is_tensor(weights[0]) and rec.call(getattr, weights[0], "is_cuda"):
        return call_opaque(rec, fn, module)
    return rec.enter(fn, module)
