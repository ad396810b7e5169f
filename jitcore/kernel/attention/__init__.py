"""The descriptions of attention's kernels.

`description.py` has the three kinds of kernel. `points.py` turns a score function or a mask function into the scalar
expressions that such a kernel evaluates at each point, and `bounds.py` finds the ranges of the integers among those.
"""

from jitcore.kernel.attention.description import AttentionKernel, BackwardKernel, ForwardKernel, RunsKernel

__all__ = ["AttentionKernel", "BackwardKernel", "ForwardKernel", "RunsKernel"]
