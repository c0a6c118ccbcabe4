"""Measuring all of forklab's targets for an H100 in one run of under eight minutes.

To fit, each race has few steps and only the peer that was fastest in the full race. Work that is not timed
runs side by side at the start, and all that is timed has the card to itself.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from forklab.errors import NodeError
from forklab.executors.machine import release_memory
from forklab.gpu_check.check import check_device
from forklab.gpu_check.generated import SMALL, Shape, generated_workload, save_random_model
from forklab.gpu_check.race import Contender, Say, Timing, find_peak, peers_for, tabulate
from forklab.gpu_check.studies import (
    OutOfTime,
    check_resume,
    deadline_in,
    run_study,
    stored_files,
    write_erosion,
    write_fates,
)
from forklab.gpu_check.workload import TimedWork
from forklab.model.load import quiet_transformers

# For each race: the peer, and the least speed over it, in no more memory.
RACES = {
    "decode-32": ("generate+compile", 1.5),
    "decode-1000": ("generate", 2.2),
    "pretrain": ("trl+liger", 2.0),
    "sft": ("trl+liger", 1.7),
    "dpo": ("trl+liger", 2.2),
    "grpo": ("trl+liger", 4.0),
}
STUDY_SECONDS = {"erosion": 55, "fates": 110}
_SEEDS = 16
_SECONDS = 460  # The rest of eight minutes is for imports and for cleaning up.
_MOST_UNTIMED_SECONDS = 150
_TIMED_STEPS = 3
# The card holds these together, so they load and compile while the checks run.
_WARMED_EARLY = (("decode-32", 0), ("decode-32", 1), ("decode-1000", 0))


@dataclass(frozen=True)
class Verdict:
    name: str
    target: str
    measured: str
    met: bool | None = None  # None if it could not be measured.


def check_targets(device: str, shape: Shape, peak_tflops: float | None, say: Say) -> dict[str, Any]:
    quiet_transformers()
    began, deadline, small = time.monotonic(), deadline_in(_SECONDS), shape == SMALL
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, pool = Path(scratch), stack.enter_context(ThreadPoolExecutor(2 + len(_WARMED_EARLY)))
        works = {part: _shortened(generated_workload(part, shape, folder / "model")) for part in RACES}
        names = {part: ["forklab", *_peer(work, device)] for part, work in works.items()}
        contenders = {
            part: [stack.enter_context(closing(Contender(name, work, folder))) for name in names[part]]
            for part, work in works.items()
        }
        seeds = 2 if small else _SEEDS
        erosion = write_erosion(folder / "erosion", small, seeds)
        early = deadline_in(_MOST_UNTIMED_SECONDS)
        resumed = pool.submit(_resumed, folder / "resume", device)
        alone = pool.submit(run_study, erosion, "one", 1, early, "--set", "seeds=[0]")
        save_random_model(shape, folder / "model", device)
        release_memory()
        warming = [
            pool.submit(contenders[part][side].take, works[part].warm_steps, early - time.monotonic())
            for part, side in _WARMED_EARLY
        ]
        result = check_device(device, shape, parts=["checks"], say=say)
        peak = find_peak(device, "bf16", peak_tflops)
        release_memory()
        untimed: list[Future[Any]] = [resumed, alone, *warming]
        wait(untimed)

        def races() -> Iterator[tuple[TimedWork, dict[str, Timing]]]:
            for part, work in works.items():
                for each in contenders[part]:
                    each.take(len(work.steps) - len(each.timing.steps), deadline - time.monotonic())
                    each.close()
                yield work, {name: c.timing for name, c in zip(names[part], contenders[part], strict=True)}

        say("")
        parts = tabulate(races(), device, peak, say)
        verdicts = [race_verdict(part, parts[part]) for part in RACES]
        real = not (erosion.parent / "model").exists()
        name = f"{seeds} seeds of {'erosion-small' if real else 'a stand-in for erosion-small'}"
        # A study that has missed its target by far leaves the remaining time to the next.
        limit = min(deadline, deadline_in(1.25 * STUDY_SECONDS["erosion"]))
        verdicts.append(study_verdict(name, STUDY_SECONDS["erosion"], erosion, limit))
        fates = write_fates(folder / "fates", small)
        verdicts.append(study_verdict("one cell of fates-paper", STUDY_SECONDS["fates"], fates, deadline))
        same = [bytes_verdict(erosion.parent, alone.result), resumed.result()]
    seconds = time.monotonic() - began
    _say_verdicts([*verdicts, *same], seconds, small, say)
    passed = result["passed"] and all(each.met is not False for each in same)
    agree = all(row.get("agrees", True) for part in parts.values() for row in part["contenders"].values())
    targets = [asdict(each) for each in (*verdicts, *same)]
    return result | {"passed": passed and agree, "parts": parts, "targets": targets, "seconds": seconds}


def _shortened(work: TimedWork) -> TimedWork:
    """A trainer compiles in its first step. A decoder records its graph in its first or its second."""
    warm = 2 if work.name in ("decode-32", "grpo") else 1
    return replace(work, warm_steps=warm, steps=work.steps[: warm + _TIMED_STEPS])


def _peer(work: TimedWork, device: str) -> list[str]:
    """The target's own peer if it can run here, or else the next best, which gives a ratio and no verdict."""
    wanted, peers = RACES[work.name][0], peers_for(work, device)[0]
    return [wanted] if wanted in peers else peers[:1]


def race_verdict(part: str, result: dict[str, Any]) -> Verdict:
    (wanted, least), peer, rows = RACES[part], result["peer"], result["contenders"]
    target = f"{least}× {wanted}, in no more memory"
    if not peer:
        return Verdict(part, target, "no ratio; see the table above")
    lead, ours, theirs = rows[peer]["lead"], rows["forklab"]["peak_gb"], rows[peer]["peak_gb"]
    measured = f"{lead:.2f}× {peer}, in {ours:.1f} GB against {theirs:.1f}"
    if peer != wanted:
        return Verdict(part, target, f"{measured}; {wanted} cannot run here")
    if lead >= least and ours > theirs:
        return Verdict(part, target, f"{measured}; fast enough, but larger", False)
    return Verdict(part, target, measured, lead >= least)


def study_verdict(name: str, most: float, study: Path, deadline: float) -> Verdict:
    target, allowed = f"at most {most} s", deadline - time.monotonic()
    try:
        seconds = run_study(study, "full", None, deadline)
    except OutOfTime:
        return Verdict(
            name, target, f"stopped after {max(0, allowed):.0f} s", False if allowed >= most else None
        )
    except NodeError as error:
        return Verdict(name, target, str(error), False)
    return Verdict(name, target, f"{seconds:.0f} s", seconds <= most)


def bytes_verdict(folder: Path, run_alone: Callable[[], float]) -> Verdict:
    """The run with one job has only the first seed, and the full run may have been stopped."""
    name, target = "one job against a full card", "the same bytes"
    try:
        run_alone()
    except NodeError as error:
        return Verdict(name, target, str(error))
    one, full = stored_files(folder / "one"), stored_files(folder / "full")
    both = one.keys() & full.keys()
    if differ := sorted({key for key, file in both if one[key, file] != full[key, file]}):
        return Verdict(name, target, f"{len(differ)} nodes differ, such as {differ[0]}", False)
    compared, nodes = {key for key, _ in both}, {key for key, _ in one}
    trained = any(key.startswith("stage") for key in compared)
    return Verdict(
        name, target, f"equal in {len(compared)} of the first seed's {len(nodes)} nodes", trained or None
    )


def _resumed(folder: Path, device: str) -> Verdict:
    name, target = "a killed stage", "the same bytes"
    try:
        result = check_resume(folder, device, _MOST_UNTIMED_SECONDS)
    except NodeError as error:
        return Verdict(name, target, str(error))
    how = "compiled" if result["placement"]["compiled"] else "not compiled"
    return Verdict(
        name, target, f"{'equal' if result['same_bytes'] else 'different'}; {how}", result["same_bytes"]
    )


def _say_verdicts(verdicts: list[Verdict], seconds: float, small: bool, say: Say) -> None:
    say("\n| What | Target | Measured | Verdict |\n| --- | --- | --- | --- |")
    for each in verdicts:
        word = {True: "met", False: "MISSED", None: "not measured"}[each.met]
        say(f"| {each.name} | {each.target} | {' '.join(each.measured.split())} | {word} |")
    say(f"\nThis took {seconds:.0f} s. `--parts` also runs the slower peers, and lets a study finish.")
    if small:
        say("With --small every size is a toy's, so the speeds and times say nothing about the targets.")
