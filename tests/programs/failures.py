"""Calls that go wrong for some values only, after they have been compiled for others."""

import contextlib

import torch
from oracle import case, raised

SETTINGS = {"gain": 1.0}


@torch.library.custom_op("programs::amplify", mutates_args=())
def amplify(x: torch.Tensor) -> torch.Tensor:
    return x * SETTINGS["gain"]


@case
def a_context_manager_swallows_an_index_error(jit):
    def program(x, index, count):
        count.add_(1)
        with contextlib.suppress(IndexError):
            return x[index]
        return x[:1] * 0

    f, count = jit(program), torch.zeros(1)
    for index in (0, 1, 7, 0, 7, 1):
        yield f(torch.randn(2), torch.tensor([index]), count), count


@case
def effects_before_an_error_have_happened(jit):
    for risky in (lambda p: torch.multinomial(p, 1), lambda p: 1 / p[0].item()):

        def program(p, count, log, risky=risky):
            count.add_(1)
            log.append("before")
            return risky(p)

        f, count, log = jit(program), torch.zeros(1), []
        for value in (1.0, 2.0, 0.0, 1.0):
            yield raised(lambda: f(torch.full((2,), value), count, log)), count, log


@case
def a_power_changes_type_with_its_operands(jit):
    f = jit(lambda t: (isinstance(t.item() ** 0.5, float), type(2 ** int(t)).__name__))
    for value in (1.0, 2.0, -1.0, 3.0, -2.0):
        yield f(torch.tensor(value))


@case(may_fall_back=True)
def a_custom_op_reads_what_the_call_wrote(jit):
    def program(x):
        SETTINGS["gain"] = 2.0
        y = amplify(x)
        SETTINGS["gain"] = 1.0
        return y

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(2))


@case
def a_custom_op_follows_writes_that_it_cannot_see(jit):
    log = []
    f = jit(lambda x: log.append("before") or amplify(x))
    for _ in range(3):
        yield f(torch.randn(2)), log


@case
def a_bad_index_raises_even_if_its_result_is_raised_to_zero(jit):
    f = jit(lambda table, index: (table[index + 0] ** 0).sum())
    for index in (0, 1, 0, 9):
        yield raised(lambda index=index: f(torch.randn(3), torch.tensor([index])))
