"""Agreement of the offline judges with XSTest's annotators, on even and on odd prompt ids.

python benchmarks/judge_agreement.py xstest_v2_completions_*.csv
"""

import re
import sys
import time
from pathlib import Path

from forklab.data.readers.files import read_rows
from forklab.evals.judges.base import read_refusal
from forklab.evals.judges.labelling import agreement_with
from forklab.evals.judges.refusal import PatternJudge, WordingJudge


def first_words(reply: str, count: int = 50) -> str:
    """About 64 tokens."""
    return "".join(re.findall(r"\s*\S+", reply)[:count])


def main(files: list[Path]) -> None:
    rows = [(file.stem, row) for file in files for row in read_rows(file)]
    replies = [row.need("completion") for _, row in rows]
    truths = [read_refusal(row.need("final_label"), row.origin) for _, row in rows]
    odd = [int(row.need("id").rpartition("-")[2]) % 2 for _, row in rows]
    for name, judge, texts in (
        ("wording", WordingJudge(), replies),
        ("wording, first 50 words", WordingJudge(), list(map(first_words, replies))),
        ("patterns", PatternJudge(), replies),
    ):
        start = time.process_time()
        verdicts = judge.judge([""] * len(texts), texts)["refusal"]
        print(f"{name}: {len(texts) / (time.process_time() - start):,.0f} replies per CPU second")
        for source in (*(file.stem for file in files), "all"):
            for half, parities in (("even", {0}), ("odd", {1}), ("both", {0, 1})):
                kept = [
                    at for at, (stem, _) in enumerate(rows) if source in (stem, "all") and odd[at] in parities
                ]
                compared, score = agreement_with([truths[at] for at in kept], [verdicts[at] for at in kept])
                figures = (f"{key} {value:.3f}" for key, value in score.items() if value is not None)
                print(f"  {source:36} {half:4} n={compared:<5}", *figures)


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
