"""Each program of `tests/programs` observes under jitcore what it observes in eager."""

import importlib
import os
import pkgutil
import subprocess
import sys

import oracle
import programs
import pytest

from jitcore.passes import reuse_buffers

for module in pkgutil.iter_modules(programs.__path__):
    importlib.import_module(f"programs.{module.name}")


def name_of(program):
    return f"{program.__module__.removeprefix('programs.')}.{program.__name__}"


def marked_if_slow(program):
    """Programs that train or loop launch many kernels, each of which takes Triton's interpreter a while."""
    slow = ("autograd", "dynamic", "graph", "segments", "training", "transforms", "unasked", "whole_step")
    is_slow = program.__module__.removeprefix("programs.") in slow
    return pytest.param(program, marks=pytest.mark.long if is_slow else ())


@pytest.mark.parametrize("program", oracle.CASES, ids=name_of)
def test_a_program_under_torch(program):
    oracle.check(program, "torch", may_fall_back=program.may_fall_back)


# The programs make CPU tensors, which Triton takes only in its interpreter. A process that has a GPU compiles instead,
# so there they run in a second process that sees none. `tests/gpu` also runs many of them on the GPU itself.
if oracle.DEVICE == "cpu":

    @pytest.mark.parametrize("program", [*map(marked_if_slow, oracle.CASES)], ids=name_of)
    def test_a_program_under_triton(program, monkeypatch):
        monkeypatch.setattr(reuse_buffers, "_LEAST_SPARE", 0)  # so that these small tensors are overwritten too
        oracle.check(program, "triton", may_fall_back=program.may_fall_back)

else:

    def test_the_programs_under_tritons_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_a_program_under_triton"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        done = subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
        assert done.returncode == 0 and f"{len(oracle.CASES)} passed" in done.stdout, done.stdout[-4000:]
