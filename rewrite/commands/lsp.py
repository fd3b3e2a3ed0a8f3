"""`rewrite lsp`."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Annotated, BinaryIO

import typer

from rewrite.commands._rule_files import Imports, Params, fail, import_all, settings


def command(
    imports: Imports = None,
    params: Params = None,
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = True,  # some editors pass it
) -> None:
    """Serve an editor over standard input and output, as a language server for rule files."""
    _leave_the_workspace()
    if importlib.util.find_spec("pygls") is None:
        fail('the language server needs pygls; run `pip install ".[lsp]"` in a clone of rewrite')
    values, channel = settings(params), _private_stdout()
    # Only now, so that no file of the workspace can stand in for a module that the server needs.
    from rewrite.tools.lsp.server import serve

    import_all(imports)
    _leave_the_workspace()
    raise typer.Exit(serve(sys.stdin.buffer, channel, values))


def _leave_the_workspace() -> None:
    """Editors start a server in the workspace, which `python -m` and `--import` put on the path."""
    here = os.path.realpath(os.getcwd())
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]


def _private_stdout() -> BinaryIO:
    """Standard output, for the protocol alone. What anything else prints goes to standard error."""
    sys.stdout.flush()
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return channel
