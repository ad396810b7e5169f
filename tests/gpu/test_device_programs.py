"""Programs that mean something only on CUDA. Each must compile whole, and observe what it does in eager."""

import threading

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import jitcore

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROGRAMS = []
ON = {"device": "cuda"}
HALF = {"device": "cuda", "dtype": torch.bfloat16}


def case(program):
    PROGRAMS.append(program)
    return program


def gradients(module):
    grads = [p.grad for p in module.parameters()]
    module.zero_grad()
    return grads


@case
def an_optimizer_steps(jit):
    for options in ({}, {"fused": True}, {"foreach": False}, {"capturable": True}):
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        step = jit(optimizer.step)
        for _ in range(8):
            model(torch.randn(5, 8, **ON)).square().mean().backward()
            step()
            optimizer.zero_grad()
        yield list(model.parameters())


@case
def dividing_by_a_number_is_bit_exact(jit):
    f = jit(lambda x: ((x / 3).floor() + 1, (x / 0.1 + 1).to(torch.int64)))
    for _ in range(3):
        yield f(torch.arange(0, 3_000_000, 3, **ON).float())


@case
def floats_convert_to_small_integers(jit):
    f = jit(lambda x: [(x * 1).to(dtype) + 0 for dtype in (torch.uint8, torch.int8, torch.int16)])
    for _ in range(3):
        yield f(torch.tensor([-1.5, -0.5, 0.5, 127.9, 128.0, 255.0, 256.0, 300.0, -200.0], **ON))


@case
def cudnn_batch_norm_trains(jit):
    for layout in (torch.contiguous_format, torch.channels_last):
        model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        f = jit(model.to("cuda", memory_format=layout))
        for _ in range(3):
            with torch.autocast("cuda", torch.float16):
                out = f(torch.randn(4, 8, 12, 12, **ON).contiguous(memory_format=layout))
            out.float().square().mean().backward()
            yield out, model[1].running_var, model[1].weight.grad
            model.zero_grad()


@case
def frozen_batch_norm_passes_gradients_in_half_precision(jit):
    norm = nn.BatchNorm2d(8).cuda().eval()
    f = jit(lambda x: norm(x).relu())
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for _ in range(3):
            x = torch.randn(4, 8, 6, 6, dtype=dtype, requires_grad=True, **ON)
            f(x).float().mean().backward()
            yield x.grad, gradients(norm)


@case
def attention_with_dropout_on_every_backend(jit):
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
        f = jit(lambda q: F.scaled_dot_product_attention(q, q * 2, q + 1, dropout_p=0.2, is_causal=True) * 2)
        for _ in range(3):
            q = torch.randn(2, 2, 32, 64, requires_grad=True, **HALF)
            with sdpa_kernel(backend):
                out = f(q)
            yield out, torch.autograd.grad(out.float().mean(), q)


@case
def a_cudnn_lstm_with_dropout_trains(jit):
    lstm = nn.LSTM(8, 8, 2, dropout=0.3).cuda()
    f = jit(lambda x: lstm(x)[0].tanh())
    for _ in range(4):
        out = f(torch.randn(5, 3, 8, **ON))
        out.mean().backward()
        yield out, gradients(lstm)


@case
def a_device_context_is_entered_inside(jit):
    def body(x):
        with torch.cuda.device(x.device):
            return x.sin() + 1

    f = jit(body)
    for _ in range(3):
        yield f(torch.randn(8, **ON))


@case
def checkpointing_with_dropout(jit):
    layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.GELU()).cuda()
    for reentrant in (False, True):
        f = jit(lambda x, reentrant=reentrant: checkpoint(layer, x, use_reentrant=reentrant) * 2)
        for _ in range(3):
            out = f(torch.randn(4, 8, requires_grad=True, **ON))
            out.sum().backward()
            yield out, gradients(layer)


@case
def the_caller_captures_a_cuda_graph(jit):
    f = jit(lambda x, w: F.gelu(x @ w).softmax(-1).sum(0))
    x, w, side = torch.randn(4096, 64, **ON), torch.randn(64, 64, **ON), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            f(x, w)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = f(x, w)
    for _ in range(2):
        x.normal_()
        graph.replay()
        yield out


@case
def the_caller_captures_after_one_warm_up_call(jit):
    f = jit(lambda x: (x.sin() + 1).softmax(-1))
    x = torch.randn(64, 64, **ON)
    f(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = f(x)
    graph.replay()
    yield out, f(x)


@case
def two_streams_share_one_function(jit):
    f = jit(lambda x: (x * 2).sum(0).tanh())
    inputs, streams = [torch.randn(8192, 256, **ON) / 90 for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for _ in range(6):
        results = []
        for x, stream in zip(inputs, streams):
            with torch.cuda.stream(stream):
                results.append(f(x))
        torch.cuda.synchronize()
        yield results


@case
def a_side_stream_is_used_inside(jit):
    side = torch.cuda.Stream()

    def body(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.cos() * 2
        torch.cuda.current_stream().wait_stream(side)
        return y + x.sin()

    f = jit(body)
    for _ in range(3):
        yield f(torch.randn(1024, **ON))


@case
def a_new_thread_launches_first(jit):
    f, x, results = jit(lambda x: x.sin() + 1), torch.randn(1024, **ON), []
    for _ in range(4):
        thread = threading.Thread(target=lambda: results.append(f(x)))
        thread.start(), thread.join()
    yield results


@case
def host_tensors_mix_with_device_tensors(jit):
    def body(x, scale, staged):
        return (
            (staged.to("cuda", non_blocking=True) + x * scale).relu(),
            x.sum().cpu() + 1,
            x.cpu().pin_memory().is_pinned(),
        )

    f = jit(body)
    for n in range(3):
        yield f(torch.randn(8, **ON), torch.tensor(n + 0.5), torch.randn(8).pin_memory())


@case
def inputs_lose_their_alignment(jit):
    f = jit(lambda x: (x.float() * 2).softmax(-1).to(x.dtype))
    storage = torch.randn(64 * 256 + 16, **HALF)
    for offset in (0, 0, 0, 1, 8, 3, 0):
        yield f(storage[offset : offset + 64 * 256].view(64, 256))


@case
def a_tensor_has_more_than_two_billion_elements(jit):
    f = jit(lambda x: ((x + 1) * 2).amax(1)[-4:])
    for n in range(3):
        x = torch.zeros(2**16 + 2, 2**15, dtype=torch.int8, **ON)
        x[-1, -1] = n + 1
        yield f(x)


@case
def a_gradient_scaler_skips_an_overflow(jit):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4)).cuda()
    f, optimizer = jit(model), torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(init_scale=2.0**20)
    for _ in range(8):
        with torch.autocast("cuda", torch.float16):
            loss = f(torch.randn(5, 8, **ON)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        yield scaler.get_scale()


@case
def eight_bit_floats_are_scaled_and_multiplied(jit):
    def body(x, w):
        scale = x.abs().amax().float() / 448
        x8 = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_mm(x8, w.t(), scale, torch.ones_like(scale), out_dtype=torch.bfloat16).relu()

    f = jit(body)
    for _ in range(3):
        yield f(torch.randn(32, 64, **HALF), torch.randn(32, 64, **ON).to(torch.float8_e4m3fn))


@case
def every_kind_of_division_by_a_number_is_bit_exact(jit):
    def body(x, number):
        rounded = [torch.div(x, number, rounding_mode=mode) for mode in ("trunc", "floor")]
        lists = torch._foreach_div([x], number) + torch._foreach_div([x], [number])
        return x / number, x.bfloat16() / number, x / torch.tensor(0.7), *rounded, *lists

    f = jit(body)
    for number in (41.0, 41.0, 0.9, 0.9, 1.7):
        yield [result.view(torch.uint8) for result in f(torch.arange(-50_000, 50_000, **ON) * number, number)]


@case
def floats_beyond_int32_convert_to_small_integers(jit):
    f = jit(lambda x: [(x * 1).to(dtype) + 0 for dtype in (torch.uint8, torch.int8, torch.int16)])
    for _ in range(3):
        yield f(torch.tensor([7e4, 3e9, -3e9, 1e20, torch.inf, -torch.inf], **ON))


@case
def undoing_a_draw_leaves_the_dropout_of_a_cudnn_rnn_alone(jit):
    lstm = nn.LSTM(8, 8, 2, dropout=0.3).cuda()
    f = jit(lambda x: F.dropout(x) * (2 if x.sum() > 0 else 3))
    for sign in (1, 1, -1, -1, 1):
        yield lstm(f(torch.rand(5, 3, 8, **ON) * sign))[0]


@case
def an_rnn_flattens_its_weights_inside(jit):
    gru = nn.GRU(8, 8).cuda()

    def body(x):
        gru.flatten_parameters()
        return gru(x)[0] * 2

    f = jit(body)
    for _ in range(4):
        f(torch.randn(5, 3, 8, **ON)).mean().backward()
        yield gradients(gru)


@case
def pinned_memory_stays_pinned(jit):
    f = jit(lambda x: (x.pin_memory(), torch.ones(8, pin_memory=True).mul_(x)))
    for pinned in (False, False, True, True):
        x = torch.randn(8, pin_memory=pinned)
        results = f(x)
        yield x, results, [result.is_pinned() for result in results]


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=["default", "cuda_graphs"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program_observes_what_eager_does(program, options):
    jitted = []

    def jit(fn):
        jitted.append(jitcore.jit(fn, strict=True, **options))
        return jitted[-1]

    expected, got = oracle.observe(program, lambda fn: fn), oracle.observe(program, jit)
    assert len(got) == len(expected) > 0
    for step, pair in enumerate(zip(expected, got)):
        oracle.assert_same(*pair, f"observation {step}")
    hits, misses, fallbacks = map(sum, zip(*map(jitcore.cache_info, jitted)))
    assert hits and 2 * hits >= misses and not fallbacks, "\n".join(map(jitcore.explain, jitted))
