"""`Plan` and `Step`, the public results of `jitcore.plan`, and the table that a plan prints as."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jitcore.executors.protocol import Program

_UNITS = ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"))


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


def _table(rows: list[tuple[str, ...]], left: int) -> list[str]:
    """Return the lines of a table. The first `left` columns are aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = ((c.ljust(w) if n < left else c.rjust(w) for n, (c, w) in enumerate(zip(row, widths))) for row in rows)
    return ["  ".join(row).rstrip() for row in cells]


@dataclass(frozen=True, repr=False)
class Plan:
    """The launches that a call would make, in order, and the memory that it would keep for its backward."""

    forward: list[Step]
    backward: list[Step]
    saved_bytes: int  # of the tensors that the backward reads
    eager: Plan | None = None  # the plan of the same call without jit

    def _totals(self) -> list[str]:
        """Return the cells for the number of launches, the bytes moved and the bytes saved."""
        steps = (*self.forward, *self.backward)
        return [
            str(len(steps)),
            _format_bytes(sum(s.bytes_read + s.bytes_written for s in steps)),
            _format_bytes(self.saved_bytes),
        ]

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("", "executor", "name", "read", "written")]
        for side, steps in (("forward", self.forward), ("backward", self.backward)):
            rows += [
                (side, s.executor, s.name, _format_bytes(s.bytes_read), _format_bytes(s.bytes_written)) for s in steps
            ]
        totals = [("", "launches", "bytes moved", "saved for backward"), ("jitcore", *self._totals())]
        if self.eager:
            totals.append(("eager", *self.eager._totals()))
        return "\n".join([*_table(rows, 3), "", *_table(totals, 1)])
