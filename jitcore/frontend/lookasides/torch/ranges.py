"""Lookasides for the ranges that a program opens for a profiler: `record_function`, and those of NVTX and ITT.

While no profiler runs, a range leaves only a guard on that, so ops fuse across it. A call under a profiler is recorded
again, with an opaque node at each end of each range.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.cuda import nvtx
from torch.profiler import itt, record_function

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import lookaside, methods
from jitcore.frontend.lookasides.torch import patches, stale_reads
from jitcore.ir.trace import Kind, Node

# The variable through which a tool such as Nsight Systems or VTune attaches to each library when the process starts.
_TOOL_VARIABLES = {nvtx: "NVTX_INJECTION64_PATH", itt: "INTEL_LIBITTNOTIFY64"}
_LIBRARY_OF = {getattr(each, name): each for each in (nvtx, itt) for name in ("range_push", "range_pop", "mark")}


class OpenRange:
    """A range that a run of a trace has opened. If the run fails, the range closes when the run's values are freed."""

    def __init__(self, close: Callable[[], Any] | None = None) -> None:
        self._close = close

    def close(self) -> None:
        close, self._close = self._close, None
        if close:
            close()

    __del__ = close


def open_range(name: str, args: str | None) -> OpenRange:
    manager = record_function(name, args).__enter__()
    return OpenRange(partial(manager.__exit__, None, None, None))


def push_range(push: Callable[[str], Any], pop: Callable[[], Any], message: str) -> OpenRange:
    push(message)
    return OpenRange(pop)


def close_range(opened: OpenRange) -> None:
    opened.close()


def _is_profiled(rec: TensorContext, library: Any = None) -> bool:
    """Return and guard whether anything watches the ranges of NVTX or ITT, or without a `library`, torch's own."""
    if rec.pure:  # the node of a Function whose backward `may_show` ranges is opaque
        return False
    return bool(library and os.environ.get(_TOOL_VARIABLES[library])) or rec.sources.read_call(_torch.records_ranges)


def may_show(rec: TensorContext, function: Any) -> bool:
    """Return whether a function that the recording does not run may open a range that a profiler would now show."""
    names = stale_reads.names_reached(function)
    libraries = [each for each in (nvtx, itt) if each.__name__.rpartition(".")[2] in names or "range_push" in names]
    return ("record_function" in names and _is_profiled(rec)) or any(_is_profiled(rec, each) for each in libraries)


def _append(rec: TensorContext, fn: Any, *args: Any, result: Any = None) -> Any:
    """Append an opaque node of `fn` without calling it, and return `result`, which stands for what it gives.

    The recording makes the program's own call instead.
    """
    builder = rec.builder
    builder.append(
        Node(builder.op(fn, Kind.OPAQUE), builder.symbolic(args), result=result and builder.values.define(result))
    )
    return result


def _close(rec: TensorContext, owner: Any) -> None:
    """Record the end of the innermost range that `owner`, a context manager or a library, has opened."""
    ranges = rec.flags.open_ranges
    position = next((n for n in reversed(range(len(ranges))) if ranges[n][0] is owner), None)
    if position is None:
        rec.stop("it closes a profiler's range that began before the call")
    elif opened := ranges.pop(position)[1]:
        _append(rec, close_range, opened)


@lookaside(record_function.__enter__)
def _enter(rec: TensorContext, fn: Any, manager: Any, /) -> Any:
    labels = [rec.call(getattr, manager, name) for name in ("name", "args")]
    if type(labels[0]) is not str or not (labels[1] is None or type(labels[1]) is str):
        return rec.fall_back("it labels a profiler's range with an object", fn, manager)
    entered = fn(manager)
    opened = _append(rec, open_range, *labels, result=OpenRange()) if _is_profiled(rec) else None
    rec.flags.open_ranges.append((manager, opened))
    return entered


@lookaside(*methods(record_function, "__exit__"))
def _exit(rec: TensorContext, fn: Any, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    _close(rec, manager)
    return fn(manager, *args, **kwargs)


@lookaside(*_LIBRARY_OF)
def _annotate(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `range_push`, `range_pop` or `mark` of NVTX or ITT."""
    library, message = _LIBRARY_OF[fn], (*args, *kwargs.values())
    if patches.is_patched(rec, fn):
        return rec.enter(fn, *args, **kwargs)
    if not kinds.is_atom(message):
        return rec.fall_back("it labels a profiler's range with an object", fn, *args, **kwargs)
    result = fn(*args, **kwargs)
    if not _is_profiled(rec, library):
        return result
    if fn.__name__ == "range_push":
        opened = _append(rec, push_range, fn, library.range_pop, *message, result=OpenRange())
        rec.flags.open_ranges.append((library, opened))
    elif fn.__name__ == "range_pop":
        _close(rec, library)
    else:
        _append(rec, fn, *message)
    return result
