"""Counts the launches, bytes and instructions of the H100 plan beside Inductor's, and models their times.

It needs the CPU build of torch and g++, and no GPU. jitcore has its default options. Each kernel is built for sm_90. It
must not spill, and a large one must fill the chip and load 128 bits at a time.
"""

from __future__ import annotations

from benchmarks import fake_h100  # isort: skip  (must precede torch)

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import jitcore
from benchmarks import instructions
from benchmarks.workloads import WORKLOADS

LIBRARY = re.compile(r"\b(mm|addmm_?|bmm|baddbmm_?)\b|attention|convolution")
MIB, LARGE, WORST_ROW = 2**20, 16 * 2**20, 1.02


def kernel_faults(step: jitcore.Step) -> Iterator[str]:
    assembly = step.build(90).asm
    if instructions.spills(assembly["cubin"]):
        yield "spills"
    if step.bytes_read > LARGE and not re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async", assembly["ptx"]):
        yield "has no 128-bit load"
    if step.bytes_read > LARGE and step.programs < fake_h100.H100.multi_processor_count:
        yield f"runs only {step.programs} programs"


def modelled_us(step: jitcore.Step) -> float:
    """Return the time of a step by its bytes and by a count of its machine instructions."""
    issued = instructions.issued(step.build(90), (step.programs,)) if step.executor == "triton" else Counter()
    return instructions.microseconds(step.bytes_read + step.bytes_written, instructions.issue_us(issued))


def planned(name: str, training: bool) -> jitcore.Plan:
    with FakeTensorMode():
        args = WORKLOADS[name].make_inputs("cuda", "full")
    with torch.set_grad_enabled(training):
        return jitcore.plan(jitcore.jit(WORKLOADS[name].fn, strict=True), *args)


def main(names: list[str]) -> int:
    rows = json.loads(Path(__file__).with_name("inductor_plan.json").read_text())["results"]
    ratios: dict[str, list[float]] = {"forward bytes": [], "training bytes": [], "with re-reads": [], "launches": []}
    faults, speed_ups, fits, saved, peer_saved = [], [], [], 0, 0
    print("| Workload | Pass | Launches | Inductor's | MiB | Inductor's | Modelled µs | Inductor's |")
    print("| --- | ---" + " | --:" * 6 + " |")
    for row in (row for row in rows if not names or row["workload"] in names):
        name, peer, training = row["workload"], row["inductor"], row["mode"] != "fwd"
        plan, mode = planned(name, training), "training" if training else "forward"
        steps = [s for s in (*plan.forward, *plan.backward) if not (s.executor == "torch" and LIBRARY.search(s.name))]
        moved = sum(step.bytes_read + step.bytes_written for step in steps)
        ratios[f"{mode} bytes"].append(moved / peer["bytes"])
        ratios["with re-reads"].append((moved + sum(s.bytes_reread for s in steps)) / peer["bytes_with_rereads"])
        ratios["launches"].append(len(steps) / peer["launches"])
        saved, peer_saved = saved + plan.saved_bytes, peer_saved + peer["saved_bytes"]
        sizes = f"{moved / MIB:.1f} | {peer['bytes'] / MIB:.1f}"
        times = [*map(modelled_us, steps)]
        speed_ups.append(peer["modelled_us"] / sum(times))
        fits += [step.microseconds / time for step, time in zip(steps, times)]
        counts = f"{len(steps)} | {peer['launches']} | {sizes}"
        print(f"| {name} | {mode} | {counts} | {sum(times):.0f} | {peer['modelled_us']:.0f} |", flush=True)
        if moved > WORST_ROW * peer["bytes"] or len(steps) > peer["launches"]:
            faults.append(f"{name} {mode} is behind Inductor")
        faults += [f"{name}: {s.name} {fault}" for s in steps if s.executor == "triton" for fault in kernel_faults(s)]
    means = ", ".join(f"{label} {geometric_mean(values):.2f}" for label, values in ratios.items() if values)
    print(*faults, f"saved for backward: {saved / MIB:.0f} MiB, Inductor {peer_saved / MIB:.0f} MiB", sep="\n")
    print(f"the time that `plan` gives a step is {min(fits):.2f} to {max(fits):.2f} of that by its machine code")
    print(f"modelled speed-up over Inductor: {geometric_mean(speed_ups):.2f}, worst {min(speed_ups):.2f}")
    print(f"counted, of Inductor's (geometric mean): {means}; {len(faults)} faults")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
