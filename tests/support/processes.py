"""Runs a test's body in a process of its own, in which Triton compiles and does not interpret."""

import os
import subprocess
import sys


def in_a_process(module, call, **variables):
    """Evaluate `module.call`, and return what it prints."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", f"import {module}; {module}.{call}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
