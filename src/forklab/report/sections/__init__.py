"""The sections of the report below its answer and alarms, in order.

A section is a function of (records, results) that returns None when it has nothing to show.
"""

from collections.abc import Callable

from forklab.report.blocks import Section
from forklab.report.sections import (
    ablation,
    attempts,
    completions,
    contrasts,
    curves,
    fates,
    filters,
    gaps,
    items,
    rankings,
    rerun,
    scores,
    search,
    signal,
    sizes,
    study,
    sweeps,
    worlds,
)
from forklab.stats.records import Records
from forklab.stats.results import Results

SECTIONS: list[Callable[[Records, Results], Section | None]] = [
    ablation.ablation,
    search.best_mix,
    search.responses,
    search.trade_offs,
    search.checks,
    search.trials,
    sizes.across_sizes,
    rankings.rankings,
    fates.fates,
    worlds.geometry,
    worlds.horizons,
    worlds.policies,
    study.study,
    filters.filters,
    scores.scores,
    gaps.gaps,
    attempts.attempts,
    completions.ratings,
    sweeps.sweeps,
    contrasts.contrasts,
    items.why_arms_differ,
    contrasts.looks,
    signal.signal,
    curves.against_progress,
    contrasts.costs,
    scores.groups,
    fates.concepts,
    curves.training,
    curves.during_training,
    scores.by_layer,
    completions.side_by_side,
    completions.flips,
    completions.judging,
    rerun.rerun,
    study.provenance,
]
