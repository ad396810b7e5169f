"""From the source trace to ATen: replay on fake tensors, with PyTorch's own autograd for the derivatives."""

from jitcore.lowering.regions import Region, lower
from jitcore.lowering.tape import Tape
from jitcore.lowering.tracer import Unlowerable

__all__ = ["Region", "Tape", "Unlowerable", "lower"]
