"""Strides, offsets and the choice between a view and a copy are part of a result."""

import torch
import torch.nn.functional as F
from oracle import case, raised


def matrices():
    """Fresh 4x6 tensors: contiguous, transposed, strided, offset and expanded."""
    return (
        torch.randn(4, 6),
        torch.randn(6, 4).t(),
        torch.randn(8, 18)[::2, ::3],
        torch.randn(29)[5:].view(4, 6),
        torch.randn(6).expand(4, 6),
    )


@case
def operand_order_decides_the_output_layout(jit):
    f = jit(lambda a, b: (a + b, b + a, a * b[0], torch.where(b > 0, a, b), torch.where(a > 0, b, 0.0)))
    for _ in range(2):
        for a in matrices():
            yield f(a, torch.randn(6, 4).t())


@case
def rarer_binary_operators_keep_a_permuted_layout(jit):
    f = jit(lambda a, b: (a.copysign(b), a // b, a.div(b, rounding_mode="floor"), a.fmod(b), a.xlogy(b)))
    for _ in range(3):
        yield f(torch.randn(4, 2, 3).permute(1, 2, 0), torch.rand(2, 3, 4) + 0.5)


@case
def channels_last_flows_through_a_convolution_block(jit):
    def program(x, weight):
        y = F.group_norm(F.conv2d(x, weight, padding=1), 2).relu()
        return y, F.max_pool2d(y + x, 2)

    f = jit(program)
    for memory_format in (torch.channels_last, torch.contiguous_format) * 2:
        x = torch.randn(2, 4, 4, 6).to(memory_format=memory_format).requires_grad_()
        weight = torch.randn(4, 4, 3, 3, requires_grad=True)
        y, pooled = f(x, weight)
        yield y, pooled, torch.autograd.grad(pooled.sum(), (x, weight))


@case
def reductions_over_expanded_dimensions(jit):
    f = jit(lambda x: (x.sum(0), x.sum(1), x.mean(), x.amax(1, keepdim=True), x.cumsum(0)))
    for source in ((), (5,), (3, 1), (3, 5)) * 2:
        yield f(torch.randn(source).expand(3, 5))


@case
def the_program_branches_on_strides(jit):
    def program(x):
        y = x.exp()
        if y.is_contiguous():
            y = y.view(-1) + 1
        elif y.stride(0) == 1:
            y = y.t().view(-1) - 1
        return y, x.stride(), x.is_contiguous(), x.storage_offset()

    f = jit(program)
    for _ in range(2):
        for x in matrices():
            yield f(x)


@case
def reshape_is_a_view_only_when_it_can_be(jit):
    f = jit(lambda x: (x.reshape(24), x.reshape(2, 2, 6), x.reshape(6, 4), x.contiguous()))
    for _ in range(2):
        for x in matrices():
            yield x, f(x)


@case
def view_of_a_transposed_intermediate_is_refused(jit):
    f = jit(lambda x: (x * 2).view(-1))
    for _ in range(2):
        yield f(torch.randn(3, 4))
        yield raised(lambda: f(torch.randn(4, 3).t()))


@case
def clone_to_and_like_follow_the_memory_format(jit):
    def program(x):
        dense = x.clone(memory_format=torch.contiguous_format)
        likes = torch.zeros_like(x), torch.full_like(x, 2, dtype=torch.int32), torch.empty_like(x).copy_(x)
        return x.clone(), dense, x.to(torch.float64), x.to(torch.float32), x.new_ones(x.shape), likes

    f = jit(program)
    for _ in range(2):
        for x in (*matrices(), torch.randn(12, 8).t()[::2, ::2]):
            yield x, f(x)


@case
def cat_is_channels_last_only_if_all_inputs_are(jit):
    f = jit(lambda a, b: (torch.cat([a.sin(), b], 1), torch.stack([a, b]), torch.cat([a])))
    last, first = torch.channels_last, torch.contiguous_format
    for formats in ((last, last), (last, first), (first, last)) * 2:
        a, b = (torch.randn(2, 3, 2, 4).to(memory_format=memory_format) for memory_format in formats)
        yield a, f(a, b)


@case
def a_window_slides_over_one_buffer(jit):
    f = jit(lambda window: (window * 2, window[1:], window.t()[0]))
    for start in (0, 1, 3, 4) * 2:
        buffer = torch.randn(8, 3)
        yield buffer, f(buffer[start : start + 4])


@case
def size_one_dimensions_make_the_format_ambiguous(jit):
    def program(x):
        y = x.tanh()
        return y.stride(), y.is_contiguous(memory_format=torch.channels_last), y + y.new_ones(2, 3, 2, 2)

    f = jit(program)
    for _ in range(2):
        yield f(torch.randn(2, 1, 2, 2))
        yield f(torch.randn(2, 2, 2, 1).permute(0, 3, 1, 2))
        yield f(torch.randn(2, 1, 1, 3).permute(0, 3, 1, 2))


@case
def empty_tensors_pass_through(jit):
    f = jit(lambda empty, x: (torch.cat([empty.exp(), x]), empty.t() @ empty + x[0], empty * x[:1], x[2:2].t()))
    for _ in range(3):
        yield f(torch.randn(0, 3), torch.randn(2, 3))


@case
def library_results_keep_their_native_strides(jit):
    def program(x, q):
        factor = torch.linalg.cholesky(x @ x.t() + torch.eye(3))
        heads = q.transpose(1, 2)
        return factor * 2, x.t().sort(1).values + 1, F.scaled_dot_product_attention(heads, heads, heads).tanh()

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(3, 4), torch.randn(2, 5, 3, 4))
