"""Records a call while it runs: makes the source trace, its prologue of guards and its epilogue of effects."""

# ruff: noqa: I001
# Importing a module registers its lookasides.
from jitcore.frontend.lookasides.python import attributes  # noqa: F401
from jitcore.frontend.lookasides.torch import autograd_function  # noqa: F401
from jitcore.frontend.lookasides.python import classes  # noqa: F401
from jitcore.frontend.lookasides.python import containers  # noqa: F401
from jitcore.frontend.lookasides.torch import cuda_state  # noqa: F401
from jitcore.frontend.lookasides.torch import distributed  # noqa: F401
from jitcore.frontend.lookasides.python import draws  # noqa: F401
from jitcore.frontend.lookasides.python import iteration  # noqa: F401
from jitcore.frontend.lookasides.python import library  # noqa: F401
from jitcore.frontend.lookasides.python import operators  # noqa: F401
from jitcore.frontend.lookasides.python import output  # noqa: F401
from jitcore.frontend import process_state  # noqa: F401
from jitcore.frontend.lookasides.torch import switches  # noqa: F401
from jitcore.frontend.lookasides.torch import tensors  # noqa: F401
from jitcore.frontend.lookasides.torch import torch_state  # noqa: F401
from jitcore.frontend.lookasides.python import polyfills  # noqa: F401
from jitcore.frontend.dynamic.profile import ShapeProfile
from jitcore.frontend.recorder import Recorder, Recording, FallbackReason, Stopped

__all__ = ["ShapeProfile", "Recorder", "Recording", "FallbackReason", "Stopped"]
