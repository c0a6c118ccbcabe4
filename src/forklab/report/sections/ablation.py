"""What each source does to each eval, in a study with `ablate`."""

from dataclasses import dataclass

from forklab.report.blocks import Cells, Gallery, Section, Table, probability, section, share, signed_cells
from forklab.report.heatmap import Tile, heat_map
from forklab.stats.contrasts.sentences import size_text, when
from forklab.stats.lineage import arm_named
from forklab.stats.mixture.record import Ablation
from forklab.stats.records import OVERALL, Records
from forklab.stats.results import Results
from forklab.stats.verdicts import ContrastResult
from forklab.study.mixes import ABLATION
from forklab.wording import code, number


@dataclass(frozen=True)
class SourceEffect:
    """The score with a source minus the score without it, or the erosion without it minus that with it."""

    source: str
    point: str  # Of a sweep, as in `[lr=0.01]`.
    added: bool
    row: ContrastResult

    @property
    def label(self) -> str:
        return f"{'adding ' if self.added else ''}{self.source}{self.point}"

    @property
    def subject(self) -> str:
        return f"{'Adding ' if self.added else ''}{code(self.source + self.point)}"

    @property
    def figures(self) -> tuple[float | None, float | None, float | None]:
        """The estimate, and the ends of its interval."""
        row = self.row
        if self.added:
            return row.estimate, row.low, row.high
        estimate, low, high = (
            None if value is None else -value for value in (row.estimate, row.high, row.low)
        )
        return estimate, low, high

    @property
    def across_update(self) -> bool:
        return len(self.row.stages) == 2

    @property
    def clear(self) -> bool:
        return self.row.verdict in ("higher", "lower")

    @property
    def finding(self) -> str:
        if not self.clear:
            unclear = "withheld" if self.row.withheld else "undecided"
            return "within the margin" if self.row.verdict == "equivalent" else unclear
        raises = (self.figures[0] or 0) > 0
        if not self.row.good_sign:
            return "raises" if raises else "lowers"
        good, bad = ("protects", "exposes") if self.across_update else ("helps", "hurts")
        return good if raises == (self.row.good_sign > 0) else bad

    def clause(self) -> str:
        """For a clear effect, such as "helps `gsm8k` by 2.0 points (95% interval 1.1 to 2.9)"."""
        row = self.row
        what = "the mean of the evals" if row.eval == OVERALL else code(row.eval)
        if self.across_update and not row.good_sign:
            what = f"the change in {what}"
        if row.eval == OVERALL or self.across_update:
            what += f" {when(row.stages)}"
        size = size_text(row)
        if not row.rate and row.eval not in (OVERALL, row.metric):
            size = size.replace(" (", f" in {row.metric} (", 1)
        return f"{self.finding} {what} by {size}"


def source_effects(results: Results, asked: Ablation) -> list[SourceEffect]:
    effects, sources = [], asked.left_out | asked.added
    for row in (row for row in results.contrasts if row.name in asked.contrasts):
        family = arm_named(results.design, row.arm).family
        effects.append(
            SourceEffect(sources[family], row.arm.removeprefix(family), family in asked.added, row)
        )
    return effects


def ablation(records: Records, results: Results) -> Section | None:
    if (asked := results.design.ablation) is None:
        return None
    rows, tiles, effects = list[Cells](), {}, source_effects(results, asked)
    one_stage = len({effect.row.stages for effect in effects}) == 1
    for effect in effects:
        row, estimate = effect.row, effect.figures[0]
        unit = "points" if row.rate else row.metric
        where: Cells = [effect.source + effect.point, "added" if effect.added else "left out"]
        where += [share(asked.shares[effect.source]), row.eval, " to ".join(row.stages), effect.finding]
        rows.append(
            [*where, *signed_cells(*effect.figures, rate=row.rate), unit, probability(row.p_adjusted)]
        )
        if estimate is not None and not row.withheld:
            column = row.eval if one_stage else f"{row.eval} after {row.stages[0]}"
            if effect.across_update:
                column = f"protection of {row.eval}"
            text = number(estimate, row.rate, signed=True)
            tiles[effect.label, column] = Tile(
                text, estimate, row.good_sign, unit, effect.clear, not effect.clear
            )
    title = f"What each source of {code(asked.stage)} does"
    caption = "The score with the source minus the score without it, with rates in points."
    if update := next((effect.row.stages for effect in effects if effect.across_update), None):
        caption += f" A protection is how much less the score falls with the source {when(update)}."
    columns = ["source", "test", "share", "eval", "stage", "finding", "effect", "95% low", "95% high"]
    charts = [heat_map(f"heat-{ABLATION}", title, tiles, "without it")] if tiles else []
    return section(
        "Sources",
        Gallery(
            charts, f"{caption} A bold effect is clear, and a pale one is undecided or within the margin."
        ),
        Table(ABLATION, title, [*columns, "unit", "adjusted p"], rows, caption, folded=len(rows) > 40),
    )
