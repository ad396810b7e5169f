"""A decode step of a transformers Llama whose weights torchao has quantized."""

import oracle
import pytest
import torch
from processes import in_a_process

from benchmarks import decode

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
MOST_LAUNCHES = 8  # for each layer


@pytest.mark.parametrize(("executor", "batch"), [("cpp", 1), ("triton", 4)])
def test_a_step_with_int8_weights_is_one_trace_and_gives_eagers_tokens(executor, batch):
    def program(jit):
        decode.WEIGHTS["torchao-int8"](model := decode.random_llama("cpu", 2, vocab_size=64, **SIZES).float())
        step = jit(decode.decode_step(model, cache := decode.static_cache(model, batch, 8), decode.sample))
        tokens = torch.randint(64, (batch, 1))
        for _ in range(4):
            yield (tokens := step(tokens)), [(layer.keys, layer.values) for layer in cache.layers]

    oracle.check(program, executor)


@pytest.mark.skipif(torch.version.cuda is not None, reason="the fake H100 needs the CPU build of torch")
def test_the_h100_plan_is_one_graph_with_few_launches_a_layer():
    launches = in_a_process("decode_plans", "check_all(('torchao-int8', 1), ('torchao-int8', 4))").split()
    assert len(launches) == 2 and max(map(int, launches)) <= MOST_LAUNCHES
