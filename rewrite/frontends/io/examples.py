"""Run a saved program on its example inputs, and compare what two programs leave behind."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from rewrite.compat.graphs import pytree
from rewrite.frontends.check.compare import Difference, differences


@torch.no_grad()
def observe(program: ExportedProgram, example: tuple[Any, Any]) -> dict[str, Any]:
    """All that a call leaves behind, by name. The program's buffers are updated as usual."""
    args, kwargs = copy.deepcopy(pytree.tree_map_only(Tensor, Tensor.detach, example))
    module = program.module()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        outputs = module(*args, **kwargs)
    parts = {"output": outputs, "args": args, "kwargs": kwargs}
    seen = {
        name + pytree.keystr(path): leaf
        for name, part in parts.items()
        for path, leaf in pytree.tree_flatten_with_path(part)[0]
    }
    if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in seen.values()):
        raise ValueError("tensors on the meta device have no values to compare")
    return seen | {f"buffer {name}": buffer for name, buffer in module.named_buffers()}


def largest_difference(got: dict[str, Any], want: dict[str, Any]) -> Difference:
    # Freezing drops the buffers that it has folded away.
    kept = {name: want[name] for name in want if name in got or not name.startswith("buffer ")}
    nothing = Difference("output", 0.0, 0.0)
    return max(differences(got, kept), key=lambda difference: difference.size, default=nothing)
