"""Transforms, control flow and gradients under `torch.compile` with the jitcore backend."""

import oracle
import pytest
import test_control_flow as control_flow
import torch
from backend_name import BACKEND
from programs import transforms
from torch.func import grad, vmap

import jitcore

pytestmark = pytest.mark.long


def compile_strictly(fn):
    return torch.compile(fn, backend=BACKEND, options={"strict": True})


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "program",
    [
        transforms.per_sample_gradients_of_a_module,
        transforms.the_function_from_vjp_is_called_in_the_call_and_after_it,
        transforms.dual_tensors,
        control_flow.both_branches_share_a_recording_and_give_each_parameter_a_gradient,
        control_flow.any_number_of_rounds_shares_a_recording,
        transforms.a_loss_on_the_slope_of_an_argument,
    ],
)
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")  # as it would say of our own autograd nodes
def test_a_program_matches_eager_and_hits(program):
    compiled = []
    got = oracle.observe(program, lambda fn: compiled.append(compile_strictly(fn)) or compiled[-1])
    for pair in zip(oracle.observe(program, lambda fn: fn), got, strict=True):
        oracle.assert_same(*pair)
    assert all(jitcore.cache_info(fn).hits for fn in compiled)


def test_an_error_in_a_graph_leaves_the_transforms():
    table = torch.randn(4)
    f = compile_strictly(vmap(grad(lambda x, index: (x * table.gather(0, index[None])).sum())))
    with pytest.raises(RuntimeError, match="out of bounds"):
        f(torch.randn(2, 3), torch.tensor([0, 9]))
    with torch.autograd.graph.save_on_cpu():  # this raises inside `grad`
        assert not transforms.is_in_a_transform()
    torch.testing.assert_close(f(torch.randn(2, 3), torch.tensor([0, 1])), table[:2, None].expand(2, 3))
