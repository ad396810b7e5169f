"""`torch.func`, forward-mode AD and `torch.autograd.grad` inside a jitted call."""

import copy

import torch
import torch.nn.functional as F
from oracle import calling, case, raised
from torch import nn, randn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, grad_and_value, hessian, jacrev, jvp, stack_module_state, vjp, vmap


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def tracked(*shape):
    return randn(*shape, requires_grad=True)


def is_in_a_transform():
    return torch._C._are_functorch_transforms_active()


@case
def per_sample_gradients_of_a_module(jit):
    model = mlp()

    def loss(parameters, x, label):
        return F.cross_entropy(functional_call(model, parameters, x[None]), label[None])

    f = jit(vmap(grad_and_value(loss), in_dims=(None, 0, 0)))
    for _ in range(3):
        parameters = {name: torch.randn_like(value) for name, value in model.named_parameters()}
        yield f(parameters, randn(4, 3), torch.randint(2, (4,))), dict(model.named_parameters())


@case
def a_transformed_function_reads_state_and_has_effects(jit):
    settings, calls = {"scale": 2}, []

    def inner(x):
        calls.append(x.ndim)
        return (x.sin() * settings["scale"]).sum(), {"doubled": x * 2, "same": x}

    f = jit(grad(inner, has_aux=True))
    for scale in (2, 2, 2, 0.5, 0.5):
        settings["scale"] = scale
        yield f(x := randn(3)), x, calls


@case
def the_gradient_of_a_hessian_reaches_the_parameters(jit):
    model = mlp()
    f = jit(vmap(hessian(lambda x: model(x).square().sum())))
    for _ in range(2):
        (result := f(randn(2, 3))).square().sum().backward()
        yield result, [parameter.grad for parameter in model.parameters()]


@case
def a_constant_has_no_tangent_even_beside_an_infinity(jit):
    def products(y, constant):
        return constant - y * constant, y.dot(constant[0]), torch.linalg.cross(y, constant[0]), y / constant

    f = jit(lambda x, constant: jvp(lambda y: products(y, constant), (x,), (torch.ones_like(x),)))
    for _ in range(2):
        yield f(torch.tensor([1.0, torch.inf, 2.0]), randn(2, 3))


@case
def the_function_from_vjp_is_called_in_the_call_and_after_it(jit):
    def twice(x, cotangent):
        y, pull = vjp(torch.sin, x)
        return pull(cotangent * 2), pull(y)

    yield from calling(twice, lambda: (tracked(4, 3), randn(3, 4).t()))(jit)
    f = jit(lambda x: vjp(torch.cos, x))
    for _ in range(2):
        y, pull = f(randn(3))
        yield y, pull(randn(3))


@case
def vmap_takes_dimensions_chunks_and_randomness(jit):
    def noisy(batch):
        return F.dropout(batch["x"], 0.5) * batch["w"] + randn(3), batch["x"].sort()

    for randomness in ("same", "different"):
        f = vmap(noisy, in_dims=({"x": 1, "w": None},), out_dims=1, randomness=randomness, chunk_size=3)
        yield from calling(f, lambda: ({"x": tracked(3, 4), "w": randn(3)},), calls=2)(jit)


@case
def a_transform_takes_any_batch_size_and_number(jit):
    f = jit(lambda x, rate: vmap(grad(lambda row: (row * rate).sin().sum() / row.shape[0]))(x))
    for size in range(3, 10):
        yield f(randn(size, size + 7), size / 10)


@case
def an_ensemble_updates_its_statistics(jit):
    models = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(2)]
    (parameters, buffers), base = stack_module_state(models), copy.deepcopy(models[0]).to("meta")
    f = jit(vmap(lambda *state, x: functional_call(base, state, x)))
    for _ in range(2):
        yield f(parameters, buffers, x=randn(5, 3)), buffers, base[0].weight.device


@case
def a_transformed_function_branches_on_a_value(jit):
    f = jit(grad(lambda x: (x.sin() if x.sum() > 0 else x.exp()).sum()))
    for sign in (1, 1, -1, 1, -1):
        yield f(torch.rand(3) * sign), is_in_a_transform()


@case
def an_error_in_a_transform_leaves_its_levels(jit):
    def inner(x, index):
        return x[index].square().sum() * x.sum().item()

    f = jit(lambda x, index: jvp(lambda y: grad(inner)(y, index), (x,), (x,)))
    for last in (1, 2, 9, 1):
        yield raised(lambda: f(randn(4), torch.tensor([0, last]))), is_in_a_transform()
        yield f(randn(4), torch.tensor([0, 1]))


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5 * ctx.saved_tensors[0]  # not the derivative, so that its use shows


@case
def a_function_in_a_transform_keeps_its_backward(jit):
    yield from calling(vmap(grad(lambda x: Cube.apply(x).sum())), lambda: (tracked(4, 3),))(jit)


@case
def a_backward_under_vmap_runs_a_transform_again(jit):
    f = jit(jacrev(torch.sin))
    for _ in range(2):
        y = f(x := tracked(3))
        yield vmap(lambda cotangent: torch.autograd.grad(y, x, cotangent, retain_graph=True))(randn(2, 3, 3))


@case
def dual_tensors(jit):
    def pushed(x, tangent):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(forward_ad.make_dual(x, tangent).tanh() * x))

    yield from calling(pushed, lambda: (tracked(4, 3), randn(4, 3)))(jit)


@case
def a_loss_on_the_slope_of_an_argument(jit):
    model = mlp()

    def residual(x):
        u = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return (slope[:, :2].abs() + u).square().mean()

    f = jit(residual)
    for _ in range(3):
        f(x := randn(5, 3)).backward()
        yield x, x.grad, [parameter.grad for parameter in model.parameters()]


@case
def a_failed_branch_takes_back_requires_grad(jit):
    def program(x):
        before = x.requires_grad
        y = x.requires_grad_().sin()
        return before, y * 2 if y.sum() > 0 else y * 3

    f = jit(program)
    for sign in (1, 1, -1, 1, -1):
        yield f(x := torch.rand(3) * sign), x


@case
def taking_a_gradient_frees_only_what_eager_frees(jit):
    weight = tracked(3)
    apart = jit(lambda x: (u := x.sin(), weight.sin(), torch.autograd.grad(u.sum(), x)))
    joined = jit(lambda x: ((u := x.sin()) * weight, torch.autograd.grad(u.sum(), x)))
    for _ in range(2):
        u, other, slope = apart(tracked(3))
        yield u, slope, raised(u.sum().backward), torch.autograd.grad(other.sum(), weight)
        product, slope = joined(tracked(3))
        yield slope, torch.autograd.grad(product.sum(), weight)


@case
def taking_a_gradient_follows_hooks_and_older_histories(jit):
    f = jit(lambda x, y: torch.autograd.grad((x * y).sum(), x))
    for state in ("leaves", "leaves", "hooked", "hooked", "derived", "derived"):
        x = tracked(3)
        if state == "hooked":
            x.register_hook(lambda gradient: gradient * 10)
        yield f(x, x.sin() if state == "derived" else tracked(3))
