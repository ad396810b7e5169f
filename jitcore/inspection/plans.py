"""`Plan` and `Step`, the public results of `jitcore.plan`, and the table that a plan prints as."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jitcore.executors.protocol import Program

_UNITS = ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"))
_BAR_WIDTH = 12  # in characters, at the peak of memory


@dataclass(frozen=True)
class Step:
    """One kernel launch or library call. `bytes_read` and `bytes_written` count each byte only once."""

    executor: str
    name: str
    bytes_read: int
    bytes_written: int
    bytes_reread: int = 0  # what a kernel reads again in a further pass over its rows
    programs: int = 0  # the size of a kernel's grid
    source: str = field(default="", repr=False)
    microseconds: float | None = None  # from a model of the GPU, and None for a CPU
    bound: str | None = None  # what takes most of that time: "memory", "instructions", "products" or "launch"
    live_bytes: int = 0  # the memory of the call's own tensors while the step runs
    _program: Program | None = field(default=None, repr=False, compare=False)
    _capability: int = field(default=90, repr=False, compare=False)

    def build(self, capability: int | None = None) -> Any:
        """Compile this step's kernel, which needs no GPU. Return Triton's CompiledKernel or nvFuser's FusionDefinition.

        `capability` is a GPU architecture, such as 90, and by default that of the plan's device.
        """
        if self._program is None:
            raise TypeError(f"{self.name} is a library call, which has no kernel to build")
        return self._program.build(capability or self._capability)


def _format_bytes(count: int) -> str:
    unit, name = next((pair for pair in _UNITS if count >= pair[0]), (1, "B"))
    return f"{count / unit:.{int(unit > 1)}f} {name}"


def _format_time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.1f} µs"


def _table(rows: list[tuple[str, ...]], left: int) -> list[str]:
    """Return the lines of a table. The first `left` columns are aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = ((c.ljust(w) if n < left else c.rjust(w) for n, (c, w) in enumerate(zip(row, widths))) for row in rows)
    return ["  ".join(row).rstrip() for row in cells]


@dataclass(frozen=True, repr=False)
class Plan:
    """The launches that a call would make, in order, and the memory that it would take."""

    forward: list[Step]
    backward: list[Step]
    saved_bytes: int  # of the tensors that the backward reads
    eager: Plan | None = None  # the plan of the same call without jit
    _gpu: str = ""  # the name of the GPU that the times are estimated for, if any

    @property
    def peak_bytes(self) -> int:
        """The most memory that the call's own tensors take at one time, in the forward or the backward."""
        return max((step.live_bytes for step in (*self.forward, *self.backward)), default=0)

    def _totals(self) -> list[str]:
        """Return the cells for the number of launches, the bytes moved and saved, and the peak of memory."""
        steps = (*self.forward, *self.backward)
        moved = sum(s.bytes_read + s.bytes_written for s in steps)
        return [str(len(steps)), *map(_format_bytes, (moved, self.saved_bytes, self.peak_bytes))]

    def _time(self) -> str:
        return _format_time(sum(step.microseconds or 0 for step in (*self.forward, *self.backward)))

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("", "executor", "name", "read", "written", "in use", "", "modelled time", "bound by")
        ]
        peak = self.peak_bytes or 1
        for side, steps in (("forward", self.forward), ("backward", self.backward)):
            for s in steps:
                sizes = map(_format_bytes, (s.bytes_read, s.bytes_written, s.live_bytes))
                bar = ("#" * round(_BAR_WIDTH * s.live_bytes / peak)).ljust(_BAR_WIDTH)
                rows.append((side, s.executor, s.name, *sizes, bar, _format_time(s.microseconds), s.bound or ""))
        lines = _table(rows if self._gpu else [row[:-2] for row in rows], 3)
        if self._gpu:
            total = self._time() + (f", and {self.eager._time()} in eager" if self.eager else "")
            lines += ["", f"In all {total}. These times come from a model of the {self._gpu}, and were not measured."]
        totals = [("", "launches", "bytes moved", "saved for backward", "peak memory"), ("jitcore", *self._totals())]
        if self.eager:
            totals.append(("eager", *self.eager._totals()))
        return "\n".join([*lines, "", *_table(totals, 1)])
