"""Tensors that only wrap others, such as quantised weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper

__all__ = ["is_wrapper"]

without_subclass_code = torch._C.DisableTorchFunctionSubclass


def inner_tensors(wrapper: Any) -> tuple[list[str], Any]:
    """The attributes that hold a wrapper's tensors, and all else that it is made from."""
    return wrapper.__tensor_flatten__()


def unwrapped(values: Iterable[Any]) -> list[Any]:
    """With each wrapper replaced by its tensors, in AOTAutograd's order."""
    found = []
    for value in values:
        if is_wrapper(value):
            found += unwrapped(getattr(value, name) for name in inner_tensors(value)[0])
        else:
            found.append(value)
    return found


def paths(wrapper: Any) -> list[str]:
    """From a wrapper to each of those tensors."""
    found = []
    for name in inner_tensors(wrapper)[0]:
        inner = getattr(wrapper, name)
        found += [f"{name}.{path}" for path in paths(inner)] if is_wrapper(inner) else [name]
    return found
