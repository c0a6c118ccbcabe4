"""`forklab list`, `init` and `schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from forklab.errors import InputError, suggest


def list_studies() -> None:
    """List the bundled studies."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from forklab.study.document import read_document
    from forklab.study.load import bundled_studies

    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    for name, path in bundled_studies().items():
        table.add_row(Text(name, "bold"), Text(read_document(path, name).content["description"]))
    Console().print(table)


def init(
    name: Annotated[str, typer.Argument(help="A bundled study.")],
    out: Annotated[Path | None, typer.Option(help="The file to write.", show_default="NAME.yaml")] = None,
) -> None:
    """Copy a bundled study, to edit."""
    from forklab.store.atomic import write_text
    from forklab.study.load import bundled_studies

    bundled, target = bundled_studies(), out or Path(f"{name}.yaml")
    if name not in bundled:
        raise InputError(f"There is no bundled study '{name}'. {suggest(name, bundled)}")
    if target.exists():
        raise InputError(f"{target} exists. Name another file with --out.")
    write_text(target, bundled[name].read_text(encoding="utf-8"))
    print(f"Wrote {target}. Edit it, then: forklab plan {target}")


def schema() -> None:
    """Print the JSON Schema of study files, for completion in editors."""
    from forklab.study.schema import StudyFile

    print(json.dumps(StudyFile.model_json_schema(), indent=2))
