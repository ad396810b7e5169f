"""The link step, which turns a finished trace into the Python function that runs.

A trace enters with a description for each kernel and CUDA graph. A function leaves, in which those are bound to
executors. Start reading at `link.py`; `calls.py` writes the function's source.
"""

from jitcore.compiler.calls import Revocable
from jitcore.compiler.link import Linker

__all__ = ["Linker", "Revocable"]
