"""Shows the user what jitcore did with a call, or what it would do.

A jitted function or module enters, or the result of `torch.compile`. A text, an HTML page or a `Plan` leaves. Nothing
here changes what a call computes.

Start reading at `owners.py`, which finds the caches behind the user's object. `explanation.py` writes the text of
`explain`, and `report.py` the page of `report`. `planning.py` records and compiles a call for `plan` without launching
its kernels, and `plans.py` defines the result. `steps.py` lists the launches of a trace, and `estimates.py` models
their times. `checking/` compares a call with eager, for `check`.
"""
