"""Calls that give another answer each time: random number generators and clocks. The trace makes them again."""

from __future__ import annotations

import random
import time
from typing import TYPE_CHECKING, Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import lookaside, methods
from jitcore.frontend.lookasides.torch.tensors import call_opaque

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
# Each is one node, since its own loops and branches would be checks that fail at random.
_PYTHON_DRAWS = (
    "random getrandbits seed uniform randint randrange triangular gauss normalvariate lognormvariate expovariate "
    "betavariate gammavariate _randbelow_with_getrandbits"
)


@lookaside(
    torch.Generator,
    torch.manual_seed,
    *methods(torch.Generator, "manual_seed get_state set_state get_offset set_offset initial_seed"),
)
def _use_generator(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if fn is torch.manual_seed:
        rec.sources.guard_identity(torch.default_generator)
    return call_opaque(rec, fn, *args, **kwargs)


@lookaside(torch.cuda.manual_seed, torch.cuda.manual_seed_all, torch.cuda.get_rng_state, torch.cuda.set_rng_state)
def _use_cuda_generator(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_opaque(rec, fn, *args, **kwargs)


@lookaside(*(getattr(time, clock + unit) for clock in _CLOCKS for unit in ("", "_ns")))
def _read_clock(rec: Recorder, fn: Any, /) -> Any:
    rec.effects.permit()
    return call_opaque(rec, fn)


@lookaside(*methods(random.Random.__mro__[:2], _PYTHON_DRAWS))
def _draw(rec: Recorder, fn: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        type(source) is not random.Random
        or not rec.effects.outlives(source)
        or not data.is_data(rec, (args, kwargs), [])
    ):
        return rec.fall_back(
            f"it draws from {kinds.describe(source)}, which a trace cannot replay", fn, source, *args, **kwargs
        )
    rec.effects.permit()
    return call_opaque(rec, fn, source, *args, **kwargs)


@lookaside(random.Random)
def _new_generator(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_opaque(rec, fn, *args, **kwargs)


@lookaside(*methods(random.Random, "shuffle sample choices"))
def _draw_many(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.fall_back(
        f"it calls random.{fn.__name__}, which would need a trace for each outcome", fn, *args, **kwargs
    )
