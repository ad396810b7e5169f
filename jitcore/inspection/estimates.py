"""Estimates how long a step takes on a GPU. This is a model, which has never been compared with a timing.

A step takes as long as the slowest of three things needs: moving its bytes, issuing its instructions, and the products
of a matmul, convolution or attention. The launch adds to that. Caches, latency and occupancy are left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jitcore.ir import prims, traits
from jitcore.ir.attention.lowered import score_bytes
from jitcore.ir.sizes import hint, hints
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel import arithmetic
from jitcore.kernel.attention import AttentionKernel
from jitcore.kernel.description import Kernel, ProductSubKernel, SubKernel
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.integers import is_small_integer
from jitcore.kernel.machines import LAUNCH_SECONDS, Machine
from jitcore.kernel.scalars import REDUCTIONS

# The shares of a GPU's peak rates that a good kernel is taken to reach.
_OF_BANDWIDTH, _OF_ISSUE_SLOTS, _OF_PRODUCTS = 0.9, 0.8, 0.7
_LANES = 128  # of a multiprocessor: each issues one instruction a cycle
# The floating-point operations that a multiprocessor's tensor cores do in a cycle, on half types, by architecture.
_TENSOR_RATES = {80: 2048, 90: 4096, 100: 8192}
_OTHER_TENSOR_RATE = 512
_DIVISION, _REDUCTION = 3, 3  # the instructions to divide an index, and to reduce one element
_VECTOR = 8  # elements


class Estimate(NamedTuple):
    """A step's time, and what takes most of it: "memory", "instructions", "products" or "launch"."""

    microseconds: float
    bound: str


def _estimate(machine: Machine, moved: int, **cycles: float) -> Estimate:
    """Return the estimate for a step that moves these bytes, and takes these `cycles` on each multiprocessor."""
    seconds = {"memory": moved / (machine.bandwidth * _OF_BANDWIDTH)}
    seconds |= {name: count / machine.clock for name, count in cycles.items()}
    bound = max(seconds, key=seconds.__getitem__)
    return Estimate((seconds[bound] + LAUNCH_SECONDS) * 1e6, bound if seconds[bound] > LAUNCH_SECONDS else "launch")


def _access_instructions(index: Index, dtype: torch.dtype, innermost: Variable) -> float:
    """Return the instructions for each element of a load or a store. Neighbours share a vector, and its address."""
    divisions = sum((m.divisor != 1) + (m.divisor * m.size != getattr(m.base, "size", 0)) for m, _ in index.terms)
    steps = [scale for m, scale in index.terms if m.divisor == 1 and innermost in Index(0, ((m, 1),)).variables()]
    is_vector = steps in ([], [1])
    return (1 + _DIVISION * divisions) / (_VECTOR if is_vector else 1) + (dtype in prims.HALVES)


def _product_instructions(subkernel: ProductSubKernel) -> float:
    """Return the instructions of a subkernel with products, nearly all of which are in its loops over the terms."""
    varying = [s for s in subkernel.scalars if subkernel.r in subkernel.depends[s] and s.op not in ("index", "inside")]
    each = 0.0
    for scalar in varying:
        is_rounded = scalar.dtype in prims.HALVES and not is_small_integer(scalar)
        count = is_rounded + (
            1 / _VECTOR if scalar.op == "load" else arithmetic.of_primitive(scalar.op, scalar.value) or 1
        )
        each += count if subkernel.x in subkernel.depends[scalar] else count * hint(subkernel.row.size) / _VECTOR
    return (each / len(subkernel.dots) + 1) * hint(subkernel.points)


def _subkernel_instructions(subkernel: SubKernel) -> float:
    if isinstance(subkernel, ProductSubKernel):
        return _product_instructions(subkernel)
    innermost = subkernel.x if subkernel.r.size == 1 or (subkernel.reduces and subkernel.by_columns) else subkernel.r
    operands = {operand for scalar in subkernel.scalars for operand in scalar.operands}
    each = 0.0
    for scalar in (scalar for scalar in subkernel.scalars if innermost in subkernel.depends[scalar]):
        if scalar.op == "load":
            each += _access_instructions(scalar.index, scalar.dtype, innermost)
        elif scalar.op != "index":
            is_rounded = scalar.dtype in prims.HALVES and scalar in operands
            each += (arithmetic.of_primitive(scalar.op, scalar.value) or scalar.op != "cast") + is_rounded
    each += sum(_access_instructions(s.index, s.tensor.dtype, innermost) for s in subkernel.stores)
    each += _REDUCTION * sum(scalar.op in REDUCTIONS for scalar in subkernel.scalars)
    return each * hint(subkernel.points)


def kernel_instructions(kernel: Kernel) -> float:
    """Return about how many instructions all the threads of a kernel issue, without compiling it.

    `make bench` compares this with a count of the machine code.
    """
    return sum(map(_subkernel_instructions, kernel.subkernels))


def _of_attention(kernel: AttentionKernel) -> Estimate:
    """Return the estimate for a kernel of attention if it skips no block. Which it does skip depends on values."""
    machine, counted = kernel.machine, (s for s in kernel.scalars if s.operands and s.op != "cast")
    each = sum(arithmetic.of_primitive(scalar.op, scalar.value) or 1 for scalar in counted) + _REDUCTION
    instructions = each * kernel.points / (machine.processors * _LANES * _OF_ISSUE_SLOTS)
    products = _product_cycles(kernel.products, next(kernel.tensors())[1].dtype, machine)
    return _estimate(machine, kernel.bytes_read + kernel.bytes_written, instructions=instructions, products=products)


def _product_cycles(operations: int, dtype: torch.dtype, machine: Machine) -> float:
    """Return the cycles that each multiprocessor takes for its share of the operations of matrix products."""
    rate = _TENSOR_RATES.get(machine.capability, _OTHER_TENSOR_RATE) if dtype in prims.HALVES else 2 * _LANES
    return operations / (machine.processors * rate * _OF_PRODUCTS)


def of_kernel(kernel: Kernel) -> Estimate:
    machine = kernel.machine
    if isinstance(kernel, AttentionKernel):
        return _of_attention(kernel)
    cycles = kernel_instructions(kernel) / (machine.processors * _LANES * _OF_ISSUE_SLOTS)
    return _estimate(machine, kernel.bytes_read + kernel.bytes_written, instructions=cycles)


def _with_repeated_heads(args: Sequence[Any]) -> list[Any]:
    """Return attention's arguments with the first one's count of heads in all, as the formulas of torch 2.11 demand."""
    heads = args[0].shape[1]
    return [x.new_empty(len(x), heads, *x.shape[2:]) if getattr(x, "ndim", 0) == 4 else x for x in args]


def _operations(node: Node) -> int:
    """Return the floating-point operations of a matmul, convolution or attention, and 0 for any other op."""
    from torch.utils.flop_counter import flop_registry  # it imports Triton

    if scores := score_bytes(node):
        query, _, value = node.args[:3]
        return 2 * scores // max(query.dtype.itemsize, 4) * hint(query.shape[3] + value.shape[3])
    packet = getattr(node.op.fn, "overloadpacket", None)
    if traits.name(node) in ("addmm_", "baddbmm_"):
        packet = getattr(torch.ops.aten, traits.name(node).removesuffix("_"))
    if (formula := flop_registry.get(packet)) is None:
        return 0

    def on_meta(leaf: object) -> object:
        return torch.empty(hints(leaf.shape), device="meta") if isinstance(leaf, Proxy) else hint(leaf)

    args, kwargs, result = map_leaves(on_meta, (node.args, node.kwargs, node.result))
    if traits.name(node).strip("_").startswith("scaled_dot_product"):
        args = _with_repeated_heads(args)
    return formula(*args, **kwargs, out_val=result)


def of_library_call(node: Node, moved: int, machine: Machine) -> Estimate:
    if not (operations := _operations(node)):
        return _estimate(machine, moved)
    return _estimate(machine, moved, products=_product_cycles(operations, node.inputs[0].dtype, machine))
