"""Jits a small transformer's whole training step, prints its trace, checks it against eager, and times a CPU kernel."""

import copy
import os
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import jitcore

VOCABULARY, WIDTH, HEADS, LENGTH, STEPS = 16, 32, 4, 12, 12


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids[:, :-1]) + self.positions
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        x = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return F.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


def training_step(model: nn.Module) -> Callable[[Tensor], Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)

    def step(ids: Tensor) -> Tensor:
        loss = model(ids)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def gated_norm(x: Tensor, residual: Tensor, gate: Tensor) -> Tensor:
    hidden = x + residual
    return hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) * F.silu(gate)


def speedup() -> str:
    args, fused = torch.randn(3, 2048, 4096).unbind(), jitcore.jit(gated_norm, executors=["cpp"], strict=True)
    for _ in range(3):
        torch.testing.assert_close(fused(*args), gated_norm(*args), check_stride=True)
    rounds = [[timeit.timeit(lambda f=f: f(*args), number=1) for f in (gated_norm, fused)] for _ in range(5)]
    eager, ours = (1e3 * min(times) for times in zip(*rounds))
    return f'A gated RMSNorm on this CPU: eager {eager:.1f} ms, executors=["cpp"] {ours:.1f} ms, {eager / ours:.1f}x'


def main() -> None:
    if torch.cuda.is_available():
        device, where = "cuda", f"on the GPU ({torch.cuda.get_device_name()})"
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        device, where = "cpu", "in Triton's interpreter, since there is no GPU"
    torch.manual_seed(0)
    models = [model := Transformer().to(device), copy.deepcopy(model)]
    eager, jitted = training_step(models[0]), jitcore.jit(training_step(models[1]), executors=["triton"], strict=True)
    rows = []
    for step in range(STEPS):
        ids = (torch.randint(VOCABULARY, (4, 1), device=device) + torch.arange(LENGTH + 1, device=device)) % VOCABULARY
        expected, loss = eager(ids), jitted(ids)
        ours, theirs = (loss, *models[1].parameters()), (expected, *models[0].parameters())
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, check_stride=True)
        rows.append(f"step {step:2}: loss {loss.item():.4f} (eager {expected.item():.4f})")
    trace = jitcore.last_traces(jitted)[-1]
    print(trace, "# The first of those kernels, in Triton:", next(iter(trace.kernels.values())), sep="\n")
    print(jitcore.plan(jitted, ids), "", *rows, jitcore.cache_info(jitted), speedup(), sep="\n")
    print(f"{len(trace.kernels)} fused kernels ran {where}; every loss and parameter matches eager.")


if __name__ == "__main__":
    main()
