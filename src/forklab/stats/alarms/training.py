"""Alarms about how the arms were trained, and on which rows."""

from collections import defaultdict
from collections.abc import Iterator
from math import isfinite
from typing import Any

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.faults import BARELY_MOVED
from forklab.stats.lineage import ancestors, distinct_trainings, paired_runs, places, stage_class
from forklab.stats.records import ArmInfo, StageRun
from forklab.study.spec import format_count
from forklab.wording import counted, percent, some

DOSE_TOLERANCE = 0.01
MOSTLY_FLAT = 0.95
MANY_DROPPED = 0.01
MANY_TRUNCATED = 0.1


def failed_nodes(evidence: Evidence) -> Iterator[Alarm]:
    design = evidence.design
    failed = [failure for failure in design.failures if failure.kind != "blocked"]
    blocked = len(design.failures) - len(failed)
    if design.failures:
        causes = some((f"{f.label} ({_first_line(f.message)})" for f in failed or design.failures), 3, "; ")
        waiting = f" {counted(blocked, 'node')} could not start." if blocked and failed else ""
        yield Alarm(
            "failed_node",
            f"{counted(len(failed) or blocked, 'node')} did not finish: {causes}.{waiting}",
            "Fix the cause and run again; finished work is kept. Until then the figures rest on the seeds "
            "that survived, which may be the lucky ones.",
        )


def unused_checkpoints(evidence: Evidence) -> Iterator[Alarm]:
    if notes := evidence.design.checkpoint_notes:
        advice = "Run the study again when the trainer has saved more. A run that crashed may be the worst."
        yield Alarm("unfinished_checkpoints", " ".join(notes), advice)


def dead_stages(evidence: Evidence) -> Iterator[Alarm]:
    trained = distinct_trainings(evidence.design)
    diverged = [failure.label for failure in evidence.design.failures if failure.kind == "non_finite"]
    diverged += [_node(run) for run, _ in trained if not all(isfinite(s.get("loss", 0)) for s in run.log)]
    if diverged:
        yield Alarm("dead_stage", f"The loss was not finite in {some(diverged)}.", "Lower the stage's `lr`.")
    still = [run for run, done in trained if done.update_norm is not None and done.update_norm < BARELY_MOVED]
    if still:
        finding = f"The weights moved by less than a millionth of their norm in {some(map(_node, still))}."
        advice = "Such a stage tests nothing. Raise the stage's `lr` or its length."
        yield Alarm("dead_stage", finding, advice)
    flat = {_node(run): done.flat_groups for run, done in trained if (done.flat_groups or 0) >= MOSTLY_FLAT}
    if flat:
        where = some(f"{percent(share)} of the groups of {node}" for node, share in flat.items())
        advice = "Use problems that the model solves some of the time, or larger groups."
        finding = f"All rewards were equal in {where}, and such groups teach nothing."
        yield Alarm("dead_stage", finding, advice)


def several_differences(evidence: Evidence) -> Iterator[Alarm]:
    arms = [f"{arm.family} (in {some(places(arm))})" for arm in evidence.design.arms if len(places(arm)) > 1]
    if arms:
        finding = f"More than one place differs from the control in {some(arms)}."
        advice = "The effect cannot be put down to any one of them. Add an arm for each change alone."
        yield Alarm("several_differences", finding, advice)


def unequal_doses(evidence: Evidence) -> Iterator[Alarm]:
    design = evidence.design
    found: dict[str, dict[str, str]] = defaultdict(dict)
    tested = {
        (arm.name, other) for asked in contrasts_of(design).values() for arm, other in asked.pairs(design)
    }
    for arm, run, control_run in paired_runs(design):
        kind = stage_class(arm, run.stage)
        # A stage with no rows is measured against its own parent, so its dose matters only to a contrast.
        if kind.source_kind and (arm.name, control_run.arm) not in tested:
            continue
        if run.stage in places(arm) or _downstream(arm, run.stage):
            unit = kind.dose_unit
            own, other = (getattr(node.training, unit) if node.training else 0 for node in (run, control_run))
            if None not in (own, other) and abs(own - other) > DOSE_TOLERANCE * max(own, other):
                doses = f"{format_count(own)} {unit} against {format_count(other)} in {control_run.arm}"
                found[run.stage].setdefault(arm.name, f"{arm.name} had {doses}")
    for stage, arms in found.items():
        advice = (
            "The amount of training is confounded with its content. Unless that is the question, "
            "give the arms the same budget."
        )
        yield Alarm("unequal_dose", f"In {stage}, {some(arms.values(), 3, '; ')}.", advice)


def different_batches(evidence: Evidence) -> Iterator[Alarm]:
    found: dict[str, list[str]] = defaultdict(list)
    for arm, run, control_run in paired_runs(evidence.design):
        should_match = run.stage not in places(arm) and _downstream(arm, run.stage)
        if should_match and run.training and control_run.training:
            digests = {run.training.rows_digest, control_run.training.rows_digest}
            if None not in digests and len(digests) > 1:
                found[run.stage].append(arm.name)
    for stage, arms in found.items():
        finding = f"In {stage}, {some(arms)} did not see the same rows in the same order as the control."
        advice = "The pairing is lost. Look for another tokenizer, or a length limit that drops other rows."
        yield Alarm("different_batches", finding, advice)


def different_placements(evidence: Evidence) -> Iterator[Alarm]:
    found = []
    for arm, run, control_run in paired_runs(evidence.design):
        if not (run.training and control_run.training):
            continue
        # A stage records `graphs` only if its steps were filled for them.
        own, other = ({"graphs": False} | each.placement for each in (run.training, control_run.training))
        for key in own:
            if key in other and own[key] != other[key] and _changes_rounding(key, own):
                found.append(f"{run.stage} of {arm.name} ({key} {own[key]} against {other[key]})")
    if found:
        advice = (
            "That changes rounding, which adds noise much as another seed would. For an exact pairing, "
            "run the study again in a new store on one kind of machine."
        )
        finding = f"Paired nodes ran in different ways: {some(found, 3)}."
        yield Alarm("different_placement", finding, advice, primary=False)  # The intervals cover noise.


def different_batch_sizes(evidence: Evidence) -> Iterator[Alarm]:
    found = []
    for arm, run, control_run in paired_runs(evidence.design):
        if run.training and control_run.training:
            own, other = (
                list(n.placement.get("halved_after", ())) for n in (run.training, control_run.training)
            )
            if own != other:
                found.append(f"{run.stage} of {arm.name} ({_halved(own)}, against {_halved(other)})")
    found += [f"the eval {name}" for name in evidence.design.unevenly_batched_evals]
    if found:
        finding = f"After running out of memory, compared nodes had batches of other sizes: {some(found, 3)}."
        advice = (
            "That changes rounding, which adds noise. For an exact pairing, run the study again in a new "
            "store, with a lower `micro_batch_tokens` or on a device with more memory."
        )
        yield Alarm("different_placement", finding, advice, primary=False)


def _halved(after: list[int]) -> str:
    return f"halved at step {', '.join(str(done + 1) for done in after)}" if after else "never halved"


def _changes_rounding(key: str, placement: dict[str, Any]) -> bool:
    if key == "threads":
        return placement.get("device", "cpu") == "cpu"
    # Halvings have an alarm of their own.
    return key not in ("jobs_per_gpu", "retries", "halved_after")


def repeated_data(evidence: Evidence) -> Iterator[Alarm]:
    passes: dict[tuple[str, str], float] = {}
    for run, training in distinct_trainings(evidence.design):
        for source in training.sources:
            if source.passes is not None and source.passes >= 1.05:
                passes[run.stage, source.name] = max(source.passes, passes.get((run.stage, source.name), 0))
    if passes:
        uses = some(f"{stage} read {name} up to {most:.1f} times" for (stage, name), most in passes.items())
        advice = (
            "Repetition can have an effect of its own. Use more data or a smaller budget, "
            "or add an arm that makes one pass."
        )
        yield Alarm("repeated_data", f"Data was repeated: {uses}.", advice)


def lost_rows(evidence: Evidence) -> Iterator[Alarm]:
    found = {}
    for run, training in distinct_trainings(evidence.design):
        for source in training.sources:
            dropped, where = sum(source.dropped.values()), f"{source.name} in {run.stage}"
            if dropped > MANY_DROPPED * (dropped + (source.rows or 0)):
                found[where, "dropped"] = f"{where} lost {_by_reason(source.dropped)}"
            if source.truncated > MANY_TRUNCATED * (source.rows or 0):
                found[where, "cut"] = f"{where} had {source.truncation()}"
    for info in evidence.design.evals:
        if any(info.dropped.values()):
            found[info.name, "eval"] = f"the eval {info.name} lost {_by_reason(info.dropped)}"
    if found:
        advice = "Check that what is left is the data that you meant, or raise the length limit."
        yield Alarm("lost_rows", f"Not all data was used whole: {some(found.values(), 4, '; ')}.", advice)


def _by_reason(dropped: dict[str, int]) -> str:
    return some(f"{counted(count, 'row')} ({reason})" for reason, count in dropped.items() if count)


def _downstream(arm: ArmInfo, stage: str) -> bool:
    return bool(set(places(arm)) & set(ancestors(arm, stage)))


def _node(run: StageRun) -> str:
    return f"{run.stage} of {run.arm} (seed {run.seed})"


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:200].rstrip(".")


def idle_settings(evidence: Evidence) -> Iterator[Alarm]:
    found: dict[tuple[str, str], list[str]] = {}
    # A budget in epochs or tokens becomes a number of steps only in training.
    taken = {(r.arm, r.stage): {"steps": r.training.steps} for r in evidence.design.runs if r.training}
    for arm in evidence.design.arms:
        for stage in (stage for stage in arm.stages if not stage.skipped):
            given = stage.settings | taken.get((arm.name, stage.name), {})
            for reason in stage.kind_class.idle_settings(given):
                found.setdefault((stage.name, reason), []).append(arm.name)
    for (name, reason), arms in found.items():
        advice = "Finding no difference says nothing about that setting."
        yield Alarm("idle_setting", f"In {name} of {some(arms)}, {reason}.", advice)
