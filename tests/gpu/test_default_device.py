"""The programs of `tests/programs` that fuse most, with the GPU as the default device and Triton's real kernels."""

import importlib

import oracle
import pytest
import torch

MODULES = [importlib.import_module(f"programs.{name}").__name__ for name in ("founding", "layout", "numerics")]
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.mark.parametrize("program", [p for p in oracle.CASES if p.__module__ in MODULES], ids=lambda p: p.__name__)
def test_a_program_on_the_gpu(program):
    with torch.device("cuda"):
        oracle.check(program, "triton", may_fall_back=program.may_fall_back)
