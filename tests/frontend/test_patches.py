"""A patch of anything that a Python function of torch reads has to reach a call of that function."""

import functools
import types
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F

import jitcore
from jitcore import _torch
from jitcore.frontend import Recorder
from jitcore.frontend.guards import prologue
from jitcore.frontend.guards.definitions import Definition


def tripled(original):
    return functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs) * 3)


def attention(x):
    weight = x.new_ones(12, 4).tril()
    return F.multi_head_attention_forward(x, x, x, 4, 2, weight, None, None, None, False, 0.0, weight[:4], None)


# Each row has a program, the owner and the name of what to patch, and a function from the original to its replacement.
PATCHES = {
    "torch": (F.relu, torch, "relu", tripled),
    "another op": (F.relu, torch, "relu", lambda _: torch.sin),
    "a partial": (F.relu, torch, "relu", lambda _: functools.partial(torch.clamp, max=0.1)),
    "a module": (F.relu, torch, "relu", lambda _: torch.nn.PReLU().requires_grad_(False)),
    "a decorated function": (F.relu, torch, "relu", lambda _: torch.no_grad()(lambda x: x * 2)),
    "a global": (F.relu, F, "torch", lambda _: types.SimpleNamespace(relu=torch.cos)),
    "_C._nn": (F.silu, torch._C._nn, "silu", tripled),
    "_VF": (lambda x: F.dropout(x, 0.5), torch._VF, "dropout", tripled),
    "a method": (lambda x: F.softmax(x, -1), torch.Tensor, "softmax", tripled),
    "an operator": (F.normalize, torch.Tensor, "__truediv__", tripled),
    "a helper": (lambda x: F.mse_loss(x, x * 2), F._Reduction, "get_enum", lambda _: lambda reduction: 2),
    "a helper's helper": (attention, torch, "bmm", tripled),
    "behind a dispatcher": (lambda x: F.max_pool1d(x, 2), torch, "max_pool1d", tripled),
    "under an operator": (lambda x: x // 0.3, torch, "floor_divide", tripled),
    "under a reflected operator": (lambda x: 2 / x, torch.Tensor, "reciprocal", tripled),
    "under a method": (lambda x: x.norm(), torch.linalg, "vector_norm", tripled),
    "a unary operator": (lambda x: -x, torch.Tensor, "__neg__", tripled),
    "truth": (lambda x: x + 1 if x.new_ones(()) else x, torch.Tensor, "__bool__", lambda _: lambda x: False),
    "code": (F.tanh, F.tanh, "__code__", lambda _: (lambda input: input * 2).__code__),
    "defaults": (F.leaky_relu, F.leaky_relu, "__defaults__", lambda _: (0.5, False)),
}


@pytest.mark.parametrize("first", ["patched", "plain", "pruned"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_reaches_the_function_that_reads_it(name, first, monkeypatch):
    fn, owner, attribute, make = PATCHES[name]
    if first == "pruned":
        monkeypatch.setattr(prologue, "MIN_LINES", 0)

    def program(jit):
        f, replacement = jit(lambda x: fn(x)), make(getattr(owner, attribute))
        for is_patched in [first == "patched"] * 4 + [True, True, False, False]:
            with pytest.MonkeyPatch.context() as patch:
                if is_patched:
                    patch.setattr(owner, attribute, replacement)
                result = f(torch.randn(3, 4))
            yield result
            # The patch leaves what it has read through `__getattr__` behind as an attribute.
            vars(torch._VF).pop("dropout", None)

    oracle.check(program)


def test_a_patch_runs_in_every_call_and_only_then():
    f, calls, original = jitcore.jit(lambda x: F.relu(x), strict=True), [], torch.relu
    with mock.patch("torch.relu", lambda x: calls.append(1) or original(x)):
        for _ in range(3):
            f(torch.randn(3))
    assert len(calls) == 3 and jitcore.cache_info(f).hits == 2


def test_a_tensors_own_attribute_hides_a_method():
    def program(jit):
        f = jit(lambda x: F.softmax(x, 0))
        for has_own in (False, False, True, True, False):
            x = torch.randn(3)
            if has_own:
                x.softmax = torch.ones(3).roll
            yield f(x)

    oracle.check(program)


@pytest.mark.parametrize("replacement", [torch.sin, lambda x: x * 9])
def test_a_call_patches_torch_itself(replacement):
    def fn(x):
        before, original = F.relu(x), torch.relu
        torch.relu = replacement
        during = F.relu(x)
        torch.relu = original
        return before, during, F.relu(x)

    oracle.check(oracle.calling(fn, lambda: (torch.randn(5),)))


def test_a_patch_that_a_call_undoes_is_not_lost():
    def fn(x):
        original, torch.relu = torch.relu, torch.sin
        y = F.relu(x)
        torch.relu = original
        return y

    oracle.check(oracle.calling(fn, lambda: (torch.randn(5),)), may_fall_back=True)


def test_a_patch_does_not_reach_a_program_that_holds_the_original():
    def program(jit):
        nonzero, sin = torch.nonzero, torch.sin
        f = jit(lambda x: (nonzero(x), sin(x)))
        yield f(torch.randn(3, requires_grad=True))
        with mock.patch("torch.nonzero", tripled(nonzero)), mock.patch("torch.sin", tripled(sin)):
            indices, y = f(x := torch.randn(3, requires_grad=True))
            yield indices, torch.autograd.grad(y.sum(), x, create_graph=True)

    oracle.check(program)


def test_no_function_of_torch_seems_patched_when_it_is_not():
    members = (member for home in (F, torch.functional, torch.Tensor) for member in vars(home).values())
    functions = [fn for fn in members if type(fn) is types.FunctionType and _torch.is_operator(fn)]
    assert len(functions) > 100
    sources = Recorder().sources
    for fn in functions:
        assert not (definition := Definition(fn, torch.Tensor)).is_patched, fn
        definition.guard(sources)
    guards, _ = sources.script.finish([], "None")
    assert guards() is None


@pytest.mark.parametrize(("owner", "name"), [(torch, "exp"), (torch.Tensor, "sum"), (torch.Tensor, "amax")])
def test_a_patch_does_not_reach_the_check_of_a_kernel(owner, name):
    def program(jit):
        f = jit(lambda x: F.softmax(x, -1))
        for _ in range(2):
            with mock.patch.object(owner, name, tripled(getattr(owner, name))):
                result = f(torch.randn(2, 40 + len(name) + (owner is torch) * 2, device=oracle.DEVICE))
            yield result

    oracle.check(program, "triton")
