"""Makes the result of `plan`: records and compiles a call, and lists what it would launch."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from jitcore import _torch
from jitcore.compiler import Linker
from jitcore.compiler.compilation import Compilation
from jitcore.errors import TraceError
from jitcore.executors.custom.claimed import Claimed
from jitcore.executors.selection import Selection
from jitcore.frontend import Recorder, ShapeProfile, Stopped
from jitcore.inspection.plans import Plan, Step
from jitcore.interpreter import exceptions
from jitcore.ir import prims, traits
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves
from jitcore.kernel import machines
from jitcore.kernel.machines import Machine
from jitcore.passes.claim import MARKER
from jitcore.runtime.cache import Cache
from jitcore.runtime.compiling import compile_trace
from jitcore.runtime.rollback.dry_run import DryRun


def _tensors(values: Iterable[Any]) -> list[Proxy]:
    return [value for value in values if isinstance(value, Proxy)]


def _reads_one_element(node: Node) -> bool:
    """Return whether a node only fetches a number, as `if t:` and `t.item()` do. That waits, but launches nothing."""
    return [tensor.numel for tensor in _tensors(node.inputs)] == [1]


def _launches(node: Node) -> bool:
    """Return whether a node other than a fused kernel does any work on the elements of a tensor."""
    if node.op.kind is Kind.OPAQUE and not (node.observed and _tensors((*node.inputs, *node.outputs))):
        return False  # it is a check, or other bookkeeping
    if node.op.kind is Kind.OPAQUE and not _tensors((*node.outputs, *node.writes)) and _reads_one_element(node):
        return False
    if node.op in (prims.SEED, prims.RESERVE) or node.op.name == MARKER or traits.has(node, Trait.ALLOCATES_ONLY):
        return False
    if (made := _tensors((*node.outputs, *node.writes))) and all(tensor.numel == 0 for tensor in made):
        return False
    return bool(node.writes) or not is_view(node)


def _library_step(node: Node) -> Step:
    """Return the step for a torch op or a claimed op, which is taken to touch each of its tensors once."""
    read, written = _tensors(node.inputs), _tensors((*node.outputs, *node.writes))
    if traits.has(node, Trait.IGNORES_VALUES):
        read = read[1:]
    executor = node.op.fn.executor if isinstance(node.op.fn, Claimed) else "torch"
    return Step(executor, node.op.name, sum(t.nbytes for t in read), sum(t.nbytes for t in written))


def _steps(trace: Trace, linker: Linker) -> Iterator[Step]:
    """Yield a step for each node of a trace that launches something."""
    for node in trace.nodes:
        if node.op.kind is Kind.KERNEL:
            launcher = linker.launcher(kernel := node.op.description)
            program = launcher.program
            yield Step(
                launcher.executors[0].name,
                node.op.name,
                kernel.bytes_read,
                kernel.bytes_written,
                program.bytes_reread,
                program.programs,
                program.source,
                program,
                kernel.machine.capability,
            )
        elif _launches(node):
            yield _library_step(node)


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
    return _plan_of(compilation.linker, compilation.executed, backwards, saved, _eager_plan(compilation, lowered))


def _eager_plan(compilation: Compilation, lowered: Trace) -> Plan:
    """Return the plan of the ATen ops that eager would run, which are those of the traces before any pass."""
    fragments = compilation.fragments
    backwards = [compiled.tape.derivative.trace for compiled in reversed(fragments) if compiled.tape]
    saved = [proxy for compiled in fragments for proxy in compiled.fragment.forward.saved]
    return _plan_of(compilation.linker, lowered, backwards, saved, None)


def _plan_of(linker: Linker, forward: Trace, backwards: list[Trace], saved: list[Proxy], eager: Plan | None) -> Plan:
    # Of the saved views of one storage, only the largest counts.
    sizes = {proxy.storage: proxy.nbytes for proxy in sorted(saved, key=lambda proxy: proxy.nbytes)}
    backward = [step for trace in backwards for step in _steps(trace, linker)]
    return Plan([*_steps(forward, linker)], backward, sum(sizes.values()), eager)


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
