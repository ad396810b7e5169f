"""The passes, each of which is a function that takes a trace and returns a new one.

The ATen trace of one fragment enters, forward or backward. What leaves is a trace of fused kernels, library calls and
CUDA graphs, ready to be linked. Each pass has a file or a folder of its own, and `jitcore/compiler/pipeline.py` puts
them in order. Start with dead_code.py, which is the shortest complete pass, and go on to `decompose` and `fuse`.

To add a pass:

1. Write `def my_pass(trace: Trace) -> Trace` in a new file here. Build a new list of nodes, and return
   `trace.derive("my pass", nodes)`. That string becomes `Trace.stage`, which `jitcore.last_traces` shows.
2. Leave the input as it is, because every stage is kept. Copy a node with `dataclasses.replace`. To put one value in
   the place of another, add the pair to a `Renaming`, send each later node through it, and give it to `derive`, as
   common_subexpressions.py does.
3. Import it, and add one line to `Pipeline._op_passes` if the pass works on ATen ops or primitives, or to
   `Pipeline._kernel_passes` if it has to run after the forward and the backward have been partitioned. Either list runs
   on both of them. Before `decompose`, a pass sees ATen ops, which it recognises with `traits.name(node)`. After it, a
   pass also sees primitives, as in `node.op is prims.OPS["neg"]`, but only if an executor fuses, such as "triton".
4. Test it in `tests/passes/`. The tests set `JITCORE_VERIFY=1`, which runs the verifier after every pass. The verifier
   checks neither aliasing nor the order of `ordered` nodes, so also test a function that returns the rewritten value.

A pass has to keep the layouts of the results, the order of the reads and writes of each storage, and the order of the
nodes whose op is `ordered`. It also has to keep which results share memory with each other and with the inputs. So it
must not replace a value whose storage is returned or is in `trace.written()`; `Renaming` does not check that.

Sizes may be symbolic, and a pass cannot add a guard: `jitcore.ir.sizes` has `below` and `divides` for what holds in
every call, and `hint` for heuristics. Facts about an op come from `jitcore.ir.traits`. A pass cannot import the
executors, so the pipeline hands it whatever it needs to know about them as an argument.
"""
