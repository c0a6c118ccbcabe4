"""Running the contenders of one workload, each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from forklab.executors.machine import visible_gpus
from forklab.gpu_check.workload import TimedWork

# A part takes under eight minutes, with its imports and the making of its model.
PART_SECONDS = 420
_CONTENDER_SECONDS = 180
_MOST_HALVINGS = 3
_INSTALL = "comes with the 'gpu-check' extra. In a clone of forklab, run: pip install '.[gpu-check]'"


@dataclass
class Timing:
    steps: list[dict[str, Any]] = field(default_factory=list)
    failure: str = ""
    halvings: int = 0  # Of its micro-batch, after running out of memory.


def peers_for(work: TimedWork, device: str) -> tuple[list[str], list[str]]:
    """The peers that can run, the most important first, and a sentence for each package that is missing."""
    on_gpu = device == "cuda"
    if work.task == "generate":
        return ["generate", *["generate+compile"] * on_gpu], []
    peers, missing = ["trl+liger", "trl+liger+compile", "trl+compile"] if on_gpu else ["trl"], []
    if not find_spec("trl"):
        peers, missing = [], [f"TRL is not installed, so there is no peer and no ratio. It {_INSTALL}"]
    elif on_gpu and not find_spec("liger_kernel"):
        peers = ["trl", "trl+compile"]
        missing = [f"Liger is not installed, so the peer is weaker than it can be. It {_INSTALL}"]
    plain = work.task in ("pretrain", "sft") and find_spec("accelerate") is not None
    return [*peers, *["trainer"] * plain], missing


def environment(offline: bool) -> dict[str, str]:
    """It shows one GPU only, since a Trainer would spread over all."""
    gpus = visible_gpus()
    return (
        os.environ
        | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        | ({"HF_HUB_OFFLINE": "1"} if offline else {})
        | ({"CUDA_VISIBLE_DEVICES": gpus[0]} if gpus else {})
    )


def race(work: TimedWork, names: list[str], device: str) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "workload.json").write_bytes(TypeAdapter(TimedWork).dump_json(work))
        return (_taking_turns if device == "cpu" else _one_after_another)(work, names, Path(scratch))


def _start(name: str, work: TimedWork, folder: Path, halvings: int = 0) -> "subprocess.Popen[str]":
    module, file = "forklab.gpu_check.contender", folder / "workload.json"
    with (folder / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, name, str(file), str(halvings)],
            env=environment(work.random_weights) | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )


def _failure(name: str, folder: Path) -> str:
    return (folder / f"{name}.log").read_text(errors="replace").strip()[-2000:] or "it ended with no message"


def _taking_turns(work: TimedWork, names: list[str], folder: Path) -> dict[str, Timing]:
    """Step by step, so that whatever else a CPU is doing slows them all alike."""
    timings = {name: Timing() for name in names}
    with suppress(BrokenPipeError), ExitStack() as stack:  # Closing the input of one that failed raises it.
        processes = {name: stack.enter_context(_start(name, work, folder)) for name in names}
        for _ in work.steps:
            for name, process in list(processes.items()):
                assert process.stdin and process.stdout
                with suppress(BrokenPipeError):
                    print(file=process.stdin, flush=True)
                if line := process.stdout.readline():
                    timings[name].steps.append(json.loads(line))
                else:
                    processes.pop(name).wait()
                    timings[name].failure = _failure(name, folder)
    return timings


def _one_after_another(work: TimedWork, names: list[str], folder: Path) -> dict[str, Timing]:
    """Each has the whole card, which could not hold two."""
    deadline, timings = time.monotonic() + PART_SECONDS, {}
    for name in names:
        for halvings in range(_MOST_HALVINGS + 1):
            seconds = min(_CONTENDER_SECONDS, deadline - time.monotonic())
            timings[name] = _alone(name, work, folder, halvings, seconds)
            if "out of memory" not in timings[name].failure or name.startswith("generate"):
                break
    return timings


def _alone(name: str, work: TimedWork, folder: Path, halvings: int, seconds: float) -> Timing:
    if seconds <= 0:
        return Timing(failure="the part's time was used up before its turn")
    with _start(name, work, folder, halvings) as process:
        try:
            answers = process.communicate("\n" * len(work.steps), timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            return Timing(failure=f"it did not finish in {seconds:.0f} s")
        finally:
            process.kill()
    steps = [json.loads(line) for line in answers.splitlines()]
    return Timing(steps, "" if len(steps) == len(work.steps) else _failure(name, folder), halvings)
