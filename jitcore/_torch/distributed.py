"""Waits for collectives, and recognises DTensor's own work."""

from __future__ import annotations

import sys
from typing import Any

import torch

C: Any = torch._C


def wait_for(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def finished_work() -> Any:
    """What a c10d op returns, with nothing left to wait for."""
    (future := torch.futures.Future[Any]()).set_result([])
    return C._distributed_c10d._create_work_from_future(future).boxed()


def is_dtensors_own_work() -> bool:
    """Whether an op is one that DTensor runs to work out shardings, or on the ranks of a mesh."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(("_sharding_prop.py", "device_mesh.py")):
        frame = frame.f_back
    return frame is not None
