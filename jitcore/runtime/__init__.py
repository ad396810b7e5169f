"""Runs each call of a jitted function or module.

A call enters with its arguments, and its result leaves. On a hit, a cache entry's guards pass and its compiled trace
runs. On a miss, the call is recorded and compiled into a new entry, or it falls back to eager.

Start reading at `start_points.py`, which makes that choice, and go on to `entry.py`, which runs one entry. The other
parts:

- `cache.py` is the start point of the call itself, and counts the calls.
- `segments.py` runs the rest of a call that has reached a boundary, and `linking.py` makes its hot loops cheap.
- `joining.py` makes boundaries of branches and loops, and `limits.py` brings recording to an end.
- `function.py` and `module.py` define the objects that `jit` returns.
- `module_methods.py` and `routing.py` make a module's other methods run its submodules compiled.
- `compiling.py` calls the compiler, with the runtime's autograd node and CUDA graphs plugged in.
- `pending.py` holds the place of an entry that another thread is compiling.
- `reasons.py` tells the user why a call missed.
- `contention.py` turns to eager while other threads keep interfering.
- `rng.py` saves and restores random number generators.
- `rollback/` undoes a run that failed half way.
- `backward/` connects compiled code to autograd.
- `graphs/` captures and replays CUDA graphs.
"""
