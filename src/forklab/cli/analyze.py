from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_ITEMS = (
    "A CSV, JSONL or Parquet table with the columns arm, seed, stage, eval, item and value "
    "(metric, cluster and group are optional), or a folder of lm-eval logs in ARM/SEED/STAGE/."
)
_COST = "An eval that is a cost, such as over-refusal. Repeatable."
_MARGIN = "Also test for equivalence within this margin (0.02 is 2 points)."
_DUPLICATES = "Treat repeated rows as samples of one item."


def analyze(
    items: Annotated[Path, Argument(help=_ITEMS)],
    control: Annotated[str, Option(help="The arm that the others are compared with.")],
    from_stage: Annotated[str, Option("--from", help="The stage before the update.")],
    to_stage: Annotated[str, Option("--to", help="The stage after the update.")],
    out: Annotated[Path, Option(help="The folder for the report.")],
    metric: Annotated[str | None, Option(help="The metric to compare, if evals have several.")] = None,
    cost: Annotated[list[str] | None, Option(help=_COST)] = None,
    margin: Annotated[float | None, Option(help=_MARGIN)] = None,
    average_duplicates: Annotated[bool, Option("--average-duplicates", help=_DUPLICATES)] = False,
) -> None:
    """Give verdicts and a report for results made with any trainer."""
    from rich.console import Console

    from forklab.report import analysis
    from forklab.report.terminal import print_summary

    results = analysis.analyze(
        items,
        control=control,
        from_stage=from_stage,
        to_stage=to_stage,
        out=out,
        metric=metric,
        costs=cost or (),
        margin=margin,
        average_duplicates=average_duplicates,
    )
    print_summary(results, Console())
    print(f"\nReport: {out / 'report.html'}")
