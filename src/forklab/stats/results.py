"""Everything that is concluded from a study's records."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

import pandas as pd

from forklab.errors import InputError, suggest
from forklab.stats.advice import study_step, with_steps
from forklab.stats.alarms.alarm import Alarm, Evidence, raise_alarms
from forklab.stats.comparisons import Anova, anovas, declared_contrasts, unplanned_differences
from forklab.stats.contrasts.ranking import RankedArm, rankings
from forklab.stats.contrasts.targets import with_choices
from forklab.stats.grid import Explanation, explanations
from forklab.stats.indexing import index_scores
from forklab.stats.levels import GroupResult, Metric, groups_of, metrics_of
from forklab.stats.mixture.findings import MixFindings, Mixture
from forklab.stats.mixture.search import search_findings
from forklab.stats.records import Design, Failure, Records, Stopping
from forklab.stats.replies import Agreement, ReplyCounts, agreements, reply_counts
from forklab.stats.scores import Scores
from forklab.stats.signal import Signal, signals
from forklab.stats.sizes.places import Sizes, sizes_of
from forklab.stats.sizes.pooling import GridEffect, grid_effects
from forklab.stats.verdicts import ContrastResult
from forklab.study.mixes import hold_contrast

Part = Literal[
    "contrasts",
    "rankings",
    "metrics",
    "items",
    "nodes",
    "unplanned",
    "groups",
    "alarms",
    "failures",
    "signal",
]


@dataclass(frozen=True)
class CheckpointInfo:
    arm: str
    seed: int
    stage: str
    key: str
    cached: bool
    path: str


@dataclass(frozen=True)
class Results:
    name: str
    nodes: tuple[CheckpointInfo, ...]
    metrics: tuple[Metric, ...]
    contrasts: tuple[ContrastResult, ...]
    alarms: tuple[Alarm, ...]
    failures: tuple[Failure, ...]
    unplanned: tuple[ContrastResult, ...]  # differences on costs; on every eval if no contrast is declared
    explanations: tuple[Explanation, ...]
    groups: tuple[GroupResult, ...]
    anovas: tuple[Anova, ...]
    agreements: tuple[Agreement, ...]
    replies: tuple[ReplyCounts, ...]
    rankings: tuple[RankedArm, ...]
    signal: tuple[Signal, ...]
    # What the rest was computed from.
    design: Design = field(repr=False, metadata={"json": False})
    items: pd.DataFrame = field(repr=False, compare=False, metadata={"json": False})
    scores: Scores = field(repr=False, compare=False, metadata={"json": False})
    stopping: Stopping | None = None
    interim: bool = False
    next_step: str = ""  # The one step that does most to settle the study, if a question is open.
    mixture: Mixture | None = None  # The answer of a search.
    mix_findings: MixFindings | None = field(
        default=None, repr=False, compare=False, metadata={"json": False}
    )
    sizes: Sizes | None = None  # For a ladder, or a table with sizes. The rest is about the largest size.
    grids: tuple[GridEffect, ...] = ()  # For a sweep or a table over sizes or budgets.
    smaller: tuple[Records, ...] = field(default=(), repr=False, compare=False, metadata={"json": False})

    def frame(self, part: Part = "contrasts") -> pd.DataFrame:
        """One part of the results as a data frame, with its columns even when it has no rows."""
        if part == "items":
            return self.items.copy()
        if part not in _ROW_TYPES:
            raise InputError(f"The results have no part '{part}'. {suggest(part, [*_ROW_TYPES, 'items'])}")
        columns = [column.name for column in fields(_ROW_TYPES[part]) if column.metadata.get("json", True)]
        columns += {"alarms": ["message"], "contrasts": ["seeds"], "unplanned": ["seeds"]}.get(part, [])
        rows = [[getattr(row, name) for name in columns] for row in getattr(self, part)]
        return pd.DataFrame(rows, columns=columns)


_ROW_TYPES: dict[str, type] = {
    "contrasts": ContrastResult,
    "rankings": RankedArm,
    "metrics": Metric,
    "nodes": CheckpointInfo,
    "unplanned": ContrastResult,
    "groups": GroupResult,
    "alarms": Alarm,
    "failures": Failure,
    "signal": Signal,
}


def _answered(contrasts: Sequence[ContrastResult], ranked: Sequence[RankedArm]) -> bool:
    """Whether every primary question has a verdict that is not provisional."""
    firm = [row.verdict != "inconclusive" and not row.provisional for row in contrasts if row.primary]
    firm += [row.decided and not row.provisional for row in ranked if row.primary]
    return bool(firm) and all(firm)


def summarise(records: Records) -> Results:
    scores = index_scores(records)
    design = with_choices(records.design, scores)
    replies = reply_counts(records)
    contrasts, steps = with_steps(design, declared_contrasts(design, scores, replies))
    ranked = rankings(design, scores, replies)
    steps += [row.step for row in ranked if row.step]
    withheld = {(row.name, row.eval) for row in contrasts if row.withheld}
    mixture, mix_findings = search_findings(design.search, contrasts) if design.search else (None, None)
    if mixture:  # A hold asks only whether the harm is within its margin.
        settled = {hold_contrast(name) for name, state in mixture.holds.items() if state != "undecided"}
        steps = [step for step in steps if step.question.name not in settled]
    nodes = (
        CheckpointInfo(r.arm + suffix, r.seed, r.stage, r.key, r.cached, r.path)
        for each in (*(smaller.design for smaller in records.smaller), design)
        for suffix in [f"[size={each.size.name}]" if each.size and each is not design else ""]
        for r in (*each.runs, *each.search_runs)
    )
    sizes, alarms = sizes_of(records, scores), raise_alarms(Evidence(design, scores, contrasts, replies))
    raised = {alarm.kind for alarm in alarms}
    alarms += [alarm for alarm in (sizes.alarms if sizes else ()) if alarm.kind not in raised]
    return Results(
        name=design.name,
        nodes=tuple(nodes),
        metrics=tuple(metrics_of(scores)),
        contrasts=tuple(contrasts),
        alarms=tuple(alarms),
        failures=design.failures,
        unplanned=tuple(unplanned_differences(design, scores, replies)),
        explanations=tuple(explanations(records.design, scores, replies, withheld)),
        groups=tuple(groups_of(design, scores)),
        anovas=tuple(anovas(design, scores)),
        agreements=tuple(agreements(records, scores)),
        replies=tuple(replies),
        signal=tuple(signals(design, scores)),
        rankings=tuple(ranked),
        design=design,
        items=records.items,
        scores=scores,
        stopping=design.stopping,
        interim=design.interim,
        next_step=study_step(steps, _answered(contrasts, ranked)),
        mixture=mixture,
        mix_findings=mix_findings,
        sizes=sizes,
        grids=tuple(grid_effects(records, design, scores, replies)),
        smaller=records.smaller,
    )
