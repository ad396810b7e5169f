"""Finds the pass and the node from which a compiled call goes wrong.

The inputs of each trace are saved while the real call runs. Then every stage of the trace runs on them in turn, with a
probe after each node. The first stage whose results differ from those of the one before it holds the fault.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._process import watching_calls
from jitcore.compiler import Linker
from jitcore.compiler.compilation import Compilation
from jitcore.compiler.fragment import Backward
from jitcore.executors.custom.claimed import Claimed
from jitcore.inspection.checking.differences import differences
from jitcore.inspection.checking.snapshots import SeenTensor, Snapshot, has_values, see
from jitcore.inspection.explanation import describe_fusion
from jitcore.ir import checks, gradients, modes, traits
from jitcore.ir.trace import Kind, Node, Op, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of
from jitcore.runtime.entry import Entry

_MAX_RUNS = 8  # of one trace in one call, whose inputs are saved
_MAX_LINES = 4


class TraceCall(NamedTuple):
    """One call of a compiled forward, or of a backward that belongs to it."""

    compilation: Compilation
    backward: Backward | None
    arguments: list[Any]  # its inputs, and then the values of its symbols
    snapshot: Snapshot  # of the arguments before the call


@contextlib.contextmanager
def watching(entries: Sequence[Entry]) -> Iterator[list[TraceCall]]:
    """Collect the calls of these entries' forwards and backwards that start in this thread.

    A profile function sees them without any hook on the path of a hit.
    """
    watched: dict[int, tuple[Compilation, Backward | None]] = {}
    for entry in entries:
        if compilation := entry.compilation:
            watched[id(entry.run.function.__code__)] = compilation, None
            backwards = filter(None, (fragment.last_backward for fragment in compilation.fragments))
            watched |= {id(backward.run.__code__): (compilation, backward) for backward in backwards}
    calls, counts = list[TraceCall](), Counter[int]()

    def on_call(frame: FrameType) -> None:
        if (key := id(code := frame.f_code)) in watched and counts[key] < _MAX_RUNS:
            compilation, backward = watched[key]
            arguments: list[Any] = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
            if backward:
                if not arguments[0]:  # a generator that has emptied its list is being resumed
                    return
                arguments = [*arguments[0], *arguments[1:]]
            counts[key] += 1
            calls.append(TraceCall(compilation, backward, arguments, Snapshot({"arguments": tuple(arguments)})))

    with watching_calls(on_call), torch.autograd.set_multithreading_enabled(False):
        yield calls


class _Key(NamedTuple):
    """Names a value alike in each stage. The writes to its storage count too, since a pass may merge or remove some."""

    name: str
    writes: tuple[int, int] | None  # how many have happened, and how many there are; None at the end of the trace


@dataclass
class _Run:
    """What the probes have seen in one run of a stage."""

    trace: Trace
    tensors: dict[str, Tensor] = field(default_factory=dict)
    values: dict[_Key, SeenTensor] = field(default_factory=dict)  # in the order in which they were computed
    nodes: dict[_Key, Node] = field(default_factory=dict)  # the node that made or last wrote each value

    def see(self, key: _Key, node: Node, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and has_values(tensor):
            with _torch.without_modes():
                self.values[key] = see(tensor)._replace(facts={"shape": tensor.shape, "dtype": tensor.dtype})
            self.tensors[key.name], self.nodes[key] = tensor, node


def _with_probes(run: _Run) -> list[Node]:
    """Return a trace's nodes, with probes for what each makes or writes, and then for its outputs and its inputs."""
    trace, nodes = run.trace, list[Node]()
    total = Counter(storage for node in trace.nodes for storage in storages_of(node.writes))
    so_far, authors = Counter[Storage](), dict[Storage, Node]()

    def probe(proxy: Proxy, key: _Key) -> None:
        author = authors.get(proxy.storage, node)
        op = Op(f"_probe{len(nodes)}", functools.partial(run.see, key, author), Kind.OPAQUE)
        nodes.append(Node(op, (proxy,), mode=node.mode))

    for node in (node for node in trace.nodes if node.op not in (gradients.BEGINS, gradients.ENDS)):
        nodes.append(replace(node, frees=()))
        made = [out for out in node.outputs if isinstance(out, Proxy)]
        so_far.update(storages_of(node.writes))
        authors |= dict.fromkeys(storages_of(node.writes if is_view(node) else (*made, *node.writes)), node)
        for proxy in (*made, *node.writes):
            probe(proxy, _Key(proxy.name, (so_far[proxy.storage], total[proxy.storage])))
    ends = {f"output {position}": value for position, value in enumerate(trace.outputs)}
    ends |= {value.name: value for value in trace.inputs if isinstance(value, Proxy) and value.storage in total}
    for name, value in ends.items():
        if isinstance(value, Proxy) and nodes:
            probe(value, _Key(name, None))
    return nodes


def _run_stage(trace: Trace, linker: Linker, inputs: dict[str, Any], snapshot: Snapshot) -> _Run:
    """Run a stage from a snapshot of its inputs, which are given by name."""
    nodes = _with_probes(run := _Run(trace))
    function = linker.link(replace(trace, nodes=nodes, boxed=False)).function
    with _torch.without_modes():
        snapshot.restore()
    if (mode := trace.ambient) and not trace.boxed:
        context: Any = modes.mode(grad=mode.grad, inference=mode.inference, autocast=mode.autocast)
    else:
        context = _torch.below_autograd()
    with context:
        function(*(inputs[value.name] for value in (*trace.inputs, *trace.symbols)))
    return run


def _earlier_names(trace: Trace, earlier: Trace) -> dict[str, str]:
    """Return the names in an earlier stage of the values that a pass has renamed.

    Results correspond by position, and so do the arguments of two nodes of one op whose results correspond.
    """
    producers = {out.name: node for node in earlier.nodes for out in node.outputs}
    known = {*producers, *(value.name for value in earlier.inputs)}
    names: dict[str, str] = {}

    def pair(new: Sequence[Any], old: Sequence[Any]) -> None:
        pairs = zip(new, old) if len(new) == len(old) else ()
        names.update((a.name, b.name) for a, b in pairs if a is not None and b is not None and a.name not in known)

    pair(trace.outputs, earlier.outputs)
    for node in reversed(trace.nodes):
        for out in node.outputs:
            if (old := producers.get(names.get(out.name, out.name))) and old.op.fn == node.op.fn:
                pair(node.inputs, old.inputs)
    return names


def _first_fault(run: _Run, earlier: _Run, rerun: Callable[[], _Run]) -> tuple[Node, str] | None:
    """Return the first node whose values differ from an earlier stage's, and how, if the stage's results differ."""
    names = _earlier_names(run.trace, earlier.trace)

    def aligned(other: _Run) -> dict[_Key, SeenTensor]:
        keys = {key: key._replace(name=names.get(key.name, key.name)) for key in run.values}
        return {key: other.values[old] for key, old in keys.items() if old in other.values}

    # Other values may differ and do no harm, as uninitialised ones do.
    results, expected = {key: value for key, value in run.values.items() if key.writes is None}, aligned(earlier)
    if not differences(results, expected):
        return None
    found = differences(run.values, expected, lambda: aligned(rerun()))
    if results.keys().isdisjoint(found):
        return None
    faults = ((run.nodes[key], text) for key, text in found.items())
    return next((fault for fault in faults if not traits.has(fault[0], Trait.ALLOCATES_ONLY)), None)


def _to_run(stages: Sequence[Trace]) -> Iterator[Trace]:
    """Yield the stages that are plain functions. The first with claimed calls comes first with torch running those."""

    def by_torch(node: Node) -> Node:
        op = node.op
        return replace(node, op=replace(op, fn=op.fn.reference)) if isinstance(op.fn, Claimed) else node

    for trace in stages:
        if any(node.op is checks.YIELD or node.op.kind is Kind.GRAPH for node in trace.nodes):
            return
        if trace.stage == "claim calls":
            yield replace(trace, nodes=[*map(by_torch, trace.nodes)], stage="lower")
        yield trace


def _search(
    stages: Sequence[Trace], linker: Linker, inputs: dict[str, Any], snapshot: Snapshot, tensors: dict[str, Tensor]
) -> str | None:
    """Describe the first fault in the stages of one trace. Add the tensors that they compute to `tensors`."""
    earlier = None
    passes: list[str] = []  # those since the last stage that could run
    for trace in _to_run(stages):
        passes.append(trace.stage)
        try:
            run = _run_stage(trace, linker, inputs, snapshot)
        except Exception:  # a stage need not be able to run, as when it holds the markers of claimed calls
            continue
        rerun = earlier and functools.partial(_run_stage, earlier.trace, linker, inputs, snapshot)
        if earlier and rerun and (fault := _first_fault(run, earlier, rerun)):
            return _describe(*fault, trace, passes, linker)
        earlier, passes = run, []
        tensors |= run.tensors
    return None


def _describe(node: Node, difference: str, trace: Trace, passes: list[str], linker: Linker) -> str:
    what = describe_fusion(node, linker) or f"{node.op}, after the pass {' or '.join(map(repr, passes))}"
    inner = node.op.description.region.nodes if node.op.kind is Kind.KERNEL else []
    locations = [*dict.fromkeys(filter(None, (each.location for each in (*inner, node))))][:_MAX_LINES]
    lines = [f"at {each}: {linecache.getline(each.file, each.line).strip()}".removesuffix(": ") for each in locations]
    side = "backward" if trace.boxed else "forward"
    return "\n  ".join([f"The first difference is in the {side}, at {what}", *lines, difference])


def locate(calls: Sequence[TraceCall]) -> str | None:
    """Describe the first node in these calls that a pass or an executor has made wrong, or return None."""
    computed: dict[Compilation, dict[str, Tensor]] = {}  # the tensors of the latest forward
    for compilation, backward, arguments, snapshot in calls:
        stages = backward.stages if backward else [compilation.unlowered, *compilation.forward_traces[1:-1]]
        last = backward.stages[-1] if backward else compilation.executed
        inputs = {value.name: argument for value, argument in zip((*last.inputs, *last.symbols), arguments)}
        tensors: dict[str, Any] = {}
        if backward:  # until the partition, a backward also reads values that the forward has not saved
            snapshot.restore()
            inputs = computed.get(compilation, {}) | inputs
            used = {value.name for trace in stages for value in trace.inputs}
            snapshot = Snapshot({name: inputs[name] for name in used & inputs.keys()})
        else:
            computed[compilation] = tensors = dict(inputs)
        if fault := _search(stages, compilation.linker, inputs, snapshot, tensors):
            return fault
    return None
