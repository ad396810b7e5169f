import subprocess
import sys

import kernel_watch
import oracle
import pytest
import torch
import torch.nn.functional as F
from backend_name import BACKEND
from oracle import DEVICE
from programs.autograd import Blend
from torch.utils.checkpoint import checkpoint

import jitcore
from jitcore.backend import backend
from jitcore.executors.triton.variant import Binary
from jitcore.inspection import owners


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def block(x, w):
    hidden = checkpoint(lambda t: F.gelu(t * w), x, use_reentrant=False)
    return Blend.apply(hidden, x).softmax(-1) + torch.ones_like(x)


def test_the_backend_launches_fused_kernels_and_matches_eager(monkeypatch):
    launched, launch = [], Binary.__call__
    monkeypatch.setattr(Binary, "__call__", lambda self, *args: launched.append(self) or launch(self, *args))
    sizes = iter([4, 4, 6, 6, 8, 8] * 2)

    def arguments():
        return torch.randn(5, next(sizes), device=DEVICE).t().requires_grad_(), torch.randn(5, device=DEVICE)

    program, options = oracle.calling(block, arguments, calls=6), {"executors": ["triton"], "strict": True}
    expected = oracle.observe(program, lambda fn: fn)
    got = oracle.observe(program, lambda fn: torch.compile(fn, backend=BACKEND, options=options, fullgraph=True))
    for pair in zip(expected, got, strict=True):
        oracle.assert_same(*pair)
    assert any("libdevice.erf" in kernel.source and "tl.sum" in kernel.source for kernel in launched)
    assert kernel_watch.new_fault(0) is None


def test_an_unknown_option_lists_the_valid_ones():
    # In its own process: after any backend raises, Dynamo's frame hook stays on, and every call uses up C stack.
    script = (
        "import torch, jitcore.backend\n"
        "torch.compile(lambda x: x + 1, backend=jitcore.backend.backend, options={'fast': True})(torch.ones(2))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "unknown option 'fast'; the valid ones are executors" in done.stderr


@pytest.mark.parametrize(
    ("mode", "has_graphs"), [("reduce-overhead", True), ("max-autotune", True), ("max-autotune-no-cudagraphs", False)]
)
def test_the_modes_of_torch_compile(mode, has_graphs):
    f = torch.compile(lambda x: x.sin() * 2, backend=BACKEND, mode=mode)
    for _ in range(3):
        x = torch.randn(3, device=DEVICE)
        torch.testing.assert_close(f(x), x.sin() * 2)
    assert [cache.options.cuda_graphs for cache in owners.caches(f)] == [has_graphs]
    assert jitcore.cache_info(f) == (2, 1, 0)


def test_an_unknown_mode_lists_the_valid_ones():
    with pytest.raises(ValueError, match="unknown mode 'fast'; the valid ones are 'default', .*'reduce-overhead'"):
        backend(torch.fx.symbolic_trace(torch.nn.ReLU()), [], mode="fast")
