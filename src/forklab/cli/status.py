"""`forklab status`."""

from pathlib import Path
from typing import Annotated

import typer

from forklab.cli import options
from forklab.errors import InputError


def status(
    study: Annotated[
        str | None, typer.Argument(help="A study. Without one, all that runs in the store.")
    ] = None,
    store: options.StoreFolder = None,
    settings: options.Settings = None,
    null: options.Null = False,
    report: Annotated[bool, typer.Option("--report", help="Report the seeds that are done so far.")] = False,
    out: Annotated[Path | None, typer.Option(help="The run's --out.", show_default="runs/NAME")] = None,
) -> None:
    """Show what is done, running, queued and failed, here or on a cluster."""
    from rich.console import Console

    from forklab.executors.display import describe_status
    from forklab.runner import api
    from forklab.store.store import Store

    plan = api.plan(study, store=store, set=options.parse_settings(settings), null=null) if study else None
    if plan and plan.study.file.until:
        from forklab.runner.looks import current_plan

        plan = current_plan(plan)
    Console().print(describe_status(Store(store), plan))
    if report:
        from forklab.runner.looks import write_interim

        if plan is None:
            raise InputError("--report needs a study, as in `forklab status study.yaml --report`.")
        if not plan.pending:
            typer.echo("Nothing is left to compute, so `forklab run` gives the final report.")
            return
        written = write_interim(plan, (out or Path("runs", plan.study.file.name)).absolute())
        typer.echo(f"Interim report: {written}" if written else "No seed is done in every arm yet.")
