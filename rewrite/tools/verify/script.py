"""A failed example as a Python script that shows the failure."""

from __future__ import annotations

import os
from collections.abc import Sequence

from torch import Tensor

from rewrite.closeness import same
from rewrite.compiler.terms import Rule
from rewrite.tools.generate.programs import PERIOD, tiled
from rewrite.tools.verify.closeness import comparable
from rewrite.tools.verify.trial import Trial

_MAX_LISTED = 4096
_GRADIENTS = (
    "leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]",
    "found = []",
    "for module in (result.module, Original()):",
    "    ys = ys if isinstance(ys := module(*inputs), tuple) else (ys,)",
    "    terms = (y.flatten() * torch.arange(1, y.numel() + 1).cos() for y in ys)",
    "    loss = sum(term.sum() for term in terms) + 0 * leaves[0].sum()",
    "    found.append(torch.autograd.grad(loss, leaves, materialize_grads=True))",
    "torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)",
)


def script(rule: Rule, trial: Trial, imports: Sequence[str], is_exact: bool) -> str:
    """Names are identifiers, and all other text goes through `repr`, so none can become code."""
    program = trial.program
    assert program is not None
    tensors = dict(zip(program.inputs, trial.tensors, strict=True))
    frozen = {program.names[leaf]: t for leaf, t in tensors.items() if leaf.frozen}
    free = {program.names[leaf]: t for leaf, t in tensors.items() if not leaf.frozen}
    lines = ["from math import inf, nan"]
    lines += ["from pkgutil import resolve_name"] * any(map(callable, rule.settings.values()))
    lines += ["", "import torch", "", "import rewrite"]
    lines += [f"import {name}" for name in imports if all(map(str.isidentifier, name.split(".")))]
    lines += ["", "aten = torch.ops.aten", "", "", "class Original(torch.nn.Module):"]
    if frozen:
        lines += ["    def __init__(self):", "        super().__init__()"]
        for name, tensor in frozen.items():
            lines.append(f"        self.register_buffer('frozen_{name}', {_literal(tensor)})")
        lines.append("")
    lines.append(f"    def forward({', '.join(['self', *free])}):")
    lines += [f"        {name} = self.frozen_{name}" for name in frozen]
    lines += [f"        {line}" for line in program.lines()]
    lines += ["", "", "inputs = ("]
    lines += [f"    {_literal(tensor)},  # {name}" for name, tensor in free.items()]
    lines += [
        ")",
        f"rules = {_loading(rule)}.only({rule.name!r})",
        f"result = rewrite.optimize(Original(), inputs, rules=rules, freeze={bool(frozen)})",
        "assert result.report.applied, result.report",
    ]
    if trial.of_gradients:
        return "\n".join([*lines, *_GRADIENTS]) + "\n"
    same_dtype = ", check_dtype=False" * ("dtype" in rule.waivers)
    lines += [
        "ours, theirs = ([tensor.clone() for tensor in inputs] for _ in range(2))",
        "got, want = result.module(*ours), Original()(*theirs)",
        f"rounding = {trial.tolerance:.3g}",
        "torch.testing.assert_close(ours, theirs, rtol=0, atol=rounding, equal_nan=True)",
        f"torch.testing.assert_close(got, want, rtol=0, atol=rounding, equal_nan=True{same_dtype})",
    ]
    if is_exact:
        is_tuple = len(program.outputs) + len(program.written) > 1
        lines.append(f"for a, b in {'zip(got, want)' if is_tuple else '[(got, want)]'}:")
        lines.append("    assert (a.signbit() == b.signbit())[b == 0].all(), 'a zero changes sign'")
    return "\n".join(lines) + "\n"


def _loading(rule: Rule) -> str:
    source = rule.span.source
    plain = {name: value for name, value in rule.settings.items() if not callable(value)}
    params = f", params={plain!r}" if plain else ""
    functions = [
        f"{name!r}: resolve_name({f'{value.__module__}:{_name_of(value)}'!r})"
        for name, value in rule.settings.items()
        if callable(value)
    ]
    params += f", functions={{{', '.join(functions)}}}" if functions else ""
    if os.path.isfile(source.name):
        return f"rewrite.load({source.name!r}{params})"
    return f"rewrite.parse({source.text!r}{params})"


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def _literal(tensor: Tensor) -> str:
    shape, dtype = list(tensor.shape), tensor.dtype
    if not tensor.numel():
        return f"torch.empty({shape}, dtype={dtype})"
    flat = comparable(tensor).flatten()
    odd = (~same(flat, tiled(flat))).nonzero()[:, 0]
    if len(flat) > 2 * PERIOD and len(odd) <= 1:
        text = (
            f"{_literal(tensor.flatten()[:PERIOD].clone())}[torch.arange({len(flat)}) % {PERIOD}]"
        )
        if len(odd):
            text += f".put_({_literal(odd.clone())}, {_literal(tensor.flatten()[odd])})"
        text += f".reshape({shape})"
    elif len(flat) > _MAX_LISTED:
        text = f"torch.randn({shape}).to({dtype})"
    else:
        text = f"torch.tensor({tensor.tolist()}, dtype={dtype})"
    if tensor.is_contiguous():
        return text
    return f"torch.empty_strided({shape}, {list(tensor.stride())}, dtype={dtype}).copy_({text})"
