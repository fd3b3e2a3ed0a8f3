import gc
import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

import rewrite

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A failed check or an internal error raises, where a user would get the original and a warning.
os.environ["REWRITE_STRICT"] = "1"

# A call that ran eagerly would agree with eager mode, and test nothing.
rewrite.tracing("all")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Timings taken beside other tests must not reach the user's cache."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["REWRITE_CACHE_DIR"] = str(shared / "cache")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Keep the collector off the millions of objects that imports and earlier files have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("long"):
            if counts[item.function] % sampled.kwargs["one_in"]:
                item.add_marker(pytest.mark.long)
            counts[item.function] += 1
    # The longest tests go first, so that no worker is left alone with them at the end.
    items.sort(key=lambda item: item.path.name != "test_processes.py")
