"""Everyday uses of the standard library and of torch that have to compile."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import io
import logging
import math
import random
import re
import sys
import time
import warnings
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from oracle import calling, case, raised
from torch import nn
from torch.utils.checkpoint import checkpoint


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@case
def objects_are_compared_with_none(jit):
    class Config:
        pass

    def program(x, config):
        absent, options = None, SimpleNamespace(a=1)
        answers = config == absent, absent != config, absent != [1], x == absent, absent in [options, config]
        return x * 2, answers, options == SimpleNamespace(a=1), raised(lambda: absent + config), repr(options)

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(2), Config())


@case
def a_tensor_indexes_and_repeats_python_sequences(jit):
    f = jit(lambda x, n: (x * [1, 2, 3][n], "ab" * n, list(range(n))))
    for n in (1, 1, 2, 2, 1):
        yield f(torch.randn(2), torch.tensor(n))


@case
def a_tensor_names_a_dimension(jit):
    f = jit(lambda x, dim: (x.size(dim), x.stride(dim=dim)))
    for dim in (0, 1, 0, 1, 1):
        yield f(torch.randn(4, 2), torch.tensor(dim))


@case
def math_takes_tensors_and_generators(jit):
    f = jit(lambda x, n: (math.fsum(x), math.fsum(t * 2 for t in x), math.gcd(n, 12), math.sqrt(n)))
    for n in (4, 6, 9):
        yield f(torch.randn(2), torch.tensor(n))


@case
def functions_are_keys_and_are_compared(jit):
    gains = {torch.relu: 2, torch.tanh: 3}
    f = jit(lambda x, act: (act(x) * gains[act], act in (F.gelu, torch.tanh), act == torch.relu))
    for act in (torch.relu, torch.tanh) * 2:
        yield f(torch.randn(2), act)


@case
def keys_with_their_own_equality(jit):
    class Key:
        def __init__(self, value):
            self.value = value

        def __eq__(self, other):
            return self.value == other.value

        def __hash__(self):
            return hash(self.value)

    f = jit(lambda x, table: x * table.get(Key(1), 5) * len({Key(1), Key(1)}))
    for value in (1, 2, 1, 2, 1):
        yield f(torch.randn(2), {Key(value): 2})


@case
def variables_are_named_like_builtins(jit):
    f = jit(lambda id, sum, max: id * sum * max)
    for _ in range(3):
        yield f(id=torch.randn(2), sum=torch.randn(2), max=torch.randn(2))


@case
def patterns_views_and_local_records(jit):
    pattern, settings = re.compile(r"layer(\d)"), {"gain": 2}

    def program(x):
        pair = collections.namedtuple("Pair", "a b")(x, MappingProxyType(settings)["gain"])
        renamed = pattern.sub(lambda match: match[1], "layer3.weight")
        popped = collections.OrderedDict(a=1).pop(key="a")
        return pair.a * pair.b, renamed, pattern.match("layer1").group(1), popped, torch.__version__ >= "2.0"

    f = jit(program)
    for settings["gain"] in (2, 2, 3, 3):
        yield f(torch.randn(2))


@case
def divmod_and_class_subscripts_are_overloaded(jit):
    class Scale:
        def __rdivmod__(self, other):
            return other * 2, other * 3

        def __class_getitem__(cls, item):
            return item + 1

    yield from calling(lambda x: (divmod(x, Scale()), Scale[x]), lambda: (leaf(2),))(jit)


@case
def legacy_tensor_types_and_wrappers(jit):
    def program(x):
        weight = nn.Parameter(x.detach() * 2)
        return torch.autograd.Variable(x.data).type(torch.DoubleTensor), weight, weight * x, nn.Linear(2, 2)(x)

    yield from calling(program, lambda: (leaf(2),))(jit)


@case
def deep_copies_keep_shared_memory_shared(jit):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    model = nn.Linear(2, 2)

    def program(x):
        whole, row = copy.deepcopy([x, x[0]])
        row.zero_()
        return whole, row, copy.deepcopy(model)(x), dataclasses.asdict(Batch(x))

    f = jit(program)
    for _ in range(4):
        yield f(x := torch.randn(2, 2)), x


@case
def a_program_asks_for_a_grad_fn(jit):
    def program(x):
        y = x.sin()
        return y, x.grad_fn is None, y.grad_fn is not None, type(y.grad_fn).__name__

    f = jit(program)
    for _ in range(2):
        yield f(leaf(2)), f(leaf(2) * 2), f(torch.randn(2))


@case
def python_random_numbers_are_drawn_again(jit):
    private = random.Random(1)

    def program(x):
        x = x * 2 if random.random() < 0.5 else x
        return x * private.gauss(0, 1) + random.randint(0, 9), random.choice("ab")

    f = jit(program)
    for _ in range(16):
        yield f(torch.randn(2)), random.random(), private.random()


@case
def a_clock_is_read_on_every_call(jit):
    f = jit(lambda x: (x * 2, time.perf_counter()))
    for _ in range(3):
        before = time.perf_counter()
        y, now = f(torch.randn(2))
        yield y, before <= now <= time.perf_counter()


@case
def warnings_are_filtered_inside_the_call(jit):
    def program(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("hidden", stacklevel=1)
        warnings.warn("shown", stacklevel=1)
        return x + 1

    f = jit(program)
    for _ in range(3):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = f(torch.randn(2))
        yield y, [str(warning.message) for warning in caught]


@case
def a_log_shows_objects_as_they_were(jit):
    logger, stream = logging.Logger("idioms"), io.StringIO()
    logger.addHandler(logging.StreamHandler(stream))

    def program(x, state):
        logger.info("%s %s %d", state, x, len(x))
        state.phase = "late"
        return x * 2

    f = jit(program)
    for _ in range(3):
        yield f(leaf(2), SimpleNamespace(phase="early")), stream.getvalue()


@case
def a_tensor_operator_is_patched_later(jit):
    f = jit(lambda x: x + x[0])
    yield [f(torch.randn(2)) for _ in range(4)]
    with mock.patch.object(torch.Tensor, "__add__", lambda a, b: a * 3):
        yield [f(torch.randn(2)) for _ in range(2)]


@case
def a_checkpoint_need_not_keep_the_rng_state(jit):
    def program(x):
        return checkpoint(lambda t: t.sin().exp(), x, use_reentrant=False, preserve_rng_state=False)

    yield from calling(program, lambda: (leaf(2),))(jit)


@case(may_fall_back=True)
def a_checkpoint_without_the_rng_state_draws_again(jit):
    def program(x):
        return checkpoint(lambda t: t * torch.rand(2), x, use_reentrant=False, preserve_rng_state=False)

    yield from calling(program, lambda: (leaf(2),))(jit)


@case
def printing_into_a_stream_that_the_call_made(jit):
    class Lines:
        def __init__(self):
            self.parts = []

        def write(self, text):
            self.parts.append(text)

    def program(x):
        print("sum", x.sum().item(), file=(lines := Lines()))
        with contextlib.redirect_stdout(lines):
            print("done", end="!")
        return x * 2, lines

    f = jit(program)
    for value in range(3):
        y, lines = f(torch.full((2,), float(value)))
        yield y, lines.parts


@case
def a_copied_context_keeps_its_writes(jit):
    gain = contextvars.ContextVar("gain", default=1)

    def scaled(x):
        gain.set(gain.get() * 2)
        return x * gain.get()

    f = jit(lambda x: contextvars.copy_context().run(scaled, x) + gain.get())
    for value in (1, 1, 3, 3):
        gain.set(value)
        yield f(torch.randn(2)), gain.get()


@case
def a_dataclass_is_defined_inside_the_call(jit):
    def program(x):
        @dataclasses.dataclass
        class State:
            value: torch.Tensor
            history: list = dataclasses.field(default_factory=list)

        state = State(x * 2)
        state.history.append(state.value.sin())
        return dataclasses.replace(state, value=x).history

    yield from calling(program, lambda: (leaf(2),))(jit)


GENERIC = """
def program(x):
    type Pair[T] = tuple[T, T]

    def twice[T: torch.Tensor, *Ts, **P](value: T) -> T:
        return value * 2

    return twice(x), len(twice.__type_params__)
"""

if sys.version_info >= (3, 12):

    @case
    def functions_take_type_parameters(jit):
        exec(GENERIC, namespace := {"torch": torch})
        yield from calling(namespace["program"], lambda: (leaf(2),))(jit)
