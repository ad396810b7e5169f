"""Counts the launches that are left to torch in the H100 plans of real models. It needs no GPU.

Matmuls, convolutions, attention, sorting and the backward of an embedding are meant to be library calls, and are left
out. Each model is planned for inference and for training, with the default options.
"""

from __future__ import annotations

from benchmarks import fake_h100  # noqa: F401  isort: skip  (must precede torch)

import re
import sys
from collections import Counter
from functools import partial

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import jitcore
from benchmarks import hf_models

LIBRARY = re.compile(
    r"\b(mm|addmm_?|bmm|baddbmm_?|_grouped_mm|sort|topk|embedding_dense_backward)\b|attention|convolution"
)
AIM = 0.05


def timm_model(name: str) -> hf_models.Case:
    import timm

    return timm.create_model(name), lambda batch, seq: {"x": torch.randn(batch, 3, 224, 224)}


def unet() -> hf_models.Case:
    from diffusers import UNet2DConditionModel

    def make_kwargs(batch: int, seq: int) -> hf_models.Kwargs:
        text = torch.randn(batch, seq, 128)
        return {"sample": torch.randn(batch, 4, 32, 32), "timestep": torch.arange(batch), "encoder_hidden_states": text}

    return UNet2DConditionModel(block_out_channels=(64, 128, 256, 256), cross_attention_dim=128), make_kwargs


MODELS = {
    **hf_models.MODELS,
    **{name: partial(timm_model, name) for name in ("resnet50", "mobilenetv3_large_100", "convnext_tiny")},
    "unet": unet,
}


def planned(name: str, training: bool) -> jitcore.Plan:
    model, make_kwargs = MODELS[name]()
    model.train(training)
    if name == "mixtral":  # on a GPU, its grouped matmuls take only bfloat16
        model.bfloat16()
    if name == "whisper":  # LayerDrop, although it is off, branches on a number that a fake tensor does not have
        model.model.encoder.training = model.model.decoder.training = False
    kwargs, mode = make_kwargs(8, 64), FakeTensorMode()

    def on_gpu(tensor: torch.Tensor) -> torch.Tensor:
        with mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
        return torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake

    moved: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay tied
    for module in model.modules():
        for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, key, moved.setdefault(tensor, on_gpu(tensor)))
    with torch.set_grad_enabled(training):
        return jitcore.plan(jitcore.jit(model, strict=True), **tree_map_only(torch.Tensor, on_gpu, kwargs))


def main(names: list[str]) -> int:
    # Torchvision, which timm imports, is built for CUDA. Its library does not load here, but it expects these ops.
    for op in ("nms", "qnms"):
        torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    transformers.logging.set_verbosity_error()
    left, launches, worst = 0, 0, 0.0
    print("| Model | Launches | Torch's | Which |\n| --- | --: | --: | --- |")
    for name in names or MODELS:
        plans = [planned(name, training) for training in (False, True)]
        steps = [
            s for p in plans for s in (*p.forward, *p.backward) if s.executor != "torch" or not LIBRARY.search(s.name)
        ]
        ops = Counter(
            step.name.removeprefix("aten.").removesuffix(".default") for step in steps if step.executor == "torch"
        )
        which = ", ".join(f"{op} x{count}" for op, count in ops.most_common())
        print(f"| {name} | {len(steps)} | {ops.total()} | {which} |", flush=True)
        left, launches, worst = left + ops.total(), launches + len(steps), max(worst, ops.total() / len(steps))
    print(f"torch's share of the launches: {left / launches:.1%} (aim {AIM:.0%}), worst model {worst:.1%}")
    return int(left > AIM * launches)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
