"""Building and launching a Triton kernel."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from typing import Any

import torch

from jitcore import codegen
from jitcore.executors import first_launch
from jitcore.executors.kernel import Kernel
from jitcore.executors.protocol import Program
from jitcore.executors.triton import schedule, tuning
from jitcore.executors.triton.emitter import Emitter

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n\n"
# Eager neither contracts a multiply and an add across ops nor flushes denormals.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_TUNE_ABOVE = 16 << 20  # bytes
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


class Variant:
    """A kernel under one schedule."""

    def __init__(self, kernel: Kernel, chosen: schedule.Schedule) -> None:
        self.name, self.emitter = kernel.name, Emitter(kernel, chosen)
        self.source = _HEADER + self.emitter.source
        # `debug` keeps the asserts on indices, and would add others on every integer op.
        self.wanted = {**_OPTIONS, "num_warps": chosen.warps, "debug": kernel.validates, "sanitize_overflow": False}
        self._direct: Any = None

    @cached_property
    def function(self) -> Any:
        return _load(self.name, self.source)

    @cached_property
    def options(self) -> dict[str, Any]:
        from triton.backends.nvidia.compiler import CUDAOptions

        return {name: value for name, value in self.wanted.items() if hasattr(CUDAOptions, name)}

    def launch(self, arguments: list[Any]) -> None:
        """On the current device and its current stream."""
        grid = (self.emitter.programs, 1, 1)
        # Triton specialises on which pointers are multiples of 16. While they all are, skip its argument binding.
        aligned = not any(type(argument) is not int and argument.data_ptr() & 15 for argument in arguments)
        if aligned and self._direct:
            self._direct(*arguments)
        elif (compiled := self.function[grid](*arguments, **self.options)) and aligned:
            self._direct = compiled[grid]


class TritonProgram(Program):
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.device, self.interpreted = kernel, kernel.device, interpreting()
        self.schedule = schedule.choose(kernel)
        self._use(Variant(kernel, self.schedule))
        emitter = self.variant.emitter
        inputs = enumerate(kernel.region.inputs)
        self._taken = [(position, proxy in emitter.seeds) for position, proxy in inputs if proxy in emitter.parameters]
        donors = {out: kernel.region.inputs.index(donor) for out, donor in kernel.reuse.items()}
        self._outputs = [(out, donors.get(out)) for out in kernel.region.outputs]

    def _use(self, variant: Variant) -> None:
        self.variant, self.source = variant, variant.source
        self.programs, self.bytes_reread = variant.emitter.programs, variant.emitter.bytes_reread

    def _surroundings(self) -> AbstractContextManager[Any]:
        if self.interpreted:
            from jitcore.executors.triton import interpreter

            return interpreter.like_a_gpu()
        return nullcontext() if self.device.index == torch.cuda.current_device() else torch.cuda.device(self.device)

    def _run(self, variant: Variant, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        outputs = [
            inputs[donor]
            if donor is not None and self.verified
            else torch.empty_strided(*p.layout, dtype=p.dtype, device=p.device)
            for p, donor in self._outputs
        ]
        with self._surroundings():
            variant.launch([int(inputs[n]) if by_value else inputs[n] for n, by_value in self._taken] + outputs)
        return tuple(outputs)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._run(self.variant, inputs)

    def tune(self, inputs: Sequence[torch.Tensor]) -> None:
        others = list(schedule.alternatives(self.kernel, self.schedule))
        if not others or not _worth_tuning(self):
            return
        variants = [self.variant, *(Variant(self.kernel, other) for other in others)]
        copies, _ = first_launch.scratch(self.kernel.region, inputs)
        key = repr((_identify(self.device), [p.dtype for p in self.variant.emitter.parameters], self.source, others))
        with self._surroundings():
            best = tuning.fastest(key, len(variants), lambda n: _time(lambda: self._run(variants[n], copies)))
        if best:
            first_launch.check(lambda *args: self._run(variants[best], args), self.kernel.region, inputs)
            self._use(variants[best])

    def build(self, capability: int) -> Any:
        from triton import compile as compile_kernel
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        if interpreting():
            raise RuntimeError("Triton cannot compile in a process that has TRITON_INTERPRET set")
        parameters, seeds = self.variant.emitter.parameters, self.variant.emitter.seeds
        signature = {name: "i64" if p in seeds else _POINTERS[p.dtype] for p, name in parameters.items()}
        aligned = [n for n, p in enumerate(parameters) if p not in seeds and p.offset * p.dtype.itemsize % 16 == 0]
        hints = {(n,): [["tt.divisibility", 16]] for n in aligned}  # as a launch would find them
        source = ASTSource(self.variant.function, signature, {}, hints)
        return compile_kernel(source, target=GPUTarget("cuda", capability, 32), options=self.variant.options)


def _worth_tuning(program: TritonProgram) -> bool:
    large = program.kernel.bytes_read + program.kernel.bytes_written >= _TUNE_ABOVE
    return large and not program.interpreted and not torch.cuda.is_current_stream_capturing()


def _identify(device: torch.device) -> tuple[str, str]:
    import triton

    return triton.__version__, torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _time(run: Callable[[], Any]) -> float:
    from triton.testing import do_bench

    return do_bench(run, warmup=2, rep=10, return_mode="median")
