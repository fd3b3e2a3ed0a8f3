"""`rewrite lsp`."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Annotated, BinaryIO

import typer

from rewrite.commands.common.options import Imports, Params
from rewrite.commands.common.rule_files import fail, import_all, settings


def command(
    imports: Imports = None,
    params: Params = None,
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = True,  # some editors pass it
    is_worker: Annotated[bool, typer.Option("--worker", hidden=True)] = False,
) -> None:
    """Serve an editor over standard input and output, as a language server for rule files."""
    # Editors start a server in the workspace, which `python -m` puts on the path.
    here = os.path.realpath(os.getcwd())
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    if importlib.util.find_spec("pygls") is None:
        fail('the language server needs pygls; run `pip install ".[lsp]"` in a clone of rewrite')
    values, replies = settings(params, may_call=False), _private_stdout()
    from rewrite.tools.lsp import examples, server

    # Last, and only for now: PyTorch tries optional modules, for which a file here could stand in.
    sys.path.append(os.getcwd())
    import_all(imports)
    sys.path.remove(os.getcwd())
    if is_worker:
        examples.work(sys.stdin.buffer, replies, values)
        return
    worker = [sys.executable, "-P", "-m", "rewrite", "lsp", "--worker"]
    worker += [f"--import={name}" for name in imports or ()]
    worker += [f"--param={param}" for param in params or ()]
    raise typer.Exit(server.serve(sys.stdin.buffer, replies, values, worker))


def _private_stdout() -> BinaryIO:
    """Standard output, for the protocol alone. What anything else prints goes to standard error."""
    sys.stdout.flush()
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return channel
