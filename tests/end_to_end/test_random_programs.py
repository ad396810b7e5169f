import pytest
import random_histories
import random_programs

hypothesis = pytest.importorskip("hypothesis")


@pytest.mark.filterwarnings("ignore:An output with", "ignore:var")
@hypothesis.settings(max_examples=150, deadline=None, derandomize=True, database=None)
@hypothesis.given(hypothesis.strategies.randoms(use_true_random=True))
def test_a_random_program_matches_eager(rng):
    random_programs.check(rng)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:An output with", "ignore:var")
@hypothesis.settings(max_examples=25, deadline=None, derandomize=True, database=None)
@hypothesis.given(hypothesis.strategies.randoms(use_true_random=True))
def test_a_random_program_matches_eager_as_its_sizes_change(rng):
    random_programs.check(rng, vary=True)


@pytest.mark.long
@pytest.mark.skipif(not random_programs.ON_CPU, reason="the programs are made on the GPU")
@pytest.mark.filterwarnings("ignore:An output with", "ignore:var")
@hypothesis.settings(max_examples=50, deadline=None, derandomize=True, database=None)
@hypothesis.given(hypothesis.strategies.randoms(use_true_random=True))
def test_a_random_program_matches_eager_as_cpp(rng):
    random_programs.check(rng, rng.random() < 0.2, ["cpp"])


@pytest.mark.long
def test_random_histories_match_eager():
    assert random_histories.main(150) == 0
