"""Ordinary Python around the tensor operations keeps its meaning."""

import collections
import contextlib
import functools
import operator
import types
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from oracle import case, raised
from torch import nn


@case
def closures_bind_late_and_share_a_cell(jit):
    def program(x):
        total = x

        def accumulate(value):
            nonlocal total
            total = total + value

        late = [lambda: x * k for k in range(1, 4)]
        early = [lambda k=k: x * k for k in range(1, 4)]
        for thunk in late + early:
            accumulate(thunk())
        return total, late[0](), early[0]()

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(3))


@case
def generators_are_lazy_and_delegate(jit):
    def powers(x, count):
        for exponent in range(1, count + 1):
            yield x**exponent
        return count

    def series(x):
        count = yield from powers(x, 3)
        yield x / count

    def program(x):
        x = x.clone()
        terms = series(x)
        first = next(terms)
        x.add_(1)
        return first, list(terms), next(terms, "exhausted")

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(4))


@case
def finally_and_context_managers_unwind_in_order(jit):
    @contextlib.contextmanager
    def section(name, log):
        log.append(f"enter {name}")
        try:
            yield len(name)
        finally:
            log.append(f"leave {name}")

    def program(x, leave_early):
        log = []
        try:
            with section("outer", log) as a, section("in", log) as b:
                if leave_early:
                    return x * a, log
                x = x + b
        finally:
            log.append("finally")
        return x.tanh(), log

    f = jit(program)
    for leave_early in (False, True) * 2:
        yield f(torch.randn(3), leave_early)


@case
def comprehensions_unpacking_and_walrus(jit):
    def program(batch):
        scaled = {name: t / size for name, t in batch.items() if (size := t.numel()) > 1}
        head, *middle, tail = [t.sum() * k for t in scaled.values() for k in (1, 2)]
        ranks = sorted({t.dim() for t in batch.values()})
        return {**scaled, "ends": head - tail}, middle, ranks, any(t.dim() == 0 for t in batch.values())

    f = jit(program)
    for _ in range(3):
        yield f({"a": torch.randn(2), "b": torch.randn(()), "c": torch.randn(2, 3)})


@dataclass
class Affine:
    scale: float
    shift: torch.Tensor


@case
def match_statement_dispatches_on_structure(jit):
    def program(x, step):
        match step:
            case "relu" | "rectify":
                return x.relu()
            case ("clip", low, high) if low < high:
                return x.clamp(low, high)
            case {"power": exponent, **rest}:
                return x**exponent + len(rest)
            case Affine(scale, shift=torch.Tensor() as shift):
                return x * scale + shift
            case _:
                return -x

    f = jit(program)
    for _ in range(2):
        for step in ("relu", ("clip", -0.5, 0.5), ("clip", 1, 0), {"power": 2, "tag": 0}, Affine(3.0, torch.randn(4))):
            yield f(torch.randn(4), step)


@dataclass
class Prediction:
    logits: torch.Tensor
    top: int = 1
    notes: list = field(default_factory=list)
    probabilities: torch.Tensor = field(init=False)

    def __post_init__(self):
        self.probabilities = self.logits.softmax(-1)


@case
def dataclass_of_tensors_is_built_and_returned(jit):
    def program(x):
        first = Prediction(x * 2)
        first.notes.append("raw")
        return first, replace(first, logits=x - x.mean(), top=2)

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(2, 3))


class State(NamedTuple):
    hidden: torch.Tensor
    cell: torch.Tensor
    layer: int = 0

    def output(self):
        return self.hidden * self.cell.tanh()


@case
def named_tuples_keep_their_types(jit):
    def program(state):
        best = state.output().max(dim=1)
        return state._replace(cell=state.cell + best.values[:, None]), best, state._asdict()

    f = jit(program)
    for _ in range(3):
        state, best, fields = f(State(torch.randn(2, 3), torch.randn(2, 3)))
        yield state, best, best.indices, fields


@case
def arguments_bind_in_every_style(jit):
    def program(x, /, scale=2, *extra, shift=0.5, **named):
        for t in (*extra, *named.values()):
            x = x * scale - t
        return x + shift, list(named)

    f = jit(program)
    for _ in range(2):
        a, b, c = torch.randn(3), torch.randn(3), torch.randn(3)
        yield f(a)
        yield f(a, 3, b, c)
        yield f(a, shift=b, scale=c)
        yield f(a, x=b, y=c)
        yield f(a, y=c, x=b)
        yield raised(lambda: f(scale=1))


@case
def super_follows_the_method_resolution_order(jit):
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x - 1) + self.offset()

        @classmethod
        def offset(cls):
            return len(cls.__name__)

    class Both(Doubled, Shifted):
        def forward(self, x):
            return super().forward(x).tanh() + super(Doubled, self).forward(x)

    f = jit(Both(3, 2))
    for _ in range(3):
        yield f(torch.randn(4, 3))


@case
def property_is_evaluated_at_every_access(jit):
    class Temperature:
        def __init__(self, value):
            self.log_value = value.log()

        @property
        def value(self):
            return self.log_value.exp()

        @value.setter
        def value(self, value):
            self.log_value = value.log()

    def program(t):
        first, second = t.value, t.value
        t.value *= 2
        return first, second, first is second, t.value

    f = jit(program)
    for _ in range(3):
        t = Temperature(torch.rand(3) + 1)
        yield f(t), t.log_value


@case
def builtins_call_back_into_user_code(jit):
    def program(parts):
        ordered = sorted(parts, key=lambda t: (-t.dim(), t.shape[-1]))
        squash = functools.partial(torch.clamp, min=-0.5)
        product = functools.reduce(operator.mul, map(squash, ordered))
        label = ", ".join(f"{i:02d}:{tuple(t.shape)!r}/{t.numel() / 4:.2f}" for i, t in enumerate(ordered, 1))
        return product, ordered, max(parts, key=torch.numel), label

    f = jit(program)
    for _ in range(3):
        yield f([torch.randn(3), torch.randn(2, 3), torch.randn(1), torch.randn(2, 1)])


class TooWide(ValueError):
    def __init__(self, width):
        super().__init__(f"width {width}")
        self.width = width


@case
def user_exceptions_are_caught_and_chained(jit):
    def check(x):
        if x.shape[-1] > 3:
            raise TooWide(x.shape[-1])

    def program(x, recover):
        try:
            check(x)
        except TooWide as error:
            if not recover:
                raise KeyError("no recovery") from error
            return x[:3] / error.width, str(error)
        else:
            return x + 1, None

    f = jit(program)
    for _ in range(2):
        yield f(torch.randn(3), False)
        yield f(torch.randn(5), True)
        yield raised(lambda: f(torch.randn(5), False))


@case
def an_operators_shape_error_is_caught_inside(jit):
    def program(x):
        try:
            return (x + 1).view(4, -1), "viewed"
        except RuntimeError:
            return x.flatten() * 2, "flattened"

    f = jit(program)
    for shape in ((2, 4), (3, 3)) * 2:
        yield f(torch.randn(shape))


@case(may_fall_back=True)
def values_make_a_round_trip_through_numpy(jit):
    f = jit(lambda x: torch.from_numpy(np.cumsum((x * 2).numpy(), axis=1)) + x)
    for _ in range(3):
        yield f(torch.randn(2, 4))


@case(may_fall_back=True)
def a_new_namespace_is_returned_after_its_dict(jit):
    def body(x):
        space = types.SimpleNamespace(y=x * 2)
        return vars(space), space

    f = jit(body)
    for _ in range(3):
        fields, space = f(torch.randn(3))
        yield fields, fields is vars(space)


@case
def deques_and_views_call_the_programs_comparisons_as_often(jit):
    log = []

    class Unequal:
        def __eq__(self, other):
            log.append("eq")
            return False

    class Members(set):
        def __contains__(self, item):
            log.append("contains")
            return False

    left, right, members = collections.deque([Unequal()]), collections.deque([Unequal()]), Members({1, 2})
    f = jit(lambda x: (x + 1, left == right, {1: 0}.keys().isdisjoint(members)))
    for _ in range(3):
        yield f(torch.randn(3)), log
