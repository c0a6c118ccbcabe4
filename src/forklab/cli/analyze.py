from pathlib import Path
from typing import Annotated

import typer


def analyze(
    items: Annotated[
        Path,
        typer.Argument(
            help="A CSV, JSONL or Parquet table with the columns arm, seed, stage, eval, item and value "
            "(metric, cluster and group are optional), or a folder of lm-eval logs in ARM/SEED/STAGE/."
        ),
    ],
    control: Annotated[str, typer.Option(help="The arm that the others are compared with.")],
    from_stage: Annotated[str, typer.Option("--from", help="The stage before the update.")],
    to_stage: Annotated[str, typer.Option("--to", help="The stage after the update.")],
    out: Annotated[Path, typer.Option(help="The folder for the report.")],
    metric: Annotated[str | None, typer.Option(help="The metric to compare, if evals have several.")] = None,
    cost: Annotated[
        list[str] | None, typer.Option(help="An eval that is a cost, such as over-refusal. Repeatable.")
    ] = None,
    margin: Annotated[
        float | None, typer.Option(help="Also test for equivalence within this margin (0.02 is 2 points).")
    ] = None,
    average_duplicates: Annotated[
        bool, typer.Option("--average-duplicates", help="Treat repeated rows as samples of one item.")
    ] = False,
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
