"""Rule text to rule sets: reading, imports between files, and the built-in library."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import rewrite.replacements  # noqa: F401  (rules call the fused operators)
from rewrite.compiler.analysis import SPELLINGS, Analysis, analyse
from rewrite.compiler.elaboration.calls import literal
from rewrite.compiler.ruleset import RuleSet
from rewrite.compiler.terms import Origin, Pattern, asks
from rewrite.diagnostics import RuleError, Source, UnknownParam, did_you_mean, fault
from rewrite.dsl import source, syntax
from rewrite.dsl.paths import files_at, imported_path
from rewrite.dsl.recovery import Trees

Params = Mapping[str, Any] | None
Functions = Mapping[str, Callable[..., Any]] | None

LIBRARY = Path(__file__).parent
MAX_IMPORT_DEPTH = 32

# In the order in which their rules are tried. The first defines `@` and `.mT` for the rest.
_FILES = (
    *("spellings", "fragments", "attention", "activations", "norms", "rotary"),
    *("quantizers", "quantized", "experts", "conv", "selections", "linear"),
)


class Loader:
    """Checks files, each once, with the files that they import. `read` gives a file's text."""

    def __init__(
        self,
        spellings: Mapping[str, Pattern] | None = None,
        params: Params = None,
        read: Callable[[Path], Source] = source.from_file,
        is_builtin: bool = False,
    ) -> None:
        self._read, self._is_builtin = read, is_builtin
        self._params = dict(params or {})
        self._declared: set[str] = set()
        self._spellings = _spellings() if spellings is None else spellings
        self._modules: dict[Path, Analysis] = {}
        self._open: list[Path] = []

    @property
    def paths(self) -> list[Path]:
        """Every file that has been read, the imported ones too."""
        return list(self._modules)

    def rules(self, path: Path) -> RuleSet:
        """Those of a file, a folder or a package."""
        return RuleSet(rule for file in files_at(path) for rule in _runnable(self.file(file)))

    def file(self, path: Path) -> Analysis:
        key = path.resolve()
        if key not in self._modules:
            self._open.append(key)
            try:
                self._modules[key] = self.analyse(self._read(path), path.parent)
            finally:
                self._open.pop()
        return self._modules[key]

    def analyse(
        self, text: Source, folder: Path, most_errors: int = 1, trees: Trees | None = None
    ) -> Analysis:
        """Check text, saved or not, whose imports are in `folder`. No fault is raised."""
        imports: dict[tuple[str, ...], Any] = {}
        origin = Origin(_reloaded, (text, self._params, imports))
        if self._is_builtin:
            origin = Origin(_library_file, (Path(text.name).stem,), True)
        importer = partial(self._import, folder=folder, imports=imports)
        found = analyse(text, self._spellings, importer, most_errors, self._params, origin, trees)
        self._declared.update(found.settings)
        return found

    def check_params(self) -> None:
        """After the last file: each value that the caller has given must be for some `param`."""
        for name in self._params.keys() - self._declared:
            names = ", ".join(sorted(self._declared))
            hint = f"there are: {names}" if names else "there is none"
            hint = did_you_mean(str(name), self._declared, hint)
            raise UnknownParam(f"no `param {name}`; {hint}")

    def _import(
        self, node: syntax.Import, folder: Path, imports: dict[tuple[str, ...], Any]
    ) -> Mapping[str, Pattern]:
        names, span = tuple(part.text for part in node.module), node.module[0].span
        if names == ("builtin",):
            return _library_patterns()
        path = imported_path(folder, names)
        if path.resolve() in self._open:
            raise fault("bad-import", f"{path} ends up importing itself", span)
        if len(self._open) >= MAX_IMPORT_DEPTH:
            raise fault("too-deep", f"imports may nest {MAX_IMPORT_DEPTH} deep", span)
        try:
            found = _valid(self.file(path))
        except OSError as error:
            hint = "name a .rules file beside this one or in an installed package, or `builtin`"
            raise fault("bad-import", f"cannot read {path}: {error.strerror}", span, hint) from None
        imports[names] = found.origin
        return found.patterns


def _reloaded(
    text: Source, params: Mapping[str, Any], imports: Mapping[tuple[str, ...], Analysis]
) -> Analysis:
    """A file from a pickle. Pickles name this function and `_library_file`, so both must stay."""

    def importer(node: syntax.Import) -> Mapping[str, Pattern]:
        found = imports.get(tuple(part.text for part in node.module))
        return found.patterns if found else _library_patterns()

    origin = Origin(_reloaded, (text, params, {name: a.origin for name, a in imports.items()}))
    return _valid(analyse(text, _spellings(), importer, 1, params, origin))


def _library_file(name: str) -> Analysis:
    return library()[_FILES.index(name)]


def _library_patterns() -> Mapping[str, Pattern]:
    return {name: pattern for module in library() for name, pattern in module.patterns.items()}


def _runnable(module: Analysis) -> RuleSet:
    """Checking a file takes none of the caller's functions, but using its rules does."""
    for rule in _valid(module).rules:
        for callback in (literal(call.args[0]) for call in asks(rule, "ask")):
            if callback.body is None:
                name = callback.name
                hint = f'pass `functions={{"{name}": ...}}` or `--param {name}=MODULE:NAME`'
                raise callback.fault("is not given", hint)
    return RuleSet(module.rules)


def _valid(module: Analysis) -> Analysis:
    if module.faults:
        raise RuleError(*module.faults)
    return module


@cache
def _spellings() -> Mapping[str, Pattern]:
    patterns = _valid(Loader({}).file(LIBRARY / f"{_FILES[0]}.rules")).patterns
    return {name: patterns[name] for name in SPELLINGS}


@cache
def library() -> tuple[Analysis, ...]:
    loader = Loader(is_builtin=True)
    return tuple(_valid(loader.file(path)) for path in library_files())


def library_files() -> list[Path]:
    return [LIBRARY / f"{name}.rules" for name in _FILES]


@cache
def builtin() -> RuleSet:
    """The built-in rules.

    >>> import rewrite
    >>> rewrite.builtin().only("gelu", "silu")
    RuleSet(gelu, silu)
    """
    return RuleSet(rule for module in library() for rule in module.rules)


def load(
    path: str | os.PathLike[str], params: Params = None, functions: Functions = None
) -> RuleSet:
    """The rules of a `.rules` file, of all those under a folder, or of `"pkg:package.file"`.

    `params` sets the `param` lines of the files, and of those that they import. `functions` sets
    those of type `Function`, which conditions call. A fault in a file is a `RuleError`.

    >>> import pathlib, rewrite
    >>> text = "rule twice(x):\\n  match: return relu(relu(x))\\n  replace: return relu(x)"
    >>> _ = pathlib.Path("mine.rules").write_text(text)
    >>> rewrite.load("mine.rules")
    RuleSet(twice)
    """
    loader = Loader(params=_given(params, functions))
    rules = loader.rules(Path(path))
    loader.check_params()
    return rules


def parse(
    text: str, name: str = "<string>", params: Params = None, functions: Functions = None
) -> RuleSet:
    """The rules in `text`. Errors call it `name`, and it imports from the working directory.

    >>> import rewrite
    >>> rewrite.parse('''
    ... rule twice(x):
    ...     match: return relu(relu(x))
    ...     replace: return relu(x)
    ... ''')
    RuleSet(twice)
    """
    if not isinstance(text, str):
        raise TypeError(f"expected rule text as a str, got {type(text).__name__}; see `load`")
    loader = Loader(params=_given(params, functions))
    rules = _runnable(loader.analyse(source.from_text(text, name), Path()))
    loader.check_params()
    return rules


def _given(params: Params, functions: Functions) -> Params:
    if not isinstance(functions, Mapping | None):
        raise TypeError(f"`functions` must map names to functions, not be {functions!r}")
    return {**(params or {}), **(functions or {})}


def rule_set(rules: RuleSet | None) -> RuleSet:
    """What a `rules` argument stands for."""
    if rules is None:
        return builtin()
    if not isinstance(rules, RuleSet):
        raise TypeError(
            f"`rules` must be a RuleSet, not {type(rules).__name__}; "
            "make one with rewrite.load(path), rewrite.parse(text) or rewrite.builtin(), "
            "and join several with + or `then`"
        )
    return rules
