"""Times `flex_attention` beside Inductor on a GPU. Without one, it plans the kernels and builds them for two GPUs.

Arguments name the variants.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import jitcore
from benchmarks import timing

Maker = Callable[[Tensor, Tensor], Any]


class Variant(NamedTuple):
    """Each field takes the slopes of the heads and the documents of the positions, and returns a function or None."""

    score_mod: Maker = lambda slopes, documents: None
    mask_mod: Maker = lambda slopes, documents: lambda b, h, i, j: i >= j


def _window(slopes: Tensor, documents: Tensor) -> Any:
    width = len(documents) // 4
    return lambda b, h, i, j: (i >= j) & (i - j < width)


VARIANTS = {
    "causal": Variant(),
    "sliding window": Variant(mask_mod=_window),
    "alibi": Variant(lambda slopes, _: lambda score, b, h, i, j: score + slopes[h] * (j - i)),
    "soft cap": Variant(lambda *_: lambda score, b, h, i, j: 2 * torch.tanh(score / 2)),
    "documents": Variant(mask_mod=lambda _, documents: lambda b, h, i, j: documents[i] == documents[j]),
}


class Shape(NamedTuple):
    """The sizes of a call. Its queries are the last of its keys."""

    queries: int
    keys: int
    head_size: int = 128
    heads: int = 32
    trains: bool = True


SHAPES = (Shape(4096, 4096, 64), Shape(16384, 16384), Shape(1, 16384, trains=False))
COMPILERS = {"inductor": timing.COMPILERS["inductor"], "jitcore": timing.COMPILERS["triton"]}
_BUILDS = ((64, torch.float16), (128, torch.bfloat16))
_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}


def arguments(
    length: int, size: int = 16, dtype: torch.dtype = torch.float32, device: str = "cpu", heads: int = 2
) -> tuple[Tensor, ...]:
    """Return query, key, value, slopes and documents. Pairs of heads share their keys."""
    q, k, v = (torch.randn(1, n, length, size, dtype=dtype, device=device) for n in (heads, heads // 2, heads // 2))
    documents = (torch.rand(length, device=device) < 2 / length).cumsum(0)
    return *(t.requires_grad_() for t in (q, k, v, torch.rand(heads, device=device) / 8)), documents


def attend(variant: Variant, block_size: int = 128) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return a function of `arguments` that makes a variant's block mask, and gives its result and logsumexp."""

    def flex(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, documents: Tensor) -> tuple[Tensor, Tensor]:
        sizes = None, None, q.size(2), k.size(2)
        blocks = create_block_mask(variant.mask_mod(slopes, documents), *sizes, q.device, block_size)
        score_mod = variant.score_mod(slopes, documents)
        out, aux = flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    return flex


def faults(kernel: Any) -> list[str]:
    """Return what is wrong with the machine code of a CompiledKernel."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.kernel)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", file.name]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {
        "no tensor cores": not re.search(r"\bHG?MMA\b", code),
        "spills": re.search(r"\b(STL|LDL)\b", code),
        "too much shared memory": kernel.metadata.shared > _SHARED_BYTES[kernel.metadata.target.arch],
    }
    return [fault for fault, holds in found.items() if holds]


def plan(names: list[str]) -> int:
    """Print each variant's launches and memory, and build its kernels. Return how many of those have a fault."""
    print("| Variant | Launches | Peak MiB at 4,096 | At 65,536 | Eager's at 65,536 | Faults for sm_80 and sm_90 |")
    print("| --- | --: | --: | --: | --: | --- |")
    built = []
    for name in names:
        f = timing.COMPILERS["triton"](attend(VARIANTS[name]))
        short, long = (jitcore.plan(f, *arguments(n, 128, torch.bfloat16, "meta", 32)) for n in (4096, 65536))
        plans = [
            jitcore.plan(f, *arguments(4096, size, dtype, "meta", 32), device=device)
            for size, dtype in _BUILDS
            for device in ("A100", "H100")
        ]
        steps = (step for each in plans for step in (*each.forward, *each.backward) if "flex_attention" in step.name)
        built += (found := [faults(step.build()) for step in steps])
        peaks = " | ".join(f"{each.peak_bytes >> 20:,}" for each in (short, long, long.eager))
        listed = ", ".join(sorted({fault for each in found for fault in each})) or "none"
        print(f"| {name} | {len(short.forward)} + {len(short.backward)} | {peaks} | {listed} |", flush=True)
    print(f"planned and built, attention: {sum(map(bool, built))} of {len(built)} kernels have a fault (aim 0)")
    return sum(map(bool, built))


def _steppers(variant: Variant, shape: Shape, compilers: dict[str, Any], device: str) -> dict[str, Any]:
    """Return a step under each compiler. The block mask is made beforehand, as a model's layers would find it."""
    q, k, v, slopes, documents = (
        t.detach() for t in arguments(shape.keys, shape.head_size, torch.bfloat16, device, shape.heads)
    )
    first = shape.keys - shape.queries
    keeps, modifies = variant.mask_mod(slopes, documents), variant.score_mod(slopes, documents)
    blocks = create_block_mask(lambda b, h, i, j: keeps(b, h, i + first, j), None, None, *shape[:2], device)
    score_mod = modifies and (lambda score, b, h, i, j: modifies(score, b, h, i + first, j))

    def layer(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)

    args, cotangents = [t.requires_grad_(shape.trains) for t in (q[:, :, first:].contiguous(), k, v)], []
    return {label: timing.stepper(wrap(layer), args, cotangents) for label, wrap in compilers.items()}


def time(names: list[str], compilers: dict[str, Any] = COMPILERS, device: str = "cuda", shapes: Any = SHAPES) -> None:
    """Print the times of each variant under both compilers, after checking one against the other."""
    timing.print_header("attention", device, ["Variant", "Queries x keys", "Head size", *compilers])
    rows = []
    for name, shape in ((name, shape) for name in names for shape in shapes):
        torch.compiler.reset()
        steps = _steppers(VARIANTS[name], shape, compilers, device)
        results = {label: [step() for _ in range(3)][-1] for label, step in steps.items()}
        timing.check(f"{name} under jitcore", results["jitcore"], results["inductor"], random=False)
        times = timing.race(steps, device)
        timing.print_row([name, f"{shape.queries} x {shape.keys}", str(shape.head_size)], steps, times, device)
        rows.append(times)
    print(f"timed, attention beside inductor: {timing.speed_ups(rows, 'jitcore')}")


if __name__ == "__main__":
    chosen = sys.argv[1:] or list(VARIANTS)
    if unknown := [name for name in chosen if name not in VARIANTS]:
        sys.exit(f"unknown variant {unknown[0]!r}; the valid ones are {', '.join(map(repr, VARIANTS))}")
    sys.exit(time(chosen) if torch.cuda.is_available() else int(plan(chosen) > 0))
