"""Which evals tell the arms apart, and which are mostly noise."""

from forklab.report.blocks import Cells, Number, Paragraph, Section, Table, count, quantity, section
from forklab.stats.contrasts.sentences import score_name, when
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.wording import some


def signal(records: Records, results: Results) -> Section | None:
    rows: list[Cells] = []
    for found in sorted(results.signal, key=lambda found: (found.mostly_noise, -(found.ratio or 0))):
        spreads = (quantity(sd, found.rate) for sd in (found.between_arms, found.between_seeds))
        ratio = Number(found.ratio, "n/a" if found.ratio is None else f"{found.ratio:.1f}")
        unit = "points" if found.rate else found.metric
        rows.append([found.eval, found.stage, unit, count(found.arms), *spreads, ratio])
    columns = ["eval", "stage", "unit", "arms", "SD between arms", "SD between seeds", "signal to noise"]
    caption = "The SD between arms leaves out what the seeds' noise explains. With few arms it is rough."
    table = Table("signal", "Signal and noise", columns, rows, caption)
    return section("Which evals carry signal", Paragraph(noise_sentence(results)), table)


def noise_sentence(results: Results) -> str:
    """Names the evals that are mostly noise, with the stage if they are not so at every stage."""
    clear = {(found.eval, found.metric) for found in results.signal if not found.mostly_noise}
    noisy = [
        score_name(found.eval, found.metric)
        + (f" {when([found.stage])}" if (found.eval, found.metric) in clear else "")
        for found in results.signal
        if found.mostly_noise
    ]
    if not noisy:
        return ""
    return f"Mostly noise, since seeds differ more than these arms do: {some(dict.fromkeys(noisy), 8)}."
