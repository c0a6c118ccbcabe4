"""The trackers, TensorBoard and W&B, and the feed that gives them the steps and scores in the store."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from rich.console import Console

from forklab.errors import InputError, require
from forklab.planning.eval_graph import EvalCell
from forklab.planning.graph import ArmGraph
from forklab.planning.plan import Plan
from forklab.redaction import redact, redact_value
from forklab.runner.collect import collect
from forklab.stats.indexing import index_scores
from forklab.stats.levels import metrics_of
from forklab.stats.lineage import split_step
from forklab.store.keys import digest_of
from forklab.study.arms import BASE
from forklab.study.checkpoints import TRAIN
from forklab.wording import counted

ArmSeed = tuple[str, int]

_TENSORBOARD_FILE = "events.out.tfevents.forklab"

_WANDB_SETTINGS = {
    # The command line, the console's output and git's remotes may all hold secrets.
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "disable_job_creation": True,
    # The process that logs is not the one that trains, so its use of the machine would mislead.
    "x_disable_stats": True,
    "silent": True,
    # By default an upload that cannot finish holds up the report for ever.
    "finish_timeout": 120,
    "finish_timeout_raises": True,
}
_WANDB_FIX = "Run `wandb login` or set WANDB_API_KEY, or set WANDB_MODE=offline to upload later."


@dataclass(frozen=True)
class Score:
    """One seed's mean on one metric. Its step is 0 for a stage that logs no steps, such as the base."""

    arm: str
    seed: int
    stage: str
    step: int
    tag: str
    value: float


class Feed:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._finished = plan, set(plan.stored)
        self._checkpoints = {
            (g.arm.name, seed): keys for g in plan.arms for seed, keys in g.checkpoints.items()
        }
        self._skipped = {(g.arm.name, name) for g in plan.arms for name, s in g.stages.items() if not s.spec}
        self._runs = {arm.name: arm.runs for arm in plan.study.arms}
        self._waiting: dict[tuple[str, int, str, str], list[EvalCell]] = {}
        for cell in plan.evals.cells:
            curve = (cell.arm, cell.seed, split_step(cell.stage)[0], cell.eval)
            self._waiting.setdefault(curve, []).append(cell)

    def finished(self, key: str) -> bool:
        if key not in self._finished and self.plan.store.find(key):
            self._finished.add(key)
        return key in self._finished

    def steps(self, key: str, start: int) -> list[dict[str, Any]]:
        """The numbers in a stage's log, from line `start` on. A resumed stage writes the same lines again."""
        folder = self.plan.store.path(key) if self.finished(key) else self.plan.store.work(key)
        try:
            lines = (folder / "log.jsonl").read_text().split("\n")[start:-1]
        except FileNotFoundError:
            return []
        entries = map(json.loads, lines)
        return [{name: v for name, v in entry.items() if isinstance(v, int | float)} for entry in entries]

    def awaiting_scores(self) -> set[ArmSeed]:
        return {(arm, seed) for (arm, seed, *_), cells in self._waiting.items() if cells}

    def new_scores(self, last: bool) -> list[Score]:
        """Gives a curve's scores in order, because trackers read a lower step as a restart."""
        ready = []
        for cells in self._waiting.values():
            while cells and (last or self._measured(cells[0])):
                ready.append(cells.pop(0))
        return sorted(self._scores(ready), key=lambda score: score.step) if ready else []

    def _measured(self, cell: EvalCell) -> bool:
        return all(map(self.finished, (cell.key, *cell.judges.values())))

    def _scores(self, cells: list[EvalCell]) -> Iterator[Score]:
        # The report's own code works out the means, on a plan that is cut down to these cells.
        records = collect(
            replace(self.plan, nodes={}, arms=[], evals=replace(self.plan.evals, cells=cells)), {}
        )
        for mean in metrics_of(index_scores(replace(records, design=replace(records.design, contrasts={})))):
            if mean.value is not None:
                stage, step = split_step(mean.stage)
                step = self._length(mean.arm, mean.seed, stage) if step is None else step
                yield Score(mean.arm, mean.seed, stage, step, f"eval/{mean.eval}/{mean.metric}", mean.value)

    def _length(self, arm: str, seed: int, stage: str) -> int:
        if stage == TRAIN and (run := self._runs[arm].get(seed)):
            return run.end or 0
        manifest = self.plan.store.manifest(self._checkpoints[arm, seed][stage])
        return (manifest.result.get("steps") or 0) if manifest and (arm, stage) not in self._skipped else 0


class Tracker(Protocol):
    name: str

    def start(self, feed: Feed) -> None:
        """Called once for each look of a study."""

    def send(self, scores: list[Score], last: bool) -> None:
        """Sends these scores, and the steps that the feed has gained."""

    def stop(self) -> None:
        """Lets go of whatever is still open, also after a failure."""


class TensorBoard:
    """One TensorBoard run for each arm, seed and stage. The files are written afresh from the store."""

    name = "TensorBoard"

    def __init__(self, folder: Path) -> None:
        require("tensorboard", "tensorboard")
        self._folder = folder

    def start(self, feed: Feed) -> None:
        for earlier in self._folder.glob(f"*/{_TENSORBOARD_FILE}"):
            earlier.unlink()
        self._feed, self._copied = feed, dict.fromkeys(feed.plan.stages, 0)

    def send(self, scores: list[Score], last: bool) -> None:
        for key in list(self._copied):
            finished, entries = self._feed.finished(key), self._feed.steps(key, self._copied[key])
            self._write(self._feed.plan.nodes[key].label, entries)
            self._copied[key] += len(entries)
            if finished:
                del self._copied[key]
        runs: dict[str, list[dict[str, Any]]] = {}
        for score in scores:
            label = f"{score.arm}/seed {score.seed}/{score.stage}"
            runs.setdefault(label, []).append({"step": score.step, score.tag: score.value})
        for label, entries in runs.items():
            self._write(label, entries)

    def stop(self) -> None:
        """No file stays open."""

    def _write(self, label: str, entries: list[dict[str, Any]]) -> None:
        # tensorboardX and torch's own writer both import torch, which a cached run must not do.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        if not entries:
            return
        folder = self._folder / re.sub(r"[^\w=,\[\]+-]+", "_", label)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _TENSORBOARD_FILE).open("ab") as file:
            for entry in entries:
                values = [Summary.Value(tag=tag, simple_value=entry[tag]) for tag in entry if tag != "step"]
                event = Event(wall_time=time.time(), step=entry["step"], summary=Summary(value=values))
                RecordWriter(file).write(event.SerializeToString())


@dataclass
class _Sent:
    """What one W&B run holds, as the store remembers it."""

    id: str
    keys: dict[str, str] = field(default_factory=dict)  # The node's key for each stage and measurement.
    steps: dict[str, int] = field(default_factory=dict)  # By stage.
    scores: dict[str, float] = field(default_factory=dict)  # By METRIC@STEP.
    rows: int = 0  # W&B's own step, which must never go back.
    folders: list[str] = field(default_factory=list)  # An offline run exists only in these folders.


@dataclass
class _Run:
    graph: ArmGraph
    seed: int
    sent: _Sent
    stages: dict[str, str]  # The keys of the stages whose logs may still grow.
    scores: list[Score] = field(default_factory=list)
    handle: Any = None


def _job_type(arm: str) -> str:
    """W&B limits a job type's length. A sweep's names differ at their ends, so a cut name gets a digest."""
    return arm if len(arm) <= 64 else f"{arm[:55]}-{digest_of(arm)[:8]}"


class WeightsAndBiases:
    """One W&B run for each arm and seed. The store remembers what each run has been sent.

    A study that has gained seeds, stages or evals adds to its runs. A study whose stages or evals have
    changed starts new runs, so that no curve mixes two recipes.
    """

    name = "W&B"

    def __init__(self, out: Path, console: Console) -> None:
        self._wandb, self._console = require("wandb", "wandb"), console
        try:
            settings = self._wandb.setup().settings
            # While the user has a run of their own, W&B declines to check the login again.
            online = settings.mode in ("online", "shared") and not self._wandb.run
            logged_in = not online or self._wandb.login(prompt=False, verify=True)
        except Exception as error:  # W&B's settings, service and client each have errors of their own.
            raise InputError(f"W&B cannot start: {redact(str(error))}\n{_WANDB_FIX}") from None
        if not logged_in:
            raise InputError(f"The study has `wandb: true`, but you are not logged in to W&B. {_WANDB_FIX}")
        self._disabled, self._offline = settings.mode == "disabled", settings.mode in ("offline", "dryrun")
        self._project, self._folder = settings.project or "forklab", os.environ.get("WANDB_DIR") or str(out)
        self._destination = ["wandb", self._offline, settings.base_url, settings.entity, self._project]
        self._runs: dict[ArmSeed, _Run] = {}

    def start(self, feed: Feed) -> None:
        self._feed, self._runs, self._written = feed, {}, 0
        measured: dict[ArmSeed, dict[str, str]] = {}
        for cell in feed.plan.evals.cells:
            keys = measured.setdefault((cell.arm, cell.seed), {})
            keys |= {f"{cell.stage}/{cell.eval}/judge{end}": key for end, key in cell.judges.items()}
            keys[f"{cell.stage}/{cell.eval}"] = cell.key
        self._first_user: dict[str, _Run] = {}
        for graph in () if self._disabled else feed.plan.arms:
            for seed, checkpoints in graph.checkpoints.items():
                who, stages = (
                    (graph.arm.name, seed),
                    {n: checkpoints[n] for n, s in graph.stages.items() if s.spec},
                )
                run = self._runs[who] = _Run(
                    graph, seed, self._recall(who, checkpoints | measured.get(who, {})), stages
                )
                for key in stages.values():
                    self._first_user.setdefault(key, run)

    def send(self, scores: list[Score], last: bool) -> None:
        for score in scores:
            if run := self._runs.get((score.arm, score.seed)):
                run.scores.append(score)
        unmeasured = self._feed.awaiting_scores()
        for who, run in list(self._runs.items()):
            done = last or (who not in unmeasured and all(map(self._feed.finished, run.stages.values())))
            if done or run.handle or self._has_begun(run):
                self._log(run)
            if done:
                self._close(self._runs.pop(who))
        if last and not self._disabled:
            where = (
                f"in {Path(self._folder, 'wandb')}" if self._offline else f"in the project {self._project}"
            )
            news = (
                f"{counted(self._written, 'run')} written {where}" if self._written else "nothing new to send"
            )
            self._console.print(f"W&B: {news}.", soft_wrap=True)

    def stop(self) -> None:
        for run in self._runs.values():
            with suppress(Exception):  # The failure that left the run open has been reported.
                self._close(run)
        self._runs = {}

    def _has_begun(self, run: _Run) -> bool:
        """Only the run's own stages count, or a shared stage would open all the study's runs at once."""
        own = ((name, key) for name, key in run.stages.items() if self._first_user[key] is run)
        return any(self._feed.steps(key, run.sent.steps.get(name, 0)) for name, key in own)

    def _log(self, run: _Run) -> None:
        sent = run.sent
        for name, key in list(run.stages.items()):
            finished = self._feed.finished(key)
            for entry in self._feed.steps(key, sent.steps.get(name, 0)):
                self._add_row(run, name, entry)
                sent.steps[name] = sent.steps.get(name, 0) + 1
            if finished:
                del run.stages[name]
        while run.scores:
            score = run.scores.pop(0)
            metric = f"{score.stage}/{score.tag}"
            if sent.scores.get(f"{metric}@{score.step}") != score.value:
                self._add_row(run, score.stage, {"step": score.step, score.tag: score.value})
                sent.scores[f"{metric}@{score.step}"] = score.value
            if run.handle:  # A score that was added for an earlier step must not stand as the final one.
                run.handle.summary[metric] = score.value

    def _add_row(self, run: _Run, stage: str, values: dict[str, Any]) -> None:
        if run.handle is None:
            self._open(run)
        run.handle.log({f"{stage}/{name}": v for name, v in values.items()}, step=run.sent.rows, commit=True)
        run.sent.rows += 1

    def _open(self, run: _Run) -> None:
        arm, file = run.graph.arm, self._feed.plan.study.file
        config = {"study": file.name, "arm": arm.name, "family": arm.family, "seed": run.seed}
        config |= {"control": arm.control, "factors": arm.factors | arm.factor_values()}
        config |= arm.recipe.model_dump(mode="json", by_alias=True, exclude_none=True)
        config |= file.model_dump(
            mode="json", by_alias=True, exclude_none=True, include={"precision", "evals"}
        )
        run.handle = self._wandb.init(
            id=run.sent.id,
            project=self._project,
            group=file.name,
            job_type=_job_type(arm.name),
            name=f"{arm.name}/seed {run.seed}",
            dir=self._folder,
            resume=None if self._offline else "allow",
            reinit="create_new",
            settings=self._wandb.Settings(**_WANDB_SETTINGS),
        )
        run.handle.config.update(redact_value(config), allow_val_change=True)
        # A process that was killed has sent more than the store remembers.
        run.sent.rows = max(run.sent.rows, run.handle.step)
        for stage in (BASE, *run.graph.stages):
            run.handle.define_metric(f"{stage}/step", hidden=True)
            run.handle.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    def _close(self, run: _Run) -> None:
        if run.handle is None:
            return
        handle, run.handle = run.handle, None
        run.sent.folders += [handle.settings.sync_dir] if self._offline else []
        # W&B shows a run as failed if the study was stopped before the run's last stage.
        handle.finish(exit_code=1 if run.stages else 0)
        store, topic = self._feed.plan.store, self._topic((run.graph.arm.name, run.seed))
        others = [known for known in store.recall(topic) or () if known["id"] != run.sent.id]
        store.remember(topic, [asdict(run.sent), *others])
        self._written += 1

    def _recall(self, who: ArmSeed, keys: dict[str, str]) -> _Sent:
        """The latest W&B run whose recorded keys all agree with `keys`, or else an empty run."""
        for sent in (_Sent(**known) for known in self._feed.plan.store.recall(self._topic(who)) or ()):
            if all(sent.keys.get(name, key) == key for name, key in keys.items()):
                sent.keys |= keys
                return sent if all(Path(f).is_dir() for f in sent.folders) else _Sent(sent.id, sent.keys)
        return _Sent(digest_of([self._feed.plan.study.file.name, who, keys])[:16], keys)

    def _topic(self, who: ArmSeed) -> list[Any]:
        return [*self._destination, self._feed.plan.study.file.name, *who]
