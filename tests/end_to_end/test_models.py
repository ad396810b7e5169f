"""Unmodified Hugging Face models, whole in one trace."""

import math
import os
import pydoc_data.topics

import oracle
import pytest
import torch
from oracle import DEVICE

import jitcore

transformers = pytest.importorskip("transformers")
from benchmarks.hf_models import MODELS  # noqa: E402


def batch(make_kwargs, padded):
    kwargs = make_kwargs(2, 16)
    if "input_ids" in kwargs:
        kwargs["input_ids"][:, :4] = torch.randint(3, 100, (1, 4))
        if not padded:
            kwargs["attention_mask"].fill_(1)
    return {name: (torch.randn_like(t) if t.is_floating_point() else t).to(DEVICE) for name, t in kwargs.items()}


@pytest.fixture
def exact_convolutions():
    """Keep cuDNN from rounding its inputs to TF32, which would amplify a difference in their last bit."""
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    yield
    convolutions.fp32_precision = before


CASES = [*((name, "torch") for name in MODELS), *((name, "triton") for name in ("gpt2", "llama", "resnet"))]
QUICK = {("llama", "torch"), ("resnet", "torch"), ("vit", "torch")}


@pytest.mark.parametrize(
    ("name", "executor"), [pytest.param(*case, marks=() if case in QUICK else pytest.mark.long) for case in CASES]
)
@pytest.mark.usefixtures("exact_convolutions")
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


def training(name, lengths, prepare=lambda model: None):
    def program(jit):
        model, make_kwargs = MODELS[name]()
        prepare(model)
        f = jit(model.to(DEVICE))
        for length in lengths:
            kwargs = {key: t.to(DEVICE) for key, t in make_kwargs(2, length).items()}
            kwargs["input_ids"] = torch.randint_like(kwargs["input_ids"], 3, 100)
            model.zero_grad()
            (loss := f(**kwargs).loss).backward()
            yield loss, [p.grad for p in model.parameters()]

    return program


@pytest.mark.long
@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_ten_sequence_lengths_record_twice(executor):
    (f,) = oracle.check(training("llama", (8, 12, 17, 9, 24, 5, 10, 16, 20, 13)), executor)
    assert jitcore.cache_info(f).misses == 2


@pytest.mark.long
def test_experts_do_not_record_again_for_each_routing():
    (f,) = oracle.check(training("mixtral", [16] * 20, lambda m: m.set_experts_implementation("eager")), "torch")
    assert jitcore.cache_info(f).misses <= 3


def pretrained(cls=transformers.AutoModelForCausalLM):
    try:
        return cls.from_pretrained("distilbert/distilgpt2")
    except OSError:
        if not os.environ.get("JITCORE_OFFLINE"):
            raise
        pytest.skip("the model cannot be downloaded")


@pytest.mark.long
def test_a_pretrained_model_is_fine_tuned_in_whole_steps():
    text = " ".join(pydoc_data.topics.topics[name] for name in ("assignment", "calls", "exceptions"))  # Python's manual
    batches = pretrained(transformers.AutoTokenizer)(text, return_tensors="pt").input_ids[0, : 30 * 32].view(30, 1, 32)

    def fine_tune(jit):
        model = pretrained().to(DEVICE).train()
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 40)

        @jit
        def step(ids):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.detach()

        torch.manual_seed(0)
        return step, torch.stack([step(ids.to(DEVICE)) for ids in batches])

    f, losses = fine_tune(jitcore.jit(strict=True, executors=["cpp" if DEVICE == "cpu" else "triton"]))
    torch.testing.assert_close(losses, fine_tune(lambda fn: fn)[1], rtol=1e-3, atol=1e-3)
    assert jitcore.cache_info(f).misses <= 3 and not jitcore.last_backward_traces(f)


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_pretrained_model_generates_eagers_tokens(cache):
    model = pretrained().to(DEVICE).eval()
    f, prompt = jitcore.jit(model, strict=True), torch.tensor([[464, 3139, 286, 4881, 318]], device=DEVICE)
    options = {"max_new_tokens": 40, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    got, want = (m.generate(prompt, return_dict_in_generate=True, **options) for m in (f, model))
    assert got.sequences.shape == (1, 45) and torch.equal(got.sequences, want.sequences)
    assert jitcore.cache_info(f).misses <= 4


def test_a_static_cache_is_written_in_place_and_never_copied():
    model = MODELS["gpt2"]()[0].eval()
    f, cache = jitcore.jit(model, strict=True), transformers.StaticCache(model.config, max_cache_len=64)
    with torch.no_grad():
        for _ in range(3):
            f(torch.tensor([[5]]), past_key_values=cache)
        keys, hits = cache.layers[0].keys, jitcore.cache_info(f).hits
        with torch.profiler.profile(record_shapes=True) as profile:
            f(torch.tensor([[6]]), past_key_values=cache)
    assert jitcore.cache_info(f).hits == hits + 1 and cache.layers[0].keys is keys and keys[0, 0, 3].any()
    copied = [event.input_shapes[0] for event in profile.events() if event.name in ("aten::copy_", "aten::clone")]
    assert copied and all(math.prod(shape) < keys.numel() for shape in copied)
