"""The failures that this project exists to rule out."""

import torch
import torch.nn.functional as F
from oracle import case, raised
from torch.utils._python_dispatch import return_and_correct_aliasing


@case
def ones_like_keeps_a_transposed_layout(jit):
    f = jit(lambda x: torch.ones_like(x))
    for _ in range(3):
        yield f(torch.randn(1, 64, 32).transpose(1, 2))


@case
def factory_result_feeds_a_library_op(jit):
    f = jit(lambda x: torch.polar(torch.ones_like(x), x * 2))
    for _ in range(3):
        yield f(torch.randn(1, 64, 32).transpose(1, 2))


@torch.library.custom_op("jitcore_tests::column_major_double", mutates_args=())
def column_major_double(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).t().contiguous().t()


@column_major_double.register_fake
def _(x):
    return x.new_empty(x.shape)  # Wrong on purpose: the real result is column-major.


@case
def custom_op_whose_fake_kernel_lies_about_strides(jit):
    f = jit(lambda x: (column_major_double(x.sin()) + 1).tanh())
    for _ in range(3):
        yield f(torch.randn(5, 7))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, scale):
        return tensor.to(torch.float32) * scale

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@case
def function_whose_cast_returns_its_input(jit):
    f = jit(lambda t, s: Scale.apply(Scale.apply(t, s), s))
    for dtype in (torch.float32, torch.float32, torch.bfloat16, torch.bfloat16):
        t = torch.randn(4, 4, dtype=dtype, requires_grad=True)
        out = f(t, torch.tensor(0.1))
        out.square().sum().backward()
        yield out, t.grad


@case
def assigning_data_changes_an_inputs_size(jit):
    def swap(x, y):
        x.data = y
        y.data = torch.zeros([0])
        return x

    f = jit(swap)
    for _ in range(3):
        x, y = torch.randn(6), torch.randn(6)
        yield f(x, y), x, y


@case
def layer_norm_dropout_backward_with_a_stride_zero_cotangent(jit):
    f = jit(lambda x, w, b: F.dropout(F.layer_norm(x.relu(), (24000,), w, b), 0.5))
    for _ in range(3):
        x, w, b = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 24000), (24000,), (24000,)))
        out = f(x, w, b)
        out.sum().backward()
        yield out, x.grad, w.grad, b.grad


@case
def a_shape_error_is_the_users_own(jit):
    f = jit(lambda x, w: torch.mm(x, w))
    for _ in range(2):
        yield f(torch.randn(8, 16), torch.randn(16, 4))
        yield raised(lambda: f(torch.randn(8, 16), torch.randn(4, 16)))


class Int8Weight(torch.Tensor):
    """A weight stored as int8 values and one scale."""

    @staticmethod
    def __new__(cls, q, scale):
        return torch.Tensor._make_wrapper_subclass(cls, q.shape, strides=q.stride(), dtype=scale.dtype)

    def __init__(self, q, scale):
        self.q, self.scale = q, scale

    def __tensor_flatten__(self):
        return ["q", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Int8Weight(inner["q"], inner["scale"])

    def __repr__(self):
        return f"Int8Weight({tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        aten = torch.ops.aten
        if func in (aten.t.default, aten.detach.default, aten.view.default):
            result = Int8Weight(func(args[0].q, *args[1:]), args[0].scale)
            return return_and_correct_aliasing(func, args, kwargs or {}, result)
        plain = [a.q.to(a.scale.dtype) * a.scale if isinstance(a, Int8Weight) else a for a in args]
        return func(*plain, **(kwargs or {}))


@case(may_fall_back=True)
def quantized_subclass_is_transposed_inside_linear(jit):
    f = jit(lambda x, w: F.gelu(F.linear(x, w)))
    for rows in (8, 8, 8, 12, 12, 20, 20):
        w = Int8Weight(torch.randint(-128, 128, (6, 16), dtype=torch.int8), torch.rand(()) / 50)
        yield f(torch.randn(rows, 16), w), tuple(w.shape)
