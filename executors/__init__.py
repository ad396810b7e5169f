"""Executors, which run the nodes of a compiled trace.

An executor is an instance of `protocol.Executor`. It can translate fused kernels into code, as those in `triton/`,
`nvfuser/` and `cpp/` do, and it can claim single ops, as those that users write may do (`custom/`). Whatever no
executor takes is run by torch (`torch_eager.py`). Kernel descriptions and claimed nodes enter this package, and the
callables that linked code calls leave it.

A kernel reaches an executor in four steps:

1. `selection.Selection` lists, in order, the executors that can run on the kernel's device. Torch is always last.
2. The link step gives the kernel and that list to a `launcher.Launcher`.
3. The Launcher calls each executor's `translate` until one returns a `protocol.Program`.
4. The Program's first launch is compared with torch (`common/first_launch.py`). If it is wrong, or if any launch
   raises, the next executor takes over for good (`common/fallback.py`).

To add a built-in executor, subclass `Executor`, define `translate`, `is_default` and `obstacle`, and add an instance to
`registry.EXECUTORS`. A user's executor is passed to `jit` or installed as an entry point: see docs/extending.md.

Start reading at `protocol.py`, and then `launcher.py`.
"""
