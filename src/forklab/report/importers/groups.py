"""Pooling lm-eval's groups, whose subjects it logs as a task each, into one eval."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import pandas as pd

from forklab.data.rows import column_key
from forklab.report.importers.names import is_score
from forklab.stats.records import WEIGHT
from forklab.wording import some

SUBJECTS = """
    abstract_algebra anatomy astronomy business_ethics clinical_knowledge college_biology college_chemistry
    college_computer_science college_mathematics college_medicine college_physics computer_security
    conceptual_physics econometrics electrical_engineering elementary_mathematics formal_logic global_facts
    high_school_biology high_school_chemistry high_school_computer_science high_school_european_history
    high_school_geography high_school_government_and_politics high_school_macroeconomics
    high_school_mathematics high_school_microeconomics high_school_physics high_school_psychology
    high_school_statistics high_school_us_history high_school_world_history human_aging human_sexuality
    international_law jurisprudence logical_fallacies machine_learning management marketing medical_genetics
    miscellaneous moral_disputes moral_scenarios nutrition philosophy prehistory professional_accounting
    professional_law professional_medicine professional_psychology public_relations security_studies
    sociology us_foreign_policy virology world_religions
""".split()  # noqa: SIM905
# A variant puts its name before or after the subject, as in `mmlu_anatomy_generative`.
_TASK = re.compile(rf"(mmlu(?:_\w+?)??)_(?:{'|'.join(SUBJECTS)})(_\w+)?")


def groups_of(
    items: pd.DataFrame, summaries: Sequence[Mapping[str, Any]], named: Collection[str]
) -> dict[str, list[str]]:
    """The tasks of each group that becomes one eval, as lm-eval's results files list them.

    A group is split into its members if one of them is `named`, or if they have no metric in common.
    """
    metrics = {
        str(task): set(found) for task, found in items.groupby("eval", sort=False)["metric"].unique().items()
    }
    members: dict[str, dict[str, None]] = {}
    for summary in summaries:
        for group, names in summary.get("group_subtasks", {}).items():
            members.setdefault(group, {}).update(dict.fromkeys(names))
    listed = {name for names in members.values() for name in names}
    for match in filter(None, map(_TASK.fullmatch, (task for task in metrics if task not in listed))):
        members.setdefault(match[1] + (match[2] or ""), {})[match[0]] = None  # MMLU needs no results file.
    members = {group: names for group, names in members.items() if group not in metrics}
    asked = {*named, *map(column_key, named)}

    def below(group: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        for name in members.get(group, ()) if group not in above else ():
            yield name
            yield from below(name, (*above, group))

    groups, within = {}, {name for names in members.values() for name in names}
    pending = [group for group in members if group not in within or group in asked]
    for group in pending:
        tasks = [name for name in dict.fromkeys(below(group)) if name in metrics]
        split = group not in asked and not asked.isdisjoint(below(group))
        if len(tasks) > 1 and not split and set.intersection(*(metrics[task] for task in tasks)):
            groups[group] = tasks
        else:
            pending += [name for name in members[group] if name in members and name not in pending]
    return groups


def pool(
    items: pd.DataFrame,
    groups: Mapping[str, list[str]],
    summaries: Sequence[Mapping[str, Any]],
    named: Collection[str],
) -> pd.DataFrame:
    """Every question counts once, unless lm-eval's own score for the group gives each task one share."""
    pooled = {task for tasks in groups.values() for task in tasks} - {*named, *map(column_key, named)}
    parts = [items[~items["eval"].isin(pooled)]]
    for group, tasks in groups.items():
        rows = items[items["eval"].isin(tasks)]
        rows = rows[rows.groupby("metric")["eval"].transform("nunique") == len(tasks)]
        _note_missing_tasks(group, tasks, rows)
        shares = 1 / rows.groupby(["eval", "metric"])["item"].transform("nunique")
        alike = rows["metric"].isin(
            [m for m in rows["metric"].unique() if _weighs_tasks_alike(group, tasks, m, summaries)]
        )
        rows = rows.assign(eval=group, item=rows["eval"] + "/" + rows["item"])
        parts += [rows, rows.assign(metric=rows["metric"] + WEIGHT, value=shares)[alike]]
    return pd.concat(parts, ignore_index=True)


def _weighs_tasks_alike(
    group: str, tasks: list[str], metric: str, summaries: Sequence[Mapping[str, Any]]
) -> bool:
    """The results file does not hold `weight_by_size`, but the group's score shows what it was."""
    key, shown = metric if "," in metric else f"{metric},none", []
    for summary in summaries:
        scores = [summary.get("results", {}).get(name, {}).get(key) for name in (group, *tasks)]
        if all(isinstance(score, int | float) for score in scores) and len(set(scores)) > 1:
            shown.append(abs(scores[0] - fmean(scores[1:])) < 1e-9)
    return bool(shown) and all(shown)


def _note_missing_tasks(group: str, tasks: list[str], rows: pd.DataFrame) -> None:
    found = rows.groupby(["arm", "seed", "stage"])["eval"].unique()
    if lacking := [(run, own) for run, own in found.items() if len(own) < len(tasks)]:
        logging.getLogger(__name__).warning(
            "Some tasks of %s have no log in %s, so their items count as missing there. Add the logs of %s.",
            group,
            some("/".join(map(str, run)) for run, _ in lacking),
            some(task for _, own in lacking for task in tasks if task not in own),
        )


def subjects_beside_their_group(items: pd.DataFrame) -> list[str]:
    """In a table of lm-eval's totals, such evals as `mmlu_anatomy/acc` where there is also `mmlu/acc`.

    The names alone could be those of variants, so the group's score must always lie among its subjects'.
    """
    totals = items[items["item"] == "all"]
    names, found = list(totals["eval"].unique()), []
    for name in names:
        group, slash, metric = name.partition("/")
        subjects = [
            other for other in names if other.startswith(f"{group}_") and other.endswith(slash + metric)
        ]
        if len(subjects) < 2 or is_score(group):
            continue
        rows = totals[totals["eval"].isin([name, *subjects])]
        runs = rows.pivot_table("value", ["arm", "seed", "stage"], "eval", observed=True).dropna()
        parts = runs[runs.columns.intersection(subjects)]
        if name in runs and len(runs) and runs[name].between(parts.min(axis=1), parts.max(axis=1)).all():
            found += subjects
    return list(dict.fromkeys(found))
