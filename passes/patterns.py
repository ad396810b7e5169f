"""Finding a pattern of ATen ops in a trace and putting other ops in its place, for the passes that users write."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from jitcore import _torch
from jitcore.fake_tracing.symbols import Symbols
from jitcore.fake_tracing.tracer import Tracer
from jitcore.ir import modes, traits
from jitcore.ir.sizes import Expression
from jitcore.ir.trace import Node, Renaming, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, leaves, map_leaves, values_in

# What each Python operator lowers to, and the reflected ones with the tensor second.
_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow", "neg": "neg", "abs": "abs",
    "matmul": "mm", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge", "eq": "eq", "ne": "ne",
    "and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not", "radd": "add", "rsub": "rsub", "rmul": "mul",
}  # fmt: skip
_COMMUTATIVE = ("aten::add", "aten::mul", "aten::maximum", "aten::minimum")


class Pattern:
    """Part of a pattern: a call of `op`, or with no op, the parameter `name`."""

    def __init__(self, op: Any, args: Any = (), kwargs: Any = None, *, name: str = "", index: int | None = None):
        self.op, self.args, self.kwargs, self.name, self.index = op, args, kwargs or {}, name, index

    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Pattern:
        return _call(fn if _torch.operator_name(fn) else fn.__name__, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Pattern]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(_call, name, self)

    def __getitem__(self, index: int) -> Pattern:
        if self.op is None or type(index) is not int or index < 0:
            raise TypeError("in a pattern, indexing picks one result of an op that has several")
        return Pattern(self.op, self.args, self.kwargs, index=index)

    def __rtruediv__(self, number: Any) -> Pattern:
        return _call("mul", _call("reciprocal", self), number)

    def __bool__(self) -> bool:
        raise TypeError("a pattern cannot branch; put the condition in check=")

    __iter__ = None


for _python, _aten in _OPERATORS.items():
    setattr(Pattern, f"__{_python}__", lambda self, *others, name=_aten: _call(name, self, *others))


def _call(op: Any, /, *args: Any, **kwargs: Any) -> Pattern:
    if isinstance(op, str):
        name, op = op, getattr(torch.ops.aten, op, None)
        # The functional forms pass on a default that ATen does not have.
        kwargs = {key: value for key, value in kwargs.items() if key != "inplace" or value}
    else:
        name = str(op)
    if op is None or _torch.is_lowered_away(op):
        raise ValueError(f"{name} appears in no lowered trace; write the pattern with the ops that print(trace) shows")
    return Pattern(op, args, kwargs)


@dataclass(frozen=True)
class Match:
    bound: dict[str, Any] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b if isinstance(a, (Proxy, torch.Tensor)) or isinstance(b, (Proxy, torch.Tensor)) else a == b


class _Rewriter:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.written = trace, trace.written()
        self.nodes: list[Node] = []
        self.makers: dict[Proxy, Node] = {}
        self.renaming = Renaming()
        self.uses: dict[Proxy, int] = defaultdict(int)
        for value in (*trace.results, *(value for node in trace.nodes for value in node.inputs)):
            self.uses[value] += 1
        self.kept: set[Storage] = {value.storage for value in trace.results}

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.outputs, node))

    def matches(self, part: Any, value: Any, match: Match) -> Iterator[Match]:
        if isinstance(part, (tuple, list)):
            if isinstance(value, (tuple, list)) and len(part) == len(value):
                yield from self._each(list(zip(part, value)), match)
        elif not isinstance(part, Pattern):
            yield from [match] * _same(part, value)
        elif part.op is None:
            if _same(match.bound.get(part.name, value), value):
                yield replace(match, bound={**match.bound, part.name: value})
        elif isinstance(value, Proxy) and (node := self.makers.get(value)):
            yield from self._call_matches(part, node, value, replace(match, nodes=match.nodes | {node}))

    def _each(self, pairs: list[tuple[Any, Any]], match: Match) -> Iterator[Match]:
        if not pairs:
            yield match
            return
        for found in self.matches(*pairs[0], match):
            yield from self._each(pairs[1:], found)

    def _call_matches(self, pattern_call: Pattern, node: Node, value: Proxy, match: Match) -> Iterator[Match]:
        fn: Any = node.op.fn
        if not isinstance(fn, _torch.OpOverload) or pattern_call.op not in (fn, fn.overloadpacket):
            return
        results = node.result if isinstance(node.result, (tuple, list)) else [node.result]
        if (
            list(results[pattern_call.index or 0 :][:1]) != [value]
            or node.writes
            or traits.draws(fn, node.args, node.kwargs)
        ):
            return
        actual = traits.named_arguments(fn, node.args, node.kwargs)
        if len(pattern_call.args) > len(actual) or not pattern_call.kwargs.keys() <= actual.keys():
            return
        wanted = traits.named_arguments(fn, pattern_call.args, pattern_call.kwargs)
        # One number stands for a list of one, as in `x.sum(0)`.
        parts = [[w] if type(w) is int and isinstance(a, list) else w for w, a in zip(wanted.values(), actual.values())]
        values = list(actual.values())
        yield from self.matches(parts, values, match)
        if _torch.operator_name(fn) in _COMMUTATIVE and actual.get("alpha", 1) == 1:
            yield from self.matches(parts, [values[1], values[0], *values[2:]], match)

    def removable(self, match: Match, old: Proxy) -> list[Node] | None:
        """The nodes that nothing else needs once `old` comes from elsewhere. None if the match cannot be replaced."""
        start = next(n for n, node in enumerate(self.nodes) if node in match.nodes)
        read = {value.storage for node in match.nodes for value in node.inputs}
        if old.offset != 0 or any(proxy.storage in read for node in self.nodes[start:] for proxy in node.writes):
            return None
        bound = [leaf for leaf in leaves(match.bound) if isinstance(leaf, Proxy)]
        dead: list[Node] = []
        for node in (node for node in reversed(self.nodes[start:]) if node in match.nodes):
            inner = (out for out in node.outputs if out is not old)
            if all(out not in bound and self.uses[out] == sum(out in d.inputs for d in dead) for out in inner):
                dead.append(node)
        stay = match.nodes.difference(dead)
        # The result gets memory of its own, so nothing that remains may share it; nor may an effect happen twice.
        others = (*bound, *(out for node in stay for out in node.outputs if out is not old))
        if any(proxy.storage is old.storage for proxy in others) or any(traits.has(n, Trait.CUSTOM) for n in stay):
            return None
        return dead

    @contextmanager
    def _on_fakes(self, arguments: list[Any], old: Proxy) -> Iterator[tuple[Tracer, list[Any]]]:
        """A tracer, and the arguments as fake tensors and torch's symbols."""
        symbols = Symbols(self.trace.names)
        with symbols.borrowing([*leaves(arguments), old]), modes.mode(inference=False, grad=False, autocast=()):
            tracer = Tracer(self.trace.names, symbols)
            tracer.locate = lambda: self.makers[old].location
            fakes = {p: tracer.placeholder(p) for p in values_in(arguments)}
            yield tracer, map_leaves(lambda x: fakes[x] if isinstance(x, Proxy) else symbols.to_torch(x), arguments)

    def accepts(self, check: Callable[..., Any], arguments: list[Any], old: Proxy) -> bool:
        with self._on_fakes(arguments, old) as (_, fakes):
            return bool(check(*fakes))

    def _traced(self, replacement: Callable[..., Any], arguments: list[Any], old: Proxy) -> list[Node]:
        """Nodes that define `old`; or none, if an older value can stand for it."""
        bound = values_in(arguments)
        with self._on_fakes(arguments, old) as (tracer, fakes), tracer.active():
            new = tracer.proxy_of(result := replacement(*fakes))
            if not isinstance(new, Proxy) or (new.dtype, new.device, new.shape) != (old.dtype, old.device, old.shape):
                got = new.describe() if isinstance(new, Proxy) else repr(result)
                raise ValueError(f"the replacement gives {got} in place of {old.describe()}")
            given = {proxy.storage for proxy in bound}
            if any(proxy.storage in given for node in tracer.nodes for proxy in node.writes):
                raise ValueError("the replacement writes to one of its arguments")
            alike = (new.strides, new.offset, new.lazy) == (old.strides, 0, False)
            unseen = old.storage not in self.kept and self.written.isdisjoint((old.storage, new.storage))
            stands_in = alike and new in bound and unseen
            if not stands_in and (not alike or new.storage in given):
                layout = map_leaves(tracer.symbols.to_torch, old.layout)
                new = tracer.proxy_of(result.new_empty_strided(*layout).copy_(result))
        if stands_in:
            self.renaming.add(old, new)
            self.uses[new] += self.uses[old]
            return []
        renaming = Renaming([(new, old)])
        return [replace(renaming.node(node), checkpointed=self.makers[old].checkpointed) for node in tracer.nodes]

    def substitute(self, replacement: Callable[..., Any], arguments: list[Any], old: Proxy, dead: list[Node]) -> None:
        fresh = self._traced(replacement, arguments, old)
        root = self.makers[old]
        for node in dead:
            self.nodes.remove(node)
            for value in node.inputs:
                self.uses[value] -= 1
        if root not in dead:  # its other results are still wanted
            remainder = replace(root, result=map_leaves(lambda out: None if out is old else out, root.result))
            self.nodes[self.nodes.index(root)] = remainder
            self.makers.update(dict.fromkeys(remainder.outputs, remainder))
        for node in fresh:
            self.append(node)
            for value in node.inputs:
                self.uses[value] += 1


def replace_pattern(
    trace: Trace,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    *,
    check: Callable[..., Any] | None = None,
) -> Trace:
    """A trace in which each value that is computed as in `pattern` is computed by `replacement`.

    All three functions take the same parameters, which match tensors or constants. See docs/extending.md.
    """
    if not isinstance(trace, Trace) or not callable(pattern) or not callable(replacement):
        raise TypeError("replace_pattern takes a trace, then the pattern and its replacement as functions")
    names = list(inspect.signature(pattern).parameters)
    root = pattern(*(Pattern(None, name=name) for name in names))
    if not isinstance(root, Pattern) or root.op is None:
        raise ValueError("a pattern must return the result of one op on its parameters")
    rewriter = _Rewriter(trace)
    for original in trace.nodes:
        rewriter.append(node := rewriter.renaming.node(original))
        rewriter.uses.update({new: rewriter.uses[out] for out, new in zip(original.outputs, node.outputs)})
        for old, match in ((out, match) for out in node.outputs for match in rewriter.matches(root, out, Match())):
            if unused := [name for name in names if name not in match.bound]:
                raise ValueError(f"the pattern does not use its parameter {unused[0]}")
            arguments = [match.bound[name] for name in names]
            dead = rewriter.removable(match, old)
            try:
                if dead is not None and (check is None or rewriter.accepts(check, arguments, old)):
                    rewriter.substitute(replacement, arguments, old, dead)
                    break
            except _torch.unknown_value_error():  # a float that changes, which no compilation fixes
                if not any(isinstance(leaf, Expression) for leaf in leaves(arguments)):
                    raise
    return trace.derive("replace pattern", rewriter.nodes, rewriter.renaming)
