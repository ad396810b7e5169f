"""The stride rules, against real eager ops and brute force."""

import pytest
import torch

from jitcore.ir import layout

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
settings = hypothesis.settings(max_examples=400, deadline=None, derandomize=True)


@st.composite
def tensors(draw, shape):
    """Broadcastable to `shape`, in any order of dimensions, with gaps and zero strides."""
    sizes = [draw(st.sampled_from([size, size, size, 1])) for size in shape[draw(st.sampled_from([0, 0, 0, 1])) :]]
    strides, step = [0] * len(sizes), 1
    for dim in draw(st.permutations(range(len(sizes)))):
        strides[dim] = step * draw(st.sampled_from([1, 1, 1, 1, 2, 0]))
        step = max(step, strides[dim] * sizes[dim])
    return torch.zeros(step + 1).as_strided(sizes, strides)


shapes = st.lists(st.integers(1, 4), min_size=1, max_size=5)


def layout_of(tensor):
    return tuple(tensor.shape), tensor.stride()


@settings
@hypothesis.given(shapes.flatmap(lambda shape: st.tuples(tensors(shape), tensors(shape), tensors(shape))))
def test_pointwise_strides_are_eagers(operands):
    a, b, c = operands
    for result, args in ((a.sin(), [a]), (a + b, [a, b]), (a * 2, [a, torch.zeros(())]), (a.addcmul(b, c), [a, b, c])):
        assert layout.pointwise_strides(tuple(result.shape), [*map(layout_of, args)]) == result.stride()


@settings
@hypothesis.given(shapes.flatmap(tensors))
def test_preserved_strides_and_overlap_are_eagers(x):
    assert layout.preserved_strides(*layout_of(x)) == x.clone().stride()
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride()).unique()
    assert layout.may_overlap(*layout_of(x)) == (len(addresses) < x.numel())
    assert layout.distinct_elements(*layout_of(x)) == len(addresses)
