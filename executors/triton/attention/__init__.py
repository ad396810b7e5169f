"""The Triton kernels of `flex_attention`.

An `AttentionKernel` enters and an `AttentionProgram` leaves. `program.py` chooses tiles from those that `tiles.py`
lists. `runs.py`, `forward.py` and `backward.py` each write one kind of kernel, with what `emitter.py` gives them. The
score function and the mask function are written by the `Writer` of all other kernels, after `integers.py`.
"""
