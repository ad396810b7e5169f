"""Tests how the registry chooses a lookaside for a callable."""

import itertools
import math
import operator
import types

import oracle
import torch

from jitcore.frontend.lookasides import registry


def callables():
    """Yield the functions, classes and methods of the modules that the families cover."""
    modules = [torch, torch._C, torch.nn.functional, torch.distributed, itertools, math, operator, types]
    members = [member for module in modules for member in vars(module).values()]
    yield from filter(callable, members)
    for cls in (int, str, dict, BaseException, *(member for member in members if issubclass(type(member), type))):
        yield from filter(callable, vars(cls).values())
        yield type.__instancecheck__.__get__(cls)


def test_the_order_of_registration_never_decides_between_families():
    for fn in callables():
        matches = {(each.broad, each.handler) for each in registry._FAMILIES if each.belongs(fn)}
        assert len(matches) == len({broad for broad, _ in matches}), (fn, matches)


def test_a_broad_family_yields_to_a_narrow_one():
    assert registry.find(torch.is_floating_point) is registry.find(torch.sin)


def test_the_constructor_of_a_chain_is_not_taken_for_from_iterable():
    class Chain(itertools.chain):
        pass

    def program(jit):
        f = jit(lambda x: sum(Chain([x], [x, x])))
        for _ in range(2):
            yield f(torch.randn(3))

    oracle.check(program, may_fall_back=True)


def test_a_query_that_the_prologue_repeats_specializes_its_run_time_numbers():
    class Table:
        def __init__(self):
            self.rows = [1.0, 2.0, 3.0]

    def row(table, numbers):
        return table.rows[numbers[0]]

    registry.lookaside(row)(lambda rec, fn, *args: rec.sources.read_call(fn, *args))

    def program(jit):
        f, table = jit(lambda x, table, index: x * row(table, (index.item(),))), Table()
        for index in (0, 0, 1, 1, 2, 0):
            yield f(torch.randn(2), table, torch.tensor(index))

    oracle.check(program)
