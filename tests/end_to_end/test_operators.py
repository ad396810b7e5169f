"""PyTorch's own operator samples under Triton. `make test` takes every twelfth op, and `make test-ops` all."""

import pytest
from operator_samples import CASES, sweep


@pytest.mark.filterwarnings("ignore", "error::jitcore.KernelWarning")
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_operator(op, dtype):
    sweep(op, dtype, "triton")
