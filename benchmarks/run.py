"""`make bench`: times on a GPU, and counts without one. Arguments name the workloads to run."""

import subprocess
import sys

import torch

if __name__ == "__main__":
    # A process of its own, since counting has to patch torch before it is imported.
    module = "benchmarks.timing" if torch.cuda.is_available() else "benchmarks.count"
    sys.exit(subprocess.run([sys.executable, "-m", module, *sys.argv[1:]]).returncode)
