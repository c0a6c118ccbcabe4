"""`analyze` and `power`: the statistics and the report, with no training."""

import logging
import math
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from forklab.data.rows import column_key
from forklab.errors import InputError, suggest
from forklab.report.archive import read_records
from forklab.report.importers.groups import subjects_beside_their_group
from forklab.report.importers.imported import Imported, UnlikePrompts
from forklab.report.importers.lm_eval import read_lm_eval
from forklab.report.importers.names import usual_direction
from forklab.report.importers.scales import (
    check_one_scale,
    in_percent,
    main_metric,
    rates_of,
    telling_name,
    unit_for_pooling,
)
from forklab.report.importers.sizes import by_size
from forklab.report.importers.table import FRAME_NAME, ITEM_TEXT, read_frame, read_items
from forklab.report.notebook import StudyResults, study_results
from forklab.report.output import write_output
from forklab.stats.contrasts.kinds import DifferenceContrast, MatchContrast, ProtectionContrast
from forklab.stats.contrasts.ranking import RankingContrast
from forklab.stats.interval import look_at
from forklab.stats.records import (
    BASE_COLUMN,
    ITEM_COLUMNS,
    OVERALL,
    ArmInfo,
    Design,
    EvalInfo,
    Records,
    kept_text,
)
from forklab.stats.results import summarise
from forklab.stats.sample_size import PowerPlan, plan_power
from forklab.store.keys import file_digest
from forklab.study.contrasts import Contrast
from forklab.study.schema import MAX_LOOKS
from forklab.wording import counted, some

ONLY_STAGE = "final"  # The stage of a table that names none.
_Evals = tuple[str, ...] | dict[str, float]


def analyze(
    items: Path | str | pd.DataFrame,
    *,
    control: str | None = None,
    from_stage: str | None = None,
    to_stage: str | None = None,
    at: str | None = None,
    out: Path | str | None = None,
    metric: str | None = None,
    evals: Sequence[str] | Mapping[str, float] = (),
    costs: Sequence[str] = (),
    lower_is_better: Sequence[str] = (),
    higher_is_better: Sequence[str] = (),
    rank: bool = False,
    looks: Sequence[int] = (),
    margin: float | None = None,
    average_duplicates: bool = False,
    size: str | None = None,
) -> StudyResults:
    """Compares arms on each eval of a table, a data frame or a folder of lm-eval logs.

    Each arm is compared with `control` at the stage `at`, or in what it keeps from `from_stage` to
    `to_stage`. `rank` orders the arms after the later stage. `evals` may map each eval to its weight in
    `overall`. `looks` are the numbers of seeds at which you planned to look, of which this table is one.
    `size` names a column of sizes: the arms are then compared at the largest, and across all of them.
    With `out`, also writes the report and the rest of an output folder.
    """
    source, update = (
        items if isinstance(items, pd.DataFrame) else Path(items),
        _update(from_stage, to_stage, at),
    )
    path, title = (
        (str(source), source.resolve().name) if isinstance(source, Path) else (FRAME_NAME, "analysis")
    )
    rank = rank or (size is not None and control is None)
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
    read = _read(source, average_duplicates, update, at, named, size)

    table = read.items
    chosen = _evals_named(evals, list(table["eval"].unique()), path)
    weights = _weights(evals, chosen)
    subjects = [] if chosen else [name for name in subjects_beside_their_group(table) if name not in named]
    table = table[table["eval"].isin(chosen) if chosen else ~table["eval"].isin(subjects)]
    names = {column: list(table[column].unique()) for column in ("arm", "stage", "eval", "metric")}
    if read.sizes:
        names["arm"] = list(dict.fromkeys(read.sizes[name][0] for name in names["arm"]))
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

    metrics, per_token = _main_metrics(table, metric, read.tokenizers_differ, chosen, path)
    table, converted = _as_fractions(table[table["eval"].isin(metrics)], metrics, stages, path)
    infos, compared = [], []
    for name, rows in table.groupby("eval", observed=True, sort=False):
        info = _eval_info(name, rows, metrics[name], name in costs, weights, read)
        infos.append(_with_direction(info, lower, higher))
        measured = set(rows.loc[rows["metric"] == info.metric, "stage"].unique())
        if set(stages) <= measured and metric in (None, info.metric):
            compared.append(infos[-1])
    if not compared:
        when = f"both '{from_stage}' and '{to_stage}'" if update else f"'{stages[0]}'"
        raise InputError(f"No eval in {path} has results after {when}.")
    if margin is not None and margin >= 1 and any(info.metric in info.rates for info in compared):
        raise InputError(f"Margins on rates are fractions: for {margin:g} points, give {margin / 100:g}.")
    unpooled = _why_unpooled(compared)
    if weights and (problem := unpooled or _why_unweighted(weights, compared)):
        raise InputError(f"The weights have no mean to apply to. {problem}")
    tested: _Evals = tuple(info.name for info in compared)
    tested = {name: weights[name] for name in tested} if weights else tested
    contrasts: dict[str, Contrast] = {}
    if rank:
        contrasts["ranking"] = RankingContrast(eval=tested, at=stages[-1], margin=margin, primary=True)
    if control:
        contrasts |= _comparisons(tested, stages, margin)
    listed = {
        "Left out, since they are no scores (--eval can ask for them)": () if chosen else read.no_scores,
        "Left out, since the score of their group holds them": subjects,
        "Left out, since they are per token and the tokenizers differ": per_token,
        "Left out, since they did not finish": [failure.label for failure in read.failures],
        "Read as percent, and divided by 100": converted,
        "Not compared, for lack of the metric or of one of the stages": [
            info.name for info in infos if info.name not in tested
        ],
    }
    notes = [f"{what}: {some(found, 30)}." for what, found in listed.items() if found]
    for note in notes if out is None else ():  # Otherwise the report opens with them.
        logging.getLogger(__name__).warning("%s", note)
    if unpooled:
        notes.append(f"There is no overall score. {unpooled}")
    facts = {"input": path, "control": control or "none"}
    facts |= {"update" if update else "stage": " → ".join(stages), **read.facts}
    common = Design(title, (), (), tuple(infos), contrasts, " ".join(notes), provenance=facts)
    *smaller, largest = (
        _records(replace(common, size=own), rows, names["arm"], control)
        for own, rows in by_size(table, read.sizes)
    )
    design = replace(largest.design, failures=read.failures)
    if design.size and (len(design.arms) < 2 or control not in (None, *(arm.name for arm in design.arms))):
        lacking = "a second arm" if len(design.arms) < 2 else f"the control '{control}'"
        raise InputError(
            f"{path} lacks {lacking} at its largest size, {design.size.name}. Add it, or remove that size."
        )
    if looks or read.looks:
        design = _at_look(design, largest.items, tuple(looks), read.looks, path)
    records = Records(design, largest.items, smaller=tuple(smaller))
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


def _records(design: Design, table: pd.DataFrame, names: list[str], control: str | None) -> Records:
    """The design with the arms and seeds of this table. Not every size need have every arm."""
    bases, present = _seed_bases(table), set(table["arm"].unique() if design.size else names)
    arms = tuple(
        ArmInfo(arm, arm, control if control in present - {arm} else None, seed_bases=bases.get(arm, {}))
        for arm in names
        if arm in present
    )
    seeds = tuple(sorted(table["seed"].unique().tolist()))
    return Records(replace(design, arms=arms, seeds=seeds), table[list(ITEM_COLUMNS)])


def _seed_bases(table: pd.DataFrame) -> dict[str, dict[int, str]]:
    """The pretrained model of each arm's runs. A run that names none has one of its own."""
    if BASE_COLUMN not in table or (table[BASE_COLUMN] == "").all():
        return {}
    bases: dict[str, dict[int, str]] = {}
    for arm, seed, base in table[["arm", "seed", BASE_COLUMN]].drop_duplicates().itertuples(index=False):
        bases.setdefault(arm, {})[int(seed)] = base or f"the base of seed {seed}"
    return bases


def _at_look(
    design: Design, table: pd.DataFrame, given: tuple[int, ...], carried: tuple[int, ...], path: str
) -> Design:
    """`carried` are the looks that the table itself names. In such a table a failed seed may have no rows."""
    looks = carried or given
    if given not in ((), looks):
        raise InputError(f"{path} comes from a study with the looks {some(looks, 20)}. Leave out --looks.")
    if list(looks) != sorted(set(looks)) or looks[0] < 2 or len(looks) > MAX_LOOKS:
        where = f"The looks in {path}" if carried else "--looks"
        raise InputError(
            f"{where} must be up to {MAX_LOOKS} rising numbers of seeds from 2 on, as in 5,10,20."
        )
    seeds = table.groupby("arm", observed=True)["seed"]
    if len(design.seeds) in looks or (carried and len(design.seeds) < looks[-1]):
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
    source: Path | pd.DataFrame,
    average_duplicates: bool,
    update: tuple[str, ...],
    at: str | None,
    named: list[str],
    size: str | None,
) -> Imported:
    facts: dict[str, Any] = {}
    only_stage = None if update else at or ONLY_STAGE
    if isinstance(source, Path) and source.is_dir():
        if size is not None:
            raise InputError(f"--size names a column of a table, and {source} is a folder. Give a table.")
        read = read_lm_eval(source, named, (at,) if at else update)
    else:
        if average_duplicates:
            facts["duplicate rows"] = "averaged, as asked"
        if isinstance(source, Path):
            read = read_items(source, average_duplicates, only_stage, named, size)
            facts["input sha256"] = file_digest(source)
        else:
            read = read_frame(source, average_duplicates, only_stage, named, size)
    versions = {name: metadata.version(name) for name in ("forklab", "numpy", "scipy", "pandas")}
    facts["versions"] = {"python": platform.python_version(), **versions}
    return replace(read, facts=read.facts | facts)


def _weights(evals: Sequence[str] | Mapping[str, float], names: list[str]) -> dict[str, float]:
    if not isinstance(evals, Mapping):
        return {}
    for name, weight in evals.items():
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 < weight < math.inf:
            raise InputError(f"The weight of '{name}' must be a number above zero, not {weight!r}.")
    return dict(zip(names, map(float, evals.values()), strict=True))


def _main_metrics(
    table: pd.DataFrame, asked: str | None, tokenizers_differ: bool, chosen: list[str], path: str
) -> tuple[dict[str, str], list[str]]:
    """Each eval's metric, and the evals that are left out because they have none that compares."""
    by_eval = table.groupby("eval", observed=True, sort=False)
    found = {name: main_metric(name, rows, asked, tokenizers_differ) for name, rows in by_eval}
    per_token = [name for name, metric in found.items() if metric is None]
    if per_token and (asked or chosen or len(per_token) == len(found)):
        raise InputError(
            f"{path}: the runs have different tokenizers, so {some(per_token)} cannot be compared per token. "
            "Compare the metric bits_per_byte, which is the loss times tokens per byte, over ln 2."
        )
    return {name: metric for name, metric in found.items() if metric}, per_token


def _as_fractions(
    table: pd.DataFrame, metrics: Mapping[str, str], stages: Sequence[str], path: str
) -> tuple[pd.DataFrame, list[str]]:
    """The table in which rates in percent are fractions, if other evals' rates are, and those evals."""
    percent, fractions = [], False
    for name, rows in table.groupby("eval", observed=True, sort=False):
        rows = rows[rows["stage"].isin(stages)]
        check_one_scale(name, metrics[name], rows, path)
        fractions |= metrics[name] in rates_of(name, rows)
        if in_percent(name, metrics[name], rows):
            percent.append(name)
    for name in percent if fractions else ():
        rows = (table["eval"] == name) & (table["metric"] == metrics[name])
        table = table.assign(value=table["value"].mask(rows, table["value"] / 100))
    return table, percent if fractions else []


def _why_unpooled(compared: Sequence[EvalInfo]) -> str:
    benchmarks = [info for info in compared if info.role == "benchmark"]
    scales = {info.scale_of(info.metric): info.name for info in benchmarks}
    directions = {info.better.get(info.metric): info.name for info in benchmarks}
    advice = "Name evals that can be averaged with --eval."
    if len(scales) > 1:
        return f"The scores of {some(scales.values())} are on different scales. {advice}"
    if {"higher", "lower"} <= directions.keys():
        return f"Higher is better on {directions['higher']}, and lower on {directions['lower']}. {advice}"
    return ""


def _why_unweighted(weights: Mapping[str, float], compared: Sequence[EvalInfo]) -> str:
    benchmarks = [info.name for info in compared if info.role == "benchmark"]
    costs = [info.name for info in compared if info.role == "cost" and weights[info.name] == 1]
    lacking = [name for name in weights if name not in (*benchmarks, *costs)]
    return f"{some(lacking)} must be no cost, and have the metric at every stage." if lacking else ""


def _evals_named(given: Collection[str], evals: list[str], path: str) -> list[str]:
    """A wide table's eval may also be named as its column is spelled."""
    names = [given] if isinstance(given, str) else given
    for name in names:
        if name not in evals and column_key(name) not in evals:
            raise InputError(f"{path} has no eval '{name}'. {suggest(name, evals[:30])}")
    return [name if name in evals else column_key(name) for name in names]


def _comparisons(evals: _Evals, stages: tuple[str, ...], margin: float | None) -> dict[str, Contrast]:
    if len(stages) == 1:
        return {"difference": DifferenceContrast(eval=evals, at=stages[0], margin=margin, primary=True)}
    update = {"eval": evals, "from": stages[0], "to": stages[1], "margin": margin, "primary": True}
    contrasts: dict[str, Contrast] = {"protection": ProtectionContrast.model_validate(update)}
    if margin is not None:
        contrasts["matched"] = MatchContrast(eval=evals, at=stages[0], margin=margin)
    return contrasts


def _with_direction(info: EvalInfo, lower: Sequence[str], higher: Sequence[str]) -> EvalInfo:
    """Whoever names the evals on which lower is better has said that it is higher on the other benchmarks."""
    if info.name in lower and info.name in higher:
        raise InputError(f"'{info.name}' is under both --lower-is-better and --higher-is-better. Keep one.")
    way = usual_direction(telling_name(info.name, info.metric))
    if info.name in lower:
        way = "lower"
    elif info.name in higher or (way is None and lower and info.role == "benchmark"):
        way = "higher"
    return replace(info, better={info.metric: way} if way else {})


def _eval_info(
    name: str, rows: pd.DataFrame, metric: str, cost: bool, weights: Mapping[str, float], read: Imported
) -> EvalInfo:
    unlike = read.unlike_prompts.get(name, UnlikePrompts())

    def labels(column: str) -> dict[str, str]:
        pairs = rows[["item", column]].drop_duplicates().itertuples(index=False) if column in rows else ()
        return {item: label for item, label in pairs if label}

    texts = labels(ITEM_TEXT)
    return EvalInfo(
        name=name,
        kind="imported",
        metric=metric,
        role="cost" if cost else "benchmark",
        rates=rates_of(name, rows),
        clusters=labels("cluster"),
        groups=labels("group"),
        unit=unit_for_pooling(name, metric, rows, weights),
        baselines=dict.fromkeys(("acc", "acc_norm"), read.chance[name]) if name in read.chance else {},
        unlike_prompts=unlike.groups,
        unlike_in=unlike.causes,
        texts={item: kept_text(text, len(texts)) for item, text in texts.items()},
    )
