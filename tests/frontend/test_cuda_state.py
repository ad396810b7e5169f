"""Tests how CUDA's devices, streams, captures and generators are recorded, on a stand-in that needs no GPU."""

import cuda_stand_in
import oracle
import pytest
import torch
import torch.nn.functional as F
from cuda_stand_in import machine, new_stream, probe, where
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import jitcore
from jitcore.frontend import Recorder
from jitcore.ir import philox, rnn, streams
from jitcore.runtime import rng


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    cuda_stand_in.install(monkeypatch)


def check(body, calls=3, make_args=lambda: (torch.randn(4),), **options):
    """Compare a jitted function with eager, including where each op was launched and which streams waited for which.

    `body` takes a side stream and returns the function to test.
    """

    def program(jit):
        cuda_stand_in.reset()
        f = jit(body(new_stream()))
        for _ in range(calls):
            yield f(*make_args()), machine.log, where()
            machine.log.clear()

    return oracle.check(program, **options)[0]


def record(fn, *args):
    """Return the source trace of a call without compiling it, since no kernel could run on fake tensors."""
    recorder = Recorder(dry=True)
    return recorder.finish(recorder.run(fn, args, {})).trace


def tracked():
    """Return the arguments for a call whose one tensor requires grad."""
    return (torch.randn(4, requires_grad=True),)


def recorded(f):
    """Return the text of a jitted function's latest source trace."""
    return str(jitcore.last_traces(f)[0])


def test_entering_the_current_device_leaves_no_node():
    def body(x):
        with torch.cuda.device(0), torch.cuda.device_of(x), torch.accelerator.device_index(0):
            properties = torch.cuda.get_device_properties(torch.cuda.current_device())
            torch.cuda.set_device("cuda:0")
            return x * properties.multi_processor_count, torch.cuda.get_device_name(), torch.cuda.is_bf16_supported()

    assert len(jitcore.last_traces(check(lambda side: body))[0].nodes) == 1


def test_another_device_is_entered_and_left():
    def body(x):
        with torch.cuda.device(1):
            y = probe(x + torch.cuda.current_device())
            with torch.accelerator.device_index(0):
                y = probe(y)
        return probe(y)

    assert jitcore.cache_info(check(lambda side: body)) == (2, 1, 0)


def test_the_current_device_is_guarded():
    def body(x):
        with torch.cuda.device(0):
            return probe(x)

    f = jitcore.jit(body, strict=True)
    for machine.device in (0, 0, 1, 1):
        f(torch.ones(2))
    assert machine.log == [("launch", 0, 0)] * 4 and machine.device == 1 and jitcore.cache_info(f) == (2, 2, 0)


def on_the_side(side):
    """Return a function that does part of its work on the stream `side`, with waits in both directions."""

    def body(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = probe(x.cos() * 2)
            inside = torch.cuda.current_stream() == side, torch.cuda.current_stream().stream_id
        torch.cuda.current_stream().wait_stream(side)
        torch.cuda.synchronize()
        return probe(y + x.sin()), inside

    return body


def test_a_side_stream_is_used_from_whichever_stream_is_current():
    def make_args():
        torch.cuda.set_stream(new_stream())
        return (torch.randn(4),)

    assert jitcore.cache_info(check(on_the_side, 4, make_args)) == (3, 1, 0)


def test_a_side_stream_is_used_under_autograd():
    check(lambda side: lambda x: torch.autograd.grad(on_the_side(side)(x)[0].sum(), x), 3, tracked)


def test_a_failed_check_on_a_side_stream_puts_the_stream_back():
    def branching(side):
        def body(x):
            with torch.cuda.stream(side), torch.cuda.device(1):
                y = x + 1 if x.sum() > 0 else x - 1
            return probe(y)

        return body

    signs = iter([1, 1, -1, -1, 1] * 2)
    check(branching, 5, lambda: (torch.rand(4) * next(signs),))


def test_an_error_that_is_too_late_to_undo_puts_the_stream_back():
    side = new_stream(1)

    def body(x, counter):
        counter.add_(1)
        with torch.cuda.stream(side):
            return probe(x)

    f, counter = jitcore.jit(body, strict=True), torch.zeros(2)
    f(torch.ones(4), counter)
    with pytest.raises(ValueError, match="an op failed"):
        f(torch.full((4,), torch.nan), counter)
    assert (machine.device, machine.streams) == (0, {0: 0, 1: 0}) and counter.tolist() == [2, 2]


def test_a_checkpoint_that_stops_recomputing_on_a_side_stream_puts_the_stream_back():
    side = new_stream()

    def body(x):
        with torch.cuda.stream(side):
            return x.sin() + 1

    f = jitcore.jit(body, strict=True)
    f(*tracked())
    checkpoint(f, *tracked(), use_reentrant=False, preserve_rng_state=False).sum().backward()
    assert where() == (0, 0) and jitcore.cache_info(f).hits == 1


def test_what_a_side_stream_reads_is_recorded_on_it():
    side = new_stream()

    def body(x):
        h = x * 2
        with torch.cuda.stream(side):
            y = h.cos().exp()
        return y + x

    with FakeTensorMode():
        x = torch.empty(4, device="cuda")
    nodes = record(body, x).nodes
    (use,) = (n for n, node in enumerate(nodes) if node.op.fn is streams.record_use)
    assert [value.name for value in nodes[use].inputs] == ["h"] and nodes[use + 1].op.fn is streams.switch


def test_a_write_behind_a_wait_is_not_undone_from_an_earlier_copy():
    side = new_stream()

    def body(x):
        torch.cuda.current_stream().wait_stream(side)
        return x if x.add_(1).sum() > 0 else -x

    f, x = jitcore.jit(body, strict=True), torch.full((2,), -3.0)
    assert [f(x)[0].item() for _ in range(5)] == [2, 1, 0, 1, 2] and x[0] == 2
    assert "could not be undone" in jitcore.explain(f) and "prims.check(" not in str(jitcore.last_traces(f)[-1])


def test_planning_puts_the_stream_back():
    side = new_stream(1)
    assert jitcore.plan(lambda x: torch.cuda.set_stream(side) or x + 1, torch.ones(2)).forward
    assert (machine.device, machine.streams) == (0, {0: 0, 1: 0})


def test_a_capture_query_is_a_guard_until_the_stream_changes():
    side = new_stream()

    def body(x, switch):
        with torch.cuda.stream(side if switch else None):
            return x + torch.cuda.is_current_stream_capturing()

    for switch in (False, True):
        f = jitcore.jit(body, strict=True)
        for machine.capturing in (False, False, True, True):
            assert f(torch.zeros(()), switch) == machine.capturing
        assert jitcore.cache_info(f) == (2, 2, 0) and ("prims.check(" in recorded(f)) == switch


def test_an_optimizer_asks_its_stream_about_a_capture_in_a_guard(monkeypatch):
    monkeypatch.setattr(torch._C, "_accelerator_getStream", lambda index: torch.Stream("cpu"))

    def program(jit):
        weight = torch.randn(4, requires_grad=True)
        step = jit(torch.optim.AdamW([weight]).step)
        for _ in range(6):
            weight.grad = torch.randn(4)
            step()
            yield weight

    assert "stream" not in recorded(oracle.check(program)[0])


def test_streams_and_events_are_made_inside():
    def body(x):
        stream, event = torch.Stream("cpu"), torch.Event("cpu")
        return x + stream.stream_id, stream.device, stream, event.device

    f = jitcore.jit(body, strict=True)
    (_, _, first, _), (out, device, second, _) = f(torch.zeros(2)), f(torch.ones(2))
    assert first is not second and device.type == "cpu" and out.tolist() == [1, 1] and jitcore.cache_info(f).hits == 1


def test_the_state_of_a_cuda_generator_is_saved_and_set_inside():
    def body(x):
        with torch.random.fork_rng([0], device_type="cuda"):
            torch.cuda.manual_seed(1)
            return x + torch.cuda.get_rng_state()

    check(lambda side: body)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_saves_the_state_of_its_device():
    with FakeTensorMode():
        x = torch.empty(4, device="cuda")
    with torch.no_grad():
        trace = record(lambda x: checkpoint(torch.sin, x, use_reentrant=True), x)
    assert "get_rng_state" in str(trace)


# Generators


@pytest.fixture
def generator(monkeypatch):
    """Return the generator of the first device, and make every trace seem to have tensors on that device."""
    first = torch.cuda.default_generators[0]
    monkeypatch.setattr(rng, "generators", lambda devices: [torch.default_generator, first])
    return first


@torch.library.custom_op("cuda_stand_in::draw", mutates_args=())
def draw(x: torch.Tensor) -> torch.Tensor:
    shared = torch.cuda.default_generators[0].shared
    shared["offset"] += 4
    return x + shared["offset"]


draw.register_fake(torch.empty_like)


def test_undoing_a_draw_does_not_reseed_a_cudnn_rnn(generator):
    f = jitcore.jit(lambda x: draw(x) * (2 if x.sum() > 0 else 3), strict=True)
    results = [f(torch.tensor(sign)).item() for sign in (1.0, 1.0, -1.0, 1.0)]
    assert results == [10, 18, 33, 34] and not generator.reseeds


def test_a_fast_random_seed_does_not_reseed_a_cudnn_rnn_and_refuses_a_capture(generator):
    assert philox.draw_seed(generator.device) != philox.draw_seed(generator.device) and not generator.reseeds
    machine.capturing = True
    with pytest.raises(RuntimeError, match="fast_random=True cannot be captured"):
        philox.draw_seed(generator.device)


def test_a_generator_is_left_alone_during_a_capture(generator):
    f = jitcore.jit(lambda x: draw(x.detach()) + F.dropout(x), strict=True)
    f(*tracked())
    machine.capturing = True
    f(*tracked()).sum().backward()
    assert jitcore.cache_info(f) == (1, 1, 0)


def test_a_generator_is_left_alone_by_a_trace_that_cannot_draw_from_it(generator):
    def body(x):
        y = F.scaled_dot_product_attention(*[F.dropout(x).view(1, 1, 2, 2)] * 3)
        return y * 2 if y.sum().item() < 1e9 else y

    f = jitcore.jit(body, strict=True)
    for _ in range(2):
        torch.autograd.grad(f(*(x := tracked())).sum(), x, create_graph=True)
    assert jitcore.cache_info(f).hits == 1 and not generator.shared["uses"]


def test_a_fragment_is_not_run_again_with_other_draws_after_a_capture(generator, monkeypatch):
    monkeypatch.setattr(rng, "_devices_drawn_on", lambda nodes: [generator.device])
    f = jitcore.jit(lambda x: F.dropout(x) * x, strict=True)
    f(*tracked())
    machine.capturing = True
    out = f(*(x := tracked()))
    machine.capturing = False
    with pytest.raises(RuntimeError, match="cannot be drawn again"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


@pytest.fixture
def cudnn(monkeypatch):
    """Make RNNs on the CPU count as cuDNN's."""
    monkeypatch.setattr(rnn, "runs_in_cudnn", lambda argument: True)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_cudnn_rnn_with_dropout_compiles_with_a_boundary_at_a_later_branch(cudnn, layer, packed):
    def run(module, x):
        return module(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0].data if packed else module(x)[0]

    def program(jit):
        module = layer(2, 2, 2, dropout=0.5)
        f = jit(lambda x: run(module, x).tanh())
        for _ in range(3):
            yield f(torch.randn(3, 2, 2))

    oracle.check(program)
    module, x = layer(2, 2, 2, dropout=0.5), torch.randn(3, 2, 2)
    branching = jitcore.jit(lambda x: bool(run(module, x).sum() > 0), strict=True)
    branching(x), branching(x)
    assert "could not be undone" in jitcore.explain(branching) and "a boundary" in jitcore.explain(branching)
    with pytest.raises(jitcore.TraceError, match="planning cannot undo"):
        jitcore.plan(lambda x: run(module, x), x)
    module.eval()
    assert branching(x) == branching(x) == bool(run(module, x).sum() > 0)


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
def test_flattening_the_weights_of_an_rnn_on_cuda_is_one_node():
    module = nn.LSTM(2, 2)
    with FakeTensorMode():
        module._flat_weights = [torch.empty(2, device="cuda")]
    f = jitcore.jit(lambda: module.flatten_parameters(), strict=True)
    f(), f()
    assert "flatten_parameters(" in recorded(f) and jitcore.cache_info(f).hits == 1


# Pinned memory


@pytest.fixture
def pinning():
    """Install stand-in kernels for pinned memory, which keep a list of the storages that count as pinned."""
    pinned = []

    def pin(x, device=None):
        pinned.append((copy := x.clone()).untyped_storage())
        return copy

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("is_pinned", lambda x, device=None: any(x.untyped_storage() is s for s in pinned), "CPU")
        library.impl("_pin_memory", pin, "CPU")
        library.impl("ones", lambda size, pin_memory=None, **options: pin(torch.full(size, 1.0)), "BackendSelect")
        yield


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("first", [False, True])
def test_pinning_copies_only_what_is_not_pinned(pinning, first):
    def program(jit):
        f = jit(lambda x: (x.pin_memory().add_(1), torch.ones(4, pin_memory=True).mul_(x)))
        for is_pinned in (first, first, not first, not first):
            x = torch.randn(4).pin_memory() if is_pinned else torch.randn(4)
            results = f(x)
            yield x, results, [result.is_pinned() for result in results]

    oracle.check(program, "cpp")


BLOCKING_COPIES = {
    "cpu": torch.Tensor.cpu,
    "to": lambda x: x.to("cpu", torch.float32, False, True),
    "as_tensor": lambda x: torch.as_tensor(x, device="cpu"),
    "copy_": lambda x: torch.empty(()).copy_(x),
}


@pytest.mark.parametrize("name", BLOCKING_COPIES)
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_that_waits_for_an_earlier_one_is_not_dead_code(non_blocking, name):
    def body(x):
        on_host = x.to("cpu", non_blocking=non_blocking)
        BLOCKING_COPIES[name](x.sum())
        return on_host + 1

    with FakeTensorMode():
        x = torch.empty(4, device="cuda")
    steps = jitcore.plan(jitcore.jit(body, executors=["torch"]), x).forward
    assert any("sum" in step.name for step in steps) == non_blocking


def test_a_kernel_does_not_allocate_what_has_to_be_pinned():
    with FakeTensorMode():
        x = torch.empty(4)
    f = jitcore.jit(lambda x: torch.zeros(4, pin_memory=True).add_(x), executors=["cpp"])
    assert [step.executor for step in jitcore.plan(f, x).forward] == ["torch", "cpp"]
