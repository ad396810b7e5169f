"""A user's own Triton kernels are nodes whose writes are known."""

from functools import partial

import oracle
import pytest
import torch
from oracle import DEVICE
from processes import in_a_process

import jitcore
from jitcore.frontend.kernel_writes import accesses

triton = pytest.importorskip("triton")
import user_kernels  # noqa: E402
from user_kernels import count_into, launch_scaled_sum, scaled_sum, tuned  # noqa: E402


def rand(*shape, **options):
    return torch.rand(*shape, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("kernel", "pointers", "written"),
    [
        (scaled_sum, "x y out", "out"),
        (count_into, "counts x", "counts"),
        (user_kernels.swapping, "first second third", "first second"),
    ],
    ids=["through helpers", "atomically", "after a swap in a loop"],
)
def test_the_source_says_which_pointers_are_written(kernel, pointers, written):
    found = accesses(kernel.fn)
    assert found.written & set(pointers.split()) == set(written.split()) and not found.makes_pointers


def test_a_launch_takes_any_size_and_number_between_fused_kernels():
    def program(jit):
        f = jit(lambda x, y, scale: launch_scaled_sum(x.sin() * 2, y, scale).cos() + 1)
        for size in range(5, 11):
            yield f(rand(size), rand(size), size / 3)

    (f,) = oracle.check(program, "triton")
    assert jitcore.cache_info(f).misses == 2 and len(oracle.kernels(f)[0]) == 2


def test_a_failed_branch_takes_back_what_a_kernel_wrote():
    def step(total, x):
        count_into[(2,)](total, x, x.numel(), BLOCK=4)
        return total * 2 if x.sum() > 0 else total * 3

    def program(jit):
        f, total = jit(step), rand(1)
        for sign in (1, 1, -1, 1, -1):
            yield f(total, rand(7) * sign), total

    oracle.check(program)


def test_a_backward_does_not_recompute_from_what_a_kernel_overwrote():
    def step(x, weight):
        y = ((x + 1) * weight).sin() * weight
        launch_scaled_sum(x, x, 5.0, out=x)
        return y

    oracle.check(oracle.calling(step, lambda: (rand(6), rand(6, requires_grad=True))), "triton")


def test_an_autotuner_tunes_each_new_key_without_a_new_recording():
    def program(jit):
        block = triton.heuristics({"BLOCK": lambda named: triton.next_power_of_2(named["n"])})(scaled_sum)
        tuner = tuned(count_into, reset_to_zero=["counts"])

        def step(x):
            total, out = x.new_zeros(1), torch.empty_like(x)
            block[(1,)](x, x, out, 2.0, x.numel())
            for n in (x.numel(), x.numel() - 1):
                tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](total, out, n)
            return total

        f = jit(step)
        for size in (5, 6, 7, 11, 11, 13):
            yield f(rand(size)), tuner.best_config.kwargs, len(tuner.cache)

    (f,) = oracle.check(program)
    assert jitcore.cache_info(f).misses == 2


@pytest.mark.parametrize("function", [user_kernels.Doubled, user_kernels.OnlyInBackward])
def test_a_function_launches_kernels(function):
    def arguments():
        return rand(6, requires_grad=True), rand(6, requires_grad=True)

    oracle.check(oracle.calling(lambda x, y: function.apply(x.exp(), y).sin(), arguments))

    def whole_step(jit):
        f = jit(lambda x, y: function.apply(x.exp(), y).sin().sum().backward())
        for _ in range(3):
            f(*(leaves := arguments()))
            yield [leaf.grad for leaf in leaves]

    oracle.check(whole_step)


def test_a_kernel_that_makes_pointers_runs_between_segments():
    def step(x):
        y = x * 2
        user_kernels.clear_bits[(1,)](y)
        return y + 1

    (f,) = oracle.check(oracle.calling(step, lambda: (rand(3),)))
    assert "its Triton kernel clear_bits uses pointer_type" in jitcore.explain(f)


def test_the_program_sees_the_choice_that_an_autotuner_has_just_made():
    def program(jit):
        tuner = tuned(count_into, reset_to_zero=["counts"])

        def step(x):
            tuner[(1,)](x.new_zeros(1), x, x.numel())
            return x * tuner.best_config.kwargs["BLOCK"]

        f = jit(step)
        for size in (3, 4, 4, 5, 5, 6, 3):
            yield f(rand(size))

    (f,) = oracle.check(program)
    assert "reads best_config" in jitcore.explain(f)


def launch_compiled_kernels():
    """Let Triton specialize and compile as for a GPU, and interpret each launch on the arguments that it has bound."""
    import stub_driver
    from backend_name import BACKEND
    from torch.utils import _triton
    from triton.compiler import CompiledKernel

    stub_driver.install()
    launches = []

    def launch(kernel, x, y, z, stream, function, metadata, description, on_entry, on_exit, *arguments):
        launches.append(kernel.name)
        with stub_driver._interpreting():
            stub_driver._interpreted(kernel.src.fn.fn)[x, y, z](*arguments)

    CompiledKernel.run = property(lambda kernel: partial(launch, kernel))
    _triton.has_triton = lambda: True  # Dynamo looks for kernels only if there is a GPU

    def program(jit):
        tuner = tuned(scaled_sum)

        def step(x):
            out, n = torch.empty_like(x), x.numel()
            tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](launch_scaled_sum(x.sin(), x, 2.0), x, out, 3.0, n)
            return out.cos()

        f = jit(step)
        for size in (5, 5, 6, 7, 7):
            yield f(rand(size))

    oracle.check(program)
    compiled = []

    def compile_strictly(fn):
        compiled.append(torch.compile(fn, backend=BACKEND, fullgraph=True, options={"strict": True}))
        return compiled[-1]

    for pair in zip(*(oracle.observe(program, jit) for jit in (lambda fn: fn, compile_strictly)), strict=True):
        oracle.assert_same(*pair)
    assert launches and jitcore.cache_info(compiled[0]).hits == 3
    assert str(jitcore.last_traces(compiled[0])[-1]).count("launch_scaled_sum") >= 2


@pytest.mark.long
@pytest.mark.skipif(DEVICE != "cpu", reason="it replaces the driver")
def test_compiled_kernels_are_launched_under_jit_and_under_dynamo():
    in_a_process("test_user_kernels", "launch_compiled_kernels()")
