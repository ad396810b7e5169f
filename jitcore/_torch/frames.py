"""Tells Dynamo which Python frames to leave alone."""

from __future__ import annotations

from types import CodeType
from typing import Any

import torch

C: Any = torch._C


def keep_dynamo_out_of(code: CodeType) -> None:
    """Keep Dynamo from compiling the frames of some code, and all the frames that those call."""
    frames = C._dynamo.eval_frame
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))
