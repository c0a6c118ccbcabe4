"""What a contrast at matched progress must say about where its scores were read."""

from dataclasses import replace
from math import inf
from statistics import fmean, median

from forklab.stats.progress.points import checkpoints
from forklab.stats.scores import Scores, Tables
from forklab.stats.terms import Term
from forklab.stats.verdicts import ContrastResult
from forklab.study.contrasts import parse_point
from forklab.wording import counted, number, some


def with_progress_notes(row: ContrastResult, scores: Scores, tables: Tables, term: Term) -> ContrastResult:
    for name in (name for name in row.stages if name in scores.matched and term.weights):
        found, point = scores.matched[name], parse_point(name)
        if found.problem:
            return replace(row, reason=found.problem)
        arms = [arm for arm, stage in term.weights if stage == name]
        goal, notes, caveats = f"{point.progress} passes {number(found.level)}", [], []
        steps = {arm: [found.steps[arm, s] for s in row.per_seed if (arm, s) in found.steps] for arm in arms}
        if row.per_seed:
            where = some(f"{fmean(reached):.1f} in {arm}" for arm, reached in steps.items())
            notes.append(f"Scores are read where {goal}, on average at step {where}.")
        if missed := [f"{arm} seed {seed}" for arm, seed in found.missed if arm in arms]:
            lost = f"there is no step at which {goal} in {counted(len(missed), 'run')} ({some(missed, 3)})"
            if not row.per_seed:
                return replace(row, reason=lost)
            caveats.append(lost)
        early = [
            arm
            for arm in (arms if row.per_seed else ())
            for table in tables
            if median(steps[arm]) < min(filter(None, checkpoints(table, arm, point.stage, None)), default=inf)
        ]
        if early:
            caveats.append(
                f"in {some(early)} {goal} before the first measured checkpoint, so lower the eval's `every`"
            )
        row = replace(row, notes=(*notes, *row.notes), caveats=(*caveats, *row.caveats))
    return row
