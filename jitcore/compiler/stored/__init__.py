"""Keeps compiled traces on disk, so that another process that records the same source trace need not compile it.

A source trace enters. What lowering and the passes made of it leaves, or None. Guards, epilogues and linked code are
never stored: each process records the call for itself, and links what it loads.

Start reading at `shelf.py`, which loads and stores. `keys.py` describes all that a compilation depends on, and says
which traces cannot be stored. `pickling.py` turns traces into bytes, and `files.py` keeps those within a size limit.
`retracing.py` lowers a loaded trace again, if it needs a backward that was not stored. `bytecode.py` spares
Python's own compiler the longest generated functions.
"""

from jitcore.compiler.stored.bytecode import compile_or_load
from jitcore.compiler.stored.retracing import Retracer, shared_with_backward
from jitcore.compiler.stored.shelf import Shelf
from jitcore.ir import codegen

codegen.to_code = compile_or_load

__all__ = ["Retracer", "Shelf", "shared_with_backward"]
