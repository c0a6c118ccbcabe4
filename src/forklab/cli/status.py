"""`forklab status`."""

from typing import Annotated

import typer

from forklab.cli import options


def status(
    study: Annotated[
        str | None, typer.Argument(help="A study. Without one, all that runs in the store.")
    ] = None,
    store: options.StoreFolder = None,
    settings: options.Settings = None,
    null: options.Null = False,
) -> None:
    """Show what is done, running, queued and failed, here or on a cluster."""
    from rich.console import Console

    from forklab.executors.status import describe_status
    from forklab.runner import api
    from forklab.store.store import Store

    plan = api.plan(study, store=store, set=options.parse_settings(settings), null=null) if study else None
    Console().print(describe_status(Store(store), plan))
