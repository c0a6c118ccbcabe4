import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer


def power(
    folder: Annotated[Path, typer.Argument(help="The --out folder of a pilot with two or more seeds.")],
    effect: Annotated[
        float | None, typer.Option(help="The effect to detect (0.05 is 5 points). The pilot's unless given.")
    ] = None,
    power: Annotated[float, typer.Option(help="The chance of detecting it.")] = 0.8,
    contrast: Annotated[
        str | None, typer.Option(help="The contrast to size. The primary unless given.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plans as JSON.")] = False,
) -> None:
    """Say how many seeds and items an effect needs, and what they cost, from a pilot."""
    from rich.console import Console

    from forklab.report import analysis
    from forklab.report.terminal import print_power

    plans = analysis.power(folder, effect=effect, power=power, contrast=contrast)
    if as_json:
        print(json.dumps([asdict(plan) for plan in plans], indent=1))
    else:
        print_power(plans, Console())
