"""Writes the result of `report`: one HTML page with the user's source beside each stage of the trace."""

from __future__ import annotations

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from string import Template

from jitcore.inspection.explanation import executed_nodes
from jitcore.ir.printer import Printer
from jitcore.ir.trace import Kind, Location, Node, Trace

_COLOURS = 8  # as many as report.html defines
_LOOK_BACK = 40  # how many lines above an op are searched for the `def` of its function


class Report:
    """An HTML page that needs no other file and no network. A notebook displays it."""

    def __init__(self, html: str) -> None:
        self.html = html

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a file."""
        Path(path).write_text(self.html, encoding="utf-8", errors="backslashreplace")

    def _repr_html_(self) -> str:
        # An iframe keeps the page's styles and ids apart from the notebook's.
        style = "width:100%;height:640px;border:1px solid #8884"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html)}"></iframe>'

    def __str__(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "<jitcore report; save(path) writes it>"


class _Page:
    """Writes the parts of a report. `sides` holds the stages of the "forward" and of the "backward"."""

    def __init__(self, sides: dict[str, Sequence[Trace]]) -> None:
        self.sides = {side: traces for side, traces in sides.items() if traces}
        self.kernels = [
            n for traces in self.sides.values() for n in executed_nodes(traces[-1]) if n.op.kind is Kind.KERNEL
        ]
        self.sources = {name: text for traces in self.sides.values() for name, text in traces[-1].kernels.items()}
        self.anchors: dict[tuple[str, int], int] = {}  # a number for each file and line that a node came from
        # Values keep their names from stage to stage, so a name tells which kernel an earlier node ends up in.
        self.kernel_of: dict[tuple[bool, str], int] = {}
        # The numbers of the kernels that each file and line has ops in, as an ordered set.
        self.kernels_at: dict[tuple[str, int], dict[int, None]] = defaultdict(dict)
        for side, traces in self.sides.items():
            for node in (node for node in executed_nodes(traces[-1]) if node.op.kind is Kind.KERNEL):
                self._index_kernel(node, self.kernels.index(node), side == "backward")

    def _index_kernel(self, kernel: Node, number: int, backward: bool) -> None:
        """Note that the values and the source lines of a kernel's region belong to kernel `number`."""
        for node in (kernel, *kernel.op.bodies[0].nodes):
            if node.op.kind is not Kind.VIEW:
                self.kernel_of.update({(backward, value.name): number for value in (*node.outputs, *node.writes)})
                self.kernels_at[node.location[:2] if node.location else ("", 0)][number] = None
        self.kernel_of[backward, kernel.op.name] = number

    def _anchor(self, location: Location | None) -> str:
        """Return the attribute that ties a line of a trace to its line of source."""
        return f' data-line="{self.anchors.setdefault(location[:2], len(self.anchors))}"' if location else ""

    def _kernel(self, node: Node, backward: bool) -> int | None:
        """Return the number of the kernel that a node of any stage ends up in, or None if it is not fused."""
        names = [node.op.name] if node.op.kind is Kind.KERNEL else [value.name for value in node.outputs]
        return next((self.kernel_of[key] for name in names if (key := (backward, name)) in self.kernel_of), None)

    def _code(self, trace: Trace, backward: bool) -> Iterator[str]:
        """Yield the HTML for each line of a trace, in the colour of the kernel that it ends up in."""
        printer = Printer()
        for number, line in enumerate(printer.function(trace).splitlines(), 1):
            node = printer.nodes_by_line.get(number)
            code, note = _split_comment(line, node)
            kernel = self._kernel(node, backward) if node else None
            marks = "" if kernel is None else f' class="k{kernel % _COLOURS}" data-kernel="{kernel}" tabindex="0"'
            anchor = self._anchor(node.location if node else None)
            yield f"<div{marks}{anchor}>{escape(code)}<i>{escape(note)}</i></div>"

    def stages(self, launches: str) -> tuple[str, str]:
        """Return the HTML of the tabs, for `launches` and each stage that changes something, and of their panels."""
        rows = []
        panels: list[str] = []
        for side, traces in self.sides.items():
            tabs, shown = [], ""
            for trace in traces:
                bodies = [b for n in trace.nodes if n.op.kind is not Kind.KERNEL for b in n.op.bodies]
                lines = (line for t in (trace, *trace.siblings, *bodies) for line in self._code(t, side == "backward"))
                runs, panel = trace is traces[-1], "".join(lines)
                if (code := panel.replace(escape(f"# stage: {trace.stage}"), "")) != shown or runs:
                    tabs.append(_tab(len(panels), "runs" if runs else trace.stage, runs and side == "forward"))
                    panels.append(panel)
                shown = code
            for name in ("prologue", "epilogue") if side == "forward" else ():
                tabs.append(_tab(len(panels), name, False))
                panels.append(escape(getattr(traces[-1], name)))
            rows.append(f"<nav><b>{side}</b>{''.join(tabs)}</nav>")
        if launches:
            rows.append(f"<nav><b>cost</b>{_tab(len(panels), 'launches', False)}</nav>")
            panels.append(escape(launches))
        return "".join(rows), "".join(f'<pre id="stage{n}" hidden>{panel}</pre>' for n, panel in enumerate(panels))

    def kernel_panels(self) -> Iterator[str]:
        """Yield a hidden panel for each kernel, with its generated source beside its region."""
        for number, node in enumerate(self.kernels):
            heading = f'<h2 class="k{number % _COLOURS}">{escape(node.op.name)}</h2>'
            code = (self.sources[node.op.name], Printer().function(node.op.bodies[0]))
            yield f'<div id="kernel{number}" hidden>{heading}{"".join(f"<pre>{escape(c)}</pre>" for c in code)}</div>'

    def source(self) -> Iterator[str]:
        """Yield the HTML for the source of each function that has an op, from its `def` to its last op."""
        functions: dict[tuple[str, str], set[int]] = defaultdict(set)
        for trace in (traces[0] for traces in self.sides.values()):
            outer = [node for each in (trace, *trace.siblings) for node in each.nodes]
            for node in (*outer, *(inner for n in outer for body in n.op.bodies for inner in body.nodes)):
                if node.location:
                    functions[node.location.file, node.location.function].add(node.location.line)
        shown: dict[str, set[int]] = defaultdict(set)
        for (file, function), lines in functions.items():
            for line in lines:
                shown[file].update(range(_def_line(file, function, line), line + 1))
        for file, lines in shown.items():
            yield f"<h2>{escape(os.path.basename(file))}</h2><pre>"
            yield from (self._source_line(file, line, line - 1 not in lines) for line in sorted(lines))
            yield "</pre>"

    def _source_line(self, file: str, line: int, first: bool) -> str:
        """Return the HTML for a line of source, with a chip for each of its kernels. `first` sets it off by a gap."""
        text = linecache.getline(file, line).rstrip() or ("" if linecache.getlines(file) else "(no source)")
        anchor = f' data-line="{self.anchors[file, line]}"' if (file, line) in self.anchors else ""
        chips = "".join(
            f'<a class="k{n % _COLOURS}" data-kernel="{n}" tabindex="0" title="{escape(self.kernels[n].op.name)}"></a>'
            for n in list(self.kernels_at.get((file, line), ()))[:4]
        )
        gap = " class=first" if first else ""
        return f"<div{anchor}{gap}><u>{line}</u><s>{chips}</s>{escape(text)}</div>"


def _split_comment(line: str, node: Node | None) -> tuple[str, str]:
    """Return the code and the comment of a line that the printer wrote for `node`."""
    if node is None:
        return ("", line) if line.lstrip().startswith("#") else (line, "")
    code, mark, note = line.rpartition("  # ")
    return (code, mark + note) if mark and (node.outputs or node.writes) else (line, "")


def _def_line(file: str, function: str, line: int) -> int:
    """Return the line of the `def` of the function around `line`, or `line` itself if none is near."""
    heading = re.compile(rf"\s*def {re.escape(function)}\b")
    earlier = range(line, max(line - _LOOK_BACK, 0), -1)
    return next((number for number in earlier if heading.match(linecache.getline(file, number))), line)


def _tab(number: int, label: str, selected: bool) -> str:
    return f'<button data-stage="{number}" aria-pressed="{str(selected).lower()}">{escape(label)}</button>'


def build_report(
    name: str, explanation: str, forward: Sequence[Trace], backward: Sequence[Trace], launches: str
) -> Report:
    """Return the page for a call, given the text of `explain`, its stages and the table of its launches."""
    page = _Page({"forward": forward, "backward": backward})
    tabs, panels = page.stages(launches)  # this comes first, since it finds the lines that `source` has to mark
    template = Template(resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    parts = {"source": "".join(page.source()), "kernels": "".join(page.kernel_panels()), "tabs": tabs, "panels": panels}
    summary, _, details = map(escape, explanation.partition("\n"))
    return Report(
        template.substitute(parts, name=escape(name), summary=summary, details=details, open="" if forward else "open")
    )
