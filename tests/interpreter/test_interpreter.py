"""CPython's own language tests, with each test's code run by the interpreter."""

import functools
import importlib.util
import signal
import subprocess
import sys
import unittest

import pytest

from jitcore.interpreter import Interpreter

SUITES = [
    "grammar", "patma", "with", "scope", "generators", "yield_from", "except_star", "raise", "exception_variations",
    "class", "super", "keywordonlyarg", "positional_only_arg", "named_expressions", "dictcomps",
]  # fmt: skip

# Each of these inspects CPython's machinery, not the language.
INTROSPECTIVE = {
    "TestTracing": "sys.settrace sees no interpreted lines",
    "GeneratorStackTraceTest": "an interpreted frame is not on the real stack",
    "test_generator_gi_yieldfrom": "a generator's real frame is the interpreter's",
    "test_attrs": "a traceback holds stand-in frames",
    "testExceptionLocation": "a traceback has lines but no columns",
    "test_exception_locations": "a traceback has lines but no columns",
    "test_broken_getattr_handling": "it expects a report to sys.unraisablehook",
    "test___classcell___missing": "it expects a diagnostic for a broken metaclass",
    "test___classcell___wrong_cell": "it expects a diagnostic for a broken metaclass",
    "test_class_cause_nonexception_result": "it expects the exact words of a diagnostic",
}


class OnlyTests(Interpreter):
    """Leaves unittest and the rest of the library to CPython."""

    def interpret(self, function, args, kwargs, names=None):
        if names is None and "/test/test_" not in function.__code__.co_filename:
            return self.native(function, *args, **kwargs)
        return super().interpret(function, args, kwargs, names)


def cases_in(suite):
    for item in suite:
        yield from cases_in(item) if isinstance(item, unittest.TestSuite) else [item]


def run_suites():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    result = unittest.TestResult()
    for name in SUITES:
        module = importlib.import_module(f"test.test_{name}")
        for test in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
            method, cls = test._testMethodName, type(test)
            if cls.__module__ == module.__name__ and INTROSPECTIVE.keys().isdisjoint((method, cls.__name__)):
                setattr(test, method, functools.partial(OnlyTests().call, getattr(test, method)))
                test.run(result)
    problems = [f"{test}\n{text}" for test, text in result.errors + result.failures]
    assert result.testsRun > 700 and not problems, "\n".join(problems)


def test_cpython_suites():
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_grammar")):
        pytest.skip("this Python comes without its test package")
    # In a process of their own, since they walk sys.modules and pytest would rewrite their `assert` statements.
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    run_suites()
