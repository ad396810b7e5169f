"""Code that several executors share.

- Checking a Program against torch: start at `first_launch.py`. It takes its tolerances from `comparison.py`, and
  evaluates large regions with `tiles.py`. `foreign.py` checks results that jitcore's own code did not produce.
- Handling a failure: `fallback.py` drops the executor, and `reproducer.py` writes a script that repeats the failure.
- Turning a kernel description into Triton or C++ text: `source_writer.py`, `index_printer.py` and `subkernels.py`.
- Compiling and caching: `background.py`, `disk.py` and `lru_cache.py`.
"""
