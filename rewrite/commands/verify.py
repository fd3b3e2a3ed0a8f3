"""`rewrite verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from rewrite.commands.common.options import Imports, Params, Paths
from rewrite.commands.common.rule_files import fail, import_all, reading, rule_files, settings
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
) -> None:
    """Test that each rule's replacement computes what its match does."""
    files = rule_files(paths)
    import_all(imports)
    from rewrite.patterns.loader import Loader
    from rewrite.tools.verify.runner import verify_rule

    with reading():
        loader = Loader(params=settings(params))
        rules = [rule for file in files for rule in loader.rules(file)]
        loader.check_params()
    names = [rule.name for rule in rules]
    for name in set(only or ()).difference(names):
        fail(f"no rule `{name}`; {did_you_mean(name, names, 'there are: ' + ', '.join(names))}")
    if not rules:
        fail("there is no rule to verify")
    statuses = []
    for rule in rules:
        if not only or rule.name in only:
            verdict = verify_rule(rule, examples, seed, imports or ())
            typer.echo(str(verdict))
            statuses.append(verdict.status)
    counts = ((statuses.count(status), status) for status in ("tested", "failed", "untested"))
    typer.echo(", ".join(f"{count} {status}" for count, status in counts if count))
    raise typer.Exit(0 if set(statuses) == {"tested"} else 1)
