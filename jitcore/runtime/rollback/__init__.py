"""Undoes a run that failed half way, so that another cache entry or eager can start from the same state.

A compiled trace checks, as it runs, the values that its recording branched on, and a check can fail after the trace
has written to an input. A source trace and its compiled form enter. A `RollbackPlan` leaves, which says what to save
before each run, and holds the compiled trace with nodes added that save more on the way.

Start reading at `undo.py`, which makes the plan from the facts that `analysis.py` finds. `journal.py` saves parts of
large buffers, `draws.py` rewinds generators that other threads may share, and `collectives.py` deals with collectives,
which cannot be undone. `dry_run.py` undoes a whole recording, for `jitcore.plan`.
"""
