"""`rewrite verify`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from rewrite.commands.common import output
from rewrite.commands.common.options import Imports, Params, Paths
from rewrite.commands.common.rule_files import fail, import_all, rule_files, settings
from rewrite.diagnostics import did_you_mean


def command(
    paths: Paths,
    imports: Imports = None,
    params: Params = None,
    only: Annotated[
        list[str] | None, typer.Option("--rule", metavar="NAME", help="Only this rule. Repeatable.")
    ] = None,
    examples: Annotated[int, typer.Option(min=1, help="Examples to draw for each rule.")] = 100,
    seed: Annotated[int, typer.Option(help="Another seed draws other examples.")] = 0,
    inputs: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="A list of your own examples, each a dict."),
    ] = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option("--range", metavar="NAME=LOW,HIGH", help="A variable's values. Repeatable."),
    ] = None,
    rtol: Annotated[float, typer.Option(help="A relative tolerance, for a lossy rule.")] = 0.0,
    atol: Annotated[float, typer.Option(help="An absolute tolerance, for a lossy rule.")] = 0.0,
) -> None:
    """Test that each rule's replacement computes what its match does."""
    files = rule_files(paths)
    import_all(imports)
    from rewrite.patterns.loader import Loader
    from rewrite.tools.verify.api import verdict_on
    from rewrite.tools.verify.options import Options

    loader = Loader(params=settings(params))
    rules = [rule for file in files for rule in loader.rules(file)]
    loader.check_params()
    names = [rule.name for rule in rules]
    for name in set(only or ()).difference(names):
        fail(f"no rule `{name}`; {did_you_mean(name, names, 'there are: ' + ', '.join(names))}")
    if not rules:
        fail("there is no rule to verify")
    rules = [rule for rule in rules if not only or rule.name in only]
    options = Options(_inputs(inputs), dict(map(_range, ranges or ())), rtol, atol)
    try:
        options.check(rules)
    except ValueError as error:
        fail(str(error))
    statuses = []
    for rule in rules:
        verdict = verdict_on(rule, examples, seed, imports or (), options)
        typer.echo(str(verdict))
        statuses.append(verdict.status)
    counts = ((statuses.count(status), status) for status in ("tested", "failed", "untested"))
    typer.echo(", ".join(f"{count} {status}" for count, status in counts if count))
    raise typer.Exit(0 if set(statuses) == {"tested"} else 1)


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, ends = text.partition("=")
    try:
        low, high = (
            int(end) if end.lstrip("-").isdigit() else float(end) for end in ends.split(",")
        )
    except ValueError:
        fail(f"--range takes NAME=LOW,HIGH, not {text}")
    return name, (low, high)


def _inputs(name: str | None) -> Any:
    from rewrite.frontends.io import sources

    with output.failing(None):
        found = sources.find(name) if name else ()
        return sources.called(found, name) if name and callable(found) else found
