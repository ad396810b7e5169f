"""Builds the source trace while the call runs, with one node for each torch call.

Lookasides hand each torch call to `Builder.record`, which runs it and appends its node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from jitcore._torch import transforms
from jitcore.frontend import kinds, subclasses
from jitcore.frontend.dynamic.values import DynamicValues
from jitcore.frontend.guards import aliasing, tensor_guard
from jitcore.frontend.guards.sources import GuardSources
from jitcore.frontend.results import Results, value_check
from jitcore.frontend.snapshot import ArgumentSnapshot
from jitcore.frontend.transform_state import SWITCHES_INFERENCE, TransformState
from jitcore.frontend.value_table import ValueTable
from jitcore.ir import checks, codegen, traits, wrapping
from jitcore.ir.trace import Checkpoint, Kind, Location, Mode, Node, Observed, Op
from jitcore.ir.traits import Trait
from jitcore.ir.values import Names, Proxy, Storage, Value, leaves, map_leaves, values_in
from jitcore.logs import Progress

MAX_NODES = 200_000


class BuilderHost(Protocol):
    """The part of the recorder that the builder uses. `Recorder` describes each member."""

    @property
    def pure(self) -> bool: ...

    @property
    def fallback(self) -> object: ...

    def stop(self, reason: str) -> None: ...

    def location(self) -> Location | None: ...

    def may_catch(self) -> bool: ...


class Builder:
    """The source trace of a call, as far as it has been recorded."""

    def __init__(self, host: BuilderHost, values: ValueTable, sources: GuardSources, dynamic: DynamicValues) -> None:
        self._host, self.values, self.sources, self._dynamic = host, values, sources, dynamic
        # Lookasides reach the value table through these.
        self.known, self.table, self.inputs = values.known, values.by_id, values.inputs
        self.nodes: list[Node] = []
        self.extents: dict[Proxy, aliasing.Extent] = {}  # where each input lay in memory when it was first used
        self.touched_attention = False  # whether the trace depends on the settings of the attention backends
        # The runtime may set this. It gets each torch call's arguments, and returns a context for the call to run in.
        self.around: Callable[[Any], AbstractContextManager[Any]] = nullcontext
        # Lookasides set the next nine.
        self.escaped: dict[int, Any] = {}  # by id, the numbers and lists that outlive the latest Function's forward
        self.checkpointed: Checkpoint | None = None  # the innermost one whose function the program is in
        self.awaits_policy: Checkpoint | None = None  # the one whose `context_fn` the program is in
        self.cast_lifetime = 0  # how many times the program has cleared autocast's cache of cast weights
        self.hooks: list[Any] = []  # the hooks that the program has registered for the backward
        self.is_in_function = False  # whether the program is in the forward of an autograd.Function
        self.is_in_branch = False  # whether it is in a function of `cond` or `while_loop`, on fake tensors
        self.backwards: set[Any] = set()  # the backward of each autograd.Function that was applied
        self.transforms = TransformState()
        self._node_count = 0  # unlike `nodes`, this includes the bodies of Functions
        self._progress = Progress("recording")
        self._ops: dict[tuple[int, Kind], Op] = {}

    # Values

    @property
    def names(self) -> Names:
        """The names that the trace has used. They may be replaced before the first value is defined."""
        return self.values.names

    @names.setter
    def names(self, names: Names) -> None:
        self.values.names = names

    def value_of(self, obj: Any) -> Any:
        """Return the value of a tensor or another run-time object, or stop recording and return None.

        An object that is older than the call and has no value yet becomes an input of the trace.
        """
        if value := self.known(obj):
            return value
        source = self.sources.get(obj)
        if kinds.is_tensor(obj) and (problem := subclasses.unsupported(obj)):
            self._host.stop(f"it uses {problem}")
            return None
        if kinds.is_tensor(obj) and transforms.is_wrapped(obj) and not self._host.pure:
            self._host.stop("it uses a tensor from inside a torch.func transform that began outside the call")
            return None
        if source is None and not self._host.pure:
            self._host.stop(f"it uses {kinds.describe(obj)} that was made out of the interpreter's sight")
            return None
        value = self.values.define(obj, source.path.removeprefix("self.") if source else "")
        self.inputs[value] = obj
        if source and isinstance(value, Proxy):
            self.extents.update(zip(value.plain, map(aliasing.extent, wrapping.plain_tensors(obj))))
            tensor_guard.guard_attributes(self.sources, source, value)
            is_dynamic = self._dynamic.input_tensor(value, obj, source)
            tensor_guard.guard_tensor(self.sources, source, value, sized=not is_dynamic)
        return value

    def symbolic(self, tree: Any) -> Any:
        """Return a copy of a tree of arguments, with values in place of its tensors and other run-time objects."""
        return map_leaves(lambda x: self.known(x) or (self.value_of(x) if needs_value(x) else x), tree)

    def is_input_storage(self, storage: Storage) -> bool:
        return any(isinstance(value, Proxy) and storage in value.storages for value in self.inputs)

    # Run-time numbers

    def number_kind(self, values: Iterable[Value]) -> Kind:
        """Return the kind of a node that only computes with the run-time numbers `values`.

        Lowering can resolve the node if all of them are dynamic values. Otherwise the node is opaque.
        """
        return Kind.NUMBER if all(value in self._dynamic.values for value in values) else Kind.OPAQUE

    def specialize(self, obj: Any) -> None:
        """If `obj` is a run-time number, append a check of its present value and treat it as a constant from now on."""
        if kinds.can_be_run_time(obj) and (value := self.known(obj)):
            del self.table[id(obj)]
            if not self._dynamic.guard_text(value):
                self.append(value_check(value, obj, self.number_kind([value])))

    def check_type(self, obj: Any) -> None:
        """If `obj` is a run-time number, append a check of its type. The type of `a ** b`, say, depends on values."""
        if value := self.known(obj):
            op = self.op(type_name, self.number_kind([value]))
            self.specialize(self.finish(Node(op, (value,)), ArgumentSnapshot(self, []), type_name(obj)))

    # Nodes

    def mode(self) -> Mode:
        """Return the mode that an op would now be recorded with."""
        return ArgumentSnapshot(self, []).mode

    def op(self, fn: Any, kind: Kind, name: str | None = None) -> Op:
        """Return the op of this kind that calls `fn`. All such nodes of the trace share it."""
        if (id(fn), kind) not in self._ops:
            name = name or codegen.path_to(fn) or self.names.fresh(getattr(fn, "__name__", "op"))
            self._ops[id(fn), kind] = Op(name, fn, kind)
        return self._ops[id(fn), kind]

    def append(self, node: Node) -> None:
        """Add a complete node to the trace, and attribute it to the program's current line."""
        node.location, node.checkpointed = self._host.location(), self.checkpointed
        node.in_transform = self.transforms.is_open
        self.nodes.append(node)
        self._node_count += 1
        self._progress(self._node_count)
        self.touched_attention |= traits.has(node, Trait.ATTENTION)
        if self._node_count > MAX_NODES:
            self._host.stop(f"its trace has more than {MAX_NODES} ops")

    def record(
        self, op: Op, arguments: Any, run: Callable[[], Any], writes: Any = (), *, communicates: bool = False
    ) -> Any:
        """Make a torch call by `run()`, append a node of `op` for it, and return the result for the program.

        `arguments` is the call's `(args, kwargs)`, which hold only tensors, atoms and run-time objects. `writes` holds
        the tensors that the call writes without changing their version counters. `communicates` says that the call may
        run a collective. If the call raises, the trace gets a check that later calls raise the same error.
        """
        args, kwargs = self.symbolic(arguments)
        if self._host.fallback:
            return run()
        snapshot = ArgumentSnapshot(self, [leaf for leaf in leaves(arguments) if kinds.is_tensor(leaf)])
        snapshot.communicates |= communicates
        if snapshot.communicates and self.checkpointed:
            self._host.stop("a checkpointed function may communicate, which eager would do again in the backward")
            return run()
        try:
            with self.around(arguments):
                result = run()
        except Exception as error:
            if snapshot.writes() or snapshot.reshaped():
                self._host.stop("an op raised after it had changed its arguments")
            expected = (type(error), str(error), op, *args)
            self.append(Node(checks.CHECK_RAISES, expected, kwargs, mode=snapshot.mode))
            raise
        return self.finish(Node(op, args, kwargs, writes=values_in(self.symbolic(writes))), snapshot, result)

    def note_attempted_writes(self, targets: list[torch.Tensor], arguments: list[torch.Tensor]) -> None:
        """Say what the call that has just raised would have written, since its check may find that it now succeeds."""
        if self._host.fallback or not self.nodes or self.nodes[-1].op is not checks.CHECK_RAISES:
            return
        self.nodes[-1].writes = values_in(self.symbolic(targets))
        # Autograd refuses a write to a leaf whatever the values are. Any other history could not be rolled back.
        older = [t for t in targets if self.is_input_storage(self.known(t).storage)]
        is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in arguments)
        if is_tracked and not all(t.is_leaf and t.requires_grad for t in older):
            self._host.stop("an op raised that would have changed the autograd history of an argument")

    def finish(self, node: Node, snapshot: ArgumentSnapshot, result: Any) -> Any:
        """Complete and append the node of a call that has run. `snapshot` is the snapshot from before the call.

        Return `result` as the program must see it, with a run-time number in place of each number.
        """
        if node.op.kind is Kind.SOURCE:
            node = self._dynamic.with_constant_texts(node)
        results = Results(node.op, self.values, self.sources, self.escaped, self._host.stop)
        node.result, result = results.capture(result)
        versioned_writes, reshaped = snapshot.writes(), snapshot.reshaped()
        node.mode, node.writes = snapshot.mode, values_in((node.writes, versioned_writes))
        node.observed = Observed(
            tracked=snapshot.tracked,
            tracked_results=frozenset(results.tracked),
            caught=self._host.may_catch(),
            irreversible=self._is_irreversible(node, snapshot, reshaped),
            communicates=snapshot.communicates,
            predictable=any(map(wrapping.is_wrapper, reshaped)) and _has_predictable_layouts(node),
            version_bumped=versioned_writes,
        )
        if node.op.kind is Kind.SOURCE and (reshaped or not self._can_lower(node, results)):
            node.op = opaque(node.op)
        if self.transforms.is_open:
            self._note_transformed(node, reshaped)
        following = results.checks + self._rebind(node, reshaped)
        self.append(node)
        self._dynamic.propagate(node, results.numbers)
        for later in following:
            self.append(later)
            self._dynamic.propagate(later, {})
        return result

    def _note_transformed(self, node: Node, reshaped: list[torch.Tensor]) -> None:
        """Mark a node that has run in a `torch.func` transform, or stop if the trace cannot follow what it did."""
        if node.op.kind is Kind.SOURCE:
            node.op = Op(node.op.name, node.op.fn, Kind.TRANSFORMED, bodies=node.op.bodies)
        if any(isinstance(value, Proxy) and value.wrapping for value in (*node.inputs, *node.outputs)):
            self._host.stop("it uses a tensor subclass in a torch.func transform")
        if node.mode and node.mode.inference != self.transforms.inference:
            self._host.stop(SWITCHES_INFERENCE)
        inner = (transforms.unwrapped(tensor) for tensor in reshaped if transforms.is_wrapped(tensor))
        if any(map(self.known, inner)):
            self._host.stop("it changes the sizes of an argument of a torch.func transform in place")

    def _is_irreversible(self, node: Node, snapshot: ArgumentSnapshot, reshaped: list[torch.Tensor]) -> bool:
        """Return whether a call changed an input in a way that rollback cannot undo.

        That is so if it changed the input's autograd history or its layout, or wrote to a wrapper.
        """
        changed = [p for p in node.writes if p.wrapping or (snapshot.mode.grad and snapshot.now_requires_grad(p))]
        changed += [self.known(tensor) for tensor in reshaped if not snapshot.has_only_new_attributes(tensor)]
        return any(self.is_input_storage(proxy.storage) for proxy in changed)

    def _can_lower(self, node: Node, results: Results) -> bool:
        """Return whether lowering can represent all the arguments and results of a node."""
        if objects := {out for out in node.outputs if not isinstance(out, Proxy)}:
            # A Function whose body has no opaque node has computed its numbers from sizes alone.
            is_dynamic_function = node.op.bodies and self._dynamic.observer
            if not is_dynamic_function or results.checks or not objects <= results.numbers.keys():
                return False
        return self._dynamic.can_lower(node.inputs)

    def _rebind(self, node: Node, reshaped: list[torch.Tensor]) -> list[Node]:
        """Give a new proxy to each tensor that `node` reshaped, and return the nodes that define and check these."""
        nodes = []
        for tensor in reshaped:
            old = self.known(tensor)
            new = self.values.define(tensor, old.name)
            nodes.append(Node(checks.REBIND, (old,), result=new))
            self._dynamic.frozen |= any(value in self._dynamic.values for value in node.inputs)
            if _sizes_may_depend_on_data(node):
                nodes.append(Node(checks.CHECK_LAYOUT, (new, new.dtype, *new.layout, new.name)))
        return nodes


def _has_predictable_layouts(node: Node) -> bool:
    """Return whether the layouts after a call that reshaped a wrapper follow from the layouts before the call."""
    recipes = (value.wrapping for value in node.inputs if isinstance(value, Proxy) and value.wrapping)
    return all(recipe.complete for recipe in recipes) and not _sizes_may_depend_on_data(node)


def _sizes_may_depend_on_data(node: Node) -> bool:
    """Return whether the sizes that a call gave to an argument may depend on more than its arguments' layouts."""
    if any(not isinstance(value, Proxy) for value in node.inputs):
        return True
    may_have_indices = any(not value.dtype.is_floating_point for value in node.inputs)
    if may_have_indices and ("out" in node.kwargs or traits.has(node, Trait.RESIZES)):
        return True
    return traits.has(node, Trait.DATA_DEPENDENT_SIZES | Trait.CUSTOM)


def opaque(op: Op) -> Op:
    """Return a copy of `op` that lowering leaves as it is, so that it runs under eager autograd."""
    return Op(op.name, op.fn, Kind.OPAQUE, bodies=op.bodies)


def needs_value(obj: Any) -> bool:
    """Return whether `obj` is a tensor or a generator, which a trace must take as a value and never as a constant."""
    return kinds.is_a(obj, (torch.Tensor, torch.Generator))


def type_name(obj: Any) -> str:
    return type(obj).__name__
