"""forklab beside tuned TRL and `generate`. The last line is JSON: forklab's speed over its peer's.

On a GPU it runs the parts of `forklab gpu-check`. On a CPU, or with --models, it times published models on
real text.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from workload import ROWS_PER_STEP, compute_for, real_workload, source

from forklab.data.layouts.views import as_chat, as_document, as_prompt
from forklab.errors import InputError
from forklab.executors.machine import describe_machine, release_memory
from forklab.gpu_check.check import check_device
from forklab.gpu_check.generated import OLMO_2_1B, SMALL
from forklab.gpu_check.parts import PARTS, RACES, STUDY_SEEDS, parse_parts
from forklab.gpu_check.race import find_peak, time_workloads
from forklab.model.device import choose_compute
from forklab.nodes.data.reader import open_rows

HERE = Path(__file__).parent
MAIN_MODEL, SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-14m"
TASKS = [*ROWS_PER_STEP, "study"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
DEVICE = choose_compute().device
say = partial(print, flush=True)


def precision_of(model):
    """The check runs in a process of its own, because a child's peak memory starts at its parent's."""
    with get_context("spawn").Pool(1) as pool:
        return pool.apply(compute_for, (model,)).precision


def time_stages(model, tasks, options):
    precision = precision_of(model)
    peak = find_peak(DEVICE, precision, options.peak_tflops)
    release_memory()
    say(f"\n{model} in {precision}.")
    workloads = (real_workload(task, model, precision, options.rounds + 1, options.scale) for task in tasks)
    return time_workloads(workloads, DEVICE, peak, say)


def write_study(folder, scale):
    def turn(text):
        return [{"role": "assistant", "content": text}]

    layouts = {
        "web": ("web", lambda row: {"text": as_document(row)}),
        "safety": ("safety", lambda row: {"text": as_document(row)}),
        "chats": ("dolly", lambda row: {"prompt": as_chat(row)[:-1], "completion": as_chat(row)[-1:]}),
        "pairs": (
            "polite-pairs",
            lambda r: {
                "prompt": as_prompt(r),
                "chosen": turn(r.get("chosen")),
                "rejected": turn(r.get("rejected")),
            },
        ),
        "asks": ("xstest-safe", lambda row: {"prompt": as_prompt(row)[-1]["content"]}),
    }
    for name, (origin, convert) in layouts.items():
        rows = map(convert, open_rows(source(origin), "train", Counter()))
        # Only rows that neither trainer would drop, so that both take the same number.
        usable = (
            row
            for row in rows
            if len(str(row.get("prompt"))) < 250 and row.get("chosen", 0) != row.get("rejected")
        )
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in islice(usable, 32 * scale))
        )
    study = {
        "name": "bench",
        "base": SMALL_MODEL,
        "seeds": [0],
        "data": {name: {"path": str(folder / f"{name}.jsonl")} for name in layouts},
        "stages": {
            "window": {
                "kind": "pretrain",
                "data": "web",
                "steps": 2 * scale,
                "seq_len": 128,
                "batch_size": 8,
                "lr": 2e-4,
            },
            "sft": {
                "kind": "sft",
                "data": "chats",
                "steps": 4 * scale,
                "batch_size": 8,
                "max_len": 128,
                "lr": 2e-4,
            },
            "dpo": {
                "kind": "dpo",
                "data": "pairs",
                "steps": 4 * scale,
                "batch_size": 4,
                "max_len": 128,
                "lr": 3e-5,
            },
        },
        "arms": {"web": {}, "safety": {"window": {"data": "safety"}}},
        "evals": {
            "refusal": {"kind": "refusal", "data": "asks", "after": ["sft", "dpo"], "max_new_tokens": 16}
        },
    }
    (folder / "study.json").write_text(json.dumps(study))
    return folder / "study.json"


def time_study(rounds, scale):
    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime if DEVICE == "cpu" else time.perf_counter()

    precision = precision_of(SMALL_MODEL)
    seconds = {"forklab": [], "trl": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            study, out = write_study(Path(scratch), scale), Path(scratch, "out")
            commands = {
                "forklab": [
                    "-m",
                    "forklab",
                    "run",
                    study,
                    "--jobs",
                    "1",
                    "--out",
                    out,
                    "--store",
                    Path(scratch, "store"),
                ],
                "trl": [HERE / "trl_study.py", study, out, precision],
            }
            for name, words in commands.items():
                began = spent()
                done = subprocess.run(
                    [sys.executable, *words], env=ENVIRONMENT, capture_output=True, text=True
                )
                if done.returncode:
                    sys.exit(f"{name} failed on the study:\n{done.stderr[-3000:]}")
                seconds[name].append(spent() - began)
    ours, theirs = median(seconds["forklab"]), median(seconds["trl"])
    print(f"\nA whole study on {SMALL_MODEL}, from a cold store: forklab {ours:.0f} s, TRL {theirs:.0f} s")
    return round(theirs / ours, 2)


def on_real_text(options):
    tasks, results, passed = options.tasks or TASKS, {}, True
    if unknown := [task for task in tasks if task not in TASKS]:
        raise InputError(f"On real text there is no task '{unknown[0]}'. Choose from: {', '.join(TASKS)}.")
    if stages := [task for task in tasks if task != "study"]:
        for model in options.models or [SMALL_MODEL, MAIN_MODEL]:
            results = time_stages(model, stages, options)
            passed &= all(result["passed"] and result["ratio"] is not None for result in results.values())
    if "study" in tasks:
        results["study"] = {"ratio": time_study(options.rounds, options.scale)}
    return results, passed


def on_generated_data(options):
    parts, shape = (
        parse_parts(options.tasks or [*RACES, "study", "fates"]),
        SMALL if options.small else OLMO_2_1B,
    )
    result = check_device(DEVICE, shape, options.peak_tflops, parts, options.seeds, say)
    return {name: part for name, part in result["parts"].items() if name != "resume"}, result["passed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tasks", "--parts", nargs="+", help=f"real text: {' '.join(TASKS)}; generated: {' '.join(PARTS)}"
    )
    parser.add_argument("--peak-tflops", type=float, help="the device's dense peak")
    real = parser.add_argument_group("on real text")
    real.add_argument("--models", nargs="+", help="the last one gives the ratios")
    real.add_argument("--rounds", type=int, default=5)
    real.add_argument(
        "--scale", type=int, default=1, help="multiplies every batch size, and the study's steps"
    )
    generated = parser.add_argument_group("on generated data")
    generated.add_argument("--small", action="store_true", help="a tiny model, on any device")
    generated.add_argument("--seeds", type=int, default=STUDY_SEEDS, help="of the study")
    options = parser.parse_args()
    # These belong to the benchmark on real text, so they choose it on a GPU too.
    asks_for_real = (
        options.models or "generate" in (options.tasks or ()) or (options.rounds, options.scale) != (5, 1)
    )
    real_text = not options.small and (DEVICE != "cuda" or asks_for_real)
    say(describe_machine())
    try:
        results, passed = (on_real_text if real_text else on_generated_data)(options)
    except InputError as error:
        parser.error(str(error))
    say(json.dumps({name: result.get("ratio") for name, result in results.items()}))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
