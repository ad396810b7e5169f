"""Arguments of less common types, of which everything that the program uses is guarded."""

from collections import defaultdict, deque, namedtuple

import torch
from oracle import case

Point = namedtuple("Point", "x")


def alternating(jit, program, make):
    f = jit(program)
    for variant in (0, 0, 1, 1, 0, 1):
        yield f(torch.randn(2), make(variant))


@case
def subclasses_of_numbers_and_strings(jit):
    class Rate(float):
        pass

    class Name(str):
        pass

    yield from alternating(jit, lambda x, rate: (x * rate, x.clamp(max=rate)), Rate)
    yield from alternating(jit, lambda x, name: getattr(x, name)(), lambda n: Name(("sin", "cos")[n]))


@case
def a_copy_takes_the_settings_of_its_container(jit):
    yield from alternating(jit, lambda x, recent: list(recent + deque([3])), lambda n: deque([1], maxlen=n + 1))
    yield from alternating(jit, lambda x, table: table.copy()["a"], lambda n: defaultdict((int, list)[n]))


@case
def named_tuples_are_formatted(jit):
    yield from alternating(jit, lambda x, point: (repr(point), "%s" % point, "%s" % (point,)), Point)  # noqa: UP031


@case
def an_except_clause_names_a_tuple_of_classes(jit):
    def program(x, expected):
        try:
            raise KeyError
        except expected:
            return x
        except KeyError:
            return -x

    yield from alternating(jit, program, lambda n: ((KeyError,), (ValueError,))[n])


@case(may_fall_back=True)
def an_operand_overrides_torch_functions(jit):
    class Wrapper:
        def __init__(self, value):
            self.value = value

        @classmethod
        def __torch_function__(cls, fn, types, args=(), kwargs=None):
            return fn(*(arg.value if isinstance(arg, cls) else arg for arg in args))

    yield from alternating(jit, lambda x, wrapper: x + wrapper, Wrapper)
