"""Makes the result of `plan`: records and compiles a call, and lists what it would launch."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from jitcore import _torch
from jitcore.compiler import Linker
from jitcore.compiler.compilation import Compilation
from jitcore.errors import TraceError
from jitcore.executors.selection import Selection
from jitcore.frontend import Recorder, ShapeProfile, Stopped
from jitcore.inspection.memory import live_bytes
from jitcore.inspection.plans import Plan
from jitcore.inspection.steps import gpu_of, steps_of
from jitcore.interpreter import exceptions
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy, leaves
from jitcore.kernel import machines
from jitcore.kernel.machines import Machine
from jitcore.runtime.cache import Cache
from jitcore.runtime.compiling import compile_trace
from jitcore.runtime.rollback.dry_run import DryRun


def _record(fn: Any, cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    """Return the source trace of a call, and undo all that the call changed."""
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    tensors += fn.parameters() if isinstance(fn, torch.nn.Module) else []
    name, recorder = cache.name, Recorder(dry=True, profile=ShapeProfile(cache.options.dynamic))
    with ExitStack() as stack:
        stack.callback(recorder.release)
        if (fake := next((t for t in tensors if isinstance(t, _torch.FakeTensor)), None)) is not None:
            stack.enter_context(fake.fake_mode)
        stack.enter_context(DryRun(recorder))
        try:
            trace = recorder.finish(recorder.run(fn, args, kwargs)).trace
        except Stopped as stopped:
            raise TraceError(f"{name} cannot be planned: {stopped.args[0]}") from None
        except BaseException as error:
            exceptions.blame(error, None)
            raise
    if trace is None:
        raise TraceError(f"{name} cannot be planned: {recorder.fallback}")
    return trace


def plan(fn: Any, cache: Cache, machine: Machine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    """Return the plan of a call on `machine`. `cache` supplies the name and the options, and is not changed."""
    source = _record(fn, cache, args, kwargs)
    tracked = {p.device.type for node in source.nodes if node.observed for p in node.observed.tracked_results}
    if "cuda" in tracked and not torch.cuda.is_available():
        raise TraceError(
            "autograd aborts on fake CUDA tensors without CUDA; plan on meta tensors with executors=['triton']"
        )
    with _torch.without_modes():
        compilation = compile_trace(source, Selection(cache.options, planned_for=machine), cache.options.passes)
        backwards = [
            fragment.default_backward.stages[-1]
            for fragment in reversed(compilation.fragments)
            if fragment.default_backward
        ]
        lowered = compilation.forward_traces[1]
    saved = [proxy for fragment in compilation.fragments for proxy in fragment.saved]
    gpu = gpu_of(compilation, machine)
    eager = _eager_plan(compilation, lowered, gpu)
    return replace(_plan_of(compilation.linker, compilation.executed, backwards, saved, gpu), eager=eager)


def _eager_plan(compilation: Compilation, lowered: Trace, gpu: Machine | None) -> Plan:
    """Return the plan of the ATen ops that eager would run, which are those of the traces before any pass."""
    fragments = compilation.fragments
    tapes = [compiled.tape for compiled in reversed(fragments) if compiled.tape]
    backwards = [tape.differentiate(tape.default_cotangents, None).trace for tape in tapes]
    saved = [proxy for compiled in fragments for proxy in compiled.fragment.forward.saved]
    return _plan_of(compilation.linker, lowered, backwards, saved, gpu, is_eager=True)


def _plan_of(
    linker: Linker,
    forward: Trace,
    backwards: list[Trace],
    saved: list[Proxy],
    gpu: Machine | None,
    *,
    is_eager: bool = False,
) -> Plan:
    # Of the saved views of one storage, only the largest counts.
    sizes = {proxy.storage: proxy.nbytes for proxy in sorted(saved, key=lambda proxy: proxy.nbytes)}
    live = live_bytes(forward, backwards, is_eager=is_eager)
    backward = [step for trace in backwards for step in steps_of(trace, linker, gpu, live)]
    return Plan([*steps_of(forward, linker, gpu, live)], backward, sum(sizes.values()), _gpu=gpu.name if gpu else "")


def of_last_call(compilation: Compilation) -> Plan:
    """Return the plan of what a compilation has run, with its latest backward."""
    saved = [proxy for fragment in compilation.fragments for proxy in fragment.saved]
    backwards = compilation.backward_traces()[-1:]
    return _plan_of(compilation.linker, compilation.executed, backwards, saved, gpu_of(compilation))


def take_device(fn: Any, kwargs: dict[str, Any]) -> Machine:
    """Return the GPU to plan for, and remove the keyword `device` from `kwargs` if it names that GPU.

    A `device` that is meant for `fn` is left in place.
    """
    if "device" not in kwargs:
        return machines.H100
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
    except ValueError:  # a C function, which may take any keyword
        parameters = inspect.signature(lambda **keywords: None).parameters
    name = kwargs["device"]
    if "device" not in parameters and isinstance(name, str) and (machine := machines.named(name)):
        del kwargs["device"]
        return machine
    if "device" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return machines.H100
    valid = ", ".join(repr(gpu.name) for gpu in machines.GPUS)
    raise ValueError(f"unknown device {name!r}; the valid ones are {valid}")
