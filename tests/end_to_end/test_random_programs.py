import forced_boundaries
import pytest
import random_histories
import random_programs
import random_widened

from jitcore.frontend.guards.tracker import SourceTracker

hypothesis = pytest.importorskip("hypothesis")


@pytest.mark.long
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


widened = pytest.mark.filterwarnings("ignore")  # many of these programs fall back, or make torch warn
on_cpu = pytest.mark.skipif(not random_programs.ON_CPU, reason="the programs are made on the CPU")


@widened
@on_cpu
@pytest.mark.parametrize("kind, count", [("objects", 40), ("refusals", 12), ("extremes", 8)])
def test_widened_programs_match_eager(kind, count):
    assert random_widened.run((seed, kind, "torch") for seed in range(count)) == 0


@widened
@on_cpu
@pytest.mark.long
def test_more_widened_programs_match_eager():
    assert random_widened.run(random_widened.jobs(400)) == 0


@widened
@on_cpu
def test_the_widened_programs_notice_a_missing_guard(monkeypatch):
    monkeypatch.setattr(SourceTracker, "guard_value", lambda *args, **kwargs: None)
    monkeypatch.setattr(random_widened, "MOST_SHRUNK", 0)
    assert random_widened.run((seed, "objects", "torch") for seed in range(10)) == 1


@widened
@on_cpu
@pytest.mark.parametrize("first, count", [(1, 12), pytest.param(100, 200, marks=pytest.mark.long)])
def test_random_programs_match_eager_with_forced_boundaries(first, count):
    assert forced_boundaries.main(count, first) == 0
