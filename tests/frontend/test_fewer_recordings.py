"""Tests that values which change in every call cost two or three recordings, and give eager's results."""

import collections
import os
import re
import types

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitcore

CALLS = 8


def recordings(program):
    """Compare a program with eager under `strict=True`, and return how often its one function was recorded."""
    (f,) = oracle.check(program)
    return jitcore.cache_info(f).misses


def calling(fn, make_args):
    """Return a program that calls `fn` on `make_args(step)` for each step."""
    return oracle.calling(fn, [lambda step=step: make_args(step) for step in range(CALLS)])


def opaque_calls(f):
    """Return the lines of the last call's trace in which torch's own Python API is still called."""
    return re.findall(r"= ((?:torch|F)\.(?!Tensor\.size|empty)[\w.]+)\(", str(jitcore.last_traces(f)[-1]))


# Texts

Sample = collections.namedtuple("Sample", "image file")
PASSING = {
    "str": lambda n: f"{n}.png",
    "one character": lambda n: "abcdefgh"[n],
    "bytes": lambda n: bytes([n]),
    "tuple of any length": lambda n: tuple(f"{n}_{i}" for i in range(n + 1)),
    "list": lambda n: [f"{n}_{i}" for i in range(n + 1)],
    "record": lambda n: (f"{n}.png", n, ("tag", f"tag{n}")),
}


@pytest.mark.parametrize("make", PASSING.values(), ids=PASSING)
def test_a_value_passes_through_an_argument_a_dict_and_an_attribute(make):
    def program(jit):
        holder, log = types.SimpleNamespace(), []

        def step(x, name, batch):
            log.append(holder.name)
            return {**batch, "y": x * 2}, name

        f = jit(step)
        for n in range(CALLS):
            holder.name = make(n)
            yield f(torch.randn(3), make(n), {"file": make(n)}), log

    assert recordings(program) <= 2


def unpack(batch):
    image, file = batch
    return file, image * 2


def to_host(item):
    return type(item)(map(to_host, item)) if isinstance(item, (list, tuple)) else item


READING_CONTAINERS = {
    "unpacked tuple": (unpack, lambda x, name: (x, name)),
    "unpacked list": (unpack, lambda x, name: [x, name]),
    "unpacked named tuple": (unpack, Sample),
    "field": (lambda b: b._replace(image=b.image * 2).file + b.file, Sample),
    "star": (lambda b: (lambda x, *rest: (x * 2, rest))(*b), lambda x, name: (x, name, name + "!")),
    "slice and sum": (lambda b: b[1:] + (b[0] * 2, b[-1]), lambda x, name: (x, name)),
    "zip": (lambda b: list(zip(b[1], b[0])), lambda x, name: [x, (name, name + "a", "c")]),
    "joined list": (lambda b: (b[0] * 2, ", ".join(b[1])), lambda x, name: (x, [name, "c"])),
    "mapped": (to_host, lambda x, name: [x, [(name, "a"), (name, "b")]]),
}


@pytest.mark.parametrize("fn, make", READING_CONTAINERS.values(), ids=READING_CONTAINERS)
def test_a_text_is_taken_out_of_a_sequence(fn, make):
    assert recordings(calling(fn, lambda n: (make(torch.randn(3), f"{n}.png"),))) == 2


COMPUTING = {
    "format": lambda x, name: f"{name}: {x.shape[0]} {name!r:>20}" + "%s" % name,  # noqa: UP031
    "path": lambda x, name: os.path.splitext(os.path.basename(name)),
    "split": lambda x, name: name.split("/")[1].upper(),
    "suffix": lambda x, name: x * 2 if name.endswith((".jpg", ".png")) else x,
    "pattern": lambda x, name: x * 2 if re.search(r"\d", name) else x,
    "length": lambda x, name: x * len(name),
    "encoded": lambda x, name: name.encode()[2:],
    "with a value": lambda x, name: f"{name} {x.sum().item():.1f}",
}


@pytest.mark.parametrize("fn", COMPUTING.values(), ids=COMPUTING)
def test_a_text_is_computed_with(fn):
    assert recordings(calling(fn, lambda n: (torch.randn(3), f"data/{'7' * (n + 1)}.png"))) == 2


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        ctx.how = how
        return x.sum(0, keepdim=True).expand_as(x) * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 if ctx.how == "sum" else 3), None


USING = {
    "branch": lambda x, how: x.sum() if how == "sum" else x.mean() if how == "mean" else x * 2,
    "op": lambda x, how: F.mse_loss(x, x.detach().flip(0), reduction=how),
    "attribute": lambda x, how: getattr(x, how, x.sin)(),
    "key": lambda x, how: x * {"sum": 2, "mean": 3}.get(how, 4),
    "member": lambda x, how: x * (how in ("sum", "max")) + (how in {"mean"}),
    "function": lambda x, how: Reduce.apply(x, how),
    "groups": lambda x, how: re.match(r"(?P<first>.)", how).groupdict(),
}


@pytest.mark.parametrize("fn", USING.values(), ids=USING)
def test_a_text_that_is_used_costs_only_guards(fn):
    modes = ["sum", "mean", "none"] * 3
    (f,) = oracle.check(oracle.calling(fn, [lambda m=m: (torch.randn(3, requires_grad=True), m) for m in modes]))
    trace = jitcore.last_traces(f)[-1]
    assert jitcore.cache_info(f).misses <= 3
    assert "guard_sizes" not in trace.prologue and "_apply(" not in str(trace) and not opaque_calls(f)


def test_a_changing_tuple_is_guarded_where_it_is_used():
    def fn(x, names, table):
        return x * len(names), names == ("a", "b"), table.get(names, 0), "c" in names

    table, tuples = {("a", "c"): 5}, [("a", "b"), ("a", "c"), ("c",), ("a", "b", "c")] * 3
    oracle.check(oracle.calling(fn, [lambda t=t: (torch.randn(3), t, table) for t in tuples]))


def test_an_empty_text_and_another_type_are_told_apart():
    names = ["a", "bb", "", "cc", b"d", None, "", "e", None, b"d"]
    oracle.check(oracle.calling(lambda x, s: (x * 2 if s else x, s), [lambda s=s: (torch.randn(3), s) for s in names]))


def test_a_recording_leaves_the_original_text_in_its_place():
    holder, modes = types.SimpleNamespace(), ["train", "evaluate", "predict"]
    f = jitcore.jit(lambda x: (x * 2, holder.mode), strict=True)
    for holder.mode in modes:
        assert f(torch.ones(2))[1] == holder.mode
        assert any(holder.mode is mode for mode in modes)


# NumPy scalars

NUMPY_TYPES = [np.float64, np.float32, np.int64]


@pytest.mark.parametrize("cls", NUMPY_TYPES)
def test_numpy_scalars_change_as_arguments_attributes_and_entries(cls):
    def program(jit):
        holder = types.SimpleNamespace()

        def step(x, a, options):
            mixed = np.sqrt(a * holder.b) / 3 + options["c"] ** 2
            return (a * x + mixed).add(x, alpha=-a) / (holder.b + 1) - (a - x), mixed, max(a, 0), int(a)

        f = jit(step)
        for n in range(CALLS):
            holder.b = cls(n * 1.1 + 2)
            yield f(torch.randn(3), cls(n + 1.3), {"c": cls(n * 2.7)})

    (f,) = oracle.check(program)
    assert jitcore.cache_info(f).misses == 2 and not opaque_calls(f)


TELLING_NUMPY_APART = {
    "tensor": lambda x, a: torch.tensor([a, a]) * x[:2],
    "as_tensor": lambda x, a: torch.as_tensor(a),
    "full": lambda x, a: torch.full((2,), a),
    "reflected": lambda x, a: (a / x, a > x, a ** x.abs(), x.long() * a),
    "python function": lambda x, a: F.leaky_relu(x, a),
    "store": lambda x, a: oracle.raised(lambda: x.__setitem__(0, a)),
    "branch": lambda x, a: x * 2 if a > 0 else x,
    "text": lambda x, a: (f"{a:.3f} {a}", "%.2f" % a, isinstance(a, float)),  # noqa: UP031
}


@pytest.mark.parametrize("cls", NUMPY_TYPES)
@pytest.mark.parametrize("fn", TELLING_NUMPY_APART.values(), ids=TELLING_NUMPY_APART)
def test_a_numpy_scalar_keeps_its_type(fn, cls):
    assert recordings(calling(fn, lambda n: (torch.randn(3), cls(n + 1.3)))) <= 3


def test_a_numpy_integer_is_a_size_and_an_index():
    fn = lambda x, n: x[:n].sum(0) + x[n] + torch.ones(n, 2).sum(0)  # noqa: E731
    assert recordings(calling(fn, lambda n: (torch.randn(12, 2), np.int64(n + 2)))) == 2


def test_numpy_computes_with_a_dynamic_size():
    fn = lambda x: (x / np.sqrt(x.shape[0])).reshape(np.prod(x.shape)) * np.log(np.float32(len(x)))  # noqa: E731
    (f,) = oracle.check(calling(fn, lambda n: (torch.randn(n + 2, 3, requires_grad=True),)))
    assert jitcore.cache_info(f).misses == 2 and not opaque_calls(f)


@pytest.mark.parametrize("make", [torch.optim.SGD, lambda ps: torch.optim.AdamW(ps, foreach=True)], ids=["sgd", "adam"])
def test_a_whole_step_takes_its_learning_rate_from_numpy(make):
    def program(jit):
        model = nn.Linear(4, 1)
        optimizer = make(model.parameters())

        def step(x):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        f = jit(step)
        for n in range(CALLS):
            optimizer.param_groups[0]["lr"] = 0.05 * (1 + np.cos(n / 3))
            f(torch.randn(2, 4))
            yield list(model.parameters())

    assert recordings(program) <= 3
