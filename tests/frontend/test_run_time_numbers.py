"""Tests that a run-time number is an exact, equal and distinct copy, and that jitcore copes if it cannot make one."""

import math
import sys

import pytest
import torch

import jitcore
from jitcore.frontend.dynamic import numbers
from jitcore.frontend.dynamic.numbers import distinct_copy


@pytest.fixture
def uncached_copier():
    """Make `numbers` choose its way to copy small ints again, both during the test and after it."""
    numbers._small_int_copier.cache_clear()
    yield
    numbers._small_int_copier.cache_clear()


def assert_copies_ints():
    for value in (*range(-300, 300), 2**30 - 1, 2**30, -(2**30), 2**100):
        first, second = distinct_copy(value), distinct_copy(value)
        assert type(first) is int and first is not second and first is not value
        assert (first, hash(first), str(first), bool(first)) == (value, hash(value), str(value), bool(value))
        assert (first + 1, -first, first * 2**70) == (value + 1, -value, value * 2**70)


def test_every_int_has_a_distinct_copy():
    assert_copies_ints()


def test_a_subclass_of_int_can_be_made_from_a_copy_of_zero():
    class Tagged(int):
        pass

    for _ in range(100):
        del [int("7" * 5) for _ in range(10)][:]  # leaves digits in the memory that the copy gets
        assert vars(Tagged(distinct_copy(0))) == {}


@pytest.mark.parametrize("value", [0.0, -0.0, math.nan, math.inf, 1j, "ab"])
def test_other_scalars_have_distinct_copies(value):
    copy = distinct_copy(value)
    assert type(copy) is type(value) and copy is not value and repr(copy) == repr(value)


def test_the_empty_string_has_no_distinct_copy():
    assert distinct_copy("") is None


def test_memory_is_overwritten_only_on_a_python_that_leaves_no_other_way():
    expected = numbers._unmarshal_small_int if sys.version_info < (3, 14) else numbers._overwrite_new_int
    assert numbers._small_int_copier() is expected


def test_overwriting_serves_where_marshal_gives_shared_ints(uncached_copier, monkeypatch):
    monkeypatch.setattr(numbers, "_unmarshal_small_int", int)
    assert numbers._small_int_copier() is numbers._overwrite_new_int
    assert_copies_ints()


@pytest.mark.parametrize("offset, size", [(0, -4), (-8, 8), (4, -8)])
def test_nothing_is_overwritten_if_ints_have_another_layout(offset, size, uncached_copier, monkeypatch):
    monkeypatch.setattr(numbers, "_unmarshal_small_int", int)
    monkeypatch.setattr(numbers, "_overwrite_new_int", lambda value: pytest.fail("it wrote to an int"))
    monkeypatch.setattr(numbers, "_PAYLOAD_OFFSET", numbers._PAYLOAD_OFFSET + offset)
    monkeypatch.setattr(numbers, "_PAYLOAD_SIZE", numbers._PAYLOAD_SIZE + size)
    assert distinct_copy(3) is None and distinct_copy(1000) == 1000


def test_small_ints_are_specialized_if_they_cannot_be_copied(monkeypatch):
    monkeypatch.setattr(numbers, "_small_int_copier", lambda: int)

    def scale(x, factor):
        return x * factor + x.argmax().item() + x.shape[0] + 3

    jitted = jitcore.jit(scale, executors=["torch"], strict=True)
    for size, factor in ((2, 3), (3, 4), (4, 3), (5, 5), (3, 2)):
        x = torch.arange(float(size))
        torch.testing.assert_close(jitted(x, factor), scale(x, factor))
