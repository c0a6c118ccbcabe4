"""Timing forklab beside its peers, each contender in a process of its own.

A race gives the speeds, a check that all contenders did the same work, and the rows of a table.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from pydantic import TypeAdapter

from forklab.executors.machine import visible_gpus
from forklab.gpu_check.workload import TimedWork
from forklab.model.device import device_name

# A part takes under eight minutes, with its imports and the making of its model.
PART_SECONDS = 420
_CONTENDER_SECONDS = 180
_MOST_HALVINGS = 3
_INSTALL = "comes with the 'gpu-check' extra. In a clone of forklab, run: pip install '.[gpu-check]'"
NOT_RUN = (
    "Peers that were not run: vLLM, TRL with vLLM, any with the flash-attn package, and TRL with both Liger "
    "and compiled blocks, which crashes in Liger's RMSNorm."
)

Say = Callable[[str], None]

H100_PEAK_TFLOPS = 989.0
# Dense bf16, from the data sheets. The first key that is part of the card's name applies.
_PEAK_TFLOPS = {"H100 PCIe": 756.0, "H100 NVL": 835.0, "H200 NVL": 835.0, "A100": 312.0}
_PEAK_TFLOPS |= dict.fromkeys(("H100", "H200"), H100_PEAK_TFLOPS)


@dataclass
class Timing:
    steps: list[dict[str, Any]] = field(default_factory=list)
    failure: str = ""
    halvings: int = 0  # How often the contender ran out of memory and halved its micro-batch.


def peers_for(work: TimedWork, device: str) -> tuple[list[str], list[str]]:
    """The peers that can run, the most important first, and a sentence for each package that is missing."""
    on_gpu = device == "cuda"
    if work.task == "generate":
        return ["generate", "generate+compile"] if on_gpu else ["generate"], []
    peers, missing = ["trl+liger", "trl+compile"] if on_gpu else ["trl"], []
    if not find_spec("trl"):
        peers, missing = [], [f"TRL is not installed, so there is no peer and no ratio. It {_INSTALL}"]
    elif on_gpu and not find_spec("liger_kernel"):
        peers = ["trl", "trl+compile"]
        missing = [f"Liger is not installed, so the peer is weaker than it can be. It {_INSTALL}"]
    if work.task in ("pretrain", "sft") and find_spec("accelerate"):
        peers.append("trainer")
    return peers, missing


def environment(offline: bool) -> dict[str, str]:
    """The environment of a timed process. Only one GPU is visible, since a Trainer would use them all."""
    gpus = visible_gpus()
    return (
        os.environ
        | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        | ({"HF_HUB_OFFLINE": "1"} if offline else {})
        | ({"CUDA_VISIBLE_DEVICES": gpus[0]} if gpus else {})
    )


def race(work: TimedWork, names: list[str], device: str) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as scratch:
        return (_taking_turns if device == "cpu" else _one_after_another)(work, names, Path(scratch))


class Contender:
    """A process that imports its libraries at once, and uses the device only when it is asked for steps."""

    def __init__(self, name: str, work: TimedWork, scratch: Path, halvings: int = 0) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / "workload.json").write_bytes(TypeAdapter(TimedWork).dump_json(work))
        self.timing, self._log = Timing(halvings=halvings), folder / f"{name}.log"
        self._process = _start(name, work, folder, halvings)

    def take(self, steps: int, seconds: float | None = None) -> None:
        """Adds the steps to its timing, or else the reason why they were not taken."""
        process, timing = self._process, self.timing
        assert process.stdin and process.stdout
        if timing.failure:
            return
        if seconds is not None and seconds <= 0:
            timing.failure = "the time was used up before its turn"
            return
        began, timer = time.monotonic(), threading.Timer(seconds or threading.TIMEOUT_MAX, process.kill)
        timer.start()
        try:
            with suppress(BrokenPipeError):  # A contender that has failed has closed its pipe.
                print("\n" * (steps if timing.steps else steps + 1), end="", file=process.stdin, flush=True)
            answers = [line for _ in range(steps) if (line := process.stdout.readline()).endswith("\n")]
        finally:
            timer.cancel()
        timing.steps += map(json.loads, answers)
        if len(answers) < steps and seconds and time.monotonic() - began >= seconds:
            timing.failure = f"it did not finish in {seconds:.0f} s"
        elif len(answers) < steps:
            process.wait()
            said = self._log.read_text(errors="replace").strip()
            timing.failure = said[-2000:] or "it ended with no message"

    def close(self) -> None:
        """Frees the device."""
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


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


def _taking_turns(work: TimedWork, names: list[str], folder: Path) -> dict[str, Timing]:
    """The contenders take a step each in turn, so that other load on the CPU slows them all alike."""
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(closing(Contender(name, work, folder))) for name in names}
        for _ in work.steps:
            for contender in contenders.values():
                contender.take(1)
    return {name: contender.timing for name, contender in contenders.items()}


def _one_after_another(work: TimedWork, names: list[str], folder: Path) -> dict[str, Timing]:
    """Each contender runs alone, since the card could not hold two."""
    deadline, timings = time.monotonic() + PART_SECONDS, {}
    for name in names:
        for halvings in range(_MOST_HALVINGS + 1):
            seconds = min(_CONTENDER_SECONDS, deadline - time.monotonic())
            with closing(Contender(name, work, folder, halvings)) as contender:
                contender.take(len(work.steps), seconds)
            timings[name] = contender.timing
            if "out of memory" not in timings[name].failure or name.startswith("generate"):
                break
    return timings


@dataclass(frozen=True)
class Peak:
    flops: float
    source: str


def find_peak(device: str, precision: str, tflops: float | None = None) -> Peak:
    if tflops:
        return Peak(tflops * 1e12, "as given")
    listed = next((peak for card, peak in _PEAK_TFLOPS.items() if card in device_name(device)), None)
    if listed and precision == "bf16":
        return Peak(listed * 1e12, "from the data sheet")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    size, clock = (1024, time.process_time) if device == "cpu" else (8192, time.perf_counter)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else None)
    times = []
    for _ in range(10):
        began = clock()
        float((matrix @ matrix)[0, 0])
        times.append(clock() - began)
    torch.set_num_threads(threads)
    return Peak(2 * size**3 / min(times), "measured with a large matrix product")


def time_workloads(workloads: Iterable[TimedWork], device: str, peak: Peak, say: Say) -> dict[str, Any]:
    """Prints a table as it goes, and returns each workload's result by name."""
    races = ((work, race(work, ["forklab", *peers_for(work, device)[0]], device)) for work in workloads)
    return tabulate(races, device, peak, say)


def tabulate(
    races: Iterable[tuple[TimedWork, dict[str, Timing]]], device: str, peak: Peak, say: Say
) -> dict[str, Any]:
    say(f"The peak of {device_name(device)} is {peak.flops / 1e12:.3g} TFLOP/s, {peak.source}.\n")
    say("| Part | Contender | Tokens/s | Of the peak | Peak GB | First step | forklab's lead | Check |")
    say("|" + " --- |" * 8)
    results, notes = {}, dict[str, None]()
    for work, timings in races:
        result = results[work.name] = summarise(work, timings, work.flops_per_token() / peak.flops)
        for name, row in result["contenders"].items():
            label = f"{name} (the peer)" if name == result["peer"] else name
            say(f"| {work.name} | {label} | {_cells(row)} |")
        result["notes"] = [*peers_for(work, device)[1], *_notes(work.name, timings)]
        notes |= dict.fromkeys(result["notes"])
    for note in [*notes, NOT_RUN] if device == "cuda" else notes:
        say(f"\n{note}")
    return results


def summarise(work: TimedWork, timings: dict[str, Timing], share_per_token: float) -> dict[str, Any]:
    """The peer is the fastest contender that did the same work as forklab, apart from the plain Trainer."""

    def speeds(timing: Timing) -> list[float]:
        return [step["tokens"] / step["seconds"] for step in timing.steps[work.warm_steps :]]

    ours, rows = timings["forklab"], dict[str, dict[str, Any]]()
    for name, timing in timings.items():
        if timing.failure:
            rows[name] = {"failure": timing.failure}
            continue
        speed, first = median(speeds(timing)), timing.steps[0]
        rows[name] = {
            "tokens_per_second": speed,
            "utilisation": speed * share_per_token,
            "peak_gb": timing.steps[-1]["peak"] / 1e9,
            "first_step_seconds": first["seconds"],
            "first_loss": first.get("loss"),
        }
        if name == "forklab":
            rows[name]["not_taken"] = timing.steps[-1]["not_taken"]
        elif not ours.failure:
            agrees, check = agreement(work, ours.steps, timing.steps)
            lead = median(a / b for a, b in zip(speeds(ours), speeds(timing), strict=True))
            rows[name] |= {"lead": lead, "agrees": agrees, "check": check}
    leads = {name: row["lead"] for name, row in rows.items() if row.get("agrees") and name != "trainer"}
    peer = min(leads, key=leads.__getitem__, default=None)
    return {
        "contenders": rows,
        "peer": peer,
        "ratio": round(leads[peer], 2) if peer else None,
        "passed": not ours.failure and all(row.get("agrees", True) for row in rows.values()),
    }


def agreement(work: TimedWork, ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> tuple[bool, str]:
    """Whether two contenders did the same work, and the evidence in words."""
    steps, exact = list(zip(ours, theirs, strict=True)), work.precision == "fp32"
    if work.task == "grpo":
        return True, "own samples"
    if work.stop_ids:
        a, b = (fmean(len(reply) for step in each for reply in step["replies"]) for each in (ours, theirs))
        return abs(a / b - 1) < 0.25, f"own samples, of {a:.0f} and {b:.0f} tokens on average"
    if work.task == "generate":
        end, what, least = (1, "first tokens", 0.7) if work.random_weights else (None, "replies", 0.3)
        pairs = [pair for a, b in steps for pair in zip(a["replies"], b["replies"], strict=True)]
        same = sum(a[:end] == b[:end] for a, b in pairs) / len(pairs)
        return same >= (0.9 if exact else least), f"{same:.0%} equal {what}"

    def gap(a: float, b: float) -> float:
        return abs(a / b - 1) if b and math.isfinite(a + b) else math.inf

    # Any model with random weights starts at about the same loss, so the gradient is compared too.
    loss = max(gap(a["loss"], b["loss"]) for a, b in steps)
    norm = gap(ours[0]["grad_norm"], theirs[0]["grad_norm"])
    return max(loss, norm) < (0.01 if exact else 0.1), f"loss within {loss:.0e}, gradient norm {norm:.0e}"


def _cells(row: dict[str, Any]) -> str:
    if "failure" in row:
        return " | " * 5 + "failed"
    lead = f"{row['lead']:.2f}×" if "lead" in row else ""
    check = row.get("check", "") if row.get("agrees", True) else f"DIFFERS: {row['check']}"
    speed = f"{row['tokens_per_second']:,.0f} | {row['utilisation']:.1%} | {row['peak_gb']:.2f}"
    return f"{speed} | {row['first_step_seconds']:.1f} s | {lead} | {check}"


def _notes(part: str, timings: dict[str, Timing]) -> Iterable[str]:
    for name, timing in timings.items():
        if timing.failure:
            yield f"{name} failed on {part}, and is left out of the ratio: {timing.failure}"
            continue
        if timing.halvings:
            yield f"{name} ran out of memory on {part}, and ran with 1/{1 << timing.halvings} of its batch."
        for path, reason in timing.steps[-1]["not_taken"].items() if name == "forklab" else ():
            yield f"Not taken: {path} ({reason})."
