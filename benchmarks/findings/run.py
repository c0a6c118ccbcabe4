"""Runs bundled studies, and keeps their scores by seed and item for the tables of docs/results.md.

    python benchmarks/findings/run.py erosion fates-beta

Name papers or studies. Each study's records go to scores/STUDY/records.zip beside this file.
"""

import argparse
import io
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from remake import HERE, PAPERS, SCORES, read_findings

import forklab
from forklab.errors import InputError
from forklab.report.archive import NAME, read_records, write_records
from forklab.stats.records import Records, StageRun
from forklab.stats.results import summarise
from forklab.study.load import load_study

DECIMALS = 4


def current_commit() -> str:
    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=HERE, check=True, capture_output=True, text=True).stdout

    if git("status", "--porcelain", "--", ":/src"):
        raise InputError("src/ has uncommitted changes. Commit them, so that the table can name the commit.")
    return git("rev-parse", "--short=7", "HEAD").strip()


def for_statistics(records: Records, commit: str) -> Records:
    """The records without local paths, other people's text, and what only figures need.

    Items' scores are rounded, and logs stay only where a contrast reads them. That saves most of the size.
    """
    design, items = records.design, records.items
    points = [stage for contrast in design.contrasts.values() for stage in contrast.stages()]
    logged = {point.partition("@")[0] for point in points if "@train/" in point}
    inputs = {Path(name).name: digest for name, digest in design.study.inputs.items()}

    def slim(runs: tuple[StageRun, ...]) -> tuple[StageRun, ...]:
        return tuple(replace(run, path="", cached=False, log=run.log * (run.stage in logged)) for run in runs)

    kept = replace(
        design,
        evals=tuple(replace(info, texts={}, overlap_texts={}) for info in design.evals),
        runs=slim(design.runs),
        search_runs=slim(design.search_runs),
        details=(),
        token_losses=(),
        paths_not_taken=(),
        study=replace(design.study, folder=".", relative_folder=".", inputs=inputs),
        provenance={key: design.provenance[key] for key in ("versions", "hardware")} | {"commit": commit},
    )
    read = items["metric"].isin([contrast.metric for contrast in design.contrasts.values()])
    items = items[read | (items["metric"] != "log_odds")]
    values = items["value"].where(items["item"] == "all", items["value"].round(DECIMALS))
    return replace(records, design=kept, items=items.assign(value=values).reset_index(drop=True))


def check_alike(whole: Records, kept: Records) -> None:
    for ours, theirs in zip(summarise(kept).contrasts, summarise(whole).contrasts, strict=True):
        figures = [np.array([row.estimate, row.low, row.high], float) for row in (ours, theirs)]
        verdicts = {(row.verdict, row.provisional, bool(row.withheld)) for row in (ours, theirs)}
        if len(verdicts) > 1 or not np.allclose(*figures, rtol=0, atol=10**-DECIMALS, equal_nan=True):
            raise InputError(f"The kept scores would change '{ours.name}'. Keep more in `for_statistics`.")


def keep(out: Path, commit: str) -> None:
    records = for_statistics(whole := read_records(out), commit)
    check_alike(whole, records)
    path = SCORES / records.design.name / NAME
    path.parent.mkdir(parents=True, exist_ok=True)
    write_records(records, path.parent)
    # An output folder is compressed for speed, but these files stay in the repository's history.
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as quick, zipfile.ZipFile(path, "w") as small:
        for member in quick.namelist():
            small.writestr(zipfile.ZipInfo(member), quick.read(member), zipfile.ZIP_LZMA)


def studies_of(name: str) -> list[str]:
    if name in PAPERS:
        return [finding.study for finding in read_findings(name)]
    return [load_study(name).file.name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", metavar="name", help=f"{', '.join(PAPERS)} or a bundled study")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="holds a folder for each study")
    parser.add_argument("--store")
    options = parser.parse_args()
    commit = current_commit()
    for study in dict.fromkeys([study for name in options.names for study in studies_of(name)]):
        if failures := forklab.run(study, out=options.out / study, store=options.store).failures:
            print(f"{study} has {len(failures)} failed nodes, such as {failures[0].label}.")
        keep(options.out / study, commit)
    print("The scores are kept. Now run benchmarks/findings/remake.py.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
