"""Overheads that must not grow faster than the work: start-up, planning, a cached run, and tokenising."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def measure(what, *words, cwd):
    process = subprocess.Popen(
        [sys.executable, "-m", "forklab", *words],
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, what
    print(f"| {what} | {usage.ru_utime + usage.ru_stime:.2f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


def write_study(folder, seeds, megabytes):
    rng, words = (
        np.random.default_rng(0),
        np.array(["the", "of", "mill", "barn", "key", "map", "found", "kept", "red", "old"]),
    )
    with (folder / "corpus.jsonl").open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": " ".join(rng.choice(words, 1000))}) + "\n")
    study = {
        "name": "scaling",
        "base": {
            "init": {"layers": 1, "width": 8, "heads": 1},
            "tokenizer": {"vocab_size": 300, "max_documents": 20},
        },
        "seeds": list(range(seeds)),
        "data": {"corpus": {"path": "corpus.jsonl"}},
        "stages": {"window": {"kind": "pretrain", "data": "corpus", "tokens": 16}},
    }
    (folder / "study.json").write_text(json.dumps(study))


def main():
    print("| What | CPU seconds | Peak MB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        measure("`forklab --help`", "--help", cwd=scratch)
        for seeds in (6, 56):
            settings = ("--set", f"seeds={list(range(seeds))}", "--set", "until=null")
            measure(f"Planning `quickstart` with {seeds} seeds", "plan", "quickstart", *settings, cwd=scratch)
    for seeds, megabytes in ((5, 3), (50, 3), (5, 30)):
        with tempfile.TemporaryDirectory() as scratch:
            write_study(Path(scratch), seeds, megabytes)
            measure(
                f"Running {2 + 2 * seeds} trivial nodes on a {megabytes} MB corpus",
                "run",
                "study.json",
                "--jobs",
                "1",
                cwd=scratch,
            )


if __name__ == "__main__":
    main()
