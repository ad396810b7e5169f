"""Builds the source trace: which value each live object stands for, and a node for each torch call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds, subclasses
from jitcore.frontend.dynamic.numbers import distinct_copy
from jitcore.frontend.guards import aliasing, overrides
from jitcore.frontend.guards.facts import TensorTest
from jitcore.frontend.guards.tensor_guard import TensorGuard
from jitcore.ir import checks, codegen, modes, traits, wrapping
from jitcore.ir.trace import Kind, Node, Observed, Op
from jitcore.ir.traits import Trait
from jitcore.ir.values import Names, Proxy, Storage, Value, leaves, map_leaves, values_in
from jitcore.logs import Progress

if TYPE_CHECKING:
    from jitcore.frontend.guards.sources import GuardSource
    from jitcore.frontend.recorder import Recorder

MAX_NODES = 200_000
_MAX_RESULTS = 4096


def type_name(obj: Any) -> str:
    return type(obj).__name__


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    wrapped = (
        (wrapping.state(tensor), subclasses.fingerprint(tensor)[1:])
        if wrapping.is_wrapper(tensor)
        else _torch.storage_id(tensor)
    )
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), wrapped


class Builder:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.names = Names()
        self.nodes: list[Node] = []
        self.inputs: dict[Value, Any] = {}  # with the objects that they stand for in this call
        self.table: dict[int, tuple[Callable[[], Any], Value]] = {}
        self.extents: dict[Proxy, aliasing.Extent] = {}  # where the inputs lay when first used
        self.escaped: dict[int, Any] = {}  # what outlives the body of the Function that is being closed
        self.checkpointed = False
        self.has_hooks = False
        self.backwards: set[Any] = set()  # of the autograd.Functions that were applied
        self.around: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # gets each call's arguments
        self.read_autocast = self.touched_attention = False
        self.cast_lifetime = 0
        self._count, self._progress = 0, Progress("recording")
        self._unnamed: set[Value] = set()
        self._wrapper_classes: set[type] = set()
        self._storages: weakref.WeakKeyDictionary[Any, Storage] = weakref.WeakKeyDictionary()
        self._ops: dict[tuple[int, Kind], Op] = {}

    # Values

    def known(self, obj: Any) -> Any:
        """The value that an object stands for, or None."""
        entry = self.table.get(id(obj))
        return entry[1] if entry and entry[0]() is obj else None

    def define(self, obj: Any, hint: str = "") -> Any:
        value = Value(name := self.names.fresh(hint))
        # Tensors are held weakly, so that recording frees activations when eager would.
        reference: Callable[[], Any] = weakref.ref(obj) if kinds.is_tensor(obj) else lambda: obj
        if kinds.is_tensor(obj):
            value = self._proxy(obj, name)
        if not hint:
            self._unnamed.add(value)
        self.table[id(obj)] = reference, value
        return value

    def _proxy(self, tensor: Any, name: str) -> Proxy:
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if not wrapping.is_wrapper(tensor):
            storage = self._storages.setdefault(tensor.untyped_storage(), Storage())
            return Proxy(name, tensor.dtype, tensor.device, *layout, storage, _torch.has_lazy_bits(tensor))
        if type(tensor) not in self._wrapper_classes:
            self._wrapper_classes.add(type(tensor))
            overrides.guard_settings(self.recorder.sources, type(tensor))
        recipe = wrapping.Wrapping(tensor).keep(tensor)
        inner = tuple(self._proxy(getattr(tensor, part), self.names.fresh(f"{name}_{part}")) for part in recipe.names)
        # A wrapper has no memory, and need not share its storage object with its views.
        storage = self._storages.setdefault(_torch.view_base(tensor).untyped_storage(), Storage())
        storage = inner[0].storage if recipe.pending else storage
        return Proxy(name, tensor.dtype, tensor.device, *layout, storage, wrapping=recipe, inner=inner)

    def suggest_name(self, obj: Any, name: str) -> None:
        if (value := self.known(obj)) in self._unnamed and name.strip("_"):
            self._unnamed.remove(value)
            value.name = self.names.fresh(name)

    def value_of(self, obj: Any) -> Any:
        """The value for a tensor or another run-time object. An older object becomes an input of the trace."""
        if value := self.known(obj):
            return value
        recorder = self.recorder
        shadow = recorder.sources.get(obj)
        if kinds.is_tensor(obj) and (problem := subclasses.unsupported(obj)):
            return recorder.stop(f"it uses {problem}")
        if shadow is None and not recorder.pure:
            return recorder.stop(f"it uses {kinds.describe(obj)} that was made out of the interpreter's sight")
        value = self.define(obj, shadow.path.removeprefix("self.") if shadow else "")
        self.inputs[value] = obj
        if shadow and isinstance(value, Proxy):
            self.extents.update(zip(value.plain, map(aliasing.extent, wrapping.plain_tensors(obj))))
            self._guard_tensor(value, obj, shadow)
        return value

    def _guard_tensor(self, proxy: Proxy, tensor: torch.Tensor, shadow: GuardSource) -> None:
        sources, facts = self.recorder.sources, proxy.describe().removeprefix(f"{proxy.name}: ")
        if proxy.wrapping and all(member.wrapping.complete for member in proxy.family if member.wrapping):
            expected = sources.script.constant(subclasses.attributes(tensor), f"{proxy.name}_attributes")
            failure = f"{sources.script.constant(subclasses.attributes)}({shadow.variable}) != {expected}"
            sources.guard(failure, f"the attributes of {shadow.path} are the same")
        home: Any = subclasses if proxy.wrapping else _torch
        summary = home.fingerprint
        if self.recorder.dynamic.input_tensor(proxy, tensor, shadow):
            summary, facts = home.unsized_fingerprint, f"{facts.partition('[')[0]} with {proxy.ndim} dimensions"
        guard, name = sources.script.constant(TensorGuard(summary, tensor), f"{proxy.name}_is"), shadow.variable
        claim = f"{shadow.path} is {facts}" + (", requiring grad" if tensor.requires_grad else "")
        fact = TensorTest(name, guard) if type(tensor) in kinds.PLAIN_TENSORS else None
        sources.guard(f"not ({guard}.quick({name}) or {guard}.exact({name}))", claim, name, fact)

    def number_kind(self, values: Iterable[Value]) -> Kind:
        """For a node that only computes with these numbers."""
        return Kind.NUMBER if all(value in self.recorder.dynamic.values for value in values) else Kind.OPAQUE

    def _check(self, value: Value, expected: Any, kind: Kind) -> Node:
        return Node(checks.CHECK_NUMBER if kind is Kind.NUMBER else checks.CHECK, (value, expected))

    def is_input_storage(self, storage: Storage) -> bool:
        return any(isinstance(value, Proxy) and storage in value.storages for value in self.inputs)

    def specialize(self, obj: Any) -> None:
        """Turn a run-time number into a constant, by a check."""
        if type(obj) in kinds.SCALARS and (value := self.known(obj)):
            del self.table[id(obj)]
            self.append(self._check(value, obj, self.number_kind([value])))

    def check_type(self, obj: Any) -> None:
        """For a run-time number whose type depends on values."""
        if value := self.known(obj):
            op = self.op(type_name, self.number_kind([value]))
            self.specialize(self.finish(Node(op, (value,)), Watch(self, []), type_name(obj)))

    # Nodes

    def op(self, fn: Any, kind: Kind, name: str | None = None) -> Op:
        if (id(fn), kind) not in self._ops:
            name = name or codegen.path_to(fn) or self.names.fresh(getattr(fn, "__name__", "op"))
            self._ops[id(fn), kind] = Op(name, fn, kind)
        return self._ops[id(fn), kind]

    def append(self, node: Node) -> None:
        node.location, node.checkpointed = self.recorder.location(), self.checkpointed
        self.nodes.append(node)
        self._count += 1
        self._progress(self._count)
        self.touched_attention |= traits.has(node, Trait.ATTENTION)
        if self._count > MAX_NODES:
            self.recorder.stop(f"its trace has more than {MAX_NODES} ops")

    def symbolic(self, tree: Any) -> Any:
        """Arguments with values in place of tensors and run-time objects."""
        return map_leaves(lambda x: self.known(x) or (self.value_of(x) if needs_value(x) else x), tree)

    def record(
        self, op: Op, arguments: Any, run: Callable[[], Any], writes: Any = (), *, communicates: bool = False
    ) -> Any:
        """Run a call and append its node. `arguments` is `(args, kwargs)`, of tensors, atoms and run-time objects.

        `writes` names the tensors that it writes without counting a new version.
        """
        recorder = self.recorder
        args, kwargs = self.symbolic(arguments)
        if recorder.fallback:
            return run()
        watch = Watch(self, [leaf for leaf in leaves(arguments) if kinds.is_tensor(leaf)])
        watch.communicates |= communicates
        if watch.communicates and self.checkpointed:
            recorder.stop("a checkpointed function may communicate, which eager would do again in the backward")
            return run()
        try:
            with self.around(arguments):
                result = run()
        except Exception as error:
            if watch.writes() or watch.reshaped():
                recorder.stop("an op raised after it had changed its arguments")
            expected = (type(error), str(error), op, *args)
            self.append(Node(checks.CHECK_RAISES, expected, kwargs, mode=watch.mode))
            raise
        return self.finish(Node(op, args, kwargs, writes=values_in(self.symbolic(writes))), watch, result)

    def finish(self, node: Node, watch: Watch, result: Any) -> Any:
        """Name the results of a call that has run, and append its node. Returns what the program gets."""
        after: list[Node] = []
        numbers: dict[Value, Any] = {}
        dynamic = self.recorder.dynamic
        tracked: set[Proxy] = set()

        def capture(item: Any) -> tuple[Any, Any]:
            if kinds.is_tensor(item):
                if self.known(item):
                    return None, item
                if problem := subclasses.unsupported(item):
                    return self.recorder.stop(f"{node.op} returns {problem}"), item
                proxy = self.define(item)
                tracked.update([proxy] if item.requires_grad else [])
                return proxy, item
            if kinds.is_a(item, (tuple, list)):
                if len(item) > _MAX_RESULTS:
                    return self.recorder.stop(f"{node.op} returns more than {_MAX_RESULTS} values"), item
                pairs = [capture(part) for part in item]
                changed = any(new is not old for (_, new), old in zip(pairs, item))
                return tuple(pattern for pattern, _ in pairs), type(item)(new for _, new in pairs) if changed else item
            if item is None or (not kinds.is_atom(item) and (self.known(item) or self.recorder.sources.get(item))):
                return None, item
            # The program may already hold a number that the body of a Function made.
            own = node.op.bodies and self.escaped.pop(id(item), None) is item
            if type(item) in kinds.SCALARS and (copy := item if own else distinct_copy(item)) is not None:
                numbers[value := self.define(copy)] = copy
                return value, copy
            if kinds.is_atom(item):
                numbers[value := Value(self.names.fresh())] = item
                after.append(self._check(value, item, node.op.kind))
                return value, item
            return self.define(item), item

        node.result, result = capture(result)
        counted = watch.writes()
        node.mode, node.writes = watch.mode, values_in((node.writes, counted))
        reshaped = watch.reshaped()
        old = [p for p in node.writes if watch.mode.grad and watch.after_requires_grad(p)]
        old += [
            *(self.known(t) for t in reshaped if not watch.has_only_new_attributes(t)),
            *(p for p in node.writes if p.wrapping),
        ]
        irreversible = any(self.is_input_storage(proxy.storage) for proxy in old)
        predictable = any(map(wrapping.is_wrapper, reshaped)) and _follows_from_layouts(node)
        caught = self.recorder.may_catch()
        node.observed = Observed(
            watch.tracked, frozenset(tracked), caught, irreversible, watch.communicates, predictable, counted
        )
        objects = [out for out in node.outputs if not isinstance(out, Proxy)]
        # A Function that stays a source node has computed its numbers from sizes alone.
        returns_objects = bool(objects) and not (
            node.op.bodies and dynamic.observer and not after and numbers.keys() >= set(objects)
        )
        if node.op.kind is Kind.SOURCE and (reshaped or returns_objects or not dynamic.takes(node.inputs)):
            node.op = opaque(node.op)
        for tensor in reshaped:
            before = self.known(tensor)
            now = self.define(tensor, before.name)
            after.append(Node(checks.REBIND, (before,), result=now))
            dynamic.frozen |= any(value in dynamic.values for value in node.inputs)
            if _sizes_may_follow_values(node):
                after.append(Node(checks.CHECK_LAYOUT, (now, now.dtype, *now.layout, now.name)))
        for item in (node, *after):
            self.append(item)
            dynamic.follow(item, numbers if item is node else {})
        if self.checkpointed and any(self.is_input_storage(proxy.storage) for proxy in node.writes):
            self.recorder.stop("a checkpointed function writes to an older tensor, which eager would do twice")
        return result


def _follows_from_layouts(node: Node) -> bool:
    wrappers = (v.wrapping for v in node.inputs if isinstance(v, Proxy) and v.wrapping)
    return all(recipe.complete for recipe in wrappers) and not _sizes_may_follow_values(node)


def _sizes_may_follow_values(node: Node) -> bool:
    """For a call that resized an argument."""
    if any(not isinstance(value, Proxy) for value in node.inputs):
        return True
    selects = any(not value.dtype.is_floating_point for value in node.inputs) and (
        "out" in node.kwargs or traits.has(node, Trait.RESIZES)
    )
    return selects or traits.has(node, Trait.DATA_DEPENDENT_SIZES | Trait.CUSTOM)


def opaque(op: Op) -> Op:
    return Op(op.name, op.fn, Kind.OPAQUE, bodies=op.bodies)


def needs_value(obj: Any) -> bool:
    return kinds.is_a(obj, (torch.Tensor, torch.Generator))


def _is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # one of several views whose base was overwritten, which can still be detached
        return False


class Watch:
    """The tensor arguments of a call as they were before it."""

    def __init__(self, builder: Builder, tensors: list[torch.Tensor]) -> None:
        self.mode = modes.current(builder.cast_lifetime)
        self._before = {builder.known(t): (t, _torch.version(t), _geometry(t)) for t in tensors}
        self._wrapped = {
            id(t): [(p, _torch.fingerprint(p)) for p in wrapping.family(t)] for t in tensors if wrapping.is_wrapper(t)
        }
        self.tracked = {proxy: _is_leaf(t) for proxy, (t, _, _) in self._before.items() if t.requires_grad}
        self.communicates = any(proxy.wrapping and proxy.wrapping.distributed for proxy in self._before if proxy)
        if self.mode.casts is not None:  # autocast caches the casts of leaves alone
            for proxy in self.tracked.keys() & builder.inputs.keys():
                builder.recorder.sources.attribute(self._before[proxy][0], "is_leaf")

    def writes(self) -> tuple[Proxy, ...]:
        return tuple(proxy for proxy, (t, version, _) in self._before.items() if _torch.version(t) != version)

    def reshaped(self) -> list[torch.Tensor]:
        return [t for t, _, geometry in self._before.values() if _geometry(t) != geometry]

    def has_only_new_attributes(self, tensor: torch.Tensor) -> bool:
        """For a wrapper that has changed: whether putting back its `__dict__` would undo that."""
        parts = self._wrapped.get(id(tensor), [])
        return bool(parts) and all(
            _torch.fingerprint(p) == was and "__slots__" not in vars(type(p)) for p, was in parts
        )

    def after_requires_grad(self, proxy: Proxy) -> bool:
        return proxy in self._before and self._before[proxy][0].requires_grad
