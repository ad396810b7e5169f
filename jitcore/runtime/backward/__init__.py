"""Connects compiled code to autograd.

A compiled fragment enters. Its nodes leave with one more, which at run time attaches an autograd node to the
fragment's outputs. When the engine reaches that autograd node, the fragment's compiled backward runs.

Start reading at `attaching.py`, which adds the nodes to the trace. `node.py` builds the autograd graph of one call, and
`state.py` holds what the call saved and computes its gradients. If the call has several nodes, `links.py` says which
inputs each serves, and `chain.py` lets them share one backward. `rerun.py` serves the backward passes that compiled
code cannot, by running the fragment again in eager, after `numpy_writes.py` has checked its inputs.
"""
