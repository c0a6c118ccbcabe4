"""Runs the bundled studies behind one paper's findings, and prints its table for docs/results.md.

    python benchmarks/findings/run.py erosion|fates|ceiling

A file beside this one says which contrast tests each finding, and which verdict would reproduce it.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from ruamel.yaml import YAML

import forklab
from forklab.errors import InputError
from forklab.stats.verdicts import ContrastResult

HERE = Path(__file__).parent
COLUMNS = ("Finding", "The paper", "Study", "Here", "Margin", "Seeds", "Outcome")


class Finding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    finding: str
    paper: str = ""  # Its figure, if it gives one.
    study: str
    contrast: str
    where: dict[str, Any] = {}  # Fields of the contrast's rows. A list matches any of its values.
    expect: Literal["higher", "lower", "equivalent"] | None = None  # None if the paper left it open.


def read_findings(paper: str) -> list[Finding]:
    return [Finding(**entry) for entry in YAML(typ="safe").load(HERE / f"{paper}.yaml")]


def rows_of(finding: Finding, contrasts: Sequence[ContrastResult]) -> list[ContrastResult]:
    wanted = {"name": finding.contrast} | (
        finding.where if "eval" in finding.where else {"headline": True} | finding.where
    )
    rows = [
        row
        for row in contrasts
        if all(getattr(row, key) in (one if isinstance(one, list) else [one]) for key, one in wanted.items())
    ]
    if not rows:
        raise InputError(f"The results of {finding.study} have no row with {wanted}. Run the study again.")
    return rows


def is_beyond_margin(row: ContrastResult) -> bool:
    return row.low > row.margin or row.high < -row.margin


def cost_of_deciding(row: ContrastResult) -> str:
    """The first sentence of its next step, without the list of arms."""
    step = (row.next_step or row.reason).removeprefix("Next step: ").partition(". ")[0].rstrip(".")
    step = re.sub(r"(seeds?) of .+? \(", r"\1 (", step)
    return f"{step[:1].upper()}{step[1:]}."


def outcome(finding: Finding, rows: Sequence[ContrastResult]) -> str:
    """A finding about several rows needs them all, so one that is decided against it settles it."""
    open_rows = [row for row in rows if row.verdict == "inconclusive"]
    verdicts = dict.fromkeys(row.verdict for row in rows if row.verdict != "inconclusive")
    named = ", ".join(f"`{verdict}`" for verdict in verdicts)
    named += ", provisional" * any(row.provisional for row in rows if row.verdict != "inconclusive")
    against = [row for row in rows if row.verdict not in ("inconclusive", finding.expect)]
    if finding.expect == "equivalent" and against and not any(map(is_beyond_margin, against)):
        return f"*undecided*. It is {named}, but perhaps by less than the margin."
    if finding.expect and against:
        return f"**not reproduced**: {named}"
    if open_rows:
        return f"*undecided*. {cost_of_deciding(open_rows[0])}"
    return f"**reproduced**: {named}" if finding.expect else f"**decided**: {named}"


def figure(value: float | None, rate: bool) -> str:
    if value is None:
        return ""
    text = f"{100 * value:.1f}" if rate else f"{value:.{3 if abs(value) < 0.1 else 2}f}"
    return text.replace("-", "−")


def estimate(rows: Sequence[ContrastResult]) -> str:
    if any(row.low is None for row in rows):
        return "no interval"
    rate = rows[0].rate
    low, high = figure(min(row.low for row in rows), rate), figure(max(row.high for row in rows), rate)
    least, most = (figure(pick(row.estimate for row in rows), rate) for pick in (min, max))
    text = f"{least} ({low} to {high})" if len(rows) == 1 else f"{least} to {most} (all in {low} to {high})"
    return f"{text} {rows[0].per}".strip()


def cells(finding: Finding, contrasts: Sequence[ContrastResult] | None) -> list[str]:
    known = [finding.finding, finding.paper or "left open", f"`{finding.study}`"]
    if contrasts is None:
        return [*known, "", "", "", "*undecided*. Not run."]
    rows = rows_of(finding, contrasts)
    seeds = "-".join(map(str, sorted({pick(row.seeds for row in rows) for pick in (min, max)})))
    return [*known, estimate(rows), figure(rows[0].margin, rows[0].rate), seeds, outcome(finding, rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paper", choices=sorted(path.stem for path in HERE.glob("*.yaml")))
    parser.add_argument("--out", type=Path, default=Path("runs"), help="holds a folder for each study")
    parser.add_argument("--store")
    parser.add_argument("--no-run", action="store_true", help="read the results that are there")
    options = parser.parse_args()
    findings, contrasts = read_findings(options.paper), {}
    for study in dict.fromkeys(finding.study for finding in findings):
        folder = options.out / study
        if not options.no_run:
            contrasts[study] = forklab.run(study, out=folder, store=options.store).contrasts
        elif (folder / "results.json").exists():
            contrasts[study] = forklab.load_results(folder).contrasts
    table = [cells(finding, contrasts.get(finding.study)) for finding in findings]
    for line in (COLUMNS, ["---"] * len(COLUMNS), *table):
        print("|", " | ".join(line), "|")
    print(f"\n{sum('undecided' not in line[-1] for line in table)} of {len(table)} are decided.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
