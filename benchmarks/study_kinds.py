"""CPU seconds of `plan` and `run` for each kind of study, at a usual size and at ten times that.

Usage: python benchmarks/study_kinds.py FOLDER [KIND...]. Every stage is one step of a minute model, so the
figures are the engine's own cost.
"""

import json
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import forklab

WORDS = np.array(["the", "of", "mill", "barn", "key", "map", "found", "kept", "red", "old"])


def study_on(sources: int, folder: Path) -> dict:
    rng, names = np.random.default_rng(0), [f"source-{number}" for number in range(sources)]
    for name in (*names, "test"):
        shares = rng.dirichlet(np.ones(len(WORDS)))
        rows = (json.dumps({"text": " ".join(rng.choice(WORDS, 30, p=shares))}) for _ in range(60))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    stage = {"kind": "pretrain", "data": dict.fromkeys(names, 1), "steps": 1, "seq_len": 16, "lr": 0.03}
    return {
        "base": {"init": {"layers": 1, "width": 8, "heads": 1}, "tokenizer": {"vocab_size": 300}},
        "seeds": [0, 1, 2],
        "data": {name: {"path": f"{name}.jsonl"} for name in (*names, "test")},
        "stages": {"window": stage | {"batch_size": 32}},
        "evals": {"loss": {"kind": "loss", "data": "test"}},
    }


def with_arms(count: int, folder: Path) -> dict:
    arms = {f"arm-{number}": {"window": {"lr": 0.001 * (number + 1)}} for number in range(count)}
    best = {"kind": "ranking", "eval": "loss", "at": "window"}
    return study_on(3, folder) | {"arms": arms, "contrasts": {"best": best}}


def arms(scale: int, folder: Path) -> dict:
    return with_arms(4 * scale, folder)


def ablate(scale: int, folder: Path) -> dict:
    return study_on(3 * scale, folder) | {"ablate": {"stage": "window"}}


def search(scale: int, folder: Path) -> dict:
    goal = {"eval": "loss", "at": "window"}
    return study_on(3, folder) | {
        "seeds": [0],
        "search": {"stage": "window", "goal": goal, "runs": 16 * scale},
    }


def ladder(scale: int, folder: Path) -> dict:
    sizes = [{"set": {"base.init.width": 8}}, {"set": {"base.init.width": 16}, "arms": 2 * scale}]
    return with_arms(4 * scale, folder) | {"ladder": sizes}


def checkpoints(scale: int, folder: Path) -> dict:
    """Two arms of three seeds, with two checkpoints each or twenty."""
    from safetensors.numpy import load_file, save_file

    study, rng = study_on(1, folder), np.random.default_rng(0)
    (folder / "parent.json").write_text(json.dumps(study | {"name": "parent", "seeds": [0]}))
    made = forklab.run(folder / "parent.json", out=folder / "parent", store=folder / "parents", quiet=True)
    forklab.export(folder / "parent", folder / "model", arm=made.nodes[0].arm, stage="window")
    for arm, seed, step in np.ndindex(2, 3, 2 * scale):
        file = (
            shutil.copytree(folder / "model", folder / f"runs/a{arm}-s{seed}/step-{step}")
            / "model.safetensors"
        )
        noisy = {
            name: each + rng.normal(0, 0.01, each.shape).astype(each.dtype)
            for name, each in load_file(file).items()
        }
        save_file(noisy, file, {"format": "pt"})
    return {"checkpoints": "runs/{arm}-s{seed}/step-{step}", "data": study["data"], "evals": study["evals"]}


def cpu_seconds(call) -> float:
    def used() -> float:
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    before = used()
    call()
    return used() - before


def figures(folder: Path) -> list[float]:
    """`plan` and the first `run` on the command line, and then both with all nodes cached, in both ways."""
    file, store = folder / "study.json", folder / "store"

    def command(*words: str) -> None:
        program = [sys.executable, "-m", "forklab", *words, file, "--store", store]
        subprocess.run(program, cwd=folder, check=True, capture_output=True)

    plan, run = partial(command, "plan"), partial(command, "run", "--jobs", "2", "--out", "out")
    in_python = (
        partial(forklab.plan, file, store=store),
        partial(forklab.run, file, store=store, out=folder / "out", quiet=True),
    )
    return [cpu_seconds(call) for call in (plan, run, plan, in_python[0], run, in_python[1])]


def main(root: str, *kinds: str) -> None:
    print("| Study | Size | `plan` | First `run` | Cached `plan` | in Python | Cached `run` | in Python |")
    print("| --- |" + " ---: |" * 7)
    for kind in (arms, ablate, search, ladder, checkpoints):
        for scale in (1, 10) if kind.__name__ in kinds or not kinds else ():
            (folder := Path(root).resolve() / f"{kind.__name__}-{scale}").mkdir(parents=True)
            (folder / "study.json").write_text(json.dumps({"name": kind.__name__, **kind(scale, folder)}))
            cells = " | ".join(f"{each:.1f}" for each in figures(folder))
            print(f"| `{kind.__name__}` | {scale}× | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
