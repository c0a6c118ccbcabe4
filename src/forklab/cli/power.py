import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_EFFECT = "The effect to detect (0.05 is 5 points). The pilot's unless given."


def power(
    folder: Annotated[Path, Argument(help="The --out folder of a pilot with two or more seeds.")],
    effect: Annotated[float | None, Option(help=_EFFECT)] = None,
    power: Annotated[float, Option(help="The chance of detecting it.")] = 0.8,
    contrast: Annotated[str | None, Option(help="The contrast to size. The primary unless given.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plans as JSON.")] = False,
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
