"""`forklab list`, `init`, `schema` and `kinds`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from forklab.errors import InputError, suggest

_SCHEMA_FILE = "forklab.schema.json"
_TEMPLATE = "compare-mixes"


def list_studies() -> None:
    """List the bundled studies."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from forklab.study.document import read_document
    from forklab.study.load import bundled_studies

    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    for name, path in sorted(bundled_studies().items(), key=lambda entry: entry[0] != _TEMPLATE):
        table.add_row(Text(name, "bold"), Text(read_document(path, name).content["description"]))
    Console().print(table)
    print(f"\nTo start your own study, `forklab init` copies {_TEMPLATE}, the everyday template.")
    print("`forklab init find-mix` searches for the best shares of your sources.")
    print("`forklab init NAME` copies any other, and `forklab init checkpoints` starts from your own runs.")


def init(
    name: Annotated[
        str,
        typer.Argument(help="A bundled study, such as find-mix, or `checkpoints` for runs that you trained."),
    ] = _TEMPLATE,
    out: Annotated[Path | None, typer.Option(help="The file to write.", show_default="NAME.yaml")] = None,
) -> None:
    """Copy a bundled study to edit, and write the schema beside it for completion in editors."""
    from forklab.store.atomic import read_json, write_text
    from forklab.study.load import BUNDLED, bundled_studies
    from forklab.study.schema import json_schema

    # A template needs the user's files, so it cannot be run by its name.
    bundled = bundled_studies() | {path.stem: path for path in BUNDLED.glob("templates/*.yaml")}
    target = out or Path(f"{name}.yaml")
    if name not in bundled:
        raise InputError(f"There is no bundled study '{name}'. {suggest(name, bundled)}")
    if target.exists():
        raise InputError(f"{target} exists. Name another file with --out.")
    schema_file, fresh = target.with_name(_SCHEMA_FILE), json_schema()
    earlier = read_json(schema_file) if schema_file.is_file() else None
    if schema_file.exists() and not (isinstance(earlier, dict) and earlier.get("title") == fresh["title"]):
        raise InputError(f"{schema_file} is not forklab's schema. Move it, or use --out in another folder.")
    write_text(schema_file, json.dumps(fresh))
    write_text(target, f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{bundled[name].read_text('utf-8')}")
    print(f"Wrote {target}. Edit it, then: forklab plan {target}")


def schema() -> None:
    """Print the JSON Schema of study files, for completion in editors."""
    from forklab.study.schema import json_schema

    print(json.dumps(json_schema(), indent=2))


def kinds() -> None:
    """List every kind of stage, source, eval and so on, and check that each plugin imports."""
    from forklab.kinds import FAMILIES, package_of

    for family in FAMILIES:
        print(f"{family.name}: {', '.join(family.built_in)}")
        for entry in family.plugins():
            try:
                family.load(entry.name)
                shadowed = entry.name in family.built_in
                note = " (not used, since a built-in kind has this name)" if shadowed else ""
            except InputError as error:
                note = f": {error}"
            print(f"  {entry.name}, from {package_of(entry)}{note}")
