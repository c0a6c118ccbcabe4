"""Submitting bundles of nodes to Slurm as jobs, and following the jobs through the store.

As many jobs as the cluster allows are submitted at once, so the work goes on if this process dies. A later
run finds the jobs by their names. Nothing relies on Slurm's accounting, which many clusters lack.
"""

import getpass
import json
import os
import re
import shutil
import signal
import subprocess
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from forklab.errors import InputError, NodeError, require
from forklab.executors.scheduler import Scheduler, Work
from forklab.executors.slurm_reasons import WaitWatch
from forklab.executors.worker import ranks_for
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import Node, Outcome
from forklab.redaction import SECRET_VARIABLE, redact
from forklab.store.atomic import read_json, write_json
from forklab.study.stages import Resources, has_control_character
from forklab.wording import counted

_SECONDS_BETWEEN_LOOKS = 5
_MOST_TRIES = 4
_MOST_REQUEUES = 1000
_DEFAULT_MINUTES = 240
_COLUMNS = "%i\t%T\t%j\t%r"  # Names and reasons may hold spaces.
_OFFLINE = "export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1"


@dataclass(frozen=True)
class Bundle:
    """The nodes that one job computes."""

    name: str  # The job's name, by which a later run finds the job again.
    nodes: tuple[Node, ...]
    needs: tuple[str, ...]  # The names of the bundles that must finish first.
    resources: Resources
    setting: str = "`resources`"  # Where the user chose the resources, for error messages.


def check_slurm() -> None:
    require("submitit", "slurm")
    for program in ("sbatch", "srun", "squeue"):
        if not shutil.which(program):
            raise InputError(f"--executor slurm needs `{program}`. Run it on a cluster's login node.")
    if queued_jobs() is None:
        raise InputError("Slurm does not answer `squeue`. Check the cluster, or leave out --executor slurm.")


def queued_jobs() -> dict[str, tuple[str, str]] | None:
    """This user's jobs as name -> (id, state), or None if Slurm cannot be asked just now."""
    rows = _list_jobs()
    return None if rows is None else {name: (id, state) for id, state, name, _ in rows}


def _list_jobs() -> list[list[str]] | None:
    """The id, state, name and reason of each job. Limits count an array's tasks, so each has a row."""
    if not shutil.which("squeue"):
        return None
    listing = subprocess.run(
        ["squeue", "--noheader", "--array", "--all", "--user", getpass.getuser(), "--format", _COLUMNS],
        capture_output=True,
        text=True,
    )
    rows = (line.split("\t", 3) for line in listing.stdout.splitlines())
    return None if listing.returncode else [row for row in rows if len(row) == 4]


class _QueueFull(NodeError):
    """Slurm refused a job because too many are submitted already."""


class _JobLimit:
    """How many jobs the user may have: `max_jobs`, or the cluster's limit once a refusal has shown it."""

    def __init__(self, max_jobs: int | None, note: Callable[[str], None]) -> None:
        self._most, self._note = max_jobs, note
        self._jobs, self._refused_at, self._announced = set[str](), set[str](), False
        self.waiting: dict[str, tuple[str, str]] = {}  # The id and squeue's reason of pending jobs, by name.

    def look(self) -> dict[str, tuple[str, str]] | None:
        """Counts the user's jobs, and returns them as `queued_jobs` does."""
        if (rows := _list_jobs()) is None:
            return None
        self._jobs = {id for id, *_ in rows}
        self.waiting = {name: (id, reason) for id, state, name, reason in rows if state == "PENDING"}
        return {name: (id, state) for id, state, name, _ in rows}

    def submit(self, submit: Callable[[], str]) -> str | None:
        """The job's id, or None if it must wait."""
        # After a refusal, the next try is when a job has ended. Others may share the limit, so it can vary.
        full = self._refused_at and self._refused_at <= self._jobs
        if not (full or (self._most and len(self._jobs) >= self._most)):
            try:
                self._jobs.add(id := submit())
                return id
            except _QueueFull:
                if not self._jobs:
                    raise
                self._refused_at = set(self._jobs)
        if not self._announced:
            self._announced = True
            self._note(
                f"The queue has room for no more than your {counted(len(self._jobs), 'job')}. The rest are "
                "submitted as those end, so keep this process running, or give the same command again later."
            )
        return None


def run_bundles(work: Work, bundles: dict[str, Bundle], ranks: int = 1, max_jobs: int | None = None) -> None:
    """Submits the bundles that are not in the queue, until all their nodes have ended."""
    for bundle in bundles.values():
        for node in bundle.nodes:  # An earlier run's failures get a new chance.
            (work.store.work(node.key) / "failure.json").unlink(missing_ok=True)
    scheduler, tries, limit = work.scheduler, Counter[str](), _JobLimit(max_jobs, work.note)
    waits_seen = WaitWatch(work.note)
    while bundles:
        # The queue is read before the store, so a job that ends in between is not mistaken for lost.
        queue = limit.look()
        for bundle in bundles.values():
            _notice(bundle, work)
        bundles = {
            n: b for n, b in bundles.items() if any(node.key not in scheduler.outcomes for node in b.nodes)
        }
        if queue is not None:
            _explain_waits(bundles, limit.waiting, waits_seen)
        for name, bundle in bundles.items():
            if queue is None or name in queue:
                continue
            waits = [queue[need][0] for need in bundle.needs if need in bundles and need in queue]
            if not waits and tries[name] == _MOST_TRIES:
                _give_up(bundle, work)
            elif any(node.key not in scheduler.outcomes for node in bundle.nodes):
                if not (id := limit.submit(partial(_submit, bundle, work, ranks, waits))):
                    break  # Later bundles may need this one.
                queue[name] = id, "PENDING"
                tries[name] += not waits
        if bundles:
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _explain_waits(bundles: dict[str, Bundle], waiting: dict[str, tuple[str, str]], watch: WaitWatch) -> None:
    """Says why jobs wait. Jobs that can never start are cancelled, or the next run would attach to them."""
    ours = {name: job for name, job in waiting.items() if name in bundles}
    stuck = watch.never_start({name: reason for name, (_, reason) in ours.items()})
    if not stuck:
        return
    first = bundles[next(iter(stuck))]
    reason, doomed = ours[first.name][1], set(stuck)
    for name, bundle in bundles.items():  # Each bundle comes after those that it needs.
        if doomed.intersection(bundle.needs):
            doomed.add(name)
    ids = [id for name, (id, _) in ours.items() if name in doomed]
    done = "were cancelled" if _cancel(ids) else f"must be cancelled first: scancel {' '.join(ids)}"
    raise NodeError(
        f"Slurm can never start the job for {first.nodes[0].label} (squeue's reason: {reason}). "
        f"{stuck[first.name]} in {first.setting}, and run again. "
        f"Such jobs, and those that wait for them, {done}."
    )


def _cancel(ids: list[str]) -> bool:
    return (
        bool(shutil.which("scancel"))
        and not subprocess.run(["scancel", *ids], capture_output=True).returncode
    )


def _notice(bundle: Bundle, work: Work) -> None:
    store, scheduler = work.store, work.scheduler
    for node in bundle.nodes:
        # Going in order, a node whose input failed is blocked and is not reported as failing too.
        inputs = (key for key in node.inputs.values() if key in scheduler.nodes)
        if node.key in scheduler.outcomes or any(key not in scheduler.outcomes for key in inputs):
            continue
        if (stored := store.find(node.key)) and not stored.pruned:
            work.finished(node, Outcome("done"))
        elif failure := read_json(store.work(node.key) / "failure.json"):
            work.finished(node, Outcome(**failure))
        elif (store.work(node.key) / "progress.json").exists():
            work.started(node)


def _give_up(bundle: Bundle, work: Work) -> None:
    logs = work.store.root / "slurm" / bundle.name
    message = f"Its job ended {_MOST_TRIES} times without a result. See the logs in {logs}."
    for node in bundle.nodes:
        if node.key not in work.scheduler.outcomes:
            work.finished(node, Outcome("error", message))


def _submit(bundle: Bundle, work: Work, ranks: int, waits: list[str]) -> str:
    import submitit

    nodes = [node for node in bundle.nodes if node.key not in work.scheduler.outcomes]
    parameters = _parameters(bundle, ranks, uses_ranks=any(node.spec.uses_ranks() for node in nodes))
    if waits:
        parameters["additional_parameters"] |= {
            "dependency": f"afterok:{':'.join(waits)}",
            "kill-on-invalid-dep": "yes",
        }
    folder = work.store.root / "slurm" / bundle.name
    if has_control_character(str(folder)):
        raise InputError(
            f"The path {str(folder)!r} has a control character, which sbatch cannot take. Rename it."
        )
    jobs = [Job(node, str(work.store.root), str(work.folder), parameters["cpus_per_task"]) for node in nodes]
    write_json(folder / "jobs.json", [job.to_stored_json() for job in jobs])
    if exported := parameters["additional_parameters"].get("export"):
        parameters["additional_parameters"]["export"] = _exported_by_name(str(exported))
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_REQUEUES)
    executor.update_parameters(**parameters)
    try:
        return executor.submit(RunBundle(), str(folder / "jobs.json")).job_id
    except submitit.core.utils.FailedJobError as error:
        refusal = f"Slurm refused the job for {nodes[0].label}: {str(error).strip()}."
        if _is_about_job_count(str(error)):
            raise _QueueFull(
                f"{refusal} You have no job to wait for. Check {bundle.setting}, "
                "or run again when there is room."
            ) from None
        raise NodeError(f"{refusal} Check {bundle.setting}.") from None


def _exported_by_name(option: str) -> str:
    """sbatch's `--export` is written into the job's script, so secrets pass through the environment."""
    entries = []
    for entry in option.split(","):
        name, _, value = entry.partition("=")
        if is_secret := redact(entry) != entry:
            os.environ[name] = value
        entries.append(name if is_secret else entry)
    if "ALL" not in entries and (ours := [name for name in os.environ if name.startswith(SECRET_VARIABLE)]):
        entries = [entry for entry in entries if entry not in ("NONE", "NIL")] + ours
    return ",".join(entries)


def _is_about_job_count(refusal: str) -> bool:
    """Slurm has one sentence for every broken policy, and usually names the limit on the line before."""
    if named := re.search(r"\b(?:QOS|Assoc|Max)[A-Z]\w+", refusal):
        return "SubmitJob" in named[0]
    return "job submit limit" in refusal or "Resource temporarily unavailable" in refusal


def _parameters(bundle: Bundle, ranks: int, uses_ranks: bool) -> dict[str, Any]:
    wanted = bundle.resources
    machines = (wanted.machines or 1) if uses_ranks else 1
    tasks = (wanted.gpus or max(1, ranks // machines)) if uses_ranks else 1
    minutes = wanted.minutes or _DEFAULT_MINUTES
    cpus = max(1, (wanted.cpus or 1) // tasks)
    # submitit spells sbatch's options with underscores, and takes True for an option without a value.
    options = {name.replace("-", "_"): True if value == "" else value for name, value in wanted.slurm.items()}
    if "job_name" in options:
        raise InputError(f"forklab finds its jobs by their names. Remove `job_name` from {bundle.setting}.")
    parameters = {
        "job_name": bundle.name,
        "nodes": machines,
        "ntasks_per_node": tasks,
        "cpus_per_task": cpus,
        "gpus_per_node": wanted.gpus or None,
        "mem": wanted.memory_gb and f"{wanted.memory_gb}G",
        "time": minutes,
        "signal_delay_s": min(90, 10 * minutes),
        "partition": wanted.partition,
        "account": wanted.account,
        "stderr_to_stdout": True,
        "srun_args": [
            "--kill-on-bad-exit=1",  # or the other ranks would wait for a dead one
            # Some releases of srun do not inherit this from sbatch, and give each task one CPU.
            f"--cpus-per-task={options.get('cpus_per_task', cpus)}",
        ],
        "setup": [_OFFLINE] if wanted.offline else None,
        "additional_parameters": {"requeue": True, **options},
    }
    return {name: value for name, value in parameters.items() if value is not None}


class RunBundle:
    """What runs inside a job."""

    def __call__(self, file: str) -> None:
        import submitit

        # submitit ignores this signal, which would let a cancelled job train on.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        several = int(os.environ.get("SLURM_NTASKS", "1")) > 1
        if several:
            # A job inherits the user's shell, whose port all jobs on one machine would then share.
            os.environ.pop("MASTER_PORT", None)
            ranks = submitit.helpers.TorchDistributedEnvironment()
            ranks.export(set_cuda_visible_devices=False, overwrite=True)
        else:
            os.environ["WORLD_SIZE"] = "1"
        jobs = {job.node.key: job for job in map(Job.from_json, json.loads(Path(file).read_bytes()))}
        scheduler = Scheduler({key: job.node for key, job in jobs.items()})
        run_id = uuid.uuid4().hex
        while node := scheduler.take():
            if node.spec.uses_ranks() or os.environ.get("SLURM_PROCID", "0") == "0":
                outcome = execute(replace(jobs[node.key], run_id=run_id), ranks_for(node))
                scheduler.finish(node.key, outcome)
                if several and not outcome.ok:
                    break
        if failures := [outcome.message for outcome in scheduler.outcomes.values() if not outcome.ok]:
            raise NodeError(failures[0])

    def checkpoint(self, file: str) -> Any:
        """On pre-emption or at the time limit: queue again. The store has all that resuming needs."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, file)
