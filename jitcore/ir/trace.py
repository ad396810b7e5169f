"""Traces: straight-line programs in SSA form, in which writes to a storage keep their order."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch

from jitcore._process import cached_property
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
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # each device type on which autocast is on, with its dtype
    casts: int | None = None  # a number that changes when autocast's weight cache is cleared; None if the cache is off
    attention: tuple[Any, ...] = ()  # the settings that choose a backend for attention
    below_autograd: bool = False  # whether the op runs below autograd and autocast, as lowered ops do


class Observed(NamedTuple):
    """The facts about a source node, other than layouts, that the recording saw when it ran the op."""

    tracked: dict[Proxy, bool]  # the arguments that required grad, and whether each was a leaf
    tracked_results: frozenset[Proxy] = frozenset()  # the results that required grad
    caught: bool = False  # the program would handle an exception that the op raised
    irreversible: bool = False  # the op changed an input in a way that cannot be undone
    communicates: bool = False  # the op may run a collective
    predictable: bool = False  # the op must stay opaque, but its results' layouts follow from its arguments' layouts
    version_bumped: tuple[Proxy, ...] = ()  # the arguments whose version counter the op raised


@dataclass(eq=False)
class Checkpoint:
    """One call of `torch.utils.checkpoint`."""

    # For a selective checkpoint, it takes an ATen op and its arguments, and says whether the results are to be saved.
    saves: Callable[..., bool] | None = None


class Variation(NamedTuple):
    """How a tensor's layout, or a number, has differed between calls.

    `sizes` and `strides` give, for each dimension, how many other values earlier calls had. A count of -1 means that
    none has been seen but the user declared the size dynamic. A field is None if no earlier call gives any evidence.
    A number is described as if it were a single size.
    """

    seen: Any = None  # for a number, its value in the recorded call
    sizes: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None


class Kind(enum.Enum):
    """The category of an op, which decides how lowering and the passes treat its nodes."""

    SOURCE = enum.auto()  # a torch API call, which lowering may replace
    TRANSFORMED = enum.auto()  # a torch API call in a `torch.func` transform, which is lowered only with all the others
    OPAQUE = enum.auto()  # a call that runs unchanged, in order, under eager autograd
    NUMBER = enum.auto()  # reads, computes or checks numbers that vary between calls; lowering resolves it
    LIBRARY = enum.auto()  # a call that is not a primitive, such as any ATen op that has not been decomposed
    POINTWISE = enum.auto()  # a primitive that computes each element of its result separately
    REDUCTION = enum.auto()  # a primitive that reduces some dimensions
    PRODUCT = enum.auto()  # the primitive that multiplies matrices
    VIEW = enum.auto()  # the primitive that makes a view
    WRITE = enum.auto()  # the primitive that copies into an existing tensor
    KERNEL = enum.auto()  # a generated kernel, whose body is its region of primitives
    GRAPH = enum.auto()  # a CUDA graph, whose body is the trace that it captures

    __hash__ = object.__hash__  # that of `Enum` is written in Python, and every pass hashes each node's kind


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """The function that a node calls, with the facts that passes need about it."""

    name: str  # either a dotted path by which generated code reaches `fn`, or a fresh identifier to bind `fn` to
    fn: Callable[..., Any]
    kind: Kind
    ordered: bool = False  # it has an effect beyond its results and writes, such as raising or drawing random numbers
    random: bool = False
    bodies: tuple[Trace, ...] = ()  # the traces nested in the op
    description: Any = None  # for a kernel or a CUDA graph, the data from which the link step builds the callable
    stands_for: Any = None  # if `fn` wraps a torch operator, that operator, whose traits the op then has

    def __repr__(self) -> str:
        return self.name


def unlinked(*arguments: Any) -> NoReturn:
    """Stand in as the function of an op that has only a description."""
    raise TypeError("a trace with kernels or CUDA graphs has to be linked before it can run")


@dataclass(eq=False, repr=False)
class Node:
    """One call of an op in a trace.

    `result` has the same structure as what the call returns, with a Value for each part that gets a new name and None
    for any other part.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    writes: tuple[Proxy, ...] = ()  # the arguments whose memory the call writes
    location: Location | None = None
    mode: Mode | None = None
    frees: tuple[Value, ...] = ()  # the values to delete after the call
    observed: Observed | None = None  # set only on nodes that were recorded from the program
    unverified: bool = False  # the layouts of the results come from a fake kernel, and a real run may give others
    confirmed: frozenset[str] = frozenset()  # the names of unverified results whose layouts the recording did see
    origin: str = ""  # for a primitive, the ATen op that it was decomposed from
    checkpointed: Checkpoint | None = None  # the user asked for the results to be recomputed in the backward, not saved
    in_transform: bool = False  # a `torch.func` transform or a level of forward-mode AD is open after the call
    note: str = ""  # for `explain`: why the node is opaque, or why it was not fused with another kernel

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        """Return the distinct values among the arguments."""
        return values_in((self.args, self.kwargs))

    @cached_property
    def outputs(self) -> tuple[Any, ...]:
        """Return the distinct values that this node defines."""
        return values_in(self.result)

    def replace(self, **changes: Any) -> Node:
        """Return a copy with some fields changed, as `dataclasses.replace` does but several times faster."""
        copy = object.__new__(Node)
        copy.__dict__ = state = {**self.__dict__, **changes}
        if "args" in changes or "kwargs" in changes:
            state.pop("inputs", None)
        if "result" in changes:
            state.pop("outputs", None)
        return copy

    def __repr__(self) -> str:
        return f"<{', '.join(map(repr, self.outputs)) or '_'} = {self.op}{self.inputs}>"


@dataclass(eq=False, repr=False)
class Trace:
    """A straight-line function from `inputs` to `outputs`. `str(trace)` is its Python source."""

    name: str
    inputs: tuple[Any, ...]
    nodes: list[Node]
    outputs: tuple[Any, ...]
    names: Names
    stage: str = "record"  # the name of the pass that made this trace
    saved: tuple[Proxy, ...] = ()  # further results, which only the backward sees
    ambient: Mode | None = None  # the mode that the trace is called in; a node with another mode switches to it
    boxed: bool = False  # the function takes its inputs in one list and empties it, so that it can free them early
    siblings: tuple[Trace, ...] = ()  # the backward traces of the call's other fragments, for inspection
    symbols: tuple[Symbol, ...] = ()  # the symbolic numbers that the function takes after its inputs
    # The dynamic values of a source trace. Every other layout and number is the same in each call.
    dynamic_values: dict[Value, Variation] = field(default_factory=dict)
    frozen: bool = False  # the recording used dynamic values in a way that only guards on their exact values cover
    drops_gradients: tuple[int, ...] = ()  # the positions of the inputs whose older `grad` the call sets to None
    comment: str = ""  # a line that is printed above the function, for inspection
    prologue: str = ""  # the source of the guards, for inspection
    epilogue: str = ""  # the source of the side effects, for inspection
    # Returns a kernel's source, given its description. Only the copies of traces that users inspect have this.
    source_of: Callable[[Any], str] | None = None

    formatter: ClassVar[Callable[[Trace], str]]  # `printer.format_trace`, which the package's `__init__` sets

    @property
    def results(self) -> tuple[Any, ...]:
        """Return the distinct values among the outputs and the saved tensors."""
        return values_in((self.outputs, self.saved))

    @property
    def kernels(self) -> dict[str, str]:
        """Return the source of each generated kernel, by the name that the trace calls it."""
        nodes = [node for trace in (self, *self.siblings) for node in trace.nodes]
        nodes += [inner for node in nodes if node.op.kind is Kind.GRAPH for inner in node.op.bodies[0].nodes]
        kernels = (node.op for node in nodes if node.op.kind is Kind.KERNEL)
        return {op.name: self.source_of(op.description) if self.source_of else "" for op in kernels}

    def devices(self) -> set[torch.device]:
        values = (*self.inputs, *(out for node in self.nodes for out in node.outputs))
        return {value.device for value in values if isinstance(value, Proxy)}

    def written(self) -> set[Storage]:
        """Return the storages that the nodes write."""
        return {proxy.storage for node in self.nodes for proxy in node.writes}

    def derive(self, stage: str, nodes: list[Node], rename: Renaming | None = None) -> Trace:
        """Return a copy of this trace with a new stage name and new nodes, and with `rename` applied to its results."""
        outputs, saved = rename((self.outputs, self.saved)) if rename else (self.outputs, self.saved)
        return replace(self, stage=stage, nodes=nodes, outputs=outputs, saved=saved)

    def __repr__(self) -> str:
        return self.formatter()


Pass = Callable[[Trace], Trace]


class Renaming:
    """A substitution of new values for old ones, which a pass applies to each node in order.

    When a proxy is replaced by one with another storage, later views of the old proxy move to the new storage too.
    """

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        self.values: dict[Value, Value] = {}
        self.storages: dict[Storage, Storage] = {}
        for old, new in pairs:
            self.add(old, new)

    def add(self, old: Value, new: Value) -> None:
        """Replace `old` with `new` from now on."""
        if old is not new:
            self.values[old] = new
        if isinstance(old, Proxy) and isinstance(new, Proxy) and old.storage is not new.storage:
            self.storages[old.storage] = new.storage

    def _leaf(self, leaf: Any) -> Any:
        return self.values.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    def __call__(self, tree: Any) -> Any:
        """Return a copy of a nested container with the substitution applied to its leaves."""
        return map_leaves(self._leaf, tree)

    def node(self, node: Node) -> Node:
        """Return `node` with the substitution applied, or `node` itself if nothing in it changes."""
        if not self.values:
            return node
        for out in node.outputs:
            if isinstance(out, Proxy) and out.storage in self.storages and out not in self.values:
                self.values[out] = replace(out, storage=self.storages[out.storage])
        if self.values.keys().isdisjoint((*node.inputs, *node.outputs)):
            return node
        args, kwargs, result, writes = self((node.args, node.kwargs, node.result, node.writes))
        return node.replace(args=args, kwargs=kwargs, result=result, writes=writes)


def free_values(nodes: Iterable[Node], results: Iterable[Any] = ()) -> tuple[Any, ...]:
    """Return the values that `nodes` or `results` use but `nodes` do not define, in order of first use."""
    defined: set[Value] = set()
    free: dict[Value, None] = {}
    for node in nodes:
        for value in node.inputs:
            if value not in defined:
                free[value] = None
        defined.update(node.outputs)
    free.update((value, None) for value in values_in(tuple(results)) if value not in defined)
    return tuple(free)


def is_view(node: Node) -> bool:
    """Return whether a node has results and all of them alias its arguments."""
    for out in node.outputs:
        if not isinstance(out, Proxy):
            return False
        for value in node.inputs:
            if isinstance(value, Proxy) and value.storage is out.storage:
                break
        else:
            return False
    return bool(node.outputs)


def symbols_in(nodes: Iterable[Node], values: Iterable[Any] = ()) -> tuple[Symbol, ...]:
    """Return the symbols in `values` and in the arguments and layouts of `nodes`, in order of creation."""
    parts = [*values, *((node.args, node.kwargs, node.outputs) for node in nodes)]
    found = [leaf for leaf in leaves(parts) if type(leaf) is not int]
    layouts = (
        size for p in found if isinstance(p, Proxy) and not p.is_fixed for size in (*p.shape, *p.strides, p.offset)
    )
    return tuple(sorted(sizes.symbols_of((*found, *layouts)), key=lambda symbol: symbol.serial))


def specialize_trace(trace: Trace, values: dict[Symbol, Any] | None) -> Trace:
    """Return a copy of a trace in which symbols are replaced by `values`, or by their hints if `values` is None.

    An expression stays symbolic unless all of its symbols have values.
    """
    copies: dict[Proxy, Proxy] = {}
    remaining: set[Symbol] = set()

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
        remaining.update(leaf.symbols)
        return leaf

    def fields(item: Any, *names: str) -> dict[str, Any]:
        return {name: map_leaves(concrete, getattr(item, name)) for name in names}

    nodes = [replace(node, **fields(node, "args", "kwargs", "result", "writes")) for node in trace.nodes]
    signature = fields(trace, "inputs", "outputs", "saved")
    symbols = tuple(symbol for symbol in trace.symbols if symbol in remaining)
    return replace(trace, nodes=nodes, symbols=symbols, **signature)
