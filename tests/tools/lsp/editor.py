"""pygls' language client, talking to a real `rewrite lsp` over stdio, behind blocking calls."""

import asyncio
import itertools
import re
import shutil
import sysconfig
from collections import defaultdict
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient
from pygls.uris import to_fs_path

PATIENCE = 240  # seconds; only a test that fails waits this long
CAPABILITIES = types.ClientCapabilities(
    workspace=types.WorkspaceClientCapabilities(
        workspace_edit=types.WorkspaceEditClientCapabilities(document_changes=True)
    ),
    text_document=types.TextDocumentClientCapabilities(
        hover=types.HoverClientCapabilities(content_format=[types.MarkupKind.Markdown]),
        code_action=types.CodeActionClientCapabilities(
            code_action_literal_support=types.ClientCodeActionLiteralOptions(
                types.ClientCodeActionKindOptions([types.CodeActionKind.QuickFix])
            )
        ),
    ),
)


def position(text, offset):
    lines = re.split(r"\r\n?|\n", text[:offset])
    return types.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)


def offset(text, at):
    start = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", text))][at.line]
    return start + len(text[start:].encode("utf-16-le")[: 2 * at.character].decode("utf-16-le"))


def covered(text, span):
    return text[offset(text, span.start) : offset(text, span.end)]


def applied(text, edits):
    spans = [(offset(text, e.range.start), offset(text, e.range.end), e.new_text) for e in edits]
    for start, end, new in sorted(spans, reverse=True):
        text = text[:start] + new + text[end:]
    return text


class Editor:
    def __init__(self, root, *options):
        self.root, self.texts, self.versions, self.messages = root, {}, {}, []
        self._published = defaultdict(list)
        self._count, self._loop = itertools.count(1), asyncio.new_event_loop()
        self._news = asyncio.Event()
        self.client = client = LanguageClient("tests", "1")

        @client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def published(params):
            self._published[params.uri].append(params)
            self._news.set()

        @client.feature(types.WINDOW_SHOW_MESSAGE)
        def shown(params):
            self.messages.append(params.message)
            self._news.set()

        command = shutil.which("rewrite", path=sysconfig.get_path("scripts"))
        self._run(client.start_io(command, "lsp", *options, cwd=root))
        self._log = self._loop.create_task(client._server.stderr.read())
        hello = types.InitializeParams(CAPABILITIES, root_uri=root.as_uri())
        self.capabilities = self.ask(types.INITIALIZE, hello).capabilities
        self.tell(types.INITIALIZED, types.InitializedParams())

    def _run(self, work):
        return self._loop.run_until_complete(asyncio.wait_for(work, PATIENCE))

    def ask(self, method, params):
        async def request():
            return await self.client.protocol.send_request_async(method, params)

        return self._run(request())

    def tell(self, method, params):
        async def notify():
            self.client.protocol.notify(method, params)

        self._run(notify())

    def quit(self):
        """The server's exit status and its standard error."""
        self.ask(types.SHUTDOWN, None)
        self.tell(types.EXIT, None)
        self._run(self.client.stop())
        log = self._run(self._log).decode()
        self._loop.close()
        return self.client._server.returncode, log

    def put(self, uri, text):
        """Open a buffer with this text, or change an open one to it. Nothing is saved."""
        self.versions[uri] = version = next(self._count)
        if uri in self.texts:
            document = types.VersionedTextDocumentIdentifier(version, uri)
            changes = [types.TextDocumentContentChangeWholeDocument(text)]
            params = types.DidChangeTextDocumentParams(document, changes)
            self.tell(types.TEXT_DOCUMENT_DID_CHANGE, params)
        else:
            item = types.TextDocumentItem(uri, "rewrite", version, text)
            self.tell(types.TEXT_DOCUMENT_DID_OPEN, types.DidOpenTextDocumentParams(item))
        self.texts[uri] = text
        return uri

    def close(self, uri):
        del self.texts[uri], self.versions[uri]
        params = types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri))
        self.tell(types.TEXT_DOCUMENT_DID_CLOSE, params)

    def text(self, uri):
        if uri in self.texts:
            return self.texts[uri]
        return Path(to_fs_path(uri)).read_bytes().decode("utf-8-sig")

    def diagnostics(self, uri, codes=None):
        """The first for the current text or, with `codes`, the latest once it has just these."""

        async def wait():
            while True:
                current = [p for p in self._published[uri] if p.version == self.versions.get(uri)]
                for params in current[:1] if codes is None else current[-1:]:
                    if codes in (None, [found.code for found in params.diagnostics]):
                        return list(params.diagnostics)
                self._news.clear()
                await self._news.wait()

        try:
            return self._run(wait())
        except TimeoutError:
            raise AssertionError(f"wanted {codes}; got {self._published[uri][-1:]}") from None

    def message(self):
        """Wait for the next message to the user."""
        while not self.messages:
            self._news.clear()
            self._run(self._news.wait())
        return self.messages.pop(0)

    def at(self, uri, place):
        """A document and a position. `place` is some of its text, with `|` for the cursor."""
        text = self.texts[uri]
        index = text.index(place.replace("|", "")) + place.index("|")
        return {
            "text_document": types.TextDocumentIdentifier(uri),
            "position": position(text, index),
        }

    def complete(self, uri, place):
        return self.ask(
            types.TEXT_DOCUMENT_COMPLETION, types.CompletionParams(**self.at(uri, place))
        )

    def hover(self, uri, place):
        found = self.ask(types.TEXT_DOCUMENT_HOVER, types.HoverParams(**self.at(uri, place)))
        return found and found.contents.value

    def definition(self, uri, place):
        return self.ask(
            types.TEXT_DOCUMENT_DEFINITION, types.DefinitionParams(**self.at(uri, place))
        )

    def references(self, uri, place):
        params = types.ReferenceParams(types.ReferenceContext(True), **self.at(uri, place))
        return self.ask(types.TEXT_DOCUMENT_REFERENCES, params)

    def prepare_rename(self, uri, place):
        params = types.PrepareRenameParams(**self.at(uri, place))
        return self.ask(types.TEXT_DOCUMENT_PREPARE_RENAME, params)

    def rename(self, uri, place, new):
        params = types.RenameParams(new_name=new, **self.at(uri, place))
        return self.ask(types.TEXT_DOCUMENT_RENAME, params)

    def actions(self, uri, found):
        context = types.CodeActionContext([found])
        params = types.CodeActionParams(types.TextDocumentIdentifier(uri), found.range, context)
        return self.ask(types.TEXT_DOCUMENT_CODE_ACTION, params)

    def format(self, uri):
        options = types.FormattingOptions(4, True)
        params = types.DocumentFormattingParams(types.TextDocumentIdentifier(uri), options)
        return self.ask(types.TEXT_DOCUMENT_FORMATTING, params)

    def after(self, edit):
        """The text that each file would have after a workspace edit, by URI."""
        texts = {}
        for change in edit.document_changes:
            uri = change.text_document.uri
            assert change.text_document.version == self.versions.get(uri)
            texts[uri] = applied(self.text(uri), change.edits)
        return texts


class Folder:
    """A scene's own part of the workspace."""

    def __init__(self, editor, path):
        self.editor, self.path = editor, path

    def save(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return (self.path / name).as_uri()

    def open(self, text, name="mine.rules"):
        return self.editor.put((self.path / name).as_uri(), text)
