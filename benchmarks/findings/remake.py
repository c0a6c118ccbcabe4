"""Remakes the tables of docs/results.md from the kept scores, with today's statistics and no training.

    python benchmarks/findings/remake.py

Each paper's YAML file says which contrast tests a finding, and which verdict would reproduce it.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from ruamel.yaml import YAML

from forklab.errors import InputError
from forklab.report.archive import read_records
from forklab.stats.results import Results, summarise
from forklab.stats.verdicts import ContrastResult

HERE = Path(__file__).parent
SCORES = HERE / "scores"
PAGE = HERE.parents[1] / "docs" / "results.md"
PAPERS = ("erosion", "fates", "ceiling")
COLUMNS = ("Finding", "The paper", "Study and commit", "Here", "Margin", "Replicates", "Outcome")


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


@cache
def results_of(study: str) -> Results:
    if not (SCORES / study).is_dir():
        raise InputError(f"No scores are kept for {study}. Run benchmarks/findings/run.py {study}.")
    return summarise(read_records(SCORES / study))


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
    """The seeds or items of its next step. Times are left out, since they depend on the machine's load."""
    step = row.next_step.removeprefix("Next step: ")
    if "Seeds alone will not do" in step:
        return "Seeds alone will not do."
    step = re.sub(r"(seeds?) of .*", r"\1", step.partition(". ")[0]).replace(
        ", which give most of the noise", ""
    )
    return f"{step[:1].upper()}{step[1:].rstrip('.')}." if step else ""


def outcome(finding: Finding, rows: Sequence[ContrastResult]) -> str:
    """It is in bold if it is decided, which takes a verdict that is neither provisional nor withheld.

    A finding about several rows needs them all, so one that is firmly against it settles it.
    """

    def named(some: Sequence[ContrastResult]) -> str:
        return ", ".join(dict.fromkeys(f"`{row.verdict}`" for row in some))

    firm = [row for row in rows if row.verdict != "inconclusive" and not row.provisional]
    against = [row for row in firm if finding.expect and row.verdict != finding.expect]
    if finding.expect == "equivalent" and against and not any(map(is_beyond_margin, against)):
        return f"*undecided*. It is {named(against)}, but perhaps within the margin."
    if against:
        return f"**not reproduced**: {named(against)}"
    if any(row.withheld for row in rows):
        return "*withheld*"
    if open_rows := [row for row in rows if row.verdict == "inconclusive"]:
        return f"*undecided*. {cost_of_deciding(open_rows[0])}".strip()
    if len(firm) < len(rows):
        return f"*provisional*: {named(rows)}"
    return f"**{'reproduced' if finding.expect else 'decided'}**: {named(rows)}"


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


def cells(finding: Finding, results: Results) -> list[str]:
    asked = [finding.finding, finding.paper or "open"]
    study = f"`{finding.study}` `{results.design.provenance['commit']}`"
    if results.mixture and not results.mixture.confirmed:
        return [*asked, study, "", "", "", "*undecided*. The search found no mix to confirm."]
    rows = rows_of(finding, results.contrasts)
    replicates = "-".join(map(str, sorted({pick(row.replicates for row in rows) for pick in (min, max)})))
    margin = figure(rows[0].margin, rows[0].rate)
    return [*asked, study, estimate(rows), margin, replicates, outcome(finding, rows)]


def table(paper: str) -> str:
    lines = [cells(finding, results_of(finding.study)) for finding in read_findings(paper)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in (COLUMNS, ["---"] * len(COLUMNS), *lines))
    decided = sum(line[-1].startswith("**") for line in lines)
    return f"{text}\nOf these {len(lines)} rows, {decided} are decided."


def remade(page: str) -> str:
    """The page, in which the table under each paper's heading and its count are replaced."""
    for paper in PAPERS:
        before, heading, section = page.partition(f"\n## {paper.title()}\n")
        if not (old := re.search(r"^\| Finding .*? are decided\.", section, re.MULTILINE | re.DOTALL)):
            raise InputError(f"{PAGE.name} has no table and count under '## {paper.title()}'. Restore them.")
        page = before + heading + section.replace(old[0], table(paper), 1)
    return page


if __name__ == "__main__":
    try:
        PAGE.write_text(remade(PAGE.read_text()))
    except InputError as error:
        raise SystemExit(str(error)) from None
