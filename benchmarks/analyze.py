"""CPU time and peak memory of `forklab analyze` on a million rows, and of rebuilding a small report.

Usage: python benchmarks/analyze.py [csv] [jsonl] [parquet]
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd


def results_table(arms: int, seeds: int, evals: int, items: int) -> pd.DataFrame:
    levels = {
        "arm": [f"arm{arm}" for arm in range(arms)],
        "seed": range(seeds),
        "stage": ["sft", "dpo"],
        "eval": [f"bench{number}" for number in range(evals)],
        "metric": ["refusal"],
        "item": [f"item{item}" for item in range(items)],
    }
    table = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)
    rate = np.where(table["stage"] == "sft", 0.9, 0.5)
    return table.assign(value=(np.random.default_rng(0).random(len(table)) < rate).astype(int))


def measure(label: str, *arguments: str | Path) -> None:
    child = subprocess.Popen([sys.executable, "-m", "forklab", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    print(f"| {label} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


def analyze(label: str, path: Path, out: Path) -> None:
    measure(label, "analyze", path, "--control", "arm0", "--from", "sft", "--to", "dpo", "--out", out)


def write_table(path: Path, *sizes: int) -> None:
    table = results_table(*sizes)
    writers = {
        ".csv": lambda: table.to_csv(path, index=False),
        ".jsonl": lambda: table.to_json(path, orient="records", lines=True),
        ".parquet": lambda: table.to_parquet(path),
    }
    writers[path.suffix]()


def main() -> None:
    print("| Command | CPU seconds | Peak MB |\n| --- | ---: | ---: |")
    # Tables are made in another process, since a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as maker:
        folder = Path(scratch)
        for ending in sys.argv[1:] or ("csv", "jsonl", "parquet"):
            maker.submit(write_table, folder / f"large.{ending}", 5, 5, 4, 5000).result()
            analyze(f"`analyze`, 1,000,000 rows of {ending}", folder / f"large.{ending}", folder / ending)
        maker.submit(write_table, folder / "small.csv", 3, 5, 2, 200).result()
        analyze("`analyze`, 12,000 rows of csv", folder / "small.csv", folder / "small")
        measure("`report` on that, with its figures unchanged", "report", folder / "small")


if __name__ == "__main__":
    main()
