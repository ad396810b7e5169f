"""Linked code with Triton's real compiler, loader and launcher, on the stub driver."""

import contextlib
import sys
import warnings
from collections import Counter
from unittest import mock

import oracle
import pytest
import torch
from processes import in_a_process

import jitcore
from jitcore.executors.common import first_launch
from jitcore.executors.launcher import Launcher
from jitcore.executors.triton import tuning


def stub():
    import stub_driver

    torch.set_num_threads(1)
    warnings.simplefilter("error", jitcore.KernelWarning)
    return stub_driver.install()


def jit(fn, **options):
    return jitcore.jit(fn, executors=["triton"], strict=True, **options)


@contextlib.contextmanager
def counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def train(name):
    from benchmarks.hf_models import MODELS

    driver, steps = stub(), []

    def program(jit):
        model, make_kwargs = MODELS[name]()
        f, optimizer = jit(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            kwargs = make_kwargs(2, 8) | {"input_ids": torch.randint(3, 100, (2, 8))}
            optimizer.zero_grad()
            driver.launches.clear()
            with counting(Launcher, "_launch") as indirect:
                (loss := f(**kwargs).loss).backward()
            steps.append((len(driver.launches), indirect.call_count))
            optimizer.step()
            yield loss, [parameter.grad for parameter in model.parameters()]

    (f,) = oracle.check(program, "triton")
    kernels = sum(map(len, oracle.kernels(f)))
    assert kernels > 20 and steps[-2:] == [(kernels, 0)] * 2, steps


def agree(f, *args):
    """Compare one call with eager, and return whether all its launches were direct."""
    with counting(Launcher, "_launch") as indirect:
        got = f(*args)
    torch.testing.assert_close(got, f.__wrapped__(*args), check_stride=True)
    return not indirect.called


def warm(fn, *args, **options):
    f = jit(fn, **options)
    assert [agree(f, *args) for _ in range(3)][1:] == [False, True]
    return f


def each_alignment_has_a_binary_that_is_checked(driver):
    memory = torch.randn(300)
    f = warm(lambda x: x.sin() + 1, memory[:256])
    with counting(first_launch, "check") as check:
        assert [agree(f, memory[n : n + 256]) for n in (1, 4, 3, 0)] == [False, True, False, True]
    assert check.call_count == 1
    # An input that was not aligned when it was recorded does not keep the aligned ones from their own binary.
    f = warm(lambda x: x.sin() + 1, memory[1:257])
    assert not agree(f, memory[:256]) and (0,) in driver.launches[-1].kernel.src.attrs


def sizes_and_floats_are_passed_directly(driver):
    f = jit(lambda x, a, b: (x * b).softmax(-1) * a)
    for size in (16, 32):
        agree(f, torch.randn(3, size), size / 7, size / 9)
    with counting(first_launch, "check") as check:
        calls = [(48, 0.5), (64, 0.0), (48, -0.0), (33, 2.0), (35, 3.0), (200, 1.5), (201, 2.5), (48, 7.0)]
        direct = [agree(f, torch.randn(3, size), a, size / 11) for size, a in calls]
    assert direct == [False, True, True, False, True, False, True, True] and check.call_count == 3
    assert f(torch.randn(3, 48), -0.0, 0.3).signbit().all() and jitcore.cache_info(f).misses == 2


def a_refused_launch_goes_to_the_next_executor(driver):
    f, total = jit(lambda x, total: total.add_(x @ x).cos()), torch.zeros(4, 4)
    expected, refusals = torch.zeros(4, 4), iter([False] * 3 + [True, False, True, True])
    driver.refuses = lambda launch: next(refusals)
    with pytest.warns(jitcore.KernelWarning, match="so torch runs it.*the stub driver refused") as caught:
        for _ in range(7):
            x = torch.randn(4, 4)
            torch.testing.assert_close((f(x, total), total), (f.__wrapped__(x, expected), expected))
    driver.refuses = lambda launch: False
    assert sum(each.category is jitcore.KernelWarning for each in caught) == 1  # Triton warns of its own in Python 3.14
    assert next(refusals, None) is None and jitcore.cache_info(f) == (6, 1, 0)


def launches_follow_the_stream_and_the_device(driver):
    f = warm(lambda x: x.sin() + 1, x := torch.randn(256))
    for driver.stream, driver.device in ((7, None), (8, 1), (7, 1), (0, None)):
        current = driver.device
        assert agree(f, x) and driver.launches[-1][1:3] == (driver.stream, None) and driver.device == current


def profilers_see_each_launch(driver):
    import triton

    f, names = warm(lambda x: x.sin() + 1, x := torch.randn(256)), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert agree(f, x)
    assert Counter(event.name for event in profile.events())["fused_sin_add"] == 1
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda metadata: names.append(metadata.get()["name"]))
    agree(f, x)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert agree(f, x) and names == ["fused_sin_add"]


def a_launch_takes_no_python_frame(driver):
    def frames(length):
        def chain(x):
            for _ in range(length):
                x = (x @ x).tanh()
            return x

        f, x, called = warm(chain, torch.randn(4, 4)), torch.randn(4, 4), []
        # The stub's own Python stands for the device and its allocator.
        sys.setprofile(lambda frame, event, _: event == "call" and called.append((frame.f_code, frame.f_back.f_code)))
        f(x)
        sys.setprofile(None)
        return sum(
            "<jitcore chain" in caller.co_filename and "stub_" not in code.co_filename for code, caller in called
        )

    assert frames(8) == frames(16) > 0


def the_tuned_schedule_is_checked_and_linked(driver):
    times = iter([2.0, 2.0, 2.0, 2.0, 2.0, 1.0])
    with (
        mock.patch.object(tuning, "_TUNE_ABOVE", 0),
        mock.patch.object(tuning, "_time", lambda run, restore: (restore(), run(), next(times))[2]),
        counting(first_launch, "check") as check,
    ):
        f = warm(lambda x: x.exp() - 1, x := torch.randn(512))
    first, chosen = (call.args[0].loaded.kernel for call in check.call_args_list)
    assert agree(f, x) and driver.launches[-1].kernel is chosen is not first


def seeds_are_passed_by_value(driver):
    f, x = jit(lambda x: torch.rand_like(x) + x, fast_random=True), torch.zeros(64)
    draws = [(torch.manual_seed(seed), f(x))[1] for seed in (0, 1, 2, 1)]
    assert torch.equal(draws[1], draws[3]) and not torch.equal(draws[1], draws[2])


def launch_in_every_way():
    driver = stub()
    each_alignment_has_a_binary_that_is_checked(driver)
    sizes_and_floats_are_passed_directly(driver)
    a_refused_launch_goes_to_the_next_executor(driver)
    launches_follow_the_stream_and_the_device(driver)
    profilers_see_each_launch(driver)
    the_tuned_schedule_is_checked_and_linked(driver)
    seeds_are_passed_by_value(driver)
    a_launch_takes_no_python_frame(driver)


# With a GPU, the other tests take this path with the real driver, which would be in the stub's way.
pytestmark = pytest.mark.skipif(oracle.DEVICE == "cuda", reason="the real driver is loaded")


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_model_trains_on_the_arguments_that_the_driver_receives(name):
    pytest.importorskip("transformers")
    in_a_process(__name__, f"train({name!r})")


@pytest.mark.long
def test_direct_launches():
    in_a_process(__name__, "launch_in_every_way()")
