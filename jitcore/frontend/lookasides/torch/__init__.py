"""Lookasides for PyTorch.

Calls of the torch API enter, with real tensors. Each runs as it would in eager and its result leaves. An op also
leaves a node in the source trace, and a question about metadata or global state leaves a guard.

Start reading at `call` in `tensors.py`, which records every op. It consults `writes.py`, `switches.py`, `transfers.py`
and `stale_reads.py`. Each of the other modules covers one part of the API.
"""
