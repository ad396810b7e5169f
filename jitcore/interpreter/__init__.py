"""An interpreter for CPython bytecode that runs on real objects. It knows nothing of torch.

Whatever an instruction does to an object goes through a method of `Interpreter`, mostly `call`, so a subclass
sees all of it.
"""

from jitcore.interpreter.code import unsupported
from jitcore.interpreter.frame import MISSING, Frame
from jitcore.interpreter.machine import Interpreter

__all__ = ["MISSING", "Frame", "Interpreter", "unsupported"]
