"""Plans a whole training step of GPT-2 and of Llama for an H100, beside eager and torch.compile. It needs no GPU.

The step is that of training.py. Every launch on the GPU counts, library calls too. Peak memory leaves out the
parameters and the optimizer's state.

Eager and torch.compile run on fake tensors, whose memory is followed as they are made and freed. A `_foreach_` op
counts as one launch, although it takes several. torch.compile is given the forward and the rest of the step as two
functions, since it would split the step there, and a step count on the device, as it would make for itself.
Its padding of matmuls is off, since that is decided by timing.
"""

from __future__ import annotations

from benchmarks import fake_h100  # noqa: F401  isort: skip  (must precede torch)

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._inductor import config
from torch._subclasses.fake_tensor import FakeTensorMode

import jitcore
from benchmarks import inductor_plan
from benchmarks.training import BATCH, LENGTH, MODELS, halves, whole

MIB = 2**20


class Memory(inductor_plan.Recorder):
    """Also follows the memory of the tensors that are made while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self.live = self.peak = 0

    def _change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.update(tensor.untyped_storage() for tensor in inductor_plan.tensors((args, kwargs)))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.outputs.clear()
        for storage in (tensor.untyped_storage() for tensor in inductor_plan.tensors(result) if tensor.is_cuda):
            if storage not in self.seen:
                self.seen.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result


def build(model_config: Any, mode: FakeTensorMode, *, counts_on_device: bool) -> tuple[Callable[..., Any], ...]:
    """Return the forward of a step and the rest of it after the backward, for a model of fake tensors."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(model_config).train()
    moved: dict[Tensor, Tensor] = {}  # tied weights stay tied
    for module in model.modules():
        for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            with mode:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
            setattr(module, key, moved.setdefault(tensor, nn.Parameter(fake) if tensor.requires_grad else fake))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True, capturable=counts_on_device)
    with mode:
        for parameter in model.parameters():
            count = torch.zeros((), device="cuda") if counts_on_device else torch.tensor(1.0)
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": count, **moments}
    return halves(model, optimizer)


def counted(step: Callable[[Tensor], Tensor], ids: Tensor) -> tuple[int, int]:
    """Return the launches and the peak bytes of a step's second run."""
    for _ in range(2):
        inductor_plan.Recorder.launches = []
        with ids.fake_mode, Memory() as memory:
            step(ids)
    return len(inductor_plan.Recorder.launches), memory.peak


def main() -> None:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    inductor_plan.hook_inductor([])
    inductor_plan.least_issue_us = lambda *kernel: 0.0  # no kernel has to be built
    print("| Model | Compiler | Launches | Peak MiB |\n| --- | --- | --: | --: |")
    for name, model_config in MODELS.items():
        with (mode := FakeTensorMode(allow_non_fake_inputs=True)):
            ids = torch.empty(BATCH, LENGTH, dtype=torch.int64, device="cuda")
        rows = {"eager": counted(whole(*build(model_config, mode, counts_on_device=False)), ids)}
        torch.compiler.reset()
        with config.patch({"compile_threads": 1, "force_disable_caches": True, "shape_padding": False}):
            rows["torch.compile"] = counted(
                whole(*map(torch.compile(dynamic=False), build(model_config, mode, counts_on_device=True))), ids
            )
        plan = jitcore.plan(jitcore.jit(whole(*build(model_config, mode, counts_on_device=False))), ids)
        rows["jitcore"] = sum(step.bound is not None for step in plan.forward), plan.peak_bytes
        for compiler, (launches, peak) in rows.items():
            print(f"| {name} | {compiler} | {launches} | {peak / MIB:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
