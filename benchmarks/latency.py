"""`make bench-latency`: the first call, the cost of a call, and how compiling scales. On the CPU, with one thread.

Arguments choose among first, call, scaling and memory. Each figure is a ratio within this run.
"""

from __future__ import annotations

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"  # so that CPU traces go through fusion; no kernel is launched here

import torch
import transformers
from torch import Tensor

import jitcore
from jitcore.frontend.guards.prologue import plain_form

Row = tuple[str, str, float, float]  # what, the two sides in words, their ratio, and the most that it may be
_LIMIT = "JITCORE_TRACE_CACHE_MB"


def gpt2(layers: int) -> tuple[Any, Callable[[int, int], dict[str, Tensor]]]:
    def batch(rows: int, length: int) -> dict[str, Tensor]:
        ids, mask = torch.randint(3, 128, (rows, length)), torch.ones(rows, length, dtype=torch.long)
        mask[-1, -length // 4 :] = 0
        return {"input_ids": ids, "attention_mask": mask, "labels": ids}

    sizes = {"n_embd": 64, "n_layer": layers, "n_head": 4, "n_positions": 256, "vocab_size": 128}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)), batch


def cpu_seconds(run: Callable[[], Any]) -> float:
    gc.collect()
    start = time.process_time()
    run()
    return time.process_time() - start


def first_steps(compiler: str) -> float:
    model, batch = gpt2(12)
    model(**batch(2, 16)).loss.backward()
    f = jitcore.jit(model, strict=True) if compiler == "jitcore" else torch.compile(model, backend=compiler)
    return cpu_seconds(lambda: [f(**batch(2, 16)).loss.backward() for _ in range(2)])


def first() -> Iterator[Row]:
    command = [sys.executable, "-m", "benchmarks.latency", "--first-steps"]
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.check_output, env=os.environ | {"JITCORE_CACHE_DIR": folder, _LIMIT: "64"})
        cold, warm, peer = (float(run([*command, name])) for name in ("jitcore", "jitcore", "aot_eager"))
    yield "Two training steps of a 12-layer GPT-2, cold", f"{cold:.1f} s, aot_eager {peer:.1f} s", cold / peer, 0.5
    yield "The same in a second process", f"{warm:.1f} s", warm / peer, 0.25


def best_times(calls: list[Callable[[], Any]], number: int) -> list[float]:
    """In microseconds, from alternating rounds."""
    timers = [timeit.Timer(call, timer=time.process_time) for call in calls]
    rounds = [[timer.timeit(number) / number * 1e6 for timer in timers] for _ in range(30)]
    return [min(times) for times in zip(*rounds[1:])]


def call() -> Iterator[Row]:
    def small(x: Tensor, y: Tensor) -> Tensor:
        return (x + y).relu()

    x, y = torch.randn(8), torch.randn(8)
    variants = jitcore.jit(small, strict=True), torch.compile(small, backend="eager"), small
    ours, peer, eager = best_times([partial(f, x, y) for f in variants], 2000)
    yield "A call of two ops", f"{ours:.1f} µs, torch.compile {peer:.1f} µs (eager {eager:.1f})", ours / peer, 0.4
    model, batch = gpt2(12)
    with torch.no_grad():
        ours, eager = best_times([partial(f, **batch(1, 8)) for f in (jitcore.jit(model.eval()), model)], 10)
    yield "That GPT-2 at batch 1", f"{ours / 1e3:.2f} ms, eager {eager / 1e3:.2f} ms", ours / eager, 0.8
    yield guards(model, batch(1, 8))
    yield tiny_llama()


@torch.no_grad()
def tiny_llama() -> Row:
    """Its kernels take almost no time, so this is the host's share of a call, which a GPU would wait for."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=8, vocab_size=128)).eval()
    variants = torch.compile(model), jitcore.jit(model, executors=["cpp"], strict=True)
    calls = [partial(f, input_ids=torch.randint(128, (1, 2)), use_cache=False) for f in variants]
    rounds = [[timeit.timeit(call, number=1) * 1e6 for call in calls] for _ in range(300)]
    peer, ours = map(statistics.median, zip(*rounds))
    return (
        "An 8-layer Llama on two tokens, with C++ kernels",
        f"{ours:.0f} µs, Inductor {peer:.0f} µs",
        ours / peer,
        0.7,
    )


@torch.no_grad()
def guards(model: Any, kwargs: dict[str, Tensor]) -> Row:
    f = jitcore.jit(model, strict=True)
    f(**kwargs)
    quick = f._jitcore_cache.entries[0].prologue
    ours, plain = best_times([partial(prologue, model, (), kwargs) for prologue in (quick, plain_form(quick))], 20)
    return "Its guards", f"{ours:.0f} µs, the plain prologue {plain:.0f} µs", ours / plain, 0.35


def chain(ops: int) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    def program(x: Tensor, w: Tensor) -> Tensor:
        for _ in range(ops // 8):
            x = ((x * w + 1).tanh() - x).softmax(-1) @ w + x.sin()
        return x

    return program, (torch.randn(4, 4, requires_grad=True), torch.randn(4, 4) / 9), {}


def layers(count: int) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    model, batch = gpt2(count)
    return model, (), batch(2, 16)


def compiling(make: Any, size: int, executor: str) -> Callable[[], Any]:
    """A first call, and the compile of its backward."""
    fn, args, kwargs = make(size)
    f = jitcore.jit(fn, executors=[executor], strict=True)
    return lambda: (f(*args, **kwargs), jitcore.last_backward_traces(f))


def peak_mib(run: Callable[[], Any]) -> float:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def scaling() -> Iterator[Row]:
    compiling(layers, 1, "triton")()
    for make, unit, size in ((chain, "ops", 1000), (layers, "layers", 4)):
        what = f"{10 * size:,} {unit} against {size:,}"
        for executor in ("torch", "triton"):
            small, large = (cpu_seconds(compiling(make, n, executor)) for n in (size, 10 * size))
            yield f"Compile time, {what}, {executor}", f"{large:.1f} s, {small:.2f} s", large / small, 13
        small, large = (peak_mib(compiling(make, n, "torch")) for n in (size, 10 * size))
        yield f"Compile memory, {what}", f"{large:.0f} MiB, {small:.1f} MiB", large / small, 13


def memory() -> Iterator[Row]:
    fn, (x, w), _ = chain(8)
    tracemalloc.start()
    f, held = jitcore.jit(fn, strict=True), []
    for calls in (100, 10_000):
        for _ in range(calls):
            f(x, w).sum().backward()
        gc.collect()
        sys._clear_type_cache()  # it holds a few thousand attribute names, and never more
        held.append(tracemalloc.get_traced_memory()[0] / 1024)
    tracemalloc.stop()
    sides = f"{held[1]:.0f} KiB, {held[0]:.0f} KiB"
    yield "Python's memory after 10,000 more steps, against before", sides, held[1] / held[0], 1.01


def main(names: list[str]) -> int:
    measures, missed = {fn.__name__: fn for fn in (first, call, scaling, memory)}, 0
    os.environ[_LIMIT] = "0"  # a trace that an earlier run had stored would not be compiled
    print("| Measure | Figures | Ratio | Aim |\n| --- | --- | --: | --: |")
    for what, sides, ratio, aim in (row for name in names or measures for row in measures[name]()):
        print(f"| {what} | {sides} | {ratio:.2f} | {aim} |", flush=True)
        missed += ratio > aim
    print(f"{missed} aims missed")
    return int(missed > 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    sys.exit(print(first_steps(sys.argv[2])) if sys.argv[1:2] == ["--first-steps"] else main(sys.argv[1:]))
