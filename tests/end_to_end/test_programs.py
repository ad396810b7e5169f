import importlib
import pkgutil

import oracle
import programs
import pytest

for module in pkgutil.iter_modules(programs.__path__):
    importlib.import_module(f"programs.{module.name}")


# These programs make CPU tensors, which Triton takes only in its interpreter.
@pytest.mark.parametrize("executor", ["torch", "triton"] if oracle.DEVICE == "cpu" else ["torch"])
@pytest.mark.parametrize(
    "program", oracle.CASES, ids=lambda p: f"{p.__module__.removeprefix('programs.')}.{p.__name__}"
)
def test_program_observes_what_eager_does(program, executor):
    oracle.check(program, executor, may_fall_back=program.may_fall_back)
