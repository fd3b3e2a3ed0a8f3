"""The library path: every operator on the kernels that PyTorch ships, for any call and device.

The operators of `operators/NAME.py` are computed by `prepare(call)` in this package's `NAME.py`.
"""

from importlib import import_module
from typing import Any

from rewrite.replacements.operators.record import Implementation, Operator


def implementation(operator: Operator[Any]) -> Implementation[Any]:
    module = import_module(f"{__name__}.{operator.call.__module__.rpartition('.')[2]}")
    return Implementation("library", None, lambda _: (None,), lambda call, _: module.prepare(call))
