"""Describes fused kernels in a form that does not depend on the executor.

A trace of primitives enters. What leaves is a `Kernel` for each launch, which says which scalar expression is stored at
which index for every point of an iteration space. The `fuse` pass decides what goes into one kernel, and calls the code
here to learn what is legal and what it costs. The Triton and C++ executors generate their source from the result.

Read the files in this order:

    index.py            index expressions, such as `8*x + r`, and their simplification
    scalars.py          scalar expressions, which say what is computed at one point
    arithmetic.py       about how many instructions each primitive takes
    loops.py            turns a trace into one loop for each value that is not inlined into its users
    iteration_space.py  fits several loops into one space of rows `x` and columns `r`, or finds that it cannot
    cost.py             estimates what the kernel of an iteration space costs on one of the devices in machines.py
    description.py      turns iteration spaces into the `Kernel` that executors take

Two files stand apart. graph.py describes a CUDA graph, and eager_draws.py the random numbers of eager's CUDA kernels.

In this package a "program" is one block of a launch's grid, as in Triton. Programs run in any order, so one program
cannot read what another one stores.
"""
