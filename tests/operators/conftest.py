import pytest
import torch

import rewrite.replacements  # noqa: F401  (registers the operators)
from rewrite.replacements import private


@pytest.fixture(autouse=True)
def library_kernels(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")


@pytest.fixture(autouse=True, scope="package")
def one_thread():
    """Thousands of tiny parallel regions crawl on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["private", "public"])
def either_path(request, monkeypatch):
    """Run a test as here, and as on a platform that has none of PyTorch's private kernels."""
    if request.param == "public":
        monkeypatch.setattr(private, "_probe", lambda kernel, dtype: False)


@pytest.fixture(params=["intel", "amd"])
def either_vendor(request, monkeypatch):
    """Both vendors' kernels run on any x86 processor; only their speed differs."""
    monkeypatch.setattr(private, "is_amd", lambda: request.param == "amd")
