"""`plan`: what a call would launch, and how many bytes it would move."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from jitcore import _torch
from jitcore.errors import TraceError
from jitcore.executors.claimed import Claimed
from jitcore.executors.launcher import Launcher
from jitcore.executors.protocol import Program
from jitcore.executors.selection import Selection
from jitcore.frontend import History, Recorder, Stopped
from jitcore.interpreter import exceptions
from jitcore.ir import prims
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.values import Proxy, leaves
from jitcore.runtime.cache import Cache
from jitcore.runtime.compilation import Compilation
from jitcore.runtime.dry_run import DryRun

_ALLOCATIONS = ("aten.empty", "aten.new_empty")
# These overwrite their first argument without reading it, or look only at its layout.
_BLIND = ("aten.copy_", "aten.fill_", "aten.zero_", "aten.bernoulli_", "aten.uniform_", "aten.normal_", "aten.new_")


@dataclass(frozen=True)
class Step:
    """One launch or library call. Its byte counts are of distinct bytes."""

    executor: str
    name: str
    bytes_read: int
    bytes_written: int
    bytes_reread: int = 0
    programs: int = 0
    source: str = field(default="", repr=False)
    _program: Program | None = field(default=None, repr=False, compare=False)

    def build(self, capability: int = 90) -> Any:
        """Triton's CompiledKernel for a GPU architecture, or nvFuser's FusionDefinition. It needs no GPU."""
        if self._program is None:
            raise TypeError(f"{self.name} is a library call, which has no kernel to build")
        return self._program.build(capability)


@dataclass(frozen=True)
class Plan:
    forward: list[Step]
    backward: list[Step]
    saved_bytes: int  # of the tensors that the backward reads

    def __str__(self) -> str:
        rows = [f"{'':9}{'executor':10}{'read':>14}{'written':>14}  name"]
        for side, steps in (("forward", self.forward), ("backward", self.backward)):
            rows += [f"{side:9}{s.executor:10}{s.bytes_read:>14,}{s.bytes_written:>14,}  {s.name}" for s in steps]
        return "\n".join([*rows, f"saved for backward: {self.saved_bytes:,} bytes"])


def _library_step(node: Node) -> Step | None:
    name = node.op.name
    made = [out for out in node.outputs if isinstance(out, Proxy)]
    reads = [value for value in node.inputs if isinstance(value, Proxy)]
    bookkeeping = node.op.kind is Kind.OPAQUE and not (node.observed and (made or reads))
    if bookkeeping or node.op is prims.SEED or name.startswith(_ALLOCATIONS) or (is_view(node) and not node.writes):
        return None
    reads = reads[1:] if name.startswith(_BLIND) or "_like" in name else reads
    executor = node.op.fn.executor if isinstance(node.op.fn, Claimed) else "torch"
    return Step(executor, name, sum(t.nbytes for t in reads), sum(t.nbytes for t in (*made, *node.writes)))


def _steps(trace: Trace) -> Iterator[Step]:
    for node in trace.nodes:
        if isinstance(launcher := node.op.fn, Launcher):
            kernel, program = launcher.kernel, launcher.program
            traffic = kernel.bytes_read, kernel.bytes_written, program.bytes_reread
            yield Step(launcher.executors[0].name, node.op.name, *traffic, program.programs, program.source, program)
        elif step := _library_step(node):
            yield step


def _record(fn: Any, cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    tensors += fn.parameters() if isinstance(fn, torch.nn.Module) else []
    name, recorder = cache.name, Recorder(dry=True, history=History(cache.options.dynamic))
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
        raise TraceError(f"{name} cannot be planned: {recorder.refusal}")
    return trace


def plan(fn: Any, cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    source = _record(fn, cache, args, kwargs)
    tracked = {p.device.type for node in source.nodes if node.observed for p in node.observed.tracked_results}
    if "cuda" in tracked and not torch.cuda.is_available():
        raise TraceError(
            "autograd aborts on fake CUDA tensors without CUDA; plan on meta tensors with executors=['triton']"
        )
    with _torch.without_modes():
        compilation = Compilation(source, Selection(cache.options, planning=True), cache.options.passes)
        backwards = [region.natural.stages[-1] for region in reversed(compilation.regions) if region.natural]
    saved = {
        proxy.storage: proxy.nbytes
        for region in compilation.regions
        for proxy in sorted(region.saved, key=lambda p: p.nbytes)
    }
    return Plan(
        [*_steps(compilation.executed)], [step for trace in backwards for step in _steps(trace)], sum(saved.values())
    )
