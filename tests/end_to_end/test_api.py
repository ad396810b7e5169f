import copy
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import jitcore
from jitcore import FallbackWarning, TraceError, cache_info, jit, last_backward_traces, last_traces
from jitcore.frontend import builder
from jitcore.interpreter import code


@jit
def decorated(x, scale=2):
    """Doubles."""
    return x * scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5)

    def forward(self, x, scale=1.0):
        return self.dropout(self.norm(self.linear(x))) * scale

    def twice(self, x):
        return self(self.forward(x))


def test_decorator_keeps_name_doc_and_signature():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Doubles.")
    assert list(inspect.signature(decorated).parameters) == ["x", "scale"]
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_methods_of_every_kind():
    class Scaler:
        factor = 5

        def __init__(self, gain):
            self.gain = gain

        @jit(strict=True)
        def scale(self, x):
            return x * self.gain

        @jit
        @classmethod
        def shared(cls, x):
            return x * cls.factor

        def plain(self, x):
            return x + self.gain

    first, second, bound = Scaler(torch.randn(2)), Scaler(torch.randn(2)), None
    bound = jit(first.plain, strict=True)
    for _ in range(2):
        x = torch.randn(2)
        torch.testing.assert_close(
            (first.scale(x), second.scale(x), Scaler.shared(x), bound(x)),
            (x * first.gain, x * second.gain, x * 5, x + first.gain),
        )
    assert cache_info(first.scale) == (3, 1, 0) and cache_info(bound) == (1, 1, 0)
    assert jitcore.plan(first.scale, x).forward[0].name == "aten.mul.Tensor"


@pytest.mark.parametrize(
    ("options", "error", "mentions"),
    [
        ({"executors": ["tritn"]}, ValueError, "'triton', 'nvfuser', 'cpp', 'torch'"),
        ({"executors": "triton"}, TypeError, "list of names"),
        ({"fullgraph": True}, TypeError, "executors, strict, dynamic"),
        ({"strict": "yes"}, TypeError, "True or False"),
        ({"passes": [3]}, TypeError, "list of functions"),
    ],
)
def test_bad_options_list_the_valid_ones(options, error, mentions):
    with pytest.raises(error, match=mentions):
        jit(torch.sin, **options)


def test_bad_targets():
    with pytest.raises(TypeError, match="function, a method or a module"):
        jit(3)
    with pytest.raises(TypeError, match="result of jit"):
        last_traces(torch.sin)


def test_the_users_error_arrives_with_their_lines():
    def inner(x, w):
        return x @ w

    def outer(x, w):
        return inner(x.sin(), w)

    f = jit(outer, strict=True)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        f(torch.randn(2, 3), torch.randn(4, 5))
    lines = [frame.line for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert lines[-2:] == ["return inner(x.sin(), w)", "return x @ w"] and len(lines) <= 6
    assert cache_info(f) == (0, 0, 0)


@pytest.mark.parametrize("writes_first", [False, True])
def test_an_error_in_compiled_code_shows_the_users_line(writes_first):
    def lookup(table, index):
        if writes_first:
            table.add_(1)
        return table[index]

    f, table = jit(lookup, strict=True), torch.zeros(3)
    f(table, torch.tensor([1]))
    with pytest.raises(IndexError) as caught:
        f(table, torch.tensor([7]))
    assert traceback.extract_tb(caught.value.__traceback__)[-1].line == "return table[index]"
    assert table.tolist() == [2 * writes_first] * 3 and cache_info(f) == (0, 1, 0)


def impure(x, log):
    log.append("before")
    return x.to_sparse().mul(1).to_dense()


def test_what_cannot_be_recorded_runs_in_eager_with_one_warning():
    f, log = jit(impure), []
    with pytest.warns(FallbackWarning) as caught:
        results = [f(torch.ones(size), log) for size in (2, 2, 3)]
    line = impure.__code__.co_firstlineno + 2
    assert len(caught) == 1 and "sparse" in str(caught[0].message) and f"test_api.py:{line}" in str(caught[0].message)
    assert [r.tolist() for r in results] == [[1, 1], [1, 1], [1, 1, 1]] and log == ["before"] * 3
    assert cache_info(f) == (0, 0, 3) and last_backward_traces(f) == []


def test_strict_raises_past_the_programs_handlers():
    def swallows(x):
        with torch.no_grad():
            try:
                return impure(x, [])
            except Exception:
                return None

    with pytest.raises(TraceError, match="sparse"):
        jit(swallows, strict=True)(torch.ones(2))
    assert torch.is_grad_enabled() and not issubclass(TraceError, RuntimeError)


def test_explain_names_the_guard_and_the_line():
    settings = {"gain": 2}
    f = jit(lambda x: x * settings["gain"])
    f(torch.ones(2))
    settings["gain"] = 3
    f(torch.ones(2))
    assert "settings.gain is 2" in jitcore.explain(f) and "test_api.py" in jitcore.explain(f)


def test_limit_on_entries():
    f = jit(lambda x: x + 1, dynamic=False, max_recordings=3)
    with pytest.warns(FallbackWarning, match="recorded 3 times") as caught:
        for size in (1, 2, 3, 4, 5, 1):
            assert f(torch.zeros(size)).tolist() == [1] * size
    assert len(caught) == 1 and cache_info(f) == (1, 3, 2)


def test_limit_on_trace_length(monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES", 10)
    f = jit(lambda x: sum(x for _ in range(50)))
    with pytest.warns(FallbackWarning, match="more than 10 ops"):
        assert [f(torch.ones(1)).item() for _ in range(2)] == [50, 50]


def test_an_unknown_python_runs_in_eager(monkeypatch):
    monkeypatch.setattr(code, "OPCODES", {})
    with pytest.warns(FallbackWarning, match="bytecode of Python"):
        assert jit(lambda x: x + 1)(torch.ones(1)).item() == 2


def test_an_interrupt_leaves_nothing_behind():
    def program(x, interrupt):
        with torch.no_grad(), torch.autocast("cpu"):
            if interrupt:
                raise KeyboardInterrupt
        return x + 1

    f, limit = jit(program, strict=True), sys.getrecursionlimit()
    with pytest.raises(KeyboardInterrupt):
        f(torch.ones(1), True)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and sys.getrecursionlimit() == limit
    assert sys.exception() is None and [f(torch.ones(1), False).item() for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_is_kept_alive_even_without_the_collector(backward):
    f = jit(lambda x, holder: holder["layer"](x * 2).exp(), strict=True)
    f(torch.randn(3), {"layer": nn.Linear(3, 3)})  # the first lowering imports parts of torch
    gc.disable()
    try:
        for size in (2, 2, 2):
            leaf, layer = torch.randn(size, 3, requires_grad=True), nn.Linear(3, 3)
            x = leaf * 2
            out = f(x, {"layer": layer})
            x += out
            if backward:
                x.sum().backward()
            references = [weakref.ref(item) for item in (x.untyped_storage(), out.untyped_storage(), layer.weight)]
            del x, out, layer
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_recording_frees_activations_as_eager_does():
    def program(x, probe):
        hidden = x.sin()
        probe.append(weakref.ref(hidden))  # ends the segment
        hidden = hidden.cos()
        return probe[0]() is None

    f = jit(program, strict=True)
    assert [f(torch.ones(2), []) for _ in range(3)] == [True] * 3


def test_threads_share_one_function():
    layer, barrier = nn.Linear(4, 4), threading.Barrier(4)
    f = jit(lambda x: layer(x).softmax(-1), strict=True)

    def work(index):
        barrier.wait()
        with torch.set_grad_enabled(index % 2 == 0):
            for step in range(12):
                x = torch.randn(1 + step % 3, 4, requires_grad=True)
                out, expected = f(x), layer(x).softmax(-1)
                torch.testing.assert_close(out, expected)
                if out.requires_grad:
                    torch.testing.assert_close(*(torch.autograd.grad(y[0, 0], x) for y in (out, expected)))

    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert cache_info(f).hits >= 20 and warnings.filters == filters


def test_a_module_stands_in_for_the_original():
    model = Model()
    f = jit(model, strict=True)
    assert isinstance(f, Model) and type(model) is Model and f is not model
    assert list(f.state_dict()) == list(model.state_dict()) and f.linear.weight is model.linear.weight
    assert list(inspect.signature(f.forward).parameters) == ["x", "scale"]
    assert f.eval() is f and not model.training and not model.dropout.training
    for dtype in (torch.float32, torch.float64) * 2:
        x = torch.randn(4, 3, dtype=dtype)
        torch.testing.assert_close(f.to(dtype).twice(x), model.twice(x))
    assert cache_info(f) == (4, 4, 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_of_a_module_are_jitted_and_independent(clone):
    f, x = jit(Model().eval(), strict=True, executors=["torch"]), torch.randn(4, 3)
    expected = f(x)
    twin = clone(nn.Sequential(f))[0]
    nn.init.zeros_(f.linear.weight)
    torch.testing.assert_close([twin(x), twin(x)], [expected] * 2)
    assert cache_info(twin) == (1, 1, 0)


def test_a_module_pickled_in_format_1_opens():
    f = pickle.loads((Path(__file__).parents[1] / "data" / "module_format_1.pickle").read_bytes())
    assert [f(torch.ones(2)).tolist() for _ in range(2)] == [[3.5], [3.5]] and cache_info(f) == (1, 1, 0)


def test_a_pickle_from_a_newer_format_is_refused():
    restore, (_, *rest) = jit(Model()).__reduce_ex__(2)
    with pytest.raises(ValueError, match="newer jitcore"):
        restore(99, *rest)


def test_user_passes_run_and_are_verified():
    seen = []

    def look(trace):
        seen.append([str(node.op) for node in trace.nodes])
        return trace

    def drop_first(trace):
        return replace(trace, nodes=trace.nodes[1:])

    f = jit(lambda x: x.sin().cos(), passes=[look])
    f(torch.ones(2))
    assert seen == [["aten.sin.default", "aten.cos.default"]] and "look" in [trace.stage for trace in last_traces(f)]
    with pytest.raises(Exception, match="drop_first.*undefined"):
        jit(lambda x: x.sin().cos(), passes=[drop_first])(torch.ones(2))


def test_it_imports_and_runs_without_triton():
    script = """
import sys, warnings
sys.modules["triton"] = None
import torch, jitcore
assert "torch._dynamo" not in sys.modules
f = jitcore.jit(lambda x: x.sin() * 2, executors=["triton"], strict=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", jitcore.KernelWarning)
    for _ in range(2):
        x = torch.randn(3)
        assert torch.equal(f(x), x.sin() * 2)
print(jitcore.cache_info(f).hits, *[w.message for w in caught if w.category is jitcore.KernelWarning])
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("1 ") and "pip install triton" in output


def test_strict_raises_even_if_cleanup_code_fails_over_it():
    def program(x):
        try:
            handle = x.to_sparse()
        finally:
            x = x * handle
        return x

    with pytest.raises(TraceError, match="sparse"):
        jit(program, strict=True)(torch.ones(2))
