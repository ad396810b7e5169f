"""Decides which branches and loops become boundaries, so that the paths through them share their segments.

One trace for each path is fastest while the paths are few. But n independent branches have 2^n paths, and a loop has
one for each count.
"""

from __future__ import annotations

from collections import Counter

from jitcore.frontend import FallbackReason
from jitcore.frontend.segments.branches import INDEPENDENT_ROUNDS
from jitcore.frontend.segments.recorder import Segment
from jitcore.frontend.segments.sites import Cause, Position, position_of
from jitcore.ir import checks
from jitcore.ir.trace import Location
from jitcore.runtime.entry import Entry, Failure, Rejection

_MAX_PATHS = 3  # the recordings that checks of values may cause at one start point
# A check that fails this often, and in one run of eight, wastes too much work unless its trace is short.
_MANY_FAILURES, _FAILURE_RATE, _SHORT_TRACE = 32, 8, 16
# A loop of this many rounds becomes a boundary the second time that it misses, and a long one the first time.
_ROUNDS, _LONG_ROUNDS = 8, 64
_MAX_NUMBER_MISSES = 8  # the recordings that one use of a changing number may cause


class Joiner:
    """What has made one start point miss."""

    def __init__(self) -> None:
        self._failures: Counter[Position] = Counter()  # the failed checks of values, also in calls that then hit
        self._paths = 0  # the recordings that those have caused
        self._misses: Counter[Position] = Counter()  # the recordings that guards have caused

    def makes_needless(self, entry: Entry, failure: Failure, hits: int) -> bool:
        """Count a failed check of a value, and return whether a boundary now takes the place of that check."""
        if (position := position_of(failure.location)) is None or entry.compilation is None:
            return False
        self._failures[position] += 1
        count, is_long = self._failures[position], len(entry.compilation.source.nodes) > _SHORT_TRACE
        if is_long and count >= _MANY_FAILURES and count * _FAILURE_RATE >= hits:
            position.join()
        mark = position.site.marks.get(position.pc)
        return mark is not None and mark.cause is Cause.VALUE

    def marks_cause(self, entry: Entry, rejection: Rejection, cause: FallbackReason) -> bool:
        """Count a miss, and return whether its cause has become a boundary. `entry` came nearest to serving the call.

        A call of one segment is worth keeping whole, so it gets more recordings than one that has boundaries anyway.
        """
        if (position := position_of(cause.location)) is None:
            return False
        if isinstance(rejection, Failure) and rejection.on_values:
            self._paths += 1
            has_many_paths = self._paths >= self._paths_allowed(entry, cause.location)
            return (has_many_paths or not entry.is_whole_call) and any([*map(Position.join, self._to_mark())])
        self._misses[position] += 1
        site, pc = position
        misses, rounds = self._misses[position], entry.rounds[site, site.code.instructions[pc].line]
        is_number = isinstance(rejection, Failure) and rejection.on_numbers
        # A segment may end in the first round of a loop, and then has counted none.
        is_loop = rounds > 0 or len(_loop_header(position)) > 1
        is_split = is_loop and not entry.is_whole_call and (is_number or misses > 1)
        if rounds >= _LONG_ROUNDS or (rounds >= _ROUNDS and misses > 1) or is_split:
            reason = "it repeats a loop a number of times that changes"
            return any([Position(site, each).mark(Cause.VALUE, reason) for each in _loop_header(position)])
        return is_number and misses >= _MAX_NUMBER_MISSES and position.join()

    def _paths_allowed(self, entry: Entry, location: Location | None) -> int:
        """Return which miss on values makes a boundary. It comes sooner if a branch in a loop has failed its check."""
        nodes = entry.compilation.source.nodes if entry.compilation else ()
        checked = [node.location for node in nodes if node.op is checks.CHECK]
        rounds = Counter(map(position_of, checked))
        position = position_of(location)
        if rounds[position] >= INDEPENDENT_ROUNDS:
            return 2 if next(each for each in checked if position_of(each) == position) is location else 1
        return 2 if any(rounds[failed] >= INDEPENDENT_ROUNDS for failed in self._failures) else _MAX_PATHS

    def _to_mark(self) -> list[Position]:
        """Return the branches whose checks have failed, or else all such checks.

        The sizes that have changed get another chance, since the shorter segments may not depend on them.
        """
        failed = list(self._failures)
        return [position for position in failed if _is_branch(position)] or failed

    @staticmethod
    def marks_checks(segment: Segment) -> bool:
        """Make a boundary of each check in a segment that could not be rolled back. Return whether there was any."""
        nodes = segment.recording.trace.nodes if segment.recording.trace else []
        positions = (position_of(node.location) for node in nodes if node.op is checks.CHECK)
        return any([position.join() for position in positions if position])


def _is_branch(position: Position) -> bool:
    return any(word in position.site.code.instructions[position.pc].name for word in ("JUMP", "TO_BOOL", "COMPARE"))


def _loop_header(position: Position) -> list[int]:
    """Return an instruction on the first line of a loop, and the later ones there that start or continue the loop."""
    instructions, pc = position.site.code.instructions, position.pc
    line = instructions[pc].line
    same_line = (n for n in range(len(instructions)) if instructions[n].line == line)
    return [pc, *(n for n in same_line if n > pc and instructions[n].name in ("GET_ITER", "FOR_ITER"))]
