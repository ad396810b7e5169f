"""Unmodified Hugging Face models, whole in one trace."""

import oracle
import pytest
import torch
from oracle import DEVICE

import jitcore

transformers = pytest.importorskip("transformers")
from hf_models import MODELS  # noqa: E402


def batch(make_kwargs, padded):
    kwargs = make_kwargs(2, 16)
    if "input_ids" in kwargs:
        kwargs["input_ids"][:, :4] = torch.randint(3, 100, (1, 4))
        if not padded:
            kwargs["attention_mask"].fill_(1)
    return {name: (torch.randn_like(t) if t.is_floating_point() else t).to(DEVICE) for name, t in kwargs.items()}


@pytest.mark.parametrize(
    ("name", "executor"), [*((name, "torch") for name in MODELS), *((n, "triton") for n in ("gpt2", "llama", "resnet"))]
)
def test_inference_then_training(name, executor):
    def program(jit):
        model, make_kwargs = MODELS[name]()
        f = jit(model.to(DEVICE).eval())
        for padded in (False, True, False, True):
            with torch.no_grad():
                out = f(**batch(make_kwargs, padded))
            yield type(out).__name__, [value for value in out.values() if isinstance(value, torch.Tensor)]
        optimizer = torch.optim.SGD(f.train().parameters(), lr=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := f(**batch(make_kwargs, True)).loss).backward()
            optimizer.step()
            yield loss, [p.grad for p in model.parameters()], dict(model.named_buffers())

    (f,) = oracle.check(program, executor)
    assert all(oracle.kernels(f)) == (executor == "triton")


def test_generate_calls_the_compiled_forward():
    model = MODELS["llama"]()[0].eval()
    f, ids = jitcore.jit(model, strict=True), torch.tensor([[5, 6, 7]])
    for _ in range(2):
        assert torch.equal(*(m.generate(ids, max_new_tokens=4, do_sample=False) for m in (f, model)))
    assert jitcore.cache_info(f).hits >= 4
