"""One cache entry: guards, the compiled trace and the epilogue."""

from __future__ import annotations

from functools import cached_property
from types import TracebackType
from typing import Any, NamedTuple

from jitcore import _torch
from jitcore.compiler import Linker, Revocable
from jitcore.compiler.compilation import Compilation
from jitcore.errors import KernelWarning
from jitcore.frontend import FallbackReason, Recording
from jitcore.interpreter import exceptions
from jitcore.ir import checks, codegen, prims, rnn, streams, traits
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Location, Node, Trace
from jitcore.ir.traits import Trait
from jitcore.runtime import rng
from jitcore.runtime.rollback import undo
from jitcore.runtime.rollback.collectives import CollectiveLog


class Failure(NamedTuple):
    """A run that failed and left nothing behind."""

    error: str
    location: Location | None
    on_numbers: bool = False  # a guard on sizes or numbers, which the recorded trace does not show
    collectives: CollectiveLog | None = None  # the collectives that it ran, which the next attempt must not repeat


class Executable:
    def __init__(self, trace: Trace, linker: Linker, log: undo.Undo, *, retries: bool = True) -> None:
        commits = (position for position, node in enumerate(trace.nodes) if log.commits(node))
        self.function, self.nodes = linker.link(trace, revocable=next(commits, len(trace.nodes)) if retries else 0)
        self.log, self.symbolic = log, bool(trace.varying)
        self.saves, self.takes_collective_log = retries and log.needed, retries and log.has_collective_log

    def with_collectives(self, inputs: tuple[Any, ...], collectives: CollectiveLog | None) -> tuple[Any, ...] | Failure:
        """For a trace that may fail after a collective, or that follows one which has."""
        collectives = collectives or CollectiveLog()
        collectives.start()
        try:
            outputs = self(inputs, *[collectives] * self.takes_collective_log)
        finally:
            collectives.stop()
        return outputs._replace(collectives=collectives) if isinstance(outputs, Failure) else outputs

    def __call__(self, inputs: tuple[Any, ...], *more: Any) -> tuple[Any, ...] | Failure:
        kept = self.log.save(inputs) if self.saves else None
        position = streams.Position() if self.log.switches else None
        try:
            if kept and self.log.has_journal:
                return self.function(*inputs, kept[-1], *more)
            return self.function(*inputs, *more)
        except BaseException as error:
            if position:
                position.restore()
            if not isinstance(error, Exception):
                raise
            return self.failed(error, kept)

    def failed(self, error: Exception, kept: Any = None) -> Failure:
        """Take back a run whose function has just raised, or raise again if it is too late for that."""
        if not isinstance(error, Revocable):
            step = error.__traceback__ and error.__traceback__.tb_next
            node = self.nodes.get(step.tb_lineno if step else 0)
            if step and node and node.location:  # show the user's line, and below it only what the op itself ran
                error.__traceback__ = None if traits.has(node, Trait.ATEN) else step.tb_next
                exceptions.blame(error, exceptions.caller_at(*node.location, {}))
            raise
        if kept:
            undo.restore(*kept)
        if isinstance(cause := error.args[0], KernelWarning):  # the user's filter has made it an error
            raise cause from cause.__cause__
        step = cause.__traceback__
        node = self.nodes.get(step.tb_lineno if step else 0)
        return _failure(cause, step, node, on_numbers=bool(node and self.symbolic and node.op.fn in checks.TESTS))


def _failure(error: Exception, step: TracebackType | None, node: Node | None, *, on_numbers: bool) -> Failure:
    """Describe an error. `step` is the part of its traceback that is in generated code."""
    text = str(error) if isinstance(error, checks.CheckFailed) else f"{type(error).__name__}: {error}"
    if step and node and node.op.fn is checks.assume:
        symbols, values = node.args[0].symbols, step.tb_frame.f_locals
        text += ": " + ", ".join(f"{s.meaning or s.name} was {s.hint} and is {values[s.name]}" for s in symbols)
    return Failure(text, node.location if node else None, on_numbers)


class SizeGuards:
    def __init__(self, trace: Trace) -> None:
        printer = Printer()
        self.function, self.nodes = codegen.to_function(trace, printer), printer.nodes_by_line

    def __call__(self, inputs: tuple[Any, ...]) -> Failure | None:
        try:
            self.function(*inputs)
        except Exception as error:
            step = error.__traceback__ and error.__traceback__.tb_next
            return _failure(error, step, self.nodes.get(step.tb_lineno if step else 0), on_numbers=True)
        return None


class Entry:
    """Without a compilation, it sends the calls that pass its guards to eager."""

    def __init__(
        self, recording: Recording, compilation: Compilation | None, fallback: FallbackReason | None = None
    ) -> None:
        self.prologue, self.guards, self.epilogue = recording.prologue, recording.guards, recording.epilogue
        self.compilation, self.fallback = compilation, fallback or recording.fallback
        if compilation is None:
            return
        self.log = undo.Undo(
            compilation.unlowered,
            compilation.executed,
            rng.generators(compilation.source.devices()),
            recording.has_effects,
        )
        self.guard_sizes = compilation.guards and SizeGuards(compilation.guards)
        self.differentiates = any(node.observed and node.observed.tracked_results for node in compilation.source.nodes)
        if node := self.log.obstacle:
            change = "draws cuDNN's dropout" if rnn.draws_irreversibly(node) else "changes an argument"
            reason = f"{node.op} {change} in a way that could not be undone if a later check failed"
            self.compilation, self.fallback = None, FallbackReason(reason, node.location)
        else:
            compilation.executed = self.log.executed
            self.run = Executable(compilation.executed, compilation.linker, self.log)
            self._needs_no_care = not (
                self.guard_sizes or self.differentiates or self.run.saves or self.run.takes_collective_log
            )
            self._has_launched = not compilation.fusing
            self._seeds_on_host = any(node.op is prims.SEED for node in compilation.executed.nodes)
            # Whether running it takes nothing but calling its function.
            self.direct = self._needs_no_care and self._has_launched

    def attempt(self, inputs: tuple[Any, ...], collectives: CollectiveLog | None) -> tuple[Any, ...] | Failure | None:
        """None if the call has to run in eager, since saved-tensor hooks would also see what a failed attempt saved."""
        if self.guard_sizes and (failure := self.guard_sizes(inputs)):
            return failure
        run = self.run
        if self.differentiates and _torch.saved_tensor_hooks():
            if self.log.has_checks:
                return None
            run = self.run_unlowered
        elif not self._has_launched or self._seeds_on_host:
            run = self._run_that_suits_a_capture()
        return run.with_collectives(inputs, collectives) if collectives or run.takes_collective_log else run(inputs)

    def _run_that_suits_a_capture(self) -> Executable:
        """Return what to run. A capture gets eager's ops, since in it no kernel is checked and no host draws a seed."""
        assert self.compilation
        if not _torch.is_capturing():
            self._has_launched, self.direct = True, self._needs_no_care
        elif not self.log.has_checks:
            self.compilation.captured_unfused = True
            return self.run_unlowered
        return self.run

    @cached_property
    def run_unlowered(self) -> Executable:
        """The source trace. Saved-tensor hooks need it, since they have to see the very tensors that eager saves."""
        assert self.compilation
        # No second attempt: checkpointing ends a recomputation by raising from its hook.
        return Executable(self.compilation.unlowered, self.compilation.linker, self.log, retries=False)
