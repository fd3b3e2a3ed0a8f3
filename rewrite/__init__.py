"""A pattern-matcher rewrite engine for PyTorch graphs."""

from __future__ import annotations

import importlib
import threading
from typing import TYPE_CHECKING, Any

from rewrite._startup import register_operators_with_torch
from rewrite.diagnostics import RuleError

if TYPE_CHECKING:
    from rewrite.api import Result, apply, explain, optimize
    from rewrite.compiler.ruleset import RuleSet
    from rewrite.engine.report import Report
    from rewrite.frontends.compile.accelerate import accelerate, restore
    from rewrite.frontends.compile.recurrence import tracing
    from rewrite.frontends.export.programs import ExportError
    from rewrite.frontends.history import compile_reports
    from rewrite.frontends.inductor import install_inductor_pass
    from rewrite.frontends.profile.profiling import profile
    from rewrite.ops.effects import declare_effects
    from rewrite.patterns.loader import builtin, load, parse
    from rewrite.replacements.selection.records import record_kernels
    from rewrite.tools.draft.drafting import draft
    from rewrite.tools.verify.api import verify
    from rewrite.tools.verify.strategy import programs

# Each name is imported on first use, so that `rewrite fmt` and `--help` need no torch.
_HOMES = {
    "ExportError": "frontends.export.programs",
    "Report": "engine.report",
    "Result": "api",
    "RuleSet": "compiler.ruleset",
    "accelerate": "frontends.compile.accelerate",
    "apply": "api",
    "builtin": "patterns.loader",
    "compile_reports": "frontends.history",
    "declare_effects": "ops.effects",
    "draft": "tools.draft.drafting",
    "explain": "api",
    "install_inductor_pass": "frontends.inductor",
    "load": "patterns.loader",
    "optimize": "api",
    "parse": "patterns.loader",
    "profile": "frontends.profile.profiling",
    "programs": "tools.verify.strategy",
    "record_kernels": "replacements.selection.records",
    "restore": "frontends.compile.accelerate",
    "tracing": "frontends.compile.recurrence",
    "verify": "tools.verify.api",
}
_importing = threading.RLock()

__all__ = [
    "ExportError",
    "Report",
    "Result",
    "RuleError",
    "RuleSet",
    "accelerate",
    "apply",
    "builtin",
    "compile_reports",
    "declare_effects",
    "draft",
    "explain",
    "install_inductor_pass",
    "load",
    "optimize",
    "parse",
    "profile",
    "programs",
    "record_kernels",
    "restore",
    "tracing",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rewrite' has no attribute {name!r}")
    with _importing:  # torch's modules import each other in cycles, which two threads can break
        return getattr(importlib.import_module(f"rewrite.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


register_operators_with_torch()
