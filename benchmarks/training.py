"""Times a whole training step of GPT-2 and of Llama on a GPU, in eager, under torch.compile and under jitcore.

The step is the forward under bfloat16 autocast, the backward, clipping and AdamW, on 8 x 1,024 tokens. Eager and
torch.compile get torch's fused AdamW. whole_step.py plans the same step for an H100, without the GPU.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks import timing

BATCH, LENGTH = 8, 1024
MODELS = {
    "GPT-2, 124M": transformers.GPT2Config(attn_pdrop=0.0),
    "Llama, 4 layers of 1B": transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=4, num_attention_heads=32, num_key_value_heads=4
    ),
}
WHOLE = ("triton", "triton+graphs")  # the compilers that take the whole step; the others take the forward
COMPILERS = {label: timing.COMPILERS[label] for label in ("eager", "inductor", "reduce-overhead", *WHOLE)}
WARM_UP = 6


def halves(model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Callable[..., Any], ...]:
    """Return the forward of a step, and the rest of it after the backward."""

    def forward(ids: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16):
            return model(input_ids=ids, labels=ids, use_cache=False).loss

    def update() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return forward, update


def whole(forward: Callable[..., Tensor], update: Callable[[], None]) -> Callable[[Tensor], Tensor]:
    def step(ids: Tensor) -> Tensor:
        loss = forward(ids)
        loss.backward()
        update()
        return loss.detach()

    return step


def stepper(label: str, compiler: timing.Compiler, model: nn.Module, ids: Tensor) -> Callable[[], Tensor]:
    """Return a function that trains a private copy of the model for one step, and returns the loss."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=None if label in WHOLE else True)
    forward, update = halves(model, optimizer)
    compiled = compiler(whole(forward, update)) if label in WHOLE else whole(compiler(forward), update)

    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(ids).clone()  # Inductor's graphs overwrite their results

    return step


def main(
    models: dict[str, Any] = MODELS,
    compilers: dict[str, timing.Compiler] = COMPILERS,
    device: str = "cuda",
    shape: tuple[int, int] = (BATCH, LENGTH),
) -> None:
    transformers.logging.set_verbosity_error()
    timing.print_header("a whole training step", device, ["Model", *compilers])
    for name, config in models.items():
        torch.compiler.reset()
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config).train()
        ids = torch.randint(config.vocab_size, shape, device=device)
        steps = {label: stepper(label, compiler, model, ids) for label, compiler in compilers.items()}
        losses = {label: torch.stack([step() for _ in range(WARM_UP)]) for label, step in steps.items()}
        for label, found in losses.items():
            timing.check(f"{name} under {label}", [found.diff()], [losses["eager"].diff()], random=True)
        timing.print_row([name], steps, timing.race(steps, device), device)


if __name__ == "__main__":
    main({name: config for name, config in MODELS.items() if name.lower().startswith((*sys.argv[1:],) or "")})
