"""What only a real GPU can show of first launches and CUDA graphs."""

import contextlib

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitcore
from jitcore.kernel import machines

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def agrees(program, **options):
    wrappers = lambda fn: fn, lambda fn: jitcore.jit(fn, strict=True, **options)
    for pair in zip(*(oracle.observe(program, wrap) for wrap in wrappers), strict=True):
        oracle.assert_same(*pair)


@contextlib.contextmanager
def only_room_for(size):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_description_of_this_gpu_is_plausible():
    machine = machines.of_device(torch.device("cuda", torch.cuda.current_device()))
    assert machine.processors == torch.cuda.get_device_properties().multi_processor_count
    assert 2e5 < machine.launch < 5e7 and machine.shared >= 64 << 10 and machine.resident >= 2


def test_a_first_launch_fits_wherever_eager_does():
    f, x = jitcore.jit(lambda x: x.mul_(0.75).add_(1).neg_(), strict=True), torch.zeros(1 << 26, device="cuda")
    with only_room_for(4 << 20):
        for _ in range(3):
            f(x)
    assert x.min() == x.max() == -((-(-0.75 + 1)) * 0.75 + 1) and jitcore.cache_info(f) == (2, 1, 0)


def test_tuning_a_kernel_that_advances_its_own_index(monkeypatch, tmp_path):
    def advance(position, table):
        return position.add_(1).float() * table

    def program(jit):
        f, position = jit(advance), torch.zeros(1 << 22, dtype=torch.long, device="cuda")
        for _ in range(3):
            yield f(position, torch.randn(1 << 22, device="cuda")), position

    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    agrees(program)
    assert any((tmp_path / "tuning").iterdir())


def test_the_process_is_usable_after_a_failed_capture():
    waits = jitcore.Executor("waits")
    waits.claim(torch.sigmoid, lambda x: torch.sigmoid(x) + 0 * x.sum().item())
    f = jitcore.jit(lambda x: F.dropout(torch.sigmoid(x @ x), 0.0) * 2, executors=[waits, "triton"], cuda_graphs=True)
    x, stream = torch.randn(8, 8, device="cuda"), torch.cuda.current_stream()
    with pytest.warns(jitcore.KernelWarning):
        for _ in range(4):
            torch.testing.assert_close(f(x), torch.sigmoid(x @ x) * 2)
    assert torch.cuda.current_stream() == stream and not torch.cuda.is_current_stream_capturing()
    assert torch.rand(4, device="cuda").max() < 1
    torch.cuda.empty_cache()


def test_graphs_follow_tf32_and_the_stream():
    def program(jit):
        f, before = jit(lambda x: (x @ x - x.double().mm(x.double())).abs().max() > 1e-3), matmul.fp32_precision
        for precision, stream in [(p, s) for s in (None, torch.cuda.Stream()) for p in ("ieee", "tf32", "ieee")]:
            matmul.fp32_precision = precision
            with torch.cuda.stream(stream):
                results = [bool(f(torch.randn(256, 256, device="cuda"))) for _ in range(4)]
            matmul.fp32_precision = before
            yield results

    matmul = torch.backends.cuda.matmul
    agrees(program, cuda_graphs=True)


@pytest.mark.parametrize("pending", [1, 2, 6])
def test_efficient_attention_with_dropout_trains_in_graphs(pending):
    def program(jit):
        layer = nn.Linear(64, 64, device="cuda")
        f = jit(lambda q: F.scaled_dot_product_attention(layer(q), q, q.sin(), dropout_p=0.2).tanh())
        for _ in range(4):
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                outputs = [f(torch.randn(2, 2, 32, 64, device="cuda")) for _ in range(pending)]
            yield outputs, [torch.autograd.grad(out.mean(), layer.weight) for out in reversed(outputs)]

    agrees(program, cuda_graphs=True)


@pytest.mark.parametrize("warm_ups", [1, 3])
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}, {"fast_random": True}], ids=str)
def test_the_caller_captures_a_training_step(options, warm_ups):
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.5)).cuda()
    f, x, side = jitcore.jit(model, strict=True, **options), torch.randn(16, 8, device="cuda"), torch.cuda.Stream()

    def step():
        out = f(x)
        return out.detach(), torch.autograd.grad(out.sum(), model[0].bias)[0]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(warm_ups):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        out, gradient = step()
    masks = []
    for _ in range(2):
        x.normal_()
        graph.replay()
        masks.append(out != 0)
        expected = model[:2](x) * masks[-1] * 2
        torch.testing.assert_close((out, gradient), (expected, *torch.autograd.grad(expected.sum(), model[0].bias)))
    assert not torch.equal(*masks)
