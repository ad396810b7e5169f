"""`flex_attention` and `create_block_mask` are recorded whole, are guarded, and refuse what eager refuses."""

import functools
import types

import oracle
import pytest
import torch
from backend_name import BACKEND
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
)

import jitcore
from jitcore.ir.attention import chunks

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
long = pytest.mark.long


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Eager's Dynamo fails on a float that it has seen change."""
    torch._dynamo.reset()


def causal(b, h, i, j):
    return i >= j


def queries(length=8):
    return torch.randn(1, 2, length, 16)


def test_what_the_functions_capture_is_guarded():
    def program(jit):
        config = types.SimpleNamespace(window=2, slopes=torch.rand(2), modify=torch.sin)
        mask = create_block_mask(lambda b, h, i, j: i - j < config.window, None, None, 8, 8, "cpu")
        f = jit(lambda q: flex_attention(q, q, q, lambda s, b, h, i, j: config.modify(s) * config.slopes[h], mask))
        for change in ({}, {"window": 5}, {"slopes": torch.rand(2), "modify": torch.cos}):
            vars(config).update(change)
            yield f(queries()), f(queries())

    oracle.check(program)


@long
@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_only_the_mask_function_decides_what_is_kept(executor):
    counts, indices = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)

    def program(jit):
        f = jit(lambda q, mask: flex_attention(q, q, q, block_mask=mask))
        # The blocks say that only the diagonal is kept, and wholly.
        mask = BlockMask.from_kv_blocks(counts * 0, indices, counts, indices, 32, causal)
        yield f(queries(64), mask), f(queries(64), mask)
        documents = torch.arange(64) // 32
        mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 64, 64, "cpu", 32)
        for _ in range(3):
            yield f(queries(64), mask)
            documents.copy_(documents[torch.randperm(64)])

    oracle.check(program, executor)


@long
@pytest.mark.parametrize("executor", ["triton", "cpp"])
def test_a_function_that_no_kernel_expresses_is_one_node(executor):
    def f(q, table):
        return flex_attention(q.sin(), q, q, lambda s, b, h, i, j: s + (table[i] * table[j]).sum()).cos()

    (jitted,) = oracle.check(oracle.calling(f, lambda: (queries(), torch.randn(8, 3))), executor)
    assert "flex_attention runs as in eager" in jitcore.explain(jitted)


@long
@pytest.mark.parametrize(
    "call",
    [
        # Torch 2.10 does not refuse gradients on a CPU.
        *[lambda q: flex_attention(q.requires_grad_(), q, q)] * (torch.__version__ >= "2.11"),
        lambda q: flex_attention(q, q[:, :1], q[:, :1]),
        lambda q: flex_attention(q, q, q, return_aux=AuxRequest(max_scores=True)),
        lambda q: flex_attention(q, q, q, block_mask=create_block_mask(causal, None, None, 4, 4, "cpu")),
        lambda q: flex_attention(q, q, q, lambda s, b, h, i, j: s + torch.rand(())),
        lambda q: flex_attention(q, q, q, lambda s, b, h, i, j: s + q[0, 0, 0, i + 9]),
        lambda q: flex_attention(q, q, q, lambda s, b, h, i, j: s if i > j else -s),
        lambda q: flex_attention(q, q, q, lambda s, b, h, i, j: 1.0),
        lambda q: create_block_mask(lambda b, h, i, j: i - j, None, None, 4, 4, "cpu"),
    ],
)
def test_eagers_errors(call):
    with pytest.raises(Exception) as expected:
        call(queries())
    f = jitcore.jit(call, executors=["triton"])
    for _ in range(2):
        with pytest.raises(type(expected.value)):
            f(queries())


@long
def test_masks_are_made_as_in_eager(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_SCORES", 100)

    def f(documents):
        mask_mod = and_masks(causal, lambda b, h, i, j: documents[b, i] == documents[b, j])
        length = documents.size(1)
        made = create_block_mask(mask_mod, 2, None, length, length, "cpu", (4, 8))
        of_scores = create_mask(lambda s, b, h, i, j: torch.where(i > j, s, -torch.inf), 1, 2, 3, length, "cpu")
        return made.as_tuple()[:-1], of_scores

    calls = [lambda n=n: (torch.randint(2, (2, n)).sort().values,) for n in (18, 18, 18, 30, 27, 27)]
    oracle.check(oracle.calling(f, calls), "triton")


@long
def test_the_backend_takes_the_operator():
    def f(q, slopes, documents):
        mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, *[q.size(2)] * 2, "cpu")
        return flex_attention(q, q, q, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask)

    compiled = torch.compile(f, backend=BACKEND, fullgraph=True, options={"executors": ["triton"], "strict": True})
    for length in (8, 12, 12):
        args = queries(length), torch.rand(2, requires_grad=True), torch.randint(2, (length,))
        results = [g(*args) for g in (compiled, f)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), args[1]) for y in results), atol=1e-3, rtol=1e-4
        )
    assert "fused_flex_attention_backward (triton)" in jitcore.explain(compiled)


@long
@pytest.mark.filterwarnings("ignore:_compile flag")
def test_a_mask_that_asks_for_dynamo_is_recorded():
    f = jitcore.jit(lambda: create_block_mask(causal, 1, 1, 9, 9, "cpu", 4, _compile=True).kv_indices, strict=True)
    for _ in range(2):
        torch.testing.assert_close(f(), create_block_mask(causal, 1, 1, 9, 9, "cpu", 4).kv_indices)


@long
def test_attention_in_a_branch_of_cond():
    def f(q):
        return torch.cond(q.sum() > 0, lambda: flex_attention(q, q, q), lambda: q.clone())

    oracle.check(oracle.calling(f, [lambda sign=sign: (queries().abs() * sign,) for sign in (-1, 1, -1)]))


@long
def test_what_a_function_leaves_behind_is_as_in_eager():
    def program(jit):
        table, state = functools.cache(lambda n: torch.arange(n) / n), types.SimpleNamespace(calls=0)

        def counting(b, h, i, j):
            state.calls += 1
            return i > j + state.calls

        def f(q):
            return flex_attention(q, q, q, lambda s, b, h, i, j: s + table(8)[j]), create_mask(
                counting, 1, 1, 8, 8, "cpu"
            )

        jitted = jit(f)
        for _ in range(4):
            yield jitted(queries()), table(8), state.calls

    oracle.check(program)
