"""Has large matrix products write their results to memory from an executor's own allocator.

The C++ executor keeps a pool of large blocks, which are faster to get than fresh memory from torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from jitcore.ir import layout
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.values import Allocator, Proxy

# The last two arguments of each of these ops are the matrices that it multiplies.
_PRODUCTS = {"aten.mm.default": torch.mm, "aten.addmm.default": torch.addmm, "aten.bmm.default": torch.bmm}


def _product(fn: Callable[..., Tensor], allocate: Allocator, *args: Tensor, **kwargs: Any) -> Tensor:
    """Run the product `fn` with an `out` tensor from `allocate`."""
    shape = (*args[-2].shape[:-1], args[-1].shape[-1])
    out = allocate(shape, layout.contiguous_strides(shape), args[-1].dtype)
    return fn(*args, **kwargs, out=out).data  # `.data` is at version 0, as a new tensor would be


def place_products(trace: Trace, *, allocators: Callable[[Proxy], Allocator | None]) -> Trace:
    """Return the trace with a `pooled_` op in place of each product for whose result `allocators` has an allocator."""

    @cache
    def pooled(fn: Callable[..., Tensor], allocate: Allocator) -> Op:
        return Op(trace.names.fresh(f"pooled_{fn.__name__}"), partial(_product, fn, allocate), Kind.LIBRARY)

    def place(node: Node) -> Node:
        if (fn := _PRODUCTS.get(node.op.name)) and (allocate := allocators(node.result)):
            return replace(node, op=pooled(fn, allocate))
        return node

    return trace.derive("place products", [*map(place, trace.nodes)])
