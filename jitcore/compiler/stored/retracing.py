"""Traces a backward for a forward that was loaded from disk, and so has no graph on fake tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitcore import lowering
from jitcore._process import cached_property
from jitcore.compiler.stored import pickling
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy
from jitcore.lowering import Fragment, Unlowerable
from jitcore.lowering.tape import Cotangents, Derivative, Wanted


def shared_with_backward(saved: Sequence[Proxy], symbols: Sequence[Symbol]) -> list[Any]:
    """Return the objects that a backward has in common with a forward that has these saved values and symbols."""
    return [*saved, *(proxy.storage for proxy in saved), *symbols]


class Retracer:
    """Lowers a source trace again when it is first asked, and moves the backwards from there to the loaded values."""

    def __init__(self, source: Trace) -> None:
        self._source = source

    @cached_property
    def _fragments(self) -> dict[int, Fragment]:
        return dict(enumerate(part for part in lowering.lower(self._source).parts if isinstance(part, Fragment)))

    def differentiate(self, loaded: Fragment, number: int, cotangents: Cotangents, wanted: Wanted) -> Derivative:
        """Return what the tape of a loaded fragment would have returned. `number` counts the fragments before it."""
        twin = self._fragments.get(number)
        # A setting may have changed since the forward was loaded.
        if not (twin and twin.tape) or repr((twin.forward, twin.symbols)) != repr((loaded.forward, loaded.symbols)):
            raise Unlowerable("its forward is no longer lowered as it was")
        twin.tape.replay.tracer.names = names = loaded.forward.names
        ours, theirs = ([*shared_with_backward(each.forward.saved, each.symbols), names] for each in (loaded, twin))
        derivative = twin.tape.differentiate(pickling.loads(pickling.dumps(cotangents, ours), theirs), wanted)
        return pickling.loads(pickling.dumps(derivative, theirs), ours)
