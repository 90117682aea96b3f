import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

os.environ["DYNVM_VERIFY"] = "1"

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Keep the tests out of the user's cache, unless one was chosen."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("DYNVM_CACHE_DIR", folder)
        yield
