"""One compiled node stands for many of eager's, and nobody can tell."""

import torch
import torch.nn.functional as F
from oracle import case, raised
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def chain(x, w):
    hidden = (x @ w).tanh()
    logits = hidden * 3 + x.sum()
    return hidden, logits, (logits * hidden).square().mean()


@case
def gradient_of_one_output_by_another(jit):
    f = jit(chain)
    for _ in range(3):
        x, w = leaf(2, 3), leaf(3, 3)
        hidden, logits, loss = f(x, w)
        yield torch.autograd.grad(loss, hidden, retain_graph=True)
        yield torch.autograd.grad(loss + hidden.sum(), (logits, hidden, x, w))


@case
def retain_grad_and_hooks_on_outputs(jit):
    f = jit(chain)
    for step in range(4):
        x, w = leaf(2, 3), leaf(3, 3)
        hidden, logits, loss = f(x, w)
        logits.retain_grad()
        if step % 2:
            hidden.register_hook(lambda grad: grad * 7)
        del hidden
        loss.backward()
        yield logits.grad, x.grad, w.grad


@case
def a_returned_view_is_hooked(jit):
    def program(x):
        base = x.sin()
        view = base.t()
        return base, view, (view * view).sum() + base.sum()

    f = jit(program)
    for _ in range(3):
        x = leaf(2, 3)
        base, view, loss = f(x)
        view.retain_grad()
        loss.backward()
        yield base, view, view.grad, x.grad


@case
def independent_outputs_have_separate_backwards(jit):
    f = jit(lambda a, b: (a.sin().exp(), b.cos().exp(), a + b))
    for _ in range(3):
        a, b = leaf(3), leaf(3)
        first, second, third = f(a, b)
        first.sum().backward()
        yield a.grad, b.grad
        second.sum().backward()
        third.sum().backward()
        third.sum().backward()
        yield a.grad, b.grad, raised(lambda: first.sum().backward())


@case
def double_backward_through_dropout_and_batch_norm(jit):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Softplus(), nn.Linear(4, 1))
    f = jit(model)
    for _ in range(3):
        model.zero_grad()
        x = leaf(6, 3)
        (slope,) = torch.autograd.grad(f(x * 2).sum(), x, create_graph=True)
        slope.square().sum().backward()
        yield slope, x.grad, [p.grad for p in model.parameters()], dict(model.named_buffers()), torch.rand(2)


@case
def gradcheck_and_batched_gradients(jit):
    f = jit(lambda x, y: ((x * y).sin(), x + 1))
    x, y = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    yield torch.autograd.gradcheck(f, (x, y)), torch.autograd.gradgradcheck(f, (x, y))
    yield torch.autograd.functional.jacobian(f, (x, y), vectorize=True)[0][0].flatten()


@case
def a_gradient_penalty_inside_the_call(jit):
    def program(x, w):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        return slope.square().mean()

    f = jit(program)
    for _ in range(3):
        w = leaf(3, 2)
        (penalty := f(torch.randn(4, 3), w)).backward()
        yield penalty, w.grad


@case
def several_forwards_are_pending(jit):
    f = jit(lambda x, w: F.dropout((x @ w).sigmoid(), 0.4))
    w = leaf(3, 3)
    states = [leaf(2, 3)]
    for _ in range(5):
        states.append(f(states[-1], w))
    states[-1].sum().backward()
    yield states[-1], states[0].grad, w.grad


@case
def cotangents_in_every_layout(jit):
    f = jit(lambda x, w: F.layer_norm((x * w).reshape(4, 6), (6,)).relu().view(2, 12))
    for make in (lambda: torch.randn(2, 12), lambda: torch.randn(12, 2).t(), lambda: torch.randn(12).expand(2, 12)) * 2:
        x, w = leaf(3, 8), leaf(8)
        yield torch.autograd.grad(f(x, w), (x, w), make())


@case
def outputs_and_inputs_are_overwritten_where_eager_allows(jit):
    f = jit(lambda x, w: ((x + 1).sin() * w + 2).transpose(0, 1))
    for _ in range(4):
        source, w = leaf(3, 4), leaf(4)
        x = source * 1
        out = f(x, w)
        out.mul_(3).relu_()
        x += out.t()
        x.sum().backward()
        yield source.grad, w.grad


@case
def overwriting_a_saved_output_is_detected(jit):
    f = jit(lambda x: (x * 2).exp())
    for _ in range(3):
        out = f(leaf(3))
        yield raised(lambda: out.add_(1).sum().backward())


@case
def a_buffer_is_filled_with_values_that_require_grad(jit):
    def program(buffer, x):
        buffer[1] = x.sin()
        buffer[0].add_(x * 2)
        return buffer.sum(0) * x

    f = jit(program)
    for _ in range(3):
        buffer, x = torch.zeros(2, 3), leaf(3)
        (f(buffer, x).sum() + buffer.square().sum()).backward()
        yield buffer, x.grad


@case
def writes_to_views_of_a_temporary_are_differentiated(jit):
    def program(x):
        y = x * 2
        y[0].mul_(x[1])
        y[:, 1] = 0.5
        y.t()[2].sigmoid_()
        return y.cos()

    f = jit(program)
    for _ in range(3):
        x = leaf(3, 4)
        (out := f(x)).sum().backward()
        yield out, x.grad


SETTINGS = {"scale": 2.0}
CALLS = []


class ReadsState(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * SETTINGS["scale"]


@case
def a_backward_reads_state_set_after_the_forward(jit):
    f = jit(lambda x: ReadsState.apply(x.sin()).exp())
    for scale in (2.0, 2.0, 5.0, 2.0, -1.0):
        SETTINGS["scale"] = 0.0
        out = f(x := leaf(3))
        SETTINGS["scale"] = scale
        out.sum().backward()
        yield x.grad


class ClipsIfLarge(Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log, ctx.scale = log, x.abs().max().item()
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.log.append(ctx.scale)
        CALLS.append(ctx.needs_input_grad)
        return (grad / grad.norm() if grad.norm() > 3 else None), None


@case
def a_backward_branches_on_values_and_writes_state(jit):
    f = jit(lambda x, log: ClipsIfLarge.apply(x.sin(), log).tanh())
    CALLS.clear()
    for scale in (100.0, 0.01) * 2:
        x, log = leaf(4), []
        (f(x, log) * scale).sum().backward()
        yield x.grad, log, CALLS


class Pair(Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.set_materialize_grads(False)
        ctx.kept = x.cos()
        owner.peak = ctx.kept.amax()
        return x * 2, x * 3, "label"

    @staticmethod
    @once_differentiable
    def backward(ctx, first, second, label):
        return (ctx.kept if first is None else first) + (0 if second is None else second), None


@case
def absent_gradients_and_a_forward_with_effects(jit):
    owner = nn.Module()
    f = jit(lambda x: Pair.apply(x + 1, owner))
    for used in (0, 1) * 2:
        out = f(x := leaf(3))
        out[used].sum().backward()
        yield out, x.grad, owner.peak


class BranchesForward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.flipped = bool(x.sum() < 0)
        return -x if ctx.flipped else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (5 if ctx.flipped else 2)


@case
def a_functions_forward_branches_on_values(jit):
    f = jit(lambda x: BranchesForward.apply(x * 2).sin())
    for sign in (1, -1) * 3:
        x = (torch.rand(3) * sign).requires_grad_()
        (out := f(x)).sum().backward()
        yield out, x.grad


@case
def a_function_is_defined_inside_the_call(jit):
    def program(x):
        class Reverse(Function):
            @staticmethod
            def forward(ctx, x):
                return x.view_as(x)

            @staticmethod
            def backward(ctx, grad):
                return -grad

        return Reverse.apply(x).sin()

    f = jit(program)
    for _ in range(3):
        f(x := leaf(3)).sum().backward()
        yield x.grad


@case
def hooks_inside_close_over_new_objects(jit):
    def program(x):
        seen, hidden, scale = [], x.sin(), x.detach() * 2
        early = hidden * 3
        hidden.register_hook(lambda grad: seen.append(grad.clone()) or grad * scale)
        hidden.retain_grad()
        seen.append("registered")
        return early + hidden.exp(), seen, hidden

    f = jit(program)
    for _ in range(3):
        out, seen, hidden = f(x := leaf(3))
        out.sum().backward()
        yield seen, hidden.grad, x.grad


@case
def module_backward_hooks_fire(jit):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
    f = jit(model)
    for step in range(5):
        if step == 2:
            model[1].register_full_backward_hook(lambda module, ins, outs: seen.append(outs[0]) or (ins[0] * 2,))
        f(x := leaf(2, 3)).sum().backward()
        yield x.grad, seen


@case
def checkpoint_of_both_kinds_inside_and_around(jit):
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.GELU(), nn.Linear(4, 4))
    inner = jit(block)
    outer = jit(lambda x, reentrant: checkpoint(block, x.sin(), use_reentrant=reentrant).cos())
    for reentrant in (False, True) * 3:
        block.zero_grad()
        x = leaf(3, 4)
        (outer(x, reentrant) + checkpoint(inner, x, use_reentrant=reentrant)).sum().backward()
        yield x.grad, [p.grad for p in block.parameters()], torch.rand(2)


@case
def saved_tensor_hooks_see_eagers_tensors(jit):
    f = jit(lambda x, w: (x @ w).sin().exp())
    for _ in range(3):
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.shape) or t.detach(), lambda t: t):
            out = f(x := leaf(2, 3), leaf(3, 4))
        out.sum().backward()
        yield packed, x.grad


@case
def autocast_inside_shares_a_weights_cast(jit):
    layer = nn.Linear(8, 8)

    def program(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            hidden = layer(layer(x))
            with torch.autocast("cpu", enabled=False):
                exact = layer(x)
        return hidden, exact

    f = jit(program)
    for _ in range(3):
        layer.zero_grad()
        hidden, exact = f(torch.randn(4, 8))
        (hidden.sum() + exact.sum()).backward()
        yield hidden, exact, layer.weight.grad.bfloat16()


@case
def inference_mode_inside_and_around(jit):
    @torch.inference_mode()
    def inside(x, total):
        total.add_(x)
        return F.linear(x, x).softmax(-1)

    f, g = jit(inside), jit(lambda x, total: total.add_(x).t() * 2 if total.add_(1).sum() > 0 else -x)
    for sign in (1, -1) * 3:
        total = torch.zeros(3, 3)
        out = f(torch.randn(3, 3), total)
        yield out, out.is_inference(), total
        with torch.inference_mode():
            total = torch.full((3, 3), 5.0 * sign)
            yield g(torch.randn(3, 3), total), total


@case
def recurrent_layers_and_attention_modules(jit):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(4, 4, batch_first=True), nn.GRU(4, 4, batch_first=True)
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

        def forward(self, x):
            return self.layer(self.gru(self.lstm(x)[0].tanh())[0])

    model = Model()
    f = jit(model)
    for training in (True, False) * 3:
        model.train(training).zero_grad()
        with torch.set_grad_enabled(training):
            out = f(torch.randn(2, 3, 4))
        if training:
            out.square().sum().backward()
        yield out, model.lstm.weight_hh_l0.grad


@torch.library.custom_op("jitcore_tests::no_fake", mutates_args=("counter",))
def no_fake(x: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    counter.add_(1)
    return x[x > 0]


@torch.library.custom_op("jitcore_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(lambda x: x.new_empty(1))  # wrong on purpose
cube.register_autograd(lambda ctx, grad: grad * SETTINGS["scale"])


@case
def custom_ops_with_missing_and_wrong_fake_kernels(jit):
    f = jit(lambda x, counter: (no_fake(x.detach() * 2, counter).sin(), cube(x).tanh(), cube(x.detach()) + 1))
    counter = torch.zeros(())
    for step, signs in enumerate(([1, 1, -1], [1, -1, -1]) * 3):
        SETTINGS["scale"] = float(step)
        x = (torch.rand(3) * torch.tensor(signs)).requires_grad_()
        out = f(x, counter)
        out[1].sum().backward()
        yield out, x.grad, counter


@case
def sparse_gradients_stay_sparse(jit):
    table = nn.Embedding(5, 3, sparse=True)
    f = jit(lambda ids: table(ids).tanh() * 2)
    for _ in range(3):
        table.zero_grad()
        f(torch.randint(5, (4,))).sum().backward()
        yield table.weight.grad, table.weight.grad.is_sparse


@case(may_fall_back=True)
def function_transforms_inside_and_around(jit):
    f = jit(lambda x: (x.sin() * x).sum())
    g = jit(lambda x: torch.func.vmap(torch.func.grad(lambda row: row.exp().sum()))(x))
    for _ in range(3):
        x = torch.randn(3, 4)
        yield f(x), torch.func.grad(f)(x), torch.func.vmap(f)(x), torch.func.jvp(f, (x,), (x,)), g(x)
        with torch.autograd.forward_ad.dual_level():
            yield tuple(torch.autograd.forward_ad.unpack_dual(f(torch.autograd.forward_ad.make_dual(x, x * 2))))


@case(may_fall_back=True)
def a_whole_training_step(jit):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    f = jit(step)
    for _ in range(4):
        yield f(torch.randn(4, 3)), list(model.parameters())


@case
def adam_steps_and_clipping_are_compiled(jit):
    for options in ({"foreach": False}, {"foreach": True}):
        model = nn.Linear(3, 2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
        step = jit(lambda: (nn.utils.clip_grad_norm_(model.parameters(), 0.5), optimizer.step()))
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).square().mean().backward()
            yield step(), list(model.parameters())


@case
def parametrized_and_normalised_weights(jit):
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    )
    f = jit(model)
    for _ in range(3):
        model.zero_grad()
        (out := f(torch.randn(2, 3))).sum().backward()
        yield out, [p.grad for p in model.parameters()], dict(model.named_buffers())
