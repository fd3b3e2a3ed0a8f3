"""`rewrite lint`."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from rewrite.commands.common.options import Imports, Params, Paths
from rewrite.commands.common.rule_files import import_all, rule_files, settings


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"
    GITHUB = "github"


def command(
    paths: Paths,
    imports: Imports = None,
    params: Params = None,
    style: Annotated[Format, typer.Option("--format", help="How to print.")] = Format.TEXT,
) -> None:
    """Report the faults of rule files, and rules that cannot do what they say."""
    files = rule_files(paths)
    import_all(imports)
    from rewrite.tools.lint import output, run

    findings = run.lint(files, settings(params, may_call=False))
    if text := output.FORMATS[style](findings, len(files)):
        typer.echo(text)
    raise typer.Exit(1 if findings else 0)
