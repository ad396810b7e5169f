"""`torch.cond` and `torch.while_loop` are recorded once, whichever way they go.

Eager has Dynamo compile each of them, which takes a while, so most of these tests are long.
"""

import oracle
import pytest
import torch
from programs.transforms import mlp, tracked
from torch import cond, randn, tensor, while_loop

import jitcore


def both_branches_share_a_recording_and_give_each_parameter_a_gradient(jit):
    first, second = mlp(), mlp()
    f = jit(lambda x, flag: cond(flag, first, lambda y: second(y) * 2, (x.sin(),)).cos())
    for flag in (True, False, True):
        y = f(x := tracked(4, 3), tensor(flag))
        yield y, torch.autograd.grad(y.sum(), [x, *first.parameters(), *second.parameters()])


def any_number_of_rounds_shares_a_recording(jit):
    weight = tracked(3)
    f = jit(lambda x, n: while_loop(lambda i, y: i < n, lambda i, y: (i + 1, (y * weight + x).tanh()), (tensor(0), x)))
    for rounds in (2, 1, 4):
        count, y = f(x := tracked(4, 3), tensor(rounds))
        yield count, y, torch.autograd.grad(y.sum(), [x, weight])


def a_branch_that_is_not_taken_neither_fails_nor_draws(jit):
    f = jit(lambda x, i: cond(i < 4, lambda: x.index_select(0, i[None]) + randn(1), lambda: x[:1] * 0) + randn(1))
    for index in (7, 1, 9):
        yield f(randn(4), tensor(index))


def a_loop_carries_an_int_and_holds_a_cond(jit):
    def step(count, state):
        n = state["n"]
        return count + 1, {"n": cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)}

    f = jit(lambda n: while_loop(lambda count, state: state["n"] > 1, step, (0, {"n": n})))
    for start in (6, 7, 1):
        yield f(tensor(start))


def a_branch_reads_state_sizes_and_values(jit):
    settings = {"scale": 2}

    def scaled(x):
        return x.view(x.shape[0] * 3) * settings["scale"] * x.sum().item()

    f = jit(lambda x, flag: cond(flag, scaled, lambda y: y.flatten() + y.shape[0], (x,)))
    for size, scale, flag in ((4, 2, 0), (4, 2, 1), (5, 2, 0), (6, 2, 1), (6, 0.5, 0), (7, 0.5, 1)):
        settings["scale"] = scale
        yield f(randn(size, 3), tensor(flag))


def long(program, recordings):
    return pytest.param(program, recordings, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("program", "recordings"),
    [
        (a_branch_that_is_not_taken_neither_fails_nor_draws, 1),
        long(both_branches_share_a_recording_and_give_each_parameter_a_gradient, 1),
        long(any_number_of_rounds_shares_a_recording, 1),
        long(a_loop_carries_an_int_and_holds_a_cond, 1),
        long(a_branch_reads_state_sizes_and_values, 3),
    ],
)
def test_a_program_matches_eager_with_few_recordings(program, recordings):
    (f,) = oracle.check(program, exact_strides=True)
    assert jitcore.cache_info(f).misses == recordings


@pytest.mark.long
def test_a_branch_with_sizes_that_depend_on_values_is_named():
    f = jitcore.jit(lambda x: cond(x.sum() > 0, lambda: x.sin().nonzero().sum(), lambda: x.long().sum()), strict=True)
    with pytest.raises(jitcore.TraceError, match=r"torch\.cond or torch\.while_loop calls nonzero"):
        f(randn(3))
