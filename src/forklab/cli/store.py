"""`forklab store ls`, `verify` and `gc`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forklab.cli import options
from forklab.errors import InputError, NodeError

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
    """Remove what no running study and no existing output folder refers to."""
    from forklab.store.upkeep import collect_garbage

    _print(collect_garbage(_open(store), dry_run), "would be removed" if dry_run else "removed")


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
