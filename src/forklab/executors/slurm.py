"""Submitting a plan's pending nodes to Slurm, and following them through the store.

As much of the tree as the cluster allows is submitted at once, so it goes on if this process dies. A later
run finds the jobs by their names. Nothing relies on Slurm's accounting, which many clusters lack.
"""

import getpass
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from forklab.errors import InputError, NodeError, require
from forklab.executors.bundles import Bundle, bundle_data, bundle_nodes, is_data_job, kept_from_jobs
from forklab.executors.executor import Work
from forklab.executors.fetch import fetch_for_jobs
from forklab.executors.local import run_here
from forklab.executors.machine import allocate
from forklab.executors.scheduler import Scheduler
from forklab.nodes.dispatch import Job
from forklab.nodes.node import Node, Outcome
from forklab.planning.plan import Plan
from forklab.store.atomic import read_json, write_json
from forklab.wording import counted, some

_SECONDS_BETWEEN_LOOKS = 5
_MOST_TRIES = 4
_MOST_REQUEUES = 1000
_DEFAULT_MINUTES = 240
_OFFLINE = "export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1"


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
    return None if rows is None else {name: (id, state) for id, state, name in rows}


def _list_jobs() -> list[list[str]] | None:
    """The id, state and name of each. A limit counts every task of an array, so each has a row."""
    if not shutil.which("squeue"):
        return None
    listing = subprocess.run(
        ["squeue", "--noheader", "--array", "--all", "--user", getpass.getuser(), "--format", "%i %T %j"],
        capture_output=True,
        text=True,
    )
    rows = (line.split(" ", 2) for line in listing.stdout.splitlines())
    return None if listing.returncode else [row for row in rows if len(row) == 3]


class _QueueFull(NodeError):
    """Slurm refused a job for the number that are submitted already."""


class _JobLimit:
    """The study's limit on the user's jobs, or the cluster's once a refusal has shown it."""

    def __init__(self, work: Work) -> None:
        self._most, self._display = work.plan.study.file.resources.max_jobs, work.display
        self._jobs, self._refused_at, self._announced = set[str](), set[str](), False

    def look(self) -> dict[str, tuple[str, str]] | None:
        """Counts the user's jobs, and returns them as `queued_jobs` does."""
        if (rows := _list_jobs()) is None:
            return None
        self._jobs = {id for id, _, _ in rows}
        return {name: (id, state) for id, state, name in rows}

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
            self._display.note(
                f"The queue has room for no more than your {counted(len(self._jobs), 'job')}. The rest are "
                "submitted as those end, so keep this process running, or give the same command again later."
            )
        return None


def run_on_slurm(work: Work) -> None:
    plan, scheduler = work.plan, work.scheduler
    for key in plan.pending:  # an earlier run's failures get a new chance
        (plan.store.work(key) / "failure.json").unlink(missing_ok=True)
    data_first = any(is_data_job(plan, node) for node in plan.pending.values())
    order = ", and training is submitted once the data is ready" * data_first
    work.display.announce(f"on Slurm; its jobs go on if this process ends{order}")
    if sources := kept_from_jobs(plan):
        work.display.note(
            f"The jobs are offline, so this machine reads {some(sources)} from the Hub, "
            f"{counted(work.jobs or 1, 'part')} at a time; keep it running until training is submitted. "
            "`forklab plan` gives the CPU time. To go faster, raise --jobs, or name a partition that has "
            "the network in `data_resources`."
        )
    large: list[Node] = []

    def take_small() -> Node | None:
        while (node := scheduler.take(training=False)) and is_data_job(plan, node):
            large.append(node)
        return node

    while True:
        # A login node is shared, so the preparation there takes one process unless the user asks for more.
        run_here(work, take_small, allocate(plan, work.jobs or 1, 1))
        if not large:
            break
        _follow(bundle_data(plan, large), work)
        large.clear()
    fetch_for_jobs(plan)
    _follow(bundle_nodes(plan), work)


def _follow(bundles: dict[str, Bundle], work: Work) -> None:
    """Submits the bundles that are not in the queue, until all their nodes have ended."""
    plan, scheduler, tries = work.plan, work.scheduler, Counter[str]()
    limit = _JobLimit(work)
    while bundles:
        # The queue before the store: a job that ends between the two is then not mistaken for lost.
        queue = limit.look()
        for bundle in bundles.values():
            _notice(bundle, work)
        bundles = {
            n: b for n, b in bundles.items() if any(node.key not in scheduler.outcomes for node in b.nodes)
        }
        for name, bundle in bundles.items():
            if queue is None or name in queue:
                continue
            waits = [queue[need][0] for need in bundle.needs if need in bundles and need in queue]
            if not waits and tries[name] == _MOST_TRIES:
                _give_up(bundle, work)
            elif any(node.key not in scheduler.outcomes for node in bundle.nodes):
                if not (id := limit.submit(partial(_submit, bundle, plan, scheduler, work.ranks, waits))):
                    break  # Those that follow may need this one.
                queue[name] = id, "PENDING"
                tries[name] += not waits
        if bundles:
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _notice(bundle: Bundle, work: Work) -> None:
    store, scheduler = work.plan.store, work.scheduler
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
            work.display.start(node)


def _give_up(bundle: Bundle, work: Work) -> None:
    logs = work.plan.store.root / "slurm" / bundle.name
    message = f"Its job ended {_MOST_TRIES} times without a result. See the logs in {logs}."
    for node in bundle.nodes:
        if node.key not in work.scheduler.outcomes:
            work.finished(node, Outcome("error", message))


def _submit(bundle: Bundle, plan: Plan, scheduler: Scheduler, ranks: int, waits: list[str]) -> str:
    import submitit

    from forklab.executors.slurm_job import RunBundle

    nodes = [node for node in bundle.nodes if node.key not in scheduler.outcomes]
    parameters = _parameters(bundle, ranks, uses_ranks=any(node.spec.uses_ranks() for node in nodes))
    if waits:
        parameters["additional_parameters"] |= {
            "dependency": f"afterok:{':'.join(waits)}",
            "kill-on-invalid-dep": "yes",
        }
    folder = plan.store.root / "slurm" / bundle.name
    jobs = [
        Job(node, str(plan.store.root), str(plan.study.folder), parameters["cpus_per_task"]) for node in nodes
    ]
    write_json(folder / "jobs.json", [job.to_json() for job in jobs])
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_REQUEUES)
    executor.update_parameters(**parameters)
    try:
        return executor.submit(RunBundle(), str(folder / "jobs.json")).job_id
    except submitit.core.utils.FailedJobError as error:
        refusal = f"Slurm refused the job for {nodes[0].label}: {str(error).strip()}."
        if _is_about_job_count(str(error)):
            raise _QueueFull(
                f"{refusal} You have no job to wait for. Check `resources`, or run again when there is room."
            ) from None
        raise NodeError(f"{refusal} Check `resources`.") from None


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
            f"--cpus-per-task={wanted.slurm.get('cpus_per_task', cpus)}",
        ],
        "setup": [_OFFLINE] if wanted.offline else None,
        "additional_parameters": {"requeue": True, **wanted.slurm},
    }
    return {name: value for name, value in parameters.items() if value is not None}
