"""Tests of what each stage of the pipeline leaves in a trace, and of how a trace prints."""

import ast
from dataclasses import replace

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE
from programs.autograd import Blend
from programs.founding import column_major_double
from torch.utils.checkpoint import checkpoint

from jitcore import jit, last_backward_traces, last_traces, plan
from jitcore.ir.verifier import InvalidTrace, verify
from jitcore.passes import partition


def traced(fn, *args, executor="torch"):
    f = jit(fn, executors=[executor], strict=True)
    f(*args), f(*args)
    return f


def ops(trace):
    return [str(node.op) for node in trace.nodes]


def transposed(*shape, **options):
    return torch.randn(shape[::-1], device=DEVICE, **options).permute(*reversed(range(len(shape))))


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_output_proxies_of_every_stage_carry_eagers_strides(executor):
    def program(x, y):
        wrong_fakes = F.logsigmoid(x), x.copysign(y), column_major_double(y)
        return torch.ones_like(x), (x * y).sum(1), x[::2].t(), (x + 1).relu_(), x.softmax(0), *wrong_fakes

    x, y = transposed(4, 6, requires_grad=True), torch.randn(4, 6, device=DEVICE)
    stages = last_traces(traced(program, x, y, executor=executor))
    assert [trace.stage for trace in stages[:2]] == ["record", "lower"] and len(stages) > 5
    for trace in stages:
        assert [(p.shape, p.strides) for p in trace.outputs] == [(t.shape, t.stride()) for t in program(x, y)]
        assert [p.strides for p in trace.inputs] == [x.stride(), y.stride()]
        verify(trace)


def test_a_trace_shows_layouts_lines_stages_and_kernel_contents():
    def block(x, bias):
        hidden = (x + bias).relu()
        return hidden.sum(-1)

    f = traced(block, transposed(4, 6, requires_grad=True), torch.randn(6, device=DEVICE), executor="triton")
    source, executed = last_traces(f)[0], last_traces(f)[-1]
    assert "def block(x, bias):" in str(source) and "float32[4, 6] strides (1, 4)" in str(source)
    assert "hidden = torch.Tensor.relu(" in str(source) and "test_traces.py:" in str(source)
    assert "return hidden.sum(-1)" in str(executed) and "prims.maximum" in str(executed)
    assert all(f"# stage: {trace.stage}" in str(trace) for trace in (*last_traces(f), *last_backward_traces(f)))
    assert "def prologue" in source.prologue and "def epilogue" in source.epilogue
    assert all("@triton.jit" in kernel for kernel in executed.kernels.values()) and executed.kernels


def test_awkward_names_and_text_still_print_as_python():
    def program(torch_, table):
        aten = F = torch_["class"].sin()
        return aten + F + table["a\nb\"'"] * table[3]

    table = {"a\nb\"'": torch.ones(2), 3: torch.ones(2)}
    for trace in last_traces(traced(program, {"class": torch.ones(2)}, table)):
        oracle.assert_binds_names_once(trace)
        ast.parse(trace.prologue)


def test_an_op_that_returns_its_input_defines_nothing():
    source = last_traces(traced(lambda x: x.to(x.dtype).contiguous().sin(), torch.ones(2)))[0]
    assert [len(node.outputs) for node in source.nodes] == [0, 0, 1]


def test_a_branch_is_a_check_inside_one_trace():
    source = last_traces(traced(lambda x: x.sin() if x.sum() > 0 else x, torch.ones(2)))[0]
    assert ops(source)[-3:] == ["operator.truth", "prims.check", "torch.Tensor.sin"]


def test_a_function_has_sub_traces_and_fuses_with_its_neighbours():
    x = torch.randn(8, device=DEVICE, requires_grad=True)
    f = traced(lambda x: Blend.apply(x.sin(), x).exp(), x, executor="triton")
    assert all(f"def Blend_{side}(" in str(last_traces(f)[0]) for side in ("forward", "backward"))
    assert [len(kernels) for kernels in oracle.kernels(f)] == [1, 1]


def test_dead_code_and_common_subexpressions():
    def program(x):
        x.cos(), torch.rand(2), x.clone().add_(1)
        return x.sin() * x.sin()

    f = traced(program, torch.ones(2))
    assert ops(last_traces(f)[-1]) == ["aten.rand.default", "aten.sin.default", "aten.mul.Tensor"]


def test_a_write_separates_equal_expressions():
    f = traced(lambda x: x.sin() + x.add_(1).sin(), torch.ones(2))
    assert ops(last_traces(f)[-1]).count("aten.sin.default") == 2


def test_values_are_freed_after_their_last_use():
    executed = last_traces(traced(lambda x: x.sin().cos().exp(), torch.ones(2)))[-1]
    assert [node.frees for node in executed.nodes] == [(), executed.nodes[0].outputs, executed.nodes[1].outputs]


def test_the_cut_recomputes_what_fuses_and_saves_what_does_not():
    def program(x):
        return x.sin().cos().sin().cos()

    x = torch.empty(1 << 20, device="meta", requires_grad=True)
    assert plan(jit(program, executors=["triton"]), x).saved_bytes == x.nbytes
    assert plan(jit(program, executors=["torch"]), x).saved_bytes == 4 * x.nbytes


def test_a_checkpointed_block_saves_only_its_inputs():
    def block(x, w):
        return ((x @ w).tanh() @ w).tanh() @ w

    x, w = torch.randn(64, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    assert plan(lambda x, w: checkpoint(block, x, w, use_reentrant=False), x, w).saved_bytes == x.nbytes + w.nbytes
    assert plan(block, x, w).saved_bytes == 3 * x.nbytes + w.nbytes


def test_overwriting_an_input_that_only_the_fused_backward_needs(monkeypatch):
    # Only on a GPU, where NumPy cannot reach it, does a backward recompute from such an input.
    monkeypatch.setattr(partition, "_REACHABLE_BY_NUMPY", ())
    f = jit(lambda x: (x * 2).sin().sum(0), executors=["triton"], strict=True)

    def step():
        leaf = torch.ones(2, 70_000, dtype=torch.float64, device=DEVICE, requires_grad=True)
        out = f(x := leaf * 1)
        x.zero_()
        out.sum().backward()
        torch.testing.assert_close(leaf.grad, torch.full_like(leaf, 2 * torch.tensor(2.0).double().cos().item()))

    step()
    with pytest.raises(RuntimeError, match="Eager would not have needed it"):
        step()
    step(), step()


def swap(nodes, a, b):
    nodes[a], nodes[b] = nodes[b], nodes[a]
    return nodes


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda t: replace(t, nodes=t.nodes[1:]), "undefined"),
        (lambda t: replace(t, nodes=[t.nodes[0], *t.nodes]), "defined twice"),
        (lambda t: replace(t, nodes=[replace(t.nodes[0], frees=t.nodes[0].outputs), *t.nodes[1:]]), "freed"),
        (lambda t: replace(t, nodes=swap(list(t.nodes), 0, 1)), "other writes"),
        (lambda t: replace(t, outputs=t.inputs), "dtype or layout"),
    ],
)
def test_the_verifier_names_what_a_pass_broke(damage, complaint):
    lowered = last_traces(traced(lambda x: (x.sin() + x.add_(1)).sum(0), torch.ones(2, 2)))[1]
    verify(lowered, lowered)
    with pytest.raises(InvalidTrace, match=complaint):
        verify(damage(lowered), lowered)


def test_a_layout_is_checked_at_run_time_only_if_the_recording_did_not_see_it():
    f = jit(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q).transpose(1, 2) + 1)
    f(torch.randn(1, 2, 4, 8, requires_grad=True))
    (attention,) = (node for node in last_traces(f)[-1].nodes if "attention" in node.op.name)
    seen, _ = attention.outputs
    assert attention.unverified and attention.confirmed == {seen.name}
    assert "prims.conform" not in [node.op.name for node in last_traces(f)[-1].nodes]
