"""The parts of the recorder that a lookaside may use.

Every lookaside takes the recorder as its first argument, `rec`, and annotates it with one of the two protocols here.
`PythonContext` serves lookasides of plain Python. `TensorContext` adds what it takes to record calls on tensors.

Two terms recur. An object is *older than the call* if it existed before the recorded call began, so that the prologue
can find it again and guard it. A *run-time number* is an int, float, complex or str that the trace computes or takes as
an input. The program sees an ordinary object, and the builder recognises it by its identity.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from jitcore import _torch
from jitcore.frontend.builder import Builder
from jitcore.frontend.dynamic.values import DynamicValues
from jitcore.frontend.effects import Effects
from jitcore.frontend.guards.definitions import Definition
from jitcore.frontend.guards.sources import GuardSources
from jitcore.frontend.process_state import Sample
from jitcore.frontend.recomputation import Recomputation
from jitcore.interpreter import Frame
from jitcore.ir.trace import Location, Mode


@dataclass
class EngineRun:
    """What is known of the latest call of the real `backward` in the trace. Tensors are given by their ids."""

    changed: set[int]  # the tensors whose `grad` the trace has set or added to by then
    outside: str  # the prologue's variable for the leaves behind the call's arguments, or "" if those have no history
    reached_outside: set[int]  # those leaves in this call
    read: dict[int, Any] = field(default_factory=dict)  # the tensors whose `grad` the trace has read since


@dataclass
class CallFlags:
    """What the lookasides of torch remember about the call that is being recorded."""

    first_step: int = field(default_factory=_torch.next_sequence_number)  # the number of its first autograd node
    engine_run: EngineRun | None = None
    acted_on_streams: bool = False  # it has switched streams or devices, or used a stream or an event
    switched_streams: bool = False  # it has switched the current stream or device
    copied_without_blocking: bool = False  # it has started a non-blocking copy between the host and a GPU
    used_attention_order: bool = False  # it has read or set the priority order of the attention backends
    attentions: int = 0  # how many nodes of `flex_attention` it has run
    is_in_attention: bool = False  # it is in a score function or a mask function of `flex_attention`
    # The settings of autocast at its start, once they are guarded, each by a function and the arguments that read it.
    autocast_settings: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    # The guarded definition of each Python function of torch that it has called, by the function and a class of tensor.
    definitions: dict[tuple[Any, type], Definition] = field(default_factory=dict)
    # Each profiler's range that it has yet to close: what opened the range, and its object in the trace if it has one.
    open_ranges: list[tuple[Any, Any]] = field(default_factory=list)
    recomputations: list[Recomputation] = field(default_factory=list)  # one for each checkpoint that has returned


class PythonContext(Protocol):
    """The recorder, as a lookaside of plain Python sees it."""

    # Making calls

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` as the program would, so that the call is recorded.

        Use it for anything that may run the program's code, including operators: `rec.call(operator.add, a, b)`.
        """

    def tail_call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` as the last thing that the lookaside does, so that a segment can end inside `fn`."""

    def enter(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Interpret the Python function `fn`, even if it has a lookaside."""

    def native(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn` without recording it. Its warnings and exceptions point at the program's current line."""

    def truth(self, value: Any) -> bool:
        """Return `bool(value)`, and record the test."""

    # Looking into classes. Each of these guards what it finds.

    def class_attribute(self, cls: type, name: str) -> Any:
        """Return the attribute `name` of the first class in the MRO of `cls` that has it, unbound, or `MISSING`."""

    def special(self, obj: Any, name: str) -> Any:
        """Return the special method `name` of the type of `obj`, bound to `obj`, or `MISSING`."""

    def bind_descriptor(self, found: Any, obj: Any, owner: type) -> Any:
        """Return `found.__get__(obj, owner)` if the class attribute `found` is a descriptor, and else `found`."""

    def has_flag(self, cls: type, flag: int) -> bool:
        """Return whether `flag` is set in `cls.__flags__`."""

    # Falling back

    def stop(self, reason: str) -> Any:
        """Stop recording, so that the program's current instruction runs as plain Python, between two segments.

        This method usually returns, and the lookaside must then still do what eager would. `reason` is shown to the
        user, and is a clause about the call, such as "it reads through a weak proxy".
        """

    def fall_back(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stop recording, then call `fn` in eager and return its result.

        Prefer this to `stop`. It says that `fn` has not run yet, which saves the segment a second recording.
        """

    def call_at_boundary(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Do what `fall_back` does, for a call whose ops a trace would not compile either, and so do not count."""

    @property
    def follows_boundary(self) -> bool:
        """Whether earlier segments of this call have run. The recording knows nothing of what they did."""

    def abandon(self, reason: str) -> None:
        """Stop recording for good, because the program needs real frames. Later calls run in eager as a whole."""

    def can_suspend(self) -> bool:
        """Return whether the call that the lookaside handles could be made between two segments."""

    # What the recording has gathered

    @property
    def sources(self) -> GuardSources:
        """The objects that are older than the call. A read through one of these methods adds a guard."""

    @property
    def effects(self) -> Effects:
        """The log of side effects. A write through one of these methods is repeated by the epilogue."""

    @property
    def builder(self) -> Builder:
        """The source trace so far. Most lookasides of plain Python need only `specialize`, for run-time numbers."""

    @property
    def sampled_state(self) -> Sample:
        """The process state at the start of the call. Use it through the functions of `process_state`."""

    def read_variable(self, namespace: dict[str, Any], name: str) -> Any:
        """Return the entry `name` of a long-lived dict such as a module's globals, or `MISSING`, and guard it."""

    # Where the program is

    @property
    def frames(self) -> Sequence[Frame]:
        """The stack of interpreted frames, with the innermost last."""

    def caller(self, depth: int = 0) -> Callable[..., Any]:
        """Return a function like `operator.call` whose calls seem to come from the frame `depth` levels out."""

    def location(self) -> Location | None:
        """Return the current line of the user's code."""

    def may_catch(self) -> bool:
        """Return whether the program's own code might catch an exception that was raised now."""

    @property
    def dynamic(self) -> DynamicValues:
        """The tensors and numbers whose sizes or values may differ between calls. Ask with `obj in rec.dynamic`."""

    @property
    def dry(self) -> bool:
        """Whether this is a dry run for `plan`, which must write no output and do nothing that cannot be undone."""


class TensorContext(PythonContext, Protocol):
    """The recorder, as a lookaside that records calls on tensors sees it."""

    ambient: Mode
    """The grad mode, autocast state and attention backends at the start of the call."""

    @property
    def flags(self) -> CallFlags:
        """What earlier lookasides have noted about this call."""

    def set_ambient(self, mode: Mode) -> None:
        """Treat the call as if it had started in `mode`, both in the trace and in the guard on torch's global state."""

    @property
    def pure(self) -> bool:
        """Whether this recording is of the backward of an `autograd.Function`, on fake tensors."""

    @property
    def fallback(self) -> object:
        """The fallback reason once the recording has stopped, and None until then."""

    def plain_class(self) -> Any:
        """Return the class of a recorder that makes no segments."""

    def publish(self, obj: Any) -> None:
        """Make `obj` available while the trace runs, so that an opaque node can take it as an argument.

        An object that is older than the call becomes an input of the trace. A new one gets a node that builds it.
        """
