"""Writes the prologue: the function that decides whether a cache entry is valid for a call, and fetches its inputs.

The recorder reports each read of an object that is older than the call. Each read becomes a line of Python that makes
the same read, followed by a guard on what it finds. What leaves is that Python, compiled, and a `Guard` for each test,
which says in words what was assumed.

Start reading at `tracker.py`, which defines guard sources, and `sources.py`, which reads attributes and containers.
`tensor_guard.py`, `state_guard.py`, `overrides.py` and `aliasing.py` each write one more kind of guard.
`consistency.py` notices an object that another thread changes during the recording.

The other modules make a long prologue cheap, by skipping the guards on dicts that have not changed since they last
passed. Start at `prologue.py`. `facts.py` describes the lines, `pruning.py` and `variables.py` rewrite them,
`baseline.py` remembers the versions of the dicts, and `versions.py` tests whether versions can be trusted.
`invariants.py` takes out of a short segment's prologue what a loop need not test in each round.
"""
