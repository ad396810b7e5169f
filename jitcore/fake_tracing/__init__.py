"""Records the ATen ops that torch runs when Python code is called on fake tensors, which have layouts but no values.

Proxies and a piece of Python code enter. A list of ATen nodes leaves, with the guards that torch assumed of symbolic
sizes on the way. Lowering uses this package for a whole program, and `replace_pattern` uses it for a replacement.

Start reading at `tracer.py`, the dispatch mode that makes the nodes. `symbols.py` converts between jitcore's symbols
and torch's. `gradient_layouts.py` and `statistics.py` correct fake kernels whose results no recording has seen.
`eager_paths.py` lists the places where ATen itself behaves differently on fake tensors. `repeats.py` spares the
fake kernels of calls that have been traced before.
"""
