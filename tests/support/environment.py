"""Sets up a process for testing. Import it before jitcore or Triton, as `conftest.py` and the scripts here do."""

import os

import torch

os.environ["JITCORE_VERIFY"] = "1"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import kernel_watch

    kernel_watch.install()
