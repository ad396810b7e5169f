"""Lowers a source trace of torch API calls to traces of ATen ops, forward and backward.

The source trace of a recording enters, and is left unchanged. A `Lowered` leaves. It holds the *fragments*, each a run
of source nodes that has become one ATen trace, and the *opaque* nodes between them, which cannot be lowered faithfully
and run under eager autograd. The source nodes are replayed on fake tensors, and PyTorch's own autograd gives the
derivatives there.

Start reading at `driver.py`, which splits the trace. `fragments.py` lowers one fragment, with `replay.py` for its
forward, `tape.py` for its backward and `escapes.py` for its outputs. `numbers.py` handles dynamic sizes and numbers.
"""

from jitcore.fake_tracing.tracer import Unlowerable
from jitcore.lowering.driver import Lowered, lower
from jitcore.lowering.fragments import Fragment
from jitcore.lowering.tape import GradientTape

__all__ = ["Fragment", "GradientTape", "Lowered", "Unlowerable", "lower"]
