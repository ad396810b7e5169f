"""Tensor subclasses."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from oracle import case
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map

aten = torch.ops.aten


def wrapper(cls, like, dtype=None):
    options = {"strides": like.stride(), "dtype": dtype or like.dtype, "device": like.device}
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, storage_offset=like.storage_offset(), **options)


class Quantized(torch.Tensor):
    """Integers and a scale. Views keep it as it is, and any other op sees floats."""

    def __new__(cls, codes, scale, zero=0):
        return wrapper(cls, codes, scale.dtype)

    def __init__(self, codes, scale, zero=0):
        self.codes, self.scale, self.zero = codes, scale, zero

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"zero": self.zero}

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Quantized(inner["codes"], inner["scale"], context["zero"])

    def __repr__(self):
        return f"Quantized({tuple(self.shape)})"

    def floats(self):
        return (self.codes.to(self.scale.dtype) - self.zero) * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (aten.t.default, aten.detach.default, aten.view.default):
            view = cls(func(args[0].codes, *args[1:]), args[0].scale, args[0].zero)
            return return_and_correct_aliasing(func, args, kwargs or {}, view)
        return func(*tree_map(lambda x: x.floats() if isinstance(x, cls) else x, args), **kwargs or {})


class Pair(torch.Tensor):
    """Does everything twice, gradients included."""

    def __new__(cls, a, b):
        return wrapper(cls, a)

    def __init__(self, a, b):
        self.a, self.b = a, b

    def __tensor_flatten__(self):
        return ["a", "b"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Pair(inner["a"], inner["b"])

    def __repr__(self):
        return f"Pair({self.a}, {self.b})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        def side(name):
            own, named = tree_map(lambda x: getattr(x, name) if isinstance(x, cls) else x, (args, kwargs or {}))
            return func(*own, **named)

        result = tree_map(lambda a, b: cls(a, b) if isinstance(a, torch.Tensor) else a, side("a"), side("b"))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


def quantized(*shape, zero=0):
    return Quantized(torch.randint(-100, 100, shape, dtype=torch.int8), torch.rand(()) / 50, zero)


def pair(*shape):
    return Pair(torch.randn(shape), torch.randn(shape))


def opened(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    names, context = tensor.__tensor_flatten__()
    facts = type(tensor).__name__, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, context
    return facts, [opened(getattr(tensor, name)) for name in names]


@case
def a_quantized_weight_with_a_changing_batch_and_context(jit):
    layer = nn.Linear(16, 6)
    f = jit(layer)
    for rows, zero in ((8, 0), (8, 0), (12, 0), (5, 0), (5, 3), (7, 3), (9, 0)):
        layer.weight = nn.Parameter(quantized(6, 16, zero=zero), requires_grad=False)
        x = torch.randn(rows, 16, requires_grad=True)
        out = f(x)
        yield out, torch.autograd.grad(out.sin().sum(), (x, layer.bias))


@case
def wrappers_come_out_and_get_gradients(jit):
    f = jit(lambda x, w: (F.gelu(x @ w).t(), x.sum(0), x[1:]))
    for rows in (3, 3, 5, 4, 6):
        x, w = pair(rows, 4).requires_grad_(), torch.randn(4, 2)
        results = f(x, w)
        grads = [pair(*results[0].shape), pair(4)]
        yield [*map(opened, (*results, *torch.autograd.grad(results[:2], x, grads)))], opened(x)


@case
def one_wrapper_inside_another(jit):
    f = jit(lambda x, w: F.linear(x, w).relu())
    for rows in (3, 3, 5, 4):
        yield opened(f(torch.randn(rows, 4), Pair(quantized(2, 4), quantized(2, 4, zero=1))))


@case
def a_wrapper_is_made_and_taken_apart_inside(jit):
    def program(x, w):
        made = Quantized((x * 10).to(torch.int8), x.abs().max(), 1)
        return made, made.codes + 1, made @ w.floats(), w.zero, isinstance(w, Quantized)

    f = jit(program)
    for zero in (0, 0, 2, 2):
        yield [*map(opened, f(torch.randn(3, 4), quantized(4, 2, zero=zero)))]


@case
def a_wrapper_is_written_in_place_beside_its_own_part(jit):
    f = jit(lambda x, y: (x.mul_(2), y + 1))
    for shared in (False, False, True, True, False):
        x = pair(3)
        result, other = f(x, x.a if shared else torch.randn(3))
        yield opened(x), result is x, other


class Flipping(Pair):
    """An op on it changes it: its halves swap, and its context counts."""

    def __init__(self, a, b, flips=0):
        self.a, self.b, self.flips = a, b, flips

    def __tensor_flatten__(self):
        return ["a", "b"], self.flips % 2

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        x = args[0]
        x.a, x.b, x.flips = x.b, x.a, x.flips + 1
        return func(x.a, *args[1:], **kwargs or {})


@case
def an_op_changes_its_argument_each_time(jit):
    f = jit(lambda x, y: x.sin() + (x.cos() * 2 if y > 0 else x.exp()) + x.tanh())
    x = Flipping(torch.randn(3), torch.randn(3))
    for sign in (1, 1, 1, -1, -1, 1, -1, 1):
        yield f(x, torch.tensor(sign)), x.flips, x.a


class Turning(Quantized):
    """Its transpose turns the argument itself."""

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Turning(inner["codes"], inner["scale"], context["zero"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is aten.t.default:
            return cls(args[0].codes.t_(), args[0].scale, args[0].zero)
        return super().__torch_dispatch__(func, types, args, kwargs)


@case
def an_op_transposes_what_its_argument_wraps(jit):
    f = jit(lambda x, w: F.linear(x, w).relu())
    w = Turning(torch.randint(-9, 9, (3, 3), dtype=torch.int8), torch.rand(()))
    for _ in range(6):
        yield f(torch.randn(2, 3), w), opened(w)


class Hidden(Pair):
    """It keeps a factor out of its context."""

    factor = 1

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Hidden(inner["a"], inner["b"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return func(args[0].a * args[0].factor, *args[1:], **kwargs or {})


@case
def a_wrapper_has_more_state_than_its_context(jit):
    f = jit(lambda x: x.sin() + 1)
    for factor in (None, None, 2, 3, 4, None):
        x = Hidden(torch.randn(3), torch.randn(3))
        vars(x).update({"factor": factor} if factor else {})
        yield f(x)


@case
def an_op_transposes_a_wrapper_in_place(jit):
    f = jit(lambda x: x.t_() * 2)
    x = pair(2, 3)
    for _ in range(6):
        yield opened(f(x)), opened(x)


class Counting(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls += func is torch.sin
        return super().__torch_function__(torch.cos if func is torch.sin else func, types, args, kwargs)


@case(may_fall_back=True)
def a_subclass_that_wraps_nothing(jit):
    Counting.calls, f = 0, jit(lambda x: torch.sin(x) + 1)
    for kind in (torch.Tensor, Counting, Counting, torch.Tensor):
        out = f(torch.randn(3).as_subclass(kind))
        yield type(out).__name__, out.as_subclass(torch.Tensor), Counting.calls


GAIN, OPTIONS, LIMITS = 1.0, {"negate": False}, [-9.0, 9.0]


def amplified(value):
    return -value * GAIN if OPTIONS["negate"] else value * GAIN


class Configured(Quantized):
    shift = 0

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Configured(inner["codes"], inner["scale"], context["zero"])

    def floats(self):
        return amplified(super().floats()).clamp(*LIMITS) + self.shift


@case
def a_setting_that_an_override_reads_changes(jit):
    global GAIN
    f = jit(lambda x, w: x * w)
    for GAIN, OPTIONS["negate"], Configured.shift in ((1.0, False, 0), (2.0, False, 0), (2.0, True, 0), (2.0, True, 1)):  # noqa: B007
        for _ in range(2):
            yield f(torch.randn(3), Configured(torch.randint(9, (3,), dtype=torch.int8), torch.rand(1)))


@case
def a_list_that_an_override_reads_changes(jit):
    f = jit(lambda x, w: x * w)
    for LIMITS[:] in ((0.1, 0.2), (0.1, 0.3), (-9.0, 9.0)):
        for _ in range(2):
            yield f(torch.randn(3), Configured(torch.randint(9, (3,), dtype=torch.int8), torch.rand(1)))


class Zero(NamedTuple):
    point: int


class WithNamedZero(Quantized):
    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return WithNamedZero(inner["codes"], inner["scale"], context["zero"])

    def floats(self):
        return (self.codes.to(self.scale.dtype) - self.zero.point) * self.scale


@case
def a_constructor_takes_a_named_tuple(jit):
    def fn(x, zero):
        made = WithNamedZero((x * 9).to(torch.int8), x[:1].abs(), zero)
        return made * 2, type(made.zero).__name__

    f = jit(fn)
    for point in (1, 1, 1, 2, 2, 2):
        yield f(torch.randn(3), Zero(point))
