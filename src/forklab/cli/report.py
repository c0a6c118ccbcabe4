from pathlib import Path
from typing import Annotated

import typer


def report(folder: Annotated[Path, typer.Argument(help="The --out folder of a run or an analysis.")]) -> None:
    """Rebuild a report from its records, with no store and no model."""
    from rich.console import Console

    from forklab.report.output import rebuild_report
    from forklab.report.terminal import print_summary

    print_summary(rebuild_report(folder), Console())
    print(f"\nReport: {folder / 'report.html'}")
