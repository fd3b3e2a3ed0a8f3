"""The call of a module inside a function that has a graph break, and so runs as Python.

Dynamo traces no frame of PyTorch's own, such as a container's `forward`. So the call gets a frame
of ours, which modules of one class share together with its graphs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rewrite.compat.modules import is_plain_sequence, own_call
from rewrite.compat.tracers import frames


def call_part(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return own_call(module)(*args, **kwargs)
    return _function_for(module)(module, *args, **kwargs)


frames.skip_code(call_part.__code__)


@torch.compiler.disable
def _function_for(module: Any) -> Callable[..., Any]:
    layers = module if is_plain_sequence(module) else ()
    return _function(*(type(each).__qualname__ for each in (module, *layers)))


@functools.cache
def _function(*classes: str) -> Callable[..., Any]:
    """A sequence is written out, since a break in a loop would cost all of its layers."""
    lines = ["def call(self, /, *args, **kwargs):", "return own_call(self)(*args, **kwargs)"]
    if layers := [f"layer_{at}" for at in range(len(classes) - 1)]:
        lines = ["def call(self, input):", f"[{', '.join(layers)}] = self"]
        lines += [*(f"input = {layer}(input)" for layer in layers), "return input"]
    scope: dict[str, Any] = {"own_call": own_call, "__name__": __name__}
    exec(compile("\n    ".join(lines), f"{__file__}<{classes[0]}>", "exec"), scope)
    return scope["call"]
