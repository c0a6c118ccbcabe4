"""Speed, memory, recall and false alarms of decontamination: python benchmarks/overlap.py [MEGABYTES]

The corpus is a JSONL file of words drawn by Zipf's law. Of 1,000 items drawn the same way, 400 are planted.
"""

import json
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from forklab.data.layouts.views import as_searchable
from forklab.data.overlap import find_overlap
from forklab.data.readers.files import read_rows

COMMON = "the of and to a in is that for it with as was on be by at this have from or are not but what"
PLANTS = {
    "verbatim": (20, " ".join),
    "five words, other case and punctuation": (5, lambda words: ", ".join(words).upper() + "!"),
    "3 of 20 words changed": (
        20,
        lambda words: " ".join("zz" if i % 7 == 3 else w for i, w in enumerate(words)),
    ),
    "15 of 60 words quoted": (60, lambda words: " ".join(words[20:35])),
}


def main(megabytes: int) -> None:
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnoprstuvwyé"))
    made_up = ["".join(rng.choice(letters, rng.integers(4, 10))) for _ in range(30_000)]
    vocabulary = np.array(COMMON.split() + made_up, dtype=object)
    cumulative = np.cumsum(1 / np.arange(1, len(vocabulary) + 1))

    def draw(count: int) -> list[str]:
        return vocabulary[np.searchsorted(cumulative, rng.random(count) * cumulative[-1])].tolist()

    items = {f"not planted/{number}": " ".join(draw(int(rng.integers(8, 60)))) for number in range(600)}
    plants = []
    for name, (length, disguise) in PLANTS.items():
        for number in range(100):
            words = draw(length)
            items[f"{name}/{number}"] = " ".join(words)
            plants.append(disguise(words))
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder) / "corpus.jsonl"
        with corpus.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                due = len(plants) > 400 * (1 - file.tell() / (0.99e6 * megabytes))
                text = " ".join([*draw(250), plants.pop() if due and plants else "", *draw(250)])
                file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
        start = time.process_time()
        found = find_overlap(items, ((row.origin, as_searchable(row)) for row in read_rows(corpus)))
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{megabytes} MB against {len(items)} items: {seconds:.1f} CPU s, {peak:.0f} MB at the peak")
    for group, total in Counter(name.partition("/")[0] for name in items).items():
        kinds = Counter(match.kind for match in found if match.item.startswith(f"{group}/"))
        print(f"{group}: {kinds.total()} of {total} flagged {dict(kinds)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
