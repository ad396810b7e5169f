"""Tests that values which change in every call cost two or three recordings, and give eager's results."""

import collections
import functools
import itertools
import os
import re
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.hooks import RemovableHandle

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


def test_a_text_leaves_an_entry_on_the_fast_path():
    (f,) = oracle.check(calling(lambda x, name: (x * 2, name), lambda n: (torch.randn(3), f"{n}.png")))
    assert f._cache.entries[0].has_fast_path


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


# Functions under `lru_cache`

Plan = collections.namedtuple("Plan", "sizes scale")
RECIPES = {
    "tuple": (lambda shape: (shape[0] * 2, shape[1] // 2), lambda x, sizes: x.reshape(sizes).sin()),
    "nested": (lambda shape: ([shape[0], 2, -1], None, {0: shape[0]}), lambda x, r: x.view(r[0]) * r[2][0]),
    "named": (lambda shape: Plan([shape[0] + 1, 4], shape[0] ** -0.5), lambda x, p: x.new_ones(p.sizes) * p.scale),
    "number": (lambda shape: -(-shape[0] // 4) * 4, lambda x, rows: F.pad(x, (0, 0, 0, rows - len(x) + 1))),
    "text": (lambda shape: f"{shape[0]} rows", lambda x, text: (x * 2, text)),
    "returned": (lambda shape: [shape[0], "rows"], lambda x, sizes: (x * 2, sizes)),
    "tensor": (lambda shape: torch.ones(shape[0], shape[0]).tril(), lambda x, mask: mask @ x),
    "random tensor": (lambda shape: torch.randn(shape[0], 4), lambda x, noise: noise + torch.rand_like(x)),
    "object": (lambda shape: types.SimpleNamespace(rows=shape[0]), lambda x, plan: x / plan.rows),
}


@pytest.mark.parametrize("recipe, use", RECIPES.values(), ids=RECIPES)
def test_a_cached_function_takes_a_dynamic_size(recipe, use):
    def program(jit):
        cached = functools.lru_cache(recipe)
        yield from calling(
            lambda x: [use(y, cached(y.shape)) for y in (x, x.cos())],
            lambda n: (torch.randn(n + 2, 4, requires_grad=True),),
        )(jit)

    (f,) = oracle.check(program)
    assert jitcore.cache_info(f).misses <= 3 and not opaque_calls(f)


def test_a_cached_function_runs_as_often_as_in_eager_and_keeps_its_stale_results():
    def program(jit):
        log, settings = [], {"extra": 1}

        @functools.cache
        def padded(rows):
            log.append(rows)
            return rows + settings["extra"]

        f = jit(lambda x: x.new_ones(padded(len(x))) if len(x) < 7 else x)
        for rows in (2, 3, 4, 5, 9, 3, 4, 6, 8, 5):
            settings["extra"] = 1 if rows != 6 and 9 not in log else 5
            yield f(torch.randn(rows)), log

    assert recordings(program) <= 3


def test_a_wrong_guess_at_a_cached_size_costs_one_recording():
    def program(jit):
        clipped = functools.cache(lambda rows: min(rows, 5))
        yield from calling(lambda x: x[: clipped(len(x))] * 2, lambda n: (torch.randn(n + 2),))(jit)

    assert recordings(program) == 3


def test_a_write_to_a_cached_list_reaches_the_cache():
    def program(jit):
        sizes = functools.cache(lambda rows: [rows, 0])

        def step(x):
            sizes(len(x))[1] = -1
            return x * 2

        f = jit(step)
        for rows in range(2, 8):
            yield f(torch.randn(rows)), sizes(rows)

    assert recordings(program) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_a_dynamic_size_coincides_with_a_constant_one_when_it_is_recorded(order):
    def program(jit):
        sizes = functools.cache(lambda rows: ([rows, rows + 1],))
        fn = lambda x: [x.new_ones(sizes(rows)[0]) for rows in (len(x), 3)[::order]]  # noqa: E731
        yield from calling(fn, lambda n: (torch.randn(n + 2),))(jit)

    assert recordings(program) <= 4


def test_a_cached_function_raises_for_a_new_size():
    def program(jit):
        @functools.cache
        def half(rows):
            if rows % 2:
                raise ValueError("odd")
            return rows // 2

        f = jit(lambda x: x.view(half(len(x)), 2))
        for rows in (2, 4, 6, 8, 7, 10):
            yield oracle.raised(lambda rows=rows: f(torch.randn(rows)))

    assert recordings(program) == 2


def test_a_cached_function_sees_what_the_call_has_written():
    def program(jit):
        state = {"offset": 0}
        shifted = functools.cache(lambda rows: rows + state["offset"])

        def step(x):
            state["offset"] = 3
            y = x * shifted(len(x))
            state["offset"] = 0
            return y

        f = jit(step)
        for rows in (2, 3, 4, 2, 3, 4):
            yield f(torch.randn(rows))

    oracle.check(program)


# Hooks

REGISTERING = {
    "forward": lambda layer, seen: [layer.register_forward_hook(lambda m, args, out: seen.append(out))],
    "pre": lambda layer, seen: [layer.register_forward_pre_hook(lambda m, args: args[0] * 2)],
    "several": lambda layer, seen: [
        layer.register_forward_hook(lambda m, args, kwargs, out: out + 1, with_kwargs=True),
        layer.register_forward_hook(lambda m, args, out: out * 3, prepend=True),
    ],
    "always": lambda layer, seen: [layer.register_forward_hook(lambda m, args, out: out * 2, always_call=True)],
    "global": lambda layer, seen: [nn.modules.module.register_module_forward_hook(lambda m, a, out: seen.append(out))],
}


@pytest.mark.parametrize("where", ["inside", "around", "both"])
@pytest.mark.parametrize("register", REGISTERING.values(), ids=REGISTERING)
def test_a_hook_is_registered_and_removed_for_each_call(register, where):
    def program(jit):
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        model[0].register_forward_hook(lambda m, args, out: out - 1)

        def hooked(fn):
            def run(x):
                handles = register(model[0], seen := [])
                try:
                    return fn(x), seen
                finally:
                    for handle in handles:
                        handle.remove()

            return run

        f = jit((lambda x: model(x)) if where == "around" else hooked(model))
        for _ in range(CALLS):
            first = RemovableHandle.next_id
            yield (f if where == "inside" else hooked(f))(torch.randn(2, 3))
            yield RemovableHandle.next_id > first, len(model[0]._forward_hooks)

    assert recordings(program) == 2


def test_hooks_for_the_backward_are_registered_inside_the_call():
    def program(jit):
        layer = nn.Linear(3, 3)

        def triple_gradient(module, args, out):
            out.register_hook(lambda grad: grad * 3)

        def step(x):
            with layer.register_forward_hook(triple_gradient):
                y = layer(x)
            with layer.register_full_backward_hook(lambda m, inputs, outputs: (inputs[0] + 1,)):
                return layer(y)

        yield from calling(step, lambda n: (torch.randn(3, requires_grad=True),))(jit)

    assert recordings(program) == 2
    with ThreadPoolExecutor(1) as pool:  # an idle thread, such as that of a progress bar, changes nothing
        pool.submit(int).result()
        assert recordings(program) == 2


def test_a_hook_that_is_always_called_runs_once_when_a_later_one_raises():
    def program(jit):
        layer = nn.Linear(3, 3)

        def step(x):
            try:
                return layer(x)
            except ZeroDivisionError:
                return x

        f = jit(step)
        for _ in range(3):
            seen = []
            with layer.register_forward_hook(lambda *_, seen=seen: seen.append(1), always_call=True):  # noqa: SIM117
                with layer.register_forward_hook(lambda *_: 1 / 0):
                    yield [f(torch.randn(3)) for _ in range(2)], seen

    oracle.check(program)


def test_a_handle_outlives_the_call_that_registers_its_hook():
    def program(jit):
        layer = nn.Linear(3, 3)

        def step(x, old):
            y = layer(x)
            old.remove()
            return y, layer.register_forward_hook(lambda m, args, out: out * 2)

        f, handle = jit(step), layer.register_forward_hook(lambda m, args, out: out * 2)
        for _ in range(CALLS):
            y, handle = f(torch.randn(3), handle)
            yield y, list(layer._forward_hooks) == [handle.id]

    assert recordings(program) <= 3


# Keys and indices


class Block(nn.Module):
    def __init__(self, index, use):
        super().__init__()
        self.layer_idx, self.use, self.linear = index, use, nn.Linear(3, 3)

    def forward(self, x, cache):
        return self.use(self.linear(x), cache, self.layer_idx)


def extend(x, cache, index):
    if len(cache) <= index:
        cache.append(x)
    else:
        cache[index] = torch.cat([cache[index], x])
    return cache[index].sum(0, keepdim=True)


def overwrite(x, cache, index):
    cache[index] = cache[index] + x
    return cache[index] * 2


def by_name(x, cache, index):
    cache[f"layer{index}"] = cache.get(f"layer{index}", 0) + x
    return x


BLOCKS = 8
CACHES = {
    "list": (overwrite, lambda: [torch.randn(1, 3) for _ in range(BLOCKS)], 2),
    "dict": (overwrite, lambda: {n: torch.randn(1, 3) for n in range(BLOCKS)}, 2),
    "tuple": (lambda x, cache, n: x + cache[n][1], lambda: tuple((0, torch.randn(3)) for _ in range(BLOCKS)), 2),
    "modules": (lambda x, heads, n: heads[n](x), lambda: nn.ModuleList(nn.Linear(3, 3) for _ in range(BLOCKS)), 2),
    "neighbour": (lambda x, cache, n: x * cache[n + 1], lambda: [torch.randn(3) for _ in range(BLOCKS + 1)], 2),
    "numbers": (lambda x, scales, n: x * scales[n], lambda: [n / 2 for n in range(BLOCKS)], 3),
    "constant tuple": (lambda x, _, n: x * (0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5)[n], list, 3),
    "set": (lambda x, chosen, n: x * 2 if n in chosen else x, lambda: {0, 1, 2, 4, 7}, 3),
    "names": (by_name, dict, 3),
    "growing": (extend, list, 4),  # each of its two branches is recorded twice
}


@pytest.mark.parametrize("use, make_cache, most", CACHES.values(), ids=CACHES)
def test_layers_differ_only_in_an_index(use, make_cache, most):
    def program(jit):
        blocks, cache, f = [Block(n, use) for n in range(BLOCKS)], make_cache(), jit(Block.forward)
        with torch.no_grad():
            for _ in range(4):
                x = torch.randn(1, 3)
                for block in blocks:
                    yield (x := f(block, x, cache)), None if isinstance(cache, nn.Module) else cache

    assert recordings(program) <= most


def swap(items, i, j):
    items[i] = items[j] + items[0]
    return items[i], items[j], items[1]


def count(items, i, j):
    items[i] += 1
    items[j] += 10
    return items[2]


def overwrite_then_read_all(items, i, j):
    items[i] = -1
    return items[j], list(items.items() if isinstance(items, dict) else items)


def delete_then_copy(items, i, j):
    del items[i]
    items[j % len(items)] = 7
    return len(items), items.copy()[1 if isinstance(items, list) or i != 1 else 0]


@pytest.mark.parametrize("make", [list, lambda values: dict(enumerate(values))], ids=["list", "dict"])
@pytest.mark.parametrize("fn", [swap, count, overwrite_then_read_all, delete_then_copy])
def test_changing_keys_may_coincide_with_each_other_and_with_constants(fn, make):
    def program(jit):
        f = jit(fn)
        for i, j in [(3, 4), (4, 3), (3, 4), *itertools.product((0, 1, 2, 4), (0, 2, 4))] * 2:
            items = make(n * 100 for n in range(5))
            yield f(items, i, j), items

    oracle.check(program)


def test_an_index_goes_out_of_range_or_below_zero():
    def program(jit):
        f, items = jit(lambda items, n: items[n] * 2), [torch.randn(2) for _ in range(4)]
        for n in (0, 1, 2, 3, -1, 2, 1):
            yield f(items, n), oracle.raised(lambda: f(items, 4))

    oracle.check(program)


# Wrapper subclasses


class Quantized(torch.Tensor):
    """A flat tensor of bytes with a scale. Its context holds its shape, and an object that is nested deeply."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, shape, options=None):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=scale.dtype)

    def __init__(self, codes, scale, shape, options=None):
        self.codes, self.scale, self.full_shape, self.options, self.bits = codes, scale, list(shape), options, 8

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"full_shape": self.full_shape, "options": self.options}

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Quantized(parts["codes"], parts["scale"], context["full_shape"], context["options"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.neg.default:
            return Quantized(args[0].codes, -args[0].scale, args[0].full_shape, args[0].options)
        return func(*(dequantize(arg) if isinstance(arg, cls) else arg for arg in args), **kwargs or {})


def quantize(x, options=None):
    scale = x.abs().max() / 127
    return Quantized((x / scale).round().to(torch.int8).flatten(), scale, x.shape, options)


def dequantize(t):
    return (t.codes * t.scale).view(t.full_shape)


NESTED = types.SimpleNamespace(activations=types.SimpleNamespace(granularity=types.SimpleNamespace(dim=-1)))
WRAPPING = {
    "argument": (lambda t: t.sin(), quantize),
    "argument and result": (lambda t: -t, quantize),
    "attributes of an argument": (lambda t: dequantize(t) * t.bits, quantize),
    "made": (lambda x: quantize(x).sin(), lambda x: x),
    "returned": (lambda x: -quantize(x), lambda x: x),
    "attributes of a result": (lambda x: dequantize(t := -quantize(x)) * t.bits, lambda x: x),
    "nested options": (lambda t: t.sin(), lambda x: quantize(x, NESTED)),
}


@pytest.mark.parametrize("fn, make", WRAPPING.values(), ids=WRAPPING)
def test_a_wrapper_holds_its_own_shape(fn, make):
    def program(jit):
        f = jit(fn)
        for rows in range(2, 9):
            out = f(make(torch.randn(rows, 4)))
            yield type(out).__name__, out + 0, getattr(out, "full_shape", None)

    (f,) = oracle.check(program)
    assert jitcore.cache_info(f).misses == 2 and not opaque_calls(f)
