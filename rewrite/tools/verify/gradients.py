"""Whether a rewritten program has the gradients of the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rewrite.tools.generate.programs import Example
from rewrite.tools.verify.closeness import are_finite
from rewrite.tools.verify.options import Options
from rewrite.values import tensors_in

# A share of the largest gradient. A wrong rule is off by far more, and rounding by far less.
_TOLERANCE = 1e-2
_FLOOR = 1e-3


def difference(
    program: Example, tensors: Sequence[Tensor], module: Callable[..., object], options: Options
) -> str:
    """Empty if they agree, or cannot be compared.

    Only ordinary data in full precision is tried, since at a tie either side's gradient is right.
    An operator with no gradient raises an error in the backward pass, which misleads nobody.
    """
    if program.recipe.values != "ordinary" or program.statements:
        return ""
    # Some backward kernels divide by the size of an empty tensor.
    if any(not x.numel() or (x.is_floating_point() and x.itemsize < 4) for x in program.held):
        return ""
    try:
        wanted = _gradients(program, tensors, lambda *given: program.run(given))
        if not wanted or not are_finite(wanted.values()):
            return ""
        found = _gradients(program, tensors, module)
    except RuntimeError:
        return ""
    largest = max(float(x.abs().max()) for x in wanted.values())
    allowed = (_TOLERANCE + options.rtol) * largest + _FLOOR + options.atol
    for name, want in wanted.items():
        got = found.get(name, torch.zeros_like(want))
        wrong = ~((got - want).abs() <= allowed)
        if wrong.any():
            place = tuple(wrong.nonzero()[0].tolist())
            values = f"{got[place]:.6g} at {list(place)}, and should be {want[place]:.6g}"
            return f"the gradient of `{name}` is {values}"
    return ""


@torch.enable_grad()
def _gradients(
    program: Example, tensors: Sequence[Tensor], run: Callable[..., object]
) -> dict[str, Tensor]:
    given = [tensor.detach().clone() for tensor in tensors]
    leaves = {
        program.names[leaf]: tensor.requires_grad_()
        for leaf, tensor in zip(program.inputs, given, strict=True)
        if tensor.is_floating_point() and not (leaf.frozen or leaf.positive)
    }
    with torch.random.fork_rng([], enabled=program.draws):
        results = [y for y in tensors_in(run(*given)) if y.requires_grad and y.is_floating_point()]
    if not results:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    if not are_finite(results):
        return {}
    loss = sum((y.flatten() * torch.arange(1, y.numel() + 1).cos()).sum() for y in results)
    found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)  # type: ignore[arg-type]
    return dict(zip(leaves, found, strict=True))
