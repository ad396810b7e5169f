"""Score functions and masks for the tests of `flex_attention`, and dense attention to compare with."""

import math
from typing import NamedTuple

import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention


class Variant(NamedTuple):
    """Each field takes the slopes of the heads and the documents of the positions, and returns a function or None."""

    score_mod: object = lambda slopes, documents: None
    mask_mod: object = lambda slopes, documents: lambda b, h, i, j: i >= j


VARIANTS = {
    "causal": Variant(),
    "sliding window": Variant(mask_mod=lambda *_: lambda b, h, i, j: (i >= j) & (i - j < 40)),
    "alibi": Variant(lambda slopes, _: lambda score, b, h, i, j: score + slopes[h] * (j - i)),
    "soft cap": Variant(lambda *_: lambda score, b, h, i, j: 2 * torch.tanh(score / 2)),
    "documents": Variant(mask_mod=lambda _, documents: lambda b, h, i, j: documents[i] == documents[j]),
}


def arguments(length, size=16, dtype=torch.float32, device="cpu", heads=2):
    """Return query, key, value, slopes and documents. Pairs of heads share their keys."""
    q, k, v = (torch.randn(1, n, length, size, dtype=dtype, device=device) for n in (heads, heads // 2, heads // 2))
    documents = (torch.rand(length, device=device) < 2 / length).cumsum(0)
    return *(t.requires_grad_() for t in (q, k, v, torch.rand(heads, device=device) / 8)), documents


def attend(variant, block_size=128):
    """Return a function of `arguments` that gives a variant's result and logsumexp."""

    def flex(q, k, v, slopes, documents):
        sizes = None, None, q.size(2), k.size(2)
        blocks = create_block_mask(variant.mask_mod(slopes, documents), *sizes, q.device, block_size)
        score_mod = variant.score_mod(slopes, documents)
        out, aux = flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    return flex


def dense(variant):
    """Return what `attend` does, from the whole matrix of scores in float64 and with no help from `flex_attention`."""

    def attention(q, k, v, slopes, documents):
        k, v = (t.double().repeat_interleave(q.size(1) // k.size(1), 1) for t in (k, v))
        scores = q.double() @ k.mT / math.sqrt(q.size(3))
        point = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
        if score_mod := variant.score_mod(slopes, documents):
            scores = score_mod(scores, *point)
        scores = scores.masked_fill(~variant.mask_mod(slopes, documents)(*point), -math.inf)
        return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1).float()

    return attention
