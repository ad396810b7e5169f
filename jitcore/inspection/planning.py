"""`plan`: what a call would launch, and how many bytes it would move."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from jitcore import _torch
from jitcore.compiler import Linker
from jitcore.errors import TraceError
from jitcore.executors.custom.claimed import Claimed
from jitcore.executors.protocol import Program
from jitcore.executors.selection import Selection
from jitcore.frontend import Recorder, ShapeProfile, Stopped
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

_UNITS = ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"))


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
    _capability: int = field(default=90, repr=False, compare=False)

    def build(self, capability: int | None = None) -> Any:
        """Return Triton's CompiledKernel, or nvFuser's FusionDefinition. It needs no GPU.

        `capability` is a GPU architecture, such as 90, and by default that of the plan's device.
        """
        if self._program is None:
            raise TypeError(f"{self.name} is a library call, which has no kernel to build")
        return self._program.build(capability or self._capability)


def _size(count: int) -> str:
    unit, name = next((pair for pair in _UNITS if count >= pair[0]), (1, "B"))
    return f"{count / unit:.{int(unit > 1)}f} {name}"


def _table(rows: list[tuple[str, ...]], left: int) -> list[str]:
    """The first `left` columns are text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = ((c.ljust(w) if n < left else c.rjust(w) for n, (c, w) in enumerate(zip(row, widths))) for row in rows)
    return ["  ".join(row).rstrip() for row in cells]


@dataclass(frozen=True, repr=False)
class Plan:
    forward: list[Step]
    backward: list[Step]
    saved_bytes: int  # of the tensors that the backward reads
    eager: Plan | None = None  # the same call without jit

    def _totals(self) -> list[str]:
        steps = (*self.forward, *self.backward)
        return [str(len(steps)), _size(sum(s.bytes_read + s.bytes_written for s in steps)), _size(self.saved_bytes)]

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("", "executor", "name", "read", "written")]
        for side, steps in (("forward", self.forward), ("backward", self.backward)):
            rows += [(side, s.executor, s.name, _size(s.bytes_read), _size(s.bytes_written)) for s in steps]
        totals = [("", "launches", "bytes moved", "saved for backward"), ("jitcore", *self._totals())]
        totals += [("eager", *self.eager._totals())] if self.eager else []
        return "\n".join([*_table(rows, 3), "", *_table(totals, 1)])


def _library_step(node: Node) -> Step | None:
    name = node.op.name
    made = [out for out in node.outputs if isinstance(out, Proxy)]
    reads = [value for value in node.inputs if isinstance(value, Proxy)]
    bookkeeping = node.op.kind is Kind.OPAQUE and not (node.observed and (made or reads))
    if (
        bookkeeping
        or node.op is prims.SEED
        or name == MARKER
        or traits.has(node, Trait.ALLOCATES_ONLY)
        or (is_view(node) and not node.writes)
    ):
        return None
    reads = reads[1:] if traits.has(node, Trait.IGNORES_VALUES) else reads
    executor = node.op.fn.executor if isinstance(node.op.fn, Claimed) else "torch"
    return Step(executor, name, sum(t.nbytes for t in reads), sum(t.nbytes for t in (*made, *node.writes)))


def _steps(trace: Trace, linker: Linker) -> Iterator[Step]:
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
        elif step := _library_step(node):
            yield step


def _record(fn: Any, cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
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
    source = _record(fn, cache, args, kwargs)
    tracked = {p.device.type for node in source.nodes if node.observed for p in node.observed.tracked_results}
    if "cuda" in tracked and not torch.cuda.is_available():
        raise TraceError(
            "autograd aborts on fake CUDA tensors without CUDA; plan on meta tensors with executors=['triton']"
        )
    with _torch.without_modes():
        compilation = compile_trace(source, Selection(cache.options, planned_for=machine), cache.options.passes)
        backwards = [fragment.natural.stages[-1] for fragment in reversed(compilation.fragments) if fragment.natural]
        lowered = compilation.forward_traces[1]
    fragments = compilation.fragments
    derivatives = [fragment.tape.derivative.trace for fragment in reversed(fragments) if fragment.tape]
    linker, saved_by_eager = (
        compilation.linker,
        [proxy for fragment in fragments for proxy in fragment.fragment.forward.saved],
    )
    eager = _plan_of(linker, lowered, derivatives, saved_by_eager, None)
    return _plan_of(
        linker, compilation.executed, backwards, [p for fragment in fragments for p in fragment.saved], eager
    )


def _plan_of(linker: Linker, forward: Trace, backwards: list[Trace], saved: list[Proxy], eager: Plan | None) -> Plan:
    sizes = {proxy.storage: proxy.nbytes for proxy in sorted(saved, key=lambda proxy: proxy.nbytes)}
    backward = [step for trace in backwards for step in _steps(trace, linker)]
    return Plan([*_steps(forward, linker)], backward, sum(sizes.values()), eager)


def take_device(fn: Any, kwargs: dict[str, Any]) -> Machine:
    """Return the GPU that `device=` names, and remove that keyword. One that is meant for `fn` is left in place."""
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
