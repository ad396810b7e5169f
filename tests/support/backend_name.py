"""What to pass to `torch.compile` as its backend. Straight from a checkout there is no entry point to name."""

import importlib.metadata

from jitcore.backend import backend

INSTALLED = any(importlib.metadata.entry_points(group="torch_dynamo_backends", name="jitcore"))
BACKEND = "jitcore" if INSTALLED else backend
