"""Writes docs/study.schema.json, and the pages of keys and of commands in docs/reference/.

Run it after changing a study key, a command option or their help. `forklab schema` includes the kinds of
installed plugins, so run it in an environment that has none.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from forklab import cli

Schema = dict[str, Any]

DOCS = Path(__file__).parents[1] / "docs"
# A kind belongs to the family with which its class name ends.
FAMILIES = {
    "Source": "Each entry under `data` has the key that names its kind. See [Input formats](formats.md).",
    "Stage": "Each entry under `stages` has a `kind`. See [Stages and losses](training.md).",
    "Eval": "Each entry under `evals` has a `kind`. See [Evals and judges](evals.md).",
    "Judge": "A judge has a `kind`. See [Judge replies](../judges.md).",
    "Task": "A task is the `task` of a stage or an eval, and has a `kind`. See [Tasks](tasks.md).",
    "Contrast": "Each entry under `contrasts` has a `kind`. See [Verdicts](../statistics.md#contrasts).",
}
INTRODUCTION = """\
# Study keys

This page lists every key of a [study file](../study-file.md). `python scripts/write_reference.py` \
writes it from the [JSON Schema](../study.schema.json), so change the docstrings in the source instead of \
editing it.

A *count* is a whole number, which may be written like `64k`, `1.5M`, `49B` or `4T`. An empty default \
means that the key is unset or empty unless you give it."""
COMMANDS_INTRODUCTION = """\
# Commands

`python scripts/write_reference.py` writes this page from the commands' own help, so change that help \
instead of editing it.

Results go to stdout, and progress goes to stderr. `forklab plan` estimates tokens, passes, FLOPs, \
GPU-hours, [the time on this machine](../speed.md#the-time-in-a-plan) and disk. It downloads no data or \
weights, and works offline. `forklab --version` prints the installed version.

| Exit status | Means |
| --- | --- |
| 0 | The command succeeded. |
| 1 | Some work failed, a check found a fault, or `diff` found a difference. |
| 2 | The input was bad, and nothing was trained. |
| 130 | The command was interrupted. Run it again to resume. |

| Environment variable | Sets |
| --- | --- |
| `FORKLAB_STORE` | the default store |
| `FORKLAB_MIRROR` | a folder whose files stand in for `url` sources of the same name |
| `FORKLAB_DEVICE` | `cpu`, `cuda` or `mps` |"""
KEY_COLUMNS = ("Key", "Type", "Default", "Description")
SCALARS = {"string": "text", "boolean": "true or false"}


def printed_schema() -> str:
    command = [sys.executable, "-m", "forklab", "schema"]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def reference(schema: Schema) -> str:
    definitions = schema["$defs"]
    parts = [INTRODUCTION, "## Top level", own_table(schema), "## Base", own_table(definitions["Base"])]
    for family in FAMILIES:
        parts += family_section(family, definitions)
    parts.append("## Nested settings")
    for name, entry in definitions.items():
        if not family_of(name) and not name.startswith("Base"):
            parts += [f"### {name}", description(entry), own_table(entry)]
    return "\n\n".join(filter(None, parts)) + "\n"


def family_of(class_name: str) -> str | None:
    return next((family for family in FAMILIES if class_name.endswith(family)), None)


def family_section(family: str, definitions: dict[str, Schema]) -> list[str]:
    kinds = {
        kind_name(entry): entry
        for name, entry in definitions.items()
        if family_of(name) == family and not name.startswith("Base")
    }
    rows = {kind: key_rows(kinds[kind]) for kind in sorted(kinds)}
    owners: dict[tuple[str, ...], list[str]] = {}
    for kind in rows:
        for row in rows[kind]:
            owners.setdefault(row, []).append(kind)
    # Two kinds share a key only if its type, default and description all agree.
    shared = {row: having for row, having in owners.items() if len(having) > max(1, len(kinds) / 2)}

    parts = [f"## {family}s", FAMILIES[family]]
    if shared:
        shared_rows = [
            (*row, all_but([k for k in rows if k not in having])) for row, having in shared.items()
        ]
        parts += [f"### Keys that {family.lower()}s share", table((*KEY_COLUMNS, "Kinds"), shared_rows)]
    for kind in rows:
        own = [row for row in rows[kind] if row not in shared]
        parts += [f"### `{kind}` {family.lower()}", description(kinds[kind])]
        parts.append(table(KEY_COLUMNS, own) if own else "It has no keys of its own.")
    return parts


def kind_name(entry: Schema) -> str:
    if "kind" in entry["properties"]:
        return str(entry["properties"]["kind"]["const"])
    (origin,) = entry["required"]
    return str(origin)


def all_but(kinds: list[str]) -> str:
    return "all but " + ", ".join(f"`{kind}`" for kind in kinds) if kinds else "all"


def key_rows(entry: Schema) -> list[tuple[str, ...]]:
    return [
        (
            f"`{key}`",
            " or ".join(type_names(field)),
            "required" if key in entry.get("required", ()) else default(field),
            description(field),
        )
        for key, field in entry["properties"].items()
        if key != "kind"
    ]


def type_names(field: Schema) -> list[str]:
    """The forms that a value may take. `null` is left out, since it only unsets a key."""
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        family = family_of(name)
        return [f"[{family.lower()}](#{family.lower()}s)" if family else f"[{name}](#{name.lower()})"]
    if options := field.get("anyOf") or field.get("oneOf"):
        return list(dict.fromkeys(name for option in options for name in type_names(option)))
    if "enum" in field:
        return [f"`{value}`" for value in field["enum"]]
    types = field.get("type", [])
    if types == ["number", "string"] and "pattern" in field:
        return ["count"]
    names = []
    for name in [types] if isinstance(types, str) else types:
        if name == "array":
            length = f" of {len(field['prefixItems'])}" if "prefixItems" in field else ""
            names.append(f"list{length}" + contents(field.get("items") or field.get("prefixItems", [{}])[0]))
        elif name == "object":
            names.append("mapping" + contents(field.get("additionalProperties")))
        elif name != "null":
            names.append(SCALARS.get(name, name))
    return names


def contents(field: Schema | bool | None) -> str:
    """What a list or mapping holds, if that is one thing. The description explains any other case."""
    names = type_names(field) if isinstance(field, dict) else []
    return f" ({names[0]})" if len(names) == 1 else ""


def default(field: Schema) -> str:
    value = field.get("default")
    # A nested record's own table gives its defaults.
    if value in (None, "", [], {}) or "$ref" in field:
        return ""
    plain = isinstance(value, str) and value.isprintable()
    return f"`{value if plain else json.dumps(value, ensure_ascii=False)}`"


def description(entry: Schema) -> str:
    return " ".join(entry.get("description", "").split())


def own_table(entry: Schema) -> str:
    return table(KEY_COLUMNS, key_rows(entry))


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def commands_under(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    """Each command with its full name, such as `forklab store gc`."""
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, subcommand in sorted(command.commands.items()):
        yield from commands_under(f"{name} {word}", subcommand)


def commands_page() -> str:
    parts = [COMMANDS_INTRODUCTION]
    for name, command in commands_under("forklab", typer.main.get_command(cli.app)):
        parts += [f"## `{name}`", " ".join(command.help.split())]
        if command.params:
            parts.append(table(("Argument", "Default", "Description"), [*map(parameter_row, command.params)]))
    return "\n\n".join(parts) + "\n"


def parameter_row(parameter: Any) -> tuple[str, ...]:
    if parameter.param_type_name == "argument":
        usage = (parameter.metavar or parameter.name.upper()) + ("..." if parameter.nargs < 0 else "")
    else:
        usage = f"{parameter.opts[0]} {parameter.metavar or ''}".strip()
    if parameter.required:
        shown = "required"
    elif isinstance(parameter.show_default, str):
        shown = parameter.show_default
    else:
        shown = "" if parameter.default is False else default({"default": parameter.default})
    return f"`{usage}`", shown, " ".join((parameter.help or "").split())


def generated_files() -> dict[Path, str]:
    printed = printed_schema()
    return {
        DOCS / "study.schema.json": printed,
        DOCS / "reference/keys.md": reference(json.loads(printed)),
        DOCS / "reference/commands.md": commands_page(),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
