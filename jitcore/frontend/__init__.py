"""Records a call while it runs: makes the source trace, its prologue of guards and its epilogue of effects."""

# Importing a module registers its lookasides.
from jitcore.frontend import (  # noqa: F401
    attributes,
    autograd_function,
    classes,
    containers,
    cuda_state,
    distributed,
    draws,
    iteration,
    library,
    operators,
    output,
    surroundings,
    switches,
    tensors,
    torch_state,
    twins,
)
from jitcore.frontend.history import History
from jitcore.frontend.recorder import Recorder, Recording, Refusal, Stopped

__all__ = ["History", "Recorder", "Recording", "Refusal", "Stopped"]
