import re
from pathlib import Path

import pytest
import torch

import jitcore

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.fixture
def run(tmp_path):
    def run_example(name):
        file = tmp_path / "example.py"  # Triton reads a kernel's source from its file
        file.write_text(EXAMPLES[name])
        scope = {"__name__": "example"}
        exec(compile(EXAMPLES[name], str(file), "exec"), scope)
        return scope

    return run_example


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_prints(name, run, capsys):
    run(name)
    assert capsys.readouterr().out


def test_the_examples_of_extension_are_short():
    lengths = [len(code.splitlines()) for name, code in EXAMPLES.items() if name.startswith("extending.md")]
    assert len(lengths) == 3 and max(lengths) < 40


def test_the_example_executor_runs_forward_and_backward(run):
    scope = run("extending.md-0")
    norm, x = scope["norm"], torch.randn(4, 96, device=scope["device"], requires_grad=True)
    torch.nn.init.normal_(norm.weight)
    results = norm(x), torch.nn.functional.rms_norm(x, (96,), norm.weight, 1e-6)
    cotangent = torch.randn_like(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, (x, norm.weight), cotangent)) for y in results))
    steps = jitcore.plan(norm, x)
    assert [step.executor for step in (*steps.forward, *steps.backward)] == ["mine", "mine"]
    assert jitcore.cache_info(norm) == (2, 1, 0)


def test_the_example_pass_replaces(run):
    f, x, w = run("extending.md-1")["f"], torch.randn(4, 4), torch.randn(4, 4)
    torch.testing.assert_close(f(x, w), f.__wrapped__(x, w))
    assert "aten.silu" in str(jitcore.last_traces(f)[-1]) and "aten.sigmoid" not in str(jitcore.last_traces(f)[-1])


def test_the_example_lookaside_is_recorded(run):
    f, x = run("extending.md-2")["f"], torch.randn(8)
    torch.testing.assert_close(f(x), f.__wrapped__(x))
    assert jitcore.cache_info(f) == (2, 1, 0)


@pytest.mark.long
def test_the_demo(capsys):
    from benchmarks import demo

    demo.main()
    assert "every loss and parameter matches eager" in capsys.readouterr().out
