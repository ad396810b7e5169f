"""Runs the single ops that users' executors claim with `Executor.claim`.

A node and the claims on its op enter from `jitcore.compiler.claims`. A `Claimed` leaves, which is the callable that the
trace calls in place of the op. Start reading at `offers.py`, which finds the claims that accept a node; `claimed.py`
runs and checks them.
"""
