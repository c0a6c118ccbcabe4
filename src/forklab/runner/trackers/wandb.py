"""One Weights & Biases run for each arm and seed.

The store remembers what each run has been sent. A study that has gained seeds, stages or evals adds to its
runs. One whose stages or evals have changed starts others, so that no curve mixes two recipes.
"""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console

from forklab.errors import InputError, require
from forklab.planning.graph import ArmGraph
from forklab.redaction import redact, redact_value
from forklab.runner.trackers.feed import ArmSeed, Feed, Score
from forklab.store.keys import digest_of
from forklab.study.arms import BASE
from forklab.wording import counted

_SETTINGS = {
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
_WAY_OUT = "Run `wandb login` or set WANDB_API_KEY, or set WANDB_MODE=offline to upload later."


@dataclass
class _Sent:
    """What one run holds, as the store remembers it."""

    id: str
    keys: dict[str, str] = field(default_factory=dict)  # Of the node behind each stage and measurement.
    steps: dict[str, int] = field(default_factory=dict)  # By stage.
    scores: dict[str, float] = field(default_factory=dict)  # By METRIC@STEP.
    rows: int = 0  # W&B's own step, which must never go back.
    folders: list[str] = field(default_factory=list)  # Offline, these are all that there is of the run.


@dataclass
class _Run:
    graph: ArmGraph
    seed: int
    sent: _Sent
    stages: dict[str, str]  # The keys of those whose logs may still grow.
    scores: list[Score] = field(default_factory=list)
    handle: Any = None


def _job_type(arm: str) -> str:
    """W&B limits its length. A sweep's names differ at their ends, so a digest keeps cut ones apart."""
    return arm if len(arm) <= 64 else f"{arm[:55]}-{digest_of(arm)[:8]}"


class WeightsAndBiases:
    name = "W&B"

    def __init__(self, out: Path, console: Console) -> None:
        self._wandb, self._console = require("wandb", "wandb"), console
        try:
            settings = self._wandb.setup().settings
            # While the user has a run of their own, W&B declines to check the login again.
            online = settings.mode in ("online", "shared") and not self._wandb.run
            logged_in = not online or self._wandb.login(prompt=False, verify=True)
        except Exception as error:  # W&B's settings, service and client each have errors of their own.
            raise InputError(f"W&B cannot start: {redact(str(error))}\n{_WAY_OUT}") from None
        if not logged_in:
            raise InputError(f"The study has `wandb: true`, but you are not logged in to W&B. {_WAY_OUT}")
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
            with suppress(Exception):  # The failure that left it open has been reported.
                self._close(run)
        self._runs = {}

    def _has_begun(self, run: _Run) -> bool:
        """Only its own stages count, or a shared one would open all the runs of a study at once."""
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
            settings=self._wandb.Settings(**_SETTINGS),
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
        """The latest run that agrees with these nodes in all that it holds, or else an empty one."""
        for sent in (_Sent(**known) for known in self._feed.plan.store.recall(self._topic(who)) or ()):
            if all(sent.keys.get(name, key) == key for name, key in keys.items()):
                sent.keys |= keys
                return sent if all(Path(f).is_dir() for f in sent.folders) else _Sent(sent.id, sent.keys)
        return _Sent(digest_of([self._feed.plan.study.file.name, who, keys])[:16], keys)

    def _topic(self, who: ArmSeed) -> list[Any]:
        return [*self._destination, self._feed.plan.study.file.name, *who]
