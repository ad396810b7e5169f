"""Lookasides: the handlers that the recorder runs in place of calls that it does not interpret.

The interpreter cannot see inside a function that is written in C, and some Python functions are better recorded as a
whole. A call of such a function enters a lookaside. What leaves is the result that eager would give, together with the
guards, side effects and nodes that let a later call have the same outcome. A C function without a lookaside ends the
segment, and runs as plain Python.

`python/` covers the builtins and the standard library, and `torch/` covers PyTorch. Start reading at `context.py`,
which lists what a lookaside may ask of the recorder, and then read `python/containers.py` for short examples.

To write a lookaside, add a function to the module for its topic, or to a new module in either folder:

    @lookaside(list.copy)
    def _copy(rec: PythonContext, fn: Any, items: Any, /) -> Any:
        rec.sources.guard_contents(items)  # guards the length of the list and each of its items
        return fn(items)

It receives the recorder, the function that the program called, and the arguments, with `self` first for a method. Use
`registry.family` in place of `lookaside` to match callables by a predicate. The lookaside must return or raise as
eager would, and must account for everything that the real function does:

- If it only computes with *data*, which is immutable values and builtin containers of them, return
  `data.call_pure(rec, fn, *args)`. That guards the contents of the containers. A function on immutable values alone
  can simply be listed in `python/pure_functions.py`.
- If it reads an object that is older than the call, read through `rec.sources`, which adds guards. For a query
  without side effects, `rec.sources.read_call(fn, *args)` makes the prologue repeat the query. For a mutable object
  that is not a container, guard a copy, as with `rec.sources.read_call(bytes, buffer)` if it is `reachable`.
- If it writes to such an object, write through `rec.effects`, so that the epilogue repeats the write.
- If it may run the program's code, such as a callback or `__eq__`, make that call through `rec.call`.
- If it takes tensors or must run again in every call, record a node with `tensors.call` or `tensors.call_opaque`.
  These need `rec` to be a `TensorContext`.
- For arguments that it cannot handle, return `rec.fall_back(reason, fn, *args)`.

Users register something simpler with `jitcore.lookaside`: a Python function to record in place of another.
"""

import importlib
import pkgutil


def register_builtins() -> None:
    """Import every module in this package, which registers the lookasides that it defines, in no particular order."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
