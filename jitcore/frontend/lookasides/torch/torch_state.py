"""Lookasides for torch's global state, such as grad mode, autocast and settings, and for its small utilities."""

from __future__ import annotations

import types
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import callables, settings
from jitcore._torch.dynamo import is_marked_as_disabled
from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.frontend.lookasides.torch import cuda_state
from jitcore.ir import modes

_ENUM_METHODS = ("__eq__", "__ne__", "__hash__", "__int__", "__index__", "name")
_OVERRIDE_TESTS = (
    torch.overrides.has_torch_function,
    torch.overrides.has_torch_function_unary,
    torch.overrides.has_torch_function_variadic,
)


@lookaside(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_enabled, _torch.any_autocast)
@lookaside(_torch.set_grad_enabled, torch.set_autocast_enabled, torch.get_default_dtype)
@lookaside(torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
@lookaside(_torch.InferenceGuard, *(getattr(_torch.InferenceGuard, name) for name in ("__enter__", "__exit__")))
def _use_mode(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Read or set grad mode, inference mode or autocast. Every node carries its mode, so this leaves no node."""
    for argument in filter(kinds.is_atom, (*args, *kwargs.values())):
        rec.builder.specialize(argument)
    result = fn(*args, **kwargs)
    rec.effects.writes += 1
    rec.effects.open_blocks += (fn is torch.autocast_increment_nesting) - (fn is torch.autocast_decrement_nesting)
    # The state guard covers anomaly mode only for a call that starts with grad mode on.
    if torch.is_grad_enabled() and not rec.ambient.grad and rec.sources.read_call(torch.is_anomaly_enabled):
        rec.stop("it runs under anomaly mode")
    return result


@lookaside(*methods(torch.inference_mode, "__enter__ __exit__"))
def _inference_mode(rec: TensorContext, fn: Any, manager: Any, /, *args: Any) -> Any:
    """Enter or leave an `inference_mode` block, and guard whether the block turns the mode on."""
    rec.call(getattr, manager, "mode")
    return _use_mode(rec, fn, manager, *args)


@lookaside(
    torch.get_autocast_dtype,
    torch.get_autocast_cpu_dtype,
    torch.get_autocast_gpu_dtype,
    torch.is_autocast_cpu_enabled,
    torch.set_autocast_dtype,
    torch.is_autocast_cache_enabled,
    torch.set_autocast_cache_enabled,
)
def _autocast_setting(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Read or set one of autocast's settings, which the state guard covers only while autocast is on."""
    if not (settings_read := rec.flags.autocast_settings):  # guard them all at once, before the call changes any
        queries = [(torch.is_autocast_cache_enabled,), *((torch.get_autocast_dtype, d) for d in modes.AUTOCAST_DEVICES)]
        settings_read.update((query, rec.sources.read_call(*query)) for query in queries)
    data.specialize(rec, (args, kwargs))
    return fn(*args, **kwargs)


@lookaside(torch.clear_autocast_cache)
def _clear_casts(rec: TensorContext, fn: Any, /) -> None:
    """Clear autocast's cache, and note that later nodes cannot share the casts of earlier ones."""
    rec.builder.cast_lifetime += 1
    if rec.ambient.casts is None:
        fn()
    else:  # the cache also holds the caller's casts
        rec.effects.perform(fn)


@family(settings.is_getter, broad=True)
@lookaside(torch.cuda.is_available, torch.cuda.device_count, torch.get_default_device)
@lookaside(torch.accelerator.current_accelerator, torch.accelerator.is_available)
def _read_setting(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return a global setting or a fact about the machine, and guard it."""
    if settings.reads_tracing_state(fn):  # the guard on torch's global state covers it
        return fn(*args, **kwargs)
    if args and all(map(kinds.is_tensor, args)) and settings.tests_tensor_kind(fn):
        for tensor in args:  # the guard on a tensor's type fixes the answer
            rec.builder.value_of(tensor)
        return fn(*args)
    if not kinds.is_atom((*args, *kwargs.values())):
        return rec.fall_back(f"it calls {kinds.describe(fn)}, which a trace cannot replay", fn, *args, **kwargs)
    data.specialize(rec, (args, kwargs))
    if rec.flags.acted_on_streams and settings.reads_current_stream(fn):
        return cuda_state.query_streams(rec, fn, *args, **kwargs)
    return rec.sources.read_call(fn, *args, **kwargs)


@lookaside(callables.group_tensors_by_device_and_dtype)
def _group_tensors(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Group tensors as the optimizers do. The groups are constant once the tensors' metadata is guarded."""
    rec.builder.symbolic(data.unpack(rec, (args, kwargs)))
    return fn(*args, **kwargs)


def _is_enum_method(fn: Any) -> bool:
    return type(fn) is types.BuiltinFunctionType and fn.__name__ in _ENUM_METHODS and not kinds.is_bound_builtin(fn)


@family(_is_enum_method, broad=True)
def _enum_method(rec: PythonContext, fn: Any, /, *args: Any) -> Any:
    """Run a method of an enum that is defined in C++, such as an attention backend."""
    if not args or not kinds.is_foreign_enum(args[0]) or not data.specialize(rec, args):
        return rec.fall_back(f"it calls {kinds.describe(fn)}, which a trace cannot replay", fn, *args)
    return fn(*args)


@lookaside(*_OVERRIDE_TESTS)
def _has_override(rec: PythonContext, fn: Any, /, *args: Any) -> bool:
    """Return whether any argument overrides torch functions, and guard each one's `__torch_function__`."""
    objects = args
    if fn is _OVERRIDE_TESTS[0] and len(args) == 1:  # this one takes an iterable
        args = (objects := rec.call(list, args[0]),)
    for each in objects:
        rec.class_attribute(type(each), "__torch_function__")
    return fn(*args)


@family(_torch.tags_modules_for_dynamo)
@lookaside(callables.log_api_usage)
def _annotation(rec: PythonContext, fn: Any, /, *args: Any) -> Any:
    """Run a call that only informs other tools, and leave it out of the trace."""
    return fn(*args)


@family(_torch.only_disables_dynamo, broad=True)
def _call_wrapped(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """End the segment at a function that the user has marked, and skip any other wrapper that keeps Dynamo out."""
    wrapped = rec.call(getattr, fn, "__wrapped__")
    if is_marked_as_disabled(fn) and rec.can_suspend():
        return rec.fall_back(f"it calls {kinds.describe(wrapped)}, under torch.compiler.disable", fn, *args, **kwargs)
    return rec.tail_call(wrapped, *args, **kwargs)
