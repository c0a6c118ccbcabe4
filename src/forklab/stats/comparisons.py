"""Measures a study's contrasts: one row per contrast, arm and eval."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from forklab.stats.classical import anova, welch
from forklab.stats.contrasts.base import BaseContrast, contrasts_of
from forklab.stats.contrasts.kinds import DifferenceContrast
from forklab.stats.contrasts.targets import Target, other_judges, scored_part, targets_of
from forklab.stats.contrasts.unpaired import UnpairedEstimate, compare
from forklab.stats.faults import Fault, Question, faults_of, few_items_caveats, measured_cell
from forklab.stats.interval import Interval, look_at
from forklab.stats.levels import saturations
from forklab.stats.lineage import BASE, places
from forklab.stats.progress import progress_notes, why_unmatched
from forklab.stats.records import OVERALL, Design
from forklab.stats.replicates import scope
from forklab.stats.replies import MANY_CUT, ReplyCounts
from forklab.stats.scores import (
    Filter,
    PairedEstimate,
    Scores,
    ScoreTable,
    Tables,
    Weights,
    measure,
)
from forklab.stats.shrinkage import Moderation, moderation
from forklab.stats.terms import Term, cell_weights
from forklab.stats.verdicts import ALPHA, UNFINISHED, ContrastResult, Variant, decide
from forklab.stats.worst_case import allowing_for, doubts_of
from forklab.wording import amount, counted, percent, some


@dataclass(frozen=True)
class Anova:
    """One-way analysis of variance over arms of each seed's score or erosion, ignoring the pairing."""

    name: str
    eval: str
    arms: tuple[str, ...]
    f: float
    p: float


@dataclass(frozen=True)
class _Asked:
    """One contrast on one target, with all its terms."""

    design: Design
    scores: Scores
    replies: Sequence[ReplyCounts]
    name: str
    contrast: BaseContrast
    target: Target
    terms: Sequence[Term]
    primary: bool = False

    @cached_property
    def moderate(self) -> Moderation:
        arms = dict.fromkeys(arm for term in self.terms for arm, _ in term.weights)
        return moderation(self.design, self.scores, self.target.tables, self.contrast.stages(), list(arms))


def primary_contrasts(design: Design) -> list[str]:
    marked = [name for name, contrast in design.contrasts.items() if contrast.primary]
    return marked or list(design.contrasts)[:1]


def declared_contrasts(
    design: Design, scores: Scores, replies: Sequence[ReplyCounts]
) -> list[ContrastResult]:
    primary, rows = primary_contrasts(design), []
    for name, contrast in contrasts_of(design).items():
        scoring = scored_part(design, scores, contrast)
        targets, terms = targets_of(*scoring, contrast), contrast.terms(design)
        asked = [
            _Asked(*scoring, replies, name, contrast, target, terms, name in primary) for target in targets
        ]
        rows += [_row(each, term) for term in terms for each in asked]
    return decide(rows)


def measure_term(
    design: Design,
    scores: Scores,
    replies: Sequence[ReplyCounts],
    name: str,
    contrast: BaseContrast,
    target: Target,
    primary: bool,
    term: Term,
) -> ContrastResult:
    """A row for a term that is none of the contrast's own. `decide` has yet to give it a verdict."""
    return _row(_Asked(design, scores, replies, name, contrast, target, [term], primary), term)


def unplanned_differences(
    design: Design, scores: Scores, replies: Sequence[ReplyCounts]
) -> list[ContrastResult]:
    """Each arm minus its control on every cost, and on every eval if the study declares no contrast."""
    declared = [(arm.name, other) for c in contrasts_of(design).values() for arm, other in c.pairs(design)]
    pairs = dict.fromkeys([*((arm.name, arm.control) for arm in design.arms), *declared])
    rows = []
    for table in scores.main_tables():
        if design.contrasts and table.info.role != "cost":
            continue
        target = Target(table.info.name, table.metric, (table,), table.rate, True)
        name = "cost" if table.info.role == "cost" else "difference"
        for stage in table.whole_stages():
            contrast = DifferenceContrast(eval=(target.eval,), at=stage)
            terms = [
                Term(arm, against, cell_weights(arm, against, [stage]))
                for arm, against in pairs
                if against and not _one_checkpoint(design, scores, arm, against, stage)
            ]
            asked = _Asked(design, scores, replies, name, contrast, target, terms)
            rows += [_row(asked, term) for term in terms]
    return decide(rows)


def costs_of(unplanned: Sequence[ContrastResult], row: ContrastResult) -> list[ContrastResult]:
    """The same two arms on each cost: after the row's last stage, or else as late as it was measured."""
    found: dict[str, ContrastResult] = {}
    for cost in unplanned:
        settled = cost.eval in found and found[cost.eval].stages[0] == row.stages[-1]
        if cost.name == "cost" and (cost.arm, cost.against) == (row.arm, row.against) and not settled:
            found[cost.eval] = cost
    return [cost for cost in found.values() if cost.eval != row.eval]


def anovas(design: Design, scores: Scores) -> Iterator[Anova]:
    for name, contrast in contrasts_of(design).items():
        if not contrast.has_anova:
            continue
        families: dict[str, list[str]] = {}
        for arm, against in contrast.pairs(design):
            families.setdefault(str(against), [str(against)]).append(arm.name)
        _, scoring = scored_part(design, scores, contrast)
        for target in targets_of(design, scoring, contrast):
            for arms in families.values():
                cells = {(arm, stage): 1.0 for arm in arms for stage in contrast.stages()}
                found = measure(scoring, target.tables, cells)
                each = dict.fromkeys(arms, found)
                if scores.arm_seeds:  # Every run counts, whether or not the other arms have its seed.
                    each = {
                        arm: measure(scoring, target.tables, cell_weights(arm, None, contrast.stages()))
                        for arm in arms
                    }
                groups = [_own(own, arm, contrast.stages()) for arm, own in each.items() if own.means]
                if len(groups) == len(arms) and (test := anova(groups)):
                    yield Anova(name, target.eval, tuple(arms), *test)


def measure_at_look(
    design: Design,
    scores: Scores,
    tables: Tables,
    weights: Weights,
    keep: Filter | None = None,
    value: float | None = None,
    moderate: Moderation | None = None,
) -> PairedEstimate:
    """As `compare`, with an interval that allows for skew and holds at all of the study's looks together."""
    found = (
        compare(scores, tables, weights, keep)
        if value is None
        else measure(scores, tables, weights, keep, value)
    )
    arms = list(dict.fromkeys(arm for arm, _ in weights))
    if moderate and len(arms) == 2:
        found = moderate(arms[0], arms[1], found)
    if found.interval is None:
        return found
    unplanned = design.unplanned_seeds(*arms)
    # Unpaired arms have different seeds, so the study has more than any of its arms.
    seeds = len(found.seeds) if isinstance(found, UnpairedEstimate) else len(design.seeds) - len(unplanned)
    look = look_at(design.looks, seeds)
    lost = tuple(seed for seed in found.lost_seeds if seed not in unplanned)
    return replace(found, interval=replace(found.interval.allowing_for_skew(), look=look), lost_seeds=lost)


def _row(asked: _Asked, term: Term) -> ContrastResult:
    """Measures one term on one target. The row has every field but those that `decide` sets."""
    design, scores, contrast, target = asked.design, asked.scores, asked.contrast, asked.target
    stages, margin = contrast.stages(), contrast.margin
    arms = tuple(dict.fromkeys(arm for arm, _ in term.weights))
    own_arm = next((arm for arm in design.arms if term.arm in (arm.name, arm.family)), None)
    row = partial(
        ContrastResult,
        asked.name,
        contrast.kind,
        target.eval,
        target.metric,
        term.arm,
        term.against,
        stages,
        headline=target.headline,
        primary=asked.primary and target.headline,
        rate=target.rate,
        per=term.per,
        margin=margin,
        arms=arms,
        eval_label=design.label_of(target.eval, target.metric),
        arm_label=own_arm.label if own_arm else "",
        against_control=bool(own_arm and term.against and term.against == own_arm.control),
        notes=tuple(contrast.tuning_notes(arms)),
    )
    if term.problem:
        return row(reason=term.problem)
    if not scores.seeds:
        return row(reason="every seed chose the level, or shares a pretraining with one that did")
    moderate = None if term.per else asked.moderate
    found = measure_at_look(design, scores, target.tables, term.weights, None, term.value, moderate)
    if (interval := found.interval) is None:
        return row(reason=why_unmatched(scores, stages, term) or _why_nothing(design, target, term))
    question = Question(design, scores, asked.replies, target.tables, term.weights, stages, found)
    doubts = doubts_of(question, term.value, len(asked.terms))
    interval, variants = allowing_for(doubts, interval), tuple(_variants(design, scores, target, term))
    about, scope_sentence = scope(design, scores, term.weights, len(found.replicates))
    (low, high), (inner_low, inner_high) = interval.bounds(), interval.bounds(0.9)
    within_margin = arm_value = against_value = welch_p = pairing_removed = None
    if margin is not None and inner_low is not None and inner_high is not None:
        within_margin = -margin < inner_low and inner_high < margin
    if term.against and not contrast.factors():
        own, other = _own(found, term.arm, stages), _own(found, term.against, stages)
        arm_value, against_value, welch_p = float(np.mean(own)), float(np.mean(other)), welch(own, other)
        if len(own) > 1 and np.ptp(own) + np.ptp(other) > 0 and not isinstance(found, UnpairedEstimate):
            pairing_removed = float(1 - np.var(np.subtract(own, other)) / (np.var(own) + np.var(other)))
    if term.value is not None:
        arm_value, against_value = interval.estimate + term.value, term.value
    progress_caveats, where_read = progress_notes(scores, stages, term, target.tables, found.seeds)
    caveats, notes = _caveats(found, target, term, asked.replies)
    for doubt in doubts:
        most = amount(max(doubt.below, doubt.above), target.rate)
        notes.append(f"The interval allows for the worst case, up to {most}, since {doubt.fault.reason}.")
    if design.size:
        notes.append(design.size.note())
    if design.interim:
        caveats.append(UNFINISHED)
    return row(
        estimate=interval.estimate,
        low=low,
        high=high,
        p=interval.p,
        reason=_why_one_replicate(found),
        covers=interval.covers,
        about=about,
        scope=scope_sentence,
        per_seed=dict(found.per_seed),
        replicates=len(found.replicates),
        items=found.items,
        clustered=any(table.clusters is not None for table in target.tables),
        within_margin=within_margin,
        arm_value=arm_value,
        against_value=against_value,
        levels=_levels(found, term, stages),
        welch_p=welch_p,
        item_share=interval.item_share,
        pairing_removed=pairing_removed,
        variants=variants,
        notes=(*contrast.tuning_notes(arms), *where_read, *_loss_notes(found), *notes),
        caveats=(*progress_caveats, *caveats),
        faults=(*faults_of(question), *opposed_judges(question, target, interval, term.value)),
        doubts=doubts,
        one_replicate=found.one_node,
        good_sign=_good_sign(target, term, stages),
        interval=interval,
    )


def _why_one_replicate(found: PairedEstimate) -> str:
    if found.one_node:
        return "all seeds share these checkpoints, which makes one replicate"
    return "the seeds all have one origin, which makes one replicate" if len(found.seeds) > 1 else ""


def opposed_judges(
    question: Question, target: Target, interval: Interval, value: float | None = None
) -> Iterator[Fault]:
    """A fault for each other judge that clearly finds the opposite of a clear effect."""
    if interval.p is not None and interval.p >= ALPHA:
        return
    design, scores = question.design, question.scores
    for judge, tables in other_judges(scores, target):
        other = measure_at_look(design, scores, tables, question.weights, value=value).interval
        low, high = other.bounds() if other else (None, None)
        facing_zero = high if interval.estimate > 0 else low
        if facing_zero is not None and facing_zero * interval.estimate < 0:
            advice = "Read the items on which the judges differ, and settle it with a stronger judge."
            yield Fault(f"as judged by {judge}, the effect is clearly the opposite", advice)


def _own(found: PairedEstimate, arm: str, stages: Sequence[str]) -> list[float]:
    """Each seed's score at one stage, or erosion across two."""
    assert found.means is not None
    weights = cell_weights(arm, None, stages)
    return np.sum([weight * found.means[cell] for cell, weight in weights.items()], axis=0).tolist()


def _levels(found: PairedEstimate, term: Term, stages: Sequence[str]) -> tuple[tuple[float, ...], ...]:
    """Empty for a slope or a mean over a sweep, which reads more than one arm and its opponent."""
    if found.means is None or term.weights != cell_weights(term.arm, term.against, stages):
        return ()
    arms = filter(None, (term.arm, term.against))
    return tuple(tuple(float(found.means[arm, stage].mean()) for stage in stages) for arm in arms)


def _variants(design: Design, scores: Scores, target: Target, term: Term) -> Iterator[Variant]:
    def numbers(found: PairedEstimate) -> tuple[float | None, float | None, float | None, int]:
        if found.interval is None:
            return None, None, None, 0
        low, high = found.interval.bounds()
        return found.interval.estimate, low, high, found.items

    overlapping = sum(int((~_clean_items(table)).sum()) for table in target.tables if table.info.overlap)
    if overlapping:
        label = f"without the {counted(overlapping, 'item')} found in training data"
        clean = measure_at_look(design, scores, target.tables, term.weights, _clean_items, term.value)
        yield Variant("without_overlap", label, *numbers(clean))
    if target.eval == OVERALL:
        saturated = [table.info.name for table in target.tables if saturations(table, term.weights)]
        rest = target.without(saturated)
        if saturated and rest:
            label = f"without the saturated {some(saturated)}"
            found = measure_at_look(design, scores, rest, term.weights, value=term.value)
            yield Variant("without_saturated", label, *numbers(found))
    for judge, tables in other_judges(scores, target):
        found = measure_at_look(design, scores, tables, term.weights, value=term.value)
        yield Variant("other_judge", f"as judged by {judge}", *numbers(found))


def _clean_items(table: ScoreTable) -> np.ndarray:
    overlap = set(table.info.overlap or ())
    return np.array([item not in overlap for item in table.items])


def _loss_notes(found: PairedEstimate) -> Iterator[str]:
    if isinstance(found, UnpairedEstimate):
        yield found.note
    if found.lost_seeds:
        seeds = f"{'seed' if len(found.lost_seeds) == 1 else 'seeds'} {some(found.lost_seeds, 8)}"
        yield f"This leaves out {seeds}, for lack of results in an arm or stage."
    if found.lost_items:
        yield f"This leaves out {counted(found.lost_items, 'item')} that no seed has in all that is compared."
    if found.blanks:
        yield f"This leaves out {counted(found.blanks, 'pair')} of a seed and an item, for a missing value."


def _caveats(
    found: PairedEstimate, target: Target, term: Term, replies: Sequence[ReplyCounts]
) -> tuple[list[str], list[str]]:
    """Clauses on what may have made the result, and sentences on what is less likely to have."""
    caveats, notes = [], []
    if found.lost_seeds:
        lost = counted(len(found.lost_seeds), "seed")
        caveats.append(
            f"it is about the surviving seeds alone, and {lost} that failed may have been the worst"
        )
    caveats += few_items_caveats(found.items, target.tables)
    cells = set(map(measured_cell, term.weights))
    for table in target.tables:
        if table.info.of_training_data:
            notes.append(f"{table.info.name} measures a source that is trained on, and not unseen items.")
        found_items = (
            f"{counted(len(table.info.overlap or ()), 'item')} of {table.info.name} found in training data"
        )
        if table.info.overlap and table.items == ["all"]:
            caveats.append(f"{table.metric} is no mean over items, so it takes in {found_items}")
        elif table.info.overlap_left_out:
            notes.append(f"This leaves out {found_items}.")
        compared = (
            cell for cell in replies if cell.eval == table.info.name and (cell.arm, cell.stage) in cells
        )
        worst = max(compared, key=lambda cell: cell.cut_share, default=None)
        if worst and worst.cut_share >= MANY_CUT:
            whose = f"{worst.arm} on {worst.eval} after {worst.stage}"
            cut = f"the token limit cut {percent(worst.cut_share)} of the replies of {whose}"
            if table.info.kind_class.scores_opening:
                notes.append(f"Only the opening of a reply is judged here: {cut}.")
            else:
                caveats.append(cut)
    return caveats, notes


def _good_sign(target: Target, term: Term, stages: Sequence[str]) -> int:
    """The estimate is welcome if it moves the arm's last score in the eval's better direction."""
    weight = 0 if term.per else term.weights.get((term.arm, stages[-1]), 0)
    return int(np.sign(weight)) * {"higher": 1, "lower": -1, None: 0}[target.better]


def _why_nothing(design: Design, target: Target, term: Term) -> str:
    if not target.tables:
        if emptied := design.why_emptied(target.eval):
            return emptied
        lacking = "one of the benchmarks" if target.eval == OVERALL else target.eval
        return f"there are no records of '{target.metric}' for {lacking}"
    absent = [cell for cell in term.weights if not all(table.has(cell) for table in target.tables)]
    if absent:
        return f"there are no records for {some(f'{arm} after {stage}' for arm, stage in absent)}"
    return "no seed has a value for any one item in every arm and stage that is compared"


def _one_checkpoint(design: Design, scores: Scores, arm: str, against: str, stage: str) -> bool:
    if stage == BASE:
        return not any(BASE in places(info) for info in design.arms if info.name in (arm, against))
    keys = [(scores.keys.get((arm, s, stage)), scores.keys.get((against, s, stage))) for s in scores.seeds]
    return all(own is not None and own == other for own, other in keys)
