"""Building and launching a Triton kernel."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from typing import Any

import torch

from jitcore import codegen
from jitcore.executors.kernel import Kernel, distinct_bytes
from jitcore.executors.protocol import Program
from jitcore.executors.triton import schedule
from jitcore.executors.triton.emitter import Emitter

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n\n"
# Eager neither contracts a multiply and an add across ops nor flushes denormals.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_POINTERS = {
    torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64", torch.bool: "*i1",
    torch.uint8: "*u8", torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64",
}  # fmt: skip


def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter, which Triton decides as it is imported."""
    if "triton" not in sys.modules:
        return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")
    return type(sys.modules["triton"].language.sum).__name__ == "InterpretedFunction"


@lru_cache(maxsize=4096)
def _load(name: str, source: str) -> Any:
    """One function for each source, so that repeated layers compile once."""
    function = codegen.define(name, source, {})
    if interpreting():
        from jitcore.executors.triton import interpreter

        function.fn.__globals__["libdevice"] = interpreter.Libdevice()
    return function


class TritonProgram(Program):
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.schedule = schedule.choose(kernel)
        emitter = Emitter(kernel, self.schedule)
        self.source = _HEADER + emitter.source
        self.programs = -(-kernel.x.size // self.schedule.x_block)
        if self.schedule.looped:
            once = distinct_bytes((s.tensor, s.index) for s in kernel.loads if s.tensor and s in kernel.varying)
            self.bytes_reread = emitter.bytes_loaded - once
        self._used, self._pointers = emitter.used, emitter.pointers
        self._device = next(iter(emitter.pointers)).device
        self._blocks = {"XBLOCK": self.schedule.x_block} | (
            {"RBLOCK": self.schedule.r_block} if kernel.r.size > 1 else {}
        )

    @cached_property
    def _function(self) -> Any:
        return _load(self.kernel.name, self.source)

    @cached_property
    def _options(self) -> dict[str, Any]:
        from triton.backends.nvidia.compiler import CUDAOptions

        return {"num_warps": self.schedule.warps} | {k: v for k, v in _OPTIONS.items() if hasattr(CUDAOptions, k)}

    def _surroundings(self) -> AbstractContextManager[Any]:
        if interpreting():
            from jitcore.executors.triton import interpreter

            return interpreter.like_a_gpu()
        # Triton launches on the current device, and that device's current stream.
        return nullcontext() if self._device.index == torch.cuda.current_device() else torch.cuda.device(self._device)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = tuple(
            torch.empty_strided(*p.layout, dtype=p.dtype, device=p.device) for p in self.kernel.region.outputs
        )
        launch = self._function[(self.programs,)]
        with self._surroundings():
            launch(*[inputs[position] for position in self._used], *outputs, **self._blocks, **self._options)
        return outputs

    def build(self, capability: int) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        if interpreting():
            raise RuntimeError("Triton cannot compile in a process that has TRITON_INTERPRET set")
        signature = {name: _POINTERS[proxy.dtype] for proxy, name in self._pointers.items()}
        aligned = [n for n, proxy in enumerate(self._pointers) if proxy.offset * proxy.dtype.itemsize % 16 == 0]
        hints = {(n,): [["tt.divisibility", 16]] for n in aligned}  # as a launch would find them
        source = ASTSource(self._function, signature | dict.fromkeys(self._blocks, "constexpr"), self._blocks, hints)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=self._options)
