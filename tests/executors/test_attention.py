"""The kernels of `flex_attention`, on the GPU if there is one and else in Triton's interpreter."""

from functools import partial

import kernel_watch
import oracle
import pytest
import torch
from dense_attention import dense
from graph_stand_in import Graphs
from oracle import DEVICE
from processes import in_a_process
from test_real_launches import counting, stub
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from benchmarks import attention
from benchmarks.attention import VARIANTS, Variant, arguments, attend
from jitcore import KernelWarning, cache_info, explain, jit, last_traces, plan
from jitcore.executors.launcher import Launcher
from jitcore.executors.triton.attention import forward, program
from jitcore.ir.attention import chunks, lowered
from jitcore.ir.trace import Kind

pytestmark = [pytest.mark.filterwarnings("ignore:flex_attention called without"), pytest.mark.usefixtures("on_cpu")]
long = pytest.mark.long
BEFORE_2_11 = torch.__version__ < "2.11"


@pytest.fixture
def on_cpu(monkeypatch):
    """Torch refuses gradients on a CPU, though its operator has them. The interpreter stands in for a GPU."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    torch._dynamo.reset()


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options).requires_grad_()


def has_kernels(f):
    return [any("flex_attention" in name for name in side) for side in oracle.kernels(f)] == [True, True]


def against_dense(variant, make_args, calls=2):
    """Assert that the kernels give the values and the gradients of dense attention."""

    def program(jit):
        is_eager = jit(len) is len
        yield from oracle.calling(dense(variant) if is_eager else attend(variant, 32), make_args, calls)(jit)

    f = oracle.check(program, "triton")[-1]
    assert has_kernels(f)
    return f


def against_eager(fn, make_args, calls=2):
    (f,) = oracle.check(oracle.calling(fn, make_args, calls), "triton")
    assert has_kernels(f), explain(f)
    return f


def blocks(mask_mod, q, k, batches=None, heads=None):
    return create_block_mask(mask_mod, batches, heads, q.size(2), k.size(2), q.device, 32)


def test_a_mask_and_a_score_function_match_dense_attention():
    variant = Variant(VARIANTS["alibi"].score_mod, VARIANTS["documents"].mask_mod)
    against_dense(variant, lambda: arguments(40, device=DEVICE))


@long
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_matches_dense_attention(name):
    dtype = {"soft cap": torch.bfloat16, "sliding window": torch.float16}.get(name, torch.float32)
    against_dense(VARIANTS[name], lambda: arguments(100, dtype=dtype, device=DEVICE))


@long
def test_unusual_sizes_and_layouts_with_rows_that_keep_nothing():
    def f(q, k, v):
        q, k, v = q.transpose(1, 2), k.mT, v[..., ::2]
        mask = blocks(lambda b, h, i, j: i - 5 * b > j + h, q, k, 2, 2)
        out, aux = flex_attention(q, k, v, block_mask=mask, scale=0.3, return_aux=flex.AuxRequest(lse=True))
        return out, aux.lse

    against_eager(f, lambda: (randn(2, 33, 2, 20), randn(1, 2, 20, 50), randn(1, 2, 50, 14)))


@long
def test_gradients_of_captured_tensors():
    first = torch.tensor(0, device=DEVICE) if BEFORE_2_11 else 0  # there eager has no gradient for a lookup by an int

    def f(q, matrix, relative, of_keys, of_queries):
        def score_mod(score, b, h, i, j):
            return score * of_queries.exp()[h, i] + matrix.t()[i, j] + relative[j - i] + of_keys[j] * of_keys[first]

        return flex_attention(q, q, q, score_mod)

    against_eager(f, lambda: (randn(2, 2, 20, 16), randn(20, 20), randn(20), randn(20), randn(2, 20)))


@long
def test_a_captured_scalar_gets_the_gradient_that_eager_fails_to_compute():
    variant = Variant(lambda temperature, _: lambda score, b, h, i, j: score * temperature)
    against_dense(variant, lambda: (*arguments(20, device=DEVICE)[:3], randn(), None))


@long
def test_lengths_and_numbers_that_change_share_their_kernels():
    def f(q, window):
        length, mask = q.size(2), blocks(lambda b, h, i, j: i - j < window, q, q)
        return flex_attention(q, q, q, lambda s, b, h, i, j: s + j / length, mask)

    calls = [lambda n=n: (randn(1, 1, n, 16), n // 3) for n in (20, 40, 50, 33, 64)]
    assert cache_info(against_eager(f, calls)).misses == 2


@long
def test_under_autocast_a_checkpoint_and_a_backward_in_the_call():
    def layer(x):
        x = x.bfloat16() if BEFORE_2_11 else x  # there eager's backward fails on operands that autocast has not cast
        return flex_attention(x, x.cos(), x, lambda score, *point: score.tanh()).sin()

    def program(jit):
        # Eager's gradients are wrong if a score function saves tensors in a checkpoint, so eager goes without.
        run = layer if jit(len) is len else partial(checkpoint, layer, use_reentrant=False)

        def step(q):
            with torch.autocast(DEVICE, torch.bfloat16):
                out = run(q)
            return out.detach(), torch.autograd.grad(out.sum(), q)[0].bfloat16()

        yield from oracle.calling(step, lambda: (randn(1, 1, 20, 16),), 2)(jit)

    f = oracle.check(program, "triton")[-1]
    assert any("flex_attention_backward" in name for name in oracle.kernels(f)[0])


@long
@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter counts bytes")
def test_blocks_that_keep_nothing_are_not_read():
    def f(q, k, limit):
        return flex_attention(q, k, k, block_mask=blocks(lambda b, h, i, j: j < limit, q, k))

    jitted, q, k, read = (
        jit(f, executors=["triton"], strict=True),
        torch.randn(1, 1, 16, 16),
        torch.randn(1, 1, 256, 16),
        {},
    )
    for limit in (1, 256, 64):
        torch.testing.assert_close(jitted(q, k, torch.tensor(limit)), f(q, k, torch.tensor(limit)))
        read[limit] = [each for each in kernel_watch.LAUNCHES if each.name == "fused_flex_attention"][-1].bytes_read
    assert read[256] - read[64] == k[:, :, 64:].nbytes


@long
def test_a_row_with_more_runs_than_slots():
    def f(q, k):
        return flex_attention(q, k, k, block_mask=blocks(lambda b, h, i, j: (j % 64 < 32) | (j > 2150), q, k))

    assert lowered.SLOTS < 2150 // 64
    oracle.check(oracle.calling(f, lambda: [torch.randn(1, 1, n, 16, device=DEVICE) for n in (17, 2200)], 2), "triton")


@long
def test_indices_in_64_bits(monkeypatch):
    monkeypatch.setattr(program, "needs_64_bits", lambda spans: True)
    f = against_dense(VARIANTS["alibi"], lambda: arguments(40, device=DEVICE))
    assert "tl.program_id(0).to(tl.int64)" in oracle.kernels(f)[0]["fused_flex_attention"]


@long
def test_a_kernel_that_is_wrong_hands_over_to_torch(monkeypatch):
    monkeypatch.setattr(forward, "LOG2_E", "1.4")
    with pytest.warns(KernelWarning, match="fused_flex_attention.* failed, so torch runs it: .*differs from torch's"):
        against_dense(VARIANTS["causal"], lambda: arguments(21, device=DEVICE))


@long
def test_results_that_are_only_rounding_errors_pass_the_first_launch():
    # With a single key the softmax is constant, so the gradients of query and key are differences of equal sums.
    against_eager(flex_attention, lambda: (randn(1, 1, 3, 16), randn(1, 1, 1, 16), randn(1, 1, 1, 16)))


@long
@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion ends a process's use of its GPU")
def test_an_index_out_of_range_raises():
    f = jit(lambda q, table, at: flex_attention(q, q, q, lambda s, b, h, i, j: s + table[at[j]]), executors=["triton"])
    q, table = torch.randn(1, 1, 4, 16), torch.randn(3)
    for _ in range(2):
        f(q, table, torch.tensor([0, -3, 2, 1]))
    with pytest.raises(IndexError):
        f(q, table, torch.tensor([0, 3, 2, 1]))


def plan_of(name, length, size=64, dtype=torch.bfloat16, **options):
    f = jit(attend(VARIANTS[name]), executors=["triton"])
    return plan(f, *arguments(length, size, dtype, "meta", heads=8), **options)


def test_the_memory_of_a_plan_grows_with_the_length_and_eagers_with_its_square():
    short, longer = (plan_of("documents", length) for length in (8192, 65536))
    assert longer.peak_bytes == 8 * short.peak_bytes
    assert longer.eager.peak_bytes > 60 * short.eager.peak_bytes
    assert [step.name for step in longer.forward if step.bytes_read > 1 << 22] == ["fused_flex_attention"]


@long
def test_a_second_backward_raises_as_in_eager():
    def program(jit):
        f = jit(lambda q: flex_attention(q, q, q))
        for _ in range(2):
            (grad,) = torch.autograd.grad(f(q := randn(1, 1, 4, 16)).sum(), q, create_graph=True)
            yield grad, oracle.raised((grad + q).sum().backward)

    oracle.check(program, "triton")


@long
def test_layers_with_one_mask_share_its_table():
    def f(x):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 512, 512, x.device)
        for _ in range(3):
            x = flex_attention(x, x, x, block_mask=mask)
        return x

    names = [
        step.name for step in plan(jit(f, executors=["triton"]), torch.empty(1, 2, 512, 64, device="meta")).forward
    ]
    assert [name.rstrip("_12") for name in names] == ["fused_mask_runs", *["fused_flex_attention"] * 3]


@long
def test_deterministic_algorithms_leave_the_gradients_of_captured_tensors_to_torch(request):
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    for name, executor in ("alibi", "torch"), ("causal", "triton"):
        assert [step.executor for step in plan_of(name, 256).backward if "flex" in step.name] == [executor]


@long
def test_float32_follows_torchs_setting_for_tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for allows in (False, True):
        matmul.fp32_precision = "tf32" if allows else "ieee"
        (step,) = (s for s in plan_of("causal", 256, dtype=torch.float32).forward if "flex" in s.name)
        assert ('input_precision="ieee"' in step.source) is not allows


def build():
    """Assert that kernels use tensor cores, fit in shared memory and spill no register. `make bench` builds more."""
    for name, length, size, dtype, device in (
        ("documents", 4096, 128, torch.bfloat16, "H100"),
        ("alibi", 4000, 64, torch.float16, "A100"),
    ):
        made = plan_of(name, length, size, dtype, device=device)
        kernels = [step.build() for step in (*made.forward, *made.backward) if "flex_attention" in step.name]
        assert [*map(attention.faults, kernels)] == [[], []]
    # The compiler is stricter about the types of integers than the interpreter is.
    program.needs_64_bits = lambda spans: True
    f = jit(attend(VARIANTS["causal"]), executors=["triton"], dynamic=True)
    assert all(step.build().kernel for step in plan(f, *arguments(20, 16, torch.float16, "meta")).forward)


@long
def test_the_kernels_build_with_tensor_cores_and_without_spills():
    in_a_process(__name__, "build()")


def launch_directly():
    driver = stub()
    flex._validate_device = lambda *tensors: None
    with counting(Launcher, "_launch") as indirect:
        f = against_dense(VARIANTS["causal"], lambda: arguments(16, dtype=torch.bfloat16), calls=4)
    kernels = sum(map(len, oracle.kernels(f)))
    assert len(driver.launches) - indirect.call_count >= 2 * kernels


@long
@pytest.mark.skipif(DEVICE == "cuda", reason="the real driver is loaded")
def test_linked_code_launches_the_real_binaries():
    in_a_process(__name__, "launch_directly()")


@long
def test_a_decode_step_divides_its_keys_and_replays_as_one_graph(monkeypatch):
    Graphs(monkeypatch, DEVICE)

    def step(q, cache, position):
        mask = create_block_mask(lambda b, h, i, j: j < position + i, None, None, 2, 1100, q.device)
        return flex_attention(q, cache, cache, block_mask=mask, enable_gqa=True)

    f, cache = jit(step, executors=["triton"], strict=True, cuda_graphs=True), randn(1, 1, 1100, 16).detach()
    for position in (5, 0, 700, 1, 300):
        args = randn(1, 3, 2, 16).detach(), cache, torch.tensor(position, device=DEVICE)
        torch.testing.assert_close(f(*args), step(*args), check_stride=True)
    assert [node.op.kind for node in last_traces(f)[-1].nodes] == [Kind.GRAPH]
    assert [step.programs for step in plan(f, *args).forward if "flex" in step.name] == [4]


@long
def test_a_call_that_is_recorded_and_checked_in_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_SCORES", 1000)
    against_dense(VARIANTS["alibi"], lambda: arguments(40, device=DEVICE, heads=4))
