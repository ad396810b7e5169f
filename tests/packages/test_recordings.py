"""Tests that einops and torchao settle after two or three recordings, whatever the batch size."""

import einops
import oracle
import pytest
import torch
from einops.layers.torch import EinMix, Rearrange, Reduce
from torch import nn
from torchao import quantization

import jitcore


def attention(x):
    q, k, v = einops.rearrange(torch.cat([x, x.sin(), x.cos()], -1), "b n (three h d) -> three (b h) n d", three=3, h=2)
    weights = einops.einsum(q, k, "b i d, b j d -> b i j").softmax(-1)
    return einops.rearrange(weights @ v, "(b h) n d -> b n (h d)", h=2) + x


def with_class_token(x):
    packed, shapes = einops.pack([einops.repeat(x[0, 0], "d -> b d", b=len(x)), x], "b * d")
    return einops.unpack(packed.sin(), shapes, "b * d")


def layers():
    return nn.Sequential(
        Rearrange("b n (h d) -> (b h) n d", h=2),
        EinMix("b n d -> b n e", weight_shape="d e", bias_shape="e", d=4, e=6),
        Reduce("(b h) n d -> b d", "mean", h=2),
    )


EINOPS = {
    "attention": lambda: attention,
    "pack": lambda: with_class_token,
    "layers": layers,
    "reduce": lambda: lambda x: einops.reduce(x * 3, "b n (h d) -> (b n) h", "max", h=2),
    "repeat": lambda: lambda x: einops.repeat(x, "b n d -> (b r) n d", r=3) + 1,
    "ellipsis": lambda: lambda x: einops.rearrange(x.sin(), "... d -> (...) d").cos(),
}
SHAPES = {"batch": lambda batch: (batch, 5, 8), "batch and length": lambda batch: (batch, batch * 3 % 7 + 9, 8)}


def assert_settles_lowered(f):
    assert jitcore.cache_info(f).misses == 2, jitcore.explain(f)
    assert not [node.note for node in jitcore.last_traces(f)[0].nodes if node.note]


@pytest.mark.parametrize("executor", ["torch", "cpp"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("make", EINOPS.values(), ids=EINOPS)
def test_einops_takes_ten_batch_sizes(make, shape, executor):
    def program(jit):
        makers = [lambda batch=batch: (torch.randn(shape(batch), requires_grad=True),) for batch in range(2, 12)]
        yield from oracle.calling(make(), makers)(jit)

    assert_settles_lowered(*oracle.check(program, executor))


def test_einops_finds_its_backend_during_the_first_recording(monkeypatch):
    monkeypatch.setattr(einops._backends, "_type2backend", {})
    monkeypatch.setattr(einops._backends, "_loaded_backends", {})
    f = jitcore.jit(attention, strict=True)
    for batch in range(2, 8):
        x = torch.randn(batch, 5, 8)
        torch.testing.assert_close(f(x), attention(x), check_stride=True)
    assert jitcore.cache_info(f).misses == 2


CONFIGS = {
    "rows": {},
    "tensor": {"granularity": quantization.PerTensor()},
    "asymmetric": {"act_mapping_type": quantization.MappingType.ASYMMETRIC},
}


@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_dynamic_int8_quantization_takes_any_batch_size(options):
    def program(jit):
        model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig(**options))
        f = jit(model)
        with torch.no_grad():
            for batch in (2, 3, 4, 5, 8, 17, 32, 33):
                yield f(torch.randn(batch, 32))

    assert_settles_lowered(*oracle.check(program))


@pytest.mark.parametrize("granularity", [quantization.PerRow(), quantization.PerTensor()], ids=["rows", "tensor"])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_quantized_activation_takes_any_batch_size(granularity, where):
    def quantize(x):
        return quantization.Int8Tensor.from_hp(x, granularity)

    def program(jit):
        f = jit(lambda x: (quantize(x) if where == "inside" else x).dequantize() + 1)
        for batch in range(2, 10):
            x = torch.randn(batch, 32)
            yield f(x if where == "inside" else quantize(x))

    assert_settles_lowered(*oracle.check(program))
