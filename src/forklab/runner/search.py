"""A search's rounds, and the records of an ablation or a search.

The records of a search are those of an ordinary study of the best mix and the control, on the seeds and
items that took no part in choosing. So no statistic can read the others, which stand in `Design.search`.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from forklab.errors import NodeError
from forklab.nodes.node import Outcome
from forklab.planning.plan import Plan
from forklab.planning.search import at_state, upper_shares
from forklab.stats.contrasts.targets import set_aside
from forklab.stats.indexing import index_scores
from forklab.stats.mixture.record import Ablation, SearchColumn, SearchRecord, Trial
from forklab.stats.mixture.search import next_round
from forklab.stats.records import Records
from forklab.stats.scores import ScoreTable
from forklab.study.load import Study
from forklab.study.mix_arms import REPEATS, judged_at, measured_from, trial_name
from forklab.study.mixes import ABLATION, BEST, CONFIRMATION, CONTROL, Shares, ablation_arm
from forklab.study.stages import source_shares
from forklab.wording import counted


def first_round(study: Study, upper: Shares) -> Study:
    assert study.file.search and study.search
    start = replace(study.search, upper=upper)
    return at_state(study, next_round(start, study.file.search.runs, study.file.seeds[0], None))


def start_search(sizing: Plan, study: Study, outcomes: Mapping[str, Outcome]) -> Study:
    """The study of the first round, once the plan that reads the sources has been computed."""
    if (upper := upper_shares(sizing)) is None:
        errors = (f"{sizing.nodes[key].label}: {o.message}" for key, o in outcomes.items() if not o.ok)
        raise NodeError(f"The search cannot start without its sources. {next(errors, 'Run it again.')}")
    return first_round(study, upper)


def describe_round(study: Study) -> str:
    assert study.search
    if BEST in study.seed_counts:
        return f"The search is done. Its best mix meets the control on {len(study.seeds()) - 1} fresh seeds."
    if study.search.ended:
        return "The search is done, and has no mix to confirm."
    rounds = study.search.rounds
    return f"Round {len(rounds)} of the search has {counted(len(rounds[-1]), 'new run')}."


def after_round(study: Study, records: Records) -> Study | None:
    """The study of the next round, or of the confirmation. None if nothing is left to do."""
    assert study.file.search and study.search
    # An error would probably come again in every further round. A run that diverged is a result.
    if study.search.ended or any(failure.kind == "error" for failure in records.design.failures):
        return None
    state = next_round(study.search, study.file.search.runs, study.file.seeds[0], records.design.search)
    return at_state(study, state)


def with_mix_records(study: Study, records: Records) -> Records:
    if study.file.ablate:
        return replace(records, design=replace(records.design, ablation=_ablation(study)))
    return _confirmation(records, _search_record(study, records)) if study.search else records


def _ablation(study: Study) -> Ablation:
    assert study.file.ablate
    stage, candidates = study.file.ablate.stage, study.file.ablate.add
    mixes = {arm.family: source_shares(arm.recipe.stages[stage].mix()) for arm in study.arms}
    left_out = {arm: name for name in mixes[CONTROL] if (arm := ablation_arm(name, added=False)) in mixes}
    added = {ablation_arm(name, added=True): name for name in candidates}
    shares = mixes[CONTROL] | {name: mixes[arm][name] for arm, name in added.items()}
    written = study.document.content.get("contrasts", {})
    contrasts = tuple(
        name for name in study.file.contrasts if name.startswith(ABLATION) and name not in written
    )
    return Ablation(stage, left_out, added, shares, contrasts)


def _columns(study: Study, records: Records) -> list[SearchColumn]:
    """The goal's evals come first, and then each other eval that the mix can affect."""
    file, search = study.file, study.file.search
    assert search
    metrics = {info.name: info.metric for info in records.design.evals}
    signs = {
        name: {"higher": 1, "lower": -1, None: 0}[spec.direction(metrics.get(name, spec.metric))]
        for name, spec in file.evals.items()
    }
    when = file.contrasts[CONFIRMATION].stages()
    columns = {
        (n, when): SearchColumn(n, when, signs[n], weight) for n, weight in search.goal.weights().items()
    }
    for name in file.evals:
        if stages := measured_from(file, study.arms[0], search.stage, name):
            at = (judged_at(file, name, stages, when[-1]),)
            column = columns.get((name, at), SearchColumn(name, at, signs[name]))
            columns[name, at] = replace(column, hold=search.hold.get(name))
    return list(columns.values())


def _search_record(study: Study, records: Records) -> SearchRecord:
    search, state, scores = study.file.search, study.search, index_scores(records)
    assert search and state
    columns = _columns(study, records)
    tables = {table.info.name: table for table in scores.main_tables()}
    # The first round fixes the items that choose, whatever a later one finds in its training data.
    thirds = set_aside(scores, {each.eval for each in columns if each.chooses}, choosing=True).main_tables()
    seen = {t.info.name: tuple(t.items) for t in thirds if len(t.items) < len(tables[t.info.name].items)}
    seen |= state.seen
    for name in seen.keys() & tables.keys():
        tables[name] = tables[name].part(kept=np.isin(tables[name].items, seen[name]))

    def trial(arm: str, round: int | None, shares: Shares) -> Trial:
        return Trial(arm, round, shares, tuple(_score(tables.get(c.eval), arm, c.stages) for c in columns))

    trials = [trial(arm, 1, state.control) for arm in (CONTROL, *REPEATS)]
    proposed = ((round, mix) for round, mixes in enumerate(state.rounds, start=1) for mix in mixes)
    trials += [trial(trial_name(at), round, mix) for at, (round, mix) in enumerate(proposed)]
    if state.best and BEST in study.seed_counts:
        trials.append(trial(BEST, None, state.best))
    return SearchRecord(
        stage=search.stage,
        seed=study.file.seeds[0],
        sources=state.sources,
        control=state.control,
        upper=state.upper,
        max_passes=search.max_passes,
        columns=tuple(columns),
        trials=tuple(trials),
        seen=seen,
        best=state.best,
        ended=state.ended,
    )


def _score(table: ScoreTable | None, arm: str, stages: tuple[str, ...]) -> float | None:
    """The first seed's mean, or its change between two stages."""
    if table is None or not all(table.has((arm, stage)) for stage in stages):
        return None
    start, end = (table.seed_means((arm, stage))[0] for stage in (stages[0], stages[-1]))
    if start is None or end is None:
        return None
    return end - start if len(stages) == 2 else end


def _confirmation(records: Records, search: SearchRecord) -> Records:
    """Without a confirmation, only the control's first run is left, and it keeps all its items."""
    design, items = records.design, records.items
    confirms = len(design.seeds) > 1 and any(arm.name == BEST for arm in design.arms)
    arms, seeds = ((CONTROL, BEST), design.seeds[1:]) if confirms else ((CONTROL,), design.seeds[:1])
    seen = {name: set(ids) for name, ids in search.seen.items()} if confirms else {}

    def stays(arm: str, seed: int) -> bool:
        return arm in arms and seed in seeds

    kept = items["arm"].isin(arms) & items["seed"].isin(seeds)
    for name, ids in seen.items():
        kept &= ~((items["eval"] == name) & items["item"].isin(ids))
    replies = (reply for reply in records.completions if reply.item not in seen.get(reply.eval, ()))
    design = replace(
        design,
        arms=tuple(
            replace(arm, seed_bases={seed: base for seed, base in arm.seed_bases.items() if seed in seeds})
            for arm in design.arms
            if arm.name in arms
        ),
        seeds=seeds,
        seed_counts={arm: count - 1 for arm, count in design.seed_counts.items() if arm in arms and confirms},
        contrasts=design.contrasts if confirms else {},
        runs=tuple(run for run in design.runs if stays(run.arm, run.seed)),
        details=tuple(detail for detail in design.details if stays(detail.arm, detail.seed)),
        diverged=tuple(lost for lost in design.diverged if stays(*lost[:2])),
        search=search,
        search_runs=tuple(replace(run, log=()) for run in design.runs if not stays(run.arm, run.seed)),
    )
    return Records(
        design, items[kept].reset_index(drop=True), tuple(r for r in replies if stays(r.arm, r.seed))
    )
