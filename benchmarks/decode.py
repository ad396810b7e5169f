"""Decode steps of transformers' Llama with a static cache, and how many tokens they generate in a second.

`python -m benchmarks.decode` times eager, Inductor and jitcore side by side. On a CPU the model is a pretrained one
with int8 weights. On a GPU it has the layers of an 8B Llama, with each kind of weights. decode_plan.py plans those
for an H100, without the GPU.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

import jitcore
from benchmarks import timing

Step = Callable[[Tensor], Tensor]
Compiler = Callable[[Step], Step]

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
PRETRAINED, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The three most important ideas in a compiler are"
CONTEXT, GROUP = 1024, 128
ROUNDS, TOKENS, GPU_LAYERS = 7, 32, 8
CPU_AIM = 1.5
CPU_COMPILERS: dict[str, Compiler] = {
    "eager": lambda step: step,
    "inductor": partial(torch.compile, dynamic=False),
    "jitcore": partial(jitcore.jit, executors=["cpp"], strict=True),
}
GPU_COMPILERS: dict[str, Compiler] = {
    "eager": lambda step: step,
    "inductor": partial(
        torch.compile, dynamic=False, options={"triton.cudagraphs": True, "coordinate_descent_tuning": True}
    ),
    "jitcore": partial(jitcore.jit, cuda_graphs=True, strict=True),
}


class Int8Linear(nn.Module):
    """A linear layer whose weight is int8, with a scale for each output."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        scale = weight.float().abs().amax(1).clamp_min(1e-8) / 127
        self.register_buffer("weight", (weight / scale[:, None]).round().to(torch.int8))
        self.register_buffer("scale", scale.to(weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """A linear layer with two weights in each byte, and a scale for each group of a row's weights."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.float().unflatten(1, (-1, math.gcd(GROUP, weight.shape[1])))
        scale = groups.abs().amax(2, keepdim=True).clamp_min(1e-8) / 7
        low, high = ((groups / scale).round() + 8).to(torch.uint8).flatten(1).unflatten(1, (-1, 2)).unbind(2)
        self.register_buffer("packed", low | (high << 4))
        self.register_buffer("scale", scale.to(weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.stack((self.packed & 15, self.packed >> 4), 2).view(*self.scale.shape[:2], -1)
        return F.linear(x, ((levels.to(x.dtype) - 8) * self.scale).flatten(1))


def _replace_linears(layer: Callable[[Tensor], nn.Module], model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, layer(child.weight.detach()))


def _quantize_with_torchao(model: nn.Module) -> None:
    from torchao import quantization

    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


# Each of these changes the linear layers of a model, which have no bias.
WEIGHTS: dict[str, Callable[[nn.Module], None]] = {
    "unquantized": lambda model: None,
    "int8": partial(_replace_linears, Int8Linear),
    "int4": partial(_replace_linears, Int4Linear),
    "torchao-int8": _quantize_with_torchao,
}


def available_weights() -> list[str]:
    return [name for name in WEIGHTS if "torchao" not in name or importlib.util.find_spec("torchao")]


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1, keepdim=True)


def sample(logits: Tensor, temperature: float = 0.8, top_k: int = 50, top_p: float = 0.9) -> Tensor:
    """Draw a token for each row from the fewest of its `top_k` likeliest whose probabilities reach `top_p`."""
    best, tokens = (logits.float() / temperature).topk(top_k)
    probabilities = best.softmax(-1)
    kept = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    return tokens.gather(-1, torch.multinomial(kept, 1))


def decode_step(model: nn.Module, cache: Any, choose: Callable[[Tensor], Tensor]) -> Step:
    """Return a function from tokens of shape [batch, length] to the next ones, of shape [batch, 1]."""

    @torch.no_grad()
    def step(tokens: Tensor) -> Tensor:
        return choose(model(tokens, past_key_values=cache, logits_to_keep=1).logits[:, -1])

    return step


def static_cache(model: Any, batch: int, length: int) -> Any:
    """Return an empty cache whose tensors are already allocated, as they are after a prompt."""
    config, cache = model.config, transformers.StaticCache(model.config, max_cache_len=length)
    cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
    return cache


def random_llama(device: str, layers: int, **sizes: int) -> Any:
    """Return a bfloat16 Llama with random weights. It has the sizes of the 8B model unless others are given."""
    with torch.device(device):
        config = transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA_8B | sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def fake_llama(weights: str, layers: int, batch: int, **sizes: int) -> tuple[nn.Module, Any, Tensor]:
    """Return a bfloat16 Llama, its cache and a token for each sequence, all made of fake CUDA tensors."""
    model = random_llama("meta", layers, **sizes)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
                setattr(module, key, nn.Parameter(fake) if tensor.requires_grad else fake)
        WEIGHTS[weights](model)
        return model, static_cache(model, batch, CONTEXT), torch.empty(batch, 1, dtype=torch.int64, device="cuda")


def plan_llama(weights: str = "unquantized", layers: int = 2, batch: int = 1, **sizes: int) -> jitcore.Plan:
    """Return the plan of a decode step with sampling. Without a GPU, import `benchmarks.fake_h100` first."""
    model, cache, tokens = fake_llama(weights, layers, batch, **sizes)
    return jitcore.plan(GPU_COMPILERS["jitcore"](decode_step(model, cache, sample)), tokens)


class Generator:
    """A compiled decode step with a cache of its own, which continues one prompt again and again."""

    def __init__(
        self, model: Any, prompt: Tensor, length: int, choose: Callable[[Tensor], Tensor], compiler: Compiler
    ) -> None:
        self.cache, self._prompt = static_cache(model, len(prompt), length), prompt
        self._eager = decode_step(model, self.cache, choose)
        self._step = compiler(self._eager)
        self.tokens = prompt[:, :0]

    def run(self) -> float:
        """Read the prompt in eager, and generate `tokens`. Return how many steps were made in a second."""
        wait = getattr(torch, self._prompt.device.type).synchronize
        torch.manual_seed(0)
        self.cache.reset()
        tokens = [self._eager(self._prompt)]
        wait()
        start = time.perf_counter()
        for _ in range(TOKENS):
            torch.compiler.cudagraph_mark_step_begin()
            tokens.append(self._step(tokens[-1]).clone())  # Inductor's graphs overwrite their results
        wait()
        seconds = time.perf_counter() - start
        self.tokens = torch.cat(tokens, 1)
        return TOKENS / seconds


def compare(label: str, generators: dict[str, Generator]) -> float:
    """Time the generators in alternating rounds, print a row, and return jitcore's speed over the best other's."""
    for generator in generators.values():
        generator.run()
    rounds = [{name: generator.run() for name, generator in generators.items()} for _ in range(ROUNDS)]
    speed_up = median(speeds["jitcore"] / max(speeds["eager"], speeds["inductor"]) for speeds in rounds)
    cells = (f"{median(speeds[name] for speeds in rounds):.1f}" for name in generators)
    print(f"| {label} | {' | '.join(cells)} | {speed_up:.2f} |", flush=True)
    torch.compiler.reset()
    return speed_up


def _print_header(title: str) -> None:
    print(f"Tokens a second, {title}\n| Weights | Eager | Inductor | jitcore | Speed-up |\n| --- |{' --: |' * 4}")


def time_cpu(kinds: list[str], dtype: torch.dtype, name: str = PRETRAINED) -> int:
    """Time greedy generation by a pretrained model. Return 1 if jitcore's tokens are not eager's, or if it is slow."""
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    _print_header(f"{name} in {dtype} on {torch.get_num_threads()} thread(s) of a CPU")
    speed_ups, differing = [], []
    for weights in kinds:
        WEIGHTS[weights](model := transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval())
        generators = {label: Generator(model, prompt, 128, greedy, wrap) for label, wrap in CPU_COMPILERS.items()}
        speed_ups.append(compare(weights, generators))
        differing += [label for label, g in generators.items() if not g.tokens.equal(generators["eager"].tokens)]
    tokens = f"{' and '.join(sorted(set(differing)))} gave other tokens" if differing else "all gave eager's tokens"
    print(f"timed, beside the better of eager and Inductor: at least {min(speed_ups):.2f} (aim {CPU_AIM}); {tokens}")
    return int("jitcore" in differing or min(speed_ups) < CPU_AIM)


def time_gpu(kinds: list[str], device: str = "cuda", **sizes: int) -> None:
    """Time generation with sampling, by a Llama with random weights."""
    _print_header(f"{GPU_LAYERS} layers of an 8B Llama on {device}, with a cache of {CONTEXT} positions")
    for weights in kinds:
        WEIGHTS[weights](model := random_llama(device, GPU_LAYERS, **sizes))
        prompt = torch.randint(model.config.vocab_size, (1, 8), device=device)
        generators = {label: Generator(model, prompt, CONTEXT, sample, wrap) for label, wrap in GPU_COMPILERS.items()}
        compare(weights, generators)
        # Tokens are about equally likely here, so rounding changes them. All take the same one in their first step.
        cached = {label: g.cache.layers[-1].values[:, :, prompt.shape[1]] for label, g in generators.items()}
        for label, values in cached.items():
            timing.check(f"{weights} under {label}", [values], [cached["eager"]], random=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, help="by default int8 on a CPU, and all on a GPU")
    parser.add_argument("--cpu", action="store_true", help="time the CPU even if there is a GPU")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the model on a CPU")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.cpu or not torch.cuda.is_available():
        kinds = options.weights or [name for name in available_weights() if "int8" in name]
        return time_cpu(kinds, getattr(torch, options.dtype))
    time_gpu(options.weights or available_weights())
    return 0


if __name__ == "__main__":
    sys.exit(main())
