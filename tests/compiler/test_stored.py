"""Compiled traces on disk. A function that is jitted anew has no entries in memory, so it stands for a new process."""

import os
import shutil
import subprocess
import sys
import traceback
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F

import jitcore
from jitcore import lowering
from jitcore.compiler.stored import bytecode, files, keys
from jitcore.executors.common import disk
from jitcore.executors.selection import Selection
from jitcore.ir import codegen
from jitcore.kernel import eager_draws
from jitcore.runtime.backward.rerun import Rerunner


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JITCORE_TRACE_CACHE_MB")
    return tmp_path / "cache" / "traces"


def block(x, w):
    return F.relu(x @ w + 1) * 2


def arguments(rows=20, dtype=torch.float32):
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((rows, 4), (4, 4)))


def lowerings(program=None, **options):
    """Check a program against eager, and return how often it lowered a trace. Each later call has to be a hit."""
    program = program or oracle.calling(block, arguments)
    jitted = []

    def jit(fn):
        jitted.append(jitcore.jit(fn, strict=True, **options))
        return jitted[-1]

    with mock.patch.object(lowering, "lower", wraps=lowering.lower) as lower:
        got = oracle.observe(program, jit)
    for pair in zip(oracle.observe(program, lambda fn: fn), got, strict=True):
        oracle.assert_same(*pair)
    assert all(jitcore.cache_info(f).hits for f in jitted)
    return lower.call_count


def on_device(rows=20):
    return tuple(t.detach().to(oracle.DEVICE).requires_grad_() for t in arguments(rows))


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_a_forward_and_its_backward_are_loaded(executor, folder):
    program = oracle.calling(block, on_device)
    assert [lowerings(program, executors=[executor]) for _ in range(2)] == [1, 0]
    assert len(list(folder.iterdir())) == 2


def test_traces_explanation_and_report_are_the_same_after_a_hit():
    def views():
        f = jitcore.jit(block, executors=["triton"])
        for _ in range(2):
            f(*on_device()).square().sum().backward()
        traces = [*jitcore.last_traces(f), *jitcore.last_backward_traces(f)]
        return [*map(str, traces)], [t.kernels for t in traces], jitcore.explain(f), str(jitcore.report(f))

    compiled = views()
    with mock.patch.object(lowering, "lower", side_effect=AssertionError):
        assert views() == compiled


def test_the_backward_of_a_loaded_forward_can_be_shown_before_any_has_run():
    functions = [jitcore.jit(block) for _ in range(2)]
    for f in functions:
        f(*arguments())
    compiled, loaded = ([node.op.name for node in jitcore.last_backward_traces(f)[-1].nodes] for f in functions)
    assert loaded == compiled != []


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loaded_forward_compiles_and_stores_a_backward_that_is_new(dynamic):
    def halves(x, w):
        y = block(x, w)
        return y[: len(y) // 2].exp(), y.sin()

    def program(which):
        def steps(jit):
            f = jit(halves)
            for rows in (20, 20, 26 if dynamic else 20):
                x, w = on_device(rows)
                yield torch.autograd.grad(f(x, w)[which].sum(), (x, w))

        return steps

    with mock.patch("jitcore.runtime.backward.state.Rerunner", side_effect=AssertionError):
        counts = [lowerings(program(which), executors=["triton"], dynamic=dynamic) for which in (0, 0, 1, 1, 0)]
    assert counts == [1, 0, 1, 0, 0]


def test_a_new_backward_runs_in_eager_if_the_forward_is_no_longer_lowered_as_it_was():
    def scaled(x, w):
        return block(x, w) * torch.arange(4).div(3)

    def program(jit):
        f = jit(scaled)
        for _ in range(2):
            out = f(*(inputs := arguments())).sum()
            with CHANGES["default dtype"]():
                grads = torch.autograd.grad(out, inputs)
            yield grads

    jitcore.jit(scaled)(*arguments())
    with mock.patch("jitcore.runtime.backward.state.Rerunner", wraps=Rerunner) as rerunner:
        assert lowerings(program) == 1
    assert rerunner.called


def test_a_loaded_trace_keeps_the_guards_on_its_sizes():
    def branching(x, w):
        return block(x, w) if len(x) > 10 else x.view(-1, 8).sum(0)

    assert lowerings(oracle.calling(branching, arguments), dynamic=True) == 1
    assert lowerings(oracle.calling(branching, [arguments, lambda: arguments(30)]), dynamic=True) == 0
    assert lowerings(oracle.calling(branching, [arguments, arguments, lambda: arguments(6)]), dynamic=True) == 1


def test_guards_and_effects_come_from_the_new_recording():
    def program(jit):
        state = {"scale": 2, "calls": []}
        f = jit(lambda x: (state["calls"].append(1), x * state["scale"])[1])
        for state["scale"] in (2, 2, "no"):
            yield oracle.raised(lambda: f(torch.ones(2))), len(state["calls"])

    assert [lowerings(program) for _ in range(2)] == [1, 0]


def test_a_loaded_forward_copies_the_state_that_a_double_backward_needs():
    from programs.autograd import a_double_backward_sees_state_as_its_forward_did as program

    assert lowerings(program) > lowerings(program) == 0


def test_long_generated_code_is_compiled_once_and_keeps_its_own_lines(monkeypatch):
    monkeypatch.setattr(bytecode, "_LONG", 20)
    first, second = (f"def f(x):\n    return (lambda: {n} // x)()" for n in (6, 8))
    assert codegen.define("f", first, {})(2) == 3
    with mock.patch.object(bytecode, "compile", create=True, side_effect=AssertionError):
        loaded = codegen.define("f", first, {})
    assert codegen.define("f", second, {})(2) == 4
    with pytest.raises(ZeroDivisionError) as raised:
        loaded(0)
    assert traceback.extract_tb(raised.tb)[-1].line == "return (lambda: 6 // x)()"


def test_a_trace_that_has_moved_is_loaded_with_its_new_lines():
    def jitted(file, blank_lines):
        scope = {}
        exec(compile("\n" * blank_lines + "def f(x): return x.sin() + 1", file, "exec"), scope)
        (f := jitcore.jit(scope["f"]))(torch.ones(2))
        return f

    jitted("old.py", 0)
    with mock.patch.object(lowering, "lower", side_effect=AssertionError):
        traces = jitcore.last_traces(jitted("new.py", 4))
    assert {str(node.location) for trace in traces for node in trace.nodes} == {"new.py:5"}


# What a trace depends on


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0)),
        (lambda x: x.long() + 1, lambda x: x.long() + 1.0),
        (lambda x: x.sum(0), lambda x: x.sum(1)),
        (lambda x: x.sin() - x, lambda x: x - x.sin()),
        (lambda x: torch.max_pool1d(x, 2), lambda x: torch.avg_pool1d(x, 2)),
        (lambda x: x * torch.tensor([1.0, 2, 3, 4]), lambda x: x * torch.tensor([1.0, 2, 3, 5])),
        (lambda x: x * x.sin(), lambda x: x * torch.no_grad()(torch.sin)(x)),
    ],
)
def test_another_program_is_a_miss(first, second):
    programs = [oracle.calling(fn, lambda: arguments()[1:]) for fn in (first, second, first, second)]
    assert [*map(lowerings, programs)] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: arguments(21),
        lambda: arguments(dtype=torch.float64),
        lambda: (torch.randn(4, 20).t().requires_grad_(), arguments()[1]),
        lambda: (torch.randn(20, 4), arguments()[1]),
    ],
)
def test_other_arguments_are_a_miss(make):
    assert [lowerings(), lowerings(oracle.calling(block, make))] == [1, 1]


@pytest.mark.parametrize(
    "option", [{"fast_random": True}, {"cuda_graphs": True}, {"memory_budget": 0.5}, {"dynamic": True}]
)
def test_another_option_is_a_miss(option):
    assert [lowerings(), lowerings(**option), lowerings(**option)] == [1, 1, 0]


def test_another_executor_or_device_is_a_miss():
    program = oracle.calling(block, on_device)
    assert [lowerings(program, executors=[name]) for name in ("torch", "triton")] == [1, 1]
    with mock.patch.object(Selection, "machine", return_value=jitcore.kernel.machines.named("L4")):
        assert lowerings(program, executors=["triton"]) == 1


class _Setting:
    def __init__(self, change, value, before):
        self.change, self.value, self.before = change, value, before

    def __enter__(self):
        self.change(self.value)

    def __exit__(self, *error):
        self.change(self.before)


CHANGES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "deterministic": lambda: _Setting(torch.use_deterministic_algorithms, True, False),
    "default dtype": lambda: _Setting(torch.set_default_dtype, torch.float64, torch.float32),
    "precision": lambda: _Setting(torch.set_float32_matmul_precision, "high", "highest"),
    "oneDNN": lambda: torch.backends.mkldnn.flags(False, None, None, None),
    "attention": lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    "default device": lambda: torch.device("cpu"),
    "environment": lambda: mock.patch.dict(os.environ, TORCH_LINEAR_FLATTEN_3D="1"),
    "torch's version": lambda: mock.patch.object(torch, "__version__", "9.9"),
    "jitcore's version": lambda: mock.patch.object(jitcore, "__version__", "9.9"),
    "jitcore's source": lambda: mock.patch.object(keys, "_SOURCE", "edited"),
    "an op in place of another": lambda: mock.patch.object(torch, "relu", torch.tanh),
    "an operator in place of another": lambda: mock.patch.object(torch.Tensor, "__add__", torch.Tensor.sub),
    "a function in place of an op": lambda: mock.patch.object(torch, "relu", lambda x: x.tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_process_is_a_miss(change):
    assert lowerings() == 1
    with CHANGES[change]():
        assert lowerings() == 1


def test_the_digest_of_the_source_sees_each_linked_folder(tmp_path, monkeypatch):
    (tmp_path / "package/compiler/stored").mkdir(parents=True), (tmp_path / "passes").mkdir()
    (tmp_path / "package/passes").symlink_to(tmp_path / "passes")
    monkeypatch.setattr(keys, "__file__", str(tmp_path / "package/compiler/stored/keys.py"))
    digests = set()
    for text in ("LIMIT = 1", "LIMIT = 2"):
        (tmp_path / "passes/fuse.py").write_text(text)
        digests.add(keys._source_digest())
    assert len(digests) == 2


def test_a_new_derivative_for_an_op_of_torch_is_a_miss():
    program = oracle.calling(torch.erfinv, lambda: (torch.rand(3, requires_grad=True),))
    assert lowerings(program) == 1
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("erfinv", lambda x: x * 3, "AutogradCPU")
        assert [lowerings(program) for _ in range(2)] == [1, 1]


def test_a_device_that_draws_by_another_rule_is_a_miss(monkeypatch):
    question, answers = ("draw", "machine", torch.device("cpu")), ["a rule"]
    monkeypatch.setattr(eager_draws, "checked_rule", lambda *_: answers[-1])
    monkeypatch.setattr(Selection, "prefers_triton", lambda *_: True)
    lower = jitcore.compiler.pipeline.Pipeline.lower
    asking = lambda self, source: (self.executors.draw_rule(*question), lower(self, source))[1]  # noqa: E731
    monkeypatch.setattr(jitcore.compiler.pipeline.Pipeline, "lower", asking)
    assert [lowerings(), lowerings()] == [1, 0]
    answers.append(None)
    assert lowerings() == 1


# The program's own code may read anything, so traces that depend on it are not stored


def test_a_custom_op_follows_its_present_rules(folder):
    for slope in (2, 3):
        with torch.library._scoped_library("stored", "DEF") as library:
            library.define(f"scale{slope}(Tensor x) -> Tensor")
            library.impl(name := f"scale{slope}", lambda x: x.clone(), "CPU")
            torch.library.register_fake(f"stored::{name}", torch.empty_like, lib=library)
            torch.library.register_autograd(f"stored::{name}", lambda ctx, grad, s=slope: grad * s, lib=library)
            op = getattr(torch.ops.stored, name)
            assert lowerings(oracle.calling(lambda x, op=op: op(x).sin(), lambda: arguments()[1:])) == 1
    assert not folder.exists()


def test_a_function_follows_what_its_backward_closes_over(folder):
    def program(slope):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, grad: grad * slope)

        return oracle.calling(lambda x: Scale.apply(x).sin(), lambda: arguments()[1:])

    assert [lowerings(program(slope)) for slope in (2, 3)] == [1, 1]
    assert not folder.exists()


def test_a_users_pass_and_executor_are_always_asked():
    assert lowerings() == 1
    stages = []
    assert [lowerings(passes=[lambda trace: stages.append(trace) or trace]) for _ in range(2)] == [1, 1]
    assert len(stages) == 4

    class Declining(jitcore.Executor):
        def translate(self, kernel):
            return None

    assert [lowerings(executors=[Declining("cpp")]) for _ in range(2)] == [1, 1]


def test_a_constant_that_cannot_be_described_only_keeps_the_trace_from_being_stored(folder):
    def fn(x):
        return x.sin(), 10**5000 + int(x.sum() * 0)

    f = jitcore.jit(fn, strict=True)
    assert all(f(torch.ones(2))[1] == 10**5000 for _ in range(2))
    assert jitcore.cache_info(f).hits == 1 and not folder.exists()


def test_a_subclass_is_not_stored(folder):
    from torch.testing._internal.two_tensor import TwoTensor

    f = jitcore.jit(lambda x: x.sin() + 1, strict=True)
    for _ in range(2):
        x = TwoTensor(torch.randn(3), torch.randn(3))
        assert torch.equal(f(x).b, x.b.sin() + 1)
    assert not folder.exists()


# The files


def _swapped(file):
    """Give a file the sound contents of another key."""
    files.write("other", files.read(file.name)[0])
    (file.parent / "other").replace(file)


DAMAGE = {
    "emptied": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "altered": lambda file: file.write_bytes(file.read_bytes().replace(b"mul", b"add")),
    "renamed": _swapped,
    "no pickle": lambda file: files.write(file.name, b"text"),
    "writable by others": lambda file: file.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_is_a_miss_and_is_replaced(damage, folder):
    assert lowerings() == 1
    for file in list(folder.iterdir()):
        DAMAGE[damage](file)
    assert [lowerings(), lowerings()] == [1, 0]


def test_the_files_are_private_and_those_of_another_user_are_not_read(folder, monkeypatch):
    assert lowerings() == 1
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    monkeypatch.setattr(os, "geteuid", mock.Mock(return_value=os.geteuid() + 1))
    assert lowerings() == 1


def test_a_cache_can_be_copied_and_need_not_be_writable(folder, tmp_path, monkeypatch):
    assert lowerings() == 1
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(shutil.copytree(folder.parent, tmp_path / "copy")))
    assert lowerings() == 0
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(next(folder.iterdir())))  # a file, so nothing can be made in it
    assert [lowerings(), lowerings()] == [1, 1]


def test_the_least_recently_used_files_give_way(monkeypatch, folder):
    monkeypatch.setenv("JITCORE_TRACE_CACHE_MB", str(3500 / 2**20))
    for age, key in enumerate("abc"):
        files.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    assert files.read("a")
    files.write("d", bytes(1000))
    files.write("too large", bytes(4000))
    assert sorted(file.name for file in folder.iterdir()) == ["a", "c", "d"]
    assert disk.usage()[1] <= 3500


def test_the_limit_can_turn_the_cache_off_and_has_to_be_a_number(monkeypatch):
    assert lowerings() == 1
    monkeypatch.setenv("JITCORE_TRACE_CACHE_MB", "0")
    assert lowerings() == 1
    monkeypatch.setenv("JITCORE_TRACE_CACHE_MB", "1GB")
    with pytest.raises(jitcore.TraceError, match="JITCORE_TRACE_CACHE_MB must be a number of MiB"):
        lowerings()


_PROCESS = """
import sys, torch, jitcore
from jitcore import lowering

lower, lowered = lowering.lower, []
lowering.lower = lambda source: lowered.append(source) or lower(source)
model = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.GELU())
f = jitcore.jit(model, executors=["cpp"], strict=True, dynamic=True)
print("ready", flush=True), sys.stdin.readline()
for rows in (20, 24):
    x = torch.randn(rows, 8)
    got, expected = (torch.autograd.grad(g(x).square().sum(), [*model.parameters()]) for g in (f, model))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
print(len(lowered), *jitcore.cache_info(f))
"""


@pytest.mark.long
def test_processes_race_to_fill_the_cache_and_a_later_one_compiles_nothing():
    def run(count):
        command, pipes = [sys.executable, "-c", _PROCESS], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [subprocess.Popen(command, text=True, **pipes) for _ in range(count)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * count
        for process in processes:
            print(file=process.stdin, flush=True)
        return [process.communicate()[0].split() for process in processes]

    assert [words[1:] for words in run(2)] == [["1", "1", "0"]] * 2
    assert run(1) == [["0", "1", "1", "0"]]
