"""The protocol's messages, each passed to the module that answers it."""

from __future__ import annotations

import gc
import logging
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

from lsprotocol import types
from pygls import uris
from pygls.capabilities import get_capability
from pygls.exceptions import JsonRpcInvalidRequest, JsonRpcServerNotInitialized
from pygls.lsp.server import LanguageServer
from pygls.protocol import LanguageServerProtocol

from rewrite.diagnostics import Span, short_place
from rewrite.dsl.formatter import format_parsed
from rewrite.patterns import loader
from rewrite.tools.lint.run import lint_analysis
from rewrite.tools.lsp import completion, fixes, hover, rename, symbols
from rewrite.tools.lsp.examples import Worker
from rewrite.tools.lsp.findings import Publisher, diagnostic
from rewrite.tools.lsp.project import Document, Project, library_trees
from rewrite.tools.lsp.rename import Refused
from rewrite.tools.lsp.text import Edit

_QUICK_FIX = types.CodeActionKind.QuickFix


class _Protocol(LanguageServerProtocol):
    """Before `initialize` and after `shutdown`, refuses requests and drops notifications."""

    def handle_message(self, message: Any) -> None:
        method, is_ready = getattr(message, "method", None), self._workspace is not None
        is_in_turn = is_ready != (method == types.INITIALIZE) and not self._shutdown
        if is_in_turn or method in (None, types.EXIT):
            super().handle_message(message)
        elif hasattr(message, "id"):
            error = JsonRpcInvalidRequest() if is_ready else JsonRpcServerNotInitialized()
            self._send_response(message.id, None, error.to_response_error())


class Server(LanguageServer):
    project: Project
    publisher: Publisher

    def __init__(self, params: loader.Params, worker: Worker) -> None:
        # With partial changes pygls would end lines at form feeds too, which editors do not.
        version, whole = metadata.version("fx-rewrite"), types.TextDocumentSyncKind.Full
        super().__init__("rewrite", version, whole, protocol_cls=_Protocol)
        self.params, self.worker, self.was_shut_down = params, worker, False
        for method, (handler, options) in _HANDLERS.items():
            self.feature(method, options)(handler)

    def document(self, params: Any) -> Document:
        if (found := self.project.documents.get(params.text_document.uri)) is None:
            raise Refused(f"{params.text_document.uri} is not open.")
        return found

    def symbol(self, params: Any) -> symbols.Symbol | None:
        document = self.document(params)
        return symbols.symbol_at(document, document.text.point(params.position))

    def roots(self) -> list[Path]:
        folders = [folder.uri for folder in self.workspace.folders.values()]
        known = [*folders, self.workspace.root_uri]
        return [Path(path) for uri in known if uri and (path := uris.to_fs_path(uri))]

    def workspace_edit(self, edits: dict[Document, list[Edit]]) -> types.WorkspaceEdit:
        """With versions where the editor takes them, so that it refuses an edit of older text."""
        changes = {d: [d.text.edit(edit) for edit in some] for d, some in edits.items()}
        versions = "workspace.workspace_edit.document_changes"
        if not get_capability(self.client_capabilities, versions):
            return types.WorkspaceEdit(changes={d.uri: some for d, some in changes.items()})
        versioned = types.OptionalVersionedTextDocumentIdentifier
        return types.WorkspaceEdit(
            document_changes=[
                types.TextDocumentEdit(versioned(uri=d.uri, version=d.version), some)
                for d, some in changes.items()
            ]
        )


def serve(
    requests: BinaryIO, replies: BinaryIO, params: loader.Params, worker: Sequence[str]
) -> int:
    """Run until the editor leaves, and give the exit status. `worker` runs `examples.work`."""
    for analysis in loader.library():  # fills the caches that a first request would wait for
        lint_analysis(analysis, as_set=False)
    library_trees()
    gc.freeze()  # a full collection that walked PyTorch's objects would stall a request
    gc.set_threshold(10_000)  # an analysis makes more objects than that, and few cycles
    # A refusal is an answer, which needs no traceback in the editor's log.
    logging.getLogger("pygls.protocol.json_rpc").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], Refused))
    )
    server = Server(params, Worker(worker))
    try:
        server.start_io(requests, replies)
    finally:
        server.worker.stop()
    return 0 if server.was_shut_down else 1


def _initialize(ls: Server, _: types.InitializeParams) -> None:
    ls.project = Project(ls.workspace.position_codec, ls.roots(), ls.params)
    ls.publisher = Publisher(ls, ls.project, ls.worker)


def _initialized(ls: Server, _: types.InitializedParams) -> None:
    watching = "workspace.did_change_watched_files.dynamic_registration"
    if get_capability(ls.client_capabilities, watching):
        watchers = [types.FileSystemWatcher("**/*.rules")]
        watched = types.DidChangeWatchedFilesRegistrationOptions(watchers)
        wanted = types.Registration("rules", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, watched)
        ls.client_register_capability(types.RegistrationParams([wanted]))


def _shutdown(ls: Server, _: None) -> None:
    ls.was_shut_down = True


def _edited(ls: Server, params: Any) -> None:
    uri, version = params.text_document.uri, params.text_document.version
    ls.project.put(uri, ls.workspace.get_text_document(uri).source, version)
    ls.publisher.changed()


def _closed(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    ls.project.documents.pop(params.text_document.uri, None)
    ls.publisher.closed(params.text_document.uri)
    ls.publisher.changed()


def _changed_on_disk(ls: Server, _: Any) -> None:
    ls.project.roots = ls.roots()
    ls.publisher.changed()


def _completion(ls: Server, params: types.CompletionParams) -> types.CompletionList:
    document = ls.document(params)
    return completion.complete(document, document.text.point(params.position))


def _hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    symbol = ls.symbol(params)
    if symbol is None or (found := hover.hover(symbol)) is None:
        return None
    kinds = get_capability(ls.client_capabilities, "text_document.hover.content_format")
    if kinds and kinds[0] == types.MarkupKind.Markdown:
        contents = types.MarkupContent(types.MarkupKind.Markdown, found.markdown)
    else:
        contents = types.MarkupContent(types.MarkupKind.PlainText, found.plain)
    return types.Hover(contents, symbol.document.text.range(symbol.word.span))


def _definition(ls: Server, params: types.DefinitionParams) -> types.Location | None:
    found = symbols.meaning(symbol) if (symbol := ls.symbol(params)) else None
    return ls.project.location(found) if isinstance(found, Span) else None


def _references(ls: Server, params: types.ReferenceParams) -> list[types.Location]:
    symbol = ls.symbol(params)
    if symbol is None or not isinstance(place := symbols.meaning(symbol), Span):
        return []
    found = [
        types.Location(other.uri, other.text.range(span))
        for other, spans in rename.uses(symbol.document, place).items()
        for span in spans
    ]
    own = None if params.context.include_declaration else ls.project.location(place)
    return [location for location in found if location != own]


def _symbol_to_rename(ls: Server, params: Any) -> symbols.Symbol:
    if (symbol := ls.symbol(params)) is None:
        raise Refused("There is no name here.")
    return symbol


def _prepare_rename(ls: Server, params: types.PrepareRenameParams) -> types.Range:
    symbol = _symbol_to_rename(ls, params)
    rename.definition_to_rename(symbol)
    return symbol.document.text.range(symbol.word.span)


def _rename(ls: Server, params: types.RenameParams) -> types.WorkspaceEdit:
    return ls.workspace_edit(rename.rename(_symbol_to_rename(ls, params), params.new_name))


def _code_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    literals = "text_document.code_action.code_action_literal_support"
    if not get_capability(ls.client_capabilities, literals):
        return []  # such an editor takes only commands, and no edits
    document = ls.document(params)
    shown, asked = ls.publisher.current(document), params.range
    return [
        types.CodeAction(
            fix.title,
            _QUICK_FIX,
            [diagnostic(document, shown.analysis, finding)],
            edit=ls.workspace_edit({document: [fix.edit]}),
        )
        for finding in shown.found
        if finding.span.source == document.source
        and finding.span.line - 1 <= asked.end.line
        and asked.start.line <= finding.span.end_line - 1
        for fix in fixes.fixes(finding, shown.analysis)
    ]


def _formatting(ls: Server, params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    document = ls.document(params)
    if faults := document.syntax_errors():
        # Editors format on each save. The error is on the screen already, and needs no dialogue.
        message = f"Not formatted: {short_place(faults[0].span)}: {faults[0].message}"
        ls.window_log_message(types.LogMessageParams(types.MessageType.Warning, message))
        return None
    text, formatted = document.source, format_parsed(document.source)
    whole = Span(text, 1, 1, len(text.lines) + 1, 1)
    return [] if formatted == text.text else [document.text.edit(Edit(whole, formatted))]


_HANDLERS: dict[str, tuple[Any, Any]] = {
    types.INITIALIZE: (_initialize, None),
    types.INITIALIZED: (_initialized, None),
    types.SHUTDOWN: (_shutdown, None),
    types.TEXT_DOCUMENT_DID_OPEN: (_edited, None),
    types.TEXT_DOCUMENT_DID_CHANGE: (_edited, None),
    types.TEXT_DOCUMENT_DID_CLOSE: (_closed, None),
    types.TEXT_DOCUMENT_DID_SAVE: (_changed_on_disk, None),
    types.WORKSPACE_DID_CHANGE_WATCHED_FILES: (_changed_on_disk, None),
    types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS: (_changed_on_disk, None),
    types.TEXT_DOCUMENT_COMPLETION: (_completion, types.CompletionOptions([".", "@"])),
    types.TEXT_DOCUMENT_HOVER: (_hover, None),
    types.TEXT_DOCUMENT_DEFINITION: (_definition, None),
    types.TEXT_DOCUMENT_REFERENCES: (_references, None),
    types.TEXT_DOCUMENT_PREPARE_RENAME: (_prepare_rename, None),
    types.TEXT_DOCUMENT_RENAME: (_rename, None),
    types.TEXT_DOCUMENT_CODE_ACTION: (_code_actions, types.CodeActionOptions([_QUICK_FIX])),
    types.TEXT_DOCUMENT_FORMATTING: (_formatting, None),
}
