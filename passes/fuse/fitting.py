"""Fits loops into iteration spaces and prices those, once for all the groups of loops that have the same form.

The layers of a model try the same merges on other tensors. Each merge is still decided in its own place in the graph,
so nothing is lost at the edges of a layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitcore.ir.values import Proxy
from jitcore.kernel.cost import cost
from jitcore.kernel.iteration_space import IterationSpace, fit_loops
from jitcore.kernel.loops import Access, Loop
from jitcore.kernel.machines import Machine


@dataclass(eq=False)
class _Form:
    """The first loops of some form that were fitted, and their distinct tensors, space and cost."""

    loops: Sequence[Loop]
    tensors: list[Proxy]
    space: IterationSpace | None
    cost: float


@dataclass(frozen=True)
class Fit:
    """An iteration space for some loops, with its cost."""

    space: IterationSpace
    cost: float
    form: _Form


class Fitter:
    """Calls `fit_loops` and `cost` only for loops that differ from all earlier ones in more than their tensors."""

    def __init__(self) -> None:
        self._forms: dict[Any, _Form] = {}
        self._kinds: dict[Any, int] = {}
        self._kind_of: dict[Loop, Any] = {}

    def fit(self, loops: Sequence[Loop], machine: Machine, earlier: Fit | None = None) -> Fit | None:
        """Return the fit of some loops, or None if there is none. `earlier` is that of some of them."""
        numbers: dict[Any, int] = {}
        accessed = [access.tensor for loop in loops for access in loop.accesses]
        sharing = [numbers.setdefault(each, len(numbers)) for tensor in accessed for each in (tensor, tensor.storage)]
        start = earlier and (earlier.form, *(loop in earlier.space.assignments for loop in loops))
        key, tensors = (machine, start, *map(self._kind, loops), None, *sharing), [*dict.fromkeys(accessed)]
        if (form := self._forms.get(key)) is None:
            space = fit_loops(loops, earlier.space if earlier else None)
            form = self._forms[key] = _Form(loops, tensors, space, cost(space, machine) if space else 0)
        if form.space is None:
            return None
        space, own_loop, own = form.space, dict(zip(form.loops, loops)), dict(zip(form.tensors, tensors))
        moved = replace(
            space,
            assignments={own_loop[loop]: assignment for loop, assignment in space.assignments.items()},
            accesses=[Access(own[tensor], index, stores) for tensor, index, stores in space.accesses],
            per_group=frozenset(own_loop[loop] for loop in space.per_group),
        )
        return Fit(moved, form.cost, form)

    def _kind(self, loop: Loop) -> Any:
        """Return a number for all that fitting and pricing read of one loop. One with products is a kind of its own."""
        if loop not in self._kind_of:
            accesses = [(access.index, access.tensor.dtype) for access in loop.accesses]
            kind = loop if loop.contraction else (loop.node.op, loop.parts, loop.variables, loop.reduced, *accesses)
            self._kind_of[loop] = self._kinds.setdefault(kind, len(self._kinds))
        return self._kind_of[loop]
