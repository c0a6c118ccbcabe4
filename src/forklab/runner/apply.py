"""Filters a corpus into kept and dropped documents, resumably, on one machine or a cluster.

Each task is a node, and the folder `_work` in the output is the store of these nodes.
"""

import json
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from filelock import Timeout

from forklab.curate.filter import filter_digest, load_reference, runs_models
from forklab.curate.likeness import Profile, Reference, warnings_about
from forklab.data.readers.files import format_of
from forklab.data.readers.folders import expand
from forklab.errors import InputError, NodeError, require, suggest
from forklab.executors.local import run_here
from forklab.executors.machine import Allocation, allocate_for_data, threads_each, visible_gpus
from forklab.executors.scheduler import Scheduler, Work
from forklab.executors.slurm import Bundle, check_slurm, run_bundles
from forklab.executors.worker import WarmWorkers
from forklab.nodes.node import Node, Outcome
from forklab.nodes.shard import PLAN, SIDES, Progress, ShardSpec, Share
from forklab.store.atomic import write_json, write_text
from forklab.store.keys import digest_of, node_key
from forklab.store.locks import file_lock
from forklab.store.store import Store
from forklab.store.upgrade import upgrade_apply_folder
from forklab.study.stages import Resources, check_sbatch_options

FORMAT = 1
WORK = "_work"
EXECUTORS = ("local", "slurm")
_OUTPUTS = (*SIDES, "summary.json")
_TASK_BYTES = 1_000_000_000
# Every task that shares a file must parse all of it, so more tasks than this would gain little,
# unless the filter runs a model.
_MAX_STRIPES = 8
_SLURM_MINUTES = 24 * 60
# A worker takes about as long to load a model as to run it on this much text on one core.
_MODEL_BYTES_PER_WORKER = 250_000
# A GPU reads text faster than one core can prepare it.
_WORKERS_PER_GPU = 4


def apply_filter(
    folder: Path | str,
    corpus: Sequence[Path | str] | Path | str,
    out: Path | str,
    *,
    workers: int | None = None,
    executor: str = "local",
    slurm: Mapping[str, str] | None = None,
    text_column: str | None = None,
    skip_bad_rows: bool = False,
    restart: bool = False,
    accept_unlike: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """Writes `kept/`, `dropped/` and, once they are complete, `summary.json`, which it returns.

    `workers` is the number of tasks at once. By default there is no limit on Slurm. Here there is one, or
    enough to use all cores or GPUs if the filter has embeddings or an encoder. If the corpus is unlike the
    labelled documents, the bound on the leak does not hold. The output is then written and `NodeError` is
    raised, unless `accept_unlike` is set.
    """
    if executor not in EXECUTORS:
        raise InputError(f"There is no executor '{executor}'. {suggest(executor, EXECUTORS)}")
    if slurm and executor != "slurm":
        raise InputError("--slurm has no effect without --executor slurm. Add that, or leave it out.")
    try:
        check_sbatch_options(slurm or {})
    except ValueError as error:
        raise InputError(f"--slurm: {error}.") from None
    folder, out = Path(folder).resolve(), Path(out).resolve()
    digest, files = filter_digest(folder), _corpus(corpus, out)
    identity = {"filter": digest, "corpus": files, "text_column": text_column}
    reference = load_reference(folder)
    _check_destination(out)
    require("orjson", "curate")
    if executor == "slurm":
        check_slurm()
    has_models = runs_models(folder)
    gpus = visible_gpus() if has_models else ()
    if workers is None and has_models and executor == "local":
        workers = _workers_for_models(files, gpus)
    with _lock(out / WORK / "lock", out):
        store = Store(out / WORK)
        store.create()
        upgrade_apply_folder(store.root)
        plan = _plan(out, store, identity, workers or 1, has_models, restart)
        nodes = [
            _node(ShardSpec(folder, out, number, Share(**share), skip_bad_rows), plan["run"])
            for number, share in enumerate(plan["shares"])
        ]
        pending, counts = _take_stock(nodes, store)
        if pending:
            (out / "summary.json").unlink(missing_ok=True)
            if resumed := sum(sum(task.documents.values()) for task in counts):
                progress(f"resuming after {resumed:,} documents")
            _compute(nodes, pending, store, executor, workers, gpus, slurm or {}, progress)
            pending, counts = _take_stock(nodes, store)
        if pending:
            raise NodeError(f"Some output went missing from {out} during the run. Run it again to resume.")
        if _corpus(corpus, out, warn=False) != files:
            raise InputError("The corpus changed while it was being filtered. Run again with --restart.")
        summary = _summarise(out, counts, plan, reference)
    if summary["unlike_calibration"] and not accept_unlike:
        raise NodeError(
            f"{' '.join(summary['warnings'])} The output is complete, in {out}. To use it without a bound, "
            "run again with --accept-unlike (in Python, accept_unlike=True), which filters nothing again."
        )
    return summary


def _corpus(corpus: Sequence[Path | str] | Path | str, out: Path, warn: bool = True) -> list[dict[str, Any]]:
    patterns = [corpus] if isinstance(corpus, str | Path) else corpus
    for pattern in patterns:
        if out.is_relative_to(Path(pattern).resolve()):
            raise InputError(f"{out} is inside the corpus {pattern}. Choose an --out outside it.")
    files = [file.absolute() for file in expand(patterns, warn=warn)]
    for file in files:
        format_of(file)
        if any(file.resolve().is_relative_to(out / name) for name in (*_OUTPUTS, WORK)):
            raise InputError(f"{file} is both input and output. Choose another --out.")
    return [
        {"path": str(file), "bytes": file.stat().st_size, "modified": file.stat().st_mtime_ns}
        for file in files
    ]


def _workers_for_models(files: list[dict[str, Any]], gpus: tuple[str, ...]) -> int:
    """Processes use the cores better than one model's threads do, but each has to load the model."""
    worthwhile = max(sum(file["bytes"] for file in files) // _MODEL_BYTES_PER_WORKER, 1)
    workers = min(allocate_for_data().jobs, worthwhile)
    return min(workers, _WORKERS_PER_GPU * len(gpus)) if gpus else workers


def _check_destination(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    for name in _OUTPUTS:
        if (out / name).exists() and not (out / WORK / PLAN).exists():
            raise InputError(f"{out / name} would be overwritten. Move it, or choose another --out.")


def _lock(path: Path, out: Path) -> AbstractContextManager[Any]:
    try:
        return file_lock(path).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another `apply` is writing to {out}. Wait, or choose another --out.") from None


def _plan(
    out: Path, store: Store, identity: dict[str, Any], workers: int, has_models: bool, restart: bool
) -> dict[str, Any]:
    """The plan of an earlier attempt at the same work, or a new one."""
    path = store.root / PLAN
    if path.exists() and not restart:
        advice = "Add --restart to replace that output, or choose another --out."
        try:
            plan = json.loads(path.read_bytes())
            if plan["format"] > FORMAT:
                raise InputError(f"{out} was written by a newer forklab. {advice}")
            changed = [part.replace("_", " ") for part, value in identity.items() if plan[part] != value]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. {advice}") from None
        if changed:
            raise InputError(f"The {' and '.join(changed)} changed since {out} was begun. {advice}")
        return plan
    most_stripes = workers if has_models else min(workers, _MAX_STRIPES)
    shares = list(map(asdict, _shares(identity["corpus"], workers, most_stripes, identity["text_column"])))
    plan = {"format": FORMAT, "run": secrets.token_hex(8), **identity, "shares": shares}
    with ExitStack() as locks:
        for lock in store.root.glob("locks/*.lock"):  # An earlier command's Slurm jobs may hold these.
            locks.enter_context(_lock(lock, out))
        (out / "summary.json").unlink(missing_ok=True)
        for side in SIDES:
            shutil.rmtree(out / side, ignore_errors=True)
        for key in {*store.stored_keys(), *store.stored_keys("work")}:
            store.discard(key)
            shutil.rmtree(store.work(key), ignore_errors=True)
        write_json(path, plan)
    return plan


def _shares(
    files: list[dict[str, Any]], workers: int, most_stripes: int, text_column: str | None
) -> list[Share]:
    """Groups small files into one task, and splits the rows of a large file among several."""
    target = max(min(sum(file["bytes"] for file in files) / workers, _TASK_BYTES), 1)
    groups: list[tuple[list[str], int]] = []
    for file in files:
        paths, size = groups.pop() if groups and groups[-1][1] + file["bytes"] <= target else ([], 0)
        paths.append(file["path"])
        groups.append((paths, size + file["bytes"]))
    shares = []
    for paths, size in groups:
        stripes = min(max(round(size / target), 1), most_stripes)
        shares += [Share(paths, stripe, stripes, text_column) for stripe in range(stripes)]
    return shares


def _node(task: ShardSpec, run: str) -> Node:
    identity = {"kind": task.kind, "run": run, "number": task.number}
    return Node(task.kind, node_key(identity), f"task {task.number}", identity, task)


def _take_stock(nodes: list[Node], store: Store) -> tuple[dict[str, Node], list[Progress]]:
    """The unfinished tasks, among them any whose output was lost, and the progress of every task."""
    pending, counts = {}, []
    for node in nodes:
        assert isinstance(node.spec, ShardSpec)
        stored = store.find(node.key)
        if stored and node.spec.output_is_whole(stored.result["lengths"]):
            counts.append(Progress(**stored.result))
        else:
            store.discard(node.key)
            pending[node.key] = node
            counts.append(node.spec.saved_progress(store.work(node.key)))
    return pending, counts


def _compute(
    nodes: list[Node],
    pending: dict[str, Node],
    store: Store,
    executor: str,
    workers: int | None,
    gpus: tuple[str, ...],
    slurm: Mapping[str, str],
    progress: Callable[[str], None],
) -> None:
    scheduler, done = Scheduler(pending), count(len(nodes) - len(pending) + 1)

    def finished(node: Node, outcome: Outcome) -> None:
        scheduler.finish(node.key, outcome)
        if outcome.ok:
            progress(f"{next(done)} of {len(nodes)} tasks done")
        elif executor == "local":  # Slurm's other jobs would go on, so there the error waits for them.
            _raise_failure(outcome)

    work = Work(store, store.root, scheduler, lambda node: None, finished, progress, WarmWorkers())
    if executor == "slurm":
        run_bundles(work, _bundles(nodes, pending, workers or len(nodes), slurm))
    else:
        jobs = min(workers or 1, len(pending))
        with closing(work.workers):
            run_here(work, scheduler.take, Allocation(jobs, ranks=1, threads=threads_each(jobs), gpus=gpus))
    for outcome in scheduler.outcomes.values():
        _raise_failure(outcome)


def _raise_failure(outcome: Outcome) -> None:
    if outcome.out_of_memory:
        raise NodeError("Out of memory. Lower --workers, or on Slurm raise --slurm mem, and run it again.")
    if not outcome.ok:
        raise (InputError if outcome.status == "bad_input" else NodeError)(outcome.message)


def _bundles(
    nodes: list[Node], pending: dict[str, Node], jobs: int, slurm: Mapping[str, str]
) -> dict[str, Bundle]:
    """Deals the tasks out to Slurm jobs. Finished tasks are dealt too, so a job keeps its name in a rerun."""
    options: dict[str, str | int] = {name.replace("_", "-"): value for name, value in slurm.items()}
    prefix = options.pop("job-name", "forklab-curate")
    if not any(name.startswith("mem") for name in options):
        options["mem-per-cpu"] = "2G"
    resources, bundles = Resources(minutes=_SLURM_MINUTES, slurm=options), {}
    for dealt in (nodes[job::jobs] for job in range(jobs)):
        name = f"{prefix}-{digest_of([node.key for node in dealt])[:12]}"
        if left := tuple(node for node in dealt if node.key in pending):
            bundles[name] = Bundle(name, left, (), resources, "--slurm")
    return bundles


def _summarise(
    out: Path, counts: list[Progress], plan: dict[str, Any], reference: Reference | None
) -> dict[str, Any]:
    documents: Counter[str] = Counter()
    characters: Counter[str] = Counter()
    profile = Profile()
    for progress in counts:
        documents.update(progress.documents)
        characters.update(progress.characters)
        profile.update(progress.profile)
    likeness = reference.compare(profile) if reference else None
    summary = {
        "format": FORMAT,
        "filter": plan["filter"],
        "input": documents.total(),
        "kept": documents["kept"],
        "dropped": documents.total() - documents["kept"],
        "reasons": {reason: documents[reason] for reason in sorted(documents) if reason != "kept"},
        "characters": dict(sorted(characters.items())),
        "unlike_calibration": likeness.unlike if likeness else None,
        "comparison": [asdict(gap) for gap in likeness.gaps] if likeness else [],
        "warnings": warnings_about(likeness),
    }
    write_text(out / "summary.json", json.dumps(summary, indent=2) + "\n")
    return summary
