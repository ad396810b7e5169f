"""Lists the launches of a compiled trace, with their bytes and their estimated times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from jitcore.compiler import Linker
from jitcore.compiler.compilation import Compilation
from jitcore.executors.custom.claimed import Claimed
from jitcore.inspection import estimates
from jitcore.inspection.explanation import executed_nodes
from jitcore.inspection.plans import Step
from jitcore.ir import gradients, prims, traits
from jitcore.ir.attention.lowered import score_bytes
from jitcore.ir.redrawing import GENERATOR_STATE
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.kernel import machines
from jitcore.kernel.machines import Machine
from jitcore.passes.claim import MARKER


def gpu_of(compilation: Compilation, planned_for: Machine | None = None) -> Machine | None:
    """Return the GPU to estimate a compilation's times for, or None if it is meant for a CPU.

    Kernels in Triton's interpreter count as an H100's, and so does a plan on meta tensors.
    """
    kernels = (node.op.description for node in executed_nodes(compilation.executed) if node.op.kind is Kind.KERNEL)
    if gpu := next((kernel.machine for kernel in kernels if kernel.machine.clock), None):
        return gpu
    device = next((device for device in compilation.source.devices() if device.type != "cpu"), None)
    return (planned_for or machines.of_device(device)) if device else None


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
    if (
        node.op in (prims.SEED, prims.RESERVE, GENERATOR_STATE, gradients.BEGINS, gradients.ENDS)
        or node.op.name == MARKER
        or traits.has(node, Trait.ALLOCATES_ONLY)
    ):
        return False
    if (made := _tensors((*node.outputs, *node.writes))) and all(tensor.numel == 0 for tensor in made):
        return False
    return bool(node.writes) or not is_view(node)


def _library_step(node: Node, machine: Machine | None) -> Step:
    """Return the step for a torch op or a claimed op, which is taken to touch each of its tensors once."""
    read, written = _tensors(node.inputs), _tensors((*node.outputs, *node.writes))
    if traits.has(node, Trait.IGNORES_VALUES):
        read = read[1:]
    executor = node.op.fn.executor if isinstance(node.op.fn, Claimed) else "torch"
    scores = score_bytes(node)  # torch's flex_attention writes and reads them at least once
    sizes = sum(t.nbytes for t in read) + scores, sum(t.nbytes for t in written) + scores
    microseconds, bound = estimates.of_library_call(node, sum(sizes), machine) if machine else (None, None)
    return Step(executor, node.op.name, *sizes, microseconds=microseconds, bound=bound)


def steps_of(trace: Trace, linker: Linker, machine: Machine | None, live: Mapping[Node, int]) -> Iterator[Step]:
    """Yield a step for each node of a trace that launches something. Times are estimated for the GPU `machine`."""
    has_device = any(device.type != "cpu" for device in trace.devices())
    for node in executed_nodes(trace):
        if node.op.kind is Kind.KERNEL:
            launcher = linker.launcher(kernel := node.op.description)
            program = launcher.program
            microseconds, bound = estimates.of_kernel(kernel) if kernel.machine.clock else (None, None)
            yield Step(
                launcher.executors[0].name,
                node.op.name,
                kernel.bytes_read,
                kernel.bytes_written,
                program.bytes_reread,
                program.programs,
                program.source,
                microseconds,
                bound,
                live[node],
                program,
                kernel.machine.capability,
            )
        elif _launches(node):
            on_host = has_device and all(t.device.type == "cpu" for t in _tensors((*node.inputs, *node.outputs)))
            yield replace(_library_step(node, None if on_host else machine), live_bytes=live[node])
