"""Training steps as graphs, whole compiled blocks and runs that share a process, against the plain ways."""

import json
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from forklab.gpu_check.generated import SMALL, save_random_model
from forklab.gpu_check.race import PART_SECONDS, Say
from forklab.gpu_check.studies import deadline_in, run_study, stored_files, stored_manifests
from forklab.model import shortcuts
from forklab.model.device import Compute
from forklab.randomness import stream
from forklab.text.examples import Group, reply_example
from forklab.train.learner import Learner
from forklab.train.loop import train
from forklab.train.objectives.dpo import DpoStage
from forklab.train.objectives.sft import SftStage
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints, Log
from forklab.train.shapes import GRAPHS

# How far a step's loss and gradient norm may be from the ordinary step's, as in the benchmark.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.1}
_PATHS = (GRAPHS, "large steps as graphs", "batches prepared ahead")
_COMPILED_PATHS = ("compiled training", "blocks compiled whole", "bf16 working copy")


@dataclass(frozen=True)
class _Run:
    log: Log
    weights: torch.Tensor
    milliseconds: float
    not_taken: dict[str, str]


def check_steps(folder: Path, device: str, say: Say) -> dict[str, Any]:
    """Trains a small model in each way. A CPU records and compiles nothing, so it tries only the filler."""
    save_random_model(SMALL, folder / "model")
    ways = [("fp32", False), ("bf16", False)]
    if device == "cuda":
        ways.append(("bf16", True))
    say("\n| Steps | Plain, ms | Graph, ms | Differs by | Repeats | Not taken |\n" + "| --- " * 6 + "|")
    cases = {}
    for precision, compiled in ways:
        for kind in ("sft", "dpo"):
            name = f"{kind}, {precision}{', compiled' if compiled else ''}"
            cases[name] = case = _compare(folder, kind, Compute(device, precision), compiled)
            say(
                f"| {name} | {case['plain_ms']:.1f} | {case['graph_ms']:.1f} | {case['error']:.2%} | "
                f"{'yes' if case['same_bytes'] else 'NO'} | {_listed(case['not_taken'])} |"
            )
    same = all(case["same_bytes"] for case in cases.values())
    return {"cases": cases, "same_bytes": same, "passed": all(case["passed"] for case in cases.values())}


def _compare(folder: Path, kind: str, compute: Compute, compiled: bool) -> dict[str, Any]:
    """The resumed run takes its first steps plainly where the whole run replayed them."""
    steps, scratch = 48 if compute.device == "cuda" else 6, folder / f"{kind}-{compute.precision}-{compiled}"
    settings = {"kind": kind, "data": "rows", "steps": steps, "lr": 1e-4, "schedule": "linear"}
    stage = (SftStage if kind == "sft" else DpoStage).model_validate(settings)
    plain = _train(folder / "model", stage, compute, scratch / "plain", graphed=False)
    stage = stage.model_copy(update={"compile": compiled or "auto", "checkpoint_every": steps // 2})
    whole, resumed = (_train(folder / "model", stage, compute, scratch, graphed=True) for _ in range(2))
    pairs = zip(whole.log, plain.log, strict=True)
    error = max(abs(own[name] / other[name] - 1) for own, other in pairs for name in ("loss", "grad_norm"))
    same = whole.log == resumed.log and torch.equal(whole.weights, resumed.weights)
    missed = {path: why for path, why in whole.not_taken.items() if path in _PATHS + _COMPILED_PATHS}
    if compute.device != "cuda":
        missed.setdefault(GRAPHS, "the device is not a CUDA GPU")
    return {
        "plain_ms": plain.milliseconds,
        "graph_ms": whole.milliseconds,
        "error": error,
        "same_bytes": same,
        "not_taken": missed,
        "passed": same and error < _TOLERANCE[compute.precision],
    }


def _train(model: Path, stage: SftStage | DpoStage, compute: Compute, scratch: Path, graphed: bool) -> _Run:
    def groups(step: int) -> tuple[list[Group], str]:
        rng = stream("benchmark", "steps", step)

        def tokens() -> list[int]:
            return rng.integers(2, SMALL.vocab, rng.integers(8, 40)).tolist()

        prompts, replies = [tokens() for _ in range(8)], 2 if stage.kind == "dpo" else 1
        return [[reply_example(prompt, tokens()) for _ in range(replies)] for prompt in prompts], ""

    with shortcuts.collect() as not_taken:
        learner = Learner(model, stage, compute, graphed=graphed)
        checkpoints = Checkpoints(scratch, Ranks(), False, stage.checkpoint_every)
        objective, times, log = stage.objective(learner, groups, stage.steps or 0), [], Log()
        for log in train(learner, objective, stage, 4096, checkpoints):  # noqa: B007
            times.append(time.perf_counter())
    weights = torch.cat([weight.detach().flatten() for weight in learner.weights().values()])
    return _Run(log, weights, 1000 * median(b - a for a, b in pairwise(times)), not_taken)


def check_streams(folder: Path, device: str, say: Say) -> dict[str, Any]:
    """Runs long stages of a tiny model with one job, and with four that share a process on a GPU."""
    stage = {"kind": "world", "data": "hmm", "steps": 1000 if device == "cuda" else 2, "lr": 1e-3}
    study = {
        "name": "streams",
        "base": {"init": {"layers": 2, "width": 64, "heads": 2}},
        "seeds": [0, 1, 2, 3] if device == "cuda" else [0],
        "data": {"hmm": {"world": "separable"}},
        "stages": {
            "pretrain": stage | {"objective": "pretrain"},
            "post": stage | {"objective": "grpo", "beta": 0.02},
        },
    }
    folder.mkdir(parents=True)
    (folder / "study.json").write_text(json.dumps(study))
    deadline = deadline_in(PART_SECONDS)
    full = run_study(folder / "study.json", "full", 4, deadline)
    one = run_study(folder / "study.json", "one", 1, deadline)
    same = stored_files(folder / "one") == stored_files(folder / "full")
    stages = [node for node in stored_manifests(folder / "full") if node.identity["kind"] == "stage"]
    shared = sum("shared_process" in node.result["placement"] for node in stages)
    missed = {path: why for node in stages for path, why in node.not_taken.items() if path in _PATHS}
    say(
        f"\n{shared} of {len(stages)} stages shared a process. They took {full:.0f} s, and {one:.0f} s with "
        f"one job. The two stores hold {'the same' if same else 'DIFFERENT'} bytes."
    )
    say(f"- paths not taken: {_listed(missed)}")
    times = {"one_job_seconds": one, "full_seconds": full}
    return times | {"shared_stages": shared, "not_taken": missed, "same_bytes": same, "passed": same}


def _listed(not_taken: dict[str, str]) -> str:
    return "; ".join(f"{path} ({why})" for path, why in not_taken.items()) or "none"
