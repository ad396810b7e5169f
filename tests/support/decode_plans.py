"""Compiles decode steps for the fake H100. Importing this patches torch, so it needs a process of its own."""

from benchmarks import fake_h100  # noqa: F401  isort: skip  (must precede torch)

from unittest import mock

import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import decode
from jitcore.inspection import planning
from jitcore.ir.checks import UNWRAP
from jitcore.ir.trace import Kind

SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}


def _planned(weights, layers, batch):
    """Return the steps of a plan, and the trace that would run. Unlike a user's plan, this one has its CUDA graphs."""
    compile_trace, traces = planning.compile_trace, []

    def with_graphs(source, selection, passes):
        selection.cuda_graphs = True
        traces.append((compilation := compile_trace(source, selection, passes)).executed)
        return compilation

    with mock.patch.object(planning, "compile_trace", with_graphs):
        return decode.plan_llama(weights, layers, batch, **SIZES).forward, traces[0]


def check(weights, batch, length=decode.CONTEXT, backend="EFFICIENT_ATTENTION"):
    """Assert that a step is one graph that copies no cache, and print how many launches each further layer adds."""
    transformers.logging.set_verbosity_error()
    with mock.patch.object(decode, "CONTEXT", length), sdpa_kernel(getattr(SDPBackend, backend)):
        (two, _), (three, trace) = (_planned(weights, layers, batch) for layers in (2, 3))
    assert [node.op.kind for node in trace.nodes if node.outputs and node.op.fn is not UNWRAP.fn] == [Kind.GRAPH], {
        node.op.name for node in trace.nodes
    }
    attention = [step for step in three if "attention" in step.name]
    cache_bytes = 2 * batch * SIZES["num_key_value_heads"] * length * 128 * 2
    assert len(attention) == 3 and all(step.bytes_read < 1.1 * cache_bytes for step in attention), attention
    assert all(backend.split("_")[0].lower() in step.name for step in attention)
    print(len(three) - len(two))


def check_all(*cases):
    for case in cases:
        check(*case)
