"""Tells when one of torch's own tracers is running the program."""

from __future__ import annotations

import sys

from torch import _C as C
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

_is_jit_tracing = C._is_tracing


def is_tracing() -> bool:
    """Return whether Dynamo, `torch.export`, `torch.fx` or `torch.jit.trace` is tracing. They must see the original."""
    return is_dynamo_compiling() or is_fx_symbolic_tracing() or _is_jit_tracing() or is_exporting()


def is_read_by_tracer() -> bool:
    """Return whether the caller, a `__get__`, serves Dynamo or TorchScript. They look at methods before they trace."""
    reader = sys._getframe(1).f_back
    return reader is not None and str(reader.f_globals.get("__name__")).startswith(("torch._dynamo.", "torch.jit."))
