"""DDP, FSDP2, DTensor and collectives, on two ranks of this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Gloo on CPU tensors, so kernels run in Triton's interpreter even beside a GPU.
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": os.pathsep.join(sys.path),
}


@pytest.mark.long
@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_two_ranks_observe_what_eager_does(executor, tmp_path):
    command = [sys.executable, ROOT / "tests/support/distributed_programs.py"]
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = [
        subprocess.Popen(
            [*command, str(n), tmp_path / "meet", executor], stdout=log.open("w"), stderr=-2, env=ENVIRONMENT
        )
        for n, log in enumerate(logs)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0], "\n".join(log.read_text() for log in logs)
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.long
def test_the_example_runs_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", ROOT / "examples/distributed.py"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("matches eager") == 3
