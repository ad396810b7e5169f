"""Tests that the pruned prologue gives what the plain one gives, keeps nothing alive, and is safe among threads."""

import functools
import gc
import inspect
import random
import re
import sys
import threading
import weakref
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_mutations import World
from torch import nn

import jitcore
from jitcore._torch.guards import dict_version
from jitcore.frontend.guards import aliasing, prologue, versions
from jitcore.frontend.guards.variables import Line, compact_locals

# Where versions cannot be trusted, the plain prologue serves every call. These tests then hold it to the same results.
PRUNES = versions.are_reliable()


class Spy:
    """A wrapper around an entry's prologues that counts the runs of the plain one and the dicts found changed."""

    def __init__(self, jitted):
        cache = jitted._jitcore_cache if isinstance(jitted, nn.Module) else jitted._cache
        self.quick = cache.entries[0].prologue
        self.plain, self.plain_runs, self.changed_dicts = self.quick.plain, 0, 0
        self.quick.plain = self._run_plain
        assert (self.quick._state is not None) == PRUNES
        if PRUNES:
            pruned, baseline = self.quick._state
            self._pruned = pruned.function
            self.quick._state = pruned._replace(function=self._run_pruned), baseline

    def _run_plain(self, *call):
        self.plain_runs += PRUNES
        return self.plain(*call)

    def _run_pruned(self, *call):
        found = self._pruned(*call)
        self.changed_dicts = len(call[-1])
        return found


def warmed_up(fn, *args):
    """Return `fn` jitted, after enough calls that its prologue has been pruned."""
    f = jitcore.jit(fn, executors=["torch"], strict=True)
    for _ in range(prologue.PLAIN_HITS + 2):
        f(*args)
    return f


def outcome(run, *call):
    """Return what a prologue does in a comparable form: the ids of its results, a guard's number, or an error type."""
    try:
        found = run(*call)
    except Exception as error:
        return type(error)
    return [list(map(id, part)) for part in found] if type(found) is tuple else found


def failing_guards(plain, call):
    """Return the numbers of all the guards that fail or cannot be tested, by running the prologue line by line."""
    scope, failing = plain.__globals__ | dict(zip(("fn", "args", "kwargs"), call)), set()
    for code, number in compiled_lines(plain):
        try:
            if eval(code, scope):
                failing.add(number)
        except Exception:
            failing.add(number)
    return failing


@functools.cache
def compiled_lines(plain):
    """Return the code of each line of a plain prologue, with its guard's number, or with None if it is a read."""
    lines = [line.strip() for line in inspect.getsourcelines(plain)[0][1:-1]]
    guards = [re.match(r"if (.*): return miss\((\d+)\)", line) for line in lines]
    return [
        (compile(guard[1], "", "eval"), int(guard[2])) if guard else (compile(line, "", "exec"), None)
        for line, guard in zip(lines, guards)
    ]


def layers(count=3):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(count)))


def test_versions_are_trusted_except_on_a_python_that_is_known_to_hide_writes():
    assert PRUNES or sys.version_info[:2] == (3, 13) or not sys._is_gil_enabled()


def test_only_a_dict_has_a_version():
    for other in (None, [], nn.ParameterDict(), vars(nn.Module)):
        with pytest.raises((TypeError, SystemError, RuntimeError)):
            dict_version(other)


@pytest.mark.parametrize("seed", range(3))
def test_the_pruned_prologue_agrees_with_the_plain_one_under_random_changes(seed, monkeypatch):
    monkeypatch.setattr(prologue, "RENEWAL_HITS", (1, 3, 32)[seed % 3])
    rng, world, undo, seen = random.Random(seed), World(), [], Counter()
    spy = Spy(warmed_up(world.step, *world.args))
    for step in range(1500):
        # A change that causes a miss is soon taken back, while harmless changes pile up.
        if undo and rng.random() < (0.85 if seen["misses in a row"] else 0.3):
            undo.pop()()
        elif rng.random() < 0.8:
            undo.append(world.mutate(rng))
        call = world.step, tuple(world.args), {}
        world.trapped.clear()
        expected, allowed, runs = outcome(spy.plain, *call), set(world.trapped), spy.plain_runs
        found, hit = outcome(spy.quick, *call), type(expected) is list
        assert world.trapped == allowed, f"step {step}"
        if found != expected:  # the two may differ only in which of several failing guards they name
            assert type(found) is int and not hit and found in failing_guards(spy.plain, call), f"step {step}"
        seen["misses in a row"] = 0 if hit else seen["misses in a row"] + 1
        seen["hits" if hit else "misses"] += 1
        if hit:
            assert spy.plain_runs == runs, f"step {step}"
            seen["hits with changes" if spy.changed_dicts else "hits by versions alone"] += 1
    while undo:
        undo.pop()()
    call = world.step, tuple(world.args), {}
    assert type(spy.quick(*call)) is tuple
    world.own.Block.__bases__ = (world.own.OtherBase,)  # last, since no class gets its old `__mro__` back
    assert spy.quick(*call) == spy.plain(*call) >= 0
    assert min(seen["hits"], seen["misses"]) > 200, seen
    assert not PRUNES or seed % 3 == 2 or min(seen["hits with changes"], seen["hits by versions alone"]) > 50, seen


@pytest.mark.parametrize("seed", range(2))
def test_stepping_through_a_prologue_gives_what_the_plain_one_gives(seed):
    rng, world, undo, seen = random.Random(seed), World(), [], Counter()
    f = jitcore.jit(world.step, executors=["torch"], strict=True)
    f(*world.args)
    quick = f._cache.entries[0].prologue
    for step in range(400):
        undo.append(world.mutate(rng))
        call = world.step, tuple(world.args), {}
        world.trapped.clear()
        expected, trapped = outcome(quick.plain, *call), set(world.trapped)
        world.trapped.clear()
        assert outcome(quick._stepped, *call) == expected and world.trapped == trapped, f"step {step}"
        seen[type(expected) is list] += 1
        if type(expected) is not list:
            undo.pop()()
    while undo:
        undo.pop()()
    assert min(seen[True], seen[False]) > 50, seen


def test_the_plain_prologue_is_compiled_only_for_an_entry_that_is_not_pruned_in_time():
    model, x = layers(), torch.randn(4)
    compiled = "plain" in vars(warmed_up(model, x)._jitcore_cache.entries[0].prologue)
    assert compiled == (not PRUNES)
    f = jitcore.jit(model, executors=["torch"], strict=True)
    f(x)
    quick = f._jitcore_cache.entries[0].prologue
    misses = {quick(model, (x.double(),), {}) for _ in range(prologue.STEPPED_CALLS + 1)}
    assert "plain" in vars(quick) and misses == {quick.plain(model, (x.double(),), {})}


def test_an_attribute_write_that_cpython_has_specialized_is_noticed():
    class Config:
        def __init__(self):
            self.scale = 1.0

    def set_scale(config, value):
        config.scale = value

    model, config, x = layers(), Config(), torch.randn(4)
    for _ in range(100):
        set_scale(Config(), 1.0), set_scale(config, 1.0)
    f = warmed_up(lambda x: model(x) * 0 + config.scale, x)
    entry = f._cache.entries[0]
    for step in range(200):
        set_scale(config, 1.0 + step % 2)
        assert (type(entry.prologue(f._fn, (x,), {})) is tuple) == (step % 2 == 0)


@pytest.mark.parametrize("make", [dict, defaultdict])
def test_empty_dicts_that_are_filled_at_once_or_become_one_are_noticed(make):
    def run(x, first, second):
        return model(x) + first.get("a", 0) + second.get("a", 0)

    model, x, first, second = layers(), torch.randn(4), make(), make()
    quick = Spy(warmed_up(run, x, first, second)).quick
    first.update({"a": 1})  # CPython copies the whole table, and reports that as an event of its own
    assert type(quick(run, (x, first, second), {})) is int
    first.clear()
    assert type(quick(run, (x, first, second), {})) is tuple
    assert type(quick(run, (x, first, first), {})) is int


def test_a_dict_that_is_replaced_by_a_subclass_is_noticed():
    model, x, run = layers(), torch.randn(4), lambda batch: model(batch["x"])
    quick = Spy(warmed_up(run, {"x": x})).quick
    assert type(quick(run, (defaultdict(None, x=x),), {})) is int


def test_a_dict_that_changes_in_each_call_costs_only_its_own_guards():
    model, x = layers(), torch.randn(4)
    f = warmed_up(lambda batch: model(batch["x"]), {"x": x})
    spy = Spy(f)
    for step in range(3 * prologue.RENEWAL_HITS):
        model[1].calls = step
        torch.testing.assert_close(f({"x": x}), model(x))
        assert spy.changed_dicts == 2 * PRUNES
    assert spy.plain_runs == 0 and jitcore.cache_info(f).misses == 1


def test_a_change_that_passes_the_guards_is_soon_part_of_the_baseline():
    model, x = layers(), torch.randn(4)
    f = warmed_up(model, x)
    spy = Spy(f)
    model[0], model[2][0].weight = layers()[0], nn.Parameter(torch.randn(4, 4))
    model.eval().train()
    for _ in range(prologue.RENEWAL_HITS + 1):
        torch.testing.assert_close(f(x), model(x))
    assert spy.changed_dicts == spy.plain_runs == 0 and jitcore.cache_info(f).misses == 1


def test_the_usual_misses_do_not_run_the_plain_prologue():
    model = layers()
    f = warmed_up(model, torch.randn(4))
    spy, call = Spy(f), (model, (torch.randn(5, 4),), {})
    assert spy.quick(*call) == spy.plain(*call)
    call = model, (torch.randn(4),), {}
    model[1].register_forward_hook(print)
    assert spy.quick(*call) == spy.plain(*call) and spy.plain_runs == 0


def test_explain_names_the_guard_and_the_present_value():
    model, x = layers(), torch.randn(4)
    f = warmed_up(model, x)
    model[1][1].inplace = True
    model[2].register_forward_hook(lambda *args: None)
    f(x)
    assert "1.1.inplace is False; now it is True" in str(jitcore.explain(f))


def test_the_baseline_keeps_nothing_alive():
    gc.collect()
    gc.disable()
    try:
        model, x = layers(), torch.randn(4)
        f = warmed_up(lambda model, x: model(x), model, x)
        hook = lambda *args: None  # noqa: E731
        model[0].register_forward_hook(hook)
        held = [x, hook, model[0]._forward_hooks, *model.modules(), *model.parameters()]
        references = list(map(weakref.ref, held))
        del model, x, hook, held
        assert not any(reference() is not None for reference in references) and jitcore.cache_info(f).hits
    finally:
        gc.enable()


def test_new_objects_at_the_addresses_of_dead_ones_are_guarded(monkeypatch):
    monkeypatch.setattr(prologue, "RENEWAL_HITS", 1)
    x, run = torch.randn(4), lambda model, x: model(x)
    spy = Spy(warmed_up(run, layers(), x))
    for step in range(60):
        model = layers()
        if step % 3 == 1:
            model[1][1].inplace = True
        elif step % 3 == 2:
            model[2][0].bias = model[0][0].bias
        assert (type(spy.quick(run, (model, x), {})) is tuple) == (step % 3 == 0)
        del model


def test_threads_with_their_own_models_share_one_entry(monkeypatch):
    monkeypatch.setattr(prologue, "RENEWAL_HITS", 2)
    x, run, barrier = torch.randn(4), lambda model, x: model(x), threading.Barrier(4)
    f = jitcore.jit(run, executors=["torch"], strict=True)
    f(layers(), x)  # so that the threads also race to prune
    guards = f._cache.entries[0].prologue

    def work(model):
        barrier.wait()
        for step in range(150):
            torch.testing.assert_close(f(model, x), model(x))
            handle = model[step % 3].register_forward_hook(print)
            assert type(guards(run, (model, x), {})) is int
            handle.remove()
            bias, model[0][0].bias = model[0][0].bias, model[1][0].bias
            assert type(guards(run, (model, x), {})) is int
            model[0][0].bias = bias

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [layers() for _ in range(4)]))
    finally:
        sys.setswitchinterval(interval)
    assert jitcore.cache_info(f).misses == 1


def test_without_reliable_versions_the_plain_prologue_serves(monkeypatch):
    monkeypatch.setattr(versions, "dict_version", len)
    monkeypatch.setattr(versions, "are_reliable", versions.are_reliable.__wrapped__)
    model, x = layers(), torch.randn(4)
    f = warmed_up(model, x)
    torch.testing.assert_close(f(x), model(x))
    assert f._jitcore_cache.entries[0].prologue._state is None and jitcore.cache_info(f).misses == 1


def test_renaming_leaves_literals_attributes_and_keywords_alone():
    lines = [Line(f"{name} = d.{name}", name) for name in ("b", "unused", "key")]
    lines += [
        Line("""if b != (b'b', "b'", 'b\\'b'): return"""),
        Line("c = d.b", "c"),
        Line("f(key=key)", verbatim=True),
    ]
    assert compact_locals([*lines, Line("return c")]) == [
        "_0 = d.b",
        "key = d.key",
        """if _0 != (b'b', "b'", 'b\\'b'): return""",
        "_0 = d.b",
        "f(key=key)",
        "return _0",
    ]


def test_addresses_that_were_disjoint_hide_no_later_overlap():
    memory, search = torch.zeros(12), aliasing.SharingOfElements((16, 16)).search
    for start in (4, 4, 3, 3, 4, 0, 8, 4):
        assert bool(search((memory[:4], memory[start : start + 4]), (0,))) == (start < 4)


def test_the_short_cut_for_overlaps_agrees_with_the_full_search():
    rng, memory = random.Random(0), bytearray(64)
    for _ in range(300):
        spans = [(4 * rng.randrange(13), rng.randrange(1, 4)) for _ in range(3)]
        tensors = [torch.frombuffer(memory, dtype=torch.float32, offset=start, count=count) for start, count in spans]
        tensors += [rng.choice([torch.empty(0), torch.empty(2), tensors[0][1:]]) for _ in range(2)]
        written = rng.sample(range(5), 2)
        assert aliasing.sharing_in_memory(tensors, written) == aliasing.sharing(tensors, written)
