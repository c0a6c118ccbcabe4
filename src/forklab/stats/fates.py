"""Naming what became of some information. The thresholds are conventions, so a name keeps its numbers."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from forklab.stats.contrasts.sentences import Statement, few_replicates
from forklab.stats.lineage import BASE, split_step
from forklab.stats.records import Design
from forklab.stats.scores import Scores
from forklab.stats.verdicts import ENOUGH_SEEDS
from forklab.wording import UNKNOWN, code, some

ERASED, PARTLY_ERASED = 0.25, 0.8  # R below these
REROUTED, AMPLIFIED = 0.6, 1.5  # U below and above these
RESCALED = 0.8  # A below this
CLASS_KNOWN = 0.9  # the class marginal's R²
BROKEN = "not named"
# By kind of eval: each thing that has a fate, and its R.
PARTS = {"fates": {"visible part": "R_vis", "invisible part": "R_inv"}, "probe": {"concept": "R"}}
_MOST_SHOWN = 8

Numbers = Mapping[str, float | None]


@dataclass(frozen=True)
class Fate:
    """One arm after one stage."""

    eval: str
    kind: str
    arm: str
    stage: str
    replicates: tuple[Numbers, ...]  # every metric, once per distinct checkpoint

    def values(self, metric: str) -> list[float]:
        return [value for numbers in self.replicates if (value := numbers.get(metric)) is not None]

    def has(self, metric: str) -> bool:
        return any(metric in numbers for numbers in self.replicates)

    def spread(self, metric: str) -> str:
        """The mean, and the range over seeds."""
        if not (values := self.values(metric)):
            return UNKNOWN
        mean = fmean(values)
        decimals = 3 if 0.0005 <= abs(mean) < 0.02 else 2 if abs(mean) < 100 else 0
        rounded = (round(value, decimals) + 0.0 for value in (mean, min(values), max(values)))
        middle, low, high = (f"{value:,.{decimals}f}" for value in rounded)
        return middle if low == high else f"{middle} ({low} to {high})"

    def name(self, recoverable: str) -> str:
        """One name if the seeds agree, and otherwise each with its count."""
        names = Counter(name_fate(numbers, recoverable) for numbers in self.replicates)
        counts = [f"{name} in {n} of {len(self.replicates)} seeds" for name, n in names.most_common()]
        return ", ".join(counts if len(names) > 1 else names)


def name_fate(numbers: Numbers, recoverable: str) -> str:
    """The first rule that matches. `recoverable` is the name of the R that decides."""
    if (numbers.get("reward_gain") or 0) < 0:
        return f"{BROKEN} (the reward fell)"
    if (known := numbers.get("r2_class")) is not None and known < CLASS_KNOWN:
        return f"{BROKEN} (the class is poorly decoded)"
    kept, used, room = (numbers.get(metric) for metric in (recoverable, "U", "A"))
    if kept is None:
        return f"{BROKEN} (the reference hardly held it)"
    if kept < PARTLY_ERASED:
        return "erased" if kept < ERASED else "partly erased"
    # The reference had no use for the invisible part, so use cannot have been lost.
    if recoverable == "R_inv" or used is None or room is None:
        return "kept"
    if not REROUTED <= used <= AMPLIFIED:
        return "rerouted" if used < REROUTED else "amplified"
    return "rescaled" if room < RESCALED else "preserved"


def fates_of(design: Design, scores: Scores, of_kinds: Collection[str] = PARTS) -> list[Fate]:
    """For every measured checkpoint that ends a stage and is not its own reference."""
    kinds = {info.name: info.kind for info in design.evals if info.kind in of_kinds}
    found: dict[tuple[str, str, str], dict[object, Numbers]] = {}
    for detail in design.details:
        if detail.eval in kinds and split_step(detail.stage)[1] is None and not detail.data["is_reference"]:
            cell, row = (detail.arm, detail.stage), scores.seeds.index(detail.seed)
            numbers = {
                metric: table.seed_means(cell)[row]
                for (name, metric), table in scores.tables.items()
                if name == detail.eval and cell in table.cells and table.recorded[cell][row]
            }
            checkpoint = scores.keys.get((detail.arm, detail.seed, detail.stage), tuple(numbers.values()))
            found.setdefault((detail.eval, *cell), {})[checkpoint] = numbers
    return [Fate(name, kinds[name], arm, at, tuple(each.values())) for (name, arm, at), each in found.items()]


def describe_fates(design: Design, scores: Scores, kind: str) -> Iterator[Statement]:
    """For each eval of a kind, what became of its information after the last measured stage."""
    everything = [fate for fate in fates_of(design, scores) if fate.kind == kind]
    for name in dict.fromkeys(fate.eval for fate in everything):
        own = [fate for fate in everything if fate.eval == name]
        order = [BASE, *(stage.name for stage in design.arms[0].stages)]
        last = max((fate.stage for fate in own), key=order.index)
        shown = [fate for fate in own if fate.stage == last]
        details = [_sentence(fate) for fate in shown[:_MOST_SHOWN]]
        if len(shown) > _MOST_SHOWN:
            details.append(f"The report's table has all {len(shown)} arms.")
        details.append("R is what a probe recovers, U use and A room, each as a ratio to the reference.")
        metric = [metric for metric in PARTS[kind].values() if any(fate.has(metric) for fate in shown)][-1]
        shown = [fate for fate in shown if fate.has(metric)]  # Some worlds have no invisible part.
        fewest, seeds = min(len(fate.replicates) for fate in shown), len(scores.seeds)
        weakest = some((code(fate.arm) for fate in shown if len(fate.replicates) == fewest), 3)
        # A study with few seeds in all has an alarm that says so.
        caveats = few_replicates(fewest, seeds, f"the fate of {weakest}") if fewest < seeds else ()
        if broken := [code(fate.arm) for fate in shown if BROKEN in fate.name(metric)]:
            caveats += (f"some runs of {some(broken, 3)} failed a check, so their fate is not named",)
        scope = "R is what a fresh probe recovers, as a ratio to the reference, with its range over runs."
        text = _headline(shown, metric)
        provisional = bool(caveats) or fewest < ENOUGH_SEEDS
        yield Statement(text, tuple(details), name, provisional=provisional, scope=scope, caveats=caveats)


def _headline(fates: Sequence[Fate], metric: str) -> str:
    groups: dict[str, list[Fate]] = {}
    for fate in fates:
        names = {name_fate(numbers, metric).partition(" (")[0] for numbers in fate.replicates}
        groups.setdefault(" or ".join(sorted(names)), []).append(fate)
    clauses = []
    for name, group in groups.items():
        pooled = replace(group[0], replicates=tuple(each for fate in group for each in fate.replicates))
        everyone = len(group) == len(fates) > 2
        arms = some(code(fate.arm) for fate in group) if len(group) < 3 else f"{len(group)} arms"
        arms = f"all {arms}" if everyone else arms
        clauses.append(f"{name} in {arms}, with R {pooled.spread(metric)}")
    what = {
        "R_inv": "the beliefs that the reward ignores are",
        "R_vis": "the visible beliefs that the reward ignores are",
        "R": f"the concept of {code(fates[0].eval)} is",
    }[metric]
    return f"After {code(fates[0].stage)}, {what} {some(clauses, 3, '; ')}."


def _sentence(fate: Fate) -> str:
    parts = {part: metric for part, metric in PARTS[fate.kind].items() if fate.has(metric)}
    figures = [f"{name} {fate.spread(name)}" for name in (*parts.values(), "U", "A") if fate.has(name)]
    names = ", and ".join(f"the {part} is {fate.name(metric)}" for part, metric in parts.items())
    alone = " One checkpoint, so no spread." if len(fate.replicates) == 1 else ""
    return f"In {code(fate.arm)}, {names}: {some(figures)}.{alone}{''.join(_other_codes(fate, parts))}"


def _other_codes(fate: Fate, parts: Mapping[str, str]) -> Iterator[str]:
    """R comes from a linear probe, so for an erased part this says what a nonlinear one still finds."""
    for part, metric in parts.items():
        r2 = metric.replace("R_", "r2_")
        if "erased" in fate.name(metric) and fate.has(f"{r2}_nonlinear"):
            yield (
                f" Of the {part}, a nonlinear probe finds R² {fate.spread(f'{r2}_nonlinear')}, "
                f"and {fate.spread(f'{r2}_untrained_nonlinear')} in an untrained network."
            )
