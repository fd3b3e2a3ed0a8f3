"""The ways to compute the fused operators: our CPU kernels, our Triton kernels, and PyTorch's."""

from __future__ import annotations

import os
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.unsupported import Unavailable, Unsupported
from rewrite.replacements.backends import aten
from rewrite.replacements.operators.record import Implementation, Operator
from rewrite.replacements.selection.records import KernelWarning

# For each back end: its type of device, its module here, and the compiler that this imports.
_BACKENDS = {"native": ("cpu", "cpu", "llvmlite"), "triton": ("cuda", "gpu", "triton")}

# Not at the first kernel, since PyTorch alone may have started the threads by the time of a fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=threads.release)


def implementations(operator: Operator[Any]) -> list[Implementation[Any]]:
    """Each back end's implementation, in the order in which the selector considers them."""
    return [*map(_deferred, operator.kernels), aten.implementation(operator)]


def _deferred(backend: Literal["native", "triton"]) -> Implementation[Any]:
    """A back end that imports its compiler, which takes time and may fail, on its first call."""
    device, module, package = _BACKENDS[backend]

    def loaded() -> Any:
        found = _imported(module, package)
        if isinstance(found, Unsupported):
            raise type(found)(*found.args)
        return found

    return Implementation(
        backend,
        device,
        supports=lambda call: loaded().supports(call),
        prepare=lambda call, config: loaded().prepare(call, config),
        trial=lambda call: loaded().trial(_for_all_rows(call)),
        builds_at_launch=backend == "triton",
    )


def _for_all_rows(call: Any) -> Any:
    return call._replace(live=None) if "live" in call._fields else call


@cache
def _imported(module: str, package: str) -> ModuleType | Unsupported:
    """The module that needs `package`, or the reason why it cannot be had."""
    try:
        return import_module(f"{__name__}.{module}")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").split(".")[0] == package:
            kind = Unavailable if package == "triton" else Unsupported
            return kind(f"{package} is not installed")
        reason = f"{package} failed to load ({type(error).__name__}: {error})"
        warnings.warn(f"rewrite: {reason}", KernelWarning, stacklevel=2)
        return Unsupported(reason)
