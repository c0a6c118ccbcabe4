"""forklab beside tuned TRL, the tuned HF Trainer and `generate`.

The last line is JSON: forklab's speed over TRL's. Contenders take turns step by step, on the same batches,
with one thread each.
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
from contextlib import ExitStack
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
from workload import compute_for, source

from forklab.data.layouts import as_chat, as_document, as_prompt
from forklab.executors.machine import describe_machine
from forklab.model.device import choose_compute, device_name
from forklab.model.load import load_model
from forklab.nodes.rows import open_rows

HERE = Path(__file__).parent
MAIN_MODEL, SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-14m"
PEERS = {
    "pretrain": ["trl", "trainer"],
    "sft": ["trl", "trainer"],
    "dpo": ["trl"],
    "grpo": ["trl"],
    "generate": ["generate"],
}
# Forward passes per useful token, with a backward pass as two.
PASSES = {"pretrain": 3, "sft": 3, "dpo": 4, "grpo": 5, "generate": 1}
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
DEVICE = choose_compute().device


def matmul_peak(precision):
    torch.set_num_threads(1)
    size, clock = (1024, time.process_time) if DEVICE == "cpu" else (8192, time.perf_counter)
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if precision == "bf16" else None)
    times = []
    for _ in range(10):
        began = clock()
        float((matrix @ matrix)[0, 0])
        times.append(clock() - began)
    return 2 * size**3 / min(times)


def precision_of(model):
    """The check runs in a process of its own, because a child's peak memory starts at its parent's."""
    with get_context("spawn").Pool(1) as pool:
        return pool.apply(compute_for, (model,)).precision


def race(task, model, precision, rounds, scale):
    """Each contender's steps. The first one warms up."""
    steps = {name: [] for name in ["forklab", *PEERS[task]]}
    with ExitStack() as stack:
        logs = {name: stack.enter_context(tempfile.TemporaryFile("w+")) for name in steps}
        processes = {}
        for name in steps:
            words = [
                sys.executable,
                HERE / "contender.py",
                name,
                task,
                model,
                precision,
                str(rounds + 1),
                str(scale),
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": logs[name]}
            processes[name] = stack.enter_context(
                subprocess.Popen(words, env=ENVIRONMENT, text=True, **pipes)
            )
        for _ in range(rounds + 1):
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    logs[name].seek(0)
                    sys.exit(f"{name} failed on {task}:\n{logs[name].read()[-3000:]}")
                steps[name].append(json.loads(line))
    return steps


def agreement(task, precision, ours, theirs):
    """Stops the benchmark if the contenders did not do the same work."""
    if task == "grpo":
        return "own samples"
    if task == "generate":
        pairs = [
            (a, b)
            for mine, other in zip(ours, theirs, strict=True)
            for a, b in zip(mine["check"], other["check"], strict=True)
        ]
        same = sum(a == b for a, b in pairs) / len(pairs)
        assert same >= (0.9 if precision == "fp32" else 0.3), f"only {same:.0%} of the replies are equal"
        return f"{same:.0%} equal replies"
    gap = max(abs(mine["check"] / other["check"] - 1) for mine, other in zip(ours, theirs, strict=True))
    assert gap < (0.01 if precision == "fp32" else 0.1), f"the {task} losses differ by {gap:.1%}"
    return f"loss within {gap:.0e}"


def time_stages(model, tasks, rounds, scale):
    precision = precision_of(model)
    peak = matmul_peak(precision)
    loaded = load_model(model)
    tied = loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight
    multiplied = loaded.num_parameters() - (0 if tied else loaded.get_input_embeddings().weight.numel())
    del loaded
    ratios = {}
    print(
        f"\n{model} in {precision}, with a matmul peak of {peak / 1e9:.0f} GFLOP/s\n\n"
        "| Task | Trainer | Tokens/s | Of matmul peak | Peak GB | forklab's lead | Check |"
        f"\n|{' --- |' * 7}"
    )
    for task in tasks:
        steps = race(task, model, precision, rounds, scale)
        speeds = {
            name: [step["tokens"] / step["seconds"] for step in taken[1:]] for name, taken in steps.items()
        }
        for name, taken in steps.items():
            speed = median(speeds[name])
            lead = median(a / b for a, b in zip(speeds["forklab"], speeds[name], strict=True))
            compared = (
                " | "
                if name == "forklab"
                else f"{lead:.2f}× | {agreement(task, precision, steps['forklab'], taken)}"
            )
            gigabytes = taken[-1]["peak"] / 1e9
            share = speed * 2 * PASSES[task] * multiplied / peak
            print(
                f"| {task} | {name} | {speed:.0f} | {share:.0%} | {gigabytes:.2f} | {compared} |",
                flush=True,
            )
            if name == PEERS[task][0]:
                ratios[task] = round(lead, 2)
    return ratios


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--scale", type=int, default=1, help="multiplies every batch size, and the study's steps"
    )
    parser.add_argument(
        "--models", nargs="+", default=[SMALL_MODEL, MAIN_MODEL], help="the last one gives the ratios"
    )
    parser.add_argument("--tasks", nargs="+", default=[*PEERS, "study"], choices=[*PEERS, "study"])
    options = parser.parse_args()
    ratios = {}
    print(f"{describe_machine()}; {device_name(DEVICE)}")
    if stages := [task for task in options.tasks if task != "study"]:
        for model in options.models:
            ratios = time_stages(model, stages, options.rounds, options.scale)
    if "study" in options.tasks:
        ratios["study"] = time_study(options.rounds, options.scale)
    print(json.dumps(ratios))


if __name__ == "__main__":
    main()
