"""A stride-faithful tracing JIT for PyTorch.

`jit` takes a function or a module, and returns one that behaves the same and runs compiled code. Only the names in
`__all__` are public, and docs/api.md describes them.

To read the source, start at `api.py`, and follow a call into `runtime/cache.py`. docs/architecture.md has the map.
"""

from jitcore import logs as _logs
from jitcore.api import cache_info, check, explain, jit, last_backward_traces, last_traces, lookaside, plan, report
from jitcore.errors import FallbackWarning, InvalidTrace, KernelWarning, TraceError
from jitcore.executors.protocol import Executor
from jitcore.inspection.plans import Plan, Step
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Proxy
from jitcore.passes.patterns import replace_pattern

__version__ = "0.1.0"
__all__ = [
    "Executor",
    "FallbackWarning",
    "InvalidTrace",
    "KernelWarning",
    "Node",
    "Plan",
    "Proxy",
    "Step",
    "Trace",
    "TraceError",
    "cache_info",
    "check",
    "explain",
    "jit",
    "last_backward_traces",
    "last_traces",
    "lookaside",
    "plan",
    "replace_pattern",
    "report",
]

_logs.configure()
