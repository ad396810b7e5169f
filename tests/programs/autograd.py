"""Gradients, and which gradients exist at all, are those of eager PyTorch."""

import torch
import torch.nn.functional as F
from oracle import case, raised
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def backward(out, **options):
    """Backpropagate a random cotangent."""
    out.backward(torch.randn(out.shape, dtype=out.dtype), **options)


class Blend(Function):
    """The backward is deliberately not the derivative of the forward."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b.cos()

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return (grad * b if ctx.needs_input_grad[0] else None), grad * a * 3


@case
def function_receives_one_tensor_in_both_slots(jit):
    f = jit(lambda a, b: Blend.apply(a, b) + Blend.apply(b, b))
    for same in (True, False) * 2:
        a = leaf(4)
        b = a if same else leaf(4)
        backward(out := f(a, b))
        yield out, a.grad, b.grad.clone()


class Quantize(Function):
    @staticmethod
    def forward(x, levels):
        y = x * levels
        y.round_()
        y /= levels
        return y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.levels = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        (output,) = ctx.saved_tensors
        return grad * (output.abs() < 1) * ctx.levels, None


@case
def function_with_setup_context_works_in_place_on_its_result(jit):
    f = jit(lambda x, levels: Quantize.apply(x, levels) * 2)
    for levels in (4, 16) * 2:
        x = leaf(6)
        backward(out := f(x, levels))
        yield out, x.grad


class Outer(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Blend.apply(x, x + 1)

    @staticmethod
    def backward(ctx, grad):
        return Quantize.apply(Blend.apply(grad, *ctx.saved_tensors), 2)


@case
def functions_nest_in_forward_and_backward(jit):
    f = jit(lambda x: Outer.apply(Outer.apply(x).tanh()))
    for _ in range(3):
        x = leaf(5)
        backward(out := f(x))
        yield out, x.grad


class Summary(Function):
    @staticmethod
    def forward(ctx, x):
        magnitude = x.abs()
        ctx.mark_non_differentiable(magnitude)
        return x * 2, x.sum(), magnitude

    @staticmethod
    def backward(ctx, grad_doubled, grad_total, _):
        return grad_doubled * 5 + grad_total + 1


@case
def function_with_several_outputs_gets_zeros_for_unused_ones(jit):
    f = jit(lambda x: Summary.apply(x.sin()))
    for used in (0, 1) * 2:
        x = leaf(4)
        out = f(x)
        backward(out[used])
        yield out, x.grad


class ScaleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@case
def mark_dirty_rewrites_the_history_of_the_argument(jit):
    def program(x):
        hidden = x + 1
        result = ScaleInPlace.apply(hidden)
        return hidden.sin(), result is hidden

    f = jit(program)
    for _ in range(3):
        x = leaf(4)
        out, same = f(x)
        backward(out)
        yield out, same, x.grad


@case
def an_unused_output_leaves_its_inputs_without_a_gradient(jit):
    f = jit(lambda x, a, b: ((x * a).sin(), (x * b).sqrt()))
    for used in (0, 1) * 2:
        x, a, b = leaf(6), leaf(6), leaf(6)
        backward(f(x, a, b)[used])
        yield x.grad, a.grad, b.grad


@case
def only_some_pieces_of_a_split_are_used(jit):
    def program(x):
        _, middle, _ = x.split([1, 3, 2], dim=1)
        return middle.unbind(0)[1].exp()

    f = jit(program)
    for _ in range(3):
        x = leaf(2, 6)
        backward(out := f(x))
        yield out, x.grad


@case
def detached_and_no_grad_results_do_not_require_grad(jit):
    def program(x, positions):
        with torch.no_grad():
            scale = x.abs().amax()
            with torch.enable_grad():
                tracked = x.square()
        return x / scale + tracked * x.detach(), scale, positions.to(x).cos(), x.detach() + 1, torch.ones_like(x)

    f = jit(program)
    for _ in range(3):
        x = leaf(4)
        out = f(x, torch.randint(9, (4,)))
        backward(out[0])
        yield out, x.grad


@case
def inplace_update_of_a_leaf_is_refused(jit):
    f = jit(lambda x: x.add_(1).sin())
    for _ in range(2):
        x = leaf(3)
        hidden = x * 2
        backward(f(hidden) + hidden)
        yield hidden, x.grad
        yield raised(lambda: f(x)), x


@case
def retain_graph_allows_exactly_one_more_backward(jit):
    f = jit(lambda x, w: (x @ w).tanh().square())
    for _ in range(3):
        x, w = leaf(2, 3), leaf(3, 3)
        out = f(x, w)
        backward(out, retain_graph=True)
        yield x.grad, w.grad
        backward(out)
        yield x.grad, w.grad, raised(lambda: backward(out))


@case
def checkpoint_recomputes_the_same_dropout_mask(jit):
    def block(x, w):
        return F.dropout((x @ w).sin(), 0.5)

    f = jit(lambda x, w: checkpoint(block, x, w, use_reentrant=False).tanh())
    for _ in range(3):
        x, w = leaf(3, 4), leaf(4, 4)
        backward(out := f(x, w))
        yield out, x.grad, w.grad, torch.rand(2)


@case
def tensor_hooks_inside_and_outside_run_once(jit):
    def program(x):
        hidden = x.exp()
        hidden.register_hook(lambda grad: grad.clamp(-0.2, 0.2))
        return hidden * 3 + hidden.sin() + x

    f = jit(program)
    for _ in range(3):
        x, seen = leaf(5), []
        x.register_hook(lambda grad: seen.append(grad.clone()))
        backward(out := f(x))
        yield out, x.grad, seen


@case
def tied_weights_accumulate_from_both_uses(jit):
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Tanh(), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    f = jit(model)
    for _ in range(3):
        backward(out := f(torch.randint(5, (2, 4))))
        yield out, model[0].weight.grad, model[2].weight.grad


@case
def changing_a_saved_input_before_backward_is_detected(jit):
    f = jit(lambda x, w: x * w)
    for tamper in (False, True) * 2:
        x, w = torch.randn(3), leaf(3)
        out = f(x, w)
        if tamper:
            x.add_(1)
        yield raised(lambda: backward(out)), w.grad


@case
def the_backward_is_called_under_autocast(jit):
    f = jit(lambda x, w: (x @ w).tanh())
    for lowered in (False, True) * 2:
        x, w = leaf(4, 64), leaf(64, 4)
        out = f(x, w / 8)
        with torch.autocast("cpu", enabled=lowered):
            yield torch.autograd.grad(out, (x, w), torch.randn(4, 4))


@case
def zeros_without_memory_are_an_argument_and_a_cotangent(jit):
    f, g = jit(lambda x, zeros: x.add_(zeros) + 1), jit(lambda x: x.sin() * 2)
    for _ in range(3):
        x = leaf(3)
        (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
        yield f(torch.randn(3), zeros), torch.autograd.grad(g(x).sgn().sum(), x)[0] + 1


@case
def a_view_follows_a_foreach_write_to_its_base(jit):
    @jit
    def f(x):
        base = x * 2
        row = base[-1]
        torch._foreach_add_([base], [x.sin()], alpha=2)
        return row + 1

    for _ in range(3):
        x = leaf(2, 3)
        yield torch.autograd.grad(f(x).sum(), x)


@case
def a_foreach_write_spoils_a_saved_tensor(jit):
    f = jit(lambda w: torch._foreach_mul_([w], 2))
    for _ in range(3):
        w = leaf(3)
        loss = w.square().sum()
        with torch.no_grad():
            f(w)
        yield w, raised(loss.backward)


@case
def a_write_gives_a_detached_alias_a_history(jit):
    @jit
    def f(x, w):
        base = x * 2
        alias = base.detach()
        alias.sub_(w.sin())
        return base, alias[1:], alias

    for _ in range(3):
        w = leaf(3)
        base, part, alias = f(torch.randn(3), w)
        yield base, part, alias
        yield torch.autograd.grad(part.sum() + alias.sum(), w)


@case
def a_view_keeps_its_hook_for_uses_before_a_write_without_grad(jit):
    @jit
    def f(view, base):
        early = view.sum()
        with torch.no_grad():
            base.mul_(2)
        return early + 5 * view.sum()

    for _ in range(3):
        w = leaf(2, 3)
        view = w[0]
        view.register_hook(lambda grad: 3 * grad)
        yield torch.autograd.grad(f(view, w), w)


@case
def a_hook_on_a_view_whose_last_use_is_dead(jit):
    @jit
    def f(x):
        view = x[0]
        x.mul_(2)
        view + 1
        view.register_hook(lambda grad: 3 * grad)
        return view.sum()

    for _ in range(3):
        w = leaf(2, 3)
        yield torch.autograd.grad(f(w + 1), w)


@case
def a_double_backward_meets_the_hooks_of_outputs_again(jit):
    @jit
    def f(x):
        hidden = x.sin()
        return hidden, (hidden * x).tanh()

    for _ in range(3):
        x = leaf(3)
        hidden, out = f(x)
        hidden.register_hook(lambda grad: 2 * grad)
        out.register_hook(lambda grad: 3 * grad)
        out.retain_grad()
        del hidden
        (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        (first.square().sum() + out.sum()).backward()
        yield first, x.grad, out.grad


@case
def a_write_to_an_expanded_result_is_differentiated(jit):
    f = jit(lambda x: (x * 2).expand(3, 3))
    for _ in range(3):
        x, w = leaf(3), leaf()
        out = f(x)
        out[0, 1] = w
        yield out, torch.autograd.grad((out * torch.arange(9).view(3, 3)).sum(), (x, w))


@case
def a_view_loses_its_history_with_a_base_that_is_written_and_detached(jit):
    @jit
    def f(x):
        base = x * 2
        row = base[0]
        base.add_(x)
        base.detach_()
        return row

    for _ in range(3):
        x = leaf(2, 3)
        yield torch.autograd.grad(f(x).sum() + x.sum(), x)


@case
def a_double_backward_after_a_weight_is_frozen(jit):
    f = jit(lambda x, w: (x * w).tanh().sum())
    for _ in range(3):
        x, w = leaf(3), leaf(3)
        out = f(x, w)
        w.requires_grad_(False)
        (first,) = torch.autograd.grad(out, x, create_graph=True)
        first.square().sum().backward()
        yield x.grad, w.grad


@case
def a_gradient_penalty_through_spectral_norms(jit):
    norms = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    critic = nn.Sequential(norms[0](nn.Linear(3, 4)), nn.BatchNorm1d(4), nn.Tanh(), norms[1](nn.Linear(4, 2)))
    f = jit(critic)
    for _ in range(4):
        x, other = leaf(5, 3), leaf(5, 3)
        out, later = f(x), f(other)
        (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        yield first, torch.autograd.grad(first.square().sum() + later.square().sum(), [*critic.parameters()])


@case
def a_double_backward_sees_state_as_its_forward_did(jit):
    @jit
    def f(x, scale, average):
        out = (x * (scale + 1)).sin()
        scale.mul_(2)
        average.copy_(0.9 * average + 0.1 * out.detach().sum())
        return out

    scale, average = torch.ones(3), torch.zeros(1 << 19)  # too large to copy, and no gradient needs it
    for _ in range(3):
        x = leaf(3)
        (first,) = torch.autograd.grad(f(x, scale, average).sum(), x, create_graph=True)
        yield first, torch.autograd.grad(first.square().sum(), x), scale, average
