"""Replays source nodes on fake tensors, and checks each result against what the recording observed.

Where a fake kernel gives other strides than eager gave, the node is replayed again with eager's strides forced on its
results. Any other difference makes the node unlowerable.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import autograd, symbolic, transforms
from jitcore.fake_tracing import eager_paths
from jitcore.fake_tracing.tracer import (
    WRONG_STRIDES,
    StrideCorrections,
    Tracer,
    Unlowerable,
    aten,
    library_op,
    symbolic_strides,
)
from jitcore.frontend import Stopped
from jitcore.frontend.lookasides.torch.autograd_function import FunctionCall
from jitcore.ir import gradients, layout, modes, traits, wrapping
from jitcore.ir.attention import FlexAttention
from jitcore.ir.layout import Layout
from jitcore.ir.sizes import hint, hints
from jitcore.ir.trace import Checkpoint, Kind, Node, Renaming, Trace, free_values, symbols_in
from jitcore.ir.traits import Trait
from jitcore.ir.transforms import TransformCall
from jitcore.ir.values import Proxy, Storage, Value, map_leaves, storages_of
from jitcore.logs import Progress
from jitcore.lowering.attention import lower_attention
from jitcore.lowering.engine import BackwardPass
from jitcore.lowering.indexing import KEEPING_SYMBOLS
from jitcore.lowering.numbers import Numbers
from jitcore.lowering.transform_steps import TransformSteps
from jitcore.lowering.wrappers import pair_members

# The proxies that the recording made for a source node's results, each with the fake tensor that the replay gave.
Results = list[tuple[Proxy, Any]]


class Specialized(BaseException):
    """Raised when a source node needs the value of a volatile symbol, so that lowering has to start again.

    It is not an Exception, so that no handler in torch catches it.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.node = node


class Replay:
    """Replays the source nodes of one fragment under a Tracer, so that ATen nodes come to define their proxies."""

    def __init__(self, tracer: Tracer, numbers: Numbers, escaping_views: Collection[Node]) -> None:
        self.tracer, self.numbers = tracer, numbers
        self.fakes: dict[Value, torch.Tensor] = {}  # for each proxy of the source trace
        # Tracing a backward pass fills these two, for the autograd.Functions whose backward it runs.
        self.backward_guards: list[Callable[[], Any]] = []
        self.backward_traces: dict[Any, Trace] = {}
        self.spent: set[Any] = set()  # the steps of autograd whose saved tensors a backward in the trace has freed
        self.inputs: list[torch.Tensor] = []  # the fake tensors for the inputs of the fragment
        self.leaves: set[int] = set()  # the ids of the fake inputs that stand for leaves
        self._escaping_views = escaping_views  # these run again after the fragment, and define their proxies there
        self._nodes: list[Node] = []
        self._sequence_numbers: list[int] = []  # for each of `_nodes`, the number of its first autograd node
        self._cast_lifetime: int | None = None

    def run(self, nodes: list[Node]) -> None:
        """Replay source nodes in order. Raise Unlowerable or Specialized with the first node that fails."""
        progress = Progress("lowering", len(nodes))
        for done, node in enumerate(nodes):
            progress(done)
            start = len(self.tracer.nodes)
            self._sequence_numbers.append(_torch.next_sequence_number())
            self._nodes.append(node)
            try:
                self._lower(node)
            except Unlowerable as error:
                error.node = node
                raise
            except Exception as error:
                raise Unlowerable(_reason(error), node) from error
            for lowered in self.tracer.nodes[start:]:
                lowered.checkpointed = None if _is_saved_by_policy(lowered, node.checkpointed) else node.checkpointed
            # An op that returns a list would gain nothing from being opaque: the trace fixes the length of the list.
            if self.tracer.symbols.collect_guards(node.location) and not traits.has(node, Trait.SPLITS):
                raise Specialized(node)

    def node_being_differentiated(self) -> Node | None:
        """Return the source node whose derivative the autograd engine is running, if it is running one."""
        if not (current := _torch.current_autograd_node()):
            return None
        return self._nodes[bisect.bisect_right(self._sequence_numbers, autograd.sequence_number(current)) - 1]

    def infer_layouts(self, node: Node) -> dict[Proxy, Layout]:
        """Return symbolic layouts for the results of an opaque node, as far as running it on fake tensors tells."""
        assert node.mode
        self.fakes = {value: self.tracer.placeholder(value) for value in node.inputs if isinstance(value, Proxy)}
        found = {}
        with contextlib.suppress(Exception), self.tracer.active():
            pairs = _pair_results(node.result, self._call(replace(node, mode=node.mode._replace(grad=False))))
            for recorded, fake in _with_members([pair for pair in pairs if isinstance(pair[0], Proxy)]):
                shape, strides, _ = self.tracer.geometry(fake)
                if hints(shape) == hints(recorded.shape):
                    found[recorded] = shape, symbolic_strides(shape, hints(recorded.strides), strides)
        self.tracer.symbols.collect_guards(node.location)
        return found

    def _lower(self, node: Node) -> None:
        """Replay one source node, and replay it again with corrected strides if its fake kernels give wrong ones."""
        tracer = self.tracer
        if node.op.kind is Kind.NUMBER:
            self.numbers.evaluate(node, tracer.placeholder)
            return
        start, first_fake = len(tracer.nodes), len(tracer.fakes)
        tracer.has_dtensors |= bool(node.observed and node.observed.communicates)
        results = self.results_of(node)
        corrections = self._compare(node, results, start)
        if corrections:
            if not self.can_run_twice(node, start):
                raise Unlowerable(WRONG_STRIDES)
            del tracer.nodes[start:]
            tracer.corrections = corrections
            results = self.results_of(node)
            tracer.corrections = {}
            if self._compare(node, results, start):
                raise Unlowerable(WRONG_STRIDES)
        self.fakes.update(results)
        if self.numbers.dynamic_values:
            self.take_symbolic_layouts(results)
        if node in self._escaping_views:
            return
        plain = [(recorded, fake) for recorded, fake in results if not recorded.wrapping]
        self._define_source_proxies(node, plain, start, first_fake)
        # A copy or a view may have given its layout to a gradient, or to the result of a transform.
        if not (corrections or gradients.is_backward(node) or isinstance(node.op.fn, TransformCall)):
            _confirm_layouts(tracer.nodes[start:], {recorded.storage for recorded, _ in plain}, bool(tracer.symbols))

    def can_run_twice(self, node: Node, start: int) -> bool:
        """Return whether a source node can be replayed again. The ATen nodes of its first replay begin at `start`.

        A body, a cast that autocast has cached, and a write would each leave state that a second replay sees.
        """
        caches_casts = node.mode is not None and node.mode.casts is not None
        lowered = self.tracer.nodes[start:]
        written = storages_of(proxy for step in lowered for proxy in step.writes)
        is_temporary = written.isdisjoint(storages_of(free_values(lowered)))
        return is_temporary and not (node.op.bodies or gradients.is_backward(node) or caches_casts)

    # Calling a source node

    def results_of(self, node: Node) -> Results:
        """Call a source node and return its tensor results, with all that they wrap. Its numbers go to `numbers`."""
        wrappers = [self.fakes[value] for value in node.inputs if isinstance(value, Proxy) and value.wrapping]
        before = [*map(wrapping.state, wrappers)]
        with self._counting_writes(node):
            pairs = _pair_results(node.result, self._call(node))
        if before != [*map(wrapping.state, wrappers)]:
            raise Unlowerable("it changes a wrapper in place")
        numbers = {value: self.tracer.symbols.from_torch(got) for value, got in pairs if not isinstance(value, Proxy)}
        self.numbers.values.update(numbers)
        return _with_members([(value, fake) for value, fake in pairs if isinstance(value, Proxy)])

    @contextlib.contextmanager
    def _counting_writes(self, node: Node) -> Iterator[None]:
        """Bump the version of each argument whose version rose in eager, unless the block bumps it.

        Views learn of a write from the version, and some fake kernels, such as the `_foreach_` ones, leave it alone.
        """
        version_bumped = node.observed.version_bumped if node.observed else ()
        fakes = [transforms.unwrapped(self.fakes[proxy]) for proxy in version_bumped if proxy in self.fakes]
        before = [*map(_torch.version, fakes)]
        yield
        _torch.bump_versions([fake for fake, version in zip(fakes, before) if _torch.version(fake) == version])

    def _call(self, node: Node) -> Any:
        """Call a source node's function on fake tensors, in the mode that the node was recorded in."""
        assert node.mode
        mode, fn = node.mode, node.op.fn
        args, kwargs = map_leaves(self._to_fake, (node.args, node.kwargs))
        self.tracer.locate = lambda: node.location
        caches_casts = mode.casts is not None
        if caches_casts and mode.casts != self._cast_lifetime:
            self._cast_lifetime = mode.casts
            torch.clear_autocast_cache()
        grad = mode.grad and not mode.inference
        with modes.mode(grad=grad, autocast=mode.autocast, cache=caches_casts, attention=mode.attention):
            if isinstance(fn, FunctionCall):
                body = fn.forward
                return fn.apply_to_fakes(lambda *_: self._lower_body(body), args, self._note_backward)
            if isinstance(fn, TransformCall):
                return self._transform(node, fn)
            if isinstance(fn, FlexAttention):
                return lower_attention(self.tracer, fn, *args)
            if gradients.is_backward(node):
                return self._backward(node, *args)
            if fn is torch.autograd.grad:
                return self._autograd_grad(*args, **kwargs)
            if traits.name(fn) == "one_hot" and not self.tracer.in_transform:
                return eager_paths.one_hot(*args, **kwargs)
            if eager_paths.looks_at_values(fn, args, kwargs):
                raise Unlowerable("it looks at the values of an argument")
            if self.tracer.symbols:
                fn = KEEPING_SYMBOLS.get(fn, fn)
            return fn(*args, **kwargs)

    def _transform(self, node: Node, call: TransformCall) -> list[Any]:
        """Replay the steps of a `torch.func` transform, and return its outputs."""
        if node.op.kind is Kind.OPAQUE:  # it is in the forward of an autograd.Function
            raise Unlowerable(node.note)
        self.tracer.has_derivatives = True
        TransformSteps(self, call).run()
        return [self._with_recorded_strides(self._to_fake(value), value) for value in call.body.outputs]

    def _with_recorded_strides(self, fake: Any, recorded: Value) -> Any:
        """Return a view of a fake tensor with the recorded strides, which may differ only where a size is 1."""
        if not isinstance(recorded, Proxy):
            return fake
        shape, strides, _ = self.tracer.geometry(fake)
        if hints(strides) == hints(recorded.strides):
            return fake
        wanted = symbolic_strides(shape, hints(recorded.strides), strides)
        return fake.as_strided(fake.shape, map_leaves(self.tracer.symbols.to_torch, wanted))

    def _autograd_grad(self, roots: Any, targets: Any, seeds: Any, *, retain_graph: bool, **options: Any) -> Any:
        """Do what `torch.autograd.grad` does. The fake graph is always kept, so that the node can be replayed again."""
        if all(map(transforms.is_wrapped, targets)):  # their whole history is in the transform
            return torch.autograd.grad(roots, targets, seeds, retain_graph=True, **options)
        if self.tracer.in_transform or not self._has_all_paths(roots, targets):
            raise Unlowerable("a part of its forward could not be compiled with it", layout_known=True)
        backward, self.tracer.has_derivatives = BackwardPass(self), True
        try:
            found = backward.run(roots, seeds, targets, **options)
        except Stopped as error:
            raise Unlowerable(f"it cannot be traced: {error}") from error
        if backward.specializing:
            raise Specialized(backward.specializing[0])
        if not retain_graph:
            self.spent.update(step for step in backward.ran if autograd.saves_tensors(step))
        return found

    def _has_all_paths(self, roots: Any, targets: Any) -> bool:
        """Return whether each path from the roots to a target lies in the fragment.

        An input with a history of its own may have been computed from another input, but not from a later result.
        """
        steps = autograd.steps_behind(roots)
        reached = {id(step.variable) for step in steps if autograd.is_accumulator(step)}
        with_history = (reached - self.leaves) | {id(fake) for fake in self.inputs if fake.grad_fn in steps}
        older = {*map(id, targets)} & {*map(id, self.inputs)}
        return all(with_history <= {target} for target in older)

    def _backward(self, node: Node, roots: Any, seeds: Any, leaves: Any, retain_graph: bool) -> gradients.Gradients:
        """Do what `gradients.gradients` does, with the ops of the backward between two markers."""
        tracer, backward = self.tracer, BackwardPass(self)
        reached = (step.variable for step in autograd.steps_behind(roots) if autograd.is_accumulator(step))
        if not self.leaves.issuperset(map(id, reached)):
            raise Unlowerable("a part of its forward could not be compiled with it")
        older = {*tracer.storages.values()}
        tracer.nodes.append(Node(gradients.BEGINS, (), location=node.location))
        try:
            found = backward.run(roots, seeds, leaves)
        except Stopped as error:
            raise Unlowerable(f"it cannot be traced: {error}") from error
        if backward.specializing:
            raise Specialized(backward.specializing[0])
        if [each is None for each in found] != [proxy is None for proxy in node.result]:
            raise Unlowerable("it reaches other leaves on fake tensors")
        settled = gradients.settled(leaves, found, lambda each: tracer.proxy_of(each).storage in older)
        results = [*map(self._with_recorded_strides, settled, node.result)]
        tracer.nodes.append(Node(gradients.ENDS, (), location=node.location))
        if not retain_graph:
            self.spent.update(step for step in backward.ran if autograd.saves_tensors(step))
        return tuple(results)

    def _to_fake(self, leaf: Any) -> Any:
        """Return the fake tensor, symbolic number or constant for one argument of a source node."""
        if isinstance(leaf, Proxy):
            return self.fakes[leaf]
        if type(leaf) is Value and type(leaf := self.numbers.resolve(leaf)) is Value:
            raise Unlowerable("it takes an object that is only known at run time")
        return self.tracer.symbols.to_torch(leaf)

    def _lower_body(self, body: Trace) -> list[torch.Tensor]:
        """Replay the forward of an autograd.Function, and return its outputs."""
        for node in body.nodes:
            self._lower(node)
        return [self._to_fake(value) for value in body.outputs]

    def _note_backward(self, call: FunctionCall, trace: Trace, guard: Callable[[], Any]) -> None:
        self.backward_traces.setdefault(call, trace)
        self.backward_guards.append(guard)

    # Comparing its results with the recording

    def _compare(self, node: Node, results: Results, start: int) -> StrideCorrections:
        """Return the strides to force on the ATen nodes from `start` on, so that the results match the recording.

        Raise Unlowerable if a result differs from the recording in anything but its strides.
        """
        corrections = {}
        argument_storages = storages_of(node.inputs)
        for recorded, fake in results:
            if recorded in node.outputs:
                self._check_history(node, recorded, fake, argument_storages)
            if recorded.wrapping:
                if map_leaves(hint, self.tracer.geometry(fake)[:2]) != map_leaves(hint, recorded.layout):
                    raise Unlowerable("its fake kernel lays out a wrapper differently")
                continue
            traced = self.tracer.proxy_of(fake)
            _check_all_but_strides(recorded, traced, argument_storages)
            if hints(traced.strides) != hints(recorded.strides):
                corrections[self.result_to_correct(recorded, traced, start)] = hints(recorded.strides)
        return corrections

    def result_to_correct(self, recorded: Proxy, traced: Proxy, start: int) -> tuple[int, int]:
        """Return the index of the ATen node that defines `traced`, and the position of `traced` among its results."""
        nodes = self.tracer.nodes
        index = next((i for i in range(start, len(nodes)) if traced in nodes[i].outputs), None)
        if index is None:
            raise Unlowerable(WRONG_STRIDES)
        # A view can be given other strides only if they address the same elements.
        is_alias = any(value.storage is traced.storage for value in nodes[index].inputs)
        if is_alias and not layout.equivalent(hints(recorded.shape), hints(recorded.strides), hints(traced.strides)):
            raise Unlowerable(WRONG_STRIDES)
        return index, nodes[index].outputs.index(traced)

    def _check_history(self, node: Node, recorded: Proxy, fake: torch.Tensor, argument_storages: set[Storage]) -> None:
        """Raise unless autograd treats a fake result as it treated the recorded one, and a fragment can return it."""
        assert node.observed
        if any(fake is self.fakes.get(value) for value in node.inputs):
            raise Unlowerable("its fake kernel returns its argument")
        if not node.op.bodies and fake.requires_grad != (recorded in node.observed.tracked_results):
            raise Unlowerable("it tracks gradients differently on fake tensors")
        if fake.requires_grad and fake.is_leaf and recorded.storage not in argument_storages:
            raise Unlowerable("it makes a leaf", layout_known=True)

    # Joining the ATen nodes to the source trace

    def take_symbolic_layouts(self, results: Results) -> None:
        """Give each recorded proxy the symbolic layout of its fake tensor."""
        for recorded, fake in results:
            shape, strides, offset = self.tracer.geometry(fake)
            if recorded not in self.numbers.dynamic_values and (shape, strides) != recorded.layout:
                raise Unlowerable("its sizes vary, though the recording took them for constants")
            recorded.shape, recorded.strides = shape, strides
            if recorded.numel != 0:
                recorded.offset = offset

    def _define_source_proxies(self, node: Node, results: Results, start: int, first_fake: int) -> None:
        """Make the ATen nodes from `start` on define the source node's own proxies, in place of the tracer's.

        If no such node defines a result, or two results are the same tensor, a `detach` node is added to define it.
        """
        tracer = self.tracer
        defined = {out for lowered in tracer.nodes[start:] for out in lowered.outputs}
        renaming = Renaming()
        aliases = []
        for recorded, fake in results:
            traced = tracer.proxy_of(fake)
            if traced in defined and traced not in renaming.values:
                renaming.add(traced, recorded)
            else:
                aliases.append((recorded, fake))
        tracer.rename(start, first_fake, renaming)
        detach = library_op(aten.detach.default)
        for recorded, fake in aliases:
            tracer.nodes.append(Node(detach, (tracer.proxy_of(fake),), {}, recorded, (), node.location))
            tracer.bind(fake, recorded)


def _is_saved_by_policy(node: Node, region: Checkpoint | None) -> bool:
    """Return whether a selective checkpoint saves the results of an ATen node. Its policy is shown meta tensors."""
    if region is None or region.saves is None or not traits.has(node, Trait.ATEN):
        return False

    def on_meta(leaf: Any) -> Any:
        return (
            torch.empty(hints(leaf.shape), dtype=leaf.dtype, device="meta") if isinstance(leaf, Proxy) else hint(leaf)
        )

    with _torch.without_modes(), contextlib.suppress(Exception):
        args, kwargs = map_leaves(on_meta, (node.args, node.kwargs))
        return region.saves(node.op.fn, *args, **kwargs)
    return False


def _reason(error: Exception) -> str:
    """Return what `explain` says of a node that raised `error` on fake tensors."""
    if symbolic.has_value_dependent_sizes(error):
        return "the sizes of its results depend on values"
    if symbolic.reads_a_value(error):
        return "it reads a tensor's value"
    return f"{type(error).__name__}: {error}"


def _pair_results(pattern: Any, result: Any) -> list[tuple[Any, Any]]:
    """Pair each value in `pattern`, which is a node's `result`, with the object in that place of what a call gave."""
    if isinstance(pattern, tuple):
        if not isinstance(result, (tuple, list)) or len(pattern) != len(result):
            raise Unlowerable("its fake kernel returns something else")
        return [pair for part, item in zip(pattern, result) for pair in _pair_results(part, item)]
    return [] if pattern is None else [(pattern, result)]


def _with_members(results: Results) -> Results:
    """Return the results, with each wrapper subclass followed by the tensors that it wraps."""
    families = [pair_members(recorded, fake) for recorded, fake in results]
    if None in families:
        raise Unlowerable("it wraps its results differently on fake tensors")
    return [pair for family in families for pair in family or ()]


def _check_all_but_strides(recorded: Proxy, traced: Any, argument_storages: set[Storage]) -> None:
    """Raise unless a traced result has the dtype, device, shape, aliasing and offset of the recorded one."""

    def metadata(proxy: Proxy) -> tuple[Any, ...]:
        return proxy.dtype, proxy.device, hints(proxy.shape), proxy.lazy

    if not isinstance(traced, Proxy) or metadata(traced) != metadata(recorded):
        raise Unlowerable("its fake kernel gives another dtype or shape")
    aliases_argument = recorded.storage in argument_storages or traced.storage in argument_storages
    other_offset = hint(traced.offset) != hint(recorded.offset) and recorded.numel != 0
    if (aliases_argument and traced.storage is not recorded.storage) or other_offset:
        raise Unlowerable("its fake kernel aliases differently")


def _confirm_layouts(lowered: list[Node], observed: set[Storage], has_symbols: bool) -> None:
    """Mark the results of ATen nodes whose layouts need no check at run time, since eager and the fake kernel agreed.

    With symbolic sizes that holds only for pointwise ops, because a library may choose another layout for other sizes.
    """
    for node in lowered:
        is_symbolic = has_symbols and not traits.has(node, Trait.POINTWISE) and symbols_in([node])
        if traits.has(node, Trait.ATEN) and not is_symbolic:
            node.confirmed = frozenset(out.name for out in node.outputs if out.storage in observed)
