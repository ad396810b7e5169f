"""From the source trace to ATen: replay on fake tensors, with PyTorch's own autograd for the derivatives."""

from jitcore.fake_tracing.tracer import Unlowerable
from jitcore.lowering.fragments import Fragment, lower
from jitcore.lowering.tape import Tape

__all__ = ["Fragment", "Tape", "Unlowerable", "lower"]
