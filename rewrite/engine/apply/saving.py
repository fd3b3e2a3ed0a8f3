"""What autograd keeps of a call for the backward pass. Nothing may overwrite that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewrite.compat.fakes import storage_of
from rewrite.engine.graph.eager_strides import example_of, examples_of
from rewrite.engine.graph.fakes import Fakes
from rewrite.values import mapped, tensors_in


def may_save(fakes: Fakes, call: Node, value: Node) -> bool:
    """Whether a call keeps `value`, which is its result or an argument. It is tried, to see."""
    twins: dict[Node, Any] = {}
    saved: list[Tensor] = []

    def twin(held: Any) -> Any:
        if not isinstance(held, Tensor):
            return example_of(held)
        layout = examples_of(held.shape), examples_of(held.stride())
        made = torch.empty_strided(*layout, dtype=held.dtype, device="meta")
        return made.requires_grad_(made.is_floating_point() or made.is_complex())

    try:
        twins.update({node: mapped(fakes.of(node), twin) for node in call.all_input_nodes})
        args, kwargs = mapped((call.args, call.kwargs), lambda arg: twins.get(arg, arg))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):  # type: ignore[arg-type]
            twins[call] = call.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:
        return True
    return not set(map(storage_of, saved)).isdisjoint(map(storage_of, tensors_in(twins[value])))
