"""Every kind of schedule, with several programs and ragged edges."""

import itertools
import math
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F
from kernel_cases import fused, randn
from oracle import DEVICE

from jitcore import cache_info, jit, last_backward_traces, plan
from jitcore.executors.triton import operations, traversal, tuning, variant
from jitcore.passes import reuse_buffers


def steps_of(fn, make_args):
    (f,) = oracle.check(oracle.calling(fn, make_args, calls=2), "triton")
    return plan(f, *make_args())


def test_elementwise():
    (step,) = fused(lambda x, y: (x * y).tanh(), lambda: (randn(37, 41), randn(41)))
    assert step.programs > 1 and "x_mask" in step.source


def test_tiles_for_a_transposed_operand():
    (step,) = fused(lambda a, b: a * b.t(), lambda: (randn(70, 150), randn(150, 70)))
    assert step.programs == 6 and "x_mask & " in step.source.replace("r_mask & x_mask", "x_mask & ")


def test_rows_in_registers():
    (step,) = fused(lambda x: x.softmax(-1), lambda: (randn(11, 100),))
    assert step.programs > 1 and "for " not in step.source and not step.bytes_reread


def test_long_rows_take_an_online_softmax():
    def arguments():
        x = randn(6, 9001) * 30
        x[0], x[1, :8000], x[2, 5], x[3, 9000] = -math.inf, -math.inf, math.inf, math.nan
        return (x,)

    (step,) = fused(lambda x: x.log_softmax(-1), arguments)
    assert step.programs == 6 and step.source.count("for ") == 2 and step.bytes_reread == step.bytes_read


def test_an_online_softmax_in_float64_and_along_columns():
    def arguments():
        x = randn(300, 40, dtype=torch.float64) * 30
        x[:, 0], x[:290, 1], x[5, 2], x[299, 3], x[:, 4] = -math.inf, -math.inf, math.inf, math.nan, -1.7e308
        return (x,)

    (step,) = fused(lambda x: x.softmax(0), arguments)
    assert "peak" in step.source


@pytest.mark.parametrize("in_place", [False, True])
def test_a_store_that_needs_no_sum_shares_the_pass_of_the_sums(in_place):
    def body(x):
        y = x.sin_() if in_place else x.sin()
        return y, y.sum(1)

    (step,) = fused(body, lambda: (randn(3, 9001),))
    assert step.source.count("for ") == 1 and not step.bytes_reread


def test_a_store_waits_for_the_loads_of_what_it_overwrites():
    def body(x, y):
        total = (x * y).sum(1) + x[:, 0]
        x.copy_(y)
        return total

    fused(body, lambda: (randn(3, 9001), randn(3, 9001)))


@pytest.mark.parametrize("elsewhere", [0.0, 0.25, math.inf])
def test_a_sum_of_a_one_hot_row_takes_no_pass(elsewhere):
    def body(x, labels, values):
        row = torch.where(torch.arange(x.shape[1], device=DEVICE) == labels, values, elsewhere)
        return x * (row * 2).sum(1, keepdim=True)

    def arguments():
        labels = torch.tensor([[0], [9000], [9001], [-1], [2**32 + 5], [17]], device=DEVICE)
        return randn(6, 9001), labels, randn(6, 1)

    (step,) = fused(body, arguments)
    assert step.source.count("for ") == 1


@pytest.mark.parametrize("compare", [torch.eq, torch.ne, torch.lt, torch.ge])
def test_a_label_that_32_bits_do_not_hold_compares_with_positions(compare):
    def body(x, labels):
        return x.where(compare(torch.arange(x.shape[1], device=DEVICE), labels), 0).amax(1)

    labels = torch.tensor([[5], [2**32 + 5], [-(2**32) + 5], [2**63 - 1], [-(2**63)]], device=DEVICE)
    (step,) = fused(body, lambda: (randn(5, 70).abs(), labels))
    assert ".to(tl.int32)" in step.source


def test_constants_of_a_channel_are_computed_once():
    x = torch.empty(64, 256, 28, 28, device="meta").to(memory_format=torch.channels_last)
    f = jit(lambda x: F.batch_norm(x, None, None, training=True).relu(), executors=["triton"])
    last = plan(f, x).forward[-1]
    assert last.bytes_written == x.nbytes and "div" not in last.source and "rsqrt" not in last.source


@pytest.mark.parametrize(
    ("rows", "length"), [pytest.param(9, 16_385, marks=pytest.mark.long), (3, 16_390), (1, 18_439)]
)
def test_long_rows_of_odd_length_have_their_ends_in_a_block_of_their_own(rows, length):
    def body(x, bias, labels):
        return F.cross_entropy(y := x + bias, labels, reduction="none"), y.softmax(-1), y.amin(-1)

    def arguments():
        x = randn(rows, length)
        x[:, :8], x[:, -8:] = randn(rows, 8) + 9, randn(rows, 8) + 9  # an end that is missed or repeated would show
        labels = torch.arange(-4, rows - 4, device=DEVICE) % length
        return x.requires_grad_(), randn(length), labels

    assert "tl.multiple_of" in steps_of(body, arguments).forward[0].source


def test_long_rows_of_a_symbolic_length_have_such_a_block_too():
    arguments = [lambda length=length: (randn(3, length) * 3,) for length in (16_387, 16_400, 16_389, 17_001)]
    (f,) = oracle.check(oracle.calling(lambda x: x.log_softmax(-1), arguments), "triton")
    (kernel,) = oracle.kernels(f)[0].values()
    assert "tl.multiple_of" in kernel and "size0" in kernel and cache_info(f).hits == 2


def test_only_the_last_block_of_a_large_odd_tensor_has_a_mask(monkeypatch):
    monkeypatch.setattr(traversal, "_ELEMENTS_WORTH_PEELING", 1000)
    (step,) = fused(lambda x, y, z: (x.sin() + y, z.mul_(2)), lambda: (randn(37, 41), randn(41), randn(1025)))
    assert step.source.count("else:") == 2 and step.source.count("tl.store") == 2 * step.source.count("_mask = ")


def test_long_rows_take_welfords_variance():
    (step,) = fused(lambda x: torch.var_mean(x, 1), lambda: (randn(3, 9001, dtype=torch.float64) + 1e6,))
    assert step.programs == 3 and step.source.count("for ") == 1 and not step.bytes_reread


def test_a_row_stays_in_one_program_when_its_reduction_is_overwritten():
    def overwrite(x, counts):
        peak = x.amax(1)
        counts.add_(peak.fill_(2))
        return x * peak[:, None]

    fused(overwrite, lambda: (randn(5, 300), randn(5)))


def test_columns():
    (step,) = fused(lambda x: (x.amax(0), x.sum(0)), lambda: (randn(203, 70),))
    assert step.programs == 5 and "for " in step.source


@pytest.mark.parametrize("dim", [0, 1, None])
def test_few_results_are_split_across_programs(dim):
    shape = (3, 30_000) if dim else (30_000, 3)
    first, _ = fused(
        lambda x: (x.var(dim), x.amin(dim)), lambda: (randn(*shape, dtype=torch.float64) + 100,), forward=2
    )
    assert first.programs > 6 and not first.bytes_reread


@pytest.mark.parametrize(("rows", "width", "launches"), [(13, 70, 1), (2, 8201, 1), (13 * 131, 40, 2)])
def test_column_sums_share_the_pass_over_the_rows(rows, width, launches):
    def arguments():
        return [randn(*shape, requires_grad=True) for shape in ((rows, width), (width,), (width,))]

    backward = steps_of(lambda x, w, b: F.layer_norm(x, w.shape, w, b), arguments).backward
    assert len(backward) == launches and ", 0)[None, :]" in backward[0].source
    assert backward[0].bytes_read < 2.6 * rows * width * 4 and (launches == 1 or backward[0].programs > 1)


def test_independent_loops_share_a_launch():
    (step,) = fused(lambda a, b, c: (a + 1, b.sum(1), c.t() * 2), lambda: (randn(700), randn(9, 300), randn(5, 3)))
    assert step.source.count("    if ") == 3 and step.programs > 3


def test_foreach_updates_are_one_launch():
    def update(weights, grads):
        scaled = torch._foreach_mul(grads, [0.5, 2.0, 3.0])
        torch._foreach_addcmul_(weights, scaled, grads, value=-0.1)
        return torch._foreach_norm(weights)

    fused(update, lambda: [[randn(*shape) for shape in ((30, 7), (300,), ())] for _ in range(2)], forward=1)


def test_slices_cat_and_padding_stay_inside_the_kernel():
    def shuffle(x, y):
        joined = torch.cat([-x[:, 5:], y, x[:, :5].sin()], 1)
        return F.pad(joined, (2, 1, 0, 3), value=0.5) * 2

    result = steps_of(shuffle, lambda: (randn(29, 12, requires_grad=True), randn(7, 29).t()))
    assert [step.executor for step in result.forward] == ["triton"] and result.forward[0].programs > 1


LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table).tanh(),
    "index": lambda table, ids: table[ids - 4] * 2,
    "index_select": lambda table, ids: table.index_select(1, ids[0]).sum(1),
    "gather": lambda table, ids: table.exp().gather(1, ids),
    "sliced": lambda table, ids: table[ids][:, :1] + 1,
    "cross_entropy": lambda table, ids: F.cross_entropy(table, ids[0], ignore_index=2),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_stay_inside_the_kernel(name):
    fused(LOOKUPS[name], lambda: (randn(9, 50, requires_grad=True), torch.randint(9, (5, 9), device=DEVICE)))


@pytest.mark.skipif(DEVICE == "cuda", reason="as in eager, a failed assert on the device ends the process's use of it")
@pytest.mark.parametrize("bad", [99, -99])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_is_eagers_error(name, bad):
    def program(jit):
        f = jit(LOOKUPS[name])
        for last in (0, bad, 0, bad, 0):
            ids = torch.randint(9, (5, 9))
            ids[0, -1] = last
            yield oracle.raised(lambda: f(randn(9, 50), ids))

    (f,) = oracle.check(program, "triton")
    assert cache_info(f) == (2, 1, 0)


def test_broadcast_cotangents_are_read_in_place():
    f = jit(lambda x: x.sin(), executors=["triton"], strict=True)
    for _ in range(2):
        f(x := randn(30, 40, requires_grad=True)).sum().backward()
    (kernel,) = oracle.kernels(f)[1].values()
    assert torch.allclose(x.grad, x.cos()) and "tl.load(in1)" in kernel.replace("in0)", "in1)")


def test_a_result_takes_the_buffer_of_a_temporary_that_dies(monkeypatch):
    shared, run = [], variant.Binary._run

    def watched(self, inputs, reuse):
        outputs = run(self, inputs, reuse=reuse)
        shared.append(any(out is tensor for out in outputs for tensor in inputs))
        return outputs

    monkeypatch.setattr(variant.Binary, "_run", watched)
    for fn, reuses in (
        (lambda x: (x @ x).softmax(-1), True),
        (lambda x: (y := x @ x) + y.t(), False),
        (lambda x: ((y := x @ x).sin(), y), False),
        (lambda x: x.sin(), False),
    ):
        oracle.check(oracle.calling(fn, lambda: (randn(40, 40),)), "triton")
        assert shared[-1] == reuses


def dropped(x):
    return F.dropout(x * 2, 0.25).sin()


@pytest.mark.long
def test_fast_random_redraws_the_mask_in_the_backward():
    f, masks = jit(dropped, executors=["triton"], strict=True, fast_random=True), []
    for seed in (0, 1, 2, 1):
        torch.manual_seed(seed)
        x = (torch.rand(50, 401, device=DEVICE) / 2 + 0.1).requires_grad_()
        (out := f(x)).sum().backward()
        masks.append(kept := out != 0)
        assert abs(kept.float().mean() - 0.75) < 0.02
        torch.testing.assert_close((out, x.grad), ((x * kept / 0.375).sin(), (x / 0.375).cos() * kept / 0.375))
    assert torch.equal(masks[1], masks[3]) and abs((masks[1] == masks[2]).float().mean() - 0.625) < 0.02
    result = plan(f, x)
    assert (len(result.forward), len(result.backward)) == (1, 1) and result.saved_bytes <= x.nbytes + 8


def test_torch_redraws_what_a_kernel_drew(monkeypatch):
    f = jit(dropped, executors=["triton"], strict=True, fast_random=True)
    x = torch.full((300,), 0.25, device=DEVICE, requires_grad=True)
    out = [f(x), f(x)][1]
    monkeypatch.setitem(operations._FLOAT32, "cos", "(")
    with pytest.warns(oracle.jitcore.KernelWarning):
        out.sum().backward()
    assert torch.equal(x.grad != 0, out != 0)


def test_fast_random_refuses_a_backward_that_would_draw_other_numbers():
    f = jit(dropped, executors=["triton"], strict=True, fast_random=True)
    x = randn(8, requires_grad=True)
    with pytest.raises(RuntimeError, match="fast_random"):
        torch.autograd.grad([f(x), f(x)][1].sum(), x, create_graph=True)


def test_tuning_picks_the_fastest_and_remembers_it(monkeypatch, tmp_path):
    timed = []

    def time(run, restore):
        restore()
        timed.append(run())
        return 1.0 if len(timed) == 3 else 2.0

    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "is_worthwhile", lambda _: True)
    monkeypatch.setattr(tuning, "_time", time)
    sources = []
    for _ in range(2):
        (f,) = oracle.check(oracle.calling(lambda x: x.add_(1) * 2, lambda: (randn(1500),)), "triton")
        sources += oracle.kernels(f)[0].values()
    assert len(timed) == 6 and sources[0] == sources[1] != plan(f, randn(1500)).forward[0].source


def test_tuning_passes_over_a_schedule_that_the_gpu_has_no_room_for(monkeypatch, tmp_path):
    from triton import OutOfResources

    times = itertools.count()

    def time(run, restore):
        if (position := next(times)) == 1:
            raise OutOfResources(160 << 10, 99 << 10, "shared memory")
        return 1.0 if position == 2 else 2.0

    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "is_worthwhile", lambda _: True)
    monkeypatch.setattr(tuning, "_time", time)
    oracle.check(oracle.calling(lambda x: x.cos() * 3, lambda: (randn(1500),)), "triton")
    assert [note.read_text() for note in (tmp_path / "tuning").iterdir()] == ["2"]


def test_a_damaged_or_unwritable_tuning_cache_only_costs_time(monkeypatch, tmp_path):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    assert tuning.fastest("key", 3, [3.0, 1.0, 2.0].__getitem__) == 1
    (file,) = (tmp_path / "tuning").iterdir()
    file.write_text("9 garbage")
    assert tuning.fastest("key", 3, [3.0, 2.0, 1.0].__getitem__) == 2
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(file))
    assert tuning.fastest("key", 2, [1.0, 0.99].__getitem__) == 0
    assert tuning.fastest("key", 2, [2.0, 1.0].__getitem__) == 1
    assert tuning.fastest("key", 2, [2.0, 1.0].__getitem__, must_repeat=True) == 0


def test_the_first_process_to_store_a_choice_decides_for_the_others(monkeypatch, tmp_path):
    def measure(n):
        tuning.fastest("key", 3, [3.0, 1.0, 2.0].__getitem__)
        return [3.0, 2.0, 1.0][n]

    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    assert tuning.fastest("key", 3, measure, must_repeat=True) == 1
    assert len([*(tmp_path / "tuning").iterdir()]) == 1


REDUCING = {
    "rows in registers": (lambda x: x.softmax(-1), (40, 300)),
    "looped rows": (lambda x: F.layer_norm(x, x.shape[1:]), (3, 9001)),
    "columns": (lambda x: x.sum(0), (300, 200)),
    "groups of rows": (lambda x: (y := x.softmax(-1), y.sum(0)), (512, 256)),
}


@pytest.mark.parametrize("winner", [pytest.param(n, marks=[pytest.mark.long] * (n > 1)) for n in range(1, 6)])
@pytest.mark.parametrize("name", REDUCING)
def test_a_reduction_is_tuned_and_repeats_its_bits_whatever_the_timer_says_next(monkeypatch, tmp_path, name, winner):
    (fn, shape), times = REDUCING[name], itertools.count()
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "is_worthwhile", lambda _: True)
    monkeypatch.setattr(tuning, "_time", lambda run, restore: 10.0 - min(next(times), winner))
    (f,) = oracle.check(oracle.calling(fn, lambda: (randn(*shape),), calls=2), "triton")
    x, timed = randn(*shape), next(times)
    again = jit(fn, executors=["triton"], strict=True)
    again(x)
    torch.testing.assert_close(again(x), f(x), rtol=0, atol=0)
    assert timed > 1 and next(times) == timed + 1 and oracle.kernels(again) == oracle.kernels(f)


def test_a_schedule_that_does_not_compile_is_passed_over(monkeypatch, tmp_path):
    times = iter([2.0, RuntimeError("PassManager::run failed"), 1.0, 3.0, 3.0, 3.0])
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "is_worthwhile", lambda _: True)
    monkeypatch.setattr(tuning, "_time", mock.Mock(side_effect=times))
    oracle.check(oracle.calling(lambda x: x.cos() * 5, lambda: (randn(1500),)), "triton")
    assert [note.read_text() for note in (tmp_path / "tuning").iterdir()] == ["2"]


def test_no_timer_decides_a_reduction_under_deterministic_algorithms(monkeypatch, tmp_path):
    times, x = itertools.count(), randn(40, 300)
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "is_worthwhile", lambda _: True)
    monkeypatch.setattr(tuning, "_time", lambda run, restore: 1.0 if next(times) == 1 else 2.0)
    f = jit(lambda x: x.softmax(-1), executors=["triton"], strict=True)
    f(x), f(x)
    untuned = [plan(f, x).forward[0].source]
    assert [*oracle.kernels(f)[0].values()] != untuned
    torch.use_deterministic_algorithms(True)
    try:
        f(x), f(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [*oracle.kernels(f)[0].values()] == untuned


def normalised(x, weight, bias):
    return F.gelu(F.layer_norm(x, (256,), weight, bias) + bias)


@pytest.mark.long
def test_a_row_kernel_sums_the_columns_of_any_number_of_rows():
    def program(jit):
        f, parameters = jit(normalised), [torch.nn.Parameter(randn(256)) for _ in range(2)]
        for shape in ((2, 140), (3, 171), (5, 53), (2, 3)):
            x = randn(*shape, 256, requires_grad=True)
            yield torch.autograd.grad(f(x, *parameters), (x, *parameters), randn(*shape, 256))

    (f,) = oracle.check(program, "triton")
    assert len(oracle.kernels(f)[1]) == 2


@pytest.mark.parametrize(("rows", "dynamic"), [((8191,), False), ((8, 1000), True)])
def test_uneven_rows_cost_no_more_bytes_than_even_ones(rows, dynamic):
    def moved(rows, dynamic):
        x, weight = torch.empty(*rows, 256, device="meta", requires_grad=True), torch.empty(256, device="meta")
        f = jit(normalised, executors=["triton"], dynamic=dynamic)
        return sum(
            s.bytes_read + s.bytes_written for s in plan(f, x, *map(torch.nn.Parameter, (weight, +weight))).backward
        )

    assert moved(rows, dynamic) <= moved((8192,), False)


def test_a_sum_for_each_sample_fills_the_chip():
    def modulated(x, scale):
        return F.layer_norm(x, (1152,)) * scale

    x, scale = (torch.empty(16, rows, 1152, device="meta", requires_grad=True) for rows in (1024, 1))
    first, _ = plan(jit(modulated, executors=["triton"]), x, scale).backward
    assert first.programs >= 132 and first.bytes_read < 2.1 * x.nbytes


def loss_and_logits(hidden, weight, labels):
    logits = hidden @ weight
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits


@pytest.mark.parametrize("returned", [1, 2])
def test_logits_are_not_stored_in_float32(returned):
    shapes = (4, 64, 8), (8, 50257)
    hidden, weight = (torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes)
    f = jit(lambda *args: loss_and_logits(*args)[:returned], executors=["triton"])
    result, size = plan(f, hidden, weight, torch.empty(4, 64, dtype=torch.long, device="meta")), 4 * 64 * 50257 * 2
    assert max(step.bytes_written for step in (*result.forward, *result.backward)) < 1.1 * size > result.saved_bytes


@pytest.mark.parametrize("returned", [1, 2])
@pytest.mark.parametrize("executor", ["triton", "cpp"][: 1 + (DEVICE == "cpu")])
def test_a_loss_writes_its_gradient_over_logits_that_nobody_else_sees(monkeypatch, executor, returned):
    monkeypatch.setattr(reuse_buffers, "_LEAST_SPARE", 0)

    def program(jit):
        f = jit(lambda *args: loss_and_logits(*args)[:returned])
        for keeps_graph in (False, True, False):
            leaves = [randn(*shape).bfloat16().requires_grad_() for shape in ((2, 9, 20), (20, 300))]
            loss, *logits = f(*leaves, torch.randint(300, (2, 9), device=DEVICE))
            with torch.no_grad():
                before = [tensor.mul_(0.5).clone() for tensor in logits]
            if keeps_graph:
                yield torch.autograd.grad(loss, leaves, retain_graph=True)
            yield torch.autograd.grad(loss, leaves), logits
            assert all(map(torch.equal, before, logits))

    (f,) = oracle.check(program, executor)
    backward = last_backward_traces(f)[-1]
    donors = [t for node in backward.nodes if node.op.description for t in node.op.description.reuse.values()]
    assert [t.numel for t in donors if t in backward.inputs] == [2 * 9 * 300]


@pytest.mark.parametrize("executor", ["triton", "cpp"][: 1 + (DEVICE == "cpu")])
def test_a_backward_leaves_a_saved_result_alone(monkeypatch, executor):
    monkeypatch.setattr(reuse_buffers, "_LEAST_SPARE", 0)

    def program(jit):
        f = jit(lambda x: (x * 2).tanh())
        for _ in range(3):
            y = f(x := randn(8, 16).requires_grad_())
            yield torch.autograd.grad(y, x, randn(8, 16)), y

    oracle.check(program, executor)
