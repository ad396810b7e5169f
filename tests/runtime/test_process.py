"""The process is left as it was found, also by a call that a fork or an interrupt cuts short."""

import gc
import itertools
import os
import signal
import sys
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch

import jitcore
from jitcore import _process
from jitcore.executors.common import background

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def process_state():
    return gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit(), list(warnings.filters)


def holds_in_a_child(test):
    """Return whether `test()` is true in a forked child, which is killed if it hangs."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if test() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@contextmanager
def thread_stopped_in(work):
    """Run `work(stop)` in a thread, which waits in its first call of `stop` for as long as the block lasts."""
    stopped, resume = threading.Event(), threading.Event()

    def stop(*passed):
        stopped.set()
        resume.wait(120)
        return passed[0] if passed else None

    (thread := threading.Thread(target=work, args=(stop,))).start()
    try:
        assert stopped.wait(120)
        yield
    finally:
        resume.set()
        thread.join()


def compiles_and_hits():
    f = jitcore.jit(lambda x: x.sin() * 2, strict=True)
    results = [(f(x), x.sin() * 2) for x in torch.randn(2, 3).clone().unbind()]
    return all(torch.equal(*pair) for pair in results) and jitcore.cache_info(f).hits == 1


def while_recording(stop):
    stop = torch.compiler.disable(stop)  # otherwise its lines are boundaries of their own, between recordings
    jitcore.jit(lambda x: (stop(), x)[1].cos())(torch.ones(2))


def while_lowering(stop):
    op = torch.library.custom_op("process_tests::stops", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(lambda x: torch.empty_like(stop(x)))
    jitcore.jit(lambda x: op(x).cos())(torch.ones(2))


def in_a_pass(stop):
    jitcore.jit(torch.cos, passes=[stop])(torch.ones(2))


@pytest.mark.filterwarnings("ignore::jitcore.FallbackWarning")
@pytest.mark.parametrize("work", [while_recording, while_lowering, in_a_pass])
def test_a_child_that_is_forked_during_a_first_call_starts_clean(work):
    assert compiles_and_hits()  # torch adds warning filters as it imports its compiler
    before = process_state()
    with thread_stopped_in(work):
        assert process_state() != before
        assert holds_in_a_child(lambda: process_state() == before and compiles_and_hits())
    assert process_state() == before


def test_a_child_builds_a_kernel_that_its_parent_had_not_finished():
    parent, finish = os.getpid(), threading.Event()
    build = background.Build(lambda: finish.wait(120) if os.getpid() == parent else "in the child")
    assert holds_in_a_child(lambda: build.result() == "in the child")
    finish.set()
    assert build.result() is True


def test_a_fork_waits_for_an_import_that_a_compilation_has_begun(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import sys, time\nsys.importing()\ntime.sleep(0.3)\nWHOLE = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "importing", (begun := threading.Event()).set, raising=False)
    f = jitcore.jit(torch.cos, passes=[lambda trace: __import__("slow_to_import") and trace])
    (thread := threading.Thread(target=f, args=(torch.ones(2),))).start()
    assert begun.wait(120)
    assert holds_in_a_child(lambda: __import__("slow_to_import").WHOLE)
    thread.join()


def test_a_compilation_does_not_silence_other_threads():
    def quietly(stop):
        with _process.without_warnings():
            warnings.warn("from stand-in tensors", stacklevel=1)
            stop()

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with thread_stopped_in(quietly):
            warnings.warn("from the program", stacklevel=1)
            warnings.filterwarnings("ignore", "added meanwhile")
        warnings.warn("added meanwhile", stacklevel=1)
    assert [str(warning.message) for warning in seen] == ["from the program"]


@pytest.mark.filterwarnings("ignore::jitcore.FallbackWarning")
def test_a_recursion_limit_that_the_call_sets_is_kept():
    limit = sys.getrecursionlimit()
    try:
        jitcore.jit(lambda: sys.setrecursionlimit(limit + 77))()
        assert sys.getrecursionlimit() == limit + 77
    finally:
        sys.setrecursionlimit(limit)


@contextmanager
def interrupt_at(step):
    """Raise KeyboardInterrupt at this step of opening and closing blocks, and note where in the yielded list."""
    steps, raised = itertools.count(), []

    def trace(frame, event, arg):
        # A signal is handled when a function starts or resumes, and after a call of C.
        is_in_contextlib = frame.f_code.co_name in ("__enter__", "__exit__")
        is_ours = is_in_contextlib and getattr(frame.f_locals["self"], "gen", None) is not None
        is_ours = is_ours and frame.f_locals["self"].gen.gi_code.co_filename == _process.__file__
        # Python swallows an exception that is raised while it discards a generator expression.
        is_ours |= frame.f_code.co_filename == _process.__file__ and frame.f_code.co_name != "<genexpr>"
        if event in ("call", "c_return") and is_ours and next(steps) == step:
            raised.append(frame.f_code.co_name)
            raise KeyboardInterrupt

    sys.setprofile(trace)
    try:
        yield raised
    finally:
        sys.setprofile(None)


def test_an_interrupt_at_any_step_leaves_the_process_as_it_was():
    @_process.closes_its_blocks
    def work():
        with _process.interpreting(100), _process.collector_paused(), _process.without_warnings():
            pass

    before, kept = process_state(), []
    for step in itertools.count():
        try:
            with interrupt_at(step) as raised:
                work()
        except KeyboardInterrupt as error:
            kept.append(error)  # as an interactive session does, which keeps suspended generators from being closed
        assert process_state() == before, raised
        if not raised:
            break
    assert len(kept) > 50
    with thread_stopped_in(lambda stop: _process.without_warnings()(stop)()):
        pass  # another thread gets the lock


def test_a_block_may_fail_inside_an_update_as_in_a_finalizer(monkeypatch):
    def silence(threads):
        monkeypatch.undo()
        with pytest.raises(ZeroDivisionError):
            _process.closes_its_blocks(lambda: 1 / 0)()

    before = process_state()
    monkeypatch.setattr(_process, "_silence", silence)
    with _process.collector_paused():
        assert process_state() != before
    assert process_state() == before


@pytest.mark.long
def test_an_interrupt_of_a_first_call_leaves_the_process_as_it_was():
    assert compiles_and_hits()
    before, kept, x = process_state(), [], torch.ones(2)
    for step in itertools.count():
        f = jitcore.jit(lambda x: x.sin() * 2, strict=True)
        try:
            with interrupt_at(step) as raised:
                f(x)
        except KeyboardInterrupt as error:
            kept.append(error)
        assert process_state() == before, raised
        assert torch.equal(f(x), x.sin() * 2)
        if not raised:
            break
    assert len(kept) > 50
