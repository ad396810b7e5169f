"""Makes the result of `check`: runs a call in eager and compiled from the same state, and finds where they part.

A jitted callable and its arguments enter, and a `Verdict` leaves. Start reading at `runs.py`, which makes the calls.
`snapshots.py` saves and restores the state, and `differences.py` tells a difference from rounding. If there is one,
`stages.py` runs the trace after each pass to find the node that causes it.
"""
