"""Tensor code around code that cannot be compiled, and tensor code that does not stay on one path."""

import contextlib
import copy
import functools
import io
import json
import os
import random
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
import zlib

import numpy as np
import torch
from oracle import calling, case, raised
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def vector():
    return (torch.randn(4, requires_grad=True),)


def checksum(x):
    """A number that only C code which jitcore does not know can give."""
    return zlib.crc32(bytes([int(x.detach().numpy()[0] > 0)])) % 3 + 0.5


def registered(fn, calls=6):
    """Register a function of a vector as a program that also differentiates it."""
    program = calling(fn, vector, calls)
    program.__name__, program.__module__ = fn.__name__, __name__
    return case(program)


@registered
def gradients_cross_a_boundary(x):
    y = x.sin()
    return (y * np.random.rand()).cos() + y


@registered
def a_boundary_lies_deep_in_calls_with_keywords_and_partials(x):
    def inner(y, *, scale):
        return y.exp() * checksum(y) * scale

    def outer(*args, **kwargs):
        return functools.partial(inner, **kwargs)(*args).sin()

    return outer(x * 2, scale=3) + x


@registered
def boundaries_lie_in_loops_over_builtin_iterators(x):
    table = {"a": 1.5, "b": 2.5}
    for n, ((key, weight), scale) in enumerate(zip(table.items(), reversed([1, 2, 3]))):
        x = x.sin() * weight * scale + n + len(key)
        os.getpid()
    return [x * checksum(x) for _ in range(2)]


@registered
def foreign_code_changes_what_a_loop_reads(x):
    items = [1.0, 2.0]
    grow = torch.compiler.disable(lambda: len(items) < 4 and items.append(5.0))
    for item in items:
        x = x * item
        grow()
    return x


@registered
def a_boundary_lies_in_a_generator(x):
    def steps(y):
        try:
            for _ in range(2):
                y = y.sin() * (os.getpid() > 0)
                y = y + (yield y)
        finally:
            log.append("closed")

    log = []
    generator = steps(x)
    first = next(generator)
    second = generator.send(first * 2)
    del generator
    log.append("after")
    return second, sum(y.cos() * (os.getpid() > 0) for y in (first, second)), log


class Wrapped:
    def __init__(self, x):
        self.x = x.sin() * (os.getpid() > 0)

    @property
    def doubled(self):
        return self.x * 2 * (os.getpid() > 0)

    def __getitem__(self, index):
        return self.x[index].exp() * (os.getpid() > 0)

    def __add__(self, other):
        return self.x + other * (os.getpid() > 0)


@registered
def boundaries_lie_in_a_constructor_a_property_and_operators(x):
    wrapped = Wrapped(x)
    return wrapped.doubled, wrapped[1:], wrapped + x


@registered
def foreign_code_raises_into_handlers(x):
    log = []
    try:
        with torch.no_grad():
            frozen = x * 2
            json.loads("{")
    except ValueError as error:
        log += [type(error).__name__, torch.is_grad_enabled(), "json.loads" in traceback.format_exc()]
        x = x + frozen
    finally:
        x = x.sin()
    return x, log


@registered
def a_boundary_lies_in_a_handler_of_the_programs_own_error(x):
    try:
        x = x * 2
        raise KeyError("missing")
    except KeyError:
        text = traceback.format_exc()
        x = x.sin()
    return x, 'raise KeyError("missing")' in text, traceback.format_exc()


@registered
def modes_stay_in_force_across_a_boundary(x):
    matrix = x.reshape(2, 2)
    with torch.autocast("cpu"):
        low = matrix @ matrix
        inside = os.getpid() and torch.compiler.disable(lambda: (matrix @ matrix).dtype)()
        low = low @ matrix
    with torch.inference_mode():
        frozen = (x * (os.getpid() > 0)).is_inference()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        os.getpid()
        problem = raised(lambda: warnings.warn("hello", stacklevel=1))
    return low, inside, frozen, problem, matrix @ matrix, torch.is_autocast_enabled("cpu")


@contextlib.contextmanager
def locked(lock, log):
    with lock:
        log.append(lock.locked())
        yield
    log.append(lock.locked())


@registered
def tensor_ops_run_under_locks(x):
    lock, log = threading.Lock(), []
    with lock:
        x = x.sin()
    with locked(lock, log):
        x = x.cos()
    return x, log


@registered
def foreign_code_sees_and_writes_the_tensors_memory(x):
    y = x.detach() * 2
    view = y.numpy()
    y.add_(1)
    view[0] = view[1] + 1
    return y * x, torch.from_numpy(np.sort(view)).exp()


@registered
def a_dead_variable_keeps_its_object_alive(x):
    holder = Wrapped.__new__(Wrapped)
    reference = weakref.ref(holder)
    folder = tempfile.TemporaryDirectory()
    name = folder.name
    x = x.sin()
    result = x, reference() is not None, os.path.exists(name)
    folder.cleanup()
    return result


@registered
def the_standard_library_runs_between_segments(x):
    order = list(range(4))
    random.shuffle(order)
    stream = io.StringIO()
    stream.write(json.dumps({"first": round(x[0].item(), 2)}))
    return x[torch.tensor(np.array(order))].sin(), stream.getvalue(), copy.deepcopy(np.arange(3)).tolist()


@case
def a_dropped_file_is_closed_before_it_is_read_again(jit):
    def save(x, path):
        file = open(path, "w")  # noqa: SIM115
        file.write("written")
        x = x.sin()
        file = None
        with open(path) as again:
            return x.cos(), again.read()

    f = jit(save)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        for _ in range(5):
            yield f(torch.randn(3), os.path.join(folder, "file"))


@case
def foreign_code_rebinds_what_the_next_segment_reads(jit):
    layer = nn.Linear(3, 3)

    @torch.compiler.disable
    def swap():
        nonlocal layer
        layer = nn.Linear(3, 3)

    def forward(x):
        x = layer(x)
        swap()
        return layer(x)

    f = jit(forward)
    for _ in range(4):
        yield f(torch.randn(3))


@case
def an_error_leaves_the_call_and_keeps_earlier_effects(jit):
    log, state = [], torch.zeros(2)

    def step(text):
        with torch.no_grad():
            state.add_(1)
            log.append(text[0])
            return state * int(json.loads(text))

    f = jit(step)
    for text in ("2", "2", "2", "2x", "2", "2x", "2"):
        yield raised(lambda text=text: f(text)), state, log, torch.is_grad_enabled()


@case
def a_function_computes_with_numpy(jit):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(np.sin(x.detach().numpy()))

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    yield from calling(lambda x: Sine.apply(x * 2).exp(), vector, 5)(jit)


@case
def a_later_segment_overwrites_an_earlier_ones_result(jit):
    def forward(x):
        y = x * 2
        os.getpid()
        z = (y + 1).relu()
        os.getpid()
        y.mul_(3)
        return z * y

    yield from calling(forward, vector, 4)(jit)


@case
def an_iterator_enters_and_leaves_the_call(jit):
    def take(x, numbers):
        return x * next(numbers) + next(numbers, 0.5), iter([x])

    f, numbers = jit(take), iter([n + 0.5 for n in range(15)])
    for _ in range(8):
        result, rest = f(torch.randn(2), numbers)
        yield result, list(rest)


@case
def experts_are_skipped_or_get_one_token(jit):
    gate, experts = nn.Linear(4, 6), nn.ModuleList(nn.Linear(4, 4) for _ in range(6))

    def route(x):
        choice, out = gate(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(experts):
            if (mask := choice == number).any():
                out[mask] = expert(x[mask])
        return out

    yield from calling(route, lambda: (torch.randn(5, 4, requires_grad=True),), 24)(jit)


@case
def a_loop_ends_on_a_tensors_value(jit):
    def halve(x):
        steps = 0
        while x.abs().max() > 0.1:
            x, steps = x / 2, steps + 1
        return x, steps

    yield from calling(halve, lambda: (torch.randn(3).mul(10 ** random.uniform(0, 3)).requires_grad_(),), 16)(jit)


@case(may_fall_back=True)
def code_after_a_boundary_walks_eagers_graph(jit):
    def program(x):
        y = x.sin().exp()
        os.getpid()
        return y.grad_fn.next_functions[0][0].name(), x.cos()[1:]._base.shape

    f = jit(program)
    for _ in range(4):
        yield f(*vector())


@case(may_fall_back=True)
def an_old_style_backward_hook_sees_the_last_ops_gradients(jit):
    model, seen = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), []
    model.register_backward_hook(lambda module, inputs, outputs: seen.append(inputs))
    f = jit(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for _ in range(4):
            f(*vector()).sum().backward()
            yield seen


@case(may_fall_back=True)
def a_boundary_inside_a_transform_moves_around_it(jit):
    def inner(x):
        return x.sin().sum() * np.random.rand()

    def program(x):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, x.cos()).exp()
            tangent = torch.autograd.forward_ad.unpack_dual(dual * np.random.rand()).tangent
        return torch.func.vmap(torch.func.grad(inner))(x * 2).exp(), tangent

    yield from calling(program, lambda: (torch.randn(2, 3),), 5)(jit)


@registered
def a_numpy_array_indexes_a_tensor(x):
    order, weight = np.random.permutation(4), np.random.beta(1, 1)
    return weight * x + (1 - weight) * x[order]


@contextlib.contextmanager
def casting():
    torch.set_autocast_enabled("cpu", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", False)


@registered
def boundaries_lie_in_torchs_blocks_and_in_the_programs_own(x):
    query = x.reshape(1, 1, 2, 2)
    with torch.profiler.record_function("attention"), sdpa_kernel(SDPBackend.MATH):
        os.getpid()
        y = nn.functional.scaled_dot_product_attention(query, query, query)
    with casting():
        os.getpid()
        return y, query @ query


SCALE, LAST = 1.0, None


@case
def a_later_segment_writes_globals_and_makes_closures_over_them(jit):
    def program(x):
        global LAST
        weight = np.random.rand()
        LAST = x * weight
        return lambda: SCALE

    global SCALE
    f = jit(program)
    for SCALE in range(6):
        read = f(torch.randn(2))
        SCALE += 10
        yield LAST, read()


@case
def a_backward_after_a_boundary_runs_the_hooks_of_earlier_segments(jit):
    def program(x):
        seen, y = [], x.sin()
        y.register_hook(seen.append)
        handle = y.register_hook(lambda grad: grad * 3)
        z = y * y
        z.retain_grad()
        os.getpid()
        handle.remove()
        (slope,) = torch.autograd.grad(z.sum(), y, retain_graph=True)
        (z * 2).sum().backward()
        return seen[-1] * y.detach(), slope, x.grad, z.grad

    f = jit(program)
    for _ in range(6):
        yield f(*vector())


@case
def an_error_of_a_hit_leaves_the_clause_around_it(jit):
    def program(x, index):
        try:
            {}[1]
        except KeyError:
            os.getpid()
            return x[index]

    f = jit(program)
    for index in (0, 0, 0, 0, 7, 0):
        yield raised(lambda index=index: f(torch.ones(2), torch.tensor([index]))), repr(sys.exception())


@registered
def leaving_a_loop_closes_the_generator_inside_its_iterator(x):
    def frozen():
        with torch.no_grad():
            yield from (1, 2, 3)

    for n, _ in enumerate(frozen()):
        os.getpid()
        if n:
            break
    return x.sin()


@registered
def a_list_shrinks_and_grows_under_its_iterator(x):
    items = [1, 2, 3]
    for n, item in enumerate(items):
        x = x.sin() + item
        if n == 1:
            items.clear()
            os.getpid()
            items += [4, 5, 6]
    return x


@case
def a_boundary_calls_another_jitted_function(jit):
    inner = jit(lambda x: x.sin() * (os.getpid() > 0))

    def outer(x):
        return x.cos() * float(np.vectorize(lambda _: inner(x).tolist()[0])([1])[0])

    f = jit(outer)
    for _ in range(5):
        yield f(torch.randn(2))


@case
def a_generator_does_not_keep_its_callers_exception(jit):
    def program(x):
        try:
            {}[1]
        except KeyError:
            os.getpid()
        return x + 1

    def steps():
        yield f(torch.ones(1))
        yield repr(sys.exception())

    f = jit(program)
    for _ in range(6):
        generator = steps()
        try:
            raise ValueError
        except ValueError:
            first = next(generator)
        yield first, next(generator)


@registered
def a_class_body_shares_a_cell_across_a_boundary(x):
    seen = 0

    class Counting(object if os.getpid() else int):
        nonlocal seen
        seen += 1

    return x * seen


@registered
def a_boundary_lies_in_a_block_that_changes_no_mode(x):
    with torch.inference_mode(False):
        return x.sin() * (os.getpid() > 0)
