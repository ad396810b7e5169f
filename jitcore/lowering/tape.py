"""Derives a fragment's backward traces, by running PyTorch's autograd on the fake tensors of its forward.

A *cotangent* is the gradient that arrives for an output. A *residual* is a value of the forward that the backward
reads. `engine.py` says what a *step* is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from jitcore._torch import autograd
from jitcore.fake_tracing.tracer import Unlowerable
from jitcore.frontend import Stopped
from jitcore.ir import layout, modes
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Formula
from jitcore.ir.trace import Trace, free_values
from jitcore.ir.values import Proxy, plain_of
from jitcore.lowering.engine import BackwardPass
from jitcore.lowering.replay import Replay, Specialized
from jitcore.lowering.wrappers import TensorSpec

# What a backward is compiled for. Each differentiable output has an entry: the strides of its cotangent, a TensorSpec
# if the cotangent is a wrapper subclass, or None if the output has no cotangent.
Cotangents = tuple[Shape | TensorSpec | None, ...]
Wanted = tuple[int, ...] | None  # the indices of the inputs whose gradients a backward computes, or None for all


@dataclass
class Derivative:
    """The backward of a fragment for one pattern of cotangents, as ATen ops."""

    trace: Trace  # takes the residuals and then the cotangents, and returns the plain tensors of `gradients`
    residuals: tuple[Proxy, ...]
    guards: list[Callable[[], Any]]  # each returns None while an autograd.Function's backward would still do the same
    gradients: tuple[Any, ...]  # for each differentiable input, a proxy, which may be a wrapper, or None
    conditions: list[Formula] = field(default_factory=list)  # what it assumes of symbols, beyond the call's guards


class GradientTape:
    """The autograd graph of a fragment on fake tensors, from which a backward can be traced for any cotangents.

    `inputs` and `outputs` are the fragment's differentiable ones. `derivative` is the backward for the
    `likely_cotangents`, and `arrival` holds the indices of the inputs in the order in which eager finishes their
    gradients.

    For each output, `parent_outputs` holds the indices of the outputs that it was computed from without passing through
    another, and `saving_steps` is a mask with a bit for each step behind it that reads residuals. For each input,
    `reaching_outputs` is a mask of the outputs that depend on it, and `leading_steps` one of such steps before it.
    """

    def __init__(self, replay: Replay, inputs: Sequence[Proxy], outputs: Sequence[Proxy]) -> None:
        self.replay = replay
        self.outputs = tuple(outputs)
        # The indices of the outputs that are views of an intermediate in eager.
        self.views = dict.fromkeys(
            n for n, output in enumerate(outputs) if not output.wrapping and autograd.is_view(replay.fakes[output])
        )
        # An edge to an input that no output depends on would run that input's own backward, which eager does not.
        graph = autograd.steps_behind([replay.fakes[output] for output in outputs])
        reached = {*graph, *(id(step.variable) for step in graph if hasattr(step, "variable"))}
        self.inputs = tuple(p for p in inputs if (replay.fakes[p].grad_fn or id(replay.fakes[p])) in reached)
        self._saving_steps: set[int] = set()
        self.arrival: list[int] = []
        self.likely_cotangents, self.derivative = self._likely_derivative(graph)
        self._relate(graph)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the fake tensors and the `derivative`. A tape that is loaded cannot trace any backward."""
        return {name: value for name, value in vars(self).items() if name not in ("replay", "derivative")}

    @property
    def default_cotangents(self) -> Cotangents:
        """A cotangent for each output, laid out as `torch.empty_like` of the output would be."""
        specs = map(_dense_spec, self.outputs)
        return tuple(spec if spec.wrapping else spec.strides for spec in specs)

    @property
    def cotangents(self) -> tuple[Proxy, ...]:
        """The inputs of `derivative.trace` that are cotangents."""
        return self.derivative.trace.inputs[len(self.derivative.residuals) :]

    def _likely_derivative(self, graph: list[Any]) -> tuple[Cotangents, Derivative]:
        """Return the cotangents that a backward pass most likely brings, and the backward for them.

        If a scalar was computed from all the other outputs, as a loss is from logits, only that gets a cotangent. Its
        backward runs every step, and so reads all the residuals that any other would.
        """
        default, fakes = self.default_cotangents, [self.replay.fakes[output] for output in self.outputs]
        edges = {edge for step in graph for edge in step.next_functions}
        last = [n for n, fake in enumerate(fakes) if (fake.grad_fn, fake.output_nr) not in edges]
        if len(fakes) > 1 and len(last) == 1 and not fakes[last[0]].ndim:
            likely, reached = tuple(entry if n in last else None for n, entry in enumerate(default)), list[bool]()
            with ExitStack() as hooks:
                for fake in fakes:
                    hooks.enter_context(fake.register_hook(lambda grad: reached.append(grad is not None)))
                derivative = self._differentiate(likely, None, can_restart=True)
            if sum(reached) == len(fakes):  # an autograd.Function may have passed None to an output
                return likely, derivative
        return default, self._differentiate(default, None, can_restart=True)

    def differentiate(self, layouts: Cotangents, wanted: Wanted) -> Derivative:
        """Return the backward for other cotangents than the likely ones, or for only the `wanted` inputs.

        The call's guards are final by now, so whatever this backward assumes of sizes goes into its `conditions`.
        """
        symbols = self.replay.tracer.symbols
        derivative = self._differentiate(layouts, wanted, can_restart=False)
        symbols.collect_guards(None)
        derivative.conditions = [condition for condition, _ in symbols.guards.values()]
        return derivative

    def _differentiate(self, layouts: Cotangents, wanted: Wanted, *, can_restart: bool) -> Derivative:
        """Trace one backward pass. With `can_restart`, raise Specialized if it specializes a volatile symbol."""
        names = self.replay.tracer.names
        seeds = {
            output: _spec_for(output, entry).proxy(names, f"grad_{output.name}")
            for output, entry in zip(self.outputs, layouts)
            if entry is not None
        }
        backward, guards = BackwardPass(self.replay), list[Callable[[], Any]]()
        indices = range(len(self.inputs)) if wanted is None else wanted
        found = dict(zip(indices, self._trace(backward, seeds, [self.inputs[index] for index in indices], guards)))
        gradients = tuple(map(found.get, range(len(self.inputs))))
        self.arrival = self.arrival or [*dict.fromkeys((*backward.arrival, *indices))]
        if can_restart and backward.specializing:
            raise Specialized(backward.specializing[0])
        nodes, cotangents, outputs = self.replay.tracer.nodes, plain_of(seeds.values()), plain_of(gradients)
        residuals = tuple(value for value in free_values(nodes, outputs) if value not in cotangents)
        saved = set(residuals)
        self._saving_steps.update(
            step for step, node in zip(backward.steps, nodes) if not saved.isdisjoint(node.inputs)
        )
        trace = Trace("backward", (*residuals, *cotangents), nodes, outputs, names, "lower", boxed=True)
        if trace.written() & {value.storage for value in trace.inputs}:
            raise Unlowerable("a backward writes to a saved tensor or a cotangent", layout_known=True)
        return Derivative(trace, residuals, guards, gradients)

    def _trace(
        self, backward: BackwardPass, seeds: dict[Proxy, Proxy], inputs: list[Proxy], guards: list[Any]
    ) -> list[Any]:
        """Return a proxy or None for the gradient of each input. `seeds` maps outputs to their cotangents.

        The tracer is left with the nodes of this backward, and `guards` with those of its autograd.Functions.
        """
        replay, tracer = self.replay, self.replay.tracer
        roots, cotangents = [replay.fakes[output] for output in seeds], [*map(tracer.placeholder, seeds.values())]
        tracer.nodes, replay.backward_guards = [], guards
        try:
            with tracer.active(), modes.mode(inference=False, autocast=()):
                found = backward.run(roots, cotangents, [replay.fakes[p] for p in inputs])
                if any(each in tracer.zero_tangents for each in found):
                    raise Unlowerable("it gives a gradient without memory")
                return [*map(tracer.proxy_of, found)]
        except (Exception, Stopped) as error:
            raise Unlowerable(f"its backward cannot be traced: {error}", backward.current, layout_known=True) from error

    def _relate(self, graph: list[Any]) -> None:
        """Find how the outputs, the steps and the inputs depend on each other, by passing bit masks along the graph."""
        fakes = [self.replay.fakes[output] for output in self.outputs]
        output_bits = {(fake.grad_fn, fake.output_nr): 1 << index for index, fake in enumerate(fakes)}
        bits = {number: 1 << bit for bit, number in enumerate(self._saving_steps)}
        own = {step: 0 if hasattr(step, "variable") else bits.get(autograd.sequence_number(step), 0) for step in graph}
        edges = {step: [edge for edge in step.next_functions if edge[0] is not None] for step in graph}
        parents, behind = dict.fromkeys(graph, 0), dict(own)
        for step in graph:
            for edge in edges[step]:
                parents[step] |= output_bits.get(edge) or parents[edge[0]]
                behind[step] |= behind[edge[0]]
        reaching, leading = dict.fromkeys(graph, 0), dict.fromkeys(graph, 0)
        for (step, _), bit in output_bits.items():
            reaching[step] |= bit
        for step in reversed(graph):
            for parent, _ in edges[step]:
                reaching[parent] |= reaching[step]
                leading[parent] |= leading[step] | own[step]
        places = {step: place for place, step in enumerate(graph)}
        self.output_order = sorted(range(len(fakes)), key=lambda index: places[fakes[index].grad_fn])  # parents first
        self.parent_outputs = [_set_bits(parents[fake.grad_fn]) for fake in fakes]
        self.saving_steps = [behind[fake.grad_fn] for fake in fakes]
        ends = self._input_steps(graph)
        self.reaching_outputs, self.leading_steps = [reaching[end] for end in ends], [leading[end] for end in ends]

    def _input_steps(self, graph: list[Any]) -> list[Any]:
        """Return the step that takes the gradient of each input."""
        of_leaf = {id(step.variable): step for step in graph if hasattr(step, "variable")}
        return [fake.grad_fn or of_leaf[id(fake)] for fake in map(self.replay.fakes.__getitem__, self.inputs)]


def _set_bits(mask: int) -> tuple[int, ...]:
    return tuple(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def _dense_spec(proxy: Proxy) -> TensorSpec:
    """Describe a dense tensor with a proxy's sizes and order of strides. A pending collective's result is plain."""
    if proxy.wrapping and proxy.wrapping.pending:
        return _dense_spec(proxy.inner[0])
    strides, inner = layout.preserved_strides(*proxy.layout), tuple(map(_dense_spec, proxy.inner))
    return TensorSpec(proxy.dtype, proxy.device, proxy.shape, strides, proxy.wrapping, inner)


def _spec_for(output: Proxy, entry: Shape | TensorSpec) -> TensorSpec:
    """Describe the cotangent of an output in full, from its entry in `Cotangents`."""
    return entry if isinstance(entry, TensorSpec) else TensorSpec(output.dtype, output.device, output.shape, entry)
