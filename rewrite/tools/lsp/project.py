"""The files that an editor has open, in front of those on disk, and the analysis of each."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from lsprotocol import types
from pygls import uris
from pygls.workspace import PositionCodec

from rewrite.compiler.analysis import Analysis
from rewrite.diagnostics import Diagnostic, RuleError, Source, Span
from rewrite.dsl import source
from rewrite.dsl.recovery import MAX_ERRORS, Trees, parse_leniently
from rewrite.patterns.loader import Loader, Params, library
from rewrite.tools.lsp.text import Text

Unsaved = Mapping[str, Source]
"""Text that stands in for files, by their real paths."""


def read(path: Path, unsaved: Unsaved) -> Source:
    return unsaved.get(os.path.realpath(path)) or source.from_file(path)


@cache
def library_trees() -> Trees:
    """Definitions lead into the library, whose files then open without being parsed."""
    found: Trees = {}
    for analysis in library():
        trees: Trees = {}
        parse_leniently(analysis.source, trees=trees)
        found |= trees
    return found


class Document:
    """One file. Its imports are checked again only when their text has changed."""

    def __init__(self, project: Project, uri: str, raw: str) -> None:
        self.project, self.uri, path = project, uri, uris.to_fs_path(uri)
        # A buffer that has no file yet imports from the workspace's folder.
        self.folder = Path(path).parent if path else next(iter(project.roots), Path.cwd())
        self.text = Text(path or uri, raw, project.codec)
        self.key = os.path.realpath(self.source.name)
        self.version: int | None = None
        self._trees = dict(library_trees())
        self._forget_imports()

    def _forget_imports(self) -> None:
        self._loader = Loader(params=self.project.params, read=self._read_import)
        self._imported: dict[Path, Source | None] = {}
        self._analysis: Analysis | None = None

    def _read_import(self, path: Path) -> Source:
        self._imported[path] = None  # so that a missing file is noticed when it appears
        self._imported[path] = found = read(path, self.project.unsaved)
        return found

    @property
    def source(self) -> Source:
        return self.text.source

    def analysis(self) -> Analysis:
        """The same object for as long as the file and its imports stay the same."""
        unsaved = self.project.unsaved
        if any(readable(path, unsaved) != text for path, text in self._imported.items()):
            self._forget_imports()
        if self._analysis is None or self._analysis.source != self.source:
            self._analysis = self._loader.analyse(self.source, self.folder, MAX_ERRORS, self._trees)
        return self._analysis

    def syntax_errors(self) -> list[Diagnostic]:
        return parse_leniently(self.source, MAX_ERRORS, self._trees)[1]

    def trial(self, changed: Source, unsaved: Unsaved) -> Analysis:
        """The analysis that the file would have after an edit."""
        loader = Loader(params=self.project.params, read=partial(read, unsaved=unsaved))
        return loader.analyse(changed, self.folder, MAX_ERRORS, dict(self._trees))


def readable(path: Path, unsaved: Unsaved) -> Source | None:
    try:
        return read(path, unsaved)
    except (OSError, RuleError):
        return None


@dataclass
class Project:
    codec: PositionCodec
    roots: list[Path]
    params: Params
    documents: dict[str, Document] = field(default_factory=dict)
    """The open ones, by URI. The one that was edited last is last."""

    @property
    def unsaved(self) -> Unsaved:
        return {document.key: document.source for document in self.documents.values()}

    def put(self, uri: str, raw: str, version: int) -> None:
        document = self.documents.pop(uri, None) or Document(self, uri, raw)
        document.text, document.version = Text(document.source.name, raw, self.codec), version
        self.documents[uri] = document

    def document_of(self, text: Source) -> Document:
        """The open document with this text's file, or else a new one that is not open."""
        key = os.path.realpath(text.name)
        same = (document for document in self.documents.values() if document.key == key)
        return next(same, None) or Document(self, Path(text.name).absolute().as_uri(), text.text)

    def location(self, span: Span) -> types.Location:
        document = self.document_of(span.source)
        return types.Location(document.uri, document.text.range(span))
