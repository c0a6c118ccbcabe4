"""The cost of a small sample, of tokenizing a whole corpus, of a kill, and of one huge row.

python benchmarks/data_work.py [sample] [whole] [kill] [row] [--megabytes 1000]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from forklab.data.token_rows import read_pieces

RNG = np.random.default_rng(0)
WORDS = np.array(["".join(RNG.choice(list("etaoinshrdlucmfw"), RNG.integers(2, 9))) for _ in range(2000)])
SHARD_BYTES = 750_000


def text(words):
    return " ".join(WORDS[RNG.zipf(1.2, words) % len(WORDS)].tolist())


def write_corpus(folder, shards):
    folder.mkdir()
    texts = [text(RNG.integers(50, 500)) for _ in range(2000)]
    for shard in range(shards):
        with (folder / f"{shard:05}.jsonl").open("w") as file:
            while file.tell() < SHARD_BYTES:
                file.write(json.dumps({"text": f"shard{shard}. {texts[RNG.integers(2000)]}"}) + "\n")


def write_study(folder, source, tokens=64, seeds=(0,)):
    (folder / "words.jsonl").write_text(json.dumps({"text": " ".join(WORDS.tolist() * 3)}) + "\n")
    study = {
        "name": "data-work",
        "base": {
            "init": {"layers": 1, "width": 8, "heads": 1},
            "tokenizer": {"vocab_size": 4000, "data": "words"},
        },
        "seeds": list(seeds),
        "precision": "fp32",
        "data": {"corpus": source, "words": {"path": "words.jsonl"}},
        "stages": {"window": {"kind": "pretrain", "data": "corpus", "tokens": tokens}},
    }
    (folder / "study.json").write_text(json.dumps(study))


def start(folder, store, *words):
    command = [sys.executable, "-m", "forklab", *(words or ["run", "--out", f"out-{store}"])]
    command += ["study.json", "--store", store]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def watch(process, until=lambda: False):
    """CPU seconds and peak megabytes: of the command, and then of each of its workers."""
    found = {}
    while process.poll() is None and not until():
        with suppress(psutil.Error, OSError, TypeError):
            for each in (main := psutil.Process(process.pid), *main.children()):
                peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{each.pid}/status").read_text())[1])
                found[each.pid] = sum(each.cpu_times()[:2]), peak / 1024
        time.sleep(0.25)
    assert not process.poll(), "the run failed"
    return list(found.values())


def sample(folder, _):
    for shards in (10, 200):
        write_corpus(folder / f"c{shards}", shards)
    for shards in (10, 200, 10, 200):
        write_study(folder, {"path": f"c{shards}", "sample": "per_seed"}, 20_000)
        used = watch(start(folder, f"s{time.monotonic_ns()}"))
        print(f"20,000 tokens of {shards} shards: {sum(seconds for seconds, _ in used):.1f} CPU s")
    drawn = []
    for seed in (0, 1):
        write_study(folder, {"path": "c200", "sample": "per_seed"}, 20_000, [seed])
        shown = start(folder, "p", "preview", "--stage", "window", "--rows", "999", "--json").communicate()[0]
        drawn.append({row["text"] for row in json.loads(shown)})
        shards = {int(re.search(r"shard(\d+)", text)[1]) for text in drawn[-1]}
        print(
            f"seed {seed}: {len(drawn[-1])} documents of {len(shards)} shards, {min(shards)} to {max(shards)}"
        )
    print(f"documents in both: {len(drawn[0] & drawn[1])}")


def whole(folder, megabytes):
    for size in (megabytes // 10, megabytes):
        write_corpus(folder / f"w{size}", round(size * 1e6 / SHARD_BYTES))
        write_study(folder, {"path": f"w{size}"})
        used = watch(start(folder, f"w{size}-store"))
        each = ", ".join(f"{seconds:.0f} s and {peak:.0f} MB" for seconds, peak in used)
        print(f"{size} MB: {sum(seconds for seconds, _ in used):.0f} CPU s. By process: {each}")


def kill(folder, megabytes):
    write_corpus(folder / "k", round(megabytes * 1e6 / SHARD_BYTES))
    write_study(folder, {"path": "k"})

    def written():
        with suppress(OSError):
            return {f.parent: f.stat().st_size for f in folder.glob("killed/work/*/pieces/tokens.bin")}
        return {}

    watch(process := start(folder, "killed"), lambda: sum(written().values()) > megabytes * 1e5)
    workers = psutil.Process(process.pid).children()
    process.kill()
    psutil.wait_procs(workers)
    kept = {part: list(read_pieces(part))[-1] for part in written()}
    for part, size in written().items():
        lost = (size - kept[part].stop["tokens"]) // 4
        print(f"a part had {size // 4:,} tokens and loses {lost:,}; a shard has {kept[part].tokens:,}")
    went_back = set()

    def look():
        went_back.update(p for p, size in written().items() if p in kept and size < kept[p].stop["tokens"])

    watch(start(folder, "killed"), look)
    print(f"the next run finished, and started {len(went_back)} parts over")


def row(folder, _):
    for words in (1000, 1_000_000, 5_000_000):
        (folder / "row.jsonl").write_text(json.dumps({"text": text(words)}) + "\n")
        write_study(folder, {"path": "row.jsonl"})
        peak = max(peak for _, peak in watch(start(folder, f"r{words}")))
        print(f"one row of {(folder / 'row.jsonl').stat().st_size / 1e6:.2f} MB: {peak:.0f} MB")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (sample, whole, kill, row)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    for name in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch), options.megabytes)
