"""`analyze` and `power`: the statistics and the report, with no training."""

import math
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from forklab.errors import InputError, suggest
from forklab.report.archive import read_records
from forklab.report.importers.lm_eval import read_lm_eval
from forklab.report.importers.table import read_items
from forklab.report.output import write_output
from forklab.stats.contrasts.match import MatchContrast
from forklab.stats.contrasts.protection import ProtectionContrast
from forklab.stats.records import ITEM_COLUMNS, OVERALL, ArmInfo, Design, EvalInfo, Records
from forklab.stats.results import Results, summarise
from forklab.stats.sample_size import PowerPlan, plan_power
from forklab.store.keys import file_digest
from forklab.study.contrasts import Contrast

_MAIN_METRICS = ("refusal", "acc", "pass@1", "loss")


def analyze(
    items: Path | str,
    *,
    control: str,
    from_stage: str,
    to_stage: str,
    out: Path | str | None = None,
    metric: str | None = None,
    costs: Sequence[str] = (),
    margin: float | None = None,
    average_duplicates: bool = False,
) -> Results:
    """Each arm's protection on each eval, from a long table or a folder of lm-eval logs.

    With `out`, also writes the report and the rest of an output folder.
    """
    path = Path(items)
    if from_stage == to_stage:
        advice = "Name the stages before and after the update."
        raise InputError(f"--from and --to are both '{to_stage}'. {advice}")
    if margin is not None and not (margin > 0 and math.isfinite(margin)):
        raise InputError("--margin must be above zero, such as 0.02 for 2 points.")
    if out is not None and (Path(out) / "items.csv").resolve() == path.resolve():
        raise InputError(f"Writing to {out} would replace {path}. Choose another --out.")
    facts: dict[str, Any] = {"input": str(path), "control": control, "update": f"{from_stage} → {to_stage}"}
    if path.is_dir():
        table, left_out = read_lm_eval(path)
        if left_out:
            facts["metrics with no number per sample, left out"] = left_out
    else:
        table = read_items(path, average_duplicates)
        if average_duplicates:
            facts["duplicate rows"] = "averaged, as asked"
        facts["input sha256"] = file_digest(path)
    versions = {name: metadata.version(name) for name in ("forklab", "numpy", "scipy", "pandas")}
    facts["versions"] = {"python": platform.python_version(), **versions}

    names = {column: list(table[column].unique()) for column in ("arm", "stage", "eval", "metric")}
    asked = [("arm", control), ("stage", from_stage), ("stage", to_stage), ("metric", metric)]
    for column, name in [*asked, *(("eval", cost) for cost in costs)]:
        if name is not None and name not in names[column]:
            raise InputError(f"{path} has no {column} '{name}'. {suggest(name, names[column][:30])}")
    if OVERALL in names["eval"]:
        raise InputError(
            f"{path} has an eval named '{OVERALL}', which is the mean over benchmarks. Rename it."
        )
    if len(names["arm"]) < 2:
        raise InputError(
            f"{path} has only the arm '{control}'. Add the results of an arm to compare with it."
        )

    evals, compared = [], []
    for name, rows in table.groupby("eval", observed=True, sort=False):
        evals.append(_eval_info(str(name), rows, metric, name in costs))
        stages = set(rows.loc[rows["metric"] == evals[-1].metric, "stage"].unique())
        if {from_stage, to_stage} <= stages and metric in (None, evals[-1].metric):
            compared.append(evals[-1])
    if not compared:
        raise InputError(f"No eval in {path} has results after both '{from_stage}' and '{to_stage}'.")
    if margin is not None and margin >= 1 and any(info.metric in info.rates for info in compared):
        raise InputError(f"Margins on rates are fractions: for {margin:g} points, give {margin / 100:g}.")
    tested = tuple(info.name for info in compared)
    update = {"eval": tested, "from": from_stage, "to": to_stage, "margin": margin}
    contrasts: dict[str, Contrast] = {"protection": ProtectionContrast.model_validate(update)}
    if margin is not None:
        contrasts["matched"] = MatchContrast(eval=tested, at=from_stage, margin=margin)
    untested = ", ".join(info.name for info in evals if info.name not in tested)
    note = f"Not compared, for lack of the metric or of one of the stages: {untested}." if untested else ""
    arms = tuple(ArmInfo(arm, arm, None if arm == control else control) for arm in names["arm"])
    seeds = tuple(sorted(table["seed"].unique().tolist()))
    design = Design(path.resolve().name, arms, seeds, tuple(evals), contrasts, note, provenance=facts)
    records = Records(design, table[list(ITEM_COLUMNS)])
    return summarise(records) if out is None else write_output(records, Path(out))


def power(
    folder: Path | str, *, effect: float | None = None, power: float = 0.8, contrast: str | None = None
) -> list[PowerPlan]:
    """The seeds, items and compute that an effect needs, from the output folder of a pilot."""
    return plan_power(summarise(read_records(folder)), effect, power, contrast)


def _eval_info(name: str, rows: pd.DataFrame, metric: str | None, cost: bool) -> EvalInfo:
    ranges = rows.groupby("metric", observed=True, sort=False)["value"].agg(["min", "max"])
    metrics = list(ranges.index)
    in_unit_range = ranges.index[(ranges["min"] >= 0) & (ranges["max"] <= 1)]

    def labels(column: str) -> dict[str, str]:
        pairs = rows[["item", column]].drop_duplicates().itertuples(index=False) if column in rows else ()
        return {item: label for item, label in pairs if label}

    return EvalInfo(
        name=name,
        kind="imported",
        metric=next(found for found in (metric, *_MAIN_METRICS, metrics[0]) if found and found in metrics),
        role="cost" if cost else "benchmark",
        rates=tuple(found for found in in_unit_range if "loss" not in found.lower()),
        clusters=labels("cluster"),
        groups=labels("group"),
    )
