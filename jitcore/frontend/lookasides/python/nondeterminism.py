"""Lookasides for random number generators and clocks.

These give another answer each time, so each call becomes an opaque node, which every run of the trace repeats.
"""

from __future__ import annotations

import random
import time
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import lookaside, methods
from jitcore.frontend.lookasides.torch.tensors import call_opaque, is_argument

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
# Each of these methods is one node. If it were interpreted, its branches would become checks that fail at random.
_PYTHON_DRAWS = (
    "random getrandbits seed uniform randint randrange triangular gauss normalvariate lognormvariate expovariate "
    "betavariate gammavariate _randbelow_with_getrandbits"
)


def _call_in_every_run(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record an opaque node, unless it would run the hooks of the program's objects out of the recorder's sight."""
    if not is_argument(rec, (args, kwargs)):
        return rec.fall_back(f"it passes objects to {kinds.describe(fn)}", fn, *args, **kwargs)
    return call_opaque(rec, fn, *args, **kwargs)


@lookaside(
    torch.Generator,
    torch.random.manual_seed,  # importing Dynamo replaces `torch.manual_seed` with a wrapper of this
    *methods(torch.Generator, "manual_seed get_state set_state get_offset set_offset initial_seed"),
)
def _use_generator(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if fn is torch.random.manual_seed:
        rec.sources.guard_identity(torch.default_generator)
    return _call_in_every_run(rec, fn, *args, **kwargs)


@lookaside(torch.cuda.manual_seed, torch.cuda.manual_seed_all, torch.cuda.get_rng_state, torch.cuda.set_rng_state)
def _use_cuda_generator(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_in_every_run(rec, fn, *args, **kwargs)


@lookaside(*(getattr(time, clock + unit) for clock in _CLOCKS for unit in ("", "_ns")))
def _read_clock(rec: TensorContext, fn: Any, /) -> Any:
    rec.effects.stop_if_forbidden()
    return call_opaque(rec, fn)


@lookaside(*methods(random.Random.__mro__[:2], _PYTHON_DRAWS))
def _draw(rec: TensorContext, fn: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a draw from a plain `random.Random` that exists when the trace runs."""
    if (
        type(source) is not random.Random
        or not rec.effects.outlives(source)
        or not all(map(kinds.is_atom, (*args, *kwargs.values())))
    ):
        return rec.fall_back(
            f"it draws from {kinds.describe(source)}, which a trace cannot replay", fn, source, *args, **kwargs
        )
    rec.effects.stop_if_forbidden()
    return call_opaque(rec, fn, source, *args, **kwargs)


@lookaside(random.Random)
def _new_generator(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_in_every_run(rec, fn, *args, **kwargs)


@lookaside(*methods(random.Random, "shuffle sample choices"))
def _draw_many(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.fall_back(
        f"it calls random.{fn.__name__}, which would need a trace for each outcome", fn, *args, **kwargs
    )
