"""Attention from the whole matrix of scores, to compare `flex_attention` with."""

import math

import torch


def dense(variant):
    """Return a function that does in float64 what `benchmarks.attention.attend` does for a variant."""

    def attention(q, k, v, slopes, documents):
        k, v = (t.double().repeat_interleave(q.size(1) // k.size(1), 1) for t in (k, v))
        scores = q.double() @ k.mT / math.sqrt(q.size(3))
        point = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
        if score_mod := variant.score_mod(slopes, documents):
            scores = score_mod(scores, *point)
        scores = scores.masked_fill(~variant.mask_mod(slopes, documents)(*point), -math.inf)
        return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1).float()

    return attention
