"""The language server, driven over stdio.

Starting it imports torch twice, so one test runs every scene against one server. A test each would
start a server in each of pytest's workers.
"""

import io
import json
import re
import sys
from pathlib import Path

from rewrite.tools.lsp.examples import Worker
from rewrite.tools.lsp.server import Server
from tests.tools.lsp.editor import Editor, Folder
from tests.tools.lsp.scenes import SCENES

# A file of the workspace could stand in for these, or be taken for one that PyTorch only tries.
MODULES = ("torch", "lark", "sympy", "pygls", "pickle", "sitecustomize", "dill", "optree", "mylib")
OPERATORS = """
import os, torch
print("a module may print")

@torch.library.custom_op("scenes::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@torch.library.custom_op("scenes::fatal", mutates_args=())
def fatal(x: torch.Tensor) -> torch.Tensor:
    os._exit(3)

twice.register_fake(torch.empty_like)
fatal.register_fake(torch.empty_like)
"""


def test_a_client_drives_the_server_through_each_feature(tmp_path, subtests):
    root = tmp_path / "wörk space"
    root.mkdir()
    for name in MODULES:
        (root / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'a').write({name!r})")
    (root / "scene_operators.py").write_text(OPERATORS)
    editor = Editor(root, "--stdio", "--import", "scene_operators", "--param", "set_outside=3")
    try:
        for play in SCENES:
            with subtests.test(play.__name__):
                play(editor, Folder(editor, root / play.__name__))
            for uri in list(editor.texts):
                editor.close(uri)
    finally:
        status, log = editor.quit()
    assert status == 0 and editor.messages == []
    assert "a module may print" in log and "Traceback" not in log, log
    assert not (tmp_path / "ran").exists()


def test_a_client_with_no_capabilities_that_asks_out_of_turn(tmp_path):
    class Replies(io.BytesIO):
        def close(self):
            pass

    text = "rule r(x: Float[N]):\n    match: return sigmiod(x)\n    replace: return relu(x)\n"
    document, place = {"uri": (tmp_path / "a.rules").as_uri()}, {"line": 2, "character": 21}
    opened = {"textDocument": document | {"languageId": "rewrite", "version": 1, "text": text}}
    hover = "textDocument/hover", {"textDocument": document, "position": place}
    whole = {"start": {"line": 0, "character": 0}, "end": place}
    fixes = {"textDocument": document, "range": whole, "context": {"diagnostics": []}}
    messages = [
        (None, "textDocument/didOpen", opened),
        ("early", *hover),
        ("first", "initialize", {"capabilities": {}}),
        ("second", "initialize", {"capabilities": {}}),
        (None, "textDocument/didOpen", opened),
        ("hover", *hover),
        ("fixes", "textDocument/codeAction", fixes),
        ("last", "shutdown", None),
        ("late", *hover),
    ]
    requests, replies = b"", Replies()
    for name, method, params in messages:
        fields = {"jsonrpc": "2.0", "method": method, "params": params}
        body = json.dumps(fields | ({"id": name} if name else {})).encode()
        requests += b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    server = Server({}, Worker([sys.executable, "-c", ""]))
    server.start_io(io.BytesIO(requests), replies)
    server.worker.stop()
    bodies = re.split(rb"Content-Length.*?\r\n\r\n", replies.getvalue(), flags=re.S)[1:]
    answers = {answer.get("id"): answer for answer in map(json.loads, bodies)}
    errors = {
        name: answer["error"]["code"] for name, answer in answers.items() if "error" in answer
    }
    assert errors == {"early": -32002, "second": -32600, "late": -32600}
    contents = answers["hover"]["result"]["contents"]
    assert contents["kind"] == "plaintext" and contents["value"].startswith("aten::relu(")
    assert answers["fixes"]["result"] == []


def test_without_pygls_the_command_says_how_to_get_it(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "pygls", None)
    result = command("lsp")
    assert result.exit_code == 2 and 'pip install ".[lsp]"' in result.stderr


def test_the_workspace_leaves_the_path_before_anything_is_imported(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    kept = [entry for entry in sys.path if entry]
    monkeypatch.setattr(sys, "path", ["", ".", str(tmp_path), *kept])
    monkeypatch.setitem(sys.modules, "pygls", None)
    command("lsp")
    assert sys.path == kept


def test_a_workspace_cannot_choose_what_the_extension_runs():
    folder = Path(__file__).parents[3] / "editors" / "vscode"
    manifest = json.loads((folder / "package.json").read_text("utf-8"))
    settings = manifest["contributes"]["configuration"]["properties"]
    assert settings["rewrite.path"]["scope"] == settings["rewrite.imports"]["scope"] == "machine"
    assert (folder / manifest["main"]).is_file()
