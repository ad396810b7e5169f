"""The benchmark's own code, at tiny scale. Nothing here looks at a time."""

import pytest
import torch
from oracle import DEVICE

from benchmarks import attention, host, timing

NAMES = ["layernorm", "relu_ln_dropout_large", "adamw_step", "llama_training_step", "llama_decode_step"]


@pytest.mark.long
def test_timing_checks_and_reports_each_workload(monkeypatch, capsys):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "CALLS", 1)
    compilers = {name: timing.COMPILERS[name] for name in ("eager", "triton")} | {"inductor": timing.COMPILERS["torch"]}
    timing.main(NAMES, compilers, DEVICE, "tiny")
    rows = capsys.readouterr().out.splitlines()
    assert [row.split()[1] for row in rows[3:-1]] == NAMES and rows[-1].startswith("timed")


def test_the_cpu_benchmark_checks_and_reports_each_workload(monkeypatch, capsys):
    monkeypatch.setattr(host, "ROUNDS", 1)
    monkeypatch.setitem(host.COMPILERS, "inductor", host.COMPILERS["eager"])
    host.main(["swiglu"], "tiny")
    out = capsys.readouterr().out
    assert "| swiglu | forward |" in out and "| swiglu | training |" in out and "cpp beside Inductor" in out


@pytest.mark.long
def test_the_training_benchmark_checks_and_reports_a_model(monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    from benchmarks import training

    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "CALLS", 1)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    compilers = {"eager": timing.COMPILERS["eager"], "triton": timing.COMPILERS["torch"]}
    training.main({"tiny": transformers.LlamaConfig(num_hidden_layers=1, **sizes)}, compilers, DEVICE, (2, 8))
    assert capsys.readouterr().out.splitlines()[3].startswith("| tiny | ")


def test_timing_rejects_a_wrong_result():
    with pytest.raises(AssertionError, match="differs from eager"):
        timing.check("wrong", [torch.ones(4)], [torch.full((4,), 1.2)], random=False)


@pytest.mark.long
def test_the_attention_benchmark_checks_and_reports_a_variant(monkeypatch, capsys):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "CALLS", 1)
    compilers = {"inductor": timing.COMPILERS["torch"], "jitcore": timing.COMPILERS["triton"]}
    attention.time(["alibi"], compilers, DEVICE, [attention.Shape(20, 20, 16, 2, False)])
    assert capsys.readouterr().out.splitlines()[3].startswith("| alibi | 20 x 20 |")
