"""A stand-in for Slurm."""

import json
import shutil
from pathlib import Path

import pytest

from forklab.executors import slurm
from forklab.nodes.dispatch import Job, execute

submitit = pytest.importorskip("submitit")


class Cluster:
    """Stands in for squeue and sbatch. The oldest job runs at every second look."""

    def __init__(self, monkeypatch, limit=99, refusal="", others=0):
        self.limit, self.refusal, self.scripts, self.most, self.refused, self.looks = (
            limit,
            refusal,
            [],
            0,
            0,
            0,
        )
        self.queue = {f"7_{n}": ("another-study", None) for n in range(others)}
        monkeypatch.setattr(shutil, "which", lambda program: program in ("sbatch", "srun", "squeue"))
        monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_LOOKS", 0)
        monkeypatch.setattr(slurm, "_list_jobs", self.squeue)
        monkeypatch.setattr(submitit.core.utils.CommandFunction, "__call__", lambda call: self.sbatch(call))

    def squeue(self):
        self.looks += 1
        assert self.looks < 200
        if self.queue and self.looks % 2 and (file := self.queue.pop(next(iter(self.queue)))[1]):
            for job in json.loads(file.read_text()):
                assert execute(Job.from_json(job)).ok
        return [[id, "PENDING", name, "Priority"] for id, (name, _) in self.queue.items()]

    def sbatch(self, call):
        if len(self.queue) >= self.limit:
            self.refused += 1
            raise submitit.core.utils.FailedJobError(self.refusal)
        script = Path(call.command[-1])
        self.scripts.append(script.read_text())
        self.queue[str(len(self.scripts))] = script.parent.name, script.parent / "jobs.json"
        self.most = max(self.most, len(self.queue))
        return f"Submitted batch job {len(self.scripts)}"
