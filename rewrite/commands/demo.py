"""`rewrite demo`."""

from __future__ import annotations

from typing import Annotated

import typer


def command(
    frames: Annotated[int, typer.Option(min=2, help="Input length; 3000 is 30 s of audio.")] = 3000,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each version.")] = 7,
) -> None:
    """Rewrite a Whisper-tiny-sized encoder, then check it and time it. Downloads nothing."""
    from rewrite import demo

    if not demo.run(frames, runs, typer.echo):
        raise typer.Exit(1)
