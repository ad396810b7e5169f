"""The frontend records a call while it runs.

A callable and its real arguments enter. The call runs once, in the bytecode interpreter, and a `Recording` leaves. It
holds the source trace, which has a node for each torch call; the prologue, which checks the guards and collects the
inputs of the trace; and the epilogue, which repeats the call's side effects and rebuilds its result. If the call cannot
be compiled, it finishes in eager and the recording holds a `FallbackReason`. `segments/` builds on this, and ends only
a segment where it can.

Start reading at `Recorder.call` in `recorder.py`, through which every call of the program passes. `builder.py` makes
the trace, `guards/` the prologue, and `effects.py` and `epilogue.py` the epilogue. `updates.py` and `places.py` keep
the epilogue from losing another thread's writes. `dynamic/` decides which sizes and numbers may differ between calls.
`lookasides/` records the callables that are not interpreted, and `recomputation.py` watches what checkpoints read.
"""

from jitcore.frontend import lookasides
from jitcore.frontend.dynamic.profile import ShapeProfile
from jitcore.frontend.recorder import FallbackReason, Recorder, Recording, Stopped

__all__ = ["FallbackReason", "Recorder", "Recording", "ShapeProfile", "Stopped"]

lookasides.register_builtins()
