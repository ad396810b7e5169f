"""Unusual ways to reach an operator and to call it."""

import itertools

import torch
from oracle import case

LIBRARIES = itertools.count()


@case
def an_op_is_given_only_numbers(jit):
    def program(x, a, b):
        quotients = torch.div(a, b), torch.div(a, b, rounding_mode="trunc"), torch.div(9, 2, rounding_mode="floor")
        others = torch.add(a, b, alpha=2), torch.mul(True, True), torch.sub(2.5, b), torch.where(x > 0, a, 2.0)
        return quotients, others, x * torch.add(9, 2)

    f = jit(program)
    for numbers in ((9, 2), (9, 2), (-7, 3), (11, -4), (5, 7)):
        yield f(torch.randn(3), *numbers)


@case
def the_result_type_of_a_changing_number_is_asked_for(jit):
    f = jit(lambda x, scale: x.to(torch.result_type(x, scale)) * scale)
    for scale in (0.5, 1.5, 2.5, 3.5, 4.5):
        yield f(torch.arange(3), scale)


def define(namespace, name):
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x * 3, "CompositeExplicitAutograd")
    return library


@case
def a_custom_op_is_first_looked_up_inside_the_call(jit):
    name = f"looked_up_{next(LIBRARIES)}"
    _libraries = define(name, "packet"), define(name, "overload")
    f = jit(lambda x: getattr(torch.ops, name).packet(x) + getattr(torch.ops, name).overload.default(x))
    for _ in range(2):
        yield f(torch.randn(3))


@case
def a_custom_op_is_defined_after_a_call_has_missed_it(jit):
    name = f"defined_late_{next(LIBRARIES)}"
    namespace = getattr(torch.ops, name)
    f = jit(lambda x: namespace.triple(x) if hasattr(namespace, "triple") else x + 1)
    yield f(torch.randn(3)), f(torch.randn(3))
    _library = define(name, "triple")
    yield f(torch.randn(3)), f(torch.randn(3))
