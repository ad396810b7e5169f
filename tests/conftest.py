import os

import environment  # noqa: F401
import pytest


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Tests make kernels fail, and the scripts for those do not belong in the user's cache."""
    os.environ["JITCORE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    # Tests patch the compiler, which no key can see. Those of the cache of traces turn it on for themselves.
    os.environ.setdefault("JITCORE_TRACE_CACHE_MB", "0")
