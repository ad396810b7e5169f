"""Building and launching a Triton kernel."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, lru_cache
from typing import Any

import torch

from jitcore import codegen
from jitcore.executors import first_launch
from jitcore.executors.kernel import Kernel
from jitcore.executors.protocol import Program
from jitcore.executors.spelling import calculator
from jitcore.executors.triton import binaries, schedule, tuning
from jitcore.executors.triton.emitter import Emitter, needs_64_bits, reaches
from jitcore.ir.sizes import hint, hints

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

    def __init__(self, kernel: Kernel, chosen: schedule.Schedule, extents: schedule.Extents, wide: bool) -> None:
        self.name, self.emitter = kernel.name, Emitter(kernel, chosen, extents, wide)
        self.schedule, self.extents, self.wide = chosen, extents, wide
        self.source = _HEADER + self.emitter.source
        # `debug` keeps the asserts on indices, and would add others on every integer op.
        self.wanted = {**_OPTIONS, "num_warps": chosen.warps, "debug": kernel.validates, "sanitize_overflow": False}
        numbers = tuple(number for number, _ in self.emitter.numbers)
        layouts = tuple(out.layout for out in kernel.region.outputs)
        self.measure = calculator(kernel, (self.emitter.programs, numbers, layouts))
        self.device, self.interpreted = kernel.device, interpreting()
        self._loaded: dict[Any, Any] = {}

    @cached_property
    def function(self) -> Any:
        return _load(self.name, self.source)

    @cached_property
    def options(self) -> dict[str, Any]:
        from triton.backends.nvidia.compiler import CUDAOptions

        return {name: value for name, value in self.wanted.items() if hasattr(CUDAOptions, name)}

    def recipe(self, addresses: Sequence[int], numbers: Sequence[Any]) -> binaries.Recipe:
        """For pointers and numbers like these. A seed counts as an address."""
        emitter = self.emitter
        types = ["i64" if p in emitter.seeds else _POINTERS[p.dtype] for p in emitter.parameters]
        types += ["fp64" if type(n) is float else "i64" if abs(n) >> 31 else "i32" for n in numbers]
        names = [*emitter.parameters.values(), *(name for _, name in emitter.numbers)]
        multiples = tuple(n for n, value in enumerate((*addresses, *numbers)) if type(value) is int and not value & 15)
        return binaries.Recipe(self.function, tuple(zip(names, types)), multiples, tuple(self.options.items()))

    def recorded_recipe(self) -> binaries.Recipe:
        """As a launch with the recorded offsets and sizes would have it. Seeds are odd."""
        seeds = self.emitter.seeds
        addresses = [1 if p in seeds else hint(p.offset) * p.dtype.itemsize for p in self.emitter.parameters]
        return self.recipe(addresses, [number.hint for number, _ in self.emitter.numbers])

    def launch(self, programs: int, pointers: list[Any], numbers: tuple[Any, ...]) -> None:
        """On the current device and its current stream, without Triton's binding of arguments on each call."""
        if self.interpreted:
            self.function[programs, 1, 1](*pointers, *numbers, **self.options)
            return
        addresses = [pointer if type(pointer) is int else pointer.data_ptr() for pointer in pointers]
        key = (*[not a & 15 for a in addresses], *[type(n) is int and (not n & 15, not abs(n) >> 31) for n in numbers])
        if (binary := self._loaded.get(key)) is None:
            binary = self._loaded[key] = binaries.load(self.recipe(addresses, numbers), self.device)
        binary[programs, 1, 1](*pointers, *numbers)


class TritonProgram(Program):
    """`variant` serves the recorded sizes. Sizes that call for another schedule get a variant of their own."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.device, self.interpreted = kernel, kernel.device, interpreting()
        self._count = len(kernel.region.inputs)
        sizes = tuple((section.x.size, section.r.size) for section in kernel.sections)
        self._measure = calculator(kernel, (sizes, tuple(reaches(kernel))))
        key = self._key(hints(kernel.region.symbols))
        self._use(Variant(kernel, schedule.choose(kernel, key[0]), *key))
        self._variants: dict[Any, Variant] = {}
        emitter = self.variant.emitter
        inputs = enumerate(kernel.region.inputs)
        self._taken = [(position, proxy in emitter.seeds) for position, proxy in inputs if proxy in emitter.parameters]
        donors = {out: kernel.region.inputs.index(donor) for out, donor in kernel.reuse.items()}
        self._outputs = [(out, donors.get(out)) for out in kernel.region.outputs]

    def _use(self, variant: Variant) -> None:
        self.variant, self.source = variant, variant.source
        self.programs, self.bytes_reread = hint(variant.emitter.programs), variant.emitter.bytes_reread

    def _key(self, numbers: Sequence[Any]) -> tuple[schedule.Extents, bool]:
        sizes, extremes = self._measure(*numbers)
        return schedule.extents(self.kernel, sizes), needs_64_bits(extremes)

    def _variant_for(self, inputs: Sequence[Any], *, check: bool = True) -> Variant:
        key = self._key(inputs[self._count :])
        if key == (self.variant.extents, self.variant.wide):
            return self.variant
        if key not in self._variants:
            new = Variant(self.kernel, schedule.choose(self.kernel, key[0]), *key)
            if not check:
                return new
            twins = (v for v in self._variants.values() if (v.source, v.wanted) == (new.source, new.wanted))
            if (twin := next(twins, None)) is None:
                self._check(new, inputs)
            self._variants[key] = twin or new
        return self._variants[key]

    def _check(self, variant: Variant, inputs: Sequence[Any]) -> None:
        first_launch.check(lambda *args: self._run(variant, args, reuse=False), self.kernel.region, inputs)

    def _surroundings(self) -> AbstractContextManager[Any]:
        if self.interpreted:
            from jitcore.executors.triton import interpreter

            return interpreter.like_a_gpu()
        return nullcontext() if self.device.index == torch.cuda.current_device() else torch.cuda.device(self.device)

    def _run(self, variant: Variant, inputs: Sequence[Any], reuse: bool) -> tuple[torch.Tensor, ...]:
        programs, numbers, layouts = variant.measure(*inputs[self._count :])
        outputs = [
            inputs[donor]
            if donor is not None and reuse
            else torch.empty_strided(*layout, dtype=p.dtype, device=p.device)
            for (p, donor), layout in zip(self._outputs, layouts)
        ]
        pointers = [int(inputs[n]) if by_value else inputs[n] for n, by_value in self._taken]
        with self._surroundings():
            variant.launch(programs, pointers + outputs, numbers)
        return tuple(outputs)

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        variant = self._variant_for(inputs) if len(inputs) > self._count else self.variant
        return self._run(variant, inputs, self.verified)

    def tune(self, inputs: Sequence[Any]) -> None:
        first = self.variant
        others = list(schedule.alternatives(self.kernel, first.schedule))
        if not others or not _worth_tuning(self) or self._key(inputs[self._count :]) != (first.extents, first.wide):
            return
        variants = [first, *(Variant(self.kernel, other, first.extents, first.wide) for other in others)]
        copies, _ = first_launch.scratch(self.kernel.region, inputs)
        key = repr((_identify(self.device), [p.dtype for p in first.emitter.parameters], self.source, others))
        with self._surroundings():

            def measure(n: int) -> float:
                return _time(lambda: self._run(variants[n], copies, reuse=False))

            best = tuning.fastest(key, len(variants), measure, lambda: self.prepare(variants))
        if best:
            self._check(variants[best], inputs)
            self._use(variants[best])

    def prepare(self, variants: Sequence[Variant] = ()) -> None:
        # Whatever goes wrong here goes wrong again at the launch, where the next executor can take over.
        with suppress(Exception):
            for variant in () if self.interpreted else variants or [self.variant]:
                binaries.start(variant.recorded_recipe(), self.device)

    def build(self, capability: int) -> Any:
        from triton.backends.compiler import GPUTarget

        if interpreting():
            raise RuntimeError("Triton cannot compile in a process that has TRITON_INTERPRET set")
        return binaries.build(self.variant.recorded_recipe(), GPUTarget("cuda", capability, 32))


def _worth_tuning(program: TritonProgram) -> bool:
    large = program.kernel.bytes_read + program.kernel.bytes_written >= _TUNE_ABOVE
    return large and not program.interpreted and not torch.cuda.is_current_stream_capturing()


def _identify(device: torch.device) -> tuple[str, str]:
    import triton

    return triton.__version__, torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _time(run: Callable[[], Any]) -> float:
    from triton.testing import do_bench

    return do_bench(run, warmup=2, rep=10, return_mode="median")
