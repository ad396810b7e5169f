"""What CPython does without being asked: closing a generator, chaining an exception, and asking for a length."""

import collections
import contextlib
import copy
import gc
import itertools

import torch
from oracle import case


def logging_generator(log):
    try:
        yield from (1, 2, 3)
    finally:
        log.append("closed")


@case
def a_dropped_generator_is_closed_at_once(jit):
    def inside_an_expression(log):
        any(item for item in logging_generator(log))
        log.append("after")

    def after_a_caught_error(log):
        stream = logging_generator(log)
        with contextlib.suppress(KeyError):
            {}[next(stream)]

    for fn in map(jit, (inside_an_expression, after_a_caught_error)):
        for _ in range(3):
            fn(log := [])
            yield log


@case(may_fall_back=True)
def a_generator_that_a_traceback_holds_is_closed_with_it(jit):
    def fn(log, errors):
        stream = logging_generator(log)
        try:
            raise KeyError(next(stream))
        except KeyError as error:
            errors.append(error)

    f = jit(fn)
    for _ in range(3):
        f(log := [], errors := [])
        yield [*log]
        errors.clear()
        gc.collect()
        yield log


@case
def raising_an_older_exception_gives_it_a_context(jit):
    def fn(error):
        with contextlib.suppress(ValueError):
            try:
                raise KeyError("first")
            finally:
                raise error

    f = jit(fn)
    for _ in range(3):
        f(error := ValueError())
        yield repr(error.__context__)


@case
def builtins_ask_an_iterable_for_its_length(jit):
    class Sized(list):
        def __len__(self):
            log.append("len")
            return 2

    class Hinting:
        def __iter__(self):
            return iter((2, 1))

        def __length_hint__(self):
            log.append("hint")
            return 2

    def fn(items):
        (row := [0])[1:] = items  # this asks only the iterator
        return list(items), tuple(items), sorted(items), [0, *items], row.extend(items), row

    f = jit(fn)
    for items in (Sized([2, 1]), Hinting()):
        for _ in range(3):
            log = []
            yield f(items), log


@case
def super_asks_nothing_of_a_metaclass(jit):
    class Meta(type):
        def __bool__(cls):
            return False

    class Base(metaclass=Meta):
        def scale(self, x):
            return x * 2

    class Middle(Base):
        def scale(self, x):
            return super().scale(x) + 1

    class Leaf(Middle):
        pass

    f, leaf = jit(lambda x: leaf.scale(x)), Leaf()
    for _ in range(3):
        yield f(torch.randn(2))


@case(may_fall_back=True)
def a_copy_reads_slots_through_getattribute(jit):
    class Counting:
        __slots__ = ("n",)

        def __getattribute__(self, name):
            return next(numbers) if name == "n" else super().__getattribute__(name)

    f, numbers, counting = jit(lambda obj: copy.copy(obj)), itertools.count(), Counting()
    for _ in range(3):
        yield Counting.n.__get__(f(counting))


@case
def an_exception_that_was_an_argument_holds_no_generator_open(jit):
    def fail(error):
        try:
            raise error
        finally:
            del error

    def fn(log):
        next(stream := logging_generator(log))
        with contextlib.suppress(KeyError):
            fail(KeyError())
        return stream is None

    f = jit(fn)
    for _ in range(3):
        yield f(log := []), [*log]


@case
def unpacked_arguments_are_dropped_before_the_call(jit):
    f = jit(lambda log: log.append(*itertools.islice(logging_generator(log), 1)))
    for _ in range(3):
        f(log := [])
        yield log


@case(may_fall_back=True)
def sequences_read_themselves_as_cpython_does(jit):
    log = []

    class Items(list):
        def __iter__(self):
            log.append("iter")
            return super().__iter__()

    class Queue(collections.deque):
        def __len__(self):
            log.append("len")
            return super().__len__()

    assign, repeat = jit(lambda xs: xs.__setitem__(slice(1, None), xs)), jit(lambda xs: [*(xs * 2)])
    for _ in range(3):
        assign(items := Items([2, 1]))
        yield items[:], repeat(Queue([1, 2])), [*log]


@case(may_fall_back=True)
def a_new_set_keeps_its_order(jit):
    for fn in (lambda: {n * 8 for n in (3, 0, 2, 7)}, lambda: {1, 2} ^ set([1, 9]), lambda: frozenset([15, 7, 23])):
        f = jit(fn)
        for _ in range(3):
            yield [*f()]


@case(may_fall_back=True)
def a_list_that_contains_itself_is_refused_by_torch(jit):
    def fn(items):
        try:
            return torch.tensor(items)
        except (TypeError, ValueError) as error:
            return type(error).__name__

    f, items = jit(fn), [1.0]
    items.append(items)
    for _ in range(2):
        yield f(items)


@case
def a_generator_that_handles_an_exception_is_closed_with_its_caller(jit):
    def handling(log):
        try:
            yield
        except KeyError:
            yield
        finally:
            log.append("closed")

    def fn(log):
        next(stream := handling(log))
        stream.throw(KeyError())

    f = jit(fn)
    for _ in range(3):
        f(log := [])
        yield [*log]
