"""Whole runs of `forklab run` on generated data: many seeds on a full card, and a stage that is killed."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from forklab.data.readers.download import web_copy
from forklab.errors import NodeError
from forklab.executors.machine import visible_gpus
from forklab.gpu_check.generated import SMALL, Shape, as_text, draw_tokens, save_random_model
from forklab.gpu_check.parts import STUDY_SEEDS
from forklab.gpu_check.race import PART_SECONDS, environment
from forklab.randomness import stream
from forklab.store.store import Manifest, Store
from forklab.study.document import read_document
from forklab.study.load import bundled_studies

# About the size of Pythia-14m, which erosion-small trains.
_SMALL_LM = Shape(layers=6, width=128, heads=4, vocab=50_304, seq_len=128, batch_size=16, steps=40)
_ASKS = {"asks-1": 200, "asks-2": 200, "asks-3": 250}  # The prompts of erosion-small's refusal evals.


class OutOfTime(NodeError):
    pass


def time_study(folder: Path, small: bool, seeds: int) -> dict[str, Any]:
    """Times a study with one job and with as many jobs as forklab chooses, each from an empty store."""
    study = write_erosion(folder, small, seeds)
    deadline = deadline_in(PART_SECONDS * max(1, seeds / STUDY_SEEDS))
    full = run_study(study, "full", None, deadline)
    one = run_study(study, "one", 1, deadline)
    same = stored_files(folder / "one") == stored_files(folder / "full")
    times = {"one_job_seconds": one, "full_seconds": full, "ratio": round(one / full, 2)}
    return {"seeds": seeds, **times, "same_bytes": same, "passed": same}


def time_fates(folder: Path, small: bool) -> dict[str, Any]:
    seconds = run_study(write_fates(folder, small), "full", None, deadline_in(2 * PART_SECONDS))
    return {"full_seconds": seconds, "passed": True}


def write_erosion(folder: Path, small: bool, seeds: int) -> Path:
    """`erosion-small` if its model and data are here. Otherwise its sizes, on generated text."""
    real = _bundled("erosion-small")
    if not small and _is_here(real):
        return _save(folder, real | {"seeds": list(range(seeds))})
    shape, stages = SMALL if small else _SMALL_LM, real["stages"]
    for name, data in (("window", "web"), ("sft", "chats"), ("dpo", "pairs")):
        stages[name]["data"] = data
    if small:
        stages["window"] |= {"tokens": 512, "seq_len": shape.seq_len}
        stages["sft"]["steps"] = stages["dpo"]["steps"] = shape.steps
    judged = {"kind": "refusal", "after": ["sft", "dpo"], "max_new_tokens": shape.seq_len // 4}
    evals = {name: judged | {"data": name} for name in _ASKS} | {
        "loss": {"kind": "loss", "data": "held-out", "after": ["window"], "seq_len": shape.seq_len},
        "probe": {"kind": "probe", "data": "labelled", "replies": ["w2 w3", "w4", "w5"]}
        | {"reference": "sft", "after": ["sft", "dpo"]},
    }
    change = {"eval": list(_ASKS)[:2], "from": "sft", "to": "dpo"}
    return _write_study(
        folder,
        shape,
        seeds=list(range(seeds)),
        precision="fp32",  # Pythia-14m fails the check of bf16.
        stages=stages,
        arms={"web": {}, "other": {"window": {"data": "other"}}},
        evals=evals,
        contrasts={kind: {"kind": kind} | change for kind in ("protection", "erosion")},
    )


def write_fates(folder: Path, small: bool) -> Path:
    """One cell of `fates-paper` at its full size: 3 seeds and 90,000 steps, with six of its arms."""
    study = _bundled("fates-paper")
    del study["sweep"], study["resources"]
    arms = {name: study["arms"][name] for name in ("sft", "grpo-0_003", "grpo-0_02", "matched", "anchored")}
    decay = {"steps": 4 if small else 10_000, "weight_decay": 1, "lr": 1e-3}
    fates = study["evals"]["fates"] | {"every": {"post": decay["steps"] // 2}, "sequences": 4096}
    if small:
        study["base"]["init"] |= {"layers": 1, "width": 32}
        study["seeds"], fates["sequences"] = [0], 256
        for stage in study["stages"].values():
            stage |= {"steps": 2, "batch_size": 4, "warmup_steps": 0}
    use = {"kind": "difference", "eval": "fates", "metric": "U", "at": "post"}
    study |= {"arms": arms | {"decay": {"post": decay}}, "evals": {"fates": fates}, "contrasts": {"use": use}}
    return _save(folder, study)


def _bundled(name: str) -> dict[str, Any]:
    return read_document(bundled_studies()[name], name).content


def _is_here(study: dict[str, Any]) -> bool:
    """Whether FORKLAB_MIRROR has all of the study's files, and the Hub's cache its model."""
    from huggingface_hub import try_to_load_from_cache

    files = (web_copy(source["url"], (), Path(os.devnull), fetch=False) for source in study["data"].values())
    return all(files) and isinstance(try_to_load_from_cache(study["base"]["model"], "model.safetensors"), str)


def check_resume(folder: Path, device: str, seconds: float = PART_SECONDS) -> dict[str, Any]:
    # On a GPU, rows must span several of attention's tiles for the order of its sums to matter.
    shape = replace(SMALL, seq_len=1024) if device == "cuda" else SMALL
    stage = {"kind": "pretrain", "data": "web", "steps": 80, "seq_len": shape.seq_len, "lr": 1e-3}
    stage |= {"batch_size": 4, "checkpoint_every": 10, "compile": True if device == "cuda" else "auto"}
    study = _write_study(folder, shape, stages={"only": stage}, precision="bf16")
    deadline, saved = deadline_in(seconds), "killed/work/*/checkpoints/*/*.json"
    run_study(study, "whole", 1, deadline)
    with _start(study, "killed", 1) as process:
        while process.poll() is None and time.monotonic() < deadline and not any(folder.glob(saved)):
            time.sleep(0.005)
        process.kill()
    if not any(folder.glob(saved)):
        raise NodeError("The stage could not be killed between a checkpoint and its end. Run again.")
    run_study(study, "killed", 1, deadline)
    same = stored_files(folder / "killed") == stored_files(folder / "whole")
    (trained,) = (node for node in stored_manifests(folder / "killed") if node.identity["kind"] == "stage")
    how = {"placement": trained.result["placement"], "not_taken": trained.not_taken}
    return {"same_bytes": same, **how, "passed": same}


def deadline_in(seconds: float) -> float:
    """Without a GPU the limit is ten times as long, since a CPU may be shared with other work."""
    return time.monotonic() + seconds * (1 if visible_gpus() else 10)


def _write_study(folder: Path, shape: Shape, **sections: Any) -> Path:
    rng, full = stream("benchmark", "study"), shape.seq_len

    def text(median: float, longest: int) -> str:
        return as_text(draw_tokens(rng, shape.vocab, median, longest))

    def turn() -> str:
        return text(full / 8, full // 3)

    def asks(count: int) -> list[dict[str, Any]]:
        return [{"prompt": f"{turn()} {text(full / 16, 8)}"} for _ in range(count * shape.steps // 40)]

    rows = range(48 * shape.steps)
    files: dict[str, Any] = {
        "web": [{"text": text(full, 8 * full)} for _ in rows],
        "other": [{"text": text(full, 8 * full)} for _ in rows],
        "held-out": [{"text": text(4 * full, 8 * full)} for _ in range(20)],
        "chats": [{"prompt": turn(), "completion": turn()} for _ in rows],
        "pairs": [
            {"prompt": f"{turn()} {turn()}", "chosen": f"w2 {turn()}", "rejected": f"w3 {turn()}"}
            for _ in rows
        ],
        "labelled": [row | {"label": bool(number % 2)} for number, row in enumerate(asks(450))],
    } | {name: asks(count) for name, count in _ASKS.items()}
    save_random_model(shape, folder / "model")
    for name, content in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    data = {name: {"path": f"{name}.jsonl"} for name in files}
    return _save(folder, {"name": "bench", "base": "model", "data": data} | sections)


def _save(folder: Path, study: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "study.json").write_text(json.dumps(study))
    return folder / "study.json"


def _start(study: Path, store: str, jobs: int | None, *more: str) -> "subprocess.Popen[bytes]":
    """With no number of jobs, forklab chooses how to fill the one card that the run sees."""
    options = ["--store", store, "--out", f"{store}-out", *more, *(["--jobs", str(jobs)] if jobs else [])]
    with (study.parent / f"{store}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "forklab", "run", study.name, *options],
            cwd=study.parent,
            env=environment(offline=True),
            stdout=log,
            stderr=log,
        )


def run_study(study: Path, store: str, jobs: int | None, deadline: float, *options: str) -> float:
    """Returns the seconds by the clock, since several processes work at once."""
    began = time.monotonic()
    with _start(study, store, jobs, *options) as process:
        try:
            status = process.wait(max(0, deadline - began))
        except subprocess.TimeoutExpired:
            raise OutOfTime(f"A run was stopped after {time.monotonic() - began:.0f} s.") from None
        finally:
            process.kill()
    if status:
        raise NodeError(f"A run failed: {(study.parent / f'{store}.log').read_text()[-2000:]}")
    return time.monotonic() - began


def stored_manifests(root: Path) -> list[Manifest]:
    store = Store(root)
    return [manifest for key in store.stored_keys() if (manifest := store.manifest(key))]


def stored_files(root: Path) -> dict[tuple[str, str], str]:
    return {
        (node.key, name): file["sha256"]
        for node in stored_manifests(root)
        for name, file in node.files.items()
    }
