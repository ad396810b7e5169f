"""A backward is a chain of autograd nodes, which hooks and partial passes see as they see eager's graph."""

from functools import partial

import torch
from oracle import case, raised
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def layers(count=3):
    return nn.Sequential(*(module for _ in range(count) for module in (nn.Linear(3, 3), nn.Tanh())))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@case
def an_optimizer_steps_in_hooks_from_the_last_layer_to_the_first(jit):
    model, order = layers(), []

    def update(name, parameter):
        order.append(name)
        with torch.no_grad():
            parameter -= 0.1 * parameter.grad
        parameter.grad = None

    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(partial(update, name))
    f = jit(model)
    for _ in range(3):
        f(torch.randn(2, 3)).sum().backward()
        yield [*order], [*model.parameters()]


@case
def an_unused_head_hears_nothing_until_its_own_backward(jit):
    body, first, second, heard = layers(1), layers(1), layers(1), []
    second[0].weight.register_hook(lambda grad: heard.append(grad.clone()))
    f = jit(lambda x: (first(hidden := body(x)).sum(), second(hidden.detach()).sum()))
    for _ in range(3):
        a, b = f(torch.randn(2, 3))
        a.backward()
        yield len(heard), gradients(second)
        b.backward()
        yield heard, gradients(second), raised(a.backward)


@case
def gradients_of_separate_inputs_are_asked_for_separately(jit):
    f = jit(lambda a, b: a.sin().sum() + b.exp().sum())
    for _ in range(3):
        a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
        total = f(a, b)
        yield torch.autograd.grad(total, a), torch.autograd.grad(total, b), raised(total.backward)


@case
def a_generator_steps_before_the_critics_backward(jit):
    generator, critic = layers(1), layers(1)
    f = jit(lambda x: (-critic(fake := generator(generator(x))).mean(), critic(fake).square().mean()))
    for _ in range(3):
        first, second = f(torch.randn(2, 3))
        first.backward(inputs=[*generator.parameters()])
        with torch.no_grad():
            for parameter in generator.parameters():
                parameter -= 0.1 * parameter.grad
        second.backward(inputs=[*critic.parameters()])
        yield gradients(generator), gradients(critic)


@case
def a_penalty_on_returned_features(jit):
    body, head = layers(1), layers(1)
    f = jit(lambda x: (hidden := body(x), head(hidden).square().sum()))
    for _ in range(3):
        hidden, loss = f(x := torch.randn(2, 3, requires_grad=True))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        yield torch.autograd.grad(slope.square().sum(), [hidden, x, body[0].weight])


@case
def an_input_is_refilled_through_numpy(jit):
    weight = torch.randn(70_000, dtype=torch.float64, requires_grad=True)
    f = jit(lambda x: (x + weight).sin().sum())
    for _ in range(3):
        loss = f(x := torch.randn(2, 70_000, dtype=torch.float64))
        x.numpy()[:] = 0
        yield torch.autograd.grad(loss, weight)


@case
def a_loop_returns_all_its_states(jit):
    f = jit(lambda x: [x := x.tanh() for _ in range(70)])
    for _ in range(3):
        states = f(x := torch.randn(2, requires_grad=True))
        yield torch.autograd.grad(torch.stack(states).sum(), [x, states[30]])


@case
def checkpoints_draw_again_and_update_statistics_again(jit):
    blocks = [nn.Sequential(nn.Linear(3, 3), last, nn.Tanh()) for last in (nn.Dropout(0.5), nn.BatchNorm1d(3))]
    f = jit(lambda x: checkpoint(blocks[1], checkpoint(blocks[0], x, use_reentrant=False), use_reentrant=False))
    for _ in range(3):
        f(torch.randn(4, 3)).square().sum().backward()
        yield [*map(gradients, blocks)], [*blocks[1].buffers()], torch.rand(1)


@case
def a_selective_checkpoint(jit):
    model, contexts = layers(), partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    f = jit(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts))
    for _ in range(3):
        f(torch.randn(4, 3)).square().sum().backward()
        yield gradients(model)


@case
def a_write_to_a_returned_view_drops_its_hooks(jit):
    layer = nn.Linear(3, 3)
    for fn in (lambda x: [x.sin().transpose(0, 1)], lambda x: [hidden := layer(x), (hidden * 2).sum()]):
        f = jit(fn)
        for writes in (False, True, False, True):
            first, *rest = f(x := torch.randn(2, 2, 3, requires_grad=True))
            first.register_hook(lambda grad: grad * 2)
            sum(rest, (first.mul_(3) if writes else first).sum()).backward()
            yield x.grad
