"""`forklab store ls`, `verify`, `runs`, `release` and `gc`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forklab.cli import options
from forklab.errors import InputError, NodeError
from forklab.wording import some

if TYPE_CHECKING:
    from forklab.store.store import Store
    from forklab.store.upkeep import Entry

app = typer.Typer(help="List, check and clear the store.", no_args_is_help=True)


@app.command()
def ls(store: options.StoreFolder = None) -> None:
    """List the finished nodes and their sizes."""
    from forklab.store.upkeep import list_nodes

    _print(list_nodes(_open(store)), "in the store")


@app.command()
def verify(store: options.StoreFolder = None) -> None:
    """Hash every file. Damaged nodes are removed, so that the next run computes them again."""
    from forklab.store.upkeep import verify_nodes

    damaged = verify_nodes(_open(store))
    if damaged:
        _print(damaged, "damaged and removed")
        raise NodeError("the store had damage. Run the study again to repair it.")
    print("Every node is whole.")


@app.command()
def gc(
    store: options.StoreFolder = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
) -> None:
    """Remove what only released runs used, and the weights that no run keeps."""
    from forklab.store.claims import kept_runs
    from forklab.store.upkeep import collect_garbage

    opened = _open(store)
    _print(collect_garbage(opened, dry_run), "would be removed" if dry_run else "removed")
    if gone := [run.folders[0] for run in kept_runs(opened) if run.location() is None]:
        print(
            f"The results in {some(gone)} were moved or deleted, and their nodes stay. "
            "See `forklab store runs`, and free them with `forklab store release`.",
            file=sys.stderr,
        )


@app.command()
def runs(store: options.StoreFolder = None) -> None:
    """List the runs whose nodes the store keeps. A node counts in the size of each run that uses it."""
    from forklab.store.claims import kept_runs
    from forklab.store.upkeep import claimed_bytes
    from forklab.study.spec import format_bytes

    opened = _open(store)
    for run in sorted(kept_runs(opened), key=lambda run: run.folders):
        place = run.location() or f"{run.folders[0]} (moved or deleted)"
        note = "" if run.finished else "  (unfinished)"
        print(f"{run.name}  {format_bytes(claimed_bytes(opened, run)):>8}  {place}{note}")


@app.command()
def release(
    runs: Annotated[
        list[str], typer.Argument(help="Output folders, even deleted ones, or names from `store runs`.")
    ],
    store: options.StoreFolder = None,
) -> None:
    """Let `gc` remove the nodes of these runs. Their output folders stay."""
    from forklab.store import claims

    opened = _open(store)
    for run in runs:
        claims.release(opened, run)
        print(f"Released {run}.")
    print("`forklab store gc` now removes the nodes that no other run uses.")


def _open(folder: Path | None) -> "Store":
    from forklab.store.store import Store

    store = Store(folder)
    if not (store.root / "nodes").is_dir():
        raise InputError(f"There is no store at {store.root}. Name one with --store.")
    return store


def _print(entries: "list[Entry]", what: str) -> None:
    from forklab.study.spec import format_bytes

    for entry in entries:
        print(f"{entry.key:<34} {format_bytes(entry.bytes):>8}  {entry.label}  {entry.note}".rstrip())
    print(f"{len(entries)} nodes, {format_bytes(sum(entry.bytes for entry in entries))}, {what}")
