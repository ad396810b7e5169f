"""Whatever a recording relied on may change before the next call."""

import copyreg
import types

import numpy as np
import torch
import torch.nn.functional as F
from oracle import case
from torch import nn

GAIN = 1.0
OFFSET = torch.zeros(3)


def apply_gain(x):
    return x * GAIN + OFFSET


@case
def globals_read_by_a_callee_are_rebound(jit):
    global GAIN, OFFSET
    f = jit(lambda x: apply_gain(x.sin()))
    for gain in (2.0, -3.0) * 3:
        GAIN, OFFSET = gain, torch.randn(3)
        yield f(torch.randn(3))


@case
def closure_cells_are_rebound(jit):
    dim, bias = 0, None
    f = jit(lambda x: x.softmax(dim) if bias is None else (x + bias).softmax(dim))
    for axis, biased in ((0, False), (1, False), (1, True)) * 2:
        dim, bias = axis, torch.randn(3) if biased else None
        yield f(torch.randn(3, 3))


@case
def a_flag_on_a_nested_module_is_toggled(jit):
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.adapter, self.bypass = nn.Linear(3, 3), False

        def forward(self, x):
            y = super().forward(x)
            return y if self.bypass else y + self.adapter(x)

    model = nn.Sequential(nn.Tanh(), Adapted())
    f = jit(model)
    for bypass in (False, True) * 2:
        model[1].bypass = bypass
        yield f(torch.randn(2, 3))


@case
def train_and_eval_are_set_per_submodule(jit):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    f = jit(model)
    for norm, dropout in ((True, True), (False, True), (False, False), (True, False)) * 2:
        model[1].train(norm)
        model[2].train(dropout)
        yield f(torch.randn(6, 4)), model[1].running_mean


@case
def submodules_and_parameters_are_swapped(jit):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    f = jit(lambda x: model(x))
    changes = (
        lambda: None,
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(3, 3))),
        lambda: setattr(model[0], "bias", None),
        lambda: setattr(model, "1", nn.Sigmoid()),
        lambda: model.append(nn.Linear(3, 2)),
    )
    for change in changes:
        change()
        for _ in range(2):
            model.zero_grad()
            out = f(torch.randn(2, 3))
            out.sum().backward()
            yield out, [p.grad for p in model.parameters()]


@case
def forward_hooks_are_added_and_removed_later(jit):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    f = jit(model)

    def calls():
        return [f(torch.randn(2, 3)) for _ in range(2)]

    yield calls()
    after = model[0].register_forward_hook(lambda module, args, out: out * 3)
    yield calls()
    before = model[1].register_forward_pre_hook(lambda module, args: (args[0] - 1,))
    yield calls()
    after.remove()
    yield calls()
    before.remove()
    yield calls()


@case
def containers_are_edited_in_place(jit):
    config = {"steps": [1.0, 2.0], "options": {}}

    def program(x):
        for step in config["steps"]:
            x = x.sin() + step
        return x * config["options"].get("scale", 1)

    f = jit(program)
    changes = (
        lambda: None,
        lambda: config["steps"].reverse(),
        lambda: config["steps"].append(0.5),
        lambda: config["options"].update(scale=4),
        lambda: config["options"].clear(),
    )
    for change in changes:
        change()
        for _ in range(2):
            yield f(torch.randn(3))


@case
def equal_scalars_of_different_types(jit):
    f = jit(lambda mask, value: (mask + value, torch.full((2,), value), value))
    for value in (1, 1.0, True) * 2:
        yield f(torch.rand(5) > 0.5, value)


@case
def zero_and_negative_zero_are_different_arguments(jit):
    f = jit(lambda x, zero: (x / zero, torch.copysign(x, torch.full_like(x, zero))))
    for zero in (0.0, -0.0) * 2:
        yield f(torch.randn(4), zero)


@case
def a_scheduled_float_reaches_operator_options(jit):
    def program(logits, target, rate):
        hidden = F.layer_norm(logits + rate, (4,), eps=rate / 2)
        return F.cross_entropy(F.leaky_relu(hidden, rate), target, label_smoothing=1 - rate)

    f = jit(program)
    for rate in (0.1, 0.3, 0.6, 0.9) * 2:
        yield f(torch.randn(3, 4), torch.randint(4, (3,)), rate)


@case
def a_dtype_argument_changes(jit):
    f = jit(lambda x, dtype: (x * 10).to(dtype) + torch.ones(3, dtype=dtype))
    for dtype in (torch.float32, torch.int32, torch.float64) * 2:
        yield f(torch.randn(3), dtype)


@case
def grad_mode_and_requires_grad_flip(jit):
    f = jit(lambda x, w: ((x * w).sin(), torch.is_grad_enabled()))
    for enabled, x_grad, w_grad in ((True, False, True), (False, False, True), (True, True, False)) * 2:
        x, w = torch.randn(3, requires_grad=x_grad), torch.randn(3, requires_grad=w_grad)
        with torch.set_grad_enabled(enabled):
            out, seen = f(x, w)
        if out.requires_grad:
            out.sum().backward()
        yield out, seen, x.grad, w.grad


@case
def autocast_surrounds_some_calls(jit):
    f = jit(lambda x, w: (x @ w).relu())
    for dtype in (None, torch.bfloat16, torch.float16) * 2:
        with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
            out = f(torch.randn(2, 3), torch.randn(3, 2))
        yield out


@case
def the_default_dtype_changes(jit):
    f = jit(lambda counts: (counts / 3, counts * 0.5 + torch.ones(4), torch.tensor(0.1)))
    for dtype in (torch.float32, torch.float64) * 2:
        torch.set_default_dtype(dtype)
        try:
            out = f(torch.randint(9, (4,)))
        finally:
            torch.set_default_dtype(torch.float32)
        yield out


@case
def one_tensor_twice_then_two_tensors(jit):
    by_value = jit(lambda q, k: q * 2 - k)
    by_identity = jit(lambda q, k: q.sin() if q is k else q * k)
    for same in (True, False) * 2:
        q = torch.randn(3)
        k = q if same else torch.randn(3)
        yield by_value(q, k), by_identity(q, k)


@case
def a_library_function_is_monkeypatched(jit):
    library = types.ModuleType("library")

    def cube(x):
        return x**3

    f = jit(lambda x: library.activation(x) + 1)
    for activation in (cube, torch.tanh, lambda x: -x) * 2:
        library.activation = activation
        yield f(torch.randn(3))


@case
def numpy_zeros_differ_by_sign(jit):
    f = jit(lambda x, zero: x / zero)
    for zero in (0.0, -0.0) * 2:
        yield f(torch.ones(2), np.float32(zero))


@case
def a_member_moves_between_the_tables_of_a_module(jit):
    module = nn.Module()
    f = jit(lambda x: x * module.scale if hasattr(module, "scale") else -x)
    for table in ("_buffers", "_parameters", "__dict__", None) * 3:
        for each in (module._buffers, module._parameters, vars(module)):
            each.pop("scale", None)
        if table:
            module._modules["scale"] = nn.Identity()  # which each of the others hides
            getattr(module, table)["scale"] = torch.randn(3)
        else:
            del module._modules["scale"]
        yield f(torch.randn(3))


@case
def a_module_watches_the_reads_of_its_tables(jit):
    reads = []

    class Table(dict):
        def __contains__(self, name):
            reads.append(name)
            return super().__contains__(name)

    class Watching(nn.Linear):
        def __getattribute__(self, name):
            reads.extend([name] * (name == "__dict__"))
            return super().__getattribute__(name)

    first, second = nn.Linear(3, 3), Watching(3, 3)
    vars(first)["_parameters"] = Table(first._parameters)
    f = jit(lambda x: x @ first.weight + second.bias)
    for _ in range(4):
        reads.clear()
        yield f(torch.randn(3)), list(reads)


@case
def a_subclass_hides_an_attribute_between_two_reads(jit):
    class Base:
        gain = 2.0

    class Derived(Base):
        pass

    def fn(x):
        before = Derived.gain
        Derived.gain = 3.0
        during = Derived.gain
        del Derived.gain
        return x * before + x * during - Derived.gain

    f = jit(fn)
    for Base.gain in (2.0, 2.0, 3.0, 3.0, 5.0, 5.0):
        yield f(torch.randn(3))


BOUNDS = [-0.5, 0.5]


@case
def a_global_is_unpacked_into_a_call(jit):
    f = jit(lambda x: x.clamp(*BOUNDS))
    for BOUNDS[1] in (0.5, 0.25) * 3:
        yield f(torch.randn(3))


class Pair:
    def __init__(self, first):
        self.first = first


@case
def the_recipe_of_a_copy_outlives_the_call(jit):
    f = jit(lambda x: Pair(x.sin()).__reduce_ex__(2))
    for _ in range(3):
        make, _, state, *_ = f(torch.randn(3))
        yield make is copyreg.__newobj__, state
