"""`rewrite explain`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from rewrite.commands.common import options, output
from rewrite.commands.common.models import Form, FormOption, load_model
from rewrite.commands.common.progress import progress
from rewrite.commands.common.rule_files import fail, import_all, load_rules
from rewrite.diagnostics import did_you_mean, printable

_SVG = "Draw each kind of rewritten fragment, before and after."
_EXPECT = "Exit with 1 unless the rule fires this many times. Repeatable."


def command(
    source: options.Model,
    rules: options.Rules = None,
    then: options.Then = None,
    imports: options.Imports = None,
    params: options.Params = None,
    form: FormOption = Form.export,
    freeze: options.Freeze = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help=_SVG)] = None,
    expect: Annotated[list[str] | None, typer.Option(metavar="RULE=COUNT", help=_EXPECT)] = None,
    numbered: Annotated[bool, typer.Option("--list", help="List the rewrites by number.")] = False,
    stop_after: options.StopAfter = None,
    skip: options.Skip = None,
) -> None:
    """Show what would be rewritten in a model, and why other fragments would not."""
    expected = dict(map(_expectation, expect or ()))
    if svg and os.path.exists(svg) and os.path.exists(source) and svg.samefile(source):
        fail(f"--svg would overwrite the model, {source}")
    import_all(imports)
    from rewrite import api

    program = load_model(source, form)
    # After the model, which may register operators.
    chosen, files = load_rules(rules, then, params, stop_after, skip)
    if svg:
        output.spare_inputs("--svg", svg, source, files)
    for name in expected.keys() - set(chosen.names):
        fail(f"no rule `{name}`; {did_you_mean(name, chosen.names, 'see --rules')}")
    with progress("matching"):
        explanation = api.explain(program, rules=chosen, freeze=freeze)
    made = sorted(explanation.report.applied, key=lambda rewrite: rewrite.number)
    typer.echo(printable("\n".join(map(str, made))) if numbered else str(explanation))
    if svg:
        output.write(svg, explanation.svg().encode())
    unmet = [name for name, count in expected.items() if explanation.counts[name] != count]
    for name in unmet:
        typer.echo(f"expected {name}={expected[name]}, found {explanation.counts[name]}", err=True)
    raise typer.Exit(1 if unmet else 0)


def _expectation(text: str) -> tuple[str, int]:
    name, _, count = text.partition("=")
    if not count.isdecimal():
        fail(f"--expect takes a rule and a count, as in attention=12, not {text}")
    return name, int(count)
