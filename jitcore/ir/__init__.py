"""The intermediate representation: traces, and the values, sizes, layouts and primitives that they are made of.

The frontend and lowering build traces from these classes, and passes rewrite them. What leaves this package is Python
source (`printer.py`) and callable functions made from that source (`codegen.py`).

Start with `values.py` and `trace.py`. Then read `sizes.py` and `layout.py` for symbolic sizes and strides, `prims.py`
for the primitives that kernels are made of, `traits.py` for facts about torch's ops, and `verifier.py` for the
invariants that every pass keeps. `checks.py`, `modes.py`, `streams.py` and `wrapping.py` hold functions that generated
code calls at run time.
"""

from jitcore.ir import printer, trace

# The printer depends on the classes of a trace, so those classes receive it from here and do not import it.
trace.Trace.formatter = printer.format_trace
