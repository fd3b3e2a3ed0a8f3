"""Register the fused operators when both this package and torch are imported, in either order.

A saved program needs them after a bare `import rewrite`, while `rewrite fmt` must not pay the
seconds that importing torch takes.
"""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def register_operators_with_torch() -> None:
    if "torch" in sys.modules:
        importlib.import_module("rewrite.replacements")
    else:
        sys.meta_path.insert(0, _AfterTorch())


class _AfterTorch:
    """Finds torch as usual, and adds a step to the end of its import."""

    _searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader, run = spec.loader, spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            del loader.exec_module
            run(module)
            sys.meta_path.remove(self)
            importlib.import_module("rewrite.replacements")

        loader.exec_module = run_and_register  # type: ignore[method-assign]
        return spec


def import_modules_of(package: str) -> None:
    """Import each module of a package, so that a new one registers itself without being listed."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")
