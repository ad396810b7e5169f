"""Every region of the workloads and of the operator sweep, built by the real nvFuser and compared with eager."""

import random

import operator_samples
import oracle
import pytest
import random_programs
import torch
import torch.nn.functional as F
from harness import UnderTest, fused
from oracle import DEVICE
from torch.utils._pytree import tree_map_only

from benchmarks.workloads import WORKLOADS
from jitcore import jit, last_backward_traces, last_traces
from jitcore.executors import launcher
from jitcore.executors.triton import TritonExecutor
from jitcore.ir.trace import Kind


def inputs(name, dtype):
    def convert(t):
        return t.detach().to(dtype).requires_grad_(t.requires_grad) if t.is_floating_point() else t

    return tree_map_only(torch.Tensor, convert, WORKLOADS[name].make_inputs(DEVICE, "tiny"))


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name):
    fused(WORKLOADS[name].fn, lambda: inputs(name, torch.float32), calls=3)


def primitives(f, traces, executor):
    """How many primitives an executor has run in the kernels of a call's forward or backward."""
    checked = {signature for signature, _ in launcher._CHECKED}  # a Triton program is verified binary by binary

    def has_run(kernel):
        own = f._cache.last.linker.launcher(kernel)
        return own.executors[0].name == executor and (own.program.verified or kernel.signature in checked)

    kernels = [node.op.description for node in traces[-1].nodes if node.op.kind is Kind.KERNEL]
    return sum(len(kernel.region.nodes) for kernel in kernels if has_run(kernel))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama_block", "gpt2_block"])
def test_nvfuser_accepts_nine_tenths_of_what_triton_does(name, dtype, monkeypatch):
    # At these sizes Triton would also take the matrix products, which nvFuser is never offered.
    monkeypatch.setattr(TritonExecutor, "_fuses_product", lambda *_: False)
    counts = {}
    for label, executor in (("triton", "triton"), ("nvfuser", UnderTest())):
        f = jit(WORKLOADS[name].fn, executors=[executor], strict=True)
        for _ in range(2):
            out = f(*inputs(name, dtype))
            out.backward(torch.randn_like(out))
        counts[label] = [primitives(f, traces(f), label) for traces in (last_traces, last_backward_traces)]
    print(name, dtype, counts)
    assert all(ours >= 0.9 * theirs > 0 for ours, theirs in zip(counts["nvfuser"], counts["triton"])), counts


@pytest.mark.filterwarnings("ignore", "error::jitcore.KernelWarning")
@pytest.mark.parametrize(("op", "dtype"), operator_samples.CASES)
def test_operator(op, dtype):
    executor = UnderTest()
    operator_samples.sweep(op, dtype, executor)
    for kernel, _ in executor.declined:  # only for what nvFuser does not have
        values = [value for node in kernel.region.nodes for value in (*node.inputs, *node.outputs)]
        lacking = any(v.dtype in (torch.uint8, torch.int8, torch.int16) or v.ndim > 8 for v in values)
        assert lacking or "prims.hypot" in str(kernel.region), kernel.region


@pytest.mark.filterwarnings("ignore:An output with", "ignore:var")
@pytest.mark.parametrize("seed", range(100))
def test_a_random_program(seed):
    """These mix views, writes and reductions as no workload does."""
    source, make_args, shape = random_programs.generate(rng := random.Random(seed))
    exec(source, scope := {"torch": torch, "F": F})
    sizes = [shape] * 3 + (random_programs._other_sizes(rng, shape) if seed % 5 == 0 else [])
    fn = torch.no_grad()(scope["program"])
    program = random_programs._calling(fn, lambda each: [t.detach() for t in make_args(each)], sizes)
    oracle.check(program, UnderTest(), may_fall_back=True)
