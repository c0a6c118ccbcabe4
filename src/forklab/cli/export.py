"""`forklab export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    results: Annotated[Path, typer.Argument(help="The output folder of a run.")],
    arm: Annotated[str, typer.Option(help="The arm's name.")],
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    seed: Annotated[int | None, typer.Option(show_default="the first")] = None,
    stage: Annotated[str | None, typer.Option(show_default="the last")] = None,
    store: Annotated[Path | None, typer.Option(help="The store, if it has moved since the run.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder, with a card that says what it was trained on."""
    from forklab.runner.export import export as export_checkpoint

    print(f"Wrote {export_checkpoint(results, out, arm=arm, seed=seed, stage=stage, store=store)}")
