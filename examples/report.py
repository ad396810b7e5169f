"""Writes a report on a small block. Without a GPU, its kernels run in Triton's interpreter.

python examples/report.py report.html
"""

import os
import sys

import torch
import torch.nn.functional as F

import jitcore

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


def rms_norm(x, gain):
    scale = x.square().mean(-1, keepdim=True)
    return x * torch.rsqrt(scale + 1e-6) * gain


@jitcore.jit(executors=["triton"])
def block(x, gain, up, down):
    hidden = rms_norm(x, gain) @ up
    gate, value = hidden.chunk(2, dim=-1)
    x = x + (F.silu(gate) * value) @ down
    return x.softmax(-1)


if __name__ == "__main__":
    weights = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((64,), (64, 256), (128, 64))]
    for _ in range(2):
        block(torch.randn(32, 64, device=DEVICE), *weights).square().sum().backward()
    jitcore.report(block, sys.argv[1])
    print(jitcore.explain(block))
    print(jitcore.plan(block, torch.randn(32, 64, device=DEVICE), *weights))
