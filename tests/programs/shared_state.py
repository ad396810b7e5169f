"""Python state that a program shares with the backward of its autograd.Function."""

from types import SimpleNamespace

import torch
from oracle import calling, case


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, get):
        ctx.state = get() if callable(get) else get
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.state["seen"] = grad
        return grad * ctx.state["gain"], None


def changes_a_dict_after_the_forward(jit, hand_over):
    def program(x):
        state = {"gain": 1.0}
        y = Scaled.apply(x, hand_over(state))
        state["gain"] = x.detach() * 3
        return y, state

    f = jit(program)
    for _ in range(3):
        y, state = f(x := torch.randn(2, requires_grad=True))
        y.sum().backward()
        yield x.grad, state


@case
def a_new_dict_is_given_to_apply(jit):
    yield from changes_a_dict_after_the_forward(jit, lambda state: state)


@case(may_fall_back=True)
def a_new_dict_reaches_ctx_another_way(jit):
    yield from changes_a_dict_after_the_forward(jit, lambda state: lambda: state)


@case(may_fall_back=True)
def a_backward_inside_the_call_reads_what_it_wrote(jit):
    settings = SimpleNamespace(gain=1.0)

    class Amplified(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * settings.gain

    def program(x):
        settings.gain = 3.0
        grads = torch.autograd.grad(Amplified.apply(x).sum(), x)
        settings.gain = 1.0
        return grads

    yield from calling(program, lambda: (torch.randn(2, requires_grad=True),))(jit)
