"""A whole Llama, made of the workloads' block: one training step, and one decode step with a static cache."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import (
    Inputs,
    Workload,
    _Factory,
    _rms_norm,
    _rotate,
    _split_heads,
    cross_entropy,
    llama_block,
    swiglu,
)

Layer = dict[str, Tensor]


def train(ids: Tensor, cos: Tensor, sin: Tensor, table: Tensor, norm: Tensor, layers: list[Layer]) -> Tensor:
    x = F.embedding(ids[:, :-1], table)
    for layer in layers:
        x = llama_block(x, cos, sin, layer)
    return cross_entropy(F.linear(_rms_norm(x, norm), table).flatten(0, 1), ids[:, 1:].flatten())


@torch.no_grad()
def decode(
    ids: Tensor, cos: Tensor, sin: Tensor, table: Tensor, norm: Tensor, layers: list[Layer], cache: Tensor, at: Tensor
) -> Tensor:
    x, cos, sin = F.embedding(ids[:, :1], table), cos[at], sin[at]
    visible = torch.arange(cache.shape[-2], device=at.device)[None] <= at
    for p, (keys, values) in zip(layers, cache):
        h = _rms_norm(x, p["attn_norm"])
        q, k, v = (_split_heads(F.linear(h, p[name]), cos.shape[-1]) for name in ("q", "k", "v"))
        keys.index_copy_(2, at, _rotate(k, cos, sin))
        values.index_copy_(2, at, v)
        attended = F.scaled_dot_product_attention(_rotate(q, cos, sin), keys, values, visible, enable_gqa=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), p["out"])
        h = _rms_norm(x, p["mlp_norm"])
        x = x + F.linear(swiglu(F.linear(h, p["gate"]), F.linear(h, p["up"])), p["down"])
    return F.linear(_rms_norm(x, norm), table)


def _inputs(make: _Factory, cached: bool) -> Inputs:
    depth, vocab, batch, seq = make.pick((4, 32000, 4, 1024), (2, 40, 2, 6))
    dim, kv, head, mlp = make.pick((2048, 512, 128, 5632), (32, 16, 8, 48))
    shapes = {"q": (dim, dim), "k": (kv, dim), "v": (kv, dim), "out": (dim, dim)}
    shapes |= {"gate": (mlp, dim), "up": (mlp, dim), "down": (dim, mlp)}
    layers = [
        {name: make.weight(*shape) for name, shape in shapes.items()}
        | {n: make.leaf(dim) for n in ("attn_norm", "mlp_norm")}
        for _ in range(depth)
    ]
    ids, angles = torch.randint(vocab, (batch, seq + 1), device=make.device), make.data(seq, head)
    shared = ids, angles.cos(), angles.sin(), make.weight(vocab, dim), make.leaf(dim), layers
    cache = make.data(depth, 2, batch, kv // head, seq, head), torch.tensor([seq // 2], device=make.device)
    return (*shared, *cache) if cached else shared


STEPS = {
    "llama_training_step": Workload(train, lambda device, scale: _inputs(_Factory(device, scale), False)),
    "llama_decode_step": Workload(decode, lambda device, scale: _inputs(_Factory(device, scale), True), train=False),
}
