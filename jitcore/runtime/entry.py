"""One cache entry: its guards, its compiled trace, and its epilogue."""

from __future__ import annotations

from types import TracebackType
from typing import Any, NamedTuple

from jitcore import _torch
from jitcore._process import cached_property, new_lock
from jitcore.compiler import Linker, RecoverableError
from jitcore.compiler.compilation import Compilation
from jitcore.errors import KernelWarning
from jitcore.frontend import FallbackReason
from jitcore.frontend.guards.invariants import SplitPrologue
from jitcore.frontend.segments.recorder import Segment
from jitcore.frontend.segments.survey import is_tensor_op
from jitcore.interpreter import MISSING, exceptions
from jitcore.ir import checks, codegen, prims, rnn, streams, traits
from jitcore.ir.printer import Printer
from jitcore.ir.redrawing import GENERATOR_STATE
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Location, Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.runtime import rng
from jitcore.runtime.reserving import Reservations
from jitcore.runtime.rollback import analysis, undo
from jitcore.runtime.rollback.collectives import CollectiveLog

# Held from the test for conflicts to the end of the epilogue. Entries of different functions may write the same places.
_COMMIT_LOCK = new_lock()
_MICROSECONDS_PER_OP, _BYTES_PER_MICROSECOND = 4, 1024


class Failure(NamedTuple):
    """The description of a run that failed and has been rolled back, so that the call can be tried another way."""

    error: str
    location: Location | None
    on_numbers: bool = False  # a guard on sizes or numbers failed; the recorded trace does not show such guards
    collectives: CollectiveLog | None = None  # the collectives that the run made, which must not be made again
    generators: tuple[Any, ...] = ()  # the generators that the trace draws from
    kept_draws: bool = False  # another thread has drawn from one of them meanwhile, so that it could not be rewound
    on_reserving: bool = False  # nothing ran, since `error` keeps the call from reserving random numbers
    on_values: bool = False  # a check failed on something that the trace had computed


# Why an entry did not serve a call: its run failed, the guard with this number failed, or (None) its prologue raised.
Rejection = Failure | int | None


class Executable:
    """A linked trace, with the means to roll a run of it back. Calling it returns the trace's outputs or a Failure."""

    def __init__(self, trace: Trace, linker: Linker, rollback: undo.RollbackPlan, *, rolls_back: bool = True) -> None:
        """Link `trace`. Without `rolls_back`, nothing is saved before a run, and every error reaches the caller."""
        recoverable = rollback.commit_point(trace) if rolls_back else 0
        self.function, self._nodes_by_line = linker.link(trace, recoverable=recoverable)
        self._rollback, self._is_symbolic = rollback, bool(trace.dynamic_values)
        self.takes_snapshot = rolls_back and rollback.needs_snapshot
        self.takes_collective_log = rolls_back and rollback.has_collective_log

    def with_collectives(self, inputs: tuple[Any, ...], collectives: CollectiveLog | None) -> tuple[Any, ...] | Failure:
        """Run the trace while logging its collectives, or reusing an earlier attempt's, so that none runs twice."""
        collectives = collectives or CollectiveLog()
        collectives.start()
        try:
            outputs = self(inputs, collectives) if self.takes_collective_log else self(inputs)
        finally:
            collectives.stop()
        return outputs._replace(collectives=collectives) if isinstance(outputs, Failure) else outputs

    def __call__(self, inputs: tuple[Any, ...], *extra_inputs: Any) -> tuple[Any, ...] | Failure:
        snapshot = self._rollback.snapshot(inputs) if self.takes_snapshot else None
        if snapshot and self._rollback.has_journal:
            inputs += (snapshot.journal,)
        if snapshot and self._rollback.has_draw_log:
            inputs += (snapshot.draws,)
        if snapshot and snapshot.draws:
            with snapshot.draws:
                return self._run(inputs + extra_inputs, snapshot)
        return self._run(inputs + extra_inputs, snapshot)

    def _run(self, inputs: tuple[Any, ...], snapshot: undo.Snapshot | None) -> tuple[Any, ...] | Failure:
        position = streams.Position() if self._rollback.switches_streams else None
        try:
            return self.function(*inputs)
        except BaseException as error:
            if position:
                position.restore()
            if not isinstance(error, Exception):
                raise
            return self.recover(error, snapshot)

    def recover(self, error: Exception, snapshot: undo.Snapshot | None = None) -> Failure:
        """Roll back a run whose function has just raised `error`, or raise again if the run was past its commit point.

        This has to be called from the `except` block around the call of `function`.
        """
        if not isinstance(error, RecoverableError):
            self._point_at_users_line(error)
            raise
        draws = snapshot.draws if snapshot else None
        kept_draws = draws is not None and not draws.rewind()
        if snapshot:
            undo.restore(snapshot.tensors, snapshot.journal)
        if isinstance(cause := error.args[0], KernelWarning):  # the user's filter has made the warning an error
            raise cause from cause.__cause__
        node = _node_at(cause.__traceback__, self._nodes_by_line)
        on_numbers = bool(node and self._is_symbolic and node.op.fn in checks.TESTS)
        failure = _failure(cause, cause.__traceback__, node, on_numbers=on_numbers)
        failure = failure._replace(on_values=isinstance(cause, checks.CheckFailed))
        return (
            failure._replace(generators=tuple(draws.generators.values()), kept_draws=kept_draws) if draws else failure
        )

    def _point_at_users_line(self, error: Exception) -> None:
        """Make an error's traceback show the user's line, and below it only the frames that the op itself ran."""
        traceback = error.__traceback__ and error.__traceback__.tb_next
        node = _node_at(traceback, self._nodes_by_line)
        if traceback and node and node.location:
            error.__traceback__ = None if traits.has(node, Trait.ATEN) else traceback.tb_next
            exceptions.blame(error, exceptions.caller_at(*node.location, {}))


def _node_at(traceback: TracebackType | None, nodes_by_line: dict[int, Node]) -> Node | None:
    """Return the node that raised. `traceback` starts at the frame of the generated code."""
    return nodes_by_line.get(traceback.tb_lineno) if traceback else None


def _failure(error: Exception, traceback: TracebackType | None, node: Node | None, *, on_numbers: bool) -> Failure:
    """Describe an error that `node` raised. `traceback` starts at the frame of the generated code."""
    text = str(error) if isinstance(error, checks.CheckFailed) else f"{type(error).__name__}: {error}"
    if traceback and node and node.op.fn is checks.assume:
        symbols, values = node.args[0].symbols, traceback.tb_frame.f_locals
        text += ": " + ", ".join(f"{s.meaning or s.name} was {s.hint} and is {values[s.name]}" for s in symbols)
    return Failure(text, node.location if node else None, on_numbers)


class SizeGuards:
    """The guards that lowering has put on symbolic sizes and numbers. Calling them returns a Failure if one fails."""

    def __init__(self, trace: Trace) -> None:
        printer = Printer()
        self._function, self._nodes_by_line = codegen.to_function(trace, printer), printer.nodes_by_line

    def __call__(self, inputs: tuple[Any, ...]) -> Failure | None:
        try:
            self._function(*inputs)
        except Exception as error:
            traceback = error.__traceback__ and error.__traceback__.tb_next
            return _failure(error, traceback, _node_at(traceback, self._nodes_by_line), on_numbers=True)
        return None


class Entry:
    """One recording, and what to do with a call that passes its guards.

    An entry with a `compilation` runs that. An entry with a `fallback` reason sends the call to eager, and has none of
    the attributes that running needs.
    """

    def __init__(
        self,
        segment: Segment,
        compilation: Compilation | None,
        fallback: FallbackReason | None = None,
        *,
        runs_source: bool = False,
    ) -> None:
        """With `runs_source`, run the source trace under torch's own autograd, if it never has to be rolled back."""
        recording, self.boundary, self.rounds = segment.recording, segment.boundary, segment.rounds
        self.is_irreversible = False  # whether it falls back because a failed check could not be rolled back
        self.is_whole_call = False  # whether it both begins and ends the call
        self.prologue, self.guards, self.epilogue = recording.prologue, recording.guards, recording.epilogue
        self.find_conflict, self._split_prologue = recording.find_conflict, recording.split_prologue
        self.inert_end: int | None = None  # the segment's `end`, if it changes nothing but tensors and its frame
        self.compilation, self.fallback = compilation, fallback or recording.fallback
        if compilation is None:
            return
        generators = rng.generators(compilation.source.devices())
        self._rollback = undo.RollbackPlan(
            compilation.unlowered, compilation.executed, generators, recording.has_effects
        )
        if node := self._rollback.irreversible_node:
            self.compilation, self.fallback, self.is_irreversible = None, _cannot_roll_back(node), True
            return

        self.is_repeatable = self._rollback.is_repeatable
        self._size_guards = compilation.guards and SizeGuards(compilation.guards)
        # An error of the source trace is eager's own, at the point where eager would have raised it.
        nodes = compilation.source.nodes
        needs_rollback = self._rollback.has_checks or recording.has_effects or any(map(analysis.is_caught, nodes))
        needs_rollback |= _may_raise_early(segment, compilation.source)
        self._runs_source = runs_source and not needs_rollback and not any(map(traits.communicates, nodes))
        if self._runs_source:
            compilation.executed, compilation.fragments, self.run = compilation.unlowered, [], self._unlowered
            self.has_fast_path = not self._size_guards
            self.inert_end = _inert_end(segment) if self.has_fast_path else None
            return
        compilation.executed = self._rollback.executed
        self.run = Executable(compilation.executed, compilation.linker, self._rollback)
        self._backward_guards = [guard for part in compilation.fragments for guard in part.fragment.guards]
        self._uses_autograd = any(node.observed and node.observed.tracked_results for node in compilation.source.nodes)
        self._seeds_on_host = any(map(_reads_a_gpus_generator, compilation.executed.nodes))
        self._reservations = Reservations(compilation)
        self._is_warm = not compilation.fusing  # it has no kernels that still await the check of their first launch
        self._needs_setup = bool(
            self._size_guards
            or self._reservations
            or self._uses_autograd
            or self.run.takes_snapshot
            or self.run.takes_collective_log
        )
        # Whether the cache may skip `attempt`, and call `run.function` itself.
        self.has_fast_path = self._is_warm and not self._needs_setup

    def attempt(self, inputs: tuple[Any, ...], collectives: CollectiveLog | None) -> tuple[Any, ...] | Failure | None:
        """Run the trace on the inputs that the prologue gave, and return its outputs or a Failure.

        Return None if the call has to run in eager. That is so for a trace with checks under saved-tensor hooks, since
        the hooks would also see what a failed attempt saved.
        """
        if self._size_guards and (failure := self._size_guards(inputs)):
            return failure
        if self._runs_source:
            return self.run(inputs)
        if any(guard() is not None for guard in self._backward_guards):
            return Failure("the backward of an autograd.Function would now do something else", None, on_numbers=True)
        run = self.run
        if self._uses_autograd and _torch.saved_tensor_hooks():
            if self._rollback.has_checks:
                return None
            run = self._unlowered
        elif self._reservations and (obstacle := self._reservations.obstacle(inputs)):
            return Failure(obstacle, None, on_numbers=True, on_reserving=True)
        elif not self._is_warm or self._seeds_on_host:
            run = self._capture_safe_executable()
        return run.with_collectives(inputs, collectives) if collectives or run.takes_collective_log else run(inputs)

    def commit(self, values: tuple[Any, ...]) -> tuple[str | None, Any]:
        """Run the epilogue, unless `find_conflict` finds a conflict and the run can be repeated.

        Return the path of the place that has changed or None, and the call's result or `MISSING`.
        """
        assert self.find_conflict
        with _COMMIT_LOCK:
            changed = self.find_conflict(*values)
            return changed, MISSING if changed is not None and self.is_repeatable else self.epilogue(*values)

    def _capture_safe_executable(self) -> Executable:
        """Return the compiled trace, or the source trace if the caller is capturing a CUDA graph.

        During a capture no kernel's first launch can be checked, and a seed drawn on the host would be baked in.
        """
        assert self.compilation
        if not _torch.is_capturing():
            self._is_warm, self.has_fast_path = True, not self._needs_setup
        elif not self._rollback.has_checks:
            self.compilation.captured_unfused = True
            return self._unlowered
        return self.run

    @cached_property
    def split_prologue(self) -> SplitPrologue:
        """The prologue of an inert entry, in the form that `linking.py` needs."""
        assert self._split_prologue
        return self._split_prologue()

    @cached_property
    def work(self) -> int:
        """A rough count of the microseconds that eager would spend on the trace's ops."""
        nodes = filter(is_tensor_op, self.compilation.source.nodes if self.compilation else ())
        sizes = (sum(out.nbytes for out in node.outputs if isinstance(out, Proxy)) for node in nodes)
        return sum(_MICROSECONDS_PER_OP + hint(size) // _BYTES_PER_MICROSECOND for size in sizes)

    @cached_property
    def _unlowered(self) -> Executable:
        """Return the source trace, which runs eager's own ops and so saves the very tensors that eager saves."""
        assert self.compilation
        # An error must not start another attempt, since checkpointing ends a recomputation by raising from its hook.
        return Executable(self.compilation.unlowered, self.compilation.linker, self._rollback, rolls_back=False)


def _may_raise_early(segment: Segment, source: Trace) -> bool:
    """Return whether lowering may have moved an error on a number ahead of a write or a draw that eager makes first."""
    if segment.recording.is_layout_free or all(isinstance(value, Proxy) for value in source.inputs):
        return False
    return any(node.writes or traits.has(node, Trait.DRAWS) for node in source.nodes)


def _inert_end(segment: Segment) -> int | None:
    return segment.end if segment.recording.split_prologue and not segment.recording.find_conflict else None


def _reads_a_gpus_generator(node: Node) -> bool:
    return node.op is prims.SEED or (node.op is GENERATOR_STATE and node.args[0].type == "cuda")


def _cannot_roll_back(node: Node) -> FallbackReason:
    change = "draws cuDNN's dropout" if rnn.draws_irreversibly(node) else "changes an argument"
    reason = f"{node.op} {change} in a way that could not be undone if a later check failed"
    return FallbackReason(reason, node.location)
