"""From an exported model to the module that `optimize` returns."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.compat.export import after_deepcopy
from rewrite.compiler.terms import Rule
from rewrite.engine.report import Report
from rewrite.frontends.export import checked
from rewrite.frontends.live import direct
from rewrite.frontends.live.link import FrozenLink, Link
from rewrite.frontends.live.modes import Mode


def rewritten(
    source: ExportedProgram,
    model: Any,
    modules: Mapping[str, nn.Module],
    rules: Sequence[Rule],
    freeze: bool,
    check: bool,
) -> tuple[GraphModule, ExportedProgram, Report]:
    program, report, read = checked.rewritten(source, rules, freeze, check)
    module, mode = program.module(), Mode.of(model, modules.values(), source)
    mode.fix(module)
    after_deepcopy(module, functools.partial(_finish_copy, mode))
    again = functools.partial(_frozen, rules, check)
    (FrozenLink(source, modules, read, again) if freeze else Link(source, modules)).install(module)
    return module, program, report


def _frozen(
    rules: Sequence[Rule], check: bool, source: ExportedProgram
) -> tuple[ExportedProgram, set[str]]:
    program, _, read = checked.rewritten(source, rules, True, check)
    return program, read


def _finish_copy(mode: Mode, module: GraphModule) -> None:
    """A deep copy has weights of its own, and so follows no model."""
    mode.fix(module)
    direct.install(module)
