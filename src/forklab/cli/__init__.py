"""The `forklab` command. Each subcommand is a thin function that imports what it needs only when it runs."""

import gc
import sys
from typing import Annotated

import typer

from forklab.cli import curate, store
from forklab.cli.inputs import decontaminate, preview, world
from forklab.cli.judge import judge
from forklab.cli.results import analyze, diff, explain, export, fit_mix, power, report
from forklab.cli.runs import gpu_check, plan, run, status
from forklab.cli.studies import init, kinds, list_studies, schema
from forklab.errors import InputError, NodeError
from forklab.store.disk import general_advice

app = typer.Typer(
    help="Controlled experiments on how pretraining shapes post-training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    run,
    plan,
    preview,
    status,
    init,
    report,
    explain,
    diff,
    analyze,
    fit_mix,
    power,
    export,
    judge,
    decontaminate,
    world,
    schema,
    kinds,
    gpu_check,
):
    app.command()(command)
app.command("list")(list_studies)
app.add_typer(curate.app, name="curate")
app.add_typer(store.app, name="store")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"forklab {metadata.version('forklab')}")
        raise typer.Exit


@app.callback()
def _own_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print forklab's version.")
    ] = False,
) -> None:
    pass


def main(args: list[str] | None = None) -> None:
    # Imports and figures make millions of objects, and collecting after every 700 takes a sixth of the time.
    gc.set_threshold(50_000)
    try:
        app(args, prog_name="forklab")
    except InputError as error:
        _stop(f"error: {error}", 2)
    except NodeError as error:
        _stop(f"failed: {error}", 1)
    except OSError as error:
        _stop(f"failed: {general_advice(error) or error}", 1)
    except KeyboardInterrupt:
        _stop("interrupted; run the same command to resume", 130)


def _stop(message: str, code: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(code)
