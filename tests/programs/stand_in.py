"""A jitted module where code expects the module itself."""

import torch
from oracle import case
from torch import nn
from torch.nn.utils import parametrizations, parametrize


@case
def slices_and_siblings_are_made_from_its_class(jit):
    model = jit(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))
    for _ in range(3):
        x = torch.randn(2)
        yield model(x), model[:2](x), type(model)(nn.Tanh())(x)


@case
def a_parametrization_is_added_and_removed(jit):
    model = jit(nn.Linear(2, 2))
    for change in (id, parametrizations.weight_norm, lambda m: parametrize.remove_parametrizations(m, "weight")):
        change(model)
        for _ in range(3):
            yield model(torch.randn(2)), model.weight, list(model.state_dict()), type(model).__name__


@case(may_fall_back=True)
def a_lazy_module_becomes_a_plain_one(jit):
    model = jit(nn.LazyLinear(2))
    for _ in range(3):
        yield model(torch.randn(3)), type(model).__name__


@case
def forward_is_patched_and_restored(jit):
    model = jit(nn.Linear(2, 2))
    inner = model.forward
    model.forward = lambda x: inner(x) * 2
    yield [model(torch.randn(2)) for _ in range(3)]
    del model.forward
    yield [model(torch.randn(2)) for _ in range(3)]


@case
def a_module_has_slots(jit):
    class Scale(nn.Module):
        __slots__ = ("gain",)

        def forward(self, x):
            return x * self.gain

    original = Scale()
    original.gain = 2
    model = jit(original)
    yield [model(torch.randn(2)) for _ in range(3)]


@case
def backward_hooks_see_mixed_arguments_and_results(jit):
    class Mix(nn.Module):
        def forward(self, x, gain, y):
            return x * gain + y, 3, {"a": x * 2}, x * 3

    def double(module, inputs, outputs):
        seen.append((inputs, outputs))
        return tuple(None if grad is None else grad * 2 for grad in inputs)

    mix, seen = Mix(), []
    mix.register_full_backward_hook(double)
    f = jit(lambda x, y: mix(x.sin(), 2.0, y) if x.sum() > 0 else mix(x, 3.0, y))
    for sign in (1, 1, -1, 1, -1, -1):
        x, y = (torch.rand(2) * sign).requires_grad_(), torch.randn(2, requires_grad=True)
        out = f(x, y)
        out[0].sum().backward()
        yield out, x.grad, y.grad, seen
