"""A stride-faithful tracing JIT for PyTorch. Only the names here are public."""

from jitcore.api import cache_info, explain, jit, last_backward_traces, last_traces, plan
from jitcore.errors import FallbackWarning, KernelWarning, TraceError
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Proxy
from jitcore.planning import Plan, Step

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "KernelWarning",
    "Node",
    "Plan",
    "Proxy",
    "Step",
    "Trace",
    "TraceError",
    "cache_info",
    "explain",
    "jit",
    "last_backward_traces",
    "last_traces",
    "plan",
]
