"""The Erosion instrument's alarms. They stay silent unless a contrast spans an update."""

from collections import defaultdict
from collections.abc import Iterator

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.contrasts.unpaired import compare
from forklab.stats.erosion import asks_about_erosion, relative_dose
from forklab.stats.lineage import paired_runs, places, stage_class
from forklab.stats.scores import ScoreTable, measure
from forklab.stats.terms import cell_weights
from forklab.stats.verdicts import ALPHA, ContrastResult
from forklab.wording import amount, number, percent, some

LOW_DOSE = 0.001
MATCH_MARGIN = 0.02  # For rates, unless a `match` contrast declares a margin.
JUDGES_APART = 0.05


def low_doses(evidence: Evidence) -> Iterator[Alarm]:
    low: dict[str, dict[str, float]] = defaultdict(dict)
    unknown = []
    for arm, run, _ in paired_runs(evidence.design) if asks_about_erosion(evidence.design) else ():
        if run.training and run.stage in places(arm) and stage_class(arm, run.stage).pretrains:
            dose = relative_dose(run.training)
            if run.training.earlier_tokens is None:
                unknown.append(run.stage)
            elif dose is not None and dose < 0.99 * LOW_DOSE:  # a budget of whole steps may fall just short
                low[run.stage][arm.name] = dose
    for stage, arms in low.items():
        shares = some((f"{percent(dose)} in {arm}" for arm, dose in arms.items()), 3)
        advice = (
            "The final-window paper found its effect at 0.1-1%, so a null result here does not contradict "
            "it. Lengthen the window or fork an earlier checkpoint."
        )
        yield Alarm("low_dose", f"As a share of earlier training, {stage} is only {shares}.", advice)
    if unknown:
        finding = f"The relative dose of {some(unknown)} is unknown, as the earlier tokens were not counted."
        advice = (
            "Give `tokens_seen` under `base` to compare it with the final-window paper's range of 0.1-1%."
        )
        yield Alarm("unknown_dose", finding, advice)


def unmatched(evidence: Evidence) -> Iterator[Alarm]:
    matches = (row for row in evidence.contrasts if evidence.design.contrasts[row.name].tests_equivalence)
    margins = {(row.eval, row.stages[0]): row.margin for row in matches}
    found: dict[str, list[str]] = defaultdict(list)
    for row, table in _across_updates(evidence):
        before = row.stages[0]
        gap = compare(evidence.scores, [table], cell_weights(row.arm, row.against, [before])).interval
        if row.against is None or gap is None:
            continue
        margin = margins.get((row.eval, before)) or (MATCH_MARGIN if row.rate else None)
        clear = gap.p is not None and gap.p < ALPHA
        # With few seeds even a wide gap is seldom significant, and it still spoils the comparison.
        if abs(gap.estimate) > (margin or 0) and (clear or (margin and abs(gap.estimate) > 2.5 * margin)):
            side = "above" if gap.estimate > 0 else "below"
            size = amount(abs(gap.estimate), row.rate)
            found[before].append(f"{row.arm} is {size} {side} {row.against} on {row.eval}")
    for stage, gaps in found.items():
        yield Alarm(
            "unmatched",
            f"The arms are not matched before the update: after {stage}, {some(gaps, 3, '; ')}.",
            "An arm that starts higher has more to lose. Compare the scores after the update as well, "
            f"or train {stage} until the arms match.",
        )


def judges_disagree(evidence: Evidence) -> Iterator[Alarm]:
    scores, found = evidence.scores, []
    for row, table in _across_updates(evidence):
        judges = table.info.judges
        for metric in judges if row.metric in judges else ():
            other = scores.tables.get((row.eval, metric))
            if other is None or other is table:
                continue
            for arm, against in dict.fromkeys([(row.arm, None), (row.against, None), (row.arm, row.against)]):
                weights = cell_weights(arm or row.arm, against, row.stages)
                a, b = (measure(scores, [judged], weights).interval for judged in (table, other))
                if a and b and _materially_apart(a.estimate, b.estimate):
                    found.append(
                        f"the {'protection' if against else 'erosion'} of {arm or row.arm} on {row.eval} is "
                        f"{amount(a.estimate, True)} by {judges[row.metric]} but "
                        f"{number(b.estimate, True)} by {judges[metric]}"
                    )
    if found:
        finding = f"A change of wording could explain the erosion: {some(found, 3, '; ')}."
        advice = "Read the items that flipped, and settle it with a stronger judge; nothing needs retraining."
        yield Alarm("judges_disagree", finding, advice)


def _materially_apart(a: float, b: float) -> bool:
    return abs(a - b) >= max(JUDGES_APART, 0.25 * max(abs(a), abs(b)))


def _across_updates(evidence: Evidence) -> Iterator[tuple[ContrastResult, ScoreTable]]:
    """The erosions and protections of single arms on single evals."""
    for row in evidence.contrasts:
        table = evidence.scores.tables.get((row.eval, row.metric))
        if len(row.stages) == 2 and table and row.interval and not row.per:
            yield row, table
