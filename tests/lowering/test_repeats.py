"""A repeated layer is traced, decomposed and fitted once, and gives the traces that each would by itself."""

import re
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F

import jitcore
from jitcore.fake_tracing import repeats
from jitcore.fake_tracing.tracer import Tracer
from jitcore.lowering import GradientTape
from jitcore.passes.decompose import repeats as decomposed
from jitcore.passes.decompose.builder import PrimBuilder
from jitcore.passes.fuse import fitting


def layers(x, weights):
    for w in weights:
        h = F.layer_norm(x, x.shape[-1:], w[0], w[1])
        first, second = (h @ w).chunk(2, -1)
        x = x + torch.cat([second.softmax(-1), F.silu(first) * first], -1).t().contiguous().t()
    return x.square().mean()


def compiled(count):
    f = jitcore.jit(layers, executors=["triton"], strict=True)
    weights = [torch.randn(8, 8, device=oracle.DEVICE, requires_grad=True) for _ in range(count)]
    f(torch.randn(24, 8, device=oracle.DEVICE), weights)
    return [*jitcore.last_traces(f), *jitcore.last_backward_traces(f)]


def test_further_layers_run_no_fake_kernel_or_rule_and_fit_few_loops():
    def work(count):
        with (
            mock.patch.object(Tracer, "_trace", autospec=True, side_effect=Tracer._trace) as trace,
            mock.patch.object(fitting, "fit_loops", wraps=fitting.fit_loops) as fit,
            mock.patch.object(PrimBuilder, "apply", autospec=True, side_effect=PrimBuilder.apply) as apply,
        ):
            compiled(count)
        return (trace.call_count, apply.call_count), fit.call_count

    (traced, fitted), (traced_in_all, fitted_in_all) = work(4), work(8)
    assert traced_in_all == traced and fitted_in_all < 1.25 * fitted  # some kernels grow with the number of layers


def test_the_traces_and_kernels_are_those_that_each_layer_would_give_by_itself():
    def texts():
        numbers = {}  # a rule uses up names for temporaries that it drops again
        found = repr([(str(trace), trace.kernels) for trace in compiled(3)])
        return re.sub(r"\bt\d+", lambda name: f"t{numbers.setdefault(name[0], len(numbers))}", found).split("\\n")

    shared = texts()
    with (
        mock.patch.object(repeats, "Call", side_effect=repeats.Unusual),
        mock.patch.object(decomposed, "_form", return_value=None),
        mock.patch.object(fitting.Fitter, "_kind", lambda self, loop: object()),
    ):
        assert texts() == shared


def test_calls_that_differ_only_in_a_sign_a_type_or_what_they_alias_are_decomposed_apart():
    def fn(x, y):
        x, y = x.clone(), y.clone()
        products = x * 0.0, x * -0.0, x * y, x * x, (x > 0) * 1, (x > 0) * 1.0, (x > 0) * True
        x[:2].add_(y[2:])
        x[:2].add_(x[2:])
        x[:2].add_(x[1:3].clone())
        return x, *products, *(1 / product for product in products[:2])

    program = oracle.calling(fn, lambda: (torch.randn(4, device=oracle.DEVICE), torch.randn(4, device=oracle.DEVICE)))
    oracle.check(program, "triton")


@pytest.mark.parametrize(("used", "traced"), [((0,), False), ((1,), True), ((0, 1), True)])
def test_the_backward_of_a_loss_is_traced_only_once_and_its_saved_values_serve_the_logits(used, traced):
    def fn(x):
        logits = x.exp().sin()
        return logits.log_softmax(-1).mean(), logits

    def program(jit):
        f = jit(fn)
        for _ in range(2):
            x = torch.randn(3, 4, device=oracle.DEVICE, requires_grad=True)
            outputs = [out for n, out in enumerate(f(x)) if n in used]
            yield torch.autograd.grad(outputs, x, [*map(torch.randn_like, outputs)])

    with (
        mock.patch("jitcore.runtime.backward.state.Rerunner", side_effect=AssertionError),
        mock.patch.object(GradientTape, "differentiate", autospec=True, side_effect=GradientTape.differentiate) as more,
    ):
        oracle.check(program, "triton")
    assert more.called is traced


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: (i + 1, i + 1.0, i + True, 1 / (x * 0.0), 1 / (x * -0.0)),
        lambda x, i: (x + 1, x.t() + 1, x.double() + 1, x[1:] + 1, x[:-1] + 1),
        lambda x, i: (x[0].view(2, 2) * 2, x[1].view(2, 2) * 2, x[2].view(2, 2), x[3].view(2, 2)),
        lambda x, i: (x.sum(0), x.sum(1), x.sum([0, 1]), x.sum(0, keepdim=True), x.sum(0, dtype=torch.float64)),
        lambda x, i: ((x * 2)[2:].add_(1), (x * 3)[2:].add_(1), (x * 4).unbind(), x.sin().unbind()),
        lambda x, i: (x.detach().prod(0), x.prod(0), x.max(0), (-x).max(0)),
    ],
)
def test_calls_that_are_almost_alike_are_told_apart(fn):
    oracle.check(
        oracle.calling(fn, lambda: (torch.randn(4, 4, requires_grad=True), torch.arange(4))), exact_strides=True
    )
