"""The ops of `torch.func` transforms and of `torch.autograd.grad` reach the ATen traces."""

import threading

import oracle
import pytest
import torch
from processes import in_a_process
from programs import transforms
from torch.func import functionalize, grad, vjp, vmap

import jitcore
from jitcore.ir.trace import Kind

LOWERED_WHOLE = [
    pytest.param(transforms.per_sample_gradients_of_a_module, marks=pytest.mark.long),
    transforms.a_constant_has_no_tangent_even_beside_an_infinity,
    pytest.param(transforms.a_transform_takes_any_batch_size_and_number, marks=pytest.mark.long),
    transforms.an_ensemble_updates_its_statistics,
    transforms.a_loss_on_the_slope_of_an_argument,
]


@pytest.mark.parametrize("program", LOWERED_WHOLE)
def test_no_transform_or_gradient_is_left_to_eager(program):
    (f,) = oracle.check(program, exact_strides=True)
    opaque = [node for node in jitcore.last_traces(f)[-1].nodes if node.observed and node.op.kind is Kind.OPAQUE]
    assert [node.op.fn for node in opaque] in ([], [torch.Tensor.requires_grad_])
    assert jitcore.cache_info(f).misses <= 2


def test_a_function_and_its_derivative_fuse_into_one_kernel():
    slopes = vmap(grad(lambda x: (x.tanh() * x).sum()))
    (f,) = oracle.check(oracle.calling(slopes, lambda: (torch.randn(4, 3, device=oracle.DEVICE),)), "triton")
    (kernel,) = oracle.kernels(f)[0]
    assert "tanh" in kernel


def test_the_ops_before_a_transform_with_a_boundary_inside_are_compiled():
    lock = threading.Lock()

    def locked(x):
        y = x.sin()
        with lock:
            return (y * x).sum()

    program = oracle.calling(lambda x: grad(locked)(x.exp().cos() * 2).cos(), lambda: (torch.randn(3),), calls=4)
    (f,) = oracle.check(program, "triton" if oracle.DEVICE == "cpu" else "torch", may_fall_back=True)
    assert "compiling it failed" not in jitcore.explain(f) and "3 ops, and then a boundary" in jitcore.explain(f)


def test_planning_a_transform_undoes_its_writes():
    total = torch.zeros(4, 3)
    plan = jitcore.plan(jitcore.jit(vmap(lambda row, x: row.add_(grad(torch.sum)(x)))), total, torch.randn(4, 3))
    assert "add" in str(plan) and not total.any()


def first_transform_of_the_process():
    f = jitcore.jit(vmap(grad(torch.sum)), strict=True)
    for _ in range(2):
        assert f(torch.zeros(2, 3)).eq(1).all()
    assert jitcore.cache_info(f).hits == 1


@pytest.mark.long
def test_a_transform_compiles_before_torch_has_imported_what_it_needs():
    in_a_process("test_transforms", "first_transform_of_the_process()")


def test_what_cannot_be_recorded_is_named_as_the_user_wrote_it():
    with pytest.raises(jitcore.TraceError, match=r"it uses torch\.func\.functionalize"):
        jitcore.jit(functionalize(torch.sin), strict=True)(torch.ones(2))
    _, pull = vjp(torch.sin, torch.ones(2))
    with pytest.raises(jitcore.TraceError, match=r"torch\.func transform that began outside the call"):
        jitcore.jit(pull, strict=True)(torch.ones(2))
    assert not transforms.is_in_a_transform()
