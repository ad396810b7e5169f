"""CPython's own language tests as jitted functions, with boundaries forced at random instructions.

Each test is called three times: to record its segments, to record those that were dropped, and to run their entries.
"""

import importlib.util
import signal
import subprocess
import sys
import types
import unittest
import warnings

import pytest
from test_interpreter import INTROSPECTIVE, SUITES, cases_in

import jitcore

CALLS = 3
# These also test CPython's machinery, in code that the plain interpreter leaves to CPython and the recorder does not.
LEFT_OUT = INTROSPECTIVE | {
    "test_delegator_is_visible_to_debugger": "an interpreted frame is not on the real stack",
    "testForExceptionsRaisedInInstanceGetattr2": "it expects an error in looking up `__eq__` to be dropped",
    "TestInlineValues": "it inspects how CPython lays out an instance",
    **dict.fromkeys(
        ("test_super_argcount", "test_super_argtype", "test_bad_first_arg"),
        "it expects the exact words of a diagnostic",
    ),
}


def is_test(code):
    return "/test/test_" in code.co_filename


def run_suites(seed, share, names):
    from forced_boundaries import forced

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    warnings.simplefilter("ignore", jitcore.FallbackWarning)
    problems, count, hits = [], 0, 0
    with forced(seed, share, is_test) as boundaries:
        for name in names:
            module = importlib.import_module(f"test.test_{name}")
            for test in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
                method, cls, result = test._testMethodName, type(test), unittest.TestResult()
                if cls.__module__ != module.__name__ or not LEFT_OUT.keys().isdisjoint((method, cls.__name__)):
                    continue
                for _ in range(CALLS):
                    cls(method).run(result)
                if not result.wasSuccessful():  # it cannot be repeated even under CPython
                    continue
                jitted = jitcore.jit(getattr(cls, method))
                for _ in range(CALLS):
                    setattr(again := cls(method), method, types.MethodType(jitted, again))
                    again.run(result)
                count, hits = count + 1, hits + bool(jitcore.cache_info(jitted).hits)
                problems += [f"{each}\n{text}" for each, text in (result.errors + result.failures)[:1]]
    print(f"{count - len(problems)} of {count} pass; {hits} hit the cache; {len(boundaries)} forced boundaries")
    assert not problems, "\n".join(problems)
    assert 2 * hits > count and len(boundaries) > count


@pytest.mark.long
@pytest.mark.parametrize("seed, share", [(0, 0.03), (1, 0.2)])
def test_cpython_suites_with_forced_boundaries(seed, share):
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_grammar")):
        pytest.skip("this Python comes without its test package")
    done = subprocess.run([sys.executable, __file__, str(seed), str(share)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    sys.path.append(__file__.rpartition("interpreter")[0] + "support")
    run_suites(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:] or SUITES)
