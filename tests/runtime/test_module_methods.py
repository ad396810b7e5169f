"""The methods of a jitted module run its submodules compiled, and torch's own tracers see the original."""

import copy
import gc
import inspect
import itertools
import pickle
import threading
import weakref

import oracle
import pytest
import torch
from torch import nn

import jitcore
from jitcore import cache_info, jit


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def activate(self, x):
        return nn.functional.gelu(x)

    def forward(self, x):
        return self.activate(self.linear(x)) * self.gain

    def repeat(self, x):
        return self(self(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 2))

    def forward(self, x):
        return self.head(self.encode(x))

    def encode(self, x, scale=1):
        """Runs the blocks."""
        for block in self.blocks:
            x = block(x)
        return x * scale

    def through_a_block(self, x):
        return self.blocks[0].repeat(x)

    def apply_to(self, fn, *args):
        return fn(*args)

    def stream(self, x):
        try:
            while x is not None:
                x = yield self.head(x)
        except KeyError:
            yield self.head(torch.ones(1, 4))
        return "done"


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.inner, name)


@pytest.mark.parametrize(
    ("make", "method", "counts"),
    [(Model, "encode", (4, 2, 0)), (Model, "through_a_block", (4, 2, 0)), (Adapter, "repeat", (4, 2, 0))],
)
def test_a_method_runs_submodules_compiled(make, method, counts):
    def program(jit):
        model = jit(make())
        for _ in range(3):
            out = getattr(model, method)(torch.randn(3, 4))
            out.sum().backward()
            yield out, [parameter.grad for parameter in model.parameters()]

    (f,) = oracle.check(program)
    assert cache_info(f) == counts and jitcore.last_backward_traces(f)


def test_the_original_its_submodules_and_other_modules_stay_eager():
    model, other, x = Model(), Block(), torch.randn(3, 4)
    f = jit(model)
    assert f.head is model.head and f.apply_to(lambda: type(f.head)) is nn.Sequential
    model.encode(x), f.head(x), f.apply_to(other, x)
    thread = threading.Thread(target=model.head, args=(x,))
    f.apply_to(lambda: (thread.start(), thread.join()))
    with pytest.raises(RuntimeError, match="shapes"):
        f.encode(torch.randn(3, 5))
    model.encode(x)
    assert cache_info(f) == (0, 0, 0)


def test_a_call_of_the_module_covers_its_submodules():
    model, x = Model().eval(), torch.randn(3, 4)
    f = jit(model, strict=True)
    for result in (f(x), f.apply_to(f, x), f(x)):
        torch.testing.assert_close(result, model(x))
    assert cache_info(f) == (2, 1, 0)
    outer = jit(lambda x: f.encode(x).sin(), strict=True)
    torch.testing.assert_close([outer(x), f.apply_to(outer, x)], [model.encode(x).sin()] * 2)
    assert cache_info(outer) == (1, 1, 0) and cache_info(f) == (2, 1, 0)


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (Adapter, lambda f, x: f.repeat(x)),
        (Model, lambda f, x: f.through_a_block(x)),
        (Model, lambda f, x: next(f.stream(x))),
    ],
)
def test_jitted_code_that_calls_a_method_is_one_trace(make, call):
    model = make().eval()
    f = jit(model)
    outer = jit(lambda x: call(f, x).sin(), strict=True)
    for _ in range(3):
        x = torch.randn(3, 4)
        torch.testing.assert_close(outer(x), call(model, x).sin())
    assert cache_info(outer) == (2, 1, 0) and cache_info(f) == (0, 0, 0) and "boundary" not in jitcore.explain(outer)


def test_hooks_and_an_overridden_call_run_once():
    class Counting(Block):
        def __call__(self, x):
            log.append("call")
            return super().__call__(x)

    model, log = Model(), []
    model.blocks = nn.ModuleList([Counting()])
    model.blocks[0].register_forward_hook(lambda module, *_: log.append(module is model.blocks[0]))
    f = jit(model, strict=True)
    for _ in range(2):
        f.encode(torch.randn(3, 4))
    assert log == ["call", True] * 2 and cache_info(f) == (1, 1, 0)


def test_a_generator_is_compiled_only_while_it_runs():
    f, x = jit(Model().eval(), strict=True), torch.randn(1, 4)
    stream = f.stream(x)
    torch.testing.assert_close([next(stream), stream.send(x * 2)], [f.head(x), f.head(x * 2)])
    torch.testing.assert_close(stream.throw(KeyError()), f.head(torch.ones(1, 4)))
    with pytest.raises(StopIteration, match="done"):
        next(stream)
    next(unfinished := f.stream(x))
    unfinished.close()
    assert cache_info(f.stream) == (3, 1, 0) and inspect.isgeneratorfunction(f.stream)


def test_methods_look_like_the_originals_and_follow_patches(monkeypatch):
    f, x = jit(Model()), torch.randn(3, 4)
    assert type(f).encode is Model.encode and f.encode == f.encode and f.encode.__self__ is f
    assert f.encode.__doc__ == "Runs the blocks." and list(inspect.signature(f.encode).parameters) == ["x", "scale"]
    f.encode(x)
    for twin in (copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        torch.testing.assert_close(twin.encode(x), f.encode(x))
        assert cache_info(twin) == (0, 2, 0)
    monkeypatch.setattr(Model, "encode", lambda self, x: "of the class")
    assert f.encode(x) == "of the class"
    f.encode = lambda x: "of the instance"
    assert f.encode(x) == "of the instance"


def test_a_submodule_that_is_replaced_is_freed_and_its_successor_is_compiled():
    f, x = jit(Model(), strict=True), torch.randn(3, 4)
    f.encode(x)
    old, f.blocks[0] = weakref.ref(f.blocks[0]), Block()
    gc.collect()
    for _ in range(2):
        torch.testing.assert_close(f.encode(x), f.blocks[1](f.blocks[0](x)))
    assert old() is None and cache_info(f) == (3, 2, 0)


def test_modules_with_their_own_equality_are_told_apart():
    class Metric(Block):  # as those of torchmetrics
        __eq__, __hash__ = (lambda self, other: True), (lambda self: next(hashes))

    class Unhashable(Block):
        __hash__ = None

    model, hashes, x = Model(), itertools.count(), torch.randn(3, 4)
    model.blocks[1] = Metric()
    f = jit(model, strict=True)
    for _ in range(3):
        torch.testing.assert_close(f.encode(x), model.encode(x))
    assert f.apply_to(Unhashable(), x).shape == (3, 4) and cache_info(f) == (4, 2, 0)


def test_the_last_traces_are_those_of_the_last_call():
    f, x = jit(Model(), strict=True), torch.randn(3, 4)
    for _ in range(2):
        f(x)
        assert "dropout" in str(jitcore.last_traces(f)[0])
        f.encode(x)
        assert "dropout" not in str(jitcore.last_traces(f)[0])
    assert "Model.blocks.0, Model.blocks.1: 1 hits, 1 misses" in jitcore.explain(f)


def test_a_forward_that_is_patched_and_put_back_leaves_the_original_eager():
    block, x = Block(), torch.randn(3, 4)
    f, expected = jit(block, strict=True), block(x)
    forward = f.forward
    assert forward == f.forward != jit(block).forward and len({forward, f.forward}) == 1
    f.forward = lambda x: forward(x) + 1
    torch.testing.assert_close([f(x), f(x)], [expected + 1] * 2)
    f.forward = forward
    torch.testing.assert_close(block(x), expected)
    assert cache_info(f) == (1, 1, 0)


def jit_forward(block):
    block.forward = jit(block.forward)
    return block


@pytest.mark.parametrize("compile_block", [jit, jit_forward])
def test_a_model_whose_blocks_were_jitted_is_explained(compile_block):
    model = nn.Sequential(*(compile_block(Block()) for _ in range(3)), nn.Tanh())
    for _ in range(2):
        model(torch.randn(3, 4))
    assert cache_info(model) == (3, 3, 0) and " x3: 1 hits, 1 misses, 0 fallbacks" in jitcore.explain(model)
    assert "gelu" in str(jitcore.last_traces(model)[0]) and "gelu" in str(jitcore.report(model))
    with pytest.raises(TypeError, match="a module that holds one"):
        jitcore.explain(Block())


TRACERS = [
    pytest.param(lambda m, x: torch.export.export(m, (x,)).module(), id="export", marks=pytest.mark.long),
    pytest.param(lambda m, x: torch.export.export(m, (x,), strict=True).module(), id="strict", marks=pytest.mark.long),
    pytest.param(lambda m, x: torch.compile(m, backend="eager", fullgraph=True), id="dynamo", marks=pytest.mark.long),
    pytest.param(lambda m, x: torch.jit.script(m), id="script"),
    pytest.param(lambda m, x: torch.jit.trace(m, x, check_trace=False), id="trace"),
    pytest.param(lambda m, x: torch.fx.symbolic_trace(m), id="fx"),
]


class Decorated(nn.Module):
    @jit
    def scaled(self, x):
        return x * 2

    @jit
    def forward(self, x):
        return self.scaled(x).sin()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_torchs_tracers_see_the_original_of_a_decorated_method(tracer):
    x, y = torch.randn(3), torch.randn(3)
    torch.testing.assert_close(tracer(Decorated(), x)(y), (y * 2).sin())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("is_nested", [False, True])
def test_torchs_tracers_see_the_original(tracer, is_nested):
    block, x, y = Block(), torch.randn(3, 4), torch.randn(3, 4)
    f = jit(block, strict=True)
    f(x)
    traced = tracer(nn.Sequential(f) if is_nested else f, x)
    torch.testing.assert_close(traced(y), block(y))
    assert len(traced.state_dict()) == 3 and cache_info(f) == (0, 1, 0)
    torch.testing.assert_close(f(y), block(y))
    assert cache_info(f) == (1, 1, 0)
