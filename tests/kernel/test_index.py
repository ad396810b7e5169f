"""The index algebra, against brute force."""

import itertools

import pytest

from jitcore.kernel import index as indices

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
settings = hypothesis.settings(max_examples=400, deadline=None, derandomize=True)


def value(index, point):
    def base(digit):
        return point[digit.base] if isinstance(digit.base, indices.Variable) else value(digit.base, point)

    return index.constant + sum(base(digit) // digit.divisor % digit.size * scale for digit, scale in index.terms)


@settings
@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 24)), min_size=1, max_size=2),
    st.integers(0, 30),
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=3),
)
def test_simplified_digits_keep_their_values(terms, constant, steps):
    variables = [indices.Variable(f"d{n}", size) for n, (size, _) in enumerate(terms)]
    index = indices.combine([*map(indices.of, variables)], [scale for _, scale in terms], constant)
    points = [dict(zip(variables, at)) for at in itertools.product(*(range(v.size) for v in variables))]
    for divisor, size in steps:
        expected, index = [value(index, point) // divisor % size for point in points], index.floordiv_mod(divisor, size)
        assert [value(index, point) for point in points] == expected and max(expected) <= index.largest
