"""Replays runs of launches as CUDA graphs.

The `capture` pass describes a run as a `Graph`, and the link step makes a `GraphRunner` of it. Start reading at
`runner.py`, which decides when to capture and what to replay. `pools.py` keeps replays from overwriting memory that is
still in use, and `recording.py` is the only part that needs a GPU.
"""

from jitcore.runtime.graphs.pools import Pools
from jitcore.runtime.graphs.runner import GraphRunner

__all__ = ["GraphRunner", "Pools"]
