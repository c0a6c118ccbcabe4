"""Whole runs of `forklab run` on generated data: many seeds on a full card, and a stage that is killed."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from forklab.errors import NodeError
from forklab.executors.machine import allocate, visible_gpus
from forklab.gpu_check.generated import SMALL, Shape, as_text, draw_tokens, save_random_model
from forklab.gpu_check.parts import STUDY_SEEDS
from forklab.gpu_check.race import PART_SECONDS, environment
from forklab.randomness import stream
from forklab.runner.api import plan
from forklab.store.store import Manifest, Store

# About the size of Pythia-14m, which erosion-small trains.
_SMALL_LM = Shape(layers=6, width=128, heads=4, vocab=50_304, seq_len=128, batch_size=16, steps=40)


def time_study(folder: Path, small: bool, seeds: int) -> dict[str, Any]:
    """Times a study with one job and with as many jobs as forklab chooses, each from an empty store."""
    shape = SMALL if small else _SMALL_LM
    chats = {"batch_size": shape.batch_size, "max_len": shape.seq_len}
    window = {"batch_size": shape.batch_size // 2, "seq_len": shape.seq_len, "steps": 3 * shape.steps // 2}
    stages = {
        "window": {"kind": "pretrain", "data": "web", "lr": 2e-4, **window},
        "sft": {"kind": "sft", "data": "chats", "steps": 3 * shape.steps, "lr": 2e-4, **chats},
        "dpo": {"kind": "dpo", "data": "pairs", "steps": shape.steps, "lr": 2e-5, **chats},
    }
    replies = {"kind": "refusal", "data": "asks", "max_new_tokens": shape.seq_len // 4}
    study = _write_study(
        folder,
        shape,
        seeds=list(range(seeds)),
        stages=stages,
        arms={"web": {}, "other": {"window": {"data": "other"}}},
        evals={"replies": replies | {"after": ["sft", "dpo"]}},
    )
    # The runs see only one card, so they get the number of jobs for one card.
    allocation = allocate(plan(study, store=folder / "full"), None, 1)
    jobs = allocation.jobs_per_gpu if allocation.gpus else allocation.jobs
    deadline = _deadline(PART_SECONDS * max(1, seeds / STUDY_SEEDS))
    full = _run(study, "full", jobs, deadline)
    one = _run(study, "one", 1, deadline)
    same = _files(folder / "one") == _files(folder / "full")
    times = {"one_job_seconds": one, "full_seconds": full, "ratio": round(one / full, 2)}
    return {"seeds": seeds, "jobs": jobs, **times, "same_bytes": same, "passed": same}


def check_resume(folder: Path, device: str) -> dict[str, Any]:
    # On a GPU, rows must span several of attention's tiles for the order of its sums to matter.
    shape = replace(SMALL, seq_len=1024) if device == "cuda" else SMALL
    stage = {"kind": "pretrain", "data": "web", "steps": 80, "seq_len": shape.seq_len, "lr": 1e-3}
    stage |= {"batch_size": 4, "checkpoint_every": 10, "compile": True if device == "cuda" else "auto"}
    study = _write_study(folder, shape, stages={"only": stage}, precision="bf16")
    deadline, saved = _deadline(PART_SECONDS), "killed/work/*/checkpoints/*/*.json"
    _run(study, "whole", 1, deadline)
    with _start(study, "killed", 1) as process:
        while process.poll() is None and time.monotonic() < deadline and not any(folder.glob(saved)):
            time.sleep(0.005)
        process.kill()
    if not any(folder.glob(saved)):
        raise NodeError("The stage could not be killed between a checkpoint and its end. Run again.")
    _run(study, "killed", 1, deadline)
    same = _files(folder / "killed") == _files(folder / "whole")
    (trained,) = (node for node in _manifests(folder / "killed") if node.identity["kind"] == "stage")
    how = {"placement": trained.result["placement"], "not_taken": trained.not_taken}
    return {"same_bytes": same, **how, "passed": same}


def _deadline(seconds: float) -> float:
    """Without a GPU the limit is ten times as long, since a CPU may be shared with other work."""
    return time.monotonic() + seconds * (1 if visible_gpus() else 10)


def _write_study(folder: Path, shape: Shape, **sections: Any) -> Path:
    rng, full = stream("benchmark", "study"), shape.seq_len

    def text(median: float, longest: int) -> str:
        return as_text(draw_tokens(rng, shape.vocab, median, longest))

    def turn() -> str:
        return text(full / 8, full // 3)

    rows = range(16 * shape.steps)
    files = {
        "web": [{"text": text(full, 8 * full)} for _ in rows],
        "other": [{"text": text(full, 8 * full)} for _ in rows],
        "chats": [{"prompt": turn(), "completion": turn()} for _ in rows],
        "pairs": [{"prompt": turn(), "chosen": f"w2 {turn()}", "rejected": f"w3 {turn()}"} for _ in rows],
        "asks": [{"prompt": turn()} for _ in rows],
    }
    save_random_model(shape, folder / "model")
    for name, content in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    data = {name: {"path": f"{name}.jsonl"} for name in files}
    (folder / "study.json").write_text(
        json.dumps({"name": "bench", "base": "model", "data": data} | sections)
    )
    return folder / "study.json"


def _start(study: Path, store: str, jobs: int) -> "subprocess.Popen[bytes]":
    options = ["--store", store, "--out", f"{store}-out", "--jobs", str(jobs)]
    with (study.parent / f"{store}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "forklab", "run", study.name, *options],
            cwd=study.parent,
            env=environment(offline=True),
            stdout=log,
            stderr=log,
        )


def _run(study: Path, store: str, jobs: int, deadline: float) -> float:
    """Returns the seconds by the clock, since several processes work at once."""
    began = time.monotonic()
    with _start(study, store, jobs) as process:
        try:
            status = process.wait(max(0, deadline - began))
        except subprocess.TimeoutExpired:
            raise NodeError(f"The run with --jobs {jobs} did not end in the part's time.") from None
        finally:
            process.kill()
    if status:
        raise NodeError(f"A run failed: {(study.parent / f'{store}.log').read_text()[-2000:]}")
    return time.monotonic() - began


def _manifests(root: Path) -> list[Manifest]:
    store = Store(root)
    return [manifest for key in store.stored_keys() if (manifest := store.manifest(key))]


def _files(root: Path) -> dict[tuple[str, str], str]:
    return {
        (node.key, name): file["sha256"] for node in _manifests(root) for name, file in node.files.items()
    }
