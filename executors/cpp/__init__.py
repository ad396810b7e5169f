"""The C++ executor, which compiles kernels for CPU tensors. It is used only when the user names it.

A Kernel enters and a `CppProgram` leaves. Start reading at `program.py`, which picks for each subkernel one of the loop
nests in `columns.py`, `rows.py`, `tiles.py` and `dots.py`. `strips.py` and `simd.py` write the innermost loop, and
`writer.py` and `operations.py` its statements. `batches.py` has `toolchain.py` compile the source, `calling.py`
launches it, and `memory.py` allocates large results. `products.py` runs small matrix products, which are not kernels.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import torch

from jitcore import _torch
from jitcore.executors.cpp import memory, products, toolchain
from jitcore.executors.cpp.program import CppProgram, read_context
from jitcore.executors.protocol import Convention, Executor, Function, Program
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Allocator, Proxy
from jitcore.kernel import machines
from jitcore.kernel.description import Kernel
from jitcore.kernel.product import Product


class CppExecutor(Executor):
    """The executor that builds each kernel with the system's C++ compiler."""

    name, machine = "cpp", machines.CPU

    def obstacle(self, device: torch.device, *, planning: bool) -> str | None:
        if device.type != "cpu" and not (planning and device.type == "meta"):
            return f"it does not run {device.type} tensors"
        try:
            toolchain.find()
        except toolchain.Unavailable as error:
            return str(error)
        return None

    def run_time_symbols(self, region: Trace) -> Collection[Symbol]:
        return region.symbols

    def _allocator(self, result: Proxy) -> Allocator | None:
        return memory.pooled if memory.is_large(result) else None

    def _fuses_product(self, node: Node, has_computed_weights: bool) -> bool:
        # The library is as fast on weights that it can read as they are, unless it has no kernel for their type.
        return has_computed_weights or _torch.multiplies_slowly_on_cpu(node.inputs[0].dtype)

    def _expect_product(self, product: Product) -> None:
        with suppress(toolchain.Unavailable):
            products.prepare(product, toolchain.find())

    def _multiplies(self, product: Product) -> bool:
        try:
            return products.is_faster(product, toolchain.find())
        except toolchain.Unavailable:  # the compiler has gone since the forward was compiled
            return False

    def _multiplier(self, product: Product) -> tuple[Function, Convention]:
        return products.function(product, toolchain.find()), Convention(read_context, (), (), takes_tensors=True)

    def translate(self, kernel: Kernel) -> Program:
        return CppProgram(kernel)
