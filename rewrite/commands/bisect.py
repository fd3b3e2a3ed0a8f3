"""`rewrite bisect`."""

from __future__ import annotations

import typer

from rewrite.commands.common import options
from rewrite.commands.common.models import Form, FormOption, load_model
from rewrite.commands.common.progress import progress
from rewrite.commands.common.rule_files import fail, import_all, load_rules
from rewrite.diagnostics import printable


def command(
    source: options.Model,
    rules: options.Rules = None,
    then: options.Then = None,
    imports: options.Imports = None,
    params: options.Params = None,
    form: FormOption = Form.export,
    freeze: options.Freeze = False,
    tolerance: options.Tolerance = None,
    skip: options.Skip = None,
) -> None:
    """Name the first rewrite that changes a model's result on its example inputs."""
    import_all(imports)
    from rewrite.frontends.check.trial import Unchecked
    from rewrite.frontends.export import checked

    program = load_model(source, form)
    chosen, _ = load_rules(rules, then, params, skipped=skip)
    try:
        with progress("bisecting"):
            is_right, verdict = checked.bisected(program, chosen, freeze, tolerance)
    except Unchecked as reason:
        fail(f"the results of {source} cannot be compared: {reason}")
    typer.echo(printable(verdict))
    raise typer.Exit(0 if is_right else 1)
