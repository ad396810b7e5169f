"""Translates a region into the source of two functions: `define` builds a FusionDefinition, and `launch` runs it."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from jitcore.executors.nvfuser import arithmetic, movement
from jitcore.executors.nvfuser.arithmetic import op
from jitcore.executors.nvfuser.definition import Definition, Unsupported, Val
from jitcore.executors.nvfuser.memory import Memory
from jitcore.ir import prims
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression, Symbol
from jitcore.ir.trace import Kind, Node, Trace, symbols_in
from jitcore.ir.values import Proxy

_REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min"}


class _Translator:
    """Translates one region, node by node."""

    def __init__(self, region: Trace) -> None:
        self.region, self.fd = region, Definition(region)
        self.memory = Memory(self.fd, region)
        self.written = region.written()
        self.producers = {node.result: node for node in region.nodes if node.result}
        # For a mean or a sum of squares that `var_mean` computes: the node that sums the operand, and the position
        # of the wanted result among those of `var_mean`.
        self.moments: dict[Node, tuple[Node, int]] = {}
        self.checks: list[Val] = []  # for each indirect index, which of its elements are valid
        for node in region.nodes:
            self._find_moments(node)

    def _producer(self, value: Any, name: str) -> Node | None:
        """Return the node that made a value, if it applies the primitive `name` and the value is never overwritten."""
        node = self.producers.get(value) if isinstance(value, Proxy) and value.storage not in self.written else None
        return node if node and node.op is prims.OPS[name] else None

    def _find_moments(self, squares: Node) -> None:
        """Note the nodes of a variance that ends in `squares`, so that `var_mean` can compute it in a single pass.

        The nodes must all come from the decomposition of one op.
        """
        square = self._producer(squares.args[0], "mul") if squares.op is prims.OPS["sum"] else None
        deviation = square and square.args[0] is square.args[1] and self._producer(square.args[0], "sub")
        mean = deviation and self._producer(deviation.args[1], "div")
        total = mean and self._producer(mean.args[0], "sum")
        if not (deviation and mean and total) or total.origin != squares.origin or mean.origin != squares.origin:
            return
        x, dims = total.args
        alike = deviation.args[0] is x and squares.args[1] == dims and mean.args[1] == prod(x.shape[d] for d in dims)
        if alike and x.storage not in self.written:
            self.moments |= {mean: (total, 1), squares: (total, 0)}

    def _moment(self, node: Node) -> Val:
        """Translate a mean or a sum of squared deviations that `_find_moments` has noted."""
        total, which = self.moments[node]
        (x, dims), out = total.args, node.result
        both = self.fd.call(
            "var_mean", movement.filled(self.fd, self.memory.get(x)), [*dims], 0, True, dtype=out.dtype, shape=None
        )
        value = self.fd.assign(f"{both}[{which}]", out.dtype, out.shape, filled=True)
        return value if which else op(self.fd, "mul", value, x.numel // out.numel)

    def _pieces(self, node: Node) -> tuple[list[Proxy], int] | None:
        """Return the operands and the dimension of the `cat` that ends in this `embed`, or None if it is no `cat`."""
        shape, chain = node.args[2], [node]
        while (earlier := self._producer(chain[0].args[1], "embed")) and earlier.args[2] == shape:
            chain.insert(0, earlier)
        dims = {d for link in chain for d, size in enumerate(link.args[0].shape) if size != shape[d]}
        pieces = [link.args[0] for link in chain]
        if len(dims) != 1 or any(piece.storage in self.written for piece in pieces):
            return None
        dim, end = dims.pop(), 0
        for link, piece in zip(chain, pieces):
            if link.args[3][dim] != end:
                return None
            end += piece.shape[dim]
        return (pieces, dim) if end == shape[dim] else None

    def _embed(self, node: Node, x: Val, rest: Any, shape: Shape, starts: Shape) -> Val:
        """Translate the placing of `x` in a larger tensor: as padding, as a `cat`, or failing those as a `where`."""
        fd = self.fd
        if not isinstance(rest, Val):
            return movement.pad(fd, x, rest, shape, starts)
        if found := self._pieces(node):
            pieces = [movement.filled(fd, self.memory.get(piece)) for piece in found[0]]
            return fd.call("cat", pieces, found[1], dtype=x.dtype, shape=shape, filled=True)
        inside = movement.pad(fd, movement.full(fd, movement.shape_of(x), True, torch.bool), False, shape, starts)
        return arithmetic.pointwise(fd, "where", [inside, movement.pad(fd, x, 0, shape, starts), rest], x.dtype)

    def _in_range(self, node: Node, index: Val, low: int, size: int) -> Val:
        """Translate the check of an index, which nvFuser does not make itself.

        An invalid index reads the first element, and `launch` asserts afterwards that there was none.
        """
        fd = self.fd
        self.checks.append(valid := op(fd, "bitwise_and", op(fd, "ge", index, low), op(fd, "lt", index, size)))
        wrapped = op(fd, "where", op(fd, "lt", index, 0), op(fd, "add", index, size), index) if low else index
        return op(fd, "where", valid, wrapped, 0)

    def _uniform(self, seed: Proxy, offset: Any, shape: Shape, steps: Shape, pattern: Any) -> Val:
        def on_host(state: Proxy) -> Val:
            if state.ndim:
                raise Unsupported("a seed on the device")
            return self.fd.scalar(f"int(inputs[{self.region.inputs.index(state)}])", torch.int64)

        state = on_host(seed), on_host(offset) if isinstance(offset, Proxy) else offset
        return arithmetic.uniform(self.fd, *state, movement.iota(self.fd, shape, steps), pattern)

    def _value(self, node: Node) -> Val:
        """Translate a node that computes a new tensor."""
        name, out, fd = prims.short_name(node.op), node.result, self.fd
        if node in self.moments:
            return self._moment(node)
        if name == "uniform":
            return self._uniform(*node.args[:-1])
        args = [self.memory.get(arg) if isinstance(arg, Proxy) else arg for arg in node.args]
        if name in _REDUCTIONS:
            x, dims = args
            # As in torch, the sum of any integers is an int64.
            dtype = torch.int64 if name == "sum" and not out.dtype.is_floating_point else out.dtype
            reduced = fd.call(_REDUCTIONS[name], x, [*dims], True, dtype=dtype, shape=out.shape, filled=x.filled)
            return arithmetic.cast(fd, reduced, out.dtype)
        if name in _RULES:
            return _RULES[name](self, node, *args)
        return arithmetic.pointwise(fd, name, args, out.dtype)

    def _laid_out(self, proxy: Proxy) -> Val:
        """Return a copy of an output's value with its dimensions in memory in the order of the proxy's strides."""
        value, order = self.memory.get(proxy), movement.outer_first(proxy.strides)
        ranks = [proxy.ndim - 1 - order.index(dim) for dim in range(proxy.ndim)]
        return self.fd.copy("stride_order", value, ranks) if ranks else self.fd.copy("set", value)

    def run(self) -> tuple[str, str]:
        """Return the sources of `define` and `launch`."""
        for node in self.region.nodes:
            if prims.short_name(node.op) in prims.ONLY_IN_TRITON or node.op.kind is Kind.PRODUCT:
                raise Unsupported(f"it has no {prims.short_name(node.op)}")
            if node.op.kind is Kind.VIEW:
                self.memory.add_view(node.result, node.args[0])
            elif node.op.kind is Kind.WRITE:
                self.memory.put(node.args[0], self.memory.get(node.args[1]))
            else:
                self.memory.put(node.result, self._value(node))
        outputs = [self.fd.output(self._laid_out(proxy)) for proxy in self.region.outputs]
        checks = [self.fd.output(valid) for valid in dict.fromkeys(self.checks)]
        after = [f'torch._assert_async({valid}.all(), "an index is out of range")' for valid in checks]
        after += self.memory.store(outputs)
        define, arguments = self.fd.finish()
        lines = ["results = execute([", *(f"    {argument}," for argument in arguments), "])", *after]
        launch = "".join(f"    {line}\n" for line in (*lines, f"return results[:{len(outputs)}]"))
        return define, f"def launch(execute, *inputs):\n{launch}"


# The primitives with a rule of their own. It takes the translator, the node, and the node's translated arguments.
_RULES: dict[str, Callable[..., Val]] = {
    "cast": lambda t, node, x, dtype: arithmetic.cast(t.fd, x, dtype),
    "copy": lambda t, node, x, shape: x,
    "full": lambda t, node, shape, value, dtype, device: movement.full(t.fd, shape, value, dtype),
    "iota": lambda t, node, shape, steps, device: movement.iota(t.fd, shape, steps),
    "take": lambda t, node, x, index, dim: movement.take(t.fd, x, index, dim, node.result.shape),
    "embed": _Translator._embed,
    "in_range": _Translator._in_range,
}


def scalars_of(region: Trace) -> list[Symbol]:
    """Return the symbols that are only operands of arithmetic, and so affect no shape in the definition."""
    shaping = [*region.inputs]
    for node in region.nodes:
        operands = node.op.kind is Kind.POINTWISE and node.op is not prims.OPS["in_range"]
        shaping += (*node.outputs, *(arg for arg in node.args if not (operands and isinstance(arg, Expression))))
    fixed = symbols_in((), shaping)
    return [symbol for symbol in region.symbols if symbol not in fixed]


def translate(region: Trace) -> tuple[str, str]:
    """Return the sources of `define` and `launch`, or raise Unsupported if nvFuser cannot express the region."""
    return _Translator(region).run()
