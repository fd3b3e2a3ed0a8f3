"""The uses of a name, and a rename, which is refused unless every name keeps its meaning."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cache
from pathlib import Path

from pygls.exceptions import JsonRpcException

from rewrite.compiler.analysis import Analysis
from rewrite.compiler.scope import Target
from rewrite.diagnostics import RuleError, Source, Span, short_place
from rewrite.dsl.outline import Item, item_at, outline
from rewrite.dsl.paths import imported_path
from rewrite.patterns.loader import LIBRARY
from rewrite.tools.lsp.project import Document, read
from rewrite.tools.lsp.symbols import Symbol, link_of, links_by_end
from rewrite.tools.lsp.text import Edit, edited


class Refused(JsonRpcException):
    """The editor shows the message."""

    CODE = -32803  # the protocol's RequestFailed
    MESSAGE = "The request cannot be carried out"


def definition_to_rename(symbol: Symbol) -> Span:
    name, analysis = symbol.word.text, symbol.document.analysis()
    link = link_of(analysis, symbol.word)
    if link is None and analysis.faults:
        raise _unclear(name, symbol.word.span)
    place = link.target if link else None
    if not isinstance(place, Span):
        raise Refused(f"`{name}` is not a variable, a step, a pattern, a rule or a `param`.")
    if Path(os.path.realpath(place.source.name)).parent == LIBRARY.resolve():
        raise Refused(f"`{name}` belongs to the built-in library, which a rename does not change.")
    if "site-packages" in Path(place.source.name).parts:
        raise Refused(f"`{name}` belongs to an installed package, which a rename does not change.")
    return place


def uses(document: Document, place: Span) -> dict[Document, list[Span]]:
    """Every name that refers to the definition at `place`, its own too."""
    found = {}
    for other in _users(document, place):
        links = links_by_end(other.analysis()).values()
        found[other] = [link.span for link in links if _is_same(link.target, place)]
    return found


def rename(symbol: Symbol, new: str) -> dict[Document, list[Edit]]:
    document, place = symbol.document, definition_to_rename(symbol)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", new) or new == "_":
        raise Refused(
            f"`{new}` cannot be a name. Use ASCII letters, digits and `_`, with no digit first."
        )
    found = uses(document, place)
    before = {other: other.analysis() for other in found}
    for analysis in before.values():
        _check_complete(analysis, place, (place.text, new))
    edits = {other: [Edit(span, new) for span in spans] for other, spans in found.items()}
    changed = {other.key: edited(other.source, edits[other]) for other in found}
    for other in found:
        after = other.trial(changed[other.key], {**document.project.unsaved, **changed})
        _check_same_meaning(before[other], after, new)
    return {other: some for other, some in edits.items() if some}


def _is_same(one: Target, other: Span) -> bool:
    if not isinstance(one, Span) or (one.line, one.column) != (other.line, other.column):
        return False
    return os.path.realpath(one.source.name) == os.path.realpath(other.source.name)


def _users(document: Document, place: Span) -> Iterator[Document]:
    """The file of a definition and, for a part of a pattern, the files that import the pattern."""
    project = document.project
    home, item = project.document_of(place.source), item_at(place.source, place.line)
    yield home
    if item.keyword != "pattern":
        return
    others = {other.key: other for other in project.documents.values()}
    for text in _files_above(document, home, item.name):
        others.setdefault(os.path.realpath(text.name), project.document_of(text))
    for other in others.values():
        if other.key != home.key and _imports(other, home, item.name):
            yield other


def _files_above(asker: Document, home: Document, name: str) -> Iterator[Source]:
    """Those that have `name` in them. An import only looks down, so no other file can import it."""
    roots = [*asker.project.roots, asker.folder, home.folder]
    for folder in (home.folder, *home.folder.parents):
        is_ours = any(folder.is_relative_to(root) for root in roots)
        for path in filter(Path.is_file, sorted(folder.glob("*.rules")) if is_ours else ()):
            try:
                text = read(path, asker.project.unsaved)
            except OSError as error:
                raise Refused(f"{path} may use `{name}`, but: {error.strerror}.") from None
            except RuleError as error:
                if name in error.diagnostics[0].span.source.text:
                    raise Refused(f"{path} may use `{name}`, but {error.message}.") from None
                continue
            if name in text.text:
                yield text


def _imports(document: Document, home: Document, name: str) -> bool:
    for module, names in (item.imports for item in outline(document.source)):
        if module and any(word.text == name for word in names):
            path = imported_path(document.folder, module)
            if os.path.realpath(path) == home.key:
                return True
    return False


def _check_complete(analysis: Analysis, place: Span, names: tuple[str, str]) -> None:
    """A fault hides some links. No word that lacks one may be a use of either name."""
    if not analysis.faults:
        return
    links, home = links_by_end(analysis), item_at(place.source, place.line)
    is_global = place == home.span and home.keyword != "rule"

    def in_reach(item: Item) -> bool:
        """Any user of a pattern may name its parameters."""
        if is_global or _is_same(item.span, home.span):
            return True
        in_heading = any(w.span == place and w.clause == "pattern" for w in home.words)
        return in_heading and any(word.text == home.name for word in item.words)

    checked = {rule.span for rule in analysis.rules}
    for item in filter(in_reach, outline(analysis.source)):
        for word in () if item.span in checked else item.words:
            end = word.span.line, word.span.end_column
            if word.is_name and word.text in names and end not in links:
                raise _unclear(word.text, word.span)


def _unclear(name: str, span: Span) -> Refused:
    where = short_place(span)
    return Refused(f"An error hides what `{name}` means at {where}. Fix that file's errors first.")


def _check_same_meaning(before: Analysis, after: Analysis, new: str) -> None:
    known = Counter((fault.code, fault.span.line) for fault in before.faults)
    for fault in after.faults:
        known[fault.code, fault.span.line] -= 1
        if known[fault.code, fault.span.line] < 0:
            raise Refused(f"With the name `{new}`, {short_place(fault.span)}: {fault.message}.")
    if _structure(before) != _structure(after):
        name = os.path.basename(before.source.name)
        raise Refused(f"The name `{new}` would change what something in {name} refers to.")


def _structure(analysis: Analysis) -> list[int]:
    """Which links have the same target. It does not depend on names or columns."""
    numbers: dict[Hashable, int] = {}
    real = cache(os.path.realpath)
    found = []
    for _, place, _ in analysis.links:
        key = (real(place.source.name), place.line, place.column) if type(place) is Span else place
        found.append(numbers.setdefault(key, len(numbers)))
    return found
