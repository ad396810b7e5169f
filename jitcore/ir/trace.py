"""Traces: straight-line programs in SSA form, in which writes to a storage keep their order."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch

from jitcore.ir import sizes
from jitcore.ir.sizes import Symbol
from jitcore.ir.values import Names, Proxy, Storage, Value, leaves, map_leaves, values_in


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Mode(NamedTuple):
    """The thread-local state that an op ran under."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    casts: int | None = None  # which lifetime of autocast's weight cache; None if it is off
    attention: tuple[Any, ...] = ()  # the backends that attention may use
    below_autograd: bool = False  # below autograd and autocast, where lowered ops run


class Observed(NamedTuple):
    """What the recording saw of a source node, besides layouts."""

    tracked: dict[Proxy, bool]  # the arguments that required grad, and whether each was a leaf
    tracked_results: frozenset[Proxy] = frozenset()
    caught: bool = False  # the program would handle an exception raised here
    irreversible: bool = False  # it changed an input in a way that cannot be undone
    communicates: bool = False  # it may run a collective
    predictable: bool = False  # it has to stay opaque, but the layouts of its results follow from its arguments'
    counted: tuple[Proxy, ...] = ()  # the arguments whose version rose


class Variation(NamedTuple):
    """A tensor or a number that may differ in another call.

    For each size and stride it counts the other values that earlier calls had, with -1 where the user expects some.
    It is None where no earlier call tells. A number counts as one size.
    """

    seen: Any = None  # a number's value
    sizes: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None


class Kind(enum.Enum):
    SOURCE = enum.auto()  # a torch API call, which lowering may replace
    OPAQUE = enum.auto()  # runs as it is, in order, under eager autograd
    NUMBER = enum.auto()  # reads, computes or checks numbers that vary between calls; lowering resolves it
    LIBRARY = enum.auto()  # a dispatcher op
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    VIEW = enum.auto()
    WRITE = enum.auto()
    KERNEL = enum.auto()
    GRAPH = enum.auto()  # a CUDA graph


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """What a node calls. `name` is a dotted path to `fn`, or a fresh identifier."""

    name: str
    fn: Callable[..., Any]
    kind: Kind
    ordered: bool = False  # has an effect beyond its results and writes, such as raising or drawing random numbers
    random: bool = False
    bodies: tuple[Trace, ...] = ()
    description: Any = None  # of a kernel or a CUDA graph, from which the link step makes what runs
    stands_for: Any = None  # the torch operator whose traits it has, if `fn` is a wrapper around that

    def __repr__(self) -> str:
        return self.name


def unlinked(*arguments: Any) -> NoReturn:
    """Stand in as the function of an op that has only a description."""
    raise TypeError("a trace with kernels or CUDA graphs has to be linked before it can run")


@dataclass(eq=False, repr=False)
class Node:
    """One call. `result` mirrors what it returns, with None for whatever gets no new name."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    writes: tuple[Proxy, ...] = ()
    location: Location | None = None
    mode: Mode | None = None
    frees: tuple[Value, ...] = ()
    observed: Observed | None = None
    unverified: bool = False  # its layouts are a fake kernel's word alone
    confirmed: frozenset[str] = frozenset()  # the outputs of such a node whose layouts the recording did see
    origin: str = ""  # the ATen op that a primitive came from
    checkpointed: bool = False  # the user asked for its results to be recomputed, not saved
    note: str = ""  # for `explain`: why it is opaque, or apart from another kernel

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        return values_in((self.args, self.kwargs))

    @cached_property
    def outputs(self) -> tuple[Any, ...]:
        return values_in(self.result)

    def __repr__(self) -> str:
        return f"<{', '.join(map(repr, self.outputs)) or '_'} = {self.op}{self.inputs}>"


@dataclass(eq=False, repr=False)
class Trace:
    """A function of `inputs`. `str(trace)` is its Python source."""

    name: str
    inputs: tuple[Any, ...]
    nodes: list[Node]
    outputs: tuple[Any, ...]
    names: Names
    stage: str = "record"  # the pass that made it
    saved: tuple[Proxy, ...] = ()  # further results, which only the backward sees
    ambient: Mode | None = None
    boxed: bool = False  # takes its inputs in a list and empties it, so that it can free them
    siblings: tuple[Trace, ...] = ()  # the backward traces of the call's other regions
    symbols: tuple[Symbol, ...] = ()  # further parameters
    varying: dict[Value, Variation] = field(default_factory=dict)  # of a source trace; all else is the same each call
    frozen: bool = False  # it depends on them in a way that only exact guards cover
    prologue: str = ""
    epilogue: str = ""
    source_of: Callable[[Any], str] | None = None  # from a kernel's description; only the copies for users have it

    @property
    def results(self) -> tuple[Any, ...]:
        return values_in((self.outputs, self.saved))

    @property
    def kernels(self) -> dict[str, str]:
        """The source of each generated kernel, by the name that the trace calls it."""
        nodes = [node for trace in (self, *self.siblings) for node in trace.nodes]
        nodes += [inner for node in nodes if node.op.kind is Kind.GRAPH for inner in node.op.bodies[0].nodes]
        kernels = (node.op for node in nodes if node.op.kind is Kind.KERNEL)
        return {op.name: self.source_of(op.description) if self.source_of else "" for op in kernels}

    def devices(self) -> set[torch.device]:
        values = (*self.inputs, *(out for node in self.nodes for out in node.outputs))
        return {value.device for value in values if isinstance(value, Proxy)}

    def written(self) -> set[Storage]:
        return {proxy.storage for node in self.nodes for proxy in node.writes}

    def derive(self, stage: str, nodes: list[Node], rename: Renaming | None = None) -> Trace:
        """The next stage of this trace."""
        outputs, saved = rename((self.outputs, self.saved)) if rename else (self.outputs, self.saved)
        return replace(self, stage=stage, nodes=nodes, outputs=outputs, saved=saved)

    def __repr__(self) -> str:
        from jitcore.ir.printer import Printer

        return Printer().module(self)


Pass = Callable[[Trace], Trace]


class Renaming:
    """Replaces values in the nodes that pass through it. Views of a replaced proxy follow it to its storage."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        self.values: dict[Value, Value] = {}
        self.storages: dict[Storage, Storage] = {}
        for old, new in pairs:
            self.add(old, new)

    def add(self, old: Value, new: Value) -> None:
        if old is not new:
            self.values[old] = new
        if isinstance(old, Proxy) and isinstance(new, Proxy) and old.storage is not new.storage:
            self.storages[old.storage] = new.storage

    def _leaf(self, leaf: Any) -> Any:
        return self.values.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    def __call__(self, tree: Any) -> Any:
        return map_leaves(self._leaf, tree)

    def node(self, node: Node) -> Node:
        for out in node.outputs:
            if isinstance(out, Proxy) and out.storage in self.storages and out not in self.values:
                self.values[out] = replace(out, storage=self.storages[out.storage])
        if self.values.keys().isdisjoint((*node.inputs, *node.outputs)):
            return node
        args, kwargs, result, writes = self((node.args, node.kwargs, node.result, node.writes))
        return replace(node, args=args, kwargs=kwargs, result=result, writes=writes)


def free_values(nodes: Iterable[Node], results: Iterable[Any] = ()) -> tuple[Any, ...]:
    """The values that `nodes` and `results` use and `nodes` do not define, in order of first use."""
    defined: set[Value] = set()
    free: dict[Value, None] = {}
    for node in nodes:
        free.update((value, None) for value in node.inputs if value not in defined)
        defined.update(node.outputs)
    free.update((value, None) for value in values_in(tuple(results)) if value not in defined)
    return tuple(free)


def is_view(node: Node) -> bool:
    """Whether all of a node's results are aliases of its arguments."""
    storages = {value.storage for value in node.inputs if isinstance(value, Proxy)}
    return bool(node.outputs) and all(isinstance(out, Proxy) and out.storage in storages for out in node.outputs)


def symbols_in(nodes: Iterable[Node], values: Iterable[Any] = ()) -> tuple[Symbol, ...]:
    """The symbols in the arguments and layouts of some nodes, and in `values`."""
    found = [*leaves(tuple(values))]
    for node in nodes:
        found += (*leaves((node.args, node.kwargs)), *node.outputs)
    layouts = (size for p in found if isinstance(p, Proxy) for size in (*p.shape, *p.strides, p.offset))
    return tuple(sorted(sizes.symbols_of((*found, *layouts)), key=lambda symbol: symbol.serial))


def specialize_trace(trace: Trace, values: dict[Symbol, Any] | None) -> Trace:
    """A copy of a trace for one value of each symbol: by default, the recorded one.

    An expression stays as it is unless all of its symbols have values.
    """
    copies: dict[Proxy, Proxy] = {}
    left: set[Symbol] = set()

    def concrete(leaf: Any) -> Any:
        if isinstance(leaf, Proxy):
            if leaf not in copies:
                shape, strides, offset = map_leaves(concrete, (*leaf.layout, leaf.offset))
                copies[leaf] = replace(leaf, shape=shape, strides=strides, offset=offset)
            return copies[leaf]
        if values is None or not isinstance(leaf, sizes.Expression):
            return sizes.hint(leaf)
        if all(symbol in values for symbol in leaf.symbols):
            return leaf.at(values)
        left.update(leaf.symbols)
        return leaf

    def fields(item: Any, *names: str) -> dict[str, Any]:
        return {name: map_leaves(concrete, getattr(item, name)) for name in names}

    nodes = [replace(node, **fields(node, "args", "kwargs", "result", "writes")) for node in trace.nodes]
    edges = fields(trace, "inputs", "outputs", "saved")
    return replace(trace, nodes=nodes, symbols=tuple(symbol for symbol in trace.symbols if symbol in left), **edges)
