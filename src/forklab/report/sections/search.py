"""The sections of a search: those of its fit, and its runs."""

from collections.abc import Callable
from functools import partial

from forklab.report.blocks import Cells, Paragraph, Section, Table, count, quantity, section
from forklab.report.sections import mixture
from forklab.stats.mixture.findings import MixFindings
from forklab.stats.mixture.record import SearchRecord, Trial
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.wording import code, percent, some


def goal_of(record: SearchRecord, trial: Trial) -> float | None:
    parts = [(column.weight, score) for column, score in zip(record.columns, trial.scores, strict=True)]
    if any(weight and score is None for weight, score in parts):
        return None
    return sum(weight * (score or 0) for weight, score in parts) / sum(weight for weight, _ in parts)


def _of_fit(
    part: Callable[[MixFindings], Section | None], records: Records, results: Results
) -> Section | None:
    found = results.mix_findings
    return part(found) if found and part in mixture.parts_of(found) else None


best_mix, responses, trade_offs, checks = (partial(_of_fit, part) for part in mixture.PARTS)


def trials(records: Records, results: Results) -> Section | None:
    if (record := results.design.search) is None:
        return None
    rows: list[Cells] = []
    for trial in record.trials:
        shares = (quantity(share, rate=True) for share in trial.shares)
        scores = map(quantity, (goal_of(record, trial), *trial.scores))
        rows.append([trial.arm, count(trial.round) if trial.round else "", *shares, *scores])
    columns = ["run", "round", *(f"{name} (%)" for name in record.sources), "goal"]
    columns += [column.name for column in record.columns]
    limits = [
        f"{percent(most)} {code(name)}"
        for name, most in zip(record.sources, record.upper, strict=True)
        if most < 1
    ]
    text = (
        f"Each run has seed {record.seed} and its own order of the data in {code(record.stage)}. The goal "
        "and the holds are scored on the items that choose. No contrast reads these scores."
    )
    if limits:
        text += f" At {record.max_passes:g} passes, a mix has at most {some(limits, 12)}."
    return section("The search's runs", Paragraph(text), Table("mix-runs", "Every run", columns, rows))
