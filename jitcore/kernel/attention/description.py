"""The kernels of attention: its forward, its backward, and the one that finds which blocks a mask keeps.

Each is a `Kernel` whose region is a single node, which torch can run in its place. It has no subkernels. Only the
Triton executor translates it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from jitcore._process import cached_property
from jitcore.ir.attention.chunks import Inputs
from jitcore.ir.sizes import hints
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel.attention.points import Element, Point
from jitcore.kernel.description import Kernel
from jitcore.kernel.scalars import Scalar, in_order


@dataclass(eq=False, kw_only=True)
class AttentionKernel(Kernel):
    """What the three kernels share."""

    point: Point
    keeps: Scalar | None  # the mask, or None if it keeps every point
    block: int  # the side of the blocks in a table of runs

    @property
    def roots(self) -> list[Scalar]:
        """The expressions that the kernel evaluates at each point."""
        return [self.keeps] if self.keeps else []

    @property
    def named(self) -> dict[str, Any]:
        """The tensors that the kernel reads and writes, apart from the operands, by their roles. Some may be None."""
        raise NotImplementedError

    @property
    def products(self) -> int:
        """The floating-point operations of its matrix products, if no block is skipped."""
        return 0

    @cached_property
    def scalars(self) -> list[Scalar]:
        return in_order(self.roots)

    @property
    def points(self) -> int:
        return prod(hints([variable.size for variable in self.point.variables]))

    @property
    def device(self) -> torch.device:
        return self.region.nodes[0].outputs[0].device if self.region.outputs else self.region.inputs[0].device

    @property
    def validates(self) -> bool:
        return any(scalar.op == "in_range" for scalar in self.scalars)

    @cached_property
    def signature(self) -> str:
        region, (node,) = self.region, self.region.nodes
        numbers: dict[Any, int] = {item: n for n, item in enumerate((*region.inputs, *region.outputs, *self.scalars))}

        def anonymous(leaf: Any) -> Any:
            return f"value {numbers[leaf]}" if isinstance(leaf, (Proxy, Scalar)) else leaf

        tensors = [(p.dtype, p.device, p.layout, p.offset) for p in (*region.inputs, *region.outputs)]
        steps = [(s.op, s.dtype, s.operands, s.tensor, s.value) for s in self.scalars]
        parts = self.name, self.block, self._options, region.symbols, tensors, node.args, self.named, steps, self.roots
        return hashlib.sha256(repr(map_leaves(anonymous, parts)).encode()).hexdigest()

    @property
    def _options(self) -> Any:
        """Whatever else decides what the kernel computes."""
        raise NotImplementedError

    def tensors(self) -> Iterator[tuple[str, Proxy]]:
        """Yield each tensor that the kernel touches, with a name for it. A tensor may come several times."""
        yield from ((name, tensor) for name, tensor in self.named.items() if tensor)
        operands = dict.fromkeys(scalar.tensor for scalar in self.scalars if scalar.tensor)
        yield from ((f"operand{n}", tensor) for n, tensor in enumerate(operands))

    @property
    def bytes_read(self) -> int:
        return sum(tensor.nbytes for tensor in {tensor for _, tensor in self.tensors()} - {*self.region.outputs})

    @property
    def bytes_written(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.region.outputs, *self.region.nodes[0].writes))


@dataclass(eq=False, kw_only=True)
class RunsKernel(AttentionKernel):
    """Makes the table that `MaskRuns` describes."""

    by_keys: bool

    @property
    def named(self) -> dict[str, Any]:
        return {"runs": self.region.outputs[0]}

    @property
    def _options(self) -> Any:
        return self.by_keys


@dataclass(eq=False, kw_only=True)
class _Direction(AttentionKernel):
    inputs: Inputs
    allows_tf32: bool
    modified: Scalar  # the score after the score function
    runs: Proxy | None  # by queries; None if there is no mask

    @property
    def roots(self) -> list[Scalar]:
        return [*super().roots, self.modified]

    @property
    def named(self) -> dict[str, Any]:
        return {"query": self.inputs.query, "key": self.inputs.key, "value": self.inputs.value, "runs": self.runs}

    @property
    def group(self) -> int:
        """The number of heads that share their keys and values."""
        return self.inputs.query.shape[1] // self.inputs.key.shape[1]

    @property
    def head_sizes(self) -> tuple[int, int]:
        """The sizes of the heads of the keys, and of those of the values."""
        return self.inputs.key.shape[3], self.inputs.value.shape[3]


@dataclass(eq=False, kw_only=True)
class ForwardKernel(_Direction):
    """Makes the result, the logsumexp and the maxima of the scores, which are its region's outputs."""

    parts: int  # the keys are divided among this many programs, as `SplitForward` describes

    @property
    def packs_heads(self) -> bool:
        return packs_heads(self.inputs, self.runs, self.block)

    @property
    def named(self) -> dict[str, Any]:
        return super().named | dict(zip(("out", "lse", "maxima"), self.region.outputs))

    @property
    def products(self) -> int:
        return 2 * self.points * sum(self.head_sizes)

    @property
    def _options(self) -> Any:
        return self.allows_tf32, self.parts


def packs_heads(inputs: Inputs, runs: Proxy | None, block: int) -> bool:
    """Return whether one tile takes the queries of all the heads that share their keys, which are then read once."""
    _, heads, queries, _ = inputs.sizes
    group = heads // inputs.key.shape[1]
    return type(queries) is int and group > 1 and group * queries <= block and (runs is None or runs.shape[1] == 1)


@dataclass(eq=False, kw_only=True)
class BackwardKernel(_Direction):
    """Makes the gradients. Some programs own a block of queries, and the others a block of keys."""

    runs_by_keys: Proxy | None
    lse: Proxy
    grad_out: Proxy
    delta: Proxy  # for each query, what the softmax's derivative subtracts from the gradient of each probability
    gradients: tuple[Proxy | None, ...]  # of query, key and value
    grad_score: Scalar  # the gradient of the score before the score function
    sums: list[tuple[Element, Scalar]]  # where to add the gradient of each lookup, and that gradient

    @property
    def roots(self) -> list[Scalar]:
        of_sums = (scalar for element, grad in self.sums for scalar in (*element.coordinates, grad))
        return [*super().roots, self.grad_score, *of_sums]

    @property
    def named(self) -> dict[str, Any]:
        own = {"runs_by_keys": self.runs_by_keys, "lse": self.lse, "grad_out": self.grad_out, "delta": self.delta}
        sums = {f"sum{n}": element.tensor for n, (element, _) in enumerate(self.sums)}
        return super().named | own | sums | dict(zip(("grad_query", "grad_key", "grad_value"), self.gradients))

    @property
    def sweeps_queries(self) -> bool:
        """Whether any program owns a block of queries."""
        return bool(self.gradients[0] or self.sums)

    @property
    def sweeps_keys(self) -> bool:
        return any(self.gradients[1:])

    @property
    def products(self) -> int:
        keys, values = self.head_sizes
        return 2 * self.points * (self.sweeps_queries * (2 * keys + values) + self.sweeps_keys * 2 * (keys + values))

    @property
    def _options(self) -> Any:
        return self.allows_tf32
