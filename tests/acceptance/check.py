"""Run a program before and after rewriting, and list what differs."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import rewrite
from tests.acceptance import cases


def count_ops(module: nn.Module, word: str) -> int:
    """Count the calls whose name holds `word` whole, so that exp is not found in expand."""
    graphs = (sub.graph for sub in module.modules() if isinstance(sub, torch.fx.GraphModule))
    names = (str(n.target) for g in graphs for n in g.nodes if n.op == "call_function")
    return sum(f"_{word}_" in f"_{name.replace('.', '_')}_" for name in names)


def differences(what: str, got: Tensor, want: Tensor, tolerance: float = 1e-4) -> list[str]:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return [f"{what} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"]
    if want.dtype in (torch.bfloat16, torch.float16):
        tolerance = 3e-2
    faults = []
    if not torch.equal(got.isnan(), want.isnan()):
        faults.append(f"{what} has {got.isnan().sum()} NaNs, not {want.isnan().sum()}")
    elif not torch.allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True):
        faults.append(f"{what} is off by {(got - want).nan_to_num().abs().max():.3g}")
    axes = zip(want.shape, got.stride(), want.stride(), strict=True)
    if want.numel() and any(size > 1 and a != b for size, a, b in axes):
        faults.append(f"{what} has strides {got.stride()}, not {want.stride()}")
    return faults


def sharing(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the position of the first one with the same storage."""
    keys = [t.untyped_storage().data_ptr() if t.numel() else -i - 1 for i, t in enumerate(tensors)]
    return [keys.index(key) for key in keys]


def compare(
    original: nn.Module, rewritten: nn.Module, inputs: Sequence[Tensor], tolerance: float = 1e-4
) -> list[str]:
    """Call both, and compare outputs, writes to inputs and buffers, and aliasing."""
    want_in, got_in = copy.deepcopy(inputs), copy.deepcopy(inputs)
    torch.manual_seed(7)
    want = tree_leaves(original(*want_in))
    torch.manual_seed(7)
    got = tree_leaves(rewritten(*got_in))
    if len(got) != len(want):
        return [f"{len(got)} outputs, not {len(want)}"]
    faults = []
    for label, gots, wants in (("output", got, want), ("input", got_in, want_in)):
        for i, (a, b) in enumerate(zip(gots, wants, strict=True)):
            faults += differences(f"{label} {i}", a, b, tolerance)
    state = rewritten.state_dict()
    for name, value in original.state_dict().items():
        if name in state:  # a fold may retire a tensor, but may not change one that it keeps
            faults += differences(name, state[name], value)
    if sharing([*got_in, *got]) != sharing([*want_in, *want]):
        faults.append("inputs and outputs share storage differently")
    return faults


def check_case(name: str) -> list[str]:
    case = cases.CASES[name]

    def build(seed: int) -> cases.Built:
        torch.manual_seed(seed)
        return case.build()

    faults = []
    for freeze in (False,) if case.reloads else (False, True):
        (original, example), (subject, _), (donor, unseen) = build(0), build(0), build(1)
        module = rewrite.optimize(subject, copy.deepcopy(example), freeze=freeze).module
        found = compare(original, module, example)
        if case.reloads:
            original.load_state_dict(donor.state_dict())
            module.load_state_dict(donor.state_dict())
        found += compare(original, module, unseen)
        if case.keeps and not count_ops(module, case.keeps):
            found.append(f"{case.keeps} was removed")
        if case.gone and (freeze or case.gone != "batch_norm") and count_ops(module, case.gone):
            found.append(f"{case.gone} is still there")
        faults += [f"{fault} (freeze={freeze})" for fault in found]
    return faults
