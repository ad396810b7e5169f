"""The check of a kernel's first launch, and the tuner that follows it."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F
from custom_executors import Regions, claiming, softmax
from oracle import DEVICE
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jitcore import KernelWarning, jit, last_traces
from jitcore.executors import launcher
from jitcore.executors.common import first_launch, tiles
from jitcore.executors.cpp import operations
from jitcore.executors.custom.claimed import Claimed
from jitcore.executors.triton import tuning, variant


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(launcher, "_CHECKED", set())


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.setattr(first_launch, "check", spy := mock.Mock(side_effect=first_launch.check))
    return spy


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(first_launch, "WHOLE_UP_TO", 0)
    monkeypatch.setattr(tiles, "ELEMENTS_IN_FLIGHT", 1 << 10)
    monkeypatch.setattr(first_launch, "_compare_whole", None)


class Memory(TorchDispatchMode):
    """Follows the bytes that ops allocate."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        given |= {arg for arg in args if isinstance(arg, torch.UntypedStorage)}
        result = func(*args, **kwargs or {})
        for storage in {t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)} - given:
            self.live[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


LARGE = {
    "elements": lambda x, ids: F.gelu(x * 2 + 1),
    "rows": lambda x, ids: x.softmax(-1),
    "columns": lambda x, ids: (x - x.mean(0)).t().sin().reshape(-1),
    "lookups": lambda x, ids: F.cross_entropy(x, ids),
    "in place": lambda x, ids: x[:, 1:].mul_(0.5).sin_().sum(1),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_check_needs_little_memory_besides_one_copy_of_what_is_stored(name, monkeypatch):
    memory, check = Memory(), first_launch.check
    monkeypatch.setattr(first_launch, "check", lambda *args: in_mode(memory, check, args))
    monkeypatch.setattr(tiles, "ELEMENTS_IN_FLIGHT", 1 << 18)
    f, x, ids = jit(LARGE[name], executors=["cpp"], strict=True), torch.randn(1024, 2048), torch.randint(99, (1024,))
    f(x, ids), f(x, ids)
    assert 0 < memory.peak < (0.3 if name == "lookups" else 1.3) * x.nbytes


def in_mode(mode, fn, args):
    with mode:
        fn(*args)


def everything(x, cache, ids):
    cache[1:4, ::2].copy_(x[:3, :20] * 2)
    cache[2].add_(1)
    padded = F.pad(torch.cat([x.exp().t().reshape(-1, 30), x.t()]), (1, 2), value=0.5)
    picked = (x * 3)[ids] + torch.arange(40) + x.log_softmax(1).gather(1, ids[:, None])
    return padded - padded.amax(0), picked, cache.sum(1), x.argmax(1), F.dropout(x, 0.5).sum() * 0


def test_tiles_agree_with_kernels_on_views_writes_lookups_and_draws(small_tiles, checks):
    f = jit(everything, executors=["cpp"], strict=True, fast_random=True)
    for _ in range(2):
        x, cache, ids = torch.randn(30, 40), torch.randn(6, 40), torch.randint(-30, 30, (30,)).abs() % 30
        torch.testing.assert_close((f(x, ours := cache.clone(), ids), ours), (everything(x, cache, ids), cache))
    assert checks.called  # and a KernelWarning would have been an error


@pytest.mark.parametrize("position", [0, 617, -1])
def test_tiles_find_one_wrong_element(small_tiles, position):
    def damage(result, inputs):
        result.view(-1)[position] *= 1.01
        return result

    f, x = jit(lambda x: x.softmax(0) * 2, executors=[Regions(damage)], strict=True), torch.randn(30, 41)
    with pytest.warns(KernelWarning, match="1 elements differ"):
        torch.testing.assert_close([f(x), f(x)][1], x.softmax(0) * 2)


def test_a_chain_deeper_than_the_stack_is_evaluated_in_tiles(small_tiles, monkeypatch):
    def chain(x):
        for _ in range(sys.getrecursionlimit() // 2):
            x = x.neg() + 1
        return x

    f = jit(chain, executors=["cpp"], strict=True)
    assert torch.equal([f(x := torch.arange(3.0)), f(x)][1], chain(x))


@pytest.mark.parametrize("wrong", [False, True])
def test_without_memory_on_the_device_the_check_moves_to_the_host(wrong, monkeypatch):
    def update(x, total):
        return total.add_((x @ x) * 3).sin() + (x @ x.t())

    monkeypatch.setattr(first_launch, "scratch", mock.Mock(side_effect=torch.OutOfMemoryError))
    if wrong:
        monkeypatch.setitem(operations._TABLES["float"], "mul", "{0} * {1} * 1.001f")
    f, total, expected = jit(update, executors=["cpp"], strict=True), torch.zeros(6, 6), torch.zeros(6, 6)
    with pytest.warns(KernelWarning, match="elements differ") if wrong else mock.patch.dict({}):
        for _ in range(3):
            x = torch.randn(6, 6)
            torch.testing.assert_close((f(x, total), total), (update(x, expected), expected))
    assert any(getattr(node.op.description, "reuse", None) for node in last_traces(f)[-1].nodes)


def test_a_claimed_op_waits_for_the_memory_to_be_compared(monkeypatch):
    executor = claiming(torch.softmax, softmax)
    f, x = jit(lambda x: torch.softmax(x, 0), executors=[executor], strict=True), torch.randn(4)
    with monkeypatch.context() as patch:
        patch.setattr(Claimed, "_verify", mock.Mock(side_effect=torch.OutOfMemoryError))
        torch.testing.assert_close([f(x), f(x)], [x.softmax(0)] * 2)
    assert not executor.calls and torch.allclose(f(x), x.softmax(0)) and executor.calls["run"] == 2


@pytest.mark.parametrize("executor", ["triton", "cpp"])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_equal_kernels_in_repeated_layers_are_checked_once(executor, one_by_one, checks):
    device = "cpu" if executor == "cpp" else DEVICE
    blocks = [nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()).to(device) for _ in range(5)]
    options = {"executors": [executor], "strict": True}
    f = nn.Sequential(*(jit(b, **options) for b in blocks)) if one_by_one else jit(nn.Sequential(*blocks), **options)
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(f(x := torch.randn(17, 6, device=device)), nn.Sequential(*blocks)(x))
    assert checks.call_count <= 2 and checks.called  # the first layer's kernel may not reuse what the others do


def test_kernels_that_differ_in_a_constant_or_in_aliasing_are_not_taken_for_equal():
    def fn(x):
        a, b, c, d = (x @ (x + n) for n in range(4))
        return (a * 0.0) @ x, (b * -0.0).signbit(), (c * 0.0).signbit(), (c + d) @ x, (d + d) @ x

    oracle.check(oracle.calling(fn, lambda: (torch.rand(4, 4),)), "cpp")


def test_threads_that_make_a_first_launch_together_leave_the_inputs_alone(monkeypatch):
    def plain(x, w):
        return ((x @ w) * 1.25).sin()

    def slow_check(*args):
        arrivals.append(None)
        if len(arrivals) > 1:  # the first thread's check ends while this one is under way
            first_is_done.wait(1)
        check(*args)

    def call():
        start.wait()
        result = f(x, w)
        first_is_done.set()
        return result

    check, arrivals, first_is_done, start = first_launch.check, [], threading.Event(), threading.Barrier(4)
    monkeypatch.setattr(first_launch, "check", slow_check)
    f, x, w = jit(plain, executors=["cpp"], strict=True), torch.randn(4, 8), torch.randn(8, 8)
    f(x, w)
    with ThreadPoolExecutor(4) as pool:
        results = [future.result() for future in [pool.submit(call) for _ in range(4)]]
    torch.testing.assert_close(results, [plain(x, w)] * 4)
    assert len(arrivals) == 1


def tuned(monkeypatch, tmp_path, time):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "is_worthwhile", lambda _: True)
    monkeypatch.setattr(tuning, "_time", time)
    f, counts = (
        jit(lambda counts: counts.add_(1) * 2, executors=["triton"], strict=True),
        torch.zeros(1500, device=DEVICE),
    )
    assert [f(counts)[-1] for _ in range(3)] == [2, 4, 6]


def test_each_timed_run_starts_from_the_callers_values(monkeypatch, tmp_path):
    seen, launch = [], variant.Binary.launch

    def watched(self, programs, pointers, numbers):
        seen.append(int(pointers[0][0]))
        launch(self, programs, pointers, numbers)

    monkeypatch.setattr(variant.Binary, "launch", watched)
    tuned(monkeypatch, tmp_path, lambda run, restore: len([(restore(), run()) for _ in range(3)]))
    assert seen[:20] == [1] * 20


def test_without_memory_to_time_it_a_kernel_keeps_its_schedule(monkeypatch, tmp_path):
    tuned(monkeypatch, tmp_path, time := mock.Mock(side_effect=torch.OutOfMemoryError))
    assert time.call_count == 1 and not (tmp_path / "tuning").exists()
