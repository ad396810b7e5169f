"""CUDA graphs. Without a GPU, a stand-in has what makes a graph hazardous: fixed addresses in, fixed buffers out."""

import oracle
import pytest
import torch
from oracle import DEVICE
from torch import nn

import jitcore
from jitcore.executors import graphs


@pytest.fixture
def replays(monkeypatch):
    count, record = [], graphs._record

    def stand_in(run, device):
        inputs = next(cell.cell_contents for cell in run.__closure__ if isinstance(cell.cell_contents, list))
        before = [tensor.clone() for tensor in inputs]
        results = run()
        for tensor, value in zip(inputs, before):  # capturing runs nothing
            if not torch.equal(tensor, value):
                tensor.copy_(value)
        return lambda: [kept.copy_(new) for kept, new in zip(results, run())], results

    def counted(run, device):
        replay, results = (record if DEVICE == "cuda" else stand_in)(run, device)
        return lambda: count.append(replay()), results

    monkeypatch.setattr(graphs, "_record", counted)
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "supports", lambda device: True)
        monkeypatch.setattr(graphs, "_stream", lambda device: 0)
    return count


def test_inputs_move_outputs_are_kept_and_forwards_are_pending(replays):
    def program(jit):
        layer, total = nn.Linear(4, 4).to(DEVICE), torch.zeros(4, device=DEVICE)

        def step(x, counter):
            counter.add_(1)
            total.add_(x.detach().sum(0))
            return layer(x).tanh().t() * counter

        f, kept = jit(step), []
        for index in range(8):
            if index == 5:
                layer.weight.data = layer.weight.data * 2
            x, counter = torch.randn(3, 4, device=DEVICE, requires_grad=True), torch.full((), index, device=DEVICE)
            kept.append((f(x, counter), x, counter))
        for out, _, _ in kept:
            out.backward(torch.randn(4, 3, device=DEVICE))
        yield kept, [x.grad for _, x, _ in kept], layer.bias.grad, total

    def jit(fn):
        return jitcore.jit(fn, executors=["triton"], cuda_graphs=True, strict=True)

    expected, got = (oracle.observe(program, wrap) for wrap in (lambda fn: fn, jit))
    oracle.assert_same(*expected, *got)
    assert len(replays) >= 10


def test_seeds_drawn_on_the_host_stay_out_of_a_graph(replays):
    f = jitcore.jit(lambda x: torch.rand_like(x) + x, executors=["triton"], cuda_graphs=True, fast_random=True)
    draws = [f(torch.zeros(8, device=DEVICE)) for _ in range(5)]
    assert not replays and len({tuple(draw.tolist()) for draw in draws}) == 5
