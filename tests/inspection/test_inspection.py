"""What a user sees of a jitted call: explain, plan's table, logs, tracebacks and the profiler."""

import inspect
import io
import os
import pdb
import re
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from backend_name import BACKEND
from oracle import DEVICE
from torch import nn

import jitcore
from jitcore import cache_info, explain, jit, last_traces, plan


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def python(code, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)


def test_explain_gives_the_guard_both_values_and_the_line():
    config = types.SimpleNamespace(kind="sum", layers=[])

    def program(x):
        y = x.sum() if config.kind == "sum" else x.amax()
        return y + len(config.layers)

    f, x, line = jit(program, dynamic=False), torch.ones(2), program.__code__.co_firstlineno
    f(x)
    config.kind = "max"
    f(x)
    config.layers.append(1)
    f(x)
    f(x.double())
    with torch.no_grad():
        f(x)
    reasons = explain(f).splitlines()[2:6]
    assert f"config.kind is 'sum'; now it is 'max' (at {__file__}:{line + 1})" in reasons[0]
    assert f"config.layers has 0 items; now it is 1 (at {__file__}:{line + 2})" in reasons[1]
    assert "x is cpu float32[2] strides (1,); now it is cpu float64[2] strides (1,)" in reasons[2]
    assert "grad mode is on; now grad mode is off" in reasons[3]


def test_explain_gives_both_values_of_a_size():
    f = jit(lambda x: x * 2 if len(x) < 10 else x, dynamic=True)
    f(torch.ones(3))
    f(torch.ones(12))
    assert "s0 < 10: s0 = x.size(0) was 3 and is 12" in explain(f)


def test_explain_says_what_fused_and_what_stopped_it():
    def program(x, w):
        y = (x @ w).sin().logcumsumexp(0)
        y = y.cos() if y.sum().isfinite() else y
        y = y - y.mean(0) - y.mean(1, keepdim=True)
        return y[y > 0].exp()

    f, w = jit(program, executors=["triton"], strict=True), randn(300, 300, requires_grad=True)
    f(randn(300, 300), w)
    text, line = explain(f), program.__code__.co_firstlineno
    assert repr(text) == text and re.search(r"fused_\w+ \(triton\): sin", text)
    assert f"aten.mm.default is a library call (at {__file__}:{line + 1})" in text
    assert "aten.logcumsumexp.default has no fused form" in text
    assert f"Python takes a value, so the trace checks it (at {__file__}:{line + 2})" in text
    assert "is apart from fused_" in text
    assert "operator.getitem runs as in eager: the sizes of its results depend on values" in text
    assert "fused in the last call's backward" in text
    (unfused := jit(program, executors=["torch"]))(randn(3, 300), w)
    assert "nothing is fused" in explain(unfused)


def test_a_plan_prints_beside_eagers_on_meta_tensors():
    x = torch.empty(1024, 1024, device="meta", requires_grad=True)
    result = plan(jit(lambda x: F.gelu(x * 2).sin(), executors=["triton"]), x)
    assert [step.name for step in result.eager.forward] == ["aten.mul.Tensor", "aten.gelu.default", "aten.sin.default"]
    ours, eager = (row.split() for row in repr(result).splitlines()[-2:])
    assert ours == ["jitcore", "2", "20.0", "MiB", "4.0", "MiB", "12.0", "MiB"]
    assert eager == ["eager", "7", "64.0", "MiB", "8.0", "MiB", "20.0", "MiB"]


def test_inspection_works_through_torch_compile():
    torch.compiler.reset()

    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    models = nn.Sequential(nn.Tanh()), nn.Sequential(nn.Sigmoid())
    compiled = [torch.compile(target, backend=BACKEND) for target in (broken, *models)]
    assert last_traces(compiled[0]) == [] and cache_info(compiled[0]) == (0, 0, 0)
    for _ in range(3):
        for f in compiled:
            f(torch.randn(3, requires_grad=True))
    assert [tuple(cache_info(f)) for f in compiled] == [(4, 2, 0), (2, 1, 0), (2, 1, 0)]
    for f, op in zip(compiled, ("cos", "tanh", "sigmoid")):
        assert f"aten.{op}" in str(last_traces(f)[-1]) and jitcore.last_backward_traces(f) and "hits" in explain(f)
    with pytest.raises(TypeError, match="expected the result of jit"):
        cache_info(broken)


def test_generated_code_shows_in_pdb():
    f, x = jit(lambda x: x.sin().cos(), executors=["torch"]), torch.ones(2)
    f(x)
    debugger = pdb.Pdb(stdin=io.StringIO("step\n" * 150 + "continue\n"), stdout=(out := io.StringIO()), readrc=False)
    debugger.use_rawinput = False
    debugger.runcall(f, x)
    assert re.search(r"-> t\d = aten.cos.default\(t\d\)", out.getvalue()) and "-> if not same_state()" in out.getvalue()


def test_kernels_have_readable_names_in_the_profiler():
    f, x = jit(lambda x: (x * 2).softmax(-1), executors=["triton"], strict=True), randn(4, 8)
    f(x), f(x)
    with torch.profiler.profile() as profile:
        f(x)
    assert "fused_mul_softmax" in [event.name for event in profile.events()]


def test_text_from_the_program_cannot_become_code():
    evil = "a=1)\nraise SystemExit('ran')  #\"'\\ \u2028 \0"
    cached = __import__("functools").cache(lambda **named: len(named))
    module = nn.ModuleDict({"a\nb": nn.Linear(2, 2)})
    state = {evil: torch.ones(2)}

    def program(x, **named):
        state[evil] = state[evil] + named[evil]
        text = "{a}".format(a=1, **{evil: x.sum().item(), "class": 2})
        return module["a\nb"](x) * cached(**{evil: 1}), text, {evil: evil}

    f = jit(program, strict=True)
    for step in (2, 3, 4):
        out, text, table = f(x := torch.randn(2), **{evil: torch.ones(2)})
        assert (
            torch.allclose(out, module["a\nb"](x)) and (text, table) == ("1", {evil: evil}) and state[evil][0] == step
        )
    assert cache_info(f).hits == 2
    for trace in last_traces(f):
        for source in (str(trace), trace.prologue, trace.epilogue):
            compile(source, "trace", "exec")


def test_jit_keeps_the_signature():
    def program(x: torch.Tensor, /, scale: float = 2, *, flip=False) -> torch.Tensor:
        """Scales."""

    model = nn.Bilinear(2, 2, 2)
    assert inspect.signature(jit(program)) == inspect.signature(program) and jit(program).__doc__ == "Scales."
    assert inspect.signature(jit(model).forward) == inspect.signature(model.forward)


def test_disabling(monkeypatch):
    monkeypatch.setenv("JITCORE_DISABLE", "1")
    f = jit(lambda x: x.numpy().sum(), strict=True)
    assert [f(torch.ones(2)), f(torch.ones(2))] == [2, 2]
    assert cache_info(f) == (0, 0, 0) and last_traces(f) == [] and "JITCORE_DISABLE" in explain(f)


def test_logging_and_what_an_import_loads():
    code = """
import sys, torch, jitcore
print([name for name in ("triton", "torch._dynamo", "nvfuser_direct") if name in sys.modules])
jitcore.logs._INTERVAL = 0
jitcore.jit(lambda x: x.sin() + 1)(torch.ones(2))
"""
    done = python(code, JITCORE_LOG="1")
    assert done.stdout == "[]\n"
    for line in ("recording <lambda>: first call", "recording, 2 ops", "lowering, 1 of 2 ops", "recorded 2 ops in"):
        assert line in done.stderr
