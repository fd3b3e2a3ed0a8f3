"""Run the real dispatch, Triton's compiler and its launcher with no GPU, against `libcuda.c`.

CPU tensors pose as a GPU's. No kernel is executed, so its results are uninitialised memory.
Installing the stub cannot be undone, and so needs a process of its own.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from benchmarks.gpu_parts.chips import CHIPS
from rewrite.compiler.builtins import operators
from rewrite.frontends.check.trial import Trial
from rewrite.kernels.gpu import chip
from rewrite.replacements.selection import selector, tuner


@cache
def _library() -> ctypes.CDLL:
    folder = tempfile.TemporaryDirectory(prefix="stub-gpu-")
    built, headers = Path(folder.name, "libcuda.so.1"), Path(triton.__file__).parent
    command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    command += [f"-I{headers}/backends/nvidia/include", "-o", str(built)]
    subprocess.run([*command, Path(__file__).with_name("libcuda.c")], check=True)
    # What Triton links with the stub must stay out of the cache that a real driver would use.
    os.environ["TRITON_LIBCUDA_PATH"] = os.environ["TRITON_CACHE_DIR"] = folder.name
    library: Any = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
    library.folder = folder
    return library


def launches() -> int:
    return ctypes.c_long.in_dll(_library(), "stub_launches").value


@cache
def _driver(arch: str) -> SimpleNamespace:
    known = CHIPS[arch]
    major, minor = divmod(int(arch[3:]), 10)
    facts = dict(major=major, minor=minor, processors=known.processors)
    for name, value in (facts | dict(shared_memory=known.shared_memory)).items():
        ctypes.c_int.in_dll(_library(), f"stub_{name}").value = value
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (major, minor)
    triton.runtime.driver.set_active(driver)
    limits = dict(multi_processor_count=known.processors)
    return SimpleNamespace(**facts, **limits, shared_memory_per_block_optin=known.shared_memory)


class Untimed(tuner.Tuner):
    """Takes each kernel's default configuration, or always the library: nothing can be timed."""

    def __init__(self, kernels: bool) -> None:
        super().__init__()
        self._kernels = kernels

    def choose(self, operator: Any, kernel: Any, call: Any) -> tuner.Choice:
        configs = kernel.supports(call)
        kernel.trial(call)  # a real choice spends host time on this too
        return tuner.Choice(configs[0]) if self._kernels else tuner.Choice(reason="faster")


@contextmanager
def as_on_a_gpu(kernels: bool = True, arch: str = "sm_90") -> Iterator[SimpleNamespace]:
    """Inside, the rules and the operators take each tensor for a GPU's. Yields its properties."""
    gpu, comparable = _driver(arch), operators._comparable

    def with_cuda_for_cpu(*pair: Any) -> Any:
        return comparable(*("cuda" if isinstance(x, torch.device) else x for x in pair))

    replaced = [
        (torch.Tensor, dict(is_cuda=True, is_cpu=False)),
        (torch.cuda, dict(device=nullcontext, get_device_properties=lambda device: gpu)),
        (torch.cuda, dict(is_current_stream_capturing=lambda: False)),
        (operators, dict(_comparable=with_cuda_for_cpu)),
        (Trial, dict(_obstacle=lambda _: "the stub executes no kernel")),
        (tuner, dict(TUNER=Untimed(kernels))),
    ]
    with ExitStack() as stack:
        for owner, values in replaced:
            stack.enter_context(patch.multiple(owner, **values))
        for reset in (selector.forget, chip._examine.cache_clear):
            reset()
            stack.callback(reset)
        yield gpu
