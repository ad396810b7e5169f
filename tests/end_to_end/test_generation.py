"""A whole decode step of a transformers Llama, with a static cache and sampling."""

import os
import runpy
from pathlib import Path

import oracle
import pytest
import torch
from graph_stand_in import Graphs
from oracle import DEVICE
from processes import in_a_process

import jitcore
from jitcore.ir.trace import Kind

transformers = pytest.importorskip("transformers")
from benchmarks import decode  # noqa: E402

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
MOST_LAUNCHES = 8  # for each layer


def with_transformers_sampling(logits):
    warpers = (
        transformers.TemperatureLogitsWarper(0.1),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.9),
    )
    scores = logits.float()
    for warper in warpers:
        scores = warper(None, scores)
    return torch.multinomial(scores.softmax(-1), 1)


def generating(choose, batch, steps, jitted):
    def program(jit):
        model = decode.random_llama(DEVICE, 2, vocab_size=64, **TINY).float()
        step = decode.decode_step(model, cache := decode.static_cache(model, batch, 12), choose)
        tokens = step(torch.randint(64, (batch, 3), device=DEVICE))
        jitted.append(step := jit(step))
        for _ in range(steps):
            yield (tokens := step(tokens)), [(c.keys, c.values, c.cumulative_length) for c in cache.layers]
        yield torch.rand(2, device=DEVICE)

    return program


@pytest.mark.parametrize(
    ("choose", "batch"),
    [
        (decode.sample, 1),
        pytest.param(with_transformers_sampling, 4, marks=pytest.mark.long),
        pytest.param(decode.greedy, 4, marks=pytest.mark.long),
    ],
)
def test_a_step_is_recorded_once_and_replayed_as_one_graph(choose, batch, monkeypatch):
    graphs, jitted = Graphs(monkeypatch, DEVICE), []
    wrappers = lambda fn: fn, jitcore.jit(executors=["triton"], cuda_graphs=True, strict=True)
    expected, got = (oracle.observe(generating(choose, batch, 4, jitted), wrap) for wrap in wrappers)
    for step, pair in enumerate(zip(expected, got, strict=True)):
        oracle.assert_same(*pair, f"step {step}")
    assert jitcore.cache_info(jitted[1]).misses == 1 and len(graphs.pools) == 1 and graphs.replays == 2
    nodes = jitcore.last_traces(jitted[1])[-1].nodes
    assert [node.op.kind for node in nodes if node.outputs] == [Kind.GRAPH]


@pytest.mark.skipif(DEVICE == "cuda", reason="there, such an error ends the process's use of the device")
@pytest.mark.parametrize("bad", [torch.nan, -1.0, 0.0])
def test_sampling_in_a_graph_keeps_eagers_errors(bad, monkeypatch):
    graphs, weights = Graphs(monkeypatch, DEVICE), torch.rand(2, 8)

    def draw(weights):
        return torch.multinomial(weights * 2, 1) + 1

    f = jitcore.jit(draw, executors=["triton"], cuda_graphs=True, strict=True)
    for _ in range(3):
        f(weights)
    weights[1] = bad
    errors = [str(pytest.raises(RuntimeError, fn, weights).value) for fn in (draw, f)]
    assert graphs.replays == 2 and errors[0] == errors[1]


def test_the_counters_of_all_layers_share_a_launch():
    def step(x, layers):
        for weight, cache, length in layers:
            at = length + torch.arange(1, device=DEVICE)
            length.add_(1)
            x = (x.sort().values * weight).tanh() + at
            cache.copy_(x)
        return x

    def make():
        layers = [(*torch.randn(2, 8, device=DEVICE).unbind(), torch.tensor(n, device=DEVICE)) for n in range(3)]
        return torch.randn(8, device=DEVICE), [tuple(map(torch.clone, layer)) for layer in layers]

    (f,) = oracle.check(oracle.calling(step, make), "triton")
    kernels = (node for node in jitcore.last_traces(f)[-1].nodes if node.op.kind is Kind.KERNEL)
    assert [sum(t.dtype is torch.int64 for t in node.writes) for node in kernels] == [3, 0, 0, 0]


@pytest.mark.skipif(DEVICE == "cuda", reason="there, such an error ends the process's use of the device")
def test_a_counter_is_not_updated_before_an_error():
    def step(x, index, count):
        y = x[index] * 2
        count.add_(1)
        return y

    def program(jit):
        f, count = jit(step), torch.tensor(0)
        for index in (0, 1, 2, 9, 3):
            yield oracle.raised(lambda: f(torch.randn(4), torch.tensor([index]), count)), count

    oracle.check(program, "triton")


@pytest.mark.long
@pytest.mark.skipif(torch.version.cuda is not None, reason="the fake H100 needs the CPU build of torch")
def test_the_h100_plan_is_one_graph_with_few_launches_a_layer():
    cases = "('unquantized', 1), ('int8', 4, 1001), ('unquantized', 4, 1024, 'CUDNN_ATTENTION')"
    launches = in_a_process("decode_plans", f"check_all({cases})").split()
    assert len(launches) == 3 and max(map(int, launches)) <= MOST_LAUNCHES


@pytest.mark.long
def test_the_example_generates_eagers_tokens():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py"))
    try:
        model, tokenizer = example["load"]("distilbert/distilgpt2", int8=False)
    except OSError:
        if not os.environ.get("JITCORE_OFFLINE"):
            raise
        pytest.skip("the model cannot be downloaded")
    prompt, jitted = tokenizer("The compiler reads", return_tensors="pt").input_ids.to(DEVICE), []

    def tokens(jit):
        torch.manual_seed(0)
        return torch.cat([*example["generate"](model.float(), prompt, 16, 0.7, jit)], 1)

    got = tokens(lambda step: jitted.append(example["jit"](step)) or jitted[0])
    assert got.equal(tokens(lambda step: step)) and len(got.unique()) > 8
    assert tuple(jitcore.cache_info(jitted[0])) == (14, 1, 0)


@pytest.mark.long
def test_the_benchmark_checks_and_reports_each_kind_of_weights(monkeypatch, capsys):
    for name, value in {"ROUNDS": 1, "TOKENS": 2, "GPU_LAYERS": 1, "CONTEXT": 16}.items():
        monkeypatch.setattr(decode, name, value)
    monkeypatch.setitem(decode.GPU_COMPILERS, "inductor", decode.GPU_COMPILERS["eager"])
    decode.time_gpu(["int8", "int4"], DEVICE, vocab_size=64, **TINY)
    assert [row.split()[1] for row in capsys.readouterr().out.splitlines()[3:]] == ["int8", "int4"]
