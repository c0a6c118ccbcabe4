"""CPU seconds of the commands that train nothing, on a usual input and on one ten times as large.

Usage: python benchmarks/commands.py FOLDER, which gets the inputs and outputs.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import forklab


def write_inputs(folder: Path, scale: int) -> None:
    rng = np.random.default_rng(0)

    def table(name: str, **levels: list) -> None:
        frame = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
        lead = frame["arm"].str.removeprefix("arm-").astype(int) / len(levels["arm"]) / 10
        if "stage" in levels:  # The arms start alike.
            lead *= frame["stage"] == "dpo"
        scores = 0.5 + lead + rng.normal(0, 0.01, len(frame))
        values = (rng.random(len(frame)) < scores) * 1 if "item" in levels else scores
        frame.assign(value=values).to_csv(folder / name, index=False)

    def arms(count: int) -> list[str]:
        return [f"arm-{number}" for number in range(count)]

    seeds, evals = list(range(5)), ["maths", "code", "facts"]
    table(
        "items.csv", arm=arms(4), seed=seeds, stage=["sft", "dpo"], eval=evals, item=list(range(500 * scale))
    )
    table("arms.csv", arm=arms(10 * scale), seed=seeds[:3], eval=evals)
    table("sizes.csv", arm=arms(10 * scale), size=["20M", "60M", "150M"], seed=seeds[:3], eval=evals[:1])
    shares = rng.dirichlet(np.ones(8), 32 * scale)
    losses = 3 - np.log(0.1 + shares @ rng.random((8, 5))) + rng.normal(0, 0.005, (len(shares), 5))
    pd.DataFrame(shares).add_prefix("source-").to_csv(folder / "mixes.csv", index_label="run")
    pd.DataFrame(losses).add_prefix("loss-").to_csv(folder / "scores.csv", index_label="run")


def cases(at: Path) -> dict:
    update = {"control": "arm-0", "from_stage": "sft", "to_stage": "dpo"}
    return {
        "analyze items.csv --control arm-0 --from sft --to dpo --out a": lambda: forklab.analyze(
            at / "items.csv", **update
        ),
        "report a": lambda: forklab.load_results(at / "a"),
        "explain a --contrast protection --arm arm-3": lambda: forklab.explain(
            at / "a", contrast="protection", arm="arm-3"
        ),
        "diff a a": lambda: forklab.diff(at / "a", at / "a"),
        "power a --effect 0.02": lambda: forklab.power(at / "a", effect=0.02),
        "analyze arms.csv --rank --out b": lambda: forklab.analyze(at / "arms.csv", rank=True),
        "analyze sizes.csv --size size --out c": lambda: forklab.analyze(at / "sizes.csv", size="size"),
        "fit-mix mixes.csv scores.csv --better lower --out d": lambda: forklab.fit_mix(
            at / "mixes.csv", at / "scores.csv", better="lower"
        ),
    }


def seconds(command: str, call, folder: Path) -> tuple[float, float]:
    """On the command line, with its start-up and its report, and in Python once all is imported."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    program = [sys.executable, "-m", "forklab", *command.split()]
    subprocess.run(program, cwd=folder, check=True, capture_output=True)
    start = time.process_time()
    call()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.process_time() - start


def main(root: str) -> None:
    found: dict[str, list[float]] = {}
    for scale in (1, 10):
        (folder := Path(root) / str(scale)).mkdir(parents=True)
        write_inputs(folder, scale)
        for command, call in cases(folder).items():
            found.setdefault(command, []).extend(seconds(command, call, folder))
    print("| Command | Usual | in Python | Ten times | in Python |\n| --- |" + " ---: |" * 4)
    for command, figures in found.items():
        print(f"| `{command}` | {' | '.join(f'{each:.1f}' for each in figures)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
