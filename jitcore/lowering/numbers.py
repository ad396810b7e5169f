"""What becomes of the numbers and sizes that vary.

Integer arithmetic becomes expressions, and a branch on it a guard. Other arithmetic is hoisted: it runs as soon as its
operands are known, and its result is a new symbol. So no node on numbers is left in the middle of a fragment.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from jitcore.fake_tracing.symbols import Symbols
from jitcore.ir import checks, codegen, layout
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression, Size, Sym, hint, hints
from jitcore.ir.trace import Kind, Location, Node, Op, Trace, Variation
from jitcore.ir.values import Proxy, Value, leaves, map_leaves
from jitcore.lowering.wrappers import unwrapping

_ARITHMETIC = "add sub mul floordiv mod iadd isub imul ifloordiv imod neg pos abs eq ne lt le gt ge truth"
_ON_INTEGERS: dict[Any, Callable[..., Any]] = {
    **{fn: fn for fn in (*(getattr(operator, name) for name in _ARITHMETIC.split()), abs, sum, math.prod)},
    **dict.fromkeys((int, operator.index, math.floor, math.ceil, math.trunc), lambda number: number),
    min: lambda *numbers: functools.reduce(torch.sym_min, numbers),
    max: lambda *numbers: functools.reduce(torch.sym_max, numbers),
    torch.broadcast_shapes: torch.broadcast_shapes,
}
_DIVISIONS = (operator.floordiv, operator.mod, operator.ifloordiv, operator.imod)
_READ_OFF: dict[Any, Callable[..., Any]] = {
    torch.Tensor.size: lambda proxy, dim=None: proxy.shape if dim is None else proxy.shape[dim],
    torch.Tensor.stride: lambda proxy, dim=None: proxy.strides if dim is None else proxy.strides[dim],
    torch.Tensor.numel: operator.attrgetter("numel"),
}
_SIZE, _STRIDE = (Op(codegen.path_to(fn) or "", fn, Kind.NUMBER) for fn in (torch.Tensor.size, torch.Tensor.stride))
_OFTEN = 2  # other values, after which fixing a number has cost a recording for nothing


class Numbers:
    """With `frozen`, only floats are symbols, and every size and integer is checked to be as recorded."""

    def __init__(self, trace: Trace, frozen: bool) -> None:
        self.names, self.varying, self.frozen = trace.names, trace.varying, frozen
        self.symbols = Symbols(trace.names)
        self.values: dict[Value, Any] = {}  # a constant, an expression, or the value of a hoisted node
        self.hoisted: dict[int, list[Node]] = defaultdict(list)  # by stage
        self._stages: dict[Value, int] = {}
        for proxy in (value for value in self.varying if isinstance(value, Proxy)):  # after an earlier attempt
            proxy.shape, proxy.strides, proxy.offset = hints(proxy.shape), hints(proxy.strides), hint(proxy.offset)
        for value in trace.inputs:
            for member in self._open(value, None, checked=False):
                if member in self.varying:
                    self._bind(member, [], None)

    def resolve(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self.values.get(leaf, leaf) if type(leaf) is Value else leaf, tree)

    def _hoist(self, node: Node, stage: int) -> None:
        self.hoisted[stage].append(node)
        self._stages.update(dict.fromkeys(node.outputs, stage))

    # Where symbols come from

    def after_opaque(self, node: Node, inferred: dict[Proxy, Any], checked: bool) -> None:
        """Name what varies of an opaque node's results. `inferred` are the layouts that follow from its arguments."""
        self.symbols.stage += 1
        given = [*leaves(self.resolve((node.args, node.kwargs)))]
        given = [member for leaf in given for member in (leaf.family if isinstance(leaf, Proxy) else [leaf])]
        near = [size for leaf in given for size in (leaf.shape if isinstance(leaf, Proxy) else [leaf])]
        for out in (member for whole in node.outputs for member in self._open(whole, node.location, checked)):
            if out in inferred:
                out.shape, out.strides = inferred[out]
            elif out in self.varying and not (self.frozen and isinstance(out, Proxy)):
                self._bind(out, [size for size in near if type(size) in (int, Sym)], node.location)
            elif checked and isinstance(out, Proxy):
                self._check_layout(out, node.location)

    def _open(self, value: Value, location: Location | None, checked: bool) -> tuple[Any, ...]:
        """A value and all that it wraps, which from here on have names."""
        if not isinstance(value, Proxy):
            return (value,)
        self.hoisted[self.symbols.stage] += unwrapping(value, location, checked=checked)
        return value.family

    def _check_layout(self, proxy: Proxy, location: Location | None) -> None:
        test = Node(checks.CHECK_LAYOUT, (proxy, proxy.dtype, *proxy.layout, proxy.name), location=location)
        self._hoist(test, self.symbols.stage)

    def _bind(self, value: Value, near: list[Size], location: Location | None) -> None:
        variation = self.varying[value]
        if isinstance(value, Proxy):
            value.shape, value.strides = hints(value.shape), hints(value.strides)
            if not self.frozen:
                value.shape, value.strides = self._guess_layout(value, variation, near, location)
            self._check_layout(value, location)
        elif type(variation.seen) is float or (type(variation.seen) is int and not self.frozen):
            restless = bool(variation.sizes and variation.sizes[0] >= _OFTEN)
            self.values[value] = self.symbols.new(value.name, variation.seen, restless=restless)
        else:
            self.values[value] = variation.seen
            self._hoist(Node(checks.CHECK, (value, variation.seen), location=location), self.symbols.stage)

    def _guess_layout(
        self, proxy: Proxy, variation: Variation, near: list[Size], location: Location | None
    ) -> tuple[Shape, Shape]:
        """A size is taken to be one of `near` if it equals one. A wrong guess fails its check and records again."""

        def read(op: Op, dim: int, seen: int, changes: tuple[int, ...] | None) -> Size:
            if seen < 2 or (changes is not None and not changes[dim]):
                return seen
            value = Value(self.names.fresh(series="s"))
            self._hoist(Node(op, (proxy, dim), {}, value, location=location), self.symbols.stage)
            size = self.symbols.new(value.name, seen, is_size=True, restless=bool(changes and changes[dim] >= _OFTEN))
            size.symbols[0].meaning = f"{value.name} = {proxy.name}.{op.fn.__name__}({dim})"
            return size

        def size(dim: int, seen: int) -> Size:
            equal = [other for other in near if hint(other) == seen > 1]
            symbolic = next((other for other in equal if type(other) is Sym), None)
            if symbolic is not None:
                return self.symbols.dimension(self.symbols.to_torch(symbolic))
            return seen if equal and variation.sizes is None else read(_SIZE, dim, seen, variation.sizes)

        shape = tuple(size(dim, seen) for dim, seen in enumerate(proxy.shape))
        return shape, layout.explain_strides(
            shape, *proxy.layout, lambda dim: read(_STRIDE, dim, proxy.strides[dim], variation.strides)
        )

    # Nodes on numbers

    def evaluate(self, node: Node, fake_of: Callable[[Proxy], torch.Tensor]) -> None:
        symbols, fn = self.symbols, node.op.fn
        args, kwargs = self.resolve((node.args, node.kwargs))
        given = [*leaves((args, kwargs))]

        def on_fakes(modelled: Callable[..., Any]) -> Any:
            own, named = map_leaves(
                lambda x: fake_of(x) if isinstance(x, Proxy) else symbols.to_torch(x), (args, kwargs)
            )
            if fn in _DIVISIONS and own[1] != 0:
                bool(own[1] > 0)
            return map_leaves(symbols.from_torch, modelled(*own, **named))

        integral = all(type(leaf) in (int, bool, Sym) for leaf in given)
        if any(isinstance(leaf, Proxy) for leaf in given):
            result = _READ_OFF[fn](*args, **kwargs) if fn in _READ_OFF else on_fakes(fn)
        elif not any(isinstance(leaf, (Expression, Value)) for leaf in given):
            result = map_leaves(lambda out: self.varying[out].seen if out else None, node.result)
        elif integral and node.op is checks.CHECK_NUMBER:
            result = on_fakes(lambda number, expected: bool(number == expected))
        elif integral and fn in _ON_INTEGERS and (len(args) == 1 or fn is not int):
            result = on_fakes(_ON_INTEGERS[fn])
        elif integral and fn in (operator.pow, operator.ipow) and type(args[1]) is int and 0 <= args[1] <= 8:
            result = math.prod([args[0]] * args[1])
        else:
            result = self._compute_on_host(replace(node, args=args, kwargs=kwargs, mode=None, observed=None), given)
        self.values.update((out, number) for out, number in zip(leaves(node.result), leaves(result)) if out)
        symbols.collect(node.location)

    def _compute_on_host(self, node: Node, given: list[Any]) -> Any:
        stage = max([self.symbols.stage_of(given), *(self._stages[leaf] for leaf in given if type(leaf) is Value)])
        if node.result is None:
            return self._hoist(node, stage)
        seen, value = self.varying[node.result].seen, Value(self.names.fresh(node.result.name))
        self._hoist(replace(node, result=value), stage)
        if type(seen) is int and self.frozen:
            self._hoist(Node(checks.CHECK, (value, seen), location=node.location), stage)
            return seen
        return self.symbols.new(value.name, seen, stage=stage) if type(seen) in (int, float) else value

    # The result

    def nodes_by_stage(self) -> dict[int, list[Node]]:
        """What has to run after each opaque node. The nodes of stage 0 are guards, and keep their kind."""
        if self.symbols:
            self.symbols.close()
        stages = defaultdict(list, {stage: list(nodes) for stage, nodes in self.hoisted.items()})
        for condition, location in self.symbols.guards.values():
            test = Node(checks.ASSUME, (condition, repr(condition)[1:-1]), location=location)
            stages[self.symbols.stage_of([condition])].append(test)
        return {
            stage: [replace(node, op=_as(node.op, Kind.OPAQUE if stage else Kind.NUMBER)) for node in nodes]
            for stage, nodes in stages.items()
        }


def _as(op: Op, kind: Kind) -> Op:
    return op if op.kind is kind else replace(op, kind=kind)
