"""A search's next step, and what it concludes once the best mix has met the control."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from forklab.stats.mixture.best import Hold
from forklab.stats.mixture.findings import HoldState, MixFindings, Mixture, conclude, findings_at
from forklab.stats.mixture.fit import FEWEST_MIXES, MixFit, count_mixes, fit_mixture
from forklab.stats.mixture.propose import propose, round_sizes
from forklab.stats.mixture.record import SearchColumn, SearchRecord
from forklab.stats.verdicts import ALPHA, ContrastResult
from forklab.study.mixes import CONFIRMATION, USUAL_SEEDS, SearchState, hold_contrast


def next_round(state: SearchState, runs: int, seed: int, record: SearchRecord | None) -> SearchState:
    """The state with one more round of mixes or, after the last, with the best mix if there is one."""
    control, upper = np.array(state.control), np.array(state.upper)
    sizes = round_sizes(runs, len(control))[len(state.rounds) :]
    fit, holds = None, list[Hold]()
    if record:
        state = replace(state, seen=record.seen)
        fit, columns = _fit(record, choosing=True)
        if fit is None:
            return replace(state, ended=True)
        holds = list(_holds(fit, columns))
    if sizes:
        mixes = propose(seed, sizes[0], control, upper, fit, holds)
        return replace(state, rounds=(*state.rounds, tuple(map(tuple, mixes.tolist()))))
    assert fit
    best = conclude(fit, state.sources, (), control, holds, upper).best
    if best is None:
        return replace(state, ended=True)
    # The best mix is rounded, so it need not equal the control to be the control.
    is_control = np.allclose(best, control, rtol=0.01, atol=1e-4)
    return replace(state, ended=True, best=state.control if is_control else tuple(best.tolist()))


def _holds(fit: MixFit, columns: Sequence[SearchColumn]) -> Iterator[Hold]:
    """A mix on the very edge of a hold could never be shown to keep it.

    So the search leaves room for three standard errors of a usual confirmation, up to half of the margin.
    """
    for at, column in enumerate(columns):
        if column.hold is not None:
            room = 3 * fit.checks[at].error * np.sqrt(2 / USUAL_SEEDS)
            yield Hold(at, max(column.hold - room, column.hold / 2), column.sign < 0)


def _fit(record: SearchRecord, choosing: bool) -> tuple[MixFit | None, list[SearchColumn]]:
    """The fit and its columns. There is none if the goal or a hold has scores for too few mixes."""
    trials = [trial for trial in record.trials if trial.round and not lacks_scores(record, trial.scores)]
    if not trials or count_mixes(shares := np.array([trial.shares for trial in trials])) < FEWEST_MIXES:
        return None, []
    scores = np.array([trial.scores for trial in trials], float)
    kept = [
        at
        for at, column in enumerate(record.columns)
        if column.chooses or not (choosing or count_mixes(shares[~np.isnan(scores[:, at])]) < FEWEST_MIXES)
    ]
    columns = [record.columns[at] for at in kept]
    goal, lower = np.array([each.weight for each in columns]), record.columns[0].sign < 0
    return fit_mixture(shares, scores[:, kept], goal, lower), columns


def lacks_scores(record: SearchRecord, scores: Sequence[float | None]) -> bool:
    """Whether a run, perhaps because it diverged, has no score for the goal or for a hold."""
    return any(score is None for score, column in zip(scores, record.columns, strict=True) if column.chooses)


def search_findings(
    record: SearchRecord, contrasts: Sequence[ContrastResult]
) -> tuple[Mixture, MixFindings | None]:
    """The recorded best mix is the one that was trained, so it is never chosen anew here."""
    fit, columns = _fit(record, choosing=False)
    if fit is None or not record.ended:
        doubt = f"Fewer than {FEWEST_MIXES} mixes have scores for the goal and every hold."
        doubt = doubt if record.ended else "The search stopped early, because a node failed."
        return Mixture(None, None, None, None, None, False, (doubt,)), None
    best = None if record.best is None else np.array(record.best)
    found = findings_at(fit, record.sources, [each.name for each in columns], best, np.array(record.control))
    mixture, rows = found.mixture, {row.name: row for row in contrasts if row.headline}
    if CONFIRMATION in rows:
        holds = {
            each.eval: hold_state(rows[hold_contrast(each.eval)], each.hold, each.sign)
            for each in record.columns
            if each.hold is not None
        }
        gains = rows[CONFIRMATION].outcome == "better" and all(state == "held" for state in holds.values())
        mixture = replace(mixture, confirmed=CONFIRMATION, beats_control=gains, holds=holds)
    return mixture, replace(found, mixture=mixture, signs=tuple(each.sign for each in columns))


def harm_bounds(row: ContrastResult, sign: int) -> tuple[float, float] | None:
    """One-sided 95% bounds on how much worse than the control the arm is.

    A mix is confirmed only if every hold is kept, so the holds need no adjustment for their number.
    """
    if row.withheld or row.replicates < 2 or row.interval is None:
        return None
    low, high = row.interval.bounds(1 - 2 * ALPHA)
    if low is None or high is None:
        return None
    return (-high, -low) if sign > 0 else (low, high)


def hold_state(row: ContrastResult, margin: float, sign: int) -> HoldState:
    if (bounds := harm_bounds(row, sign)) is None:
        return "held" if row.interval and row.interval.all_zero and not row.withheld else "undecided"
    return "held" if bounds[1] <= margin else "broken" if bounds[0] > margin else "undecided"
