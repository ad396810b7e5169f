"""An interpreter for CPython bytecode that runs on real objects. It knows nothing of torch.

A Python function and its arguments enter `Interpreter.call`, and the function's result or exception leaves it, just as
under CPython. Everything that an instruction does to an object goes through a method of `Interpreter`, mostly `call`,
so a subclass such as the frontend's recorder sees all of it.

Start with `hooks.py` for the methods that a subclass overrides, and `machine.py` for the evaluation loop. `opcodes.py`
implements the instructions that all versions of Python share, and `versions.py` has the table for each version.
"""

from jitcore.interpreter.code import unsupported
from jitcore.interpreter.frame import MISSING, Frame
from jitcore.interpreter.machine import Interpreter

__all__ = ["MISSING", "Frame", "Interpreter", "unsupported"]
