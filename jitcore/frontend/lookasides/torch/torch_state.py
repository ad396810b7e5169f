"""Torch's global state: grad mode, autocast, settings that are only read, and checkpointing."""

from __future__ import annotations

import re
import types
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.frontend.lookasides.torch import cuda_state
from jitcore.ir import modes
from jitcore.ir.values import leaves

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_GETTER = re.compile(r"_?(cuda_|xpu_|mps_|accelerator_|autograd_)?(is|get|has|are|len)[_A-Z].*|_dispatch_tls_is.*")
_FOLLOWS_SWITCHES = re.compile(r"Stream|getDevice(Index)?$")
_ENUM_METHODS = ("__eq__", "__ne__", "__hash__", "__int__", "__index__", "name")
_OVERRIDE_TESTS = (
    torch.overrides.has_torch_function,
    torch.overrides.has_torch_function_unary,
    torch.overrides.has_torch_function_variadic,
)


# Each node carries the mode that it ran under, so these leave no node of their own.
@lookaside(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_enabled, _torch.any_autocast)
@lookaside(_torch.set_grad_enabled, torch.set_autocast_enabled, torch.get_default_dtype)
@lookaside(torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
@lookaside(_torch.InferenceGuard, *(getattr(_torch.InferenceGuard, name) for name in ("__enter__", "__exit__")))
def _mode(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


@lookaside(*methods(torch.inference_mode, "__enter__ __exit__"))
def _inference_mode(rec: Recorder, fn: Any, manager: Any, /, *args: Any) -> Any:
    rec.call(getattr, manager, "mode")
    return fn(manager, *args)


@lookaside(
    torch.get_autocast_dtype,
    torch.get_autocast_cpu_dtype,
    torch.get_autocast_gpu_dtype,
    torch.is_autocast_cpu_enabled,
    torch.set_autocast_dtype,
    torch.is_autocast_cache_enabled,
    torch.set_autocast_cache_enabled,
)
def _autocast_setting(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not rec.builder.read_autocast:  # before the first of them can have changed anything
        rec.builder.read_autocast = True
        rec.sources.read_call(torch.is_autocast_cache_enabled)
        for device in modes.AUTOCAST_DEVICES:
            rec.sources.read_call(torch.get_autocast_dtype, device)
    return fn(*args, **kwargs)


@lookaside(torch.clear_autocast_cache)
def _clear_casts(rec: Recorder, fn: Any, /) -> None:
    rec.builder.cast_lifetime += 1
    fn()


def _is_getter(fn: Any) -> bool:
    if type(fn) is not types.BuiltinFunctionType:
        return False
    return (fn.__module__ or "").partition(".")[0] == "torch" and bool(_GETTER.fullmatch(fn.__name__))


@family(_is_getter)
@lookaside(torch.cuda.is_available, torch.cuda.device_count, torch.get_default_device)
@lookaside(torch.accelerator.current_accelerator, torch.accelerator.is_available)
def _read_setting(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and all(map(kinds.is_tensor, args)) and re.fullmatch(r"_?is_.*(tensor|batched|wrapped).*", fn.__name__):
        for tensor in args:  # plain tensors all get the same answer
            rec.builder.value_of(tensor)
        return fn(*args)
    if not kinds.is_atom((*args, *kwargs.values())):
        return rec.fall_back(f"it calls {kinds.describe(fn)}, which a trace cannot replay", fn, *args, **kwargs)
    data.specialized(rec, (args, kwargs))
    if cuda_state.has_acted(rec) and _FOLLOWS_SWITCHES.search(fn.__name__):
        return cuda_state.ask(rec, fn, *args, **kwargs)
    return rec.sources.read_call(fn, *args, **kwargs)


@lookaside(_torch.C._group_tensors_by_device_and_dtype)
def _group_tensors(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    rec.builder.symbolic(data.unpacked(rec, (args, kwargs)))
    return fn(*args, **kwargs)


def _is_enum_method(fn: Any) -> bool:
    return type(fn) is types.BuiltinFunctionType and fn.__name__ in _ENUM_METHODS and not kinds.is_bound_builtin(fn)


@family(_is_enum_method)
def _enum_method(rec: Recorder, fn: Any, /, *args: Any) -> Any:
    """A method of an enum that is defined in C++, such as an attention backend."""
    if not kinds.is_foreign_enum(args[0]) or not data.specialized(rec, args):
        return rec.fall_back(f"it calls {kinds.describe(fn)}, which a trace cannot replay", fn, *args)
    return fn(*args)


@lookaside(*_OVERRIDE_TESTS)
def _has_override(rec: Recorder, fn: Any, /, *args: Any) -> bool:
    for leaf in leaves(data.unpacked(rec, args)):
        rec.class_attribute(type(leaf), "__torch_function__")
    return fn(*args)


@family(_torch.tags_modules_for_dynamo)
@lookaside(_torch.C._log_api_usage_once, *methods(torch.profiler.record_function, "__enter__ __exit__"))
@lookaside(torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop, torch.cuda.nvtx.mark)
def _annotation(rec: Recorder, fn: Any, /, *args: Any) -> Any:
    """Only tools see these, and fused code has no such ranges."""
    return fn(*args)


@family(
    lambda fn: (
        type(fn) is types.FunctionType
        and fn is not torch.utils.checkpoint.checkpoint
        and _torch.only_disables_dynamo(fn)
    )
)
def _undecorated(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(rec.call(getattr, fn, "__wrapped__"), *args, **kwargs)


@lookaside(torch.utils.checkpoint.checkpoint)
def _checkpoint(rec: Recorder, fn: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("use_reentrant") is not False:
        return _undecorated(rec, fn, function, *args, **kwargs)
    if "context_fn" in kwargs:
        return rec.fall_back("it checkpoints with a context_fn", fn, function, *args, **kwargs)
    pending = [rec]

    def recorded_once(*inner_args: Any, **inner_kwargs: Any) -> Any:
        if not pending:  # the backward of the recording call recomputes in eager
            return function(*inner_args, **inner_kwargs)
        builder = (recorder := pending.pop()).builder
        outer, builder.checkpointed = builder.checkpointed, torch.is_grad_enabled()
        try:
            return recorder.call(function, *inner_args, **inner_kwargs)
        finally:
            builder.checkpointed = outer

    if kwargs.get("preserve_rng_state", True):
        return fn.__wrapped__(recorded_once, *args, **kwargs)
    if _torch.is_capturing():
        reason = "it checkpoints without the RNG state during a CUDA graph capture, where its draws cannot be told"
        return rec.fall_back(reason, fn, function, *args, **kwargs)
    before, result = _random_states(), fn.__wrapped__(recorded_once, *args, **kwargs)
    if _random_states() != before:
        rec.stop("it checkpoints random ops without the RNG state, so that eager draws again in the backward")
    return result


def _random_states() -> list[Any]:
    with _torch.without_modes():
        return [source.get_state().tolist() for source in (torch.default_generator, *torch.cuda.default_generators)]
