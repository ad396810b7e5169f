"""The script that a KernelWarning names."""

import os
import re
import subprocess
import sys
from pathlib import Path


def script_of(warning):
    return Path(re.search(r"To reproduce it: python (.*)", str(warning.message))[1])


def reproduce(warning):
    """Run it on its own. Returns what it prints as it fails, or "" if it does not."""
    script = script_of(warning)
    assert not re.search(r"^\s*(from|import) jitcore", script.read_text(), re.MULTILINE)
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTHONPATH")}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    return done.stderr if done.returncode else ""
