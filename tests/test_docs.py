import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_prints(name, capsys):
    exec(EXAMPLES[name], {"__name__": "example"})
    assert capsys.readouterr().out


def test_the_demo(capsys):
    from benchmarks import demo

    demo.main()
    assert "every loss and gradient matches eager" in capsys.readouterr().out
