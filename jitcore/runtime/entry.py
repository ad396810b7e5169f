"""One cache entry: guards, the compiled trace and the epilogue."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from jitcore import _torch, codegen
from jitcore.errors import KernelWarning
from jitcore.frontend import Recording, Refusal
from jitcore.interpreter import exceptions
from jitcore.ir import checks
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Location, Node, Trace
from jitcore.runtime import undo
from jitcore.runtime.collectives import Exchanges
from jitcore.runtime.compilation import Compilation


class Failure(NamedTuple):
    """A run that failed and left nothing behind."""

    error: str
    location: Location | None
    on_numbers: bool = False  # a guard on sizes or numbers, which the recorded trace does not show
    exchanges: Exchanges | None = None  # the collectives that it ran, which the next attempt must not repeat


class Executable:
    def __init__(self, trace: Trace, log: undo.Undo, *, retries: bool = True) -> None:
        printer = Printer()
        self.function, self.log = codegen.to_function(trace, printer), log
        self.nodes, self.symbolic = printer.nodes_by_line, bool(trace.varying)
        self.saves, self.takes_exchanges = retries and log.needed, retries and log.has_exchanges
        commits = (line for line, node in self.nodes.items() if log.commits(node))
        self.commit_line = min(commits, default=1 << 62) if retries else 0

    def exchanging(self, inputs: tuple[Any, ...], exchanges: Exchanges | None) -> tuple[Any, ...] | Failure:
        """For a trace that may fail after a collective, or that follows one which has."""
        exchanges = exchanges or Exchanges()
        exchanges.start()
        try:
            outputs = self(inputs, *[exchanges] * self.takes_exchanges)
        finally:
            exchanges.stop()
        return outputs._replace(exchanges=exchanges) if isinstance(outputs, Failure) else outputs

    def __call__(self, inputs: tuple[Any, ...], *more: Any) -> tuple[Any, ...] | Failure:
        kept = self.log.save(inputs) if self.saves else None
        try:
            if kept and self.log.has_journal:
                return self.function(*inputs, kept[-1], *more)
            return self.function(*inputs, *more)
        except Exception as error:
            return self.failed(error, kept)

    def failed(self, error: Exception, kept: Any = None) -> Failure:
        """Take back a run whose function has just raised, or raise again if it is too late for that."""
        step = error.__traceback__ and error.__traceback__.tb_next
        line = step.tb_lineno if step else 0
        node = self.nodes.get(line)
        if line >= self.commit_line:
            if step and node and node.location:  # show the user's line, and below it only what the op itself ran
                error.__traceback__ = None if node.op.name.startswith("aten.") else step.tb_next
                exceptions.blame(error, exceptions.caller_at(*node.location, {}))
            raise
        if kept:
            undo.restore(*kept)
        if isinstance(error, KernelWarning):  # the user's filter has made it an error
            raise
        return _failure(error, node, on_numbers=bool(node and self.symbolic and node.op.fn in checks.TESTS))


def _failure(error: Exception, node: Node | None, *, on_numbers: bool) -> Failure:
    text = str(error) if isinstance(error, checks.CheckFailed) else f"{type(error).__name__}: {error}"
    step = error.__traceback__ and error.__traceback__.tb_next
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
            return _failure(error, self.nodes.get(step.tb_lineno if step else 0), on_numbers=True)
        return None


class Entry:
    """Without a compilation, it sends the calls that pass its guards to eager."""

    def __init__(self, recording: Recording, compilation: Compilation | None, refusal: Refusal | None = None) -> None:
        self.prologue, self.guards, self.epilogue = recording.prologue, recording.guards, recording.epilogue
        self.compilation, self.refusal = compilation, refusal or recording.refusal
        if compilation is None:
            return
        self.log = undo.Undo(compilation.unlowered, compilation.executed, compilation.generators, recording.has_effects)
        self.guard_sizes = compilation.guards and SizeGuards(compilation.guards)
        self.differentiates = any(node.observed and node.observed.tracked_results for node in compilation.source.nodes)
        if node := self.log.obstacle:
            reason = f"{node.op} changes an argument in a way that could not be undone if a later check failed"
            self.compilation, self.refusal = None, Refusal(reason, node.location)
        else:
            compilation.executed = self.log.executed
            self.run = Executable(compilation.executed, self.log)
            # Whether running it takes nothing but calling its function.
            self.direct = not (self.guard_sizes or self.differentiates or self.run.saves or self.run.takes_exchanges)

    def attempt(self, inputs: tuple[Any, ...], exchanges: Exchanges | None) -> tuple[Any, ...] | Failure | None:
        """None if the call has to run in eager, since saved-tensor hooks would also see what a failed attempt saved."""
        if self.guard_sizes and (failure := self.guard_sizes(inputs)):
            return failure
        run = self.run
        if self.differentiates and _torch.saved_tensor_hooks():
            if self.log.has_checks:
                return None
            run = self.run_unlowered
        return run.exchanging(inputs, exchanges) if exchanges or run.takes_exchanges else run(inputs)

    @cached_property
    def run_unlowered(self) -> Executable:
        """For calls under saved-tensor hooks, which have to see the very tensors that eager saves."""
        assert self.compilation
        # No second attempt: checkpointing ends a recomputation by raising from its hook.
        return Executable(self.compilation.unlowered, self.log, retries=False)
