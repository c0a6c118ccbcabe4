"""A study with `until`: what each look decides, and the report of a run that has not finished."""

from dataclasses import replace
from pathlib import Path

from forklab.evals.base import evals_of
from forklab.planning.looks import finished_seeds, largest_plan, minutes_until, with_seeds, without_diverged
from forklab.planning.plan import Plan, make_plan
from forklab.planning.search import sizing_plan, upper_shares
from forklab.report.output import write_output
from forklab.runner.collect import collect
from forklab.runner.ladder import next_size
from forklab.runner.search import after_round, first_round
from forklab.stats.comparisons import declared_contrasts
from forklab.stats.contrasts.ranking import rankings
from forklab.stats.contrasts.targets import with_choices
from forklab.stats.indexing import index_scores
from forklab.stats.records import Records, Stopping
from forklab.stats.replies import reply_counts
from forklab.stats.stopping import next_look, pretrainings_limit
from forklab.study.load import Study

INTERIM = "interim"


def after_look(plan: Plan, records: Records) -> Study | Stopping | None:
    """The study as it is at the next look, or why there is none. None if there is no rule to follow.

    It depends on the store alone, so a run that was killed comes to the same looks again.
    """
    if plan.study.search:
        return after_round(plan.study, records)
    if plan.study.larger:
        return next_size(plan, records)
    until, design = plan.study.file.until, records.design
    # An error would probably come again with every further seed. A run that diverged is a result.
    if until is None or any(failure.kind == "error" for failure in design.failures):
        return None
    scores = index_scores(records)
    evidence = with_choices(design, scores), scores, reply_counts(records)
    contrasts, ranked = declared_contrasts(*evidence), rankings(*evidence)
    counts = next_look(design, contrasts, ranked)
    if not isinstance(counts, dict):
        return counts
    judges = (judge for spec in evals_of(plan.study.file).values() for judge in spec.judges().values())
    if any(judge.compares for judge in judges):
        for arm in plan.study.arms:  # A control that is settled must still supply replies to compare with.
            if arm.control:
                counts[arm.control] = max(counts[arm.control], counts[arm.name])
    study, seeds = replace(plan.study, seed_counts=counts), len(design.seeds)
    if (doubled := study.doubled_after(seeds)) is not study and pretrainings_limit(design, contrasts, ranked):
        study = doubled
    if until.minutes and minutes_until(plan, study) > until.minutes:
        return Stopping("minutes", seeds)
    return study


def current_plan(plan: Plan) -> Plan:
    """The plan of the first look that the store lacks, or of the look at which the study stopped."""
    while (plan.study.file.until or plan.study.search or plan.study.larger) and not without_diverged(
        plan
    ).pending:
        if not isinstance(study := after_look(plan, collect(plan, {})), Study):
            break
        plan = make_plan(study, plan.store)
    return plan


def current_search(plan: Plan) -> Plan:
    """The outline of a search, with the mixes that the store's runs lead to in place of their stand-ins."""
    if (upper := upper_shares(sizing_plan(plan.study, plan.store))) is None:
        return plan
    return largest_plan(current_plan(make_plan(first_round(plan.study, upper), plan.store)))


def write_interim(plan: Plan, out: Path) -> Path | None:
    """Reports the seeds that are done, beside any finished report. None if an arm has none yet."""
    counts = finished_seeds(plan)
    if not all(counts.values()):
        return None
    records = collect(with_seeds(plan, counts), {})
    write_output(replace(records, design=replace(records.design, interim=True)), out / INTERIM)
    return out / INTERIM / "report.html"
