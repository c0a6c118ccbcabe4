"""Gathering a finished plan's nodes into the records that statistics and reports are made from."""

import json
import math
import platform
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from forklab.data.overlap import Overlap
from forklab.errors import NodeError
from forklab.evals.base import evals_of
from forklab.evals.items import Item, Measurement
from forklab.executors.machine import describe_machine
from forklab.kinds import plugin_of
from forklab.nodes.data.scans import OverlapResult
from forklab.nodes.evals import ItemsResult, read_items, read_measurement
from forklab.nodes.node import Outcome, Result, result_of
from forklab.nodes.precision import PrecisionResult, PrecisionSpec
from forklab.nodes.saved import SavedSpec
from forklab.nodes.stage import StageResult
from forklab.planning.graph import ArmGraph
from forklab.planning.looks import without_diverged
from forklab.planning.plan import Plan
from forklab.report.archive import without_secrets
from forklab.runner.search import with_mix_records
from forklab.stats import records
from forklab.stats.contrasts.targets import a_third
from forklab.stats.records import ITEM_COLUMNS, ArmInfo, Design, EvalInfo, Records, StageRun
from forklab.stats.replies import PREFERENCES
from forklab.store.store import Manifest
from forklab.study.arms import Arm, differences
from forklab.study.checkpoints import TRAIN
from forklab.study.ladder import drops_arms, goal_name
from forklab.study.load import Study
from forklab.study.references import measured_stages

_LOG_POINTS, _SHOWN_CHARS = 100, 200
# A document or chat still counts while a smaller share of it is in training data.
_LEAST_OF_TEXT = 0.2

_SOURCE_USE = TypeAdapter(records.SourceUse)


def collect(plan: Plan, outcomes: dict[str, Outcome]) -> Records:
    smaller = (collect(size, outcomes) for size in plan.smaller)
    below = tuple(replace(each, design=without_secrets(each.design)) for each in smaller)
    outcomes = {key: outcome for key, outcome in outcomes.items() if key in plan.nodes}
    reader = _Reader(plan, outcomes)
    rows, completions, details, baselines = [], [], [], dict[str, dict[str, float]]()
    stored = {name: key for name, key in plan.evals.items.items() if reader.manifest(key)}
    items = {name: read_items(plan.store.path(key)) for name, key in stored.items()}
    specs = evals_of(plan.study.file)
    prompts = {name: {i.id: specs[name].shown_prompt(i) for i in found} for name, found in items.items()}
    left_out = {name: reader.left_out(name, found) for name, found in items.items()}
    kept = {name: [i for i in found if i.id not in left_out[name]] for name, found in items.items()}
    for cell in plan.evals.cells:
        where, unwanted = (cell.arm, cell.seed, cell.stage, cell.eval), left_out.get(cell.eval, ())
        if unwanted and not kept[cell.eval]:
            continue
        for ending, key in [("", cell.key), *cell.judges.items()]:
            measurement = reader.measurement(key)
            if unwanted and measurement.baselines:
                measurement = specs[cell.eval].narrowed(measurement, kept[cell.eval])
            for metric, values in measurement.values.items():
                rows += [
                    (*where, metric + ending, id, value) for id, value in values.items() if id not in unwanted
                ]
            for reply in (reply for reply in measurement.replies if reply.item not in unwanted):
                prompt = prompts[cell.eval][reply.item]
                completions.append(records.Completion(*where, reply.item, prompt, reply.text, reply.finished))
            if measurement.detail:
                details.append(records.Detail(*where, _detail_without(measurement, unwanted)))
            baselines.setdefault(cell.eval, {}).update(measurement.baselines)
    frame = pd.DataFrame(rows, columns=list(ITEM_COLUMNS)).astype({"value": float, "seed": int})
    metrics = {name: tuple(part["metric"].unique()) for name, part in frame.groupby("eval")}
    file, by_name = plan.study.file, {arm.name: arm for arm in plan.study.arms}
    evals = (reader.eval_info(n, items[n], metrics.get(n, ()), baselines.get(n, {})) for n in items)
    failures = (_failure(plan.nodes[key].label, done) for key, done in outcomes.items() if not done.ok)
    diverged = {key for key, outcome in outcomes.items() if outcome.status == "non_finite"}
    lost = plan.needing(without_diverged(plan).diverged | diverged)
    saved = file.checkpoints is not None
    parameters = {graph.arm.name: graph.base.parameters for graph in plan.arms}
    architectures = {graph.arm.name: graph.base.config.get("model_type") for graph in plan.arms}
    design = Design(
        name=file.name,
        description=file.description,
        arms=tuple(
            replace(
                arm_info(arm, by_name.get(arm.control or ""), plan.study.seeds(arm.name), file.has_base()),
                parameters=parameters.get(arm.name),
                architecture=architectures.get(arm.name) or "",
            )
            for arm in plan.study.arms
        ),
        seeds=plan.study.seeds(),
        looks=file.looks(),
        seed_counts={}
        if saved
        else {a: n for a, n in plan.study.seed_counts.items() if n < len(plan.study.seeds())},
        arm_seeds={arm: plan.study.seeds(arm) for arm in by_name} if saved else {},
        checkpoint_notes=plan.study.checkpoint_notes,
        evals=tuple(evals),
        contrasts=file.contrasts,
        runs=tuple(run for graph in plan.arms for run in reader.runs(graph)),
        failures=tuple(failures),
        details=tuple(details),
        provenance=_provenance(plan),
        precision=file.precision,
        precision_checks=tuple(reader.precision_checks()),
        unevenly_batched_evals=reader.unevenly_batched_evals(),
        paths_not_taken=reader.paths_not_taken(),
        diverged=tuple(dict.fromkeys((c.arm, c.seed, c.stage) for c in plan.evals.cells if c.key in lost)),
        size=_size(plan.study),
    )
    return with_mix_records(plan.study, Records(design, frame, tuple(completions), below))


def _size(study: Study) -> records.Size | None:
    if study.rung is None:
        return None
    file, split = study.file, list[str]()
    if drops_arms(file):
        # Another eval of the same rows would measure the luck of the choosing items again.
        goal = file.contrasts[goal_name(file) or ""].eval
        sources = {source for name in goal for source in file.evals[name].sources()}
        split = [name for name, spec in file.evals.items() if name in goal or sources & {*spec.sources()}]
    return records.Size(study.rung.name, last=not study.larger, split_evals=tuple(split))


def _detail_without(measurement: Measurement, unwanted: Collection[str]) -> dict[str, Any]:
    """The measurement's detail, with these items taken out of its counts of pairs."""
    gone = Counter(name for item in unwanted for name in measurement.tallies.get(item, ()))
    detail = measurement.detail
    return detail | {PREFERENCES: dict(Counter(detail[PREFERENCES]) - gone)} if gone else detail


def arm_info(arm: Arm, control: Arm | None, seeds: Sequence[int] = (), has_base: bool = True) -> ArmInfo:
    base, stages = arm.recipe.base, []
    for name, stage in arm.recipe.stages.items():
        parent = arm.parent(name) + (f"@{stage.at_step}" if stage.at_step else "")
        given = stage.model_fields_set - {"data", "kind"}
        dumped = stage.model_dump(mode="json", by_alias=True)
        settings = {key: value for key, value in dumped.items() if key in given}
        data = stage.describe_data()
        facts = stage.shared == 1, stage.skip, settings, arm.parents(name)[1:]
        stages.append(records.StageInfo(name, stage.kind, parent, data, *facts))
    changes = differences(arm, control) if control else ()
    return ArmInfo(
        name=arm.name,
        family=arm.family,
        label=arm.label,
        control=arm.control,
        base=base.describe() if has_base else "",
        base_tokens=0 if base.init else base.tokens_seen,
        factors=arm.factors,
        factor_values=arm.factor_values(),
        stages=tuple(stages),
        differences=tuple(records.Difference(*change) for change in changes),
        seed_bases={
            seed: base.of_seed(seed, at).describe()
            for at, seed in enumerate(seeds)
            if base.per_seed and not arm.runs
        },
    )


def _thinned(log: Sequence[dict[str, float]]) -> tuple[dict[str, float], ...]:
    """Means over runs of steps, so that a noisy curve is smoothed and not just sampled."""
    size = max(1, math.ceil(len(log) / _LOG_POINTS))
    runs = (log[start : start + size] for start in range(0, len(log), size))
    return tuple(
        {name: fmean(e[name] for e in run if name in e) for name in run[0] if name != "rows"}
        | {"step": run[-1]["step"]}
        for run in runs
    )


class _Reader:
    """Reads each node once, however many arms and seeds share it."""

    def __init__(self, plan: Plan, outcomes: dict[str, Outcome]) -> None:
        self._plan, self._outcomes = plan, outcomes
        self.manifest = cache(self._manifest)
        self.measurement, self._log = cache(self._measurement), cache(self._read_log)

    def _manifest(self, key: str) -> Manifest | None:
        """A node is checked again here, since hours may have passed since it was planned or computed."""
        store = self._plan.store
        if key not in self._plan.stored and not (key in self._outcomes and self._outcomes[key].ok):
            return store.find(key)
        manifest = store.manifest(key)
        if manifest and (damage := store.damage(manifest, thorough=False)):
            manifest = store.find(key)  # Another run may just have deleted its weights.
            if manifest is None:
                raise NodeError(f"{store.path(key)} is damaged: {damage}. Run again to compute it anew.")
        return manifest

    def result(self, key: str, result_type: type[Result]) -> Result | None:
        return result_of(self.manifest(key), result_type)

    def _measurement(self, key: str) -> Measurement:
        return read_measurement(self._plan.store.path(key)) if self.manifest(key) else Measurement()

    def _read_log(self, key: str) -> tuple[dict[str, float], ...]:
        path = self._plan.store.path(key) / "log.jsonl"
        return _thinned([json.loads(line) for line in path.read_text().splitlines()] if path.exists() else [])

    def runs(self, graph: ArmGraph) -> list[StageRun]:
        runs: list[StageRun] = []
        for seed, keys in graph.checkpoints.items():
            for name, planned in graph.stages.items():
                if graph.arm.runs and name == TRAIN:
                    runs += self._saved_run(graph.arm, seed, keys[name])
                    continue
                key, result = keys[name], self.result(keys[name], StageResult)
                if result is None:
                    continue
                cached = self._outcomes.get(key, Outcome("cached")).status == "cached"
                where = (graph.arm.name, seed, name, key, cached, str(self._plan.store.path(key)))
                if planned.stage.skip:
                    runs.append(StageRun(*where))
                    continue
                endless = [{"tokens": result["tokens"], "passes": None}] if planned.stage.source_kind else []
                uses = zip(planned.stage.sources(), endless or result.get("sources", ()), strict=False)
                # A stored result may hold more fields than the record has.
                sources = tuple(_SOURCE_USE.validate_python({"name": n, **use}) for n, use in uses)
                earlier = self._tokens_before(key, graph.arm)
                training: dict[str, Any] = {**result, "sources": sources, "earlier_tokens": earlier}
                counts = {
                    each["step"]: each["tokens"] for each in training.pop("saved", ()) if each["tokens"]
                }
                runs.append(StageRun(*where, records.Training(**training), self._log(key), counts))
        return runs

    def _saved_run(self, arm: Arm, seed: int, key: str) -> Iterator[StageRun]:
        run, spec = arm.runs[seed], self._plan.nodes[key].spec
        if run.end is not None and isinstance(spec, SavedSpec) and spec.outside:
            end = run.steps[run.end]
            training = records.Training(
                run.end or None, end.tokens, earlier_tokens=arm.recipe.base.tokens_seen
            )
            counts = {step: saved.tokens for step, saved in run.steps.items() if saved.tokens is not None}
            place = str(end) if end.revision else spec.outside.location
            yield StageRun(arm.name, seed, TRAIN, key, True, place, training, _thinned(run.log), counts)

    def precision_checks(self) -> Iterator[records.PrecisionCheck]:
        for key, node in self._plan.nodes.items():
            if isinstance(node.spec, PrecisionSpec) and (result := self.result(key, PrecisionResult)):
                yield records.PrecisionCheck(node.spec.model, **result)

    def unevenly_batched_evals(self) -> tuple[str, ...]:
        retries: dict[str, set[int]] = {}
        for cell in self._plan.evals.cells:
            if manifest := self.manifest(cell.key):
                retries.setdefault(cell.eval, set()).add(
                    manifest.result.get("placement", {}).get("retries", 0)
                )
        return tuple(name for name, counts in retries.items() if len(counts) > 1)

    def paths_not_taken(self) -> tuple[records.PathNotTaken, ...]:
        labels: dict[tuple[str, str, str], list[str]] = {}
        for key, node in self._plan.nodes.items():
            # The check of bf16 runs in fp32 on purpose.
            if not isinstance(node.spec, PrecisionSpec) and (manifest := self.manifest(key)):
                for name, reason in manifest.not_taken.items():
                    labels.setdefault((name, reason, node.kind), []).append(node.label)
        return tuple(records.PathNotTaken(*path, tuple(nodes)) for path, nodes in sorted(labels.items()))

    def _tokens_before(self, key: str, arm: Arm) -> int | None:
        total = 0 if arm.recipe.base.init else arm.recipe.base.tokens_seen
        nodes = self._plan.nodes
        while total is not None and nodes[key := nodes[key].inputs["parent"]].kind != "base":
            tokens = (self.result(key, StageResult) or StageResult()).get("tokens")
            total = None if tokens is None else total + tokens
        return total

    def left_out(self, name: str, items: list[Item]) -> set[str]:
        """The items of an eval that count for no arm, because some arm was trained on them."""
        return set(self._search(name, items)[0] or ()) if self._plan.study.file.decontaminate else set()

    def _search(self, name: str, items: list[Item]) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
        """The items that were found in training data, or None if that is unknown, and those too short."""
        evals = self._plan.evals
        scans = (
            [] if name in evals.of_training_data else [self.result(k, OverlapResult) for k in evals.overlaps]
        )
        covered = defaultdict[str, float](float)
        for match in (Overlap(**match) for scan in scans if scan for match in scan["found"]):
            covered[match.item] += match.covered
        least = _LEAST_OF_TEXT if evals_of(self._plan.study.file)[name].scores_whole_texts() else 0
        found = {item for item, share in covered.items() if share >= least}
        short = {item for scan in scans if scan for item in scan["unchecked"]} - found
        ids = {f"{evals.items[name]}/{item.id}": item.id for item in items}
        overlap, unchecked = (tuple(ids[key] for key in ids if key in keys) for keys in (found, short))
        return overlap if overlap or (scans and all(scans)) else None, unchecked

    def eval_info(
        self, name: str, items: list[Item], metrics: tuple[str, ...], baselines: dict[str, float]
    ) -> EvalInfo:
        spec, key = evals_of(self._plan.study.file)[name], self._plan.evals.items[name]
        judges = spec.judges()
        left_out = self.left_out(name, items)
        kept = [item for item in items if item.id not in left_out]
        clusters = {item.id: item.cluster for item in kept if item.cluster is not None}
        clusters = clusters if max(Counter(clusters.values()).values(), default=1) > 1 else {}
        # Other items are found in training data at each size, which must not move any into the third.
        units = [(clusters and item.cluster) or item.id for item in items] if self._plan.study.rung else []
        overlap, unchecked = self._search(name, items)
        found = set(overlap or ())
        measured = (self.manifest(cell.key) for cell in self._plan.evals.cells if cell.eval == name)
        precisions = {node.result.get("placement", {}).get("precision") for node in measured if node}
        unlike = self._by_tokenizer(name) if self._plan.evals.metrics[name] in spec.per_token else ()
        return EvalInfo(
            name=name,
            kind=spec.kind,
            metric=self._plan.evals.metrics[name],
            role=spec.role,
            label=spec.shown_label(),
            definitions={metric: text for metric in metrics if (text := spec.definition(metric))},
            sources=spec.sources(),
            rates=tuple(metric for metric in metrics if spec.is_rate(metric)),
            clusters=clusters,
            choosing=a_third(units),
            groups={item.id: item.group for item in kept if item.group is not None},
            overlap=overlap,
            overlap_left_out=bool(left_out),
            all_left_out=not kept,
            overlap_texts={
                item.id: spec.shown_prompt(item)[:_SHOWN_CHARS] for item in items if item.id in found
            },
            texts={item.id: records.kept_text(spec.shown_prompt(item), len(kept)) for item in kept},
            of_training_data=name in self._plan.evals.of_training_data,
            unchecked=unchecked,
            baselines=baselines,
            scale=spec.score_range(),
            precisions=tuple(sorted(precisions - {None})),
            better={metric: way for metric in metrics if (way := spec.direction(metric))},
            judges={spec.metric + ending: judge.kind for ending, judge in judges.items()},
            judge_window=max((judge.characters_read() or 0 for judge in judges.values()), default=0) or None,
            dropped=result["dropped"] if (result := self.result(key, ItemsResult)) else {},
            unlike_prompts=unlike,
            unlike_in=(records.TOKENIZER,) if unlike else (),
        )

    def _by_tokenizer(self, name: str) -> tuple[tuple[str, ...], ...]:
        """The groups of arms that have the same tokenizers where the eval runs, if there are several."""
        groups: dict[tuple[frozenset[str], ...], list[str]] = {}
        study, found = self._plan.study, self._plan.evals.vocabularies
        for arm in study.arms:
            own = tuple(found[arm.name, stage] for stage in measured_stages(study.file, name))
            groups.setdefault(own, []).append(arm.name)
        return tuple(map(tuple, groups.values())) if len(groups) > 1 else ()


def _failure(label: str, outcome: Outcome) -> records.Failure:
    kind: Any = outcome.status if outcome.status in ("non_finite", "blocked") else "error"
    return records.Failure(label, outcome.message, kind)


def _provenance(plan: Plan) -> dict[str, Any]:
    # A `--set` may hold an address with a secret in it.
    words = [word if "://" not in word else word.partition("://")[0] + "://…" for word in sys.argv[1:]]
    program = "forklab" if Path(sys.argv[0]).parent.name == "forklab" else Path(sys.argv[0]).name
    specs = [plan.study.file, *(arm.recipe for arm in plan.study.arms)]
    plugins = {plugin for spec in specs for part in spec.nested() if (plugin := plugin_of(type(part)))}
    packages = {package: metadata.version(package) for package in ("forklab", "torch", "transformers")}
    command, versions = shlex.join([program, *words]), {"python": platform.python_version(), **packages}
    facts = {"command": command, "versions": versions, "hardware": describe_machine(), "hashes": plan.hashes}
    return {**facts, "plugins": sorted(plugins)} if plugins else facts
