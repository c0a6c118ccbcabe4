"""Checkpoints within a stage, from which training resumes with bit-identical results.

Data and random draws are functions of the step, so weights, moments and the log are all there is to save.
"""

import json
import shutil
import time
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from forklab.store.atomic import flush_to_disk, read_json, write_json
from forklab.store.keys import digest_of, file_digest
from forklab.train.ranks import Ranks

_SECONDS_BETWEEN_SAVES = 60
_MAX_SHARE_OF_TIME_SAVING = 1 / 30

Log = list[dict[str, Any]]


class Checkpoints:
    def __init__(self, folder: Path, ranks: Ranks, sharded: bool, every: int | None) -> None:
        self._folder, self._ranks, self._every = folder, ranks, every
        self._name = f"shard-{ranks.rank}-of-{ranks.world_size}" if sharded else "state"
        self._writes = sharded or ranks.is_main
        self._saved_step, self._saved_at, self._save_seconds = 0, time.monotonic(), 0.0
        self._started, self._earlier_seconds = time.monotonic(), 0.0

    @property
    def seconds(self) -> float:
        """Time spent training, that of earlier attempts included."""
        return self._earlier_seconds + time.monotonic() - self._started

    def restore(self, state: dict[str, Tensor]) -> Log:
        """Load the newest checkpoint that is intact on every rank. Returns the log of the steps done."""
        folders = sorted(self._folder.glob("step-*"), reverse=True)
        for folder in self._ranks.gather(folders)[0]:
            record, tensors = read_json(folder / f"{self._name}.json"), folder / f"{self._name}.safetensors"
            exists = bool(record) and tensors.is_file()
            intact = exists and record.get("checksum") == _checksum(tensors, record.get("log"))
            if all(self._ranks.gather(intact)):
                for name, saved in load_file(tensors).items():
                    state[name].copy_(saved)
                self._saved_step, self._earlier_seconds = len(record["log"]), record["seconds"]
                return record["log"]
        return []

    def due(self, done: int) -> bool:
        if self._every:
            return done // self._every > self._saved_step // self._every
        wait = max(_SECONDS_BETWEEN_SAVES, self._save_seconds / _MAX_SHARE_OF_TIME_SAVING)
        return self._ranks.gather(time.monotonic() - self._saved_at > wait)[0]

    def save(self, state: dict[str, Tensor], log: Log) -> None:
        started, folder = time.monotonic(), self._folder / f"step-{len(log):09d}"
        if self._writes:
            folder.mkdir(parents=True, exist_ok=True)
            tensors = folder / f"{self._name}.safetensors"
            save_file({name: tensor.contiguous() for name, tensor in state.items()}, tensors)
            flush_to_disk(tensors)
            record = {"log": log, "seconds": self.seconds, "checksum": _checksum(tensors, log)}
            write_json(folder / f"{self._name}.json", record)
        self._ranks.barrier()
        if self._ranks.is_main:
            for older in (path for path in self._folder.glob("step-*") if path < folder):
                shutil.rmtree(older)
        self._saved_step, self._saved_at = len(log), time.monotonic()
        self._save_seconds = self._saved_at - started


def _checksum(tensors: Path, log: Any) -> str:
    return digest_of([file_digest(tensors), json.dumps(log)])
