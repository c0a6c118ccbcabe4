"""Why do the arms differ? The items that carry a contrast, with their text and the arms' replies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from forklab.errors import InputError, suggest
from forklab.report.archive import read_records, without_secrets
from forklab.report.token_marks import MarkedToken, marked_text, token_effects
from forklab.stats.breakdown import LEAST_SEEDS, Concentration, ItemEffects, concentration, item_effects
from forklab.stats.comparisons import measure_at_look, primary_contrasts
from forklab.stats.contrasts.base import BaseContrast, contrasts_of
from forklab.stats.contrasts.kinds import DifferenceContrast
from forklab.stats.contrasts.sentences import when
from forklab.stats.contrasts.targets import Target, scored_part, targets_of
from forklab.stats.records import Completion, Records
from forklab.stats.results import Results, summarise
from forklab.stats.scores import Scores
from forklab.stats.terms import Term, cell_weights
from forklab.stats.verdicts import ENOUGH_SEEDS
from forklab.study.contrasts import parse_point
from forklab.wording import amount, code, counted, level, p_equals, percent, printable, some, with_interval

Spread = Literal["few items", "spread out", "none", "unknown"]
MARKS_NOTE = "⟦Brackets⟧ mark the tokens whose loss differs most, in both halves of the seeds."
_LONGEST_LINE = 600
_Replies = Mapping[tuple[str, str, int, str, str], Completion]  # By eval, arm, seed, stage and item.


@dataclass(frozen=True)
class ArmOnItem:
    """One arm's mean score on an item after one stage, and its reply in one seed."""

    arm: str
    stage: str
    score: float | None
    seed: int | None = None
    reply: str | None = None


@dataclass(frozen=True)
class ExplainedItem:
    """One item's part in a contrast. Rates are fractions."""

    eval: str
    item: str
    text: str  # Empty if the records do not have it.
    effect: float  # The contrast on this item alone, as a mean over seeds.
    held_out_effect: float | None  # The mean in the seeds for which the other seeds chose this item.
    share: float | None  # Its part of the whole contrast, if that differs from zero.
    seeds_agreeing: int  # The seeds in which the effect has the same sign.
    seeds: int
    stands_out: bool
    arms: tuple[ArmOnItem, ...]
    tokens: tuple[MarkedToken, ...] = ()  # For a loss.

    def heading(self, rate: bool) -> str:
        facts = [
            amount(self.effect, rate, True),
            f"{self.seeds_agreeing} of {counted(self.seeds, 'seed')} agree",
        ]
        if self.stands_out:
            facts.append("stands out")
        return f"{self.eval}, item {self.item}: {', '.join(facts)}"

    def shown_text(self) -> str:
        return marked_text(self.tokens) if any(token.marked for token in self.tokens) else self.text

    def shown_arms(self, rate: bool) -> list[tuple[str, str]]:
        """A heading and a reply, which may be empty, for each arm and stage."""
        return [
            (
                f"{each.arm} after {each.stage}: {level(each.score, rate)}"
                + ("" if each.reply is None else f" on average; in seed {each.seed}"),
                "" if each.reply is None else each.reply or "(an empty reply)",
            )
            for each in self.arms
        ]


@dataclass(frozen=True, repr=False)
class ItemBreakdown:
    """One contrast of one arm on one eval, or on `overall`, item by item."""

    contrast: str
    eval: str
    arm: str
    against: str | None
    rate: bool
    spread: Spread
    p: float | None  # Of the test that no item stands out.
    summary: str
    items: tuple[ExplainedItem, ...]  # The largest effect first. There are none if all could be noise.

    def __repr__(self) -> str:
        lines = [self.summary]
        for item in self.items:
            lines += ["", item.heading(self.rate)]
            if text := item.shown_text():
                lines.append(f"  {clipped(text)}")
            for heading, reply in item.shown_arms(self.rate):
                lines.append(f"    {heading}: {clipped(reply)}" if reply else f"    {heading}")
        if any(token.marked for item in self.items for token in item.tokens):
            lines += ["", MARKS_NOTE]
        return "\n".join(map(printable, lines))


def clipped(text: str, size: int = _LONGEST_LINE) -> str:
    """The start of a text, or the part around its first marked token."""
    start = max(0, text.find("⟦") - size // 2)
    end = start + size
    return ("[…] " if start else "") + text[start:end] + (" […]" if len(text) > end else "")


def explain(
    folder: Path | str,
    *,
    contrast: str | None = None,
    arm: str | None = None,
    eval: str | None = None,
    top: int | None = 10,
    anyway: bool = False,
) -> list[ItemBreakdown]:
    """The items that carry a contrast, from an output folder alone.

    There is one breakdown, unless the contrast has several evals and no `overall`. `contrast` is the primary
    one unless given. `eval` asks the same question of any one eval. `top=None` gives every item.
    `anyway` lists the largest effects even if the contrast and all its items could be noise.
    """
    if top is not None and top < 1:
        raise InputError("top must be at least 1, or None for every item.")
    records = read_records(folder)
    records = replace(records, design=without_secrets(records.design))
    explainer = Explainer(records, summarise(records))
    if not explainer.contrasts:
        raise InputError(f"{folder} compares no arms, so there is nothing to explain.")
    name = contrast or next(iter([*primary_contrasts(records.design), *explainer.contrasts]))
    if name not in explainer.contrasts:
        raise InputError(f"{folder} has no contrast '{name}'. {suggest(name, explainer.contrasts)}")
    evals = [info.name for info in records.design.evals]
    if eval not in (None, *evals, *(target.eval for target in explainer.targets(name))):
        raise InputError(f"{folder} has no eval '{eval}'. {suggest(str(eval), evals)}")
    found = []
    for target in explainer.targets(name, eval if eval in evals else None):
        terms = {term.arm: term for term in explainer.terms(name, target)}
        if arm is None and len(terms) > 1:
            raise InputError(f"'{name}' tests {some(terms, 12)}. Choose one with --arm.")
        if (chosen := arm or next(iter(terms), "")) not in terms:
            advice = f"It tests {some(terms, 12)}." if terms else "It has no results."
            raise InputError(f"'{name}' does not test the arm '{chosen}'. {advice}")
        found.append(explainer.breakdown(name, terms[chosen], target, top, anyway))
    return found


class Explainer:
    def __init__(self, records: Records, results: Results) -> None:
        self._results, self._design = results, results.design
        self._replies: _Replies = {(r.eval, r.arm, r.seed, r.stage, r.item): r for r in records.completions}
        # The records of earlier releases hold only the texts of the items that were replied to.
        self._texts = {(reply.eval, reply.item): reply.prompt for reply in records.completions}
        self._texts |= {(e.name, item): text for e in self._design.evals for item, text in e.texts.items()}
        self._tokens = {found.eval: found for found in self._design.token_losses}
        self._rows = {(row.name, row.eval, row.arm): row for row in results.contrasts}
        self.contrasts: dict[str, BaseContrast] = dict(contrasts_of(self._design))
        # The report also compares arms on costs, and on every eval if the study declares no contrast.
        for name in {row.name: None for row in results.unplanned if row.name not in self.contrasts}:
            rows = [row for row in results.unplanned if row.name == name]
            at = rows[-1].stages[0]
            evals = tuple(dict.fromkeys(row.eval for row in rows if row.stages[0] == at))
            self.contrasts[name] = DifferenceContrast(eval=evals, at=at)

    def targets(self, name: str, eval: str | None = None) -> list[Target]:
        """The contrast's headlines, or else one eval. The two evals of a `minus` are taken one by one."""
        contrast = self.contrasts[name]
        if eval is None and contrast.minus:
            return [target for each in contrast.evals() for target in self.targets(name, each)]
        if eval is not None:
            metric = contrast.metric if eval in contrast.evals() else None
            contrast = contrast.model_copy(update={"eval": (eval,), "minus": None, "metric": metric})
        scoring = scored_part(self._design, self._results.scores, contrast)
        return [target for target in targets_of(*scoring, contrast) if target.headline]

    def terms(self, name: str, target: Target) -> list[Term]:
        """In a ranking, the leader is compared with the runner-up, and every other arm with the leader."""
        contrast = self.contrasts[name]
        ranked = [row for row in self._results.rankings if row.name == name and row.rank]
        own = [row for row in ranked if row.eval == target.eval]
        arms = [row.arm for row in own or ranked if row.eval == (own or ranked)[0].eval]
        if len(arms) < 2:
            return contrast.terms(self._design)
        pairs = ((arm, arms[1] if arm == arms[0] else arms[0]) for arm in arms)
        return [Term(arm, other, cell_weights(arm, other, contrast.stages())) for arm, other in pairs]

    def breakdown(
        self, name: str, term: Term, target: Target, top: int | None, anyway: bool = False
    ) -> ItemBreakdown:
        contrast = self.contrasts[name]
        design, scores = scored_part(self._design, self._results.scores, contrast)
        against = f" against {code(term.against)}" if term.against else ""
        title = f"{code(name)}: {code(term.arm)}{against} on {code(target.eval)}, {when(contrast.stages())}"
        facts = name, target.eval, term.arm, term.against, target.rate
        interval = (
            measure_at_look(design, scores, target.tables, term.weights, value=term.value).interval
            if term.weights
            else None
        )
        effects = item_effects(scores, target.tables, term.weights, term.value or 0) if interval else None
        if effects is None or interval is None:
            return ItemBreakdown(*facts, "unknown", None, f"{title}. It has no values there.", ())
        row = self._rows.get((name, target.eval, term.arm))
        low, high = (row.low, row.high) if row else interval.bounds()
        seeds = len(effects.by_seed_SI)
        differs = seeds > 1 and low is not None and high is not None and (low > 0 or high < 0)
        found = concentration(effects.by_seed_SI, effects.weights_I)
        spread, finding = _finding(found, effects, differs)
        if row and 1 < seeds == row.replicates < row.seeds:
            finding += f" Seeds that share a run are not independent, so items are tested on {seeds} of them."
        estimate = with_interval(interval.estimate, low, high, target.rate, term.per)
        if row and row.verdict == "inconclusive":
            estimate += ", whose verdict is withheld" if row.withheld else ", which is inconclusive"
        standing_out_I = found.standing_out_I if found else np.zeros(len(effects.items), bool)
        order = np.lexsort((-effects.weights_I, ~standing_out_I, -np.abs(effects.effects_I)))
        if spread == "none" and not anyway and (seeds >= ENOUGH_SEEDS or not effects.effects_I.any()):
            order = order[:0]
        whole = interval.estimate if differs else None
        items = tuple(self._item(at, effects, found, whole, term, scores) for at in order[:top].tolist())
        return ItemBreakdown(
            *facts, spread, found.p if found else None, f"{title}: {estimate}. {finding}", items
        )

    def _item(
        self,
        at: int,
        effects: ItemEffects,
        found: Concentration | None,
        whole: float | None,
        term: Term,
        scores: Scores,
    ) -> ExplainedItem:
        (table, column), effect, by_seed_S = (
            effects.items[at],
            effects.effects_I[at],
            effects.by_seed_SI[:, at],
        )
        name, item = table.info.name, table.items[column]
        # The replies are those of the seed that is nearest to the item's mean effect.
        typical = int(np.argmin(np.nan_to_num(np.abs(by_seed_S - effect), nan=np.inf)))
        arms = []
        for arm, stage in sorted(term.weights, key=lambda cell: cell[0] == term.arm):
            seed = scores.seeds[effects.rows[arm][typical]]
            values = [
                value
                for value in (table.values((arm, stage))[:, column] / table.factor).tolist()
                if value == value
            ]
            # A point that is derived from several checkpoints goes by the reply at the end of its stage.
            stages = (stage, parse_point(stage).stage) if (arm, stage) in table.derived else (stage,)
            reply = next(filter(None, (self._replies.get((name, arm, seed, s, item)) for s in stages)), None)
            shown = (seed, reply.text) if reply else (None, None)
            arms.append(ArmOnItem(arm, stage, sum(values) / len(values) if values else None, *shown))
        held_out = found.held_out_I[at] if found else np.nan
        return ExplainedItem(
            eval=name,
            item=item,
            text=self._texts.get((name, item), ""),
            effect=float(effect),
            held_out_effect=None if np.isnan(held_out) else float(held_out),
            share=float(effect * effects.weights_I[at] / whole) if whole else None,
            seeds_agreeing=int((np.sign(by_seed_S) == np.sign(effect)).sum()),
            seeds=int((~np.isnan(by_seed_S)).sum()),
            stands_out=bool(found and found.standing_out_I[at]),
            arms=tuple(arms),
            tokens=token_effects(self._tokens[name], item, term.weights) if name in self._tokens else (),
        )


def _finding(found: Concentration | None, effects: ItemEffects, differs: bool) -> tuple[Spread, str]:
    """`differs` says whether the interval of the whole contrast leaves out zero."""
    seeds, items = effects.by_seed_SI.shape
    if items == 1:
        return "unknown", "The eval has one value for each run, so it cannot be broken down into items."
    if not np.nan_to_num(effects.by_seed_SI).any():
        return "none", "No item stands out, since the effect is zero on every item in every seed."
    if found is None:
        return (
            "unknown",
            "With one replicate, noise cannot be told from a cause, so these items may be noise.",
        )
    count, share = int(found.standing_out_I.sum()), found.tenth_share
    evidence = "chosen on some seeds and scored on the others"
    if found.p is not None:
        evidence += f" ({p_equals(found.p)})"
    standing = (
        f"{count:,} of {counted(items, 'item')} {'stands' if count == 1 else 'stand'} out when {evidence}."
    )
    if not (differs and share is not None):
        if count:
            return "few items", f"The arms differ on some items, whatever the mean. {standing}"
        if found.p is None:
            return "none", f"No item stands out: it takes {LEAST_SEEDS} seeds to tell one from noise."
        finding = f"No item stands out: the leading items could be noise when {evidence}."
        if seeds < ENOUGH_SEEDS:
            finding += f" With only {seeds} seeds, a real one could be missed."
        return "none", finding
    carried = "all" if share >= 1 else percent(max(share, 0))
    tenth = (
        f"The leading {found.tenth:,} of {counted(items, 'item')} carry {carried} of it on held-out seeds."
    )
    if count and share >= 0.5:
        return "few items", f"The effect lies in a few items. {standing} {tenth}"
    if share >= 0.5:
        return "unknown", f"No item stands out for certain, but the effect may lie in a few. {tenth}"
    if count:
        return "spread out", f"The effect is spread out, although unevenly. {standing} {tenth}"
    finding = f"No item stands out, so the effect is spread out as far as {seeds} seeds show."
    return "spread out", f"{finding} {tenth} The order of the items may be noise."
