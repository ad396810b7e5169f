"""Compiles a source trace into the Python functions that run its forward and its backward.

A source trace enters, with the executors and the user's passes. A `Compilation` leaves. It holds the trace that runs,
every earlier stage of it, and the means to compile a backward for any cotangents.

Start reading at `pipeline.py`, which lists the passes in order. The other files, in the order of their work:

- `compilation.py` lowers the source trace into fragments, and afterwards splices the compiled fragments and the opaque
  nodes between them into one trace.
- `claims.py` marks, for lowering, the calls that users' executors have claimed.
- `fragment.py` takes one fragment's forward and backwards through the pipeline.
- `cotangents.py` describes the gradients that reach a fragment, so that a backward can be chosen or compiled for them.
- `stored/` keeps the results so far on disk, and loads them in a later process.
- `link.py` binds the kernels and CUDA graphs of a finished trace to executors, and makes its function.
- `calls.py` writes the source of that function. `views.py` and `recycling.py` spare it views and allocations.
"""

from jitcore.compiler.calls import RecoverableError
from jitcore.compiler.link import Linker

__all__ = ["Linker", "RecoverableError"]
