"""Plans for the fake H100. Importing this patches torch, so it needs a process of its own."""

from benchmarks import fake_h100  # noqa: F401  isort: skip  (must precede torch)

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from jitcore import plan


def left_to_torch(fn, dtype, layout, dtype_of_parameters=torch.float32):
    """Return the names of the backward's ops that no kernel takes."""
    with FakeTensorMode():
        x = torch.empty(4, 8, 6, 6, dtype=dtype, device="cuda", memory_format=layout, requires_grad=True)
        vectors = [torch.empty(8, dtype=dtype_of_parameters, device="cuda", requires_grad=n < 2) for n in range(4)]
    return [step.name for step in plan(fn, x, *vectors).backward if step.executor == "torch"]


def check():
    """Assert that torch runs a backward only where its CUDA kernel gives a result that a rule would not."""
    usual, last = torch.contiguous_format, torch.channels_last

    def pool(padding):
        return lambda x, *_: F.avg_pool2d(x, 3, 1, padding)

    assert left_to_torch(pool((0, 1)), torch.float32, last) == ["aten.avg_pool2d_backward.default"]
    assert left_to_torch(pool(1), torch.float32, usual) == left_to_torch(pool(0), torch.float32, last) == []
    for training in (False, True):

        def norm(*operands, training=training):
            return torch.native_batch_norm(*operands, training, 0.1, 1e-5)[0].relu()

        assert left_to_torch(norm, torch.bfloat16, usual) == ["aten.native_batch_norm_backward.default"]
        assert left_to_torch(norm, torch.bfloat16, last) == left_to_torch(norm, torch.float32, usual) == []
        assert left_to_torch(norm, torch.bfloat16, usual, torch.bfloat16) == []
