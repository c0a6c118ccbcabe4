"""Training a stage with the loop, and recording how it went."""

import json
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import cast

from forklab.model.device import choose_compute, configure_process, fit_batch, set_halvings
from forklab.model.size import active_parameters
from forklab.model.weights import relative_norm, squared_changes
from forklab.nodes.carry import Moments, stage_start
from forklab.nodes.data.tokens import DataResult
from forklab.nodes.node import Workspace
from forklab.nodes.placement import after_failed_trial, place
from forklab.nodes.stage import OptimiserSpec, StageResult, StageSpec
from forklab.randomness import derive_seed
from forklab.store.keys import digest_of
from forklab.text.tokenizer import load_renderer
from forklab.train.learner import Learner
from forklab.train.loop import new_optimiser, train
from forklab.train.resume import Checkpoints, Log
from forklab.train.stage import RowStage, StageInputs, TrainedStage, TrainingSetup


def train_stage(spec: StageSpec, space: Workspace) -> StageResult:
    stage = spec.stage
    assert isinstance(stage, TrainedStage)
    placement = place(spec, stage, space)
    configure_process(placement.threads)
    parent, inputs = space.input("parent"), space.node.inputs
    renderer = load_renderer(parent, trust_remote_code=spec.trust_remote_code)
    # The stages that train these same adapters.
    adapted = [stage, *(each.stage for each in spec.earlier if "unmerged" in inputs)]
    learner = Learner(
        space.input("unmerged") if "unmerged" in inputs else parent,
        stage,
        choose_compute(placement.precision),
        seed=derive_seed("adapters", spec.seed, spec.name),
        ranks=space.ranks,
        sharded=placement.sharded,
        trust_remote_code=spec.trust_remote_code,
        reference=space.input("reference") if "reference" in inputs else parent,
        compiled=placement.compiled,
        graphed=placement.graphs,
        chats=renderer if any(isinstance(each, RowStage) for each in adapted) else None,
    )
    start = stage_start(space.node, space.store, renderer, space.folder)
    given = StageInputs(learner, renderer, start.datasets, start.rng_key, space.folder, spec.world)
    set_halvings(len(placement.halved_after))  # The trial of compiled code must fit too.
    if placement.compiled:
        # Every seed sizes its rows by the batches of seed 0, so that all can share the compiled code.
        common = stage.setup(replace(given, rng_key=(0, *start.rng_key[1:])))
        learner.compile_for(common.objective, fit_batch(placement.micro_batch))
        if not learner.compiled:
            placement = after_failed_trial(placement, spec, space)
    setup = stage.setup(given)
    objective, optimiser = start.apply(setup), new_optimiser(learner, stage)
    moments = Moments(spec, space, learner, optimiser)
    moments.take_over()
    checkpoints = Checkpoints(
        space.work / "checkpoints", space.ranks, placement.sharded, stage.checkpoint_every
    )

    def finish(log: Log, folder: Path) -> StageResult:
        learner.save(renderer, folder)
        if not space.ranks.is_main:
            return {}
        _append_log(folder, log)
        model = learner.policy.model
        flops = stage.flops_per_token(active_parameters(model.config.to_dict(), model.num_parameters()))
        how = asdict(placement) | {"attention": learner.attention}
        if not learner.graphed:
            del how["graphs"]
        return _summary(log, flops, parent, folder) | {"seconds": checkpoints.seconds, "placement": how}

    steps, written, log = spec.stop_at or setup.objective.steps, 0, Log()
    if space.ranks.is_main:
        (space.work / "log.jsonl").unlink(missing_ok=True)
    pauses = {steps, *spec.snapshots, *placement.halved_after} if stage.draws_ahead(spec.world) else None
    schedule = start.step, start.horizon
    logs = train(learner, objective, stage, placement.micro_batch, checkpoints, optimiser, *schedule, pauses)
    with closing(logs):
        for log in logs:
            set_halvings(placement.halvings(len(log)))
            if space.ranks.is_main:
                _append_log(space.work, log[written:])
                written = len(log)
                space.progress(len(log), steps, _note(log))
            if len(log) in spec.snapshots:
                _publish_snapshot(spec, len(log), space, partial(finish, log), moments)
            if len(log) == steps:
                break
    if isinstance(spec, OptimiserSpec):
        learner.save(renderer, space.work / "replayed")
        return cast(StageResult, moments.write(space.work / "replayed", space.out))
    result = finish(log, space.out)
    moments.publish_last(space.out)
    return result if spec.stop_at else result | _data_use(setup, space)


def _publish_snapshot(
    spec: StageSpec, step: int, space: Workspace, finish: Callable[[Path], StageResult], moments: Moments
) -> None:
    def lacks(key: str) -> bool:
        stored = space.store.find(key) if is_main else None
        return space.ranks.gather(not stored or stored.pruned)[0]

    snapshot, folder, is_main = spec.snapshots[step], space.work / "snapshot", space.ranks.is_main
    key, lacks_weights = snapshot.key, lacks(snapshot.key)
    if not (lacks_weights or (step in spec.states and lacks(spec.states[step].key))):
        return
    if is_main:
        shutil.rmtree(folder, ignore_errors=True)
    result = finish(folder)
    moments.publish(step, folder)
    if is_main and lacks_weights:
        # Whoever holds the lock is computing this very snapshot.
        with space.store.try_lock(key) as free:
            if free:
                space.store.publish(folder, key, snapshot.label, snapshot.identity, dict(result))


def _append_log(folder: Path, entries: Log) -> None:
    with (folder / "log.jsonl").open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in entries)


def _note(log: Log) -> str:
    name = "reward" if log and "reward" in log[-1] else "loss"
    return f"{name} {fmean(entry[name] for entry in log[-10:]):.3f}" if log else ""


def _summary(log: Log, flops: float, parent: Path, folder: Path) -> StageResult:
    tokens = sum(entry["tokens"] for entry in log)
    return {
        "steps": len(log),
        "tokens": tokens,
        "scored_tokens": sum(entry["scored_tokens"] for entry in log),
        "rows_digest": digest_of([entry["rows"] for entry in log]),
        "update_norm": relative_norm(squared_changes(parent, folder).values()),
        "flat_groups": fmean(entry["flat_groups"] for entry in log) if "flat_groups" in log[0] else None,
        "flops": flops * tokens,
    }


def _data_use(setup: TrainingSetup, space: Workspace) -> StageResult:
    sources = []
    for name in setup.sampler.datasets if setup.sampler else ():
        assert setup.sampler
        (tokens, passes), data = setup.sampler.use(name), space.input_result(f"data:{name}", DataResult)
        data.pop("extent", None)
        sources.append({**data, "tokens": tokens, "passes": passes})
    return {"sources": sources, "constant_baseline": setup.constant_baseline}
