"""A region of primitives as the source of two functions: `define`, for nvFuser, and `launch`, which runs it."""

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
    def __init__(self, region: Trace) -> None:
        self.region, self.fd = region, Definition(region)
        self.memory = Memory(self.fd, region)
        self.written = region.written()
        self.makers = {node.result: node for node in region.nodes if node.result}
        self.moments: dict[Node, tuple[Node, int]] = {}  # a mean or a sum of squares: its first sum, and which it is
        self.checks: list[Val] = []
        for node in region.nodes:
            self._find_moments(node)

    def _maker(self, value: Any, name: str) -> Node | None:
        node = self.makers.get(value) if isinstance(value, Proxy) and value.storage not in self.written else None
        return node if node and node.op is prims.OPS[name] else None

    def _find_moments(self, squares: Node) -> None:
        """Note a variance that one op was decomposed to, for `var_mean` to find it in a single pass."""
        square = self._maker(squares.args[0], "mul") if squares.op is prims.OPS["sum"] else None
        deviation = square and square.args[0] is square.args[1] and self._maker(square.args[0], "sub")
        mean = deviation and self._maker(deviation.args[1], "div")
        total = mean and self._maker(mean.args[0], "sum")
        if not (deviation and mean and total) or total.origin != squares.origin or mean.origin != squares.origin:
            return
        x, dims = total.args
        alike = deviation.args[0] is x and squares.args[1] == dims and mean.args[1] == prod(x.shape[d] for d in dims)
        if alike and x.storage not in self.written:
            self.moments |= {mean: (total, 1), squares: (total, 0)}

    def _moment(self, node: Node) -> Val:
        total, which = self.moments[node]
        (x, dims), out = total.args, node.result
        both = self.fd.call(
            "var_mean", movement.filled(self.fd, self.memory.get(x)), [*dims], 0, True, dtype=out.dtype, shape=None
        )
        value = self.fd.assign(f"{both}[{which}]", out.dtype, out.shape, filled=True)
        return value if which else op(self.fd, "mul", value, x.numel // out.numel)

    def _pieces(self, node: Node) -> tuple[list[Proxy], int] | None:
        """The operands and the dimension of the `cat` that ends in this `embed`."""
        shape, chain = node.args[2], [node]
        while (earlier := self._maker(chain[0].args[1], "embed")) and earlier.args[2] == shape:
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
        fd = self.fd
        if not isinstance(rest, Val):
            return movement.pad(fd, x, rest, shape, starts)
        if found := self._pieces(node):
            pieces = [movement.filled(fd, self.memory.get(piece)) for piece in found[0]]
            return fd.call("cat", pieces, found[1], dtype=x.dtype, shape=shape, filled=True)
        inside = movement.pad(fd, movement.full(fd, movement.shape_of(x), True, torch.bool), False, shape, starts)
        return arithmetic.pointwise(fd, "where", [inside, movement.pad(fd, x, 0, shape, starts), rest], x.dtype)

    def _in_range(self, node: Node, index: Val, low: int, size: int) -> Val:
        """nvFuser checks no index. A bad one reads the first element, and `launch` asserts that there was none."""
        fd = self.fd
        self.checks.append(valid := op(fd, "bitwise_and", op(fd, "ge", index, low), op(fd, "lt", index, size)))
        wrapped = op(fd, "where", op(fd, "lt", index, 0), op(fd, "add", index, size), index) if low else index
        return op(fd, "where", valid, wrapped, 0)

    def _value(self, node: Node) -> Val:
        name, out, fd = prims.short_name(node.op), node.result, self.fd
        if node in self.moments:
            return self._moment(node)
        if name == "uniform":
            if node.args[0].ndim:
                raise Unsupported("a seed on the device")
            seed = fd.scalar(f"int(inputs[{self.region.inputs.index(node.args[0])}])", torch.int64)
            return arithmetic.uniform(fd, seed, out.shape)
        args = [self.memory.get(arg) if isinstance(arg, Proxy) else arg for arg in node.args]
        if name in _REDUCTIONS:
            x, dims = args
            return fd.call(_REDUCTIONS[name], x, [*dims], True, dtype=out.dtype, shape=out.shape, filled=x.filled)
        if name in _RULES:
            return _RULES[name](self, node, *args)
        return arithmetic.pointwise(fd, name, args, out.dtype)

    def _laid_out(self, proxy: Proxy) -> Val:
        value, order = self.memory.get(proxy), movement.outer_first(proxy.strides)
        ranks = [proxy.ndim - 1 - order.index(dim) for dim in range(proxy.ndim)]
        return self.fd.copy("stride_order", value, ranks) if ranks else self.fd.copy("set", value)

    def run(self) -> tuple[str, str]:
        for node in self.region.nodes:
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


# Each gets the translator, the node, and the node's arguments with values for proxies.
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
    """The symbols that are only ever operands, and so shape nothing in the definition."""
    shaping = [*region.inputs]
    for node in region.nodes:
        operands = node.op.kind is Kind.POINTWISE and node.op is not prims.OPS["in_range"]
        shaping += (*node.outputs, *(arg for arg in node.args if not (operands and isinstance(arg, Expression))))
    fixed = symbols_in((), shaping)
    return [symbol for symbol in region.symbols if symbol not in fixed]


def translate(region: Trace) -> tuple[str, str]:
    """Raises Unsupported for a region that nvFuser cannot express."""
    return _Translator(region).run()
