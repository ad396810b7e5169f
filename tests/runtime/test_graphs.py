"""CUDA graphs: those of `cuda_graphs=True`, and the caller's own."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F
from graph_stand_in import Graphs
from oracle import DEVICE
from torch import nn

import jitcore
from jitcore.executors.common import first_launch
from jitcore.ir.trace import Kind
from jitcore.kernel import graph as graph_description
from jitcore.passes.capture import attention_state
from jitcore.runtime.graphs import captures, recording

on_the_stand_in = pytest.mark.skipif(DEVICE == "cuda", reason="it steers the stand-in; see tests/gpu")


@pytest.fixture
def graphs(monkeypatch):
    return Graphs(monkeypatch, DEVICE)


def jit(fn, **options):
    return jitcore.jit(fn, **{"executors": ["triton"], "cuda_graphs": True, "strict": True} | options)


def agrees(program, **options):
    expected, got = (oracle.observe(program, wrap) for wrap in (lambda fn: fn, lambda fn: jit(fn, **options)))
    for step, pair in enumerate(zip(expected, got, strict=True)):
        oracle.assert_same(*pair, f"observation {step}")


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.3), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def training(model, steps, pending=1):
    def program(jit):
        f = jit(net := model().to(DEVICE))
        for _ in range(steps):
            outputs = [f(randn(5, 4)) for _ in range(pending)]
            for out in outputs[1:] + outputs[:1]:
                out.backward(randn(*out.shape))
            yield outputs, [parameter.grad for parameter in net.parameters()]
            torch.optim.SGD(net.parameters(), lr=0.1).step()
            net.zero_grad()

    return program


def test_inputs_move_outputs_are_kept_and_forwards_are_pending(graphs):
    def program(jit):
        layer, total = nn.Linear(4, 4).to(DEVICE), torch.zeros(4, device=DEVICE)

        def step(x, counter):
            counter.add_(1)
            total.add_(x.detach().sum(0))
            return layer(x).tanh().t() * counter

        f, kept = jit(step), []
        for index in range(12):
            if index == 5:
                layer.weight.data = layer.weight.data * 2
            x, counter = randn(3, 4, requires_grad=True), torch.full((), index, device=DEVICE)
            kept.append((f(x, counter), x, counter))
        for out, _, _ in kept:
            out.backward(randn(4, 3))
        yield kept, [x.grad for _, x, _ in kept], layer.bias.grad, total

    agrees(program)
    assert graphs.replays >= 10


def test_both_passes_share_a_pool_draw_eagers_numbers_and_copy_nothing_that_is_saved(graphs, monkeypatch):
    copied, copy_each = [], captures.copy_each
    monkeypatch.setattr(captures, "copy_each", lambda *sides: (copied.extend(sides[0]), copy_each(*sides)))
    agrees(training(mlp, 6))
    assert len(graphs.pools) == 2 and len(set(graphs.pools)) == 1 and graphs.replays == 8
    # The input, the output, the cotangent, the input again for the first layer's gradient, and the gradients.
    step = [(5, 4), (5, 3), (5, 3), (5, 4), *(parameter.shape for parameter in mlp().parameters())]
    if DEVICE == "cuda":  # kernels draw there, so each pass also takes a seed and an offset
        step += [(1,)] * 4
    assert sorted(tensor.numel() for tensor in copied) == sorted(torch.Size(shape).numel() for shape in step * 4)


@pytest.mark.parametrize("pending", [2, 6])
def test_a_forward_may_come_again_before_its_backward(graphs, pending):
    agrees(training(mlp, 4, pending))
    assert len(set(graphs.pools)) == min(pending, 4) and len(graphs.pools) == 2 * min(pending, 4)


def test_a_graph_may_be_kept_or_dropped_without_a_backward(graphs):
    def program(jit):
        f = jit(net := mlp().to(DEVICE))
        for _ in range(4):
            f(randn(5, 4))
            first = f(randn(5, 4)).sum()
            for _ in range(2):
                yield torch.autograd.grad(first, net.parameters(), retain_graph=True), f(randn(5, 4))

    agrees(program)
    assert graphs.replays > 15


class Solver(nn.Module):
    """A model whose backward saves nothing from before its Cholesky factorisation, and much from after it."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        factor = torch.linalg.cholesky(x.t() @ x + 1 + torch.eye(4, device=x.device))
        return self.net(x.cos() + factor[-1])


def test_an_op_that_synchronises_runs_between_two_graphs(graphs):
    agrees(training(Solver, 5, pending=2))
    f = jit(Solver().to(DEVICE))
    f(randn(5, 4))
    nodes = [node for node in jitcore.last_traces(f)[-1].nodes if node.op.kind is not Kind.OPAQUE]
    outside = [node.op.name for node in nodes if node.op.kind is not Kind.GRAPH]
    assert len(nodes) - len(outside) == 2 and "aten.linalg_cholesky_ex.default" in outside and graphs.replays > 15


def test_results_keep_their_aliasing_and_inputs_their_layout(graphs):
    def fn(x, wide, state):
        y = (x @ wide).sin()
        state[::2].add_(y.sum())
        return y, y[1:].t(), (y @ y).cumsum(0)[:2], state

    def program(jit):
        f, kept = jit(fn), []
        for offset in (0, 0, 0, 0, 1, 1, 1, 0):
            kept.append(f(randn(20)[offset : offset + 12].view(3, 4), randn(4, 1).expand(4, 3), randn(6, 2)[:, 0]))
        yield kept

    agrees(program)
    assert graphs.replays == 5


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("part", [slice(0, 16, 2), slice(0, 4)], ids=["gaps", "beyond"])
def test_a_view_may_reach_outside_the_elements_of_a_moving_input(graphs, part, executor):
    def fn(x, w):
        return (x.as_strided((3, 4), (4, 1)).sin() @ w).softmax(0)

    agrees(oracle.calling(fn, [lambda: (randn(16)[part], randn(4, 4))] * 5), executors=[executor])
    assert graphs.replays == (3 if part.step else 0)


def test_a_result_is_a_view_of_the_input_with_its_dtype(graphs):
    def fn(x, bits):
        rows = x[1:]
        product = (rows @ x) * bits[1:].sign()
        return torch.linalg.cholesky(product @ product.t() + torch.eye(3, device=DEVICE)) @ rows

    def program(jit):
        f, x = jit(fn), randn(4, 4)
        yield [f(x, x.view(torch.int32)) for _ in range(5)]

    agrees(program, executors=["torch"])
    assert graphs.replays == 3


def test_only_the_usual_dtypes_are_copied_in_batches_and_no_input_is(graphs, monkeypatch):
    batched, copy_each = [], captures.copy_each
    monkeypatch.setattr(captures, "copy_each", lambda *sides: (batched.extend(sides[0]), copy_each(*sides)))
    states = []

    def arguments():
        states.append(randn(4, 4))
        return states[-1], torch.randint(9, (4, 4), device=DEVICE).to(torch.uint16)

    agrees(oracle.calling(lambda state, codes: state.add_(codes.float()) @ state, [arguments] * 5))
    assert graphs.replays == 3 and {tensor.dtype for tensor in batched} == {torch.float32}
    assert {tensor.data_ptr() for tensor in batched}.isdisjoint(state.data_ptr() for state in states)


def test_a_thread_runs_the_launches_itself_before_it_captures_them(graphs):
    f, x = jit(lambda x: (x @ x).sin()), randn(20, 20)
    f(x), f(x)
    with ThreadPoolExecutor(1) as thread:
        assert [(thread.submit(f, x).result(), len(graphs.pools))[1] for _ in range(2)] == [0, 1]


def test_a_fill_with_a_tensors_value_stays_outside(graphs):
    f = jit(lambda x, value: (x @ x).masked_fill(x > 0, value).sin() @ x, executors=["torch"])
    f(randn(4, 4), randn())
    assert "aten.masked_fill.Tensor" in [node.op.name for node in jitcore.last_traces(f)[-1].nodes]


def test_a_weight_that_was_replaced_is_used_in_place_again(graphs):
    f, x = jit(layer := nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE).requires_grad_(False)), randn(20, 4)
    for step in range(8):
        if step == 4:
            layer[0].weight.data = randn(4, 4)
        torch.testing.assert_close(f(x), layer(x))
    (runner,) = (v for v in f._jitcore_cache.entries[0].run.function.__globals__.values() if hasattr(v, "pools"))
    ((_, capture),) = next(iter(runner._configs.values())).graphs
    assert len(graphs.pools) == 2 and graphs.replays == 5 and not capture.buffers


def test_each_size_that_recurs_gets_a_graph(graphs):
    sizes = [3, 5, 6, 5, 6, 5, 6, 7]
    calls = [lambda n=n: (randn(n, 4, requires_grad=True), randn(4, 4)) for n in sizes]
    agrees(oracle.calling(lambda x, w: (x.sin() @ w).softmax(-1) * 2, calls))
    assert len(set(graphs.pools)) == 2 and graphs.replays == 6


@on_the_stand_in
def test_a_graph_is_replayed_only_with_the_stream_and_the_precision_of_its_capture(graphs):
    f, x = jit(lambda x: (x @ x).sin()), randn(20, 20)

    def captures_after(calls):
        for _ in range(calls):
            torch.testing.assert_close(f(x), (x @ x).sin())
        return len(graphs.pools)

    assert captures_after(4) == 1
    graphs.stream = 1
    assert captures_after(2) == 2
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert captures_after(2) == 3
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    graphs.stream = 0
    assert captures_after(2) == 3 == len(set(graphs.pools)) and graphs.replays == 6


def test_fast_random_draws_anew_in_each_replay_and_the_same_in_its_backward(graphs):
    f, masks = jit(lambda x, w: F.dropout(x @ w, 0.5) * 3, fast_random=True), []
    for seed in (0, 1, 2, 3, 4, 3):
        torch.manual_seed(seed)
        x = torch.ones(20, 8, device=DEVICE, requires_grad=True)
        (out := f(x, torch.eye(8, device=DEVICE))).backward(torch.ones_like(x))
        assert torch.equal(x.grad, out) and 0.3 < (out == 6).float().mean() < 0.7
        masks.append(str(out.tolist()))
    assert len(set(masks)) == 5 and masks[3] == masks[5] and graphs.replays == 8
    assert all("tl.philox" in "".join(sources.values()) for sources in oracle.kernels(f))


def test_a_failed_capture_costs_one_warning(graphs, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(recording, "record", refuse)
    with pytest.warns(jitcore.KernelWarning, match="runs without a CUDA graph.*not permitted") as caught:
        agrees(training(mlp, 5))
    assert len(caught) == 1


class RefusingGraph:
    """A CUDAGraph as torch has it: if an op has invalidated the capture, `capture_end` raises before it tidies up."""

    log = []

    def capture_begin(self, pool=None, **options):
        self.pool = pool
        self.log.append("begin")

    def capture_end(self):
        if self.pool:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.log.append("end")

    def reset(self):
        self.log.append("reset")


def test_a_failed_capture_puts_back_the_stream_the_allocator_and_the_generator(monkeypatch):
    fake = mock.MagicMock(CUDAGraph=RefusingGraph)
    fake.stream.return_value.__exit__ = lambda *exception: RefusingGraph.log.append("stream")
    fake.device.return_value.__exit__.return_value = None
    trivial_graph = ["begin", "end", "reset"]
    monkeypatch.setattr(recording, "torch", mock.Mock(cuda=fake))
    monkeypatch.setattr(recording.cuda, "abandon_pool", lambda index, pool: RefusingGraph.log.append(pool))
    with pytest.raises(RuntimeError, match="previous error"):
        recording.record(lambda: 1 / 0, (), torch.device("cuda", 0), "pool")
    assert RefusingGraph.log == [*trivial_graph, "begin", "pool", *trivial_graph, "stream"]


def test_efficient_attention_gets_its_seed_where_its_backward_reads_it(monkeypatch):
    def attend(grad, q, out, sums, seed, offset, dropout):
        backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
        return backward(grad, q, q, q, None, out, sums, seed, offset, dropout, [True, True, True, False])[0] * 2

    monkeypatch.setattr(graph_description, "is_supported", lambda device: True)
    q, sums, state = (torch.empty(shape, device="meta") for shape in ((1, 2, 32, 8), (1, 2, 32), ()))
    for dropout, moves in ((0.0, 0), (0.1, 2)):
        f = jit(attend, executors=["torch"])
        f(q, q, q, sums, state.long(), state.long(), dropout)
        (graph,) = (node for node in jitcore.last_traces(f)[-1].nodes if node.op.kind is Kind.GRAPH)
        *before, backward = (node for node in graph.op.bodies[0].nodes if "attention" in node.op.name)
        assert [node.op.fn for node in before] == [attention_state] * moves
        assert all(node.result in backward.args[7:9] for node in before)

    class OnDevice:
        def cpu(self):
            return "on the host"

    for capturing in (False, True):
        monkeypatch.setattr(jitcore._torch, "is_capturing", lambda: capturing)
        assert (attention_state(OnDevice()) == "on the host") is not capturing


@on_the_stand_in
@pytest.mark.parametrize("own_graphs", [False, True])
@pytest.mark.parametrize("warm_ups", [1, 2, 4])
def test_the_caller_captures_a_training_step(graphs, monkeypatch, warm_ups, own_graphs):
    check, launches = first_launch.check, []
    monkeypatch.setattr(
        first_launch, "check", lambda *args: pytest.fail("it waited") if graphs.capturing else check(*args)
    )

    def program(jit):
        f = jit(net := mlp())
        for graphs.capturing in [False] * warm_ups + [True, False]:
            before = len(oracle.kernel_watch.LAUNCHES), graphs.replays
            out = f(randn(5, 4))
            yield out, torch.autograd.grad(out.sum(), net.parameters())
            launches.append(len(oracle.kernel_watch.LAUNCHES) - before[0])
            assert not graphs.capturing or graphs.replays == before[1]
        launches.append(f)

    agrees(program, cuda_graphs=own_graphs)
    captured, afterwards, f = launches[-3:]
    assert afterwards and bool(captured) == (warm_ups > 1) != ("with eager's ops" in jitcore.explain(f))


@on_the_stand_in
def test_a_callers_capture_gets_no_seed_from_the_host(graphs):
    f, x = jit(lambda x: torch.rand_like(x) + x, cuda_graphs=False, fast_random=True), torch.zeros(9)
    for graphs.capturing in (False, False, True, False):
        draws = [(torch.manual_seed(0), fn(x))[1] for fn in (f, torch.rand_like)]
        assert torch.equal(*draws) == (graphs.capturing or not jitcore.cache_info(f).hits)


@on_the_stand_in
def test_a_kernel_that_was_never_checked_is_left_to_torch_during_a_capture(graphs):
    f, x = jit(lambda x: (x * 1.375).tan(), cuda_graphs=False), randn(7, requires_grad=True)
    out, before = [f(x), f(x)][1], len(oracle.kernel_watch.LAUNCHES)
    graphs.capturing = True
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], 1.375 / (x * 1.375).cos() ** 2)
    assert len(oracle.kernel_watch.LAUNCHES) == before


def test_a_whole_step_is_one_graph_whatever_the_learning_rate(graphs):
    jitted = []

    def program(jit):
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @jit
        def step(x):
            (loss := model(x).square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.detach()

        jitted.append(step)
        for _ in range(8):
            yield step(randn(3, 4)), [*model.parameters()]

    agrees(program)
    captured = [node.op.bodies[0] for node in jitcore.last_traces(jitted[1])[-1].nodes if node.op.kind is Kind.GRAPH]
    [body] = [body for body in captured if any(value.ndim == 2 for value in body.inputs)]
    assert not body.symbols and graphs.replays >= 4
