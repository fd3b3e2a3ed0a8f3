"""Run a program and its rewritten form on the example inputs, and say how they differ."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from rewrite.closeness import magnitude, same
from rewrite.compat.graphs import pytree
from rewrite.frontends.subgraphs import all_nodes
from rewrite.values import tensors_in

# Rounding adds up over the depth of a model, so these are far above one operator's error.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.25}


@dataclass(frozen=True)
class Difference:
    """How far one output, argument or buffer is from the original's."""

    where: str
    size: float  # infinite if a shape, a dtype, an integer, a NaN or an infinity differs


def tolerance_for(program: ExportedProgram) -> float:
    """The tolerance of the narrowest dtype that the program computes in."""
    values = [node.meta.get("val") for node in all_nodes(program.graph_module)]
    found = (TOLERANCES.get(tensor.dtype.to_real(), 0.0) for tensor in tensors_in(values))
    return max(found, default=0.0)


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
    names = [name for name in want if name in got or not name.startswith("buffer ")]
    found = (Difference(name, _distance(got.get(name), want[name])) for name in names)
    return max(found, key=lambda difference: difference.size, default=Difference("output", 0.0))


def _distance(got: Any, want: Any) -> float:
    """The largest error, over the element's magnitude plus the tensor's median magnitude."""
    if isinstance(got, float) and isinstance(want, float):
        got, want = torch.tensor([got, want], dtype=torch.float64)
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        return 0.0 if type(got) is type(want) and _is_same_value(got, want) else math.inf
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf
    got, want = got.to_dense(), want.to_dense()
    if torch.equal(got, want):
        return 0.0
    if want.is_complex():
        got, want = (torch.view_as_real(t.resolve_conj()) for t in (got, want))
    if not want.is_floating_point():
        return math.inf
    if want.element_size() < 4:
        got, want = got.float(), want.float()
    agrees, size = same(got, want), magnitude(want)
    if not (agrees | (want.isfinite() & got.isfinite())).all():
        return math.inf
    # A median, since a masked score of -1e9 would make every other error look small.
    typical = size[size > 0].median() if size.any() else 1.0
    return float(((got - want).abs() / (size + typical)).masked_fill(agrees, 0).max())


def _is_same_value(got: Any, want: Any) -> bool:
    return got == want if isinstance(want, int | str | complex) else True
