"""Programs whose every observation must be the same under `jit` as in eager. `test_programs.py` runs them."""
