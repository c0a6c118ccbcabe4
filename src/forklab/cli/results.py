"""The commands that work on results, such as `report`, `explain`, `diff`, `analyze` and `export`."""

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from forklab.data.rows import as_number
from forklab.errors import InputError

if TYPE_CHECKING:
    from forklab.report.fit_mix import MixResults

_ITEMS = (
    "A CSV, JSONL or Parquet table with the columns arm and seed, and either eval and value or a column for "
    "each eval (stage, item, metric, cluster, group and text are optional). Or a folder of lm-eval logs in "
    "ARM/SEED/STAGE/."
)
_EVAL = "An eval to read, leaving out the rest. NAME=WEIGHT weighs it in `overall`. Repeatable."
_COST = "An eval that is a cost, such as over-refusal. Repeatable."
_AT = "Compare at this one stage, in place of --from and --to."
_LOWER = "An eval on which lower is better; higher then is on the other benchmarks. Repeatable."
_HIGHER = "An eval on which higher is better. Repeatable."
_RANK = "Rank the arms on each eval, after --at or --to."
_LOOKS = "The numbers of seeds at which you planned to look, as in 5,10,20. The table is one of them."
_MARGIN = "Also test for equivalence within this margin (0.02 is 2 points)."
_SIZE = (
    "The column of sizes, as numbers or like 150M. Compares the arms across them, and names those to promote."
)
_DUPLICATES = "Treat repeated rows as samples of one item."

_MIXES = "A table with a row for each run: its name, and then each source's share, in any one unit."
_SCORES = "A table with a row for each run: its name, and then each eval's score."
_BETTER = "Whether a lower or a higher score is better."
_GOAL = "A score in the goal. A negative weight marks one that is better the other way. Repeatable."
_PREDICT = "A table of mixes whose scores to predict, into predictions.csv."

_EFFECT = "The effect to detect (0.05 is 5 points). The pilot's unless given."


def report(folder: Annotated[Path, Argument(help="The --out folder of a run or an analysis.")]) -> None:
    """Rebuild a report from its records, with no store and no model."""
    from rich.console import Console

    from forklab.report.output import rebuild_report
    from forklab.report.terminal import print_summary
    from forklab.store.outputs import MIX_RECORDS, written_files

    if MIX_RECORDS in written_files(folder):
        from forklab.report.fit_mix import rebuild_mix_report

        _print_mix(rebuild_mix_report(folder))
    else:
        print_summary(rebuild_report(folder), Console())
    print(f"\nReport: {folder / 'report.html'}")


def explain(
    folder: Annotated[Path, Argument(help="The --out folder of a run or an analysis.")],
    contrast: Annotated[str | None, Option(help="The contrast.", show_default="the primary one")] = None,
    arm: Annotated[str | None, Option(help="The arm, if the contrast tests several.")] = None,
    eval: Annotated[str | None, Option(help="Any one eval.", show_default="the contrast's")] = None,
    top: Annotated[
        int | None, Option(min=1, help="Items to show.", show_default="10, or all as JSON")
    ] = None,
    anyway: Annotated[bool, Option("--anyway", help="List items even if all could be noise.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the items as JSON.")] = False,
) -> None:
    """Show the items that carry a contrast, and say whether any of them stands out from the noise."""
    from forklab.report import explanation
    from forklab.report.files import plain

    found = explanation.explain(
        folder, contrast=contrast, arm=arm, eval=eval, top=top or (None if as_json else 10), anyway=anyway
    )
    if as_json:
        print("\n".join(each.summary for each in found), file=sys.stderr)
        print(json.dumps([plain(item, finite=True) for each in found for item in each.items], indent=1))
    else:
        print("\n\n".join(map(str, found)))


def diff(
    first: Annotated[Path, Argument(help="The --out folder of a run or an analysis.")],
    second: Annotated[Path, Argument(help="Another such folder.")],
) -> None:
    """Say what differs between two results: settings, inputs and values. Exits with 1 if anything does."""
    from forklab.report import differences

    print(found := differences.diff(first, second))
    raise Exit(1 if found else 0)


def analyze(
    items: Annotated[Path, Argument(help=_ITEMS)],
    out: Annotated[Path, Option(help="The folder for the report.")],
    control: Annotated[str | None, Option(help="The arm that the others are compared with.")] = None,
    from_stage: Annotated[str | None, Option("--from", help="The stage before the update.")] = None,
    to_stage: Annotated[str | None, Option("--to", help="The stage after the update.")] = None,
    at: Annotated[str | None, Option(help=_AT)] = None,
    rank: Annotated[bool, Option("--rank", help=_RANK)] = False,
    looks: Annotated[str | None, Option(help=_LOOKS)] = None,
    lower_is_better: Annotated[list[str] | None, Option(help=_LOWER)] = None,
    higher_is_better: Annotated[list[str] | None, Option(help=_HIGHER)] = None,
    metric: Annotated[str | None, Option(help="The metric to compare, if evals have several.")] = None,
    evals: Annotated[list[str] | None, Option("--eval", help=_EVAL)] = None,
    cost: Annotated[list[str] | None, Option(help=_COST)] = None,
    margin: Annotated[float | None, Option(help=_MARGIN)] = None,
    average_duplicates: Annotated[bool, Option("--average-duplicates", help=_DUPLICATES)] = False,
    size: Annotated[str | None, Option(metavar="COLUMN", help=_SIZE)] = None,
) -> None:
    """Give verdicts and a report for results made with any trainer."""
    from rich.console import Console

    from forklab.report import analysis
    from forklab.report.terminal import print_summary

    if looks is not None and not re.fullmatch(r" *[0-9]{1,6}( *, *[0-9]{1,6})* *", looks):
        raise InputError(f"--looks must be numbers of seeds with commas between them, not '{looks}'.")
    results = analysis.analyze(
        items,
        control=control,
        from_stage=from_stage,
        to_stage=to_stage,
        at=at,
        out=out,
        metric=metric,
        evals=_weighted(evals or []),
        costs=cost or (),
        lower_is_better=lower_is_better or (),
        higher_is_better=higher_is_better or (),
        rank=rank,
        looks=[int(count) for count in looks.split(",")] if looks else (),
        margin=margin,
        average_duplicates=average_duplicates,
        size=size,
    )
    print_summary(results, Console())
    print(f"\nReport: {out / 'report.html'}")


def _weighted(evals: list[str], option: str = "--eval") -> list[str] | dict[str, float]:
    """The names or, if any is written NAME=WEIGHT, each with its weight."""
    if not any("=" in text for text in evals):
        return evals
    weights: dict[str, float] = {}
    for text in evals:
        name, weight = map(str.strip, text.rsplit("=", 1)) if "=" in text else (text, "1")
        if name in weights:
            raise InputError(f"{option} names '{name}' twice. Give it one weight.")
        weights[name] = as_number(weight, f"{option} {text}")
    return weights


def fit_mix(
    mixes: Annotated[Path, Argument(help=_MIXES)],
    scores: Annotated[Path, Argument(help=_SCORES)],
    better: Annotated[str, Option(metavar="lower|higher", help=_BETTER)],
    out: Annotated[Path, Option(help="The folder for the report.")],
    goal: Annotated[
        list[str] | None, Option(metavar="COLUMN[=WEIGHT]", help=_GOAL, show_default="the mean of all")
    ] = None,
    predict: Annotated[Path | None, Option(help=_PREDICT)] = None,
) -> None:
    """Fit scores to the data mixes of runs made with any trainer, and find the best mix."""
    from forklab.report.fit_mix import fit_mix as fit

    weights = _weighted(goal or [], "--goal")
    _print_mix(fit(mixes, scores, better=better, out=out, goal=weights, predict=predict))
    if predict:
        print(f"\nPredictions: {out / 'predictions.csv'}", end="")
    print(f"\nReport: {out / 'report.html'}")


def _print_mix(results: "MixResults") -> None:
    from rich.console import Console

    from forklab.report.sections.mixture import weights_yaml
    from forklab.report.terminal import print_first_screen

    print_first_screen(results.first_screen, Console())
    if results.mixture.weights:
        print(f"\n{weights_yaml(results.mixture.weights)}")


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


def export(
    results: Annotated[Path, Argument(help="The output folder of a run.")],
    arm: Annotated[str, Option(help="The arm's name.")],
    out: Annotated[Path, Option(help="The model folder to write.")],
    seed: Annotated[int | None, Option(show_default="the first")] = None,
    stage: Annotated[str | None, Option(show_default="the last")] = None,
    store: Annotated[Path | None, Option(help="The store, if it has moved since the run.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder, with a card that says what it was trained on."""
    from forklab.runner.export import export as export_checkpoint

    print(f"Wrote {export_checkpoint(results, out, arm=arm, seed=seed, stage=stage, store=store)}")
