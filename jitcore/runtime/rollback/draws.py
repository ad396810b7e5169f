"""Rewinds a generator after a failed run, unless another thread has drawn from it during the run.

Rewinding past another thread's draws would hand out its numbers again. A generator does not say who drew from it, so
there are two tests. Jitted calls that draw tell each other when they overlap. And a trace looks at the generator before
and after its own draws, so that it sees any draw in between.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from jitcore._process import extra_threads, new_lock
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.values import Value
from jitcore.runtime import rng

_LOCK = new_lock()
# The calls that are drawing, each with its thread and its process. A forked child ignores those of its parent.
_drawing: dict[Drawer, tuple[int, int]] = {}


class Drawer:
    """A call that draws from `generators`. It is a context manager, which must be entered for as long as it draws."""

    def __init__(self, generators: Iterable[Any]) -> None:
        self.generators = {id(generator): generator for generator in generators}
        self.shared: set[int] = set()  # the ids of the generators that another call has used meanwhile

    def __enter__(self) -> None:
        ours = threading.get_ident(), os.getpid()
        with _LOCK:
            for other, (thread, process) in _drawing.items():
                if thread != ours[0] and process == ours[1]:
                    common = self.generators.keys() & other.generators.keys()
                    self.shared |= common
                    other.shared |= common
            _drawing[self] = ours

    def __exit__(self, *error: object) -> None:
        with _LOCK:
            del _drawing[self]


class DrawLog(Drawer):
    """The states of the generators during one run of a trace."""

    def __init__(self, certain: Sequence[Any], possible: Sequence[Any], *, is_bracketed: bool) -> None:
        """Save the generators that the run is `certain` to draw from, and those for which that is only `possible`.

        `is_bracketed` says that the trace calls `begin_draws` and `end_draws` around all of its draws.
        """
        super().__init__(certain)
        self._initial = rng.save((*certain, *possible))
        self._has_drawn = not is_bracketed
        # What the states must be if no other thread draws. It is None while that is not known.
        self._expected: rng.States | None = self._initial if is_bracketed else None

    def _note_other_draws(self) -> None:
        if self._expected is not None and extra_threads():
            self.shared.update(map(id, rng.changed(self._expected)))

    def rewind(self) -> bool:
        """Put back the generators that only this run has drawn from. Return whether that undoes all of its draws."""
        if not self._has_drawn:
            return True
        with _LOCK:
            self._note_other_draws()
            changed = {id(generator) for generator in rng.changed(self._initial)}
            rng.restore([state for state in self._initial if id(state[0]) in changed - self.shared])
        return changed.isdisjoint(self.shared)


def begin_draws(log: DrawLog) -> None:
    """Tell the log that the trace is about to draw."""
    log._note_other_draws()
    log._has_drawn, log._expected = True, None


def end_draws(log: DrawLog) -> None:
    """Tell the log that the trace has stopped drawing."""
    if extra_threads():
        log._expected = rng.save([generator for generator, _ in log._initial])


_BEGIN, _END = (Op(fn.__name__, fn, Kind.OPAQUE) for fn in (begin_draws, end_draws))


def add_draw_log(trace: Trace, checked: int) -> Trace:
    """Return the trace with a DrawLog as a further input, and with nodes that tell the log when the trace draws.

    Each run of draws among the first `checked` nodes gets its own pair of nodes. Later draws are undone only after an
    error, which is rare, and so they share one pair.
    """
    log, nodes = Value(trace.names.fresh("draws")), []
    is_inside = [rng.may_draw(node) for node in trace.nodes]
    if later := [position for position in range(checked, len(is_inside)) if is_inside[position]]:
        is_inside[later[0] : later[-1]] = [True] * (later[-1] - later[0])
    for node, before, inside, after in zip(trace.nodes, [False, *is_inside], is_inside, [*is_inside[1:], False]):
        if inside and not before:
            nodes.append(Node(_BEGIN, (log,), location=node.location, mode=node.mode))
        nodes.append(node)
        if inside and not after:
            nodes.append(Node(_END, (log,), location=node.location, mode=node.mode))
    return replace(trace, inputs=(*trace.inputs, log), nodes=nodes)
