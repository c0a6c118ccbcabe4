"""What this machine has, and how to share it among nodes. Nothing here imports torch."""

import ctypes
import gc
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from forklab.errors import InputError
from forklab.planning.plan import Plan

# A second thread slows such a model down.
_TINY_MODEL = 2_000_000
# Weights, gradients, moments and a reference, besides the libraries and the activations.
_BYTES_PER_PARAMETER, _BYTES_PER_PROCESS = 24, 1.5e9
_WORTH_RELEASING = 1e9


@dataclass(frozen=True)
class Allocation:
    jobs: int
    ranks: int
    threads: int  # of each process
    gpus: tuple[str, ...] = ()

    def gpus_of(self, job: int) -> list[str]:
        return [
            self.gpus[(job * self.ranks + rank) % len(self.gpus)]
            for rank in range(self.ranks if self.gpus else 0)
        ]


def allocate(plan: Plan, jobs: int | None, ranks: int) -> Allocation:
    """Nodes side by side use a CPU better than threads do, as far as memory and the study's width allow.

    The answer depends on the whole study and not on what is left of it, so paired nodes agree.
    """
    cores, gpus, parameters = usable_cores(), visible_gpus(), plan.parameters or 10**9
    if gpus and ranks > len(gpus):
        raise InputError(f"--ranks {ranks} needs as many GPUs, and {len(gpus)} are visible. Lower it.")
    if jobs is None:
        import psutil

        width = len(plan.stages.keys() - {plan.nodes[key].inputs["parent"] for key in plan.stages})
        fit = int(psutil.virtual_memory().total / (parameters * _BYTES_PER_PARAMETER + _BYTES_PER_PROCESS))
        apple_gpu = sys.platform == "darwin" and platform.machine() == "arm64"
        jobs = max(1, min(width, (len(gpus) or (1 if apple_gpu else min(cores, fit))) // ranks))
    threads = 1 if parameters < _TINY_MODEL else max(1, cores // (jobs * ranks))
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return Allocation(
        jobs, ranks, min(threads, int(limit)) if limit.isdigit() and int(limit) else threads, gpus
    )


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

    if psutil.Process().memory_info().rss > _WORTH_RELEASING:
        gc.collect()
        with suppress(OSError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)


def describe_machine() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{name}, {usable_cores()} cores, {len(visible_gpus())} GPUs, {platform.system()}"
