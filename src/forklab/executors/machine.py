"""What this machine has, and how to share it among nodes. Nothing here imports torch."""

import ctypes
import gc
import math
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from forklab.errors import InputError
from forklab.nodes.evals import EvalSpec
from forklab.planning.estimate import stage_estimate
from forklab.planning.plan import Plan
from forklab.planning.timing import Machine
from forklab.train.memory import training_bytes

# A second thread slows down a model with fewer parameters than this.
_TINY_MODEL = 2_000_000
# Weights, gradients, moments and a reference, besides the libraries and the activations.
_BYTES_PER_PARAMETER, _BYTES_PER_PROCESS = 24, 1.5e9
_WORTH_RELEASING = 1e9
# What a job needs besides training: on the card for CUDA, the head and evals, and on the host for CUDA.
_GPU_BYTES_PER_JOB, _HOST_BYTES_PER_GPU_JOB = 4e9, 4e9


@dataclass(frozen=True)
class Allocation:
    jobs: int
    ranks: int
    threads: int  # of each process
    gpus: tuple[str, ...] = ()

    @property
    def jobs_per_gpu(self) -> int:
        return math.ceil(self.jobs * self.ranks / len(self.gpus)) if self.gpus else 1

    def with_larger_shares(self) -> "Allocation":
        """Half as many jobs on each GPU. The threads stay, since they are part of a node's placement."""
        return replace(self, jobs=max(1, self.jobs_per_gpu // 2 * len(self.gpus) // self.ranks))

    def describe(self) -> str:
        sharing = f", {self.jobs_per_gpu} on each GPU" if self.jobs_per_gpu > 1 else ""
        return f"{self.jobs} at a time{sharing}"

    def gpus_of(self, job: int) -> list[str]:
        return [
            self.gpus[(job * self.ranks + rank) % len(self.gpus)]
            for rank in range(self.ranks if self.gpus else 0)
        ]


def allocate(plan: Plan, jobs: int | None, ranks: int, jobs_per_gpu: int | None = None) -> Allocation:
    """Nodes side by side use a CPU better than threads do, as far as memory and the study's width allow.

    The answer depends on the whole study and not on what is left of it, so paired nodes agree.
    """
    cores, gpus, parameters = usable_cores(), visible_gpus(), plan.parameters or 10**9
    if gpus and ranks > len(gpus):
        raise InputError(f"--ranks {ranks} needs as many GPUs, and {len(gpus)} are visible. Lower it.")
    if jobs_per_gpu and not gpus:
        raise InputError("--jobs-per-gpu needs a GPU, and none is visible. Use --jobs on a CPU.")
    if jobs and jobs_per_gpu and jobs * ranks > jobs_per_gpu * len(gpus):
        raise InputError(
            f"--jobs {jobs} needs {jobs * ranks} places on GPUs, and --jobs-per-gpu {jobs_per_gpu} gives "
            f"{jobs_per_gpu * len(gpus)}. Lower the first, raise the second, or give only one of them."
        )
    if jobs is None:
        import psutil

        width = len(plan.stages.keys() - {plan.nodes[key].inputs["parent"] for key in plan.stages})
        memory = psutil.virtual_memory().total
        if gpus:
            # Each job keeps a core busy with launching kernels, and loads its model on the host.
            host = min(cores, int(memory / (8 * parameters + _HOST_BYTES_PER_GPU_JOB))) // len(gpus)
            # Ranks that wait for each other on shared cards could wait for ever.
            chosen = jobs_per_gpu or (1 if ranks > 1 else max(1, min(host, _jobs_that_fit_a_gpu(plan))))
            places = chosen * len(gpus)
        elif sys.platform == "darwin" and platform.machine() == "arm64":
            places = 1
        else:
            places = min(cores, int(memory / (parameters * _BYTES_PER_PARAMETER + _BYTES_PER_PROCESS)))
        jobs = max(1, min(width, places // ranks))
    return Allocation(jobs, ranks, 1 if parameters < _TINY_MODEL else threads_each(jobs * ranks), gpus)


def machine_for(plan: Plan) -> Machine:
    """What a run with no options would use."""
    allocation = allocate(plan, None, 1)
    return Machine(allocation.jobs, allocation.threads, len(allocation.gpus))


def threads_each(processes: int) -> int:
    """An equal share of the cores, and no more than OMP_NUM_THREADS allows."""
    threads, limit = max(1, usable_cores() // processes), os.environ.get("OMP_NUM_THREADS", "")
    return min(threads, int(limit)) if limit.isdigit() and int(limit) else threads


def _jobs_that_fit_a_gpu(plan: Plan) -> int:
    if any(isinstance(node.spec, EvalSpec) and node.spec.vllm for node in plan.nodes.values()):
        return 1  # vLLM's server takes most of a card.
    needs = [0.0]
    for graph in plan.arms:
        for planned in graph.stages.values():
            if not planned.spec or planned.spec.location:  # The stage is skipped, or only copies a model.
                continue
            tokens, steps = stage_estimate(plan, graph, planned).tokens, planned.stage.num_steps()
            step_tokens = tokens // steps if tokens and steps else None
            need = training_bytes(graph.base.config, graph.base.parameters or 0, step_tokens)
            # The user's own trainer may need any amount, and cannot be held to a share.
            if need is None or not graph.base.parameters or not planned.stage.trained:
                return 1
            needs.append(need)
    return int(_shareable_gpu_bytes() / (max(needs) + _GPU_BYTES_PER_JOB))


def _shareable_gpu_bytes() -> int:
    """The smallest card's memory, or 0 if a card is partitioned or admits one process only."""
    query = ["--query-gpu=memory.total,compute_mode,mig.mode.current", "--format=csv,noheader,nounits"]
    listing = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
    sizes = []
    for line in listing.splitlines():
        mebibytes, *modes = line.split(", ")
        shareable = mebibytes.isdigit() and "Default" in modes and "Enabled" not in modes
        sizes.append(int(mebibytes) * 2**20 if shareable else 0)
    return min(sizes, default=0)


def allocate_for_data() -> Allocation:
    import psutil

    fit = int(psutil.virtual_memory().total / _BYTES_PER_PROCESS)
    return Allocation(max(1, min(usable_cores(), fit)), ranks=1, threads=1)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def visible_gpus() -> tuple[str, ...]:
    if os.environ.get("FORKLAB_DEVICE", "cuda") != "cuda" or not shutil.which("nvidia-smi"):
        return ()
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in chosen.split(",") if name not in ("", "-1"))
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return tuple(str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines())))


def release_memory() -> None:
    """Between nodes: training keeps freed memory for speed, and the next node needs other sizes."""
    import psutil

    torch = sys.modules.get("torch")
    cuda = torch.cuda if torch and torch.cuda.is_initialized() else None
    if cuda or psutil.Process().memory_info().rss > _WORTH_RELEASING:
        gc.collect()
        if cuda:
            cuda.empty_cache()
        with suppress(OSError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)


def describe_machine() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{name}, {usable_cores()} cores, {len(visible_gpus())} GPUs, {platform.system()}"
