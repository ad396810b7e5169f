"""Replays runs of launches as CUDA graphs.

A `Graph` enters, which is the `capture` pass's description of a run, together with the linked function for its body.
A `GraphRunner` leaves, which the linked trace calls in place of that function.

Start reading at `runner.py`, which decides when to capture and what to replay. `captures.py` holds one graph, and
copies tensors into and out of it. `pools.py` keeps replays from overwriting memory that is still in use. `recording.py`
makes the CUDA calls, and is the only part that needs a GPU.
"""

from jitcore.runtime.graphs.pools import Pools
from jitcore.runtime.graphs.runner import GraphRunner

__all__ = ["GraphRunner", "Pools"]
