"""`make bench`: times a GPU. Without one, it counts for a GPU and times the CPU. Arguments name the workloads."""

import os
import subprocess
import sys

import torch

if __name__ == "__main__":
    every_core = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    # Processes of their own, since counting has to patch torch before it is imported.
    if torch.cuda.is_available():
        modules = ("timing",) if sys.argv[1:] else ("timing", "training", "decode", "attention")
    else:
        modules = ("count", "host") if sys.argv[1:] else ("count", "whole_step", "decode_plan", "attention", "host")
    for module in modules:
        subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *sys.argv[1:]], env=every_core, check=True)
