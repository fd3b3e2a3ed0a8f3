"""Keep the editor's diagnostics in step with the text: first the quick checks, then all."""

from __future__ import annotations

import asyncio
import os
from dataclasses import dataclass

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from rewrite.compiler.analysis import Analysis
from rewrite.diagnostics import Diagnostic, short_place
from rewrite.tools.lint.run import lint_analysis
from rewrite.tools.lsp.examples import Worker, WorkerFailed
from rewrite.tools.lsp.project import Document, Project
from rewrite.tools.lsp.text import point

# Seconds. The first lets keys and requests that are already on their way go ahead of the analysis.
_BEFORE_ANALYSIS, _BEFORE_EXAMPLES = 0.005, 0.5
_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}


@dataclass
class Findings:
    analysis: Analysis
    version: int | None
    found: list[Diagnostic]
    has_examples: bool


class Publisher:
    def __init__(self, server: LanguageServer, project: Project, worker: Worker) -> None:
        self._server, self._project, self._worker = server, project, worker
        self._shown: dict[str, Findings] = {}
        self._quick: asyncio.Task[None] | None = None
        self._slow: asyncio.Task[None] | None = None

    def changed(self) -> None:
        """Some file has changed, and any open one may import it."""
        if self._quick is not None:
            self._quick.cancel()
        self._quick = asyncio.create_task(self._check_quickly())

    def closed(self, uri: str) -> None:
        self._shown.pop(uri, None)
        self._server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def current(self, document: Document) -> Findings:
        """The findings for the text as it is now, which the editor has then been sent."""
        analysis, shown = document.analysis(), self._shown.get(document.uri)
        if shown and shown.analysis is analysis and shown.version == document.version:
            return shown
        if shown is None or shown.analysis is not analysis:
            found = lint_analysis(analysis, as_set=False)
            shown = Findings(analysis, None, found, has_examples=not analysis.rules)
        shown.version, self._shown[document.uri] = document.version, shown
        self._publish(document, shown)
        return shown

    async def _check_quickly(self) -> None:
        for document in reversed(list(self._project.documents.values())):
            await asyncio.sleep(_BEFORE_ANALYSIS)
            self.current(document)
        await asyncio.sleep(_BEFORE_EXAMPLES)
        if self._slow is None or self._slow.done():
            self._slow = asyncio.create_task(self._run_examples())

    async def _run_examples(self) -> None:
        while self._quick and self._quick.done() and (document := self._lacking_examples()):
            shown = self._shown[document.uri]
            shown.has_examples, text = True, shown.analysis.source
            try:
                found = await self._worker.lint(text, document.folder, self._project.unsaved)
            except WorkerFailed as error:
                name = os.path.basename(text.name)
                message = f"The checks that run examples did not finish on {name}: {error}."
                warning = types.ShowMessageParams(types.MessageType.Warning, message)
                self._server.window_show_message(warning)
                continue
            is_open = self._project.documents.get(document.uri) is document
            if is_open and self.current(document) is shown and found != shown.found:
                shown.found = found
                self._publish(document, shown)

    def _lacking_examples(self) -> Document | None:
        documents = reversed(self._project.documents.values())
        return next((d for d in documents if not self.current(d).has_examples), None)

    def _publish(self, document: Document, shown: Findings) -> None:
        found = [diagnostic(document, shown.analysis, finding) for finding in shown.found]
        params = types.PublishDiagnosticsParams(document.uri, found, shown.version)
        self._server.text_document_publish_diagnostics(params)


def diagnostic(document: Document, analysis: Analysis, finding: Diagnostic) -> types.Diagnostic:
    """A finding in another file is shown at the import that leads there."""
    span, message, related = finding.span, f"{finding.message}\n{finding.hint}".strip(), None
    if span.source.name != document.source.name:
        there = document.project.location(span)
        related = [types.DiagnosticRelatedInformation(there, finding.message)]
        message = f"{short_place(span)}: {message}"
        span = analysis.imported.get(finding) or point(analysis.source, 1, 1)
    return types.Diagnostic(
        range=document.text.range(span),
        message=message,
        severity=_SEVERITIES[finding.severity],
        code=finding.code,
        source="rewrite",
        tags=[types.DiagnosticTag.Unnecessary] if finding.code.startswith("unused-") else None,
        related_information=related,
    )
