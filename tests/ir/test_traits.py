"""The table of op traits agrees with torch, and a custom op's name decides nothing."""

import operator
from fnmatch import filter as matching

import oracle
import pytest
import torch
import torch.nn.functional as F

import jitcore
from jitcore.ir import traits
from jitcore.ir.trace import Kind
from jitcore.ir.traits import Trait

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("fn", "present", "absent"),
    [
        (aten.add.Tensor, Trait.ATEN | Trait.POINTWISE, Trait.WRITES | Trait.CUSTOM | Trait.VIEW),
        (aten.add_.Tensor, Trait.WRITES | Trait.IN_PLACE, Trait.VIEW),
        (aten.transpose.int, Trait.VIEW, Trait.WRITES),
        (aten.native_dropout.default, Trait.DRAWS, Trait.WRITES),
        (aten.native_batch_norm.default, Trait.WRITES | Trait.UPDATES_STATISTICS, Trait.BACKWARD),
        (aten.nonzero.default, Trait.DATA_DEPENDENT_SIZES, Trait.DRAWS),
        (aten.count_nonzero.default, Trait.ATEN, Trait.DATA_DEPENDENT_SIZES),
        (aten.gather.default, Trait.TAKES_INDICES | Trait.CHECKS_VALUES, Trait.SYNCHRONISES),
        (aten.slice_scatter.default, Trait.ATEN, Trait.CHECKS_VALUES),
        (aten.linalg_cholesky_ex.default, Trait.SYNCHRONISES | Trait.REJECTS_FLOATS, Trait.MATMUL),
        (aten.linalg_vector_norm.default, Trait.ATEN, Trait.SYNCHRONISES),
        (aten.bmm.default, Trait.MATMUL, Trait.CONVOLUTION),
        (torch.ops.c10d.allreduce_.default, Trait.COLLECTIVE | Trait.WRITES | Trait.CUSTOM, Trait.ATEN),
        (torch.ops._c10d_functional.wait_tensor.default, Trait.CUSTOM, Trait.COLLECTIVE),
        (F.conv2d, Trait.CONVOLUTION, Trait.ATEN),
        (F.multi_head_attention_forward, Trait.ATTENTION, Trait.ATEN),
        (torch.Tensor.chunk, Trait.SPLITS, Trait.WRITES),
        (torch.linalg.solve, Trait.REJECTS_FLOATS, Trait.DRAWS),
        (operator.iadd, Trait.IN_PLACE, Trait.ATEN),
        (torch.Tensor.__invert__, Trait(0), Trait.IN_PLACE),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_the_traits_of_an_operator(fn, present, absent):
    assert traits.of(fn) & (present | absent) == present


def test_every_name_in_the_table_is_one_of_torchs():
    names = {name.partition("::")[2].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    names |= {*dir(torch), *dir(torch.Tensor), *dir(operator)}
    patterns = [pattern for row in traits._BY_NAME.values() for pattern in row.split()]
    assert [pattern for pattern in patterns if not matching(names, pattern)] == []


def test_a_function_of_the_users_has_no_traits_whatever_its_name():
    def batch_norm(x):
        return x

    assert (traits.of(batch_norm), traits.name(batch_norm)) == (Trait(0), "")


@pytest.mark.parametrize("name", ["learnnorm", "split_attention", "batch_norm", "mm"])
def test_the_name_of_a_custom_op_decides_nothing(name):
    @torch.library.custom_op(f"test_traits::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    op.register_fake(torch.empty_like)
    assert traits.of(getattr(torch.ops.test_traits, name).default) == Trait.CUSTOM
    (f,) = oracle.check(oracle.calling(lambda x: op(x.sin()).cos(), lambda: (torch.randn(3, 4).t(),)))
    (node,) = (node for node in jitcore.last_traces(f)[-1].nodes if name in node.op.name)
    assert node.op.kind is Kind.LIBRARY


def test_an_op_that_returns_a_list_but_does_not_split_keeps_its_sizes_dynamic():
    (f,) = oracle.check(oracle.calling(torch.gradient, [lambda n=n: (torch.randn(n),) for n in range(5, 15)]))
    assert jitcore.cache_info(f).misses <= 3


def test_a_packet_may_have_lost_an_overload():
    kept, lost = (torch.library.Library("test_traits", "FRAGMENT") for _ in range(2))
    kept.define("shrunk(Tensor x) -> Tensor")
    lost.define("shrunk.two(Tensor x, Tensor y) -> Tensor")
    packet = torch.ops.test_traits.shrunk
    lost._destroy()
    assert traits.of(packet) == Trait.CUSTOM
