"""Control flow that depends on tensor values, with each side taken repeatedly."""

import torch
import torch.nn.functional as F
from oracle import case, raised

SIGNS = (1, 1, -1, -1, 1, -1, 1, -1)


def signed(sign, *shape):
    """Random values that all have the given sign."""
    return (torch.rand(shape) + 0.5) * sign


@case
def each_side_has_its_own_result_and_gradient(jit):
    def program(x, a, b):
        if x.sum() > 0:
            return (x * a).sin()
        return (x + b).square().sum()

    f = jit(program)
    for sign in SIGNS:
        a, b = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
        out = f(signed(sign, 4), a, b)
        out.sum().backward()
        yield out, a.grad, b.grad


@case
def a_mutation_before_the_branch_happens_once(jit):
    def program(x, total):
        total.add_(x)
        x.mul_(2)
        return total * 3 if x.mean() > 0 else total - x

    f = jit(program)
    total = torch.zeros(4)
    for sign in SIGNS:
        x = signed(sign, 4)
        yield f(x, total), x, total


@case
def dropout_before_the_branch_draws_once(jit):
    def program(x):
        dropped = F.dropout(x, 0.5)
        if x.sum() > 0:
            return dropped + torch.rand_like(x)
        return dropped * 2

    f = jit(program)
    for sign in SIGNS:
        yield f(signed(sign, 8)), torch.rand(2)


@case
def python_effects_surround_the_branch(jit):
    def program(x, log):
        log.append("before")
        if (x > 0).all():
            log.append(x.log())
        else:
            log.append("skipped")
        log.append("after")
        return x.abs()

    f = jit(program)
    for sign in SIGNS:
        log = []
        yield f(signed(sign, 3), log), log


@case
def item_is_compared_and_used_in_arithmetic(jit):
    def program(grad):
        norm = grad.norm().item()
        if norm > 1.0:
            grad = grad * (1.0 / (norm + 1e-6))
        return grad, norm

    f = jit(program)
    for scale in (5.0, 0.1) * 3:
        yield f(signed(scale, 4))


@case
def argmax_picks_an_expert(jit):
    experts = [torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1)]
    f = jit(lambda x, scores: experts[scores.argmax().item()](x))
    for winner in (0, 1, 2) * 3:
        scores = torch.rand(3)
        scores[winner] += 1
        yield f(torch.randn(2, 3), scores)


@case
def nested_and_short_circuit_conditions(jit):
    def program(a, b):
        if a.min() > 0 and b.min() > 0:
            return a * b
        if not a.max() < 0 or b.sum() > 0:
            return a - b if a[0] > b[0] else a / b
        return torch.stack([a, b])

    f = jit(program)
    for first, second in ((1, 1), (1, -1), (-1, 1), (-1, -1)) * 3:
        yield f(signed(first, 3), signed(second, 3))


@case
def a_value_check_raises_before_the_update(jit):
    def program(weight, update):
        if not torch.isfinite(update).all():
            raise FloatingPointError("update is not finite")
        weight.sub_(update)

    f = jit(program)
    weight = torch.randn(3)
    for poison in (0.0, 0.0, float("nan"), 0.0, float("inf"), 0.0):
        yield raised(lambda: f(weight, torch.randn(3) + poison)), weight


@case(may_fall_back=True)
def a_loop_runs_until_the_values_are_small(jit):
    def program(x):
        halvings = 0
        while x.abs().max() > 1:
            x, halvings = x / 2, halvings + 1
        return x, halvings

    f = jit(program)
    for scale in (0.1, 10, 300) * 2:
        yield f(signed(scale, 4))
