"""Checking a device, and timing forklab on it beside its peers. Nothing here needs a network."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forklab.errors import NodeError
from forklab.executors.machine import release_memory
from forklab.gpu_check.generated import SMALL, Shape, generated_workload, save_random_model
from forklab.gpu_check.numbers import check_numbers
from forklab.gpu_check.parts import DEFAULT_PARTS, RACES, STUDY_SEEDS
from forklab.gpu_check.race import Say, find_peak, time_workloads
from forklab.gpu_check.steps import check_steps, check_streams
from forklab.gpu_check.studies import check_resume, time_fates, time_study
from forklab.model.device import configure_process, device_name
from forklab.model.load import quiet_transformers


def check_device(
    device: str,
    shape: Shape,
    peak_tflops: float | None = None,
    parts: Sequence[str] = DEFAULT_PARTS,
    seeds: int = STUDY_SEEDS,
    say: Say = lambda text: None,
) -> dict[str, Any]:
    """Runs the parts, and gives `say` each result in words. A failed part does not stop the others."""
    import torch
    import transformers

    quiet_transformers()
    configure_process(torch.get_num_threads())
    result: dict[str, Any] = {"device": device_name(device), "passed": True}
    done: dict[str, dict[str, Any]] = {}
    say(f"{result['device']}, torch {torch.__version__}, transformers {transformers.__version__}")
    if "checks" in parts:
        result |= check_numbers(device)
        verdict = "agree with" if result["passed"] else "DIFFER from"
        say(f"\nGradients and samples {verdict} the plain forward pass in fp32.")
        say("\n".join(f"- {path}: {state}" for path, state in result["fast_paths"].items()))
    with tempfile.TemporaryDirectory() as scratch:
        if "steps" in parts:
            done["steps"] = check_steps(Path(scratch, "steps"), device, say)
        if "resume" in parts:
            done["resume"] = _resume(Path(scratch, "resume"), device, say)
        if "streams" in parts:
            done["streams"] = _streams(Path(scratch, "streams"), device, say)
        if races := [part for part in parts if part in RACES]:
            model = Path(scratch, "model")
            result["parameters"] = save_random_model(shape, model, device)
            peak = find_peak(device, "bf16", peak_tflops)
            release_memory()
            say(f"\nA random OLMo 2 of {result['parameters']:,} parameters, in bf16.")
            done |= time_workloads((generated_workload(p, shape, model) for p in races), device, peak, say)
        if "study" in parts:
            done["study"] = _study(Path(scratch, "study"), shape == SMALL, seeds, say)
        if "fates" in parts:
            done["fates"] = _fates(Path(scratch, "fates"), shape == SMALL, say)
    return result | {"passed": result["passed"] and all(p["passed"] for p in done.values()), "parts": done}


def _resume(folder: Path, device: str, say: Say) -> dict[str, Any]:
    try:
        result = check_resume(folder, device)
    except NodeError as error:
        return _failed("resume", error, say)
    how = "A compiled" if result["placement"]["compiled"] else "An uncompiled"
    say(f"\n{how} stage that was killed resumed to {'the same' if result['same_bytes'] else 'OTHER'} bytes.")
    why = result["not_taken"].get("compiled training")
    say(f"- compiled training: {f'not taken: {why}' if why else 'taken'}")
    return result


def _streams(folder: Path, device: str, say: Say) -> dict[str, Any]:
    try:
        return check_streams(folder, device, say)
    except NodeError as error:
        return _failed("streams", error, say)


def _study(folder: Path, small: bool, seeds: int, say: Say) -> dict[str, Any]:
    try:
        result = time_study(folder, small, seeds)
    except NodeError as error:
        return _failed("study", error, say)
    say(
        f"\nA study of {seeds} seeds took {result['one_job_seconds']:.0f} s with one job and "
        f"{result['full_seconds']:.0f} s with a full device, which is {result['ratio']:.2f}× as fast. "
        f"The two stores hold {'the same' if result['same_bytes'] else 'DIFFERENT'} bytes."
    )
    return result


def _fates(folder: Path, small: bool, say: Say) -> dict[str, Any]:
    try:
        result = time_fates(folder, small)
    except NodeError as error:
        return _failed("fates", error, say)
    say(f"\nOne cell of fates-paper took {result['full_seconds']:.0f} s.")
    return result


def _failed(part: str, error: NodeError, say: Say) -> dict[str, Any]:
    say(f"\nThe part '{part}' failed. {error}")
    return {"failure": str(error), "passed": False}
