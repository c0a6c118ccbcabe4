"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Study = Annotated[str, typer.Argument(help="A study file, the name of a bundled study, or an output folder.")]
StoreFolder = Annotated[
    Path | None,
    typer.Option("--store", help="Where nodes are kept.", show_default="$FORKLAB_STORE or .forklab"),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as dpo.lr=1e-5. Repeatable."),
]
Null = Annotated[
    bool, typer.Option("--null", help="Compare the control with a reshuffle of itself, in place of the arms.")
]
UpdatePins = Annotated[
    bool, typer.Option("--update-pins", help="Move the study's pinned Hub commits to the newest ones.")
]


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    from forklab.study.overrides import parse_setting

    return dict(map(parse_setting, settings or ()))
