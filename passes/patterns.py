"""`replace_pattern`, with which a user's pass finds a pattern of ATen ops in a trace and puts other ops in its place.

The pattern is a Python function. It is called once on `Pattern` objects, which record its ops as a tree. That tree is
matched backwards from each result in the trace. At a match, the replacement is traced on fake tensors.
"""

from __future__ import annotations

import inspect
from collections import Counter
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

# The ATen op that each Python operator lowers to. A reflected operator passes the tensor first, too.
_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow", "neg": "neg", "abs": "abs",
    "matmul": "mm", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge", "eq": "eq", "ne": "ne",
    "and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not", "radd": "add", "rsub": "rsub", "rmul": "mul",
}  # fmt: skip
_COMMUTATIVE = ("aten::add", "aten::mul", "aten::maximum", "aten::minimum")


class Pattern:
    """A node of a pattern's tree: a call of `op` or, if `op` is None, the pattern's parameter `name`.

    It stands in for a tensor while the user's function runs. `index` picks one result of an op that has several.
    """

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
    """Return the pattern for a call of an op, which may be given by its ATen name."""
    if isinstance(op, str):
        name, op = op, getattr(torch.ops.aten, op, None)
        # Functions such as `F.relu` pass on `inplace=False`, which the ATen op does not take.
        kwargs = {key: value for key, value in kwargs.items() if key != "inplace" or value}
    else:
        name = str(op)
    if op is None or _torch.is_lowered_away(op):
        raise ValueError(f"{name} appears in no lowered trace; write the pattern with the ops that print(trace) shows")
    return Pattern(op, args, kwargs)


@dataclass(frozen=True)
class Match:
    """The values that a pattern's parameters are bound to so far, and the nodes that its calls have matched."""

    bound: dict[str, Any] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()


def _same(a: Any, b: Any) -> bool:
    """Return whether two arguments are the same. Tensors compare by identity, and constants by value."""
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b if isinstance(a, (Proxy, torch.Tensor)) or isinstance(b, (Proxy, torch.Tensor)) else a == b


def _argument_orders(pattern: Pattern, node: Node) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yield the arguments of a pattern's call beside those of a node of the same op, both in the schema's order.

    For a commutative op they are yielded again, with the node's first two arguments swapped.
    """
    fn = node.op.fn
    actual = traits.named_arguments(fn, node.args, node.kwargs)
    if len(pattern.args) > len(actual) or not pattern.kwargs.keys() <= actual.keys():
        return
    wanted = traits.named_arguments(fn, pattern.args, pattern.kwargs)
    values = list(actual.values())
    # One number stands for a list of one, as in `x.sum(0)`.
    parts = [[w] if type(w) is int and isinstance(value, list) else w for w, value in zip(wanted.values(), values)]
    yield parts, values
    if _torch.operator_name(fn) in _COMMUTATIVE and actual.get("alpha", 1) == 1:
        yield parts, [values[1], values[0], *values[2:]]


def _is_call_of(pattern: Pattern, node: Node, value: Proxy) -> bool:
    """Return whether `value` is the result that a pattern picks of its op, in a node that neither writes nor draws."""
    fn: Any = node.op.fn
    if not isinstance(fn, _torch.OpOverload) or pattern.op not in (fn, fn.overloadpacket):
        return False
    results = node.result if isinstance(node.result, (tuple, list)) else [node.result]
    index = pattern.index or 0
    is_picked = index < len(results) and results[index] is value
    return is_picked and not node.writes and not traits.draws(fn, node.args, node.kwargs)


def _check_replacement(new: Any, result: Any, old: Proxy, nodes: list[Node], arguments: set[Storage]) -> Proxy:
    """Return `new`, the proxy of a replacement's `result`. Raise if the replacement cannot take the place of `old`."""
    if not isinstance(new, Proxy) or (new.dtype, new.device, new.shape) != (old.dtype, old.device, old.shape):
        got = new.describe() if isinstance(new, Proxy) else repr(result)
        raise ValueError(f"the replacement gives {got} in place of {old.describe()}")
    if any(proxy.storage in arguments for node in nodes for proxy in node.writes):
        raise ValueError("the replacement writes to one of its arguments")
    return new


class _Rewriter:
    """Copies a trace node by node, and replaces each match of one pattern as soon as its last node has been copied.

    In its methods, `old` is the value that the whole pattern has matched.
    """

    def __init__(
        self,
        trace: Trace,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        check: Callable[..., Any] | None,
    ) -> None:
        self.parameters = list(inspect.signature(pattern).parameters)
        self.root = pattern(*(Pattern(None, name=name) for name in self.parameters))
        if not isinstance(self.root, Pattern) or self.root.op is None:
            raise ValueError("a pattern must return the result of one op on its parameters")
        self.trace, self.replacement, self.check = trace, replacement, check
        self.written = trace.written()
        self.returned = {value.storage for value in trace.results}
        self.nodes: list[Node] = []
        self.producers: dict[Proxy, Node] = {}
        self.renaming = Renaming()
        self.uses = Counter((*trace.results, *(value for node in trace.nodes for value in node.inputs)))

    def run(self) -> Trace:
        """Return the rewritten trace."""
        for original in self.trace.nodes:
            self._append(node := self.renaming.node(original))
            for before, after in zip(original.outputs, node.outputs):
                self.uses[after] = self.uses[before]
            matches = ((out, match) for out in node.outputs for match in self._matches(self.root, out, Match()))
            for old, match in matches:
                if self._try_replacing(old, match):
                    break
        return self.trace.derive("replace pattern", self.nodes, self.renaming)

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))

    def _matches(self, part: Any, value: Any, match: Match) -> Iterator[Match]:
        """Yield each extension of `match` under which a part of the pattern matches a value, a constant or a list."""
        if isinstance(part, (tuple, list)):
            if isinstance(value, (tuple, list)) and len(part) == len(value):
                yield from self._match_all(list(zip(part, value)), match)
        elif not isinstance(part, Pattern):
            if _same(part, value):
                yield match
        elif part.op is None:
            if _same(match.bound.get(part.name, value), value):
                yield replace(match, bound={**match.bound, part.name: value})
        elif isinstance(value, Proxy) and (node := self.producers.get(value)) and _is_call_of(part, node, value):
            for parts, values in _argument_orders(part, node):
                yield from self._matches(parts, values, replace(match, nodes=match.nodes | {node}))

    def _match_all(self, pairs: list[tuple[Any, Any]], match: Match) -> Iterator[Match]:
        """Yield each extension of `match` under which every part matches the value that it is paired with."""
        if not pairs:
            yield match
            return
        for found in self._matches(*pairs[0], match):
            yield from self._match_all(pairs[1:], found)

    def _try_replacing(self, old: Proxy, match: Match) -> bool:
        """Replace a match if that is safe and the user's check accepts it, and return whether it was replaced."""
        if unused := [name for name in self.parameters if name not in match.bound]:
            raise ValueError(f"the pattern does not use its parameter {unused[0]}")
        arguments = [match.bound[name] for name in self.parameters]
        dead = self._removable(match, old)
        try:
            if dead is None or not self._is_accepted(arguments, old):
                return False
            self._splice(self._trace_replacement(arguments, old), old, dead)
        except _torch.unknown_value_error():
            # The user's code asked for the value of a float that changes between calls, which no compilation fixes.
            if not any(isinstance(leaf, Expression) for leaf in leaves(arguments)):
                raise
            return False
        return True

    def _removable(self, match: Match, old: Proxy) -> list[Node] | None:
        """Return the matched nodes that are dead once `old` is replaced, or None if it cannot be replaced safely."""
        start = next(position for position, node in enumerate(self.nodes) if node in match.nodes)
        since_start = self.nodes[start:]
        # The replacement runs where the last matched node was, so its operands must not have been written since.
        read = {value.storage for node in match.nodes for value in node.inputs}
        if old.offset != 0 or any(proxy.storage in read for node in since_start for proxy in node.writes):
            return None
        bound = [leaf for leaf in leaves(match.bound) if isinstance(leaf, Proxy)]
        dead = self._dead_nodes([node for node in since_start if node in match.nodes], bound, old)
        return dead if _can_remain(match.nodes.difference(dead), bound, old) else None

    def _dead_nodes(self, matched: list[Node], bound: list[Proxy], old: Proxy) -> list[Node]:
        """Return the matched nodes whose results, apart from `old`, are used only by other such nodes."""
        dead: list[Node] = []
        for node in reversed(matched):
            others = (out for out in node.outputs if out is not old)
            if all(out not in bound and self.uses[out] == sum(out in user.inputs for user in dead) for out in others):
                dead.append(node)
        return dead

    @contextmanager
    def _on_fakes(self, arguments: list[Any], old: Proxy) -> Iterator[tuple[Tracer, list[Any]]]:
        """Yield a new tracer, and the arguments with fake tensors for proxies and torch's symbols for ours."""
        symbols = Symbols(self.trace.names)
        with symbols.using_symbols_of([*leaves(arguments), old]), modes.mode(inference=False, grad=False, autocast=()):
            tracer = Tracer(self.trace.names, symbols)
            tracer.locate = lambda: self.producers[old].location
            fakes = {p: tracer.placeholder(p) for p in values_in(arguments)}
            yield tracer, map_leaves(lambda x: fakes[x] if isinstance(x, Proxy) else symbols.to_torch(x), arguments)

    def _is_accepted(self, arguments: list[Any], old: Proxy) -> bool:
        """Return whether the user's check, if there is one, accepts the arguments of a match."""
        if self.check is None:
            return True
        with self._on_fakes(arguments, old) as (_, fakes):
            return bool(self.check(*fakes))

    def _trace_replacement(self, arguments: list[Any], old: Proxy) -> list[Node]:
        """Return the replacement's nodes, which define `old` with its original layout and a storage of its own.

        If the replacement returns an argument, and no write or result could reveal that the two now share memory,
        `old` is renamed to that argument and no nodes are returned.
        """
        bound = values_in(arguments)
        bound_storages = {proxy.storage for proxy in bound}
        with self._on_fakes(arguments, old) as (tracer, fakes), tracer.active():
            result = self.replacement(*fakes)
            new = _check_replacement(tracer.proxy_of(result), result, old, tracer.nodes, bound_storages)
            same_layout = (new.strides, new.offset, new.lazy) == (old.strides, 0, False)
            may_alias = old.storage not in self.returned and self.written.isdisjoint((old.storage, new.storage))
            if same_layout and new in bound and may_alias:
                self.renaming.add(old, new)
                self.uses[new] += self.uses[old]
                return []
            if not same_layout or new.storage in bound_storages:
                layout = map_leaves(tracer.symbols.to_torch, old.layout)
                new = tracer.proxy_of(result.new_empty_strided(*layout).copy_(result))
        renaming = Renaming([(new, old)])
        return [replace(renaming.node(node), checkpointed=self.producers[old].checkpointed) for node in tracer.nodes]

    def _splice(self, fresh: list[Node], old: Proxy, dead: list[Node]) -> None:
        """Remove the dead nodes and the earlier definition of `old`, and append the replacement's nodes."""
        root = self.producers[old]
        for node in dead:
            self.nodes.remove(node)
            self.uses.subtract(node.inputs)
        if root not in dead:  # its other results are still wanted
            remainder = replace(root, result=map_leaves(lambda out: None if out is old else out, root.result))
            self.nodes[self.nodes.index(root)] = remainder
            self.producers.update(dict.fromkeys(remainder.outputs, remainder))
        for node in fresh:
            self._append(node)
            self.uses.update(node.inputs)


def _can_remain(nodes: frozenset[Node], bound: list[Proxy], old: Proxy) -> bool:
    """Return whether the matched nodes that are still needed can stay in the trace beside the replacement.

    `old` gets memory of its own, so nothing that remains may share its storage. A custom op may have an effect, which
    the replacement would repeat.
    """
    remaining = (*bound, *(out for node in nodes for out in node.outputs if out is not old))
    shares_storage = any(proxy.storage is old.storage for proxy in remaining)
    return not shares_storage and not any(traits.has(node, Trait.CUSTOM) for node in nodes)


def replace_pattern(
    trace: Trace,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    *,
    check: Callable[..., Any] | None = None,
) -> Trace:
    """Return a trace in which each value that is computed as in `pattern` is computed by `replacement`.

    If `check` is given, only the matches for which it returns true are replaced. All three functions take the same
    parameters, which match tensors or constants. See docs/extending.md.
    """
    if not isinstance(trace, Trace) or not callable(pattern) or not callable(replacement):
        raise TypeError("replace_pattern takes a trace, then the pattern and its replacement as functions")
    return _Rewriter(trace, pattern, replacement, check).run()
