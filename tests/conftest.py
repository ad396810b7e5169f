import os

import pytest
import torch

os.environ["JITCORE_VERIFY"] = "1"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import kernel_watch

    kernel_watch.install()


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Tests make kernels fail, and the scripts for those do not belong in the user's cache."""
    os.environ["JITCORE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
