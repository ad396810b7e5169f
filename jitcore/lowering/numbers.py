"""Lowers the numbers and sizes that vary between calls.

Integer arithmetic becomes symbolic expressions, and a branch on an expression becomes a guard. Other arithmetic is
hoisted: it runs on the host as soon as its operands are known, and its result is a new symbol. So no node that computes
a number is left in the middle of a fragment.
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
from jitcore.ir.layout import Layout
from jitcore.ir.printer import literal
from jitcore.ir.sizes import Expression, Size, Sym, Symbol, hint, hints, symbols_of
from jitcore.ir.trace import Kind, Location, Node, Op, Trace, Variation
from jitcore.ir.values import Proxy, Value, leaves, map_leaves, values_in
from jitcore.lowering.wrappers import unwrapping

_ARITHMETIC = "add sub mul floordiv mod iadd isub imul ifloordiv imod neg pos abs eq ne lt le gt ge truth"
# For each function that has a symbolic result on integers, the function that computes the result from SymInts.
_ON_INTEGERS: dict[Any, Callable[..., Any]] = {
    **{fn: fn for fn in (*(getattr(operator, name) for name in _ARITHMETIC.split()), abs, sum, math.prod)},
    **dict.fromkeys((int, operator.index, math.floor, math.ceil, math.trunc), lambda number: number),
    min: lambda *numbers: functools.reduce(torch.sym_min, numbers),
    max: lambda *numbers: functools.reduce(torch.sym_max, numbers),
    torch.broadcast_shapes: torch.broadcast_shapes,
}
_DIVISIONS = (operator.floordiv, operator.mod, operator.ifloordiv, operator.imod)
_MAX_EXPONENT = 8  # a power up to this becomes a product
# The tensor methods that a proxy can answer without a fake tensor.
_ON_PROXIES: dict[Any, Callable[..., Any]] = {
    torch.Tensor.size: lambda proxy, dim=None: proxy.shape if dim is None else proxy.shape[dim],
    torch.Tensor.stride: lambda proxy, dim=None: proxy.strides if dim is None else proxy.strides[dim],
    torch.Tensor.numel: operator.attrgetter("numel"),
}
_SIZE, _STRIDE = (Op(codegen.path_to(fn) or "", fn, Kind.NUMBER) for fn in (torch.Tensor.size, torch.Tensor.stride))
# A number is volatile once earlier calls have had this many other values: specializing it has wasted a recording.
_VOLATILE_AFTER = 2

FakeOf = Callable[[Proxy], torch.Tensor]


def without_numbers(tree: Any) -> Any:
    """Return a tree with None in place of each value that is not a tensor."""
    return map_leaves(lambda leaf: None if type(leaf) is Value else leaf, tree)


class Numbers:
    """The symbolic form of each dynamic number and layout of a source trace, and the host's work to compute them.

    It writes symbolic layouts into the trace's proxies. If the trace is `frozen`, only floats become symbols, and every
    size and integer is checked to be as recorded.
    """

    def __init__(self, trace: Trace) -> None:
        self.names, self.dynamic_values, self.frozen = trace.names, trace.dynamic_values, trace.frozen
        self.symbols = Symbols(trace.names)
        self.values: dict[Value, Any] = {}  # a constant, an expression, or the result of a hoisted node
        self._hoisted: dict[int, list[Node]] = defaultdict(list)  # by epoch
        self._epochs: dict[Value, int] = {}  # the epoch of each result of a hoisted node
        self._volatile: set[Symbol | Value] = set()  # those that are volatile, and the host's values made from them
        self._conversions: dict[tuple[Any, Value], Any] = {}  # the symbol for `int` or `float` of a NumPy scalar
        self._cached_calls: dict[tuple[str, ...], Value] = {}  # the result of each, by its arguments
        self._placed_guards: set[str] = set()
        for value in trace.inputs:
            for member in self._unwrap(value, None, checked=False):
                if member in self.dynamic_values:
                    self._make_symbolic(member, [], None)

    def resolve(self, tree: Any) -> Any:
        """Return a tree with each run-time number replaced by its entry in `values`, if it has one."""
        return map_leaves(lambda leaf: self.values.get(leaf, leaf) if type(leaf) is Value else leaf, tree)

    def _hoist(self, node: Node, epoch: int) -> None:
        """Schedule a node to run at the start of an epoch."""
        self._hoisted[epoch].append(node)
        self._epochs.update(dict.fromkeys(node.outputs, epoch))

    # Where symbols come from: the trace's inputs, and the results of opaque nodes

    def after_opaque(self, node: Node, inferred: dict[Proxy, Layout], checked: bool) -> None:
        """Start the next epoch, and give symbols to whatever varies among the results of an opaque node.

        `inferred` holds the layouts that follow from the node's arguments. With `checked`, the results that should not
        vary are checked at run time.
        """
        self.symbols.epoch += 1
        candidates = self._argument_sizes(node)
        for result in node.outputs:
            for out in self._unwrap(result, node.location, checked):
                if out in inferred:
                    out.shape, out.strides = inferred[out]
                elif out in self.dynamic_values and not (self.frozen and isinstance(out, Proxy)):
                    self._make_symbolic(out, candidates, node.location)
                elif checked and isinstance(out, Proxy):
                    self._check_layout(out, node.location)

    def _argument_sizes(self, node: Node) -> list[Size]:
        """Return a node's integer arguments and the sizes of its tensor arguments."""
        found: list[Any] = []
        for leaf in leaves(self.resolve((node.args, node.kwargs))):
            found += [size for member in leaf.family for size in member.shape] if isinstance(leaf, Proxy) else [leaf]
        return [size for size in found if type(size) in (int, Sym)]

    def _unwrap(self, value: Value, location: Location | None, checked: bool) -> tuple[Any, ...]:
        """Return a value and all the tensors that it wraps, and schedule the nodes that define those tensors."""
        if not isinstance(value, Proxy):
            return (value,)
        self._hoisted[self.symbols.epoch] += unwrapping(value, location, checked=checked)
        return value.family

    def _check_layout(self, proxy: Proxy, location: Location | None) -> None:
        test = Node(checks.CHECK_LAYOUT, (proxy, proxy.dtype, *proxy.layout, proxy.name), location=location)
        self._hoist(test, self.symbols.epoch)

    def _make_symbolic(self, value: Value, candidates: list[Size], location: Location | None) -> None:
        """Give a dynamic tensor a symbolic layout, or a dynamic number a symbol. Check what cannot be symbolic."""
        variation = self.dynamic_values[value]
        volatile = bool(variation.sizes and variation.sizes[0] >= _VOLATILE_AFTER)
        if isinstance(value, Proxy):
            # The node may have been replayed, as part of a fragment, before it proved unlowerable.
            value.shape, value.strides = hints(value.shape), hints(value.strides)
            if not self.frozen:
                value.shape, value.strides = self._guess_layout(value, variation, candidates, location)
            self._check_layout(value, location)
        elif type(variation.seen) is float or (type(variation.seen) is int and not self.frozen):
            self.values[value] = self.symbols.new(value.name, variation.seen, volatile=volatile)
            self._volatile.update(self.values[value].symbols if volatile else ())
        elif variation.sizes == (0,):  # a text that the prologue guards
            self.values[value] = variation.seen
        elif not isinstance(variation.seen, int):  # a text or a NumPy scalar, with which only the host computes
            self._epochs[value] = self.symbols.epoch
            self._volatile.update([value] if volatile else ())
        else:
            self.values[value] = variation.seen
            self._hoist(Node(checks.CHECK, (value, variation.seen), location=location), self.symbols.epoch)

    def _guess_layout(
        self, proxy: Proxy, variation: Variation, candidates: list[Size], location: Location | None
    ) -> Layout:
        """Return a symbolic layout for a proxy whose layout is concrete.

        A size that equalled one of the `candidates` in the recorded call is guessed always to do so. A wrong guess
        fails the check of the layout, and the call is recorded again.
        """

        def read(op: Op, dim: int, recorded: int, changes: tuple[int, ...] | None) -> Size:
            """Return a new symbol that is read from the tensor at run time, unless the size or stride is constant."""
            if recorded < 2 or (changes is not None and not changes[dim]):
                return recorded
            value = Value(self.names.fresh(series="s"))
            self._hoist(Node(op, (proxy, dim), {}, value, location=location), self.symbols.epoch)
            volatile = bool(changes and changes[dim] >= _VOLATILE_AFTER)
            size = self.symbols.new(value.name, recorded, is_size=True, volatile=volatile)
            self._volatile.update(size.symbols if volatile else ())
            size.symbols[0].meaning = f"{value.name} = {proxy.name}.{op.fn.__name__}({dim})"
            return size

        def size(dim: int, recorded: int) -> Size:
            equal = [other for other in candidates if hint(other) == recorded > 1]
            symbolic = next((other for other in equal if type(other) is Sym), None)
            if symbolic is not None:
                return self.symbols.dimension(self.symbols.to_torch(symbolic))
            return recorded if equal and variation.sizes is None else read(_SIZE, dim, recorded, variation.sizes)

        sizes, strides = hints(proxy.shape), hints(proxy.strides)
        shape = tuple(size(dim, recorded) for dim, recorded in enumerate(sizes))
        return shape, layout.explain_strides(
            shape, sizes, strides, lambda dim: read(_STRIDE, dim, strides[dim], variation.strides)
        )

    # Nodes that compute numbers

    def evaluate(self, node: Node, fake_of: FakeOf) -> None:
        """Lower a node of kind NUMBER, and put its results in `values`. `fake_of` makes a fake tensor for a proxy."""
        args, kwargs = self.resolve((node.args, node.kwargs))
        result = self._result_of(replace(node, args=args, kwargs=kwargs, mode=None, observed=None), fake_of)
        self.values.update((out, number) for out, number in zip(leaves(node.result), leaves(result)) if out)
        self.symbols.collect_guards(node.location)

    def _result_of(self, node: Node, fake_of: FakeOf) -> Any:
        """Return what stands for the result of a node of kind NUMBER, whose arguments have been resolved."""
        fn, args = node.op.fn, node.args
        operands = [*leaves((args, node.kwargs))]
        if any(isinstance(leaf, Proxy) for leaf in operands):
            return _ON_PROXIES[fn](*args, **node.kwargs) if fn in _ON_PROXIES else self._in_torch(fn, node, fake_of)
        if fn is checks.call_cached:
            return self._call_cached(node, operands)
        if fn is checks.check_is and args[0] is args[1]:
            return None
        if not any(isinstance(leaf, (Expression, Value)) for leaf in operands):  # constants give the recorded result
            return map_leaves(lambda out: self.dynamic_values[out].seen if out else None, node.result)
        if all(type(leaf) in (int, bool, Sym) for leaf in operands):
            if node.op is checks.CHECK_NUMBER:
                return self._in_torch(lambda number, expected: bool(number == expected), node, fake_of)
            if fn in _ON_INTEGERS and (len(args) == 1 or fn is not int):
                return self._in_torch(_ON_INTEGERS[fn], node, fake_of)
            if _is_small_power(node):
                return math.prod([args[0]] * args[1])
        return self._convert(node) if _is_conversion(node) else self._compute_on_host(node, operands)

    def _convert(self, node: Node) -> Any:
        """Return the one symbol for `int` or `float` of a value, though each op that takes it has such a node."""
        if (key := (node.op.fn, node.args[0])) not in self._conversions:
            self._conversions[key] = self._compute_on_host(node, [*node.args])
        return self._conversions[key]

    def _in_torch(self, fn: Callable[..., Any], node: Node, fake_of: FakeOf) -> Any:
        """Call `fn` on a node's arguments as fake tensors and SymInts, and return the result in jitcore's symbols."""
        args, kwargs = map_leaves(
            lambda leaf: fake_of(leaf) if isinstance(leaf, Proxy) else self.symbols.to_torch(leaf),
            (node.args, node.kwargs),
        )
        if node.op.fn in _DIVISIONS and args[1] != 0:
            bool(args[1] > 0)  # with the test above, this guards that the divisor keeps its sign and is never zero
        return map_leaves(self.symbols.from_torch, fn(*args, **kwargs))

    def _call_cached(self, node: Node, operands: list[Any]) -> Value:
        """Hoist a call of a cached function, unless the same call came before, and return the value of its result.

        It may run the program's code, so it stays behind the guards and checks of the branches that lead to it.
        """
        spelled = [literal(leaf) or (leaf.name if type(leaf) is Value else f"<{id(leaf)}>") for leaf in operands]
        key = str(map_leaves(lambda leaf: None, (node.args, node.kwargs))), *spelled
        if key not in self._cached_calls:
            self._add_guards()
            self._cached_calls[key] = self._compute_on_host(node, operands, self.symbols.epoch)
        return self._cached_calls[key]

    def _compute_on_host(self, node: Node, operands: list[Any], earliest: int = 0) -> Any:
        """Hoist a node to the first epoch in which its operands are known, and return what stands for its result."""
        epochs = (self._epochs[operand] for operand in operands if type(operand) is Value)
        epoch = max(earliest, self.symbols.epoch_of(operands), *epochs)
        if node.result is None:
            self._hoist(node, epoch)
            return None
        recorded, value = self.dynamic_values[node.result].seen, Value(self.names.fresh(node.result.name))
        self._hoist(replace(node, result=value), epoch)
        if type(recorded) is int and self.frozen:
            self._hoist(Node(checks.CHECK, (value, recorded), location=node.location), epoch)
            return recorded
        if type(recorded) in (int, float):
            volatile = any(type(operand) is Value and operand in self._volatile for operand in operands)
            return self.symbols.new(value.name, recorded, epoch=epoch, volatile=volatile)
        if not self._volatile.isdisjoint((*symbols_of(operands), *values_in(operands))):
            self._volatile.add(value)
        return value

    # The result

    def _add_guards(self) -> None:
        """Schedule a check for each guard on the symbols that has none yet, in the first epoch that knows them."""
        for text, (condition, location) in self.symbols.guards.items():
            if text not in self._placed_guards:
                self._placed_guards.add(text)
                test = Node(checks.ASSUME, (condition, text[1:-1]), location=location)
                self._hoist(test, self.symbols.epoch_of([condition]))

    def nodes_by_epoch(self) -> dict[int, list[Node]]:
        """Return the nodes that run at the start of each epoch: the hoisted ones, and then a check for each guard.

        The nodes of epoch 0 become the call's guards on sizes, and have kind NUMBER. All the others are opaque.
        """
        if self.symbols:
            self.symbols.guard_derived_facts()
        self._add_guards()
        return {
            epoch: [replace(node, op=_with_kind(node.op, Kind.OPAQUE if epoch else Kind.NUMBER)) for node in nodes]
            for epoch, nodes in self._hoisted.items()
        }


def _is_conversion(node: Node) -> bool:
    return node.op.fn in (int, float) and not node.kwargs and [*map(type, node.args)] == [Value]


def _is_small_power(node: Node) -> bool:
    if node.op.fn not in (operator.pow, operator.ipow):
        return False
    return type(exponent := node.args[1]) is int and 0 <= exponent <= _MAX_EXPONENT


def _with_kind(op: Op, kind: Kind) -> Op:
    return op if op.kind is kind else replace(op, kind=kind)
