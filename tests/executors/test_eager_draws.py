"""Kernels that draw eager's own random numbers. Without a GPU, eager is the model in `philox_stand_in.py`."""

import threading
import warnings

import oracle
import philox_stand_in
import pytest
import torch
import torch.nn.functional as F
from graph_stand_in import Graphs
from oracle import DEVICE
from torch.utils.checkpoint import checkpoint

import jitcore
from jitcore import _torch
from jitcore.ir import philox
from jitcore.kernel import eager_draws, machines

on_the_stand_in = pytest.mark.skipif(DEVICE == "cuda", reason="it steers the stand-in")


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    kernels = philox_stand_in.Kernels()
    # Threads that other tests have left behind would keep kernels from drawing.
    leftovers = set(threading.enumerate()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda every=threading.enumerate: [*set(every()) - leftovers])
    with torch.library._scoped_library("aten", "IMPL") as library:
        if DEVICE == "cpu":
            with warnings.catch_warnings(action="ignore"):
                kernels.install(monkeypatch, library)
        yield kernels


def grid():
    machine = machines.of_device(torch.empty(0, device=DEVICE).device)
    return machine.processors * machine.threads


def offset():
    return philox.default_generator(torch.empty(0, device=DEVICE).device).get_offset()


def values(*shape, dtype=torch.float32):
    """Return values that are not zero, without drawing from the generator that is being compared."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, device=DEVICE) % 61 + 1).div(32).view(shape).to(dtype)


def drop(x, p=0.3):
    return torch.native_dropout(x, p, True)[0]  # what `F.dropout` calls on a GPU


def drawn_by_torch(f):
    return [node.op.name for node in jitcore.last_traces(f)[-1].nodes if node.op.random and "aten" in node.op.name]


def same_bits(fn, *calls, **options):
    """Assert that each call gives eager's bits, strides, gradients and offset. Return the jitted function."""
    f = jitcore.jit(fn, executors=["triton"], strict=True, **options)

    def observe(function):
        torch.manual_seed(5)
        for make in calls:
            x = make()
            out = function(x)
            gradients = torch.autograd.grad(out, x, torch.ones_like(out)) if out.requires_grad else ()
            yield [(t.detach().clone(), t.stride()) for t in (out, *gradients)], offset()

    torch.testing.assert_close([*observe(f)], [*observe(fn)], rtol=0, atol=0)
    return f


def test_the_model_gives_the_published_values_of_philox():
    assert philox_stand_in.philox4x32([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = 0xFFFFFFFF
    assert philox_stand_in.philox4x32([ones] * 4, [ones] * 2) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


WIDTHS = [
    (torch.bfloat16, 8), (torch.float16, 4), (torch.bfloat16, 2), (torch.float16, 1),
    (torch.float32, 4), (torch.float32, 2), (torch.float32, 1), (torch.float64, 2),
]  # fmt: skip


@pytest.mark.long
@pytest.mark.parametrize("is_newer", [False, True])
@pytest.mark.parametrize(("dtype", "vector"), WIDTHS, ids=str)
def test_dropout_has_eagers_mask_for_each_vector_width_within_and_beyond_a_grid(eager, dtype, vector, is_newer):
    eager.is_newer = is_newer
    for count in (vector * 25, vector * (9 * grid() // vector + 1)):
        f = same_bits(lambda x: drop(x * 2), *[lambda: values(count, dtype=dtype).requires_grad_()] * 2)
        assert not drawn_by_torch(f)


@on_the_stand_in
@pytest.mark.parametrize(("dtype", "vector"), WIDTHS[:4], ids=str)
def test_the_rules_hold_for_the_grid_of_an_h100(eager, dtype, vector):
    eager.machine, draw = machines.H100, eager_draws.Draw(True, dtype, True, vector, 8)
    rule = eager_draws.checked_rule(draw, machines.H100, torch.device("cpu"))
    assert rule.pattern[:2] == (132 * 2048, vector)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t(),
        lambda x: x[:-1, :-1].clone().t(),
        lambda x: x[:, ::2],
        lambda x: x[:1].expand(8, -1),
        *(lambda x, start=start: x.view(-1)[start : start + 4096] for start in (1, 2, 4)),
    ],
)
def test_dropout_follows_the_layout_and_alignment_of_its_operand(view):
    f = same_bits(lambda x: drop(view(x * 2)), *[lambda: values(64, 72, dtype=torch.bfloat16)] * 2)
    assert not drawn_by_torch(f)


def test_an_input_with_another_alignment_gets_eagers_mask():
    starts = (0, 0, 4, 1, 1, 0)
    f = same_bits(drop, *(lambda start=start: values(5000)[start : start + 4096] for start in starts))
    assert drawn_by_torch(f) and "another alignment" in jitcore.explain(f)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.rand_like(x) + x,
        lambda x: torch.rand(x.shape, dtype=x.dtype, device=DEVICE) * x,
        lambda x: x.new_empty(x.shape[0], 1).bernoulli_(0.8) * x,
        lambda x: F.dropout(x * 2, 0.5, inplace=True),
    ],
)
def test_fills_have_eagers_numbers(fn, dtype):
    assert not drawn_by_torch(same_bits(fn, *[lambda: values(grid() // 8, 41, dtype=dtype).t()] * 2))


def test_draws_in_kernels_take_turns_with_those_of_torch():
    def mixed(x):
        return drop(x + 1) * torch.empty_like(x).uniform_(1, 2) + drop(drop(x * 2), 0.5)

    assert len(drawn_by_torch(same_bits(mixed, *[lambda: values(40, 48)] * 3))) == 1


def test_symbolic_sizes_draw_in_the_kernel_if_they_leave_the_vector_width_alone():
    for columns, by_torch in ((64, False), (7, True)):
        calls = (lambda rows=rows: values(rows, columns).requires_grad_() for rows in (4, 6, 9, 130, 12))
        f = same_bits(lambda x: drop(x * 2), *calls)
        assert bool(drawn_by_torch(f)) == by_torch and jitcore.cache_info(f).misses == 2


@pytest.mark.parametrize("block", [lambda fn, x: fn(x), lambda fn, x: checkpoint(fn, x, use_reentrant=False)])
def test_the_backward_draws_the_mask_again(block):
    def fn(x):
        return block(lambda x: drop(x * 2) * 4, x)

    x = values(64, 64).requires_grad_()
    result = jitcore.plan(same_bits(fn, lambda: x, lambda: x), x.detach().to("meta").requires_grad_())
    assert (len(result.forward), len(result.backward), result.saved_bytes) == (1, 1, 16)


def test_a_mask_that_takes_a_call_for_each_element_is_saved():
    x = torch.empty(63, 65, device="meta", requires_grad=True)
    assert jitcore.plan(jitcore.jit(lambda x: drop(x * 2), executors=["triton"]), x).saved_bytes == x.numel()


def test_a_double_backward_and_a_failed_check_draw_the_same_numbers_again():
    def program(jit):
        f = jit(lambda x: (y := drop(x.sin())) * (y if x.sum() > 0 else 2))
        for sign in (1, 1, -1, -1, 1):
            x = (values(32, 32) * sign).requires_grad_()
            (gradient,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
            yield gradient, torch.autograd.grad(gradient.sum(), x), offset()

    oracle.check(program, "triton")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rule: rule._replace(pattern=(rule.pattern[0] * 2, *rule.pattern[1:])),
        lambda rule: rule._replace(pattern=(rule.pattern[0], 2, 4)),
        lambda rule: rule._replace(rounding=16),
    ],
    ids=["grid", "vector", "offset"],
)
def test_a_wrong_rule_hands_the_draw_to_torch(monkeypatch, spoil):
    right = eager_draws.candidates
    monkeypatch.setattr(eager_draws, "candidates", lambda *args: map(spoil, right(*args)))
    monkeypatch.setattr(eager_draws, "_checked", eager_draws._checked.__wrapped__)
    f = same_bits(lambda x: drop(x * 2), *[lambda: values(64, 64)] * 3)
    assert drawn_by_torch(f) == ["aten.native_dropout.default"]


def test_torch_draws_beside_a_thread_that_may_draw():
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait(), name="worker")

    def make():
        if next(calls) == 2:
            thread.start()
        return values(64, 64)

    calls = iter(range(8))
    try:
        f = same_bits(lambda x: drop(x * 2), *[make] * 4)
    finally:
        done.set()
        thread.join()
    assert drawn_by_torch(f) and "the thread worker may draw" in jitcore.explain(f)
    assert jitcore.cache_info(f) == (2, 2, 0)


def test_kernels_draw_beside_a_progress_bar():
    monitor = pytest.importorskip("tqdm").TMonitor(pytest.importorskip("tqdm").tqdm, 10)
    try:
        assert not drawn_by_torch(same_bits(lambda x: drop(x * 2), *[lambda: values(64, 64)] * 2))
    finally:
        monitor.exit()


@on_the_stand_in
def test_torch_draws_during_the_callers_capture(monkeypatch):
    capturing = iter([False, False, True, True] * 2)

    def make():
        now = next(capturing)
        monkeypatch.setattr(_torch, "is_capturing", lambda: now)
        return values(64, 64)

    assert "side stream" in jitcore.explain(same_bits(lambda x: drop(x * 2), *[make] * 4))


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x * torch.empty_like(x).uniform_(1, 2)])
def test_each_replay_of_a_graph_draws_eagers_next_numbers(monkeypatch, between):
    graphs, weight = Graphs(monkeypatch, DEVICE), torch.eye(32, device=DEVICE)

    def fn(x):
        return drop(between(drop(drop(x * 2) @ weight, 0.5)) @ weight, 0.75)

    f = same_bits(fn, *[lambda: values(24, 32).requires_grad_()] * 6, cuda_graphs=True)
    names = [node.op.name for node in jitcore.last_traces(f)[-1].nodes]
    assert names.count("prims.device_reserve") == 1 and sum("cuda_graph" in name for name in names) == 1
    assert graphs.replays >= 6


def test_layers_that_draw_in_a_graph_share_one_kernel(monkeypatch):
    graphs, weight = Graphs(monkeypatch, DEVICE), torch.eye(32, device=DEVICE)

    def fn(x):
        for _ in range(4):
            x = drop((x @ weight) * 2)
        return x

    makers = [lambda rows=rows: values(rows, 32) for rows in (24, 40, 40, 40, 40, 56, 56, 56, 56)]
    f = same_bits(fn, *makers, cuda_graphs=True)
    sources = [*jitcore.last_traces(f)[-1].kernels.values()]
    assert len(sources) == 4 and len(set(sources)) == 1 and graphs.replays
