"""Lowers `flex_attention` to one node for each direction, and traces its two functions for the kernels' sake."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jitcore import _torch
from jitcore.fake_tracing.tracer import Tracer, Unlowerable
from jitcore.ir import layout, modes
from jitcore.ir.attention import FlexAttention, PointFunction
from jitcore.ir.attention.chunks import Attention, Inputs, strides_like
from jitcore.ir.attention.functions import POSITIONS, Operands
from jitcore.ir.attention.lowered import LOOKUP, Backward, Formulas, Forward, Step
from jitcore.ir.attention.source import differentiably
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values
from jitcore.ir.values import Proxy, Value, leaves, map_leaves, values_in

_INDEX_DTYPES = (torch.int32, torch.int64)


def lower_attention(tracer: Tracer, call: FlexAttention, *args: Any) -> tuple[Tensor, ...]:
    """Do on fake tensors what `call(*args)` does."""
    inputs = call.inputs(*args)
    if not call.is_ordinary(inputs):
        raise Unlowerable("its tensors are empty, or are not plain")
    with modes.mode(autocast=()):
        return differentiably(_Recording(tracer, call.attention, inputs), inputs)


def _new_fake(
    tracer: Tracer, name: str, dtype: torch.dtype, device: Any, shape: Shape = (), strides: Any = None
) -> Any:
    """Return a fake tensor whose proxy no node defines yet."""
    proxy = Proxy(tracer.names.fresh(name), dtype, device, shape, strides or layout.contiguous_strides(shape))
    with _torch.without_modes():
        return tracer.placeholder(proxy)


class _Lookups(TorchFunctionMode):
    """A mode that gives a body its operands, and records each read of one element of them as a LOOKUP node.

    A lookup with too few indices gives a tensor that nothing defines, and that is only good for further lookups.
    """

    def __init__(self, tracer: Tracer, operands: Operands) -> None:
        super().__init__()
        self._tracer = tracer
        self._paths: dict[int, tuple[Any, ...]] = {}  # by the id of a fake tensor: its operand, and the indices so far
        self._tracked: set[Value] = set()
        self.elements: list[Tensor] = []  # the results of lookups that require grad
        self.formals: list[Value] = []
        self.arguments = [*map(self._argument, operands)]

    def _argument(self, operand: Any) -> Any:
        tracer = self._tracer
        if not isinstance(operand, Tensor):
            self.formals.append(Value(tracer.names.fresh("number")))
            return operand
        self.formals.append(formal := replace(tracer.proxy_of(operand), name=tracer.names.fresh("operand")))
        self._tracked.update([formal] if operand.requires_grad else [])
        return self._looked_up(formal)

    def _looked_up(self, operand: Proxy, *indices: Any) -> Tensor:
        tracer = self._tracer
        fake = _new_fake(tracer, "", operand.dtype, operand.device, operand.shape[len(indices) :])
        if len(indices) < operand.ndim:
            self._paths[id(fake)] = operand, *indices
            return fake
        tracer.nodes.append(Node(LOOKUP, (operand, *indices), {}, tracer.proxy_of(fake), location=tracer.locate()))
        if operand in self._tracked:
            self.elements.append(fake.requires_grad_())
        return fake

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__ or not all(
            isinstance(i, (Tensor, int, torch.SymInt)) for i in leaves(args[1])
        ):
            return func(*args, **kwargs or {})
        source, device = args[0], args[0].device
        indices = [
            i if isinstance(i, Tensor) else torch.full((), i, dtype=torch.int64, device=device) for i in leaves(args[1])
        ]
        if id(source) in self._paths and all(not i.ndim and i.dtype in _INDEX_DTYPES for i in indices):
            return self._looked_up(*self._paths[id(source)], *map(self._tracer.proxy_of, indices))
        return torch.ops.aten.index(source, indices)


class _Recording:
    """The implementation of attention that appends nodes to a tracer."""

    def __init__(self, tracer: Tracer, attention: Attention, inputs: Inputs) -> None:
        self._tracer, self._attention, self._device = tracer, attention, inputs.query.device
        self._wanted = [tensor.requires_grad for tensor in inputs[:3]]
        wide = torch.promote_types(inputs.query.dtype, torch.float32)
        differentiable = (*inputs[:3], *inputs.score_operands)
        has_backward = torch.is_grad_enabled() and any(
            isinstance(t, Tensor) and t.requires_grad for t in differentiable
        )
        self._mask, _ = self._formula(attention.mask, inputs.mask_operands, None)
        self._score, dtype = self._formula(attention.score, inputs.score_operands, wide)
        self._statistics = dtype if dtype.is_floating_point else wide
        self._derivative = None
        if has_backward and self._score and dtype is wide:
            self._derivative, _ = self._formula(attention.score, inputs.score_operands, wide, differentiates=True)

    # The functions

    @contextmanager
    def _apart(self) -> Iterator[list[Node]]:
        """Collect the nodes of the block in a list of their own, and give them all the location of the call."""
        tracer, location = self._tracer, self._tracer.locate()
        before = tracer.nodes, tracer.locate, tracer.in_backward
        tracer.nodes, tracer.locate = [], lambda: location
        try:
            yield tracer.nodes
        finally:
            tracer.nodes, tracer.locate, tracer.in_backward = before

    def _formula(
        self, function: PointFunction, operands: Operands, dtype: torch.dtype | None, *, differentiates: bool = False
    ) -> tuple[Trace | None, torch.dtype]:
        """Return a function's formula if it has one, and the dtype of its result. `dtype` is that of its score."""
        tracer, device = self._tracer, self._device
        with self._apart() as nodes, torch.set_grad_enabled(differentiates):
            point = [_new_fake(tracer, name, torch.int64, device) for name in POSITIONS]
            if dtype:
                point.insert(0, _new_fake(tracer, "score", dtype, device).requires_grad_())
            lookups = _Lookups(tracer, operands)
            # A function may write to its arguments.
            copies = [t.clone() for t in point] if function.body.written() else point
            with lookups:
                (result,) = function.at_point(*copies, *lookups.arguments)
            results = [result.to(dtype) if dtype and not result.is_floating_point() else result]
            if differentiates:
                if not result.requires_grad:
                    return None, result.dtype
                point.append(_new_fake(tracer, "grad", result.dtype, device))
                results += self._gradients(result, point[-1], point[0], lookups.elements)
        name = tracer.names.fresh(function.body.name)
        inputs = (*map(tracer.proxy_of, point), *lookups.formals)
        numbers = {repr(tracer.proxy_of(n)): f for n, f in zip(operands, lookups.formals) if type(f) is Value}
        trace = Trace(name, inputs, nodes, tuple(map(tracer.proxy_of, results)), tracer.names, "lower")
        return _closed(trace, numbers), result.dtype

    def _gradients(self, result: Tensor, grad: Tensor, score: Tensor, elements: list[Tensor]) -> list[Tensor]:
        """Return the gradient of the score, and then each element that has a gradient, followed by that."""
        self._tracer.in_backward = True
        with torch.autograd.set_multithreading_enabled(False):
            of_score, *others = torch.autograd.grad(result, [score, *elements], grad, allow_unused=True)
        pairs = ((element, found.to(score.dtype)) for element, found in zip(elements, others) if found is not None)
        return [torch.zeros_like(score) if of_score is None else of_score, *(t for pair in pairs for t in pair)]

    # The nodes

    def _like(self, name: str, shape: Sequence[Any], like: Tensor) -> Tensor:
        """Return a result that is laid out after an argument. Ordering symbolic strides guards their order."""
        in_symbols: Callable[[Any], Shape] = lambda sizes: tuple(map(self._tracer.symbols.from_torch, sizes))  # noqa: E731
        sizes, strides = in_symbols(shape), in_symbols(strides_like(shape, like.stride()))
        return _new_fake(self._tracer, name, like.dtype, self._device, sizes, strides)

    def _append(self, kind: type[Step], score: Trace | None, args: Any, results: Any, written: Any = ()) -> None:
        tracer = self._tracer
        formulas = Formulas(score, self._mask) if score and self._mask else None
        name = tracer.names.fresh("flex_attention" if kind is Forward else "flex_attention_backward")
        step: Any = kind(self._attention, formulas)
        op = Op(name, step, Kind.LIBRARY, bodies=formulas or (self._attention.score.body, self._attention.mask.body))
        args, results, written = map_leaves(tracer.proxy_of, (args, results, written))
        tracer.nodes.append(Node(op, args, {}, results, values_in(written), tracer.locate(), unverified=True))

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        rows = self._tracer.geometry(inputs.query)[0][:3]
        statistics = (_new_fake(self._tracer, name, self._statistics, self._device, rows) for name in ("lse", "maxima"))
        results = self._like("attended", inputs.result_shape, inputs.query), *statistics
        self._append(Forward, self._score, tuple(inputs), results)
        return results

    def backward(self, inputs: Inputs, outcome: Sequence[Any], sums: Sequence[Tensor | None]) -> Sequence[Any]:
        gradients = tuple(
            self._like(f"grad_{name}", shape, tensor) if is_wanted else None
            for name, shape, tensor, is_wanted in zip(Inputs._fields, inputs.gradient_shapes, inputs[:3], self._wanted)
        )
        self._append(Backward, self._derivative, (*inputs, tuple(outcome), tuple(sums)), gradients, tuple(sums))
        return gradients


def _closed(trace: Trace, numbers: dict[str, Value]) -> Trace | None:
    """Return a trace with its inputs in place of symbolic numbers, or None if it needs more than its inputs.

    Those numbers are simplified once the fragment is lowered, but only where they are arguments of its nodes.
    """

    def formal(leaf: Any) -> Any:
        return numbers.get(repr(leaf)) or Value("unknown") if isinstance(leaf, Expression) else leaf

    nodes = [replace(n, args=map_leaves(formal, n.args), kwargs=map_leaves(formal, n.kwargs)) for n in trace.nodes]
    return replace(trace, nodes=nodes) if set(free_values(nodes, trace.outputs)) <= set(trace.inputs) else None
