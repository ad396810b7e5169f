"""A call that holds its own backward, and the optimizer's step after it, does what eager does."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from oracle import case, raised
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 5


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 1))


def state(model):
    return [*model.parameters()], [parameter.grad for parameter in model.parameters()]


def training(jit, model, step, steps=STEPS, rows=lambda number: 3):
    f = jit(step)
    for number in range(steps):
        yield f(torch.randn(rows(number), 4)), state(model)


@case
def clipping_a_scheduler_and_an_average(jit):
    model = network()
    average, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for mean, parameter in zip(average.parameters(), model.parameters()):
                mean.lerp_(parameter, 0.1)
        return loss.detach(), norm

    for observation in training(jit, model, step):
        yield observation, state(average), optimizer.state_dict()


@case
def gradients_are_zeroed_first_and_the_loss_is_spent(jit):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        loss = (out := model(x)).square().mean()
        loss.backward()
        optimizer.step()
        return loss, out

    for (loss, out), after in training(jit, model, step):
        yield loss, out, after, loss.is_leaf, raised(loss.backward), raised(out.sum().backward)


@case
def gradients_accumulate_within_and_between_calls(jit):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, updates):
        for part in x.chunk(2):
            (model(part).square().mean() / 2).backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    f = jit(step)
    for number in range(7):
        yield f(torch.randn(4, 4), number % 2 == 1), state(model)


@case
def the_options_of_backward(jit):
    model = network()

    def step(x):
        out = model(x)
        out.backward(x[:, :1], retain_graph=True, inputs=model[0].parameters())
        torch.autograd.backward([out.sum(), out.square()], [None, x[:, 1:2]], inputs=[model[3].weight, model[0].bias])
        return out.detach()

    yield from training(jit, model, step)


@case
def a_retained_graph_outlives_the_call(jit):
    model = network()

    def step(x):
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        return loss

    for loss, _ in training(jit, model, step):
        loss.backward()
        yield loss, state(model)


@case
def a_result_that_the_backward_did_not_reach(jit):
    used, other = network(), network()

    def step(x):
        used(x).sum().backward()
        return other(x)

    for out, after in training(jit, used, step):
        out.sum().backward()
        yield out, after, state(other)


@case
def gradients_take_the_layouts_of_their_leaves_and_their_own_memory(jit):
    def step(a, b, c, d, seed):
        ((a + b) * c.t()).sum().backward()
        (torch.cat([d, a]).sum(1) * 2).sum().backward()
        (e := torch.zeros_like(seed, requires_grad=True)).backward(seed)
        return e.grad

    f = jit(step)
    for _ in range(3):
        leaves = torch.randn(2, 3), torch.randn(3, 2).t(), torch.randn(3, 4)[:, ::2], torch.randn(1, 3)
        seed = torch.randn(3)
        yield f(*(leaf.requires_grad_() for leaf in leaves), seed), seed, [leaf.grad for leaf in leaves]


@case(may_fall_back=True)
def gradients_that_eager_leaves_in_one_memory(jit):
    def step(a, b, x):
        ((a.view(2, 2) + b.view(2, 2)) * x).sum().backward()
        a.grad.mul_(2)

    f = jit(step)
    for _ in range(3):
        a, b = (torch.randn(4, requires_grad=True) for _ in range(2))
        yield f(a, b, torch.randn(2, 2)), a.grad, b.grad


@case
def hooks_on_parameters_run_in_eagers_order(jit):
    model, log = network(), []
    optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}

    def update(name, parameter):
        log.append(name)
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(partial(update, name))
    f = jit(lambda x: model(x).square().mean().backward())
    for number in range(6):
        if number == 3:
            model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        yield f(torch.randn(3, 4)), state(model), [*log]
        log.clear()


@case(may_fall_back=True)
def a_hook_on_a_leafs_node_is_added_later(jit):
    model, seen = network(), []
    f = jit(lambda x: model(x).sum().backward())
    for number in range(5):
        if number == 3:
            node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
            node.register_prehook(lambda grads: seen.append(1) or (grads[0] * 2,))
        yield f(torch.randn(3, 4)), state(model), len(seen)


@case
def a_hook_and_a_retained_gradient_inside_the_call(jit):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    def step(x):
        optimizer.zero_grad()
        hidden = model[0](x)
        hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        hidden.retain_grad()
        model[1:](hidden).square().mean().backward()
        optimizer.step()
        return hidden.grad

    yield from training(jit, model, step)


@case(may_fall_back=True)
def a_hook_inside_the_call_writes_what_the_call_reads(jit):
    model, found = network(), {}

    def step(x):
        (out := model(x)).register_hook(lambda grad: found.update(norm=grad.norm()))
        out.square().sum().backward()
        return found["norm"] * 2

    yield from training(jit, model, step)


@case
def history_from_outside_gets_its_gradients(jit):
    encoders, head = [nn.Linear(4, 4), nn.Linear(4, 4)], network()
    everything = nn.ModuleList([*encoders, head])
    optimizer = torch.optim.AdamW(everything.parameters(), 0.05)

    def step(hidden):
        loss = head(hidden).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    f = jit(step)
    for number in (0, 0, 0, 0, 1, 1, 1, 0):
        yield f(encoders[number](torch.randn(3, 4))), state(everything)


@case
def a_gradient_penalty(jit):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        x = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return gradient.detach()

    yield from training(jit, model, step)


@case
def a_generator_and_a_critic_take_turns(jit):
    generator, critic = nn.Linear(4, 4), network()
    first, second = (torch.optim.Adam(model.parameters(), 0.05) for model in (critic, generator))

    def step(x):
        fake = generator(torch.randn_like(x))
        first.zero_grad()
        (critic(fake.detach()).mean() - critic(x).mean()).backward()
        first.step()
        second.zero_grad()
        (loss := -critic(fake).mean()).backward()
        second.step()
        return loss.item()

    yield from training(jit, nn.ModuleList([generator, critic]), step)


@case
def a_scaler_skips_a_step(jit):
    model = network()
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.05), torch.amp.GradScaler("cpu", 4.0, growth_interval=2)

    def step(x):
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    f = jit(step)
    for number in range(8):
        yield f(torch.randn(3, 4) * (torch.inf if number in (3, 6) else 1)), state(model), scaler.get_scale()


@case
def autocast_covers_the_forward(jit):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = (model(x) + model(x * 2)).float().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    yield from training(jit, model, step)


@case
def branches_on_the_batch_and_on_the_loss(jit):
    model, losses = network(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    def step(x):
        hidden = model[0](x)
        loss = model[1:](hidden * 2 if (x > -5).all() else hidden).square().mean()
        if loss.isnan():
            return "skipped"
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return "stepped"

    f = jit(step)
    for scale in (1, 1, 1, torch.nan, 1, 100, 100, torch.nan, 1):
        yield f(torch.randn(3, 4) * scale), state(model), [*losses], optimizer.state_dict()


@case
def an_error_in_the_forward_leaves_the_optimizer_alone(jit):
    model = nn.Embedding(5, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    def step(ids):
        model(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    f = jit(step)
    for last in (1, 2, 3, 9, 4, 0):
        yield raised(partial(f, torch.tensor([0, last]))), state(model), optimizer.state_dict()


@case
def the_batch_size_changes(jit):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)

    def step(x):
        hidden = model[0](x)
        scale = 2 if (torch.arange(hidden.shape[0]) >= 0).all() else 3
        (loss := model[1:](hidden).square().mean() * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    yield from training(jit, model, step, 6, rows=lambda number: 2 + number)


@case
def checkpoints_with_dropout_and_statistics(jit):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(0.5), nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        loss = model[4](checkpoint(model[:4], x, use_reentrant=False)).sin().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for observation in training(jit, model, step):
        yield observation, [*model.buffers()], torch.rand(1)


@case
def a_reentrant_checkpoint(jit):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rest = model[1:]

    def step(x):
        checkpoint(rest, model[0](x), use_reentrant=True).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    yield from training(jit, model, step)


class Scaled(torch.autograd.Function):
    factor = 2.0

    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(x)
        return weight * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] if Scaled.factor is None else grad * Scaled.factor, None


@case
def the_backward_of_a_function_changes_and_returns_what_it_saved(jit):
    def step(weight, x):
        F.relu(Scaled.apply(weight, x)).sum().backward()
        weight.grad.mul_(2)

    f = jit(step)
    for Scaled.factor in (2.0, 2.0, 3.0, 3.0, None, None):
        weight, x = torch.randn(3, requires_grad=True), torch.randn(3)
        yield f(weight, x), weight.grad, x
    Scaled.factor = 2.0


@case(may_fall_back=True)
def backward_is_misused(jit):
    weight = torch.randn(3, requires_grad=True)

    def twice(x):
        (loss := (weight * x).sin().sum()).backward()
        loss.backward()

    for misuse in (twice, lambda x: x.sum().backward(), lambda x: (weight * x).backward()):
        f = jit(misuse)
        for _ in range(2):
            yield raised(partial(f, torch.randn(3))), weight.grad


@case
def one_of_many_parameters_changes_after_the_recording(jit):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(18)))
    last, bias = model[-1].weight, model[-1].bias

    def step(x):
        model(x).sum().backward()
        with torch.no_grad():
            last.add_(last.grad)
            bias.mul_(2)
            total = model[-2].bias.sum()
        model.zero_grad()
        return total

    changes = [
        lambda: setattr(last, "add_", last.sub_),
        lambda: last.register_hook(lambda grad: grad * 2),
        lambda: setattr(model[-2].bias, "data", bias.data),
    ]
    f = jit(step)
    for change in changes:
        yield [f(torch.randn(3, 4)) for _ in range(3)], last
        change()
    yield f(torch.randn(3, 4)), last


@case(may_fall_back=True)
def a_backward_that_raises_leaves_the_gradients_that_had_arrived(jit):
    model = network()

    def step(x):
        loss = model(x).sum()
        x.zero_()
        loss.backward()

    f = jit(step)
    for _ in range(2):
        yield raised(partial(f, torch.randn(3, 4))), state(model)


@case
def a_weight_is_frozen_between_the_forward_and_the_backward(jit):
    model = network()

    def step(x):
        loss = model(x).sum()
        model[3].weight.requires_grad_(False)
        loss.backward()
        model[3].weight.requires_grad_(True)

    yield from training(jit, model, step, 3)
