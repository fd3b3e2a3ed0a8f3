import pytest
import torch

import rewrite.replacements  # noqa: F401  (registers the operators)
from rewrite.replacements.backends.aten import probes
from rewrite.replacements.selection import selector


@pytest.fixture(autouse=True)
def library_kernels(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    selector.forget()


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
        monkeypatch.setattr(probes, "_probe", lambda kernel, dtype: False)


@pytest.fixture(params=["library", "native"])
def either_backend(request, monkeypatch):
    """The native kernels wherever they take the call: for float64 they leave it to the library."""
    monkeypatch.setenv("REWRITE_KERNELS", "auto" if request.param == "native" else "library")
