"""What is promised when several threads use a jitted function, or the state that it reads and writes.

Most tests here make another thread act at an exact point of a call, so that they do not depend on timing.
"""

import collections
import random
import signal
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import jitcore
from jitcore.frontend.recorder import Recorder
from jitcore.runtime import contention

pytestmark = pytest.mark.filterwarnings("ignore::jitcore.FallbackWarning")


@pytest.fixture
def elsewhere():
    """Return a function that runs a call in another thread, which stays alive throughout the test."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda work: pool.submit(work).result()


@contextmanager
def at_the_first(name, action):
    """Run `action` when this thread first calls a C function of this name. Compiled code is not changed by that."""
    pending = [action]

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ == name and pending:
            pending.pop()()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert not pending, f"nothing called {name}"


def at_the_branch(action):
    return at_the_first("truth", action)


def in_threads(count, work):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            return [future.result() for future in [pool.submit(work) for _ in range(count)]]
    finally:
        sys.setswitchinterval(interval)


# Random numbers

UP, DOWN, SEEDED = torch.ones(()), -torch.ones(()), torch.Generator()
DRAWS = {
    "default": lambda: torch.rand((), dtype=torch.float64),
    "generator": lambda: torch.rand((), dtype=torch.float64, generator=SEEDED),
    "python": lambda: random.random(),
}


def branching(draw, **options):
    def f(sign):
        noise = draw()
        return (noise, "up") if sign > 0 else (noise, "down")

    f = jitcore.jit(f, **options)
    for sign in (UP, DOWN):
        f(sign)
    return f


def seed():
    torch.manual_seed(1), SEEDED.manual_seed(1), random.seed(1)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_failed_check_does_not_rewind_past_another_threads_draw(draw, elsewhere):
    f, drawn = branching(draw), []
    with at_the_branch(lambda: drawn.append(elsewhere(draw))), pytest.warns(jitcore.FallbackWarning, match="thread"):
        noise, branch = f(UP)
    drawn += [noise, draw(), draw()]
    assert branch == "up" and len({*map(float, drawn)}) == 4


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_thread_that_does_not_draw_leaves_the_stream_as_in_eager(draw, elsewhere):
    f = branching(draw, strict=True)
    seed()
    with at_the_branch(lambda: elsewhere(torch.ones(2).sin)):
        got = [f(sign)[0] for sign in (UP, DOWN, DOWN, UP)]
    seed()
    assert got == [draw() for _ in got]


def test_a_call_that_does_not_draw_never_rewinds(elsewhere):
    f, drawn = jitcore.jit(lambda x: x.nonzero() if x.sum() > 0 else x, strict=True), []
    f(torch.ones(2)), f(-torch.ones(2))
    with at_the_branch(lambda: drawn.append(elsewhere(DRAWS["default"]))):
        f(torch.ones(2))
    assert drawn[0] != DRAWS["default"]()


def test_a_jitted_call_that_draws_during_the_very_draw_is_noticed(elsewhere):
    f, drawn = branching(DRAWS["python"]), []
    other = jitcore.jit(DRAWS["python"])
    other()
    with at_the_first("random", lambda: drawn.append(elsewhere(other))):
        drawn.append(f(UP)[0])
    assert len({*map(float, [*drawn, other(), other()])}) == 4


def test_an_error_does_not_rewind_past_another_threads_draw(elsewhere):
    f, drawn = jitcore.jit(lambda x, index: (x + torch.rand(())).sin()[index]), []
    f(torch.ones(2), torch.tensor([0]))
    with at_the_first("sin", lambda: drawn.append(elsewhere(DRAWS["default"]))), pytest.raises(IndexError):
        f(torch.ones(2), torch.tensor([5]))
    assert drawn[0] not in [DRAWS["default"]() for _ in range(3)]


def test_compiled_calls_resume_after_a_spell_in_eager(elsewhere):
    f = branching(DRAWS["default"])
    with at_the_branch(lambda: elsewhere(DRAWS["default"])):
        f(UP)
    for _ in range(contention.FIRST_SPELL + 2):
        f(UP)
    assert jitcore.cache_info(f) == (2, 2, contention.FIRST_SPELL + 1)


def test_threads_that_branch_on_their_draws_get_fair_and_distinct_numbers():
    def rarely():
        noise = torch.rand((), dtype=torch.float64)
        return (noise, True) if noise < 0.3 else (noise, False)

    f = jitcore.jit(rarely)
    while jitcore.cache_info(f).misses < 2:
        f()
    results = [(float(noise), low) for each in in_threads(4, lambda: [f() for _ in range(500)]) for noise, low in each]
    assert len(set(results)) == 2000 and all(low == (noise < 0.3) for noise, low in results)
    assert 480 < sum(low for _, low in results) < 720  # almost six standard deviations on each side


# Python state


class Slotted:
    __slots__ = ("n",)


def counters():
    """Return, by name, a function that adds to a counter and returns nothing, and a function that reads the counter."""
    space, slotted, module, cell = types.SimpleNamespace(n=0), Slotted(), torch.nn.Module(), 0
    plain, default, counter, row = {}, collections.defaultdict(int), collections.Counter(), [0]
    slotted.n = module.n = 0
    scope = {"n": 0}
    exec("def add(k):\n global n\n n += k", scope)

    class Class:
        n = 0

    def attribute(k):
        space.n += k

    def slot(k):
        slotted.n = k + slotted.n

    def of_module(k):
        module.n += k

    def nonlocal_variable(k):
        nonlocal cell
        cell += k

    def item_or_zero(k):
        plain["n"] = plain.get("n", 0) + k

    def of_defaultdict(k):
        default["a", 1] += k

    def of_counter(k):
        counter["n"] += k + 1
        counter["n"] -= 1

    def of_list(k):
        row[-1] += k

    def of_class(k):
        Class.n += k

    return {
        "attribute": (attribute, lambda: space.n),
        "slot": (slot, lambda: slotted.n),
        "module": (of_module, lambda: module.n),
        "global": (scope["add"], lambda: scope["n"]),
        "cell": (nonlocal_variable, lambda: cell),
        "get": (item_or_zero, lambda: plain["n"]),
        "defaultdict": (of_defaultdict, lambda: default["a", 1]),
        "Counter": (of_counter, lambda: counter["n"]),
        "list": (of_list, lambda: row[0]),
        "class": (of_class, lambda: Class.n),
    }


@pytest.mark.parametrize("name", [name for name in counters() if name not in ("list", "class")])
def test_a_hit_adds_to_what_another_thread_has_added(name, elsewhere):
    add, read = counters()[name]
    f = jitcore.jit(lambda x: (add(x.sum().item()), x.sin())[1], strict=True)
    for _ in range(4):
        f(torch.ones(2, dtype=torch.int64))
    hits, misses, _ = jitcore.cache_info(f)
    with at_the_first("sin", lambda: elsewhere(lambda: add(100))):
        f(torch.ones(2, dtype=torch.int64))
    assert read() == 110 and jitcore.cache_info(f) == (hits + 1, misses, 0)


@contextmanager
def after_the_first(function, action, monkeypatch):
    """Run `action` once the recorder has made the program's first call of `function`."""
    pending, call = [action], Recorder.call

    def calling(recorder, fn, /, *args, **kwargs):
        result = call(recorder, fn, *args, **kwargs)
        if getattr(fn, "__name__", "") in function.split() and pending:
            pending.pop()()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "call", calling)
        yield
    assert not pending


@pytest.mark.parametrize("name", counters())
@pytest.mark.parametrize("earlier", [1, 2])
def test_a_recording_adds_to_what_another_thread_has_added(name, earlier, elsewhere, monkeypatch):
    add, read = counters()[name]
    f = jitcore.jit(add)
    add(1)
    for _ in range(earlier - 1):  # the next recording then takes the counter for dynamic
        f(1)
    with after_the_first("add iadd", lambda: elsewhere(lambda: add(100)), monkeypatch):
        f(1)
    f(1), f(1)
    assert read() == 103 + earlier


@pytest.mark.parametrize("name", ["attribute", "cell", "list", "class"])
def test_threads_that_start_together_lose_no_increments(name):
    add, read = counters()[name]
    f = jitcore.jit(lambda x: (add(1), x @ x)[1])
    in_threads(4, lambda: [f(torch.ones(40, 40)) for _ in range(50)])
    assert read() == 200


def test_a_number_that_is_handed_out_is_handed_out_once(elsewhere):
    office = types.SimpleNamespace(ticket=0)

    def take(x):
        office.ticket = ticket = office.ticket + 1
        return ticket, x.sin()

    f, x = jitcore.jit(take, strict=True), torch.ones(2)
    tickets = [f(x)[0] for _ in range(3)]
    with at_the_first("sin", lambda: tickets.append(elsewhere(lambda: f(x))[0])):
        tickets.append(f(x)[0])
    assert tickets == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("take", [list.pop, collections.deque.popleft, dict.popitem, lambda jobs: jobs.pop(0, None)])
def test_a_job_is_taken_by_one_thread(take, elsewhere):
    def fill():
        jobs.clear()
        jobs.update({1: "b", 0: "a"}) if type(jobs) is dict else jobs.extend("ab")

    jobs = getattr(take, "__objclass__", dict)()
    f, x = jitcore.jit(lambda x: (take(jobs), x.sin())), torch.ones(2)
    fill()
    expected = [f(x)[0], take(jobs)]
    fill()
    with at_the_first("sin", lambda: taken.append(elsewhere(lambda: take(jobs)))):
        (taken := []).append(f(x)[0])
    assert taken == expected


def test_an_entry_whose_key_the_call_makes_is_written_by_hits():
    table, key = weakref.WeakKeyDictionary(), Slotted

    def remember(x):
        if key not in table:
            table[key] = "seen"
        return x.sin()

    f = jitcore.jit(remember, strict=True)
    for _ in range(3):
        table.clear()
        f(torch.ones(2))
        assert dict(table) == {key: "seen"}
    assert jitcore.cache_info(f).hits == 2


def test_threads_that_keep_conflicting_run_in_eager():
    state = types.SimpleNamespace(even=True)

    def flip(x):
        state.even = seen = not state.even
        return seen, x @ x

    f = jitcore.jit(flip)
    for _ in range(2):
        f(torch.ones(99, 99))
    seen = [even for each in in_threads(4, lambda: [f(torch.ones(99, 99))[0] for _ in range(100)]) for even in each]
    assert sum(seen) == 200


def readers():
    """Return, by name, a function that reads a number twice, and a function that sets it."""
    space, slotted, cell, table, row = types.SimpleNamespace(n=1), Slotted(), 1, {"n": 1}, [1]
    slotted.n = 1

    def set_cell(value):
        nonlocal cell
        cell = value

    return {
        "attribute": (lambda: space.n, lambda value: setattr(space, "n", value)),
        "slot": (lambda: slotted.n, lambda value: setattr(slotted, "n", value)),
        "cell": (lambda: cell, set_cell),
        "get": (lambda: table.get("n"), lambda value: table.update(n=value)),
        "values": (lambda: next(iter(table.values())), lambda value: table.update(n=value)),
        "item": (lambda: row[0], lambda value: row.__setitem__(0, value)),
        "sum": (lambda: sum(row), lambda value: row.__setitem__(0, value)),
    }


@pytest.mark.parametrize("name", readers())
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_number_that_changes_during_a_recording_is_not_frozen(name, dynamic, elsewhere, monkeypatch):
    read, write = readers()[name]
    f, x = jitcore.jit(lambda x: (x + read()).neg() + 10 * read(), strict=True), torch.zeros(())
    if dynamic:
        f(x)
    write(2)
    with after_the_first("neg", lambda: elsewhere(lambda: write(700)), monkeypatch):
        assert f(x) == 6998
    for value in (2, 2, 3, 3):
        write(value)
        assert f(x) == 9 * value
    assert jitcore.cache_info(f).hits


def test_a_recording_sees_the_flag_that_it_waits_for(elsewhere, monkeypatch):
    done = False

    def finish():
        nonlocal done
        done = True

    def wait(x):
        for _ in range(10):
            if not done:
                x = x.neg() * 2
        return x

    with after_the_first("neg", lambda: elsewhere(finish), monkeypatch):
        assert jitcore.jit(wait, strict=True)(torch.ones(())) == -2


def test_a_recording_does_not_overwrite_a_number_that_another_thread_has_set():
    config = types.SimpleNamespace(n=1)
    f = jitcore.jit(lambda x: x + config.n, strict=True)
    f(torch.ones(2))
    config.n = 2.5
    f(torch.ones(2))
    config.n = 3.5
    with at_the_first("loads", lambda: setattr(config, "n", 9.5)):  # the recorder is copying the number
        f(torch.ones(3))
    assert config.n == 9.5


# Tensors


@pytest.mark.parametrize("part", [lambda t, i: t[i], lambda t, i: t[:, i]], ids=["rows", "columns"])
@pytest.mark.parametrize("passed", [False, True])
def test_a_rollback_leaves_other_elements_of_a_buffer_alone(part, passed, elsewhere):
    def step(target, sign):
        (target if passed else part(target, 0)).add_(1)
        return "up" if sign > 0 else "down"

    f, buffer = jitcore.jit(step, strict=True), torch.zeros(2, 2)
    target = part(buffer, 0) if passed else buffer
    f(target, UP), f(target, DOWN)
    with at_the_branch(lambda: elsewhere(lambda: part(buffer, 1).fill_(7))):
        f(target, UP)
    assert part(buffer, 0).tolist() == [3, 3] and part(buffer, 1).tolist() == [7, 7]


# Signals


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals go to the main thread")
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_that_the_program_catches_is_not_recorded(error, monkeypatch):
    def ring(*ignored):
        raise error

    def work(x):
        try:
            return x.sin().cos()
        except error:
            return "interrupted"

    f, x, before = jitcore.jit(work, strict=True), torch.ones(2), signal.signal(signal.SIGUSR1, ring)
    try:
        with after_the_first("sin", lambda: signal.raise_signal(signal.SIGUSR1), monkeypatch):
            assert f(x) == "interrupted"
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert all(torch.equal(f(x), work(x)) for _ in range(2))
