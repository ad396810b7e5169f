"""Lookasides for Python's builtins and standard library.

Calls of C functions enter, including every operator and attribute access, which the interpreter turns into calls.
Their results leave, with guards on what they read and logged effects for what they wrote. Most lookasides here repeat
the steps that CPython takes, so that any of the program's code that runs along the way is recorded. Calls that turn
out to act on tensors are passed on to `lookasides.torch`.

Start reading at `containers.py`, then `attributes.py` and `operators.py`.
"""
