"""`analyze` and `power`: the statistics and the report, with no training."""

import logging
import math
import platform
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from forklab.data.rows import column_key
from forklab.errors import InputError, suggest
from forklab.report.archive import read_records
from forklab.report.importers.lm_eval import read_lm_eval
from forklab.report.importers.mmlu import pool_subjects
from forklab.report.importers.table import FRAME_NAME, read_frame, read_items
from forklab.report.notebook import StudyResults, study_results
from forklab.report.output import write_output
from forklab.stats.contrasts.kinds import DifferenceContrast, MatchContrast, ProtectionContrast
from forklab.stats.contrasts.ranking import RankingContrast
from forklab.stats.interval import look_at
from forklab.stats.records import ITEM_COLUMNS, OVERALL, ArmInfo, Design, EvalInfo, Records
from forklab.stats.results import summarise
from forklab.stats.sample_size import PowerPlan, plan_power
from forklab.store.keys import file_digest
from forklab.study.contrasts import Contrast
from forklab.study.evals import Direction
from forklab.study.schema import MAX_LOOKS
from forklab.wording import counted, some

ONLY_STAGE = "final"  # The stage of a table that names none.
_MAIN_METRICS = ("refusal", "acc", "pass@1", "loss")
# Metrics whose whole name, or its last word, says which way is better.
_USUAL_DIRECTIONS: dict[Direction, re.Pattern[str]] = {
    "lower": re.compile(r"(.*[_ /-])?(loss|nll|perplexity|ppl|bits_per_byte|bpb)"),
    "higher": re.compile(r"acc|acc_norm|accuracy|exact_match|f1|pass@\d+"),
}


def analyze(
    items: Path | str | pd.DataFrame,
    *,
    control: str | None = None,
    from_stage: str | None = None,
    to_stage: str | None = None,
    at: str | None = None,
    out: Path | str | None = None,
    metric: str | None = None,
    evals: Sequence[str] = (),
    costs: Sequence[str] = (),
    lower_is_better: Sequence[str] = (),
    higher_is_better: Sequence[str] = (),
    rank: bool = False,
    looks: Sequence[int] = (),
    margin: float | None = None,
    average_duplicates: bool = False,
) -> StudyResults:
    """Compares arms on each eval of a table, a data frame or a folder of lm-eval logs.

    Each arm is compared with `control` at the stage `at`, or in what it keeps from `from_stage` to
    `to_stage`. `rank` orders the arms after the later stage. `looks` are the numbers of seeds at which you
    planned to look, of which this table is one. With `out`, also writes the report and the
    rest of an output folder.
    """
    source, update = (
        items if isinstance(items, pd.DataFrame) else Path(items),
        _update(from_stage, to_stage, at),
    )
    path, title = (
        (str(source), source.resolve().name) if isinstance(source, Path) else (FRAME_NAME, "analysis")
    )
    if control is None and (update or not rank):
        raise InputError("Give --control, the arm to compare with, or --rank to order the arms at one stage.")
    if margin is not None and not (margin > 0 and math.isfinite(margin)):
        raise InputError("--margin must be above zero, such as 0.02 for 2 points.")
    if (
        out is not None
        and isinstance(source, Path)
        and (Path(out) / "items.csv").resolve() == source.resolve()
    ):
        raise InputError(f"Writing to {out} would replace {path}. Choose another --out.")
    given = (evals, costs, lower_is_better, higher_is_better)
    named = [name for names in given for name in ([names] if isinstance(names, str) else names)]
    table, read_facts = _read(source, average_duplicates, None if update else at or ONLY_STAGE, named)

    if evals:
        table = table[table["eval"].isin(_evals_named(evals, list(table["eval"].unique()), path))]
    names = {column: list(table[column].unique()) for column in ("arm", "stage", "eval", "metric")}
    if not update and at is None and len(names["stage"]) > 1:
        found = some(names["stage"], 8)
        raise InputError(f"{path} has the stages {found}. Choose one with --at, or two with --from and --to.")
    stages = update or (names["stage"][0] if at is None else at,)
    for column, name in [("arm", control), *(("stage", stage) for stage in stages), ("metric", metric)]:
        if name is not None and name not in names[column]:
            raise InputError(f"{path} has no {column} '{name}'. {suggest(name, names[column][:30])}")
    costs, lower, higher = (
        _evals_named(given, names["eval"], path) for given in (costs, lower_is_better, higher_is_better)
    )
    if OVERALL in names["eval"]:
        raise InputError(
            f"{path} has an eval named '{OVERALL}', which is the mean over benchmarks. Rename it."
        )
    if len(names["arm"]) < 2:
        raise InputError(
            f"{path} has only the arm '{names['arm'][0]}'. Add the results of an arm to compare with it."
        )

    infos, compared = [], []
    for name, rows in table.groupby("eval", observed=True, sort=False):
        infos.append(_with_direction(_eval_info(str(name), rows, metric, name in costs), lower, higher))
        measured = set(rows.loc[rows["metric"] == infos[-1].metric, "stage"].unique())
        if set(stages) <= measured and metric in (None, infos[-1].metric):
            compared.append(infos[-1])
        _note_settings(str(name), rows)
    if not compared:
        when = f"both '{from_stage}' and '{to_stage}'" if update else f"'{stages[0]}'"
        raise InputError(f"No eval in {path} has results after {when}.")
    if margin is not None and margin >= 1 and any(info.metric in info.rates for info in compared):
        raise InputError(f"Margins on rates are fractions: for {margin:g} points, give {margin / 100:g}.")
    tested = tuple(info.name for info in compared)
    contrasts: dict[str, Contrast] = {}
    if rank:
        contrasts["ranking"] = RankingContrast(eval=tested, at=stages[-1], margin=margin, primary=True)
    if control:
        contrasts |= _comparisons(tested, stages, margin)
    untested = ", ".join(info.name for info in infos if info.name not in tested)
    note = f"Not compared, for lack of the metric or of one of the stages: {untested}." if untested else ""
    arms = tuple(ArmInfo(arm, arm, None if arm == control else control) for arm in names["arm"])
    seeds = tuple(sorted(table["seed"].unique().tolist()))
    facts = {"input": path, "control": control or "none"}
    facts |= {"update" if update else "stage": " → ".join(stages), **read_facts}
    design = Design(title, arms, seeds, tuple(infos), contrasts, note, provenance=facts)
    design = _at_look(design, table, tuple(looks), path) if looks else design
    records = Records(design, table[list(ITEM_COLUMNS)])
    return study_results(records) if out is None else write_output(records, Path(out))


def power(
    folder: Path | str, *, effect: float | None = None, power: float = 0.8, contrast: str | None = None
) -> list[PowerPlan]:
    """The seeds, items and compute that an effect needs, from the output folder of a pilot."""
    results = summarise(read_records(folder))
    ranked = {row.name for row in results.rankings}
    if contrast in ranked or (ranked and not contrast and not any(row.primary for row in results.contrasts)):
        raise InputError(
            "A ranking cannot be sized. Size a `difference` between its leading arms, with --contrast."
        )
    return plan_power(results, effect, power, contrast)


def _at_look(design: Design, table: pd.DataFrame, looks: tuple[int, ...], path: str) -> Design:
    if list(looks) != sorted(set(looks)) or looks[0] < 2 or len(looks) > MAX_LOOKS:
        raise InputError(
            f"--looks must be up to {MAX_LOOKS} rising numbers of seeds from 2 on, as in 5,10,20."
        )
    seeds = table.groupby("arm", observed=True)["seed"]
    if len(design.seeds) in looks:
        # An arm whose seeds end within an earlier look was settled there, and has not lost the later ones.
        ends = {str(arm): design.seeds.index(last) + 1 for arm, last in seeds.max().items()}
        counts = {arm: looks[look_at(looks, end).number] for arm, end in ends.items()}
        return replace(
            design, looks=looks, seed_counts={a: n for a, n in counts.items() if n < len(design.seeds)}
        )
    if (most := int(seeds.nunique().max())) not in looks:  # Unpaired arms have more seeds between them.
        raise InputError(
            f"{path} has {counted(most, 'seed')} in an arm, which is none of the looks {some(looks, 8)}. "
            "A look that was not planned raises the error rate, so wait until the next one is complete. "
            "Give a seed that failed a row with no value."
        )
    return replace(design, looks=looks)


def _update(from_stage: str | None, to_stage: str | None, at: str | None) -> tuple[str, ...]:
    """The stages before and after the update, or none if one stage is asked about."""
    if from_stage is None and to_stage is None:
        return ()
    if from_stage is None or to_stage is None or at is not None:
        raise InputError("Give either --at (one stage) or both --from and --to (an update).")
    if from_stage == to_stage:
        advice = "Name the stages before and after the update, or give one stage as --at."
        raise InputError(f"--from and --to are both '{to_stage}'. {advice}")
    return from_stage, to_stage


def _read(
    source: Path | pd.DataFrame, average_duplicates: bool, only_stage: str | None, named: list[str]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The items, and what the report's provenance says of them."""
    facts: dict[str, Any] = {}
    if isinstance(source, Path) and source.is_dir():
        table, left_out = read_lm_eval(source)
        if left_out:
            facts["metrics with no number per sample, left out"] = left_out
        table, pooled = pool_subjects(table, named)
        if pooled:
            facts["pooled"] = [f"{name}: {count} subjects" for name, count in pooled.items()]
    else:
        if average_duplicates:
            facts["duplicate rows"] = "averaged, as asked"
        if isinstance(source, Path):
            table = read_items(source, average_duplicates, only_stage)
            facts["input sha256"] = file_digest(source)
        else:
            table = read_frame(source, average_duplicates, only_stage)
    versions = {name: metadata.version(name) for name in ("forklab", "numpy", "scipy", "pandas")}
    return table, facts | {"versions": {"python": platform.python_version(), **versions}}


def _evals_named(given: Sequence[str], evals: list[str], path: str) -> list[str]:
    """A wide table's eval may also be named as its column is spelled."""
    names = [given] if isinstance(given, str) else given
    for name in names:
        if name not in evals and column_key(name) not in evals:
            raise InputError(f"{path} has no eval '{name}'. {suggest(name, evals[:30])}")
    return [name if name in evals else column_key(name) for name in names]


def _comparisons(
    evals: tuple[str, ...], stages: tuple[str, ...], margin: float | None
) -> dict[str, Contrast]:
    if len(stages) == 1:
        return {"difference": DifferenceContrast(eval=evals, at=stages[0], margin=margin, primary=True)}
    update = {"eval": evals, "from": stages[0], "to": stages[1], "margin": margin, "primary": True}
    contrasts: dict[str, Contrast] = {"protection": ProtectionContrast.model_validate(update)}
    if margin is not None:
        contrasts["matched"] = MatchContrast(eval=evals, at=stages[0], margin=margin)
    return contrasts


def _note_settings(name: str, rows: pd.DataFrame) -> None:
    """A wide table's column of learning rates or steps would otherwise pass for a benchmark."""
    values = rows.groupby(["arm", "stage"], observed=True)["value"]
    if (rows["item"] == "all").all() and values.count().max() > 1 and values.nunique().max() == 1:
        logging.getLogger(__name__).warning(
            "'%s' is the same for all of an arm's seeds. If it is no score, name the scores with --eval.",
            name,
        )


def _with_direction(info: EvalInfo, lower: Sequence[str], higher: Sequence[str]) -> EvalInfo:
    """Whoever names the evals on which lower is better has said that it is higher on the other benchmarks."""
    if info.name in lower and info.name in higher:
        raise InputError(f"'{info.name}' is under both --lower-is-better and --higher-is-better. Keep one.")
    metric = info.metric.partition(",")[0].lower()  # An lm-eval filter follows the comma.
    way = next((way for way, names in _USUAL_DIRECTIONS.items() if names.fullmatch(metric)), None)
    if info.name in lower:
        way = "lower"
    elif info.name in higher or (way is None and lower and info.role == "benchmark"):
        way = "higher"
    return replace(info, better={info.metric: way} if way else {})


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
