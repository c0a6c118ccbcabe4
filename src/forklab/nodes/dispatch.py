"""Computing one node under its lock, and publishing it whole or not at all."""

import gc
import logging
import os
import platform
import shutil
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from forklab.errors import InputError, NodeError, NonFiniteLoss
from forklab.model import shortcuts
from forklab.nodes.base_model import BaseModelSpec, TokenizerSpec
from forklab.nodes.data.fitting import FilterSpec
from forklab.nodes.data.scans import OverlapPartSpec, OverlapSpec, RowsReadSpec
from forklab.nodes.data.tokens import DataSpec, TokensPartSpec
from forklab.nodes.evals import CheckSpec, ColumnsSpec, EvalSpec, ItemsSpec, JudgeSpec
from forklab.nodes.file_guard import FileGuard
from forklab.nodes.node import Node, NodeSpec, Outcome, Outside, Workspace
from forklab.nodes.precision import PrecisionSpec
from forklab.nodes.saved import SavedSpec, check_unchanged, outside_inputs
from forklab.nodes.shard import ShardSpec
from forklab.nodes.stage import OptimiserSpec, SnapshotSpec, StageSpec
from forklab.redaction import hide_secrets, move_secrets, restore_secrets, secrets_in
from forklab.store.atomic import write_json
from forklab.store.disk import store_advice
from forklab.store.store import Store
from forklab.train.ranks import Ranks
from forklab.turns import giving_way, in_company
from forklab.user_code import exit_as_error, importing_from

_SPECS = (
    *(FilterSpec, TokenizerSpec, BaseModelSpec, DataSpec, ItemsSpec, CheckSpec, OverlapSpec),
    *(RowsReadSpec, PrecisionSpec, StageSpec, SnapshotSpec, OptimiserSpec, EvalSpec, JudgeSpec, ColumnsSpec),
    *(TokensPartSpec, OverlapPartSpec, ShardSpec, SavedSpec),
)
_SECONDS_BETWEEN_REPORTS = 0.25
_MAX_RETRIES = 6
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")


@dataclass(frozen=True)
class Job:
    """A node, and where and how it runs."""

    node: Node
    store: str
    folder: str  # The study's folder.
    threads: int = 1
    jobs_per_gpu: int = 1
    retries: int = 0  # Each follows running out of memory, and halves the batch.
    run_id: str = ""  # The jobs that share it hash a large input once between them.

    def to_stored_json(self) -> dict[str, Any]:
        """For a file. Secrets go into this process's environment, which the reader must inherit."""
        return move_secrets(self.to_json(), os.environ)

    def to_json(self) -> dict[str, Any]:
        spec = _adapter(self.node.kind).dump_python(self.node.spec, mode="json", by_alias=True)
        outside = {key: asdict(place) for key, place in self.node.outside.items()}
        return vars(self) | {"node": vars(self.node) | {"spec": spec, "outside": outside}}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Job":
        content = restore_secrets(content, os.environ)
        node = content["node"]
        parsed = {"spec": _adapter(node["kind"]).validate_python(node["spec"]), "after": tuple(node["after"])}
        parsed["outside"] = {key: Outside(**place) for key, place in node.get("outside", {}).items()}
        fields: dict[str, Any] = content | {"node": Node(**node | parsed)}
        return Job(**fields)


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(next(spec for spec in _SPECS if spec.kind == kind))


def execute(job: Job, ranks: Ranks = Ranks()) -> Outcome:  # noqa: B008
    """All ranks call this together. After a failure they are out of step, and must not go on."""
    while True:
        outcome = _attempt(job, ranks)
        if not (outcome.out_of_memory and ranks.world_size == 1 and (smaller := smaller_batch(job))):
            break
        job = smaller
        gc.collect()  # The failed attempt's models are in reference cycles.
    failure = Store(job.store).work(job.node.key) / "failure.json" if not outcome.ok else None
    with suppress(OSError):
        # The first rank to fail has the cause; the others only lose touch with it.
        if failure and not failure.exists():
            write_json(failure, asdict(outcome))
    return outcome


def smaller_batch(job: Job) -> Job | None:
    """The next try after running out of memory, if any. On a shared GPU, a larger share is tried first."""
    stage = job.node.spec.stage if isinstance(job.node.spec, StageSpec) else None
    has_batches = stage.trained if stage else not job.node.spec.prepares
    if not has_batches or job.jobs_per_gpu > 1 or job.retries == _MAX_RETRIES:
        return None
    logging.getLogger(__name__).warning(
        "%s ran out of memory. Trying again with 1/%d as much in each pass.", job.node.label, 2 << job.retries
    )
    return replace(job, retries=job.retries + 1)


def _attempt(job: Job, ranks: Ranks) -> Outcome:
    store, node = Store(job.store, run_id=job.run_id), job.node
    guard = FileGuard(node, Path(job.folder), store)
    try:
        with ExitStack() as held, exit_as_error():
            if ranks.is_main:
                lock = store.lock(node.key)
                with giving_way():  # Another run of the study may hold it for as long as the node takes.
                    held.enter_context(lock)
            if ranks.gather(ranks.is_main and _begin(job, store, guard))[0]:
                _compute(job, ranks, guard)
                return Outcome("done")
        return Outcome("cached")
    except Exception as error:  # whatever went wrong, it stops this node alone
        outcome = _failure(error, job, store.work(node.key))
        outcome = replace(outcome, message=_without_secrets(outcome.message, job))
        if ranks.is_main:  # on a full disk, half a checkpoint is room that is needed
            shutil.rmtree(store.work(node.key) / "out", ignore_errors=True)
        return outcome


def _begin(job: Job, store: Store, guard: FileGuard) -> bool:
    """Whether the node still has to be computed. If so, checks its inputs and clears its output folder."""
    stored, work = store.find(job.node.key), store.work(job.node.key)
    if stored and not stored.pruned:
        return False
    for key in job.node.inputs.values():
        manifest = store.manifest(key)
        damage = "it is missing" if manifest is None or manifest.pruned else store.damage(manifest)
        if damage:
            if manifest and not manifest.pruned:
                store.discard(key)
            raise NodeError(f"Its input {key} cannot be used: {damage}. Run again to compute that anew.")
    guard.start()
    guard.discard_doubtful_work()
    shutil.rmtree(work / "out", ignore_errors=True)
    (work / "out").mkdir(parents=True)
    for name in ("failure.json", "progress.json"):
        (work / name).unlink(missing_ok=True)
    write_json(work / "label.json", job.node.label)
    return True


def _result_of(spec: NodeSpec, space: Workspace) -> Mapping[str, Any]:
    if isinstance(spec, StageSpec) and spec.stage.trained:
        from forklab.nodes.training import train_stage

        return train_stage(spec, space)
    return spec.compute(space)


def _compute(job: Job, ranks: Ranks, guard: FileGuard) -> None:
    if not ranks.is_main:
        guard.start()

    def check() -> None:
        guard.check()
        for outside in job.node.outside.values():
            check_unchanged(outside)

    # The check also covers the snapshots that a stage publishes on its way.
    store = Store(job.store, before_publishing=check, run_id=job.run_id)
    node, work = job.node, store.work(job.node.key)
    progress = _Progress(work / "progress.json") if ranks.is_main else lambda *_: None
    space = Workspace(
        node, store, Path(job.folder), work, work / "out", job.threads, ranks, progress, guard.note_outputs
    )
    began = time.time()
    with (
        guard.watching(),
        importing_from(guard.sources),
        _halved_batches(job.retries),
        shortcuts.collect() as not_taken,
        outside_inputs(space),
    ):
        result = dict(_result_of(node.spec, replace(space, retries=job.retries)))
    if "placement" in result:
        result["placement"] |= {"jobs_per_gpu": job.jobs_per_gpu} if job.jobs_per_gpu > 1 else {}
        result["placement"] |= {"shared_process": True} if in_company() else {}
        result["placement"] |= {"retries": job.retries} if job.retries else {}
    ranks.barrier()
    if ranks.is_main:
        # For a budget of `minutes`, and for the plans of later studies.
        store.remember(("ran", node.key), [began, time.time(), platform.node()])
        store.publish(space.out, node.key, node.label, node.identity, result, not_taken)
        shutil.rmtree(work, ignore_errors=True)


@contextmanager
def _halved_batches(count: int) -> Iterator[None]:
    if count:
        from forklab.model.device import set_halvings

        set_halvings(count)
    try:
        yield
    finally:
        # A stage also sets them, to repeat a record. A node that uses no model must not import torch.
        if device := sys.modules.get("forklab.model.device"):
            device.set_halvings(0)


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """It looks at causes too, since an error in the user's code or in loading is wrapped in one of ours."""
    if error is None:
        return False
    named = isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return named or isinstance(error, MemoryError) or _ran_out_of_memory(error.__context__)


def _failure(error: Exception, job: Job, work: Path) -> Outcome:
    if _ran_out_of_memory(error):
        tried = f", even with 1/{1 << job.retries} as much in each pass" if job.retries else ""
        fix = "Lower --jobs or the stage's micro_batch_tokens, or set activation_checkpointing."
        return Outcome("error", f"Out of memory{tried}. {fix}", out_of_memory=True)
    if isinstance(error, InputError | NodeError):
        bad_input = isinstance(error, InputError) and job.node.spec.prepares
        return Outcome(
            "bad_input" if bad_input else "non_finite" if isinstance(error, NonFiniteLoss) else "error",
            str(error),
        )
    if advice := store_advice(error, Path(job.store)):
        return Outcome("error", advice)
    with suppress(OSError):
        work.mkdir(parents=True, exist_ok=True)
        (work / "traceback.txt").write_text(_without_secrets(traceback.format_exc(), job))
    return Outcome("error", f"{type(error).__name__}: {error} (details in {work / 'traceback.txt'})")


def _without_secrets(text: str, job: Job) -> str:
    """An error may quote a secret of the node's settings or of the environment, without its name."""
    settings = job.node.spec.settings()
    return hide_secrets(text, secrets_in([settings.model_dump(mode="json") if settings else {}], os.environ))


class _Progress:
    """Written to the store, where the run's display and `forklab status` read it."""

    def __init__(self, file: Path) -> None:
        self._file, self._reported = file, 0.0
        self._first: tuple[float, int] | None = None

    def __call__(self, done: int, total: int | None, note: str = "") -> None:
        now = time.monotonic()
        began, done_then = self._first = self._first or (now, done)
        if now - self._reported >= _SECONDS_BETWEEN_REPORTS:
            left = (now - began) / (done - done_then) * (total - done) if total and done > done_then else None
            write_json(self._file, {"done": done, "total": total, "seconds_left": left, "note": note})
            self._reported = now
