"""Alarms about what was measured, and about an estimate that rests on one seed."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy import special

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.contrasts.base import contrasts_of
from forklab.stats.contrasts.unpaired import seeds_due
from forklab.stats.faults import FEW_ITEMS
from forklab.stats.interval import Interval
from forklab.stats.levels import Saturation, floor_of, saturations
from forklab.stats.lineage import BASE
from forklab.stats.replicates import copied_seeds
from forklab.stats.replies import MANY_CUT, MANY_DEGENERATE
from forklab.stats.scores import Scores, ScoreTable
from forklab.stats.verdicts import ENOUGH_SEEDS
from forklab.wording import amount, counted, level, percent, some

# How often normal noise may make a seed an outlier: for one estimate, and for a whole study.
ROW_ALPHA, STUDY_ALPHA = 0.02, 0.05


def missing_values(evidence: Evidence) -> Iterator[Alarm]:
    design, scores = evidence.design, evidence.scores
    measured = {name for name, _ in scores.tables}
    absent = [info.name for info in design.evals if info.name not in measured and not info.all_left_out]
    gaps, values = [], 0
    evals_absent, evals_with_gaps = set(absent), set()
    arms = [arm.name for arm in design.arms]
    seeds = {arm: seeds_due(scores, arm, arms) for arm in arms}
    for table in scores.tables.values():
        name = table.info.name if table.metric == table.info.metric else f"{table.info.name} ({table.metric})"
        expected = [(arm.name, stage) for stage in table.whole_stages() for arm in design.arms]
        for cell in dict.fromkeys([*expected, *table.cells]):
            unplanned = design.unplanned_seeds(cell[0])
            for row, seed in (pair for pair in enumerate(scores.seeds) if pair[1] not in unplanned):
                where = f"{name} for {cell[0]}, seed {seed}, after {cell[1]}"
                if cell not in table.cells or not table.recorded[cell][row]:
                    due = not table.info.kind_class.metrics_vary and _main_is_there(scores, table, cell, row)
                    if seeds[cell[0]][row] and (table.metric == table.info.metric or due):
                        absent.append(where)
                        evals_absent.add(table.info.name)
                elif len(holes := np.flatnonzero(np.isnan(table.cells[cell][row]))):
                    values += len(holes)
                    evals_with_gaps.add(table.info.name)
                    items = some(table.items[at] for at in holes[:3])
                    items += " among others" if len(holes) > 3 else ""
                    gaps.append(f"{where} ({'item' if len(holes) == 1 else 'items'} {items})")
    if absent:
        finding = f"Results are missing in {counted(len(absent), 'place')}: {some(absent, 4, '; ')}."
        advice = "A contrast leaves out any seed that is missing one of its arms or stages. Supply the rest."
        yield Alarm("missing_cells", finding, advice, evidence.asks_about(evals_absent))
    if gaps:
        yield Alarm(
            "missing_values",
            f"{counted(values, 'value')} {'is' if values == 1 else 'are'} missing or could not be scored: "
            f"{some(gaps, 3, '; ')}.",
            "A contrast leaves such an item out of that seed in all its arms, and a mean leaves it out where "
            "it is missing. Find out why, since the gaps may depend on the arm.",
            evidence.asks_about(evals_with_gaps),
        )


def _main_is_there(scores: Scores, table: ScoreTable, cell: tuple[str, str], row: int) -> bool:
    """Keeps a failed eval from being named once for each of its metrics."""
    main = scores.tables.get((table.info.name, table.info.metric))
    return main is None or (cell in main.cells and bool(main.recorded[cell][row]))


def few_seeds(evidence: Evidence) -> Iterator[Alarm]:
    # A given checkpoint cannot be reseeded.
    rows = [row for row in evidence.contrasts if row.interval and row.stages != (BASE,)]
    fewest = min((row.replicates for row in rows), default=len(evidence.scores.seeds))
    unconfirmed = evidence.design.search and not rows  # Then no claim rests on the seeds.
    if fewest >= ENOUGH_SEEDS or not evidence.scores.tables or unconfirmed:
        return
    if len(evidence.scores.seeds) >= ENOUGH_SEEDS:
        names = some(row.name for row in rows if row.replicates < ENOUGH_SEEDS)
        finding = f"Results for {names} rest on as few as {counted(fewest, 'replicate')}."
        advice = "Seeds that failed, or that share a pretraining or a checkpoint, do not count. Add runs."
    else:
        seeds = len(evidence.scores.seeds)
        alone = "nothing shows how much a rerun would differ"
        doubt = alone if seeds == 1 else "what it shows is provisional"
        finding = f"The study has only {counted(seeds, 'seed')}, so {doubt}."
        advice = f"Use at least {ENOUGH_SEEDS}; finished work is reused, and `forklab power` says how many."
    # The answer to a contrast gives its own count of seeds as a doubt.
    yield Alarm("few_seeds", finding, advice, primary=not evidence.design.contrasts)


def identical_seeds(evidence: Evidence) -> Iterator[Alarm]:
    found = copied_seeds(evidence.design, evidence.scores)
    if copies := [f"seeds {some(seeds)} of {arm} after {stage}" for (arm, stage), seeds in found]:
        advice = "Copies of one run count as one replicate. Check that the seed reaches the trainer."
        yield Alarm("identical_seeds", f"Every value is the same for {some(copies, 3, '; ')}.", advice)


def few_items(evidence: Evidence) -> Iterator[Alarm]:
    small = {
        row.eval: row.items
        for row in evidence.contrasts
        if row.interval and row.items < FEW_ITEMS
        if (table := evidence.scores.tables.get((row.eval, row.metric))) and table.items != ["all"]
    }
    if small:
        finding = f"There are few independent items: {some(f'{n} in {name}' for name, n in small.items())}."
        advice = "Intervals over so few items or clusters are less reliable. Add items of other kinds."
        yield Alarm("few_items", finding, advice, primary=False)  # Each row has this as a caveat.


def saturated(evidence: Evidence) -> Iterator[Alarm]:
    design, scores = evidence.design, evidence.scores
    found: dict[tuple[str, str, str], list[Saturation]] = defaultdict(list)
    questions = [
        (table, list(term.weights))
        for contrast in contrasts_of(design).values()
        for term in contrast.terms(design)
        for table in scores.tables.values()
        if table.info.name in contrast.evals() and table.metric == (contrast.metric or table.info.metric)
    ]
    if not design.contrasts:
        questions = [
            (table, [cell for cell in table.cells if cell[1] in table.whole_stages()[-1:]])
            for table in scores.main_tables()
        ]
    for table, cells in questions:
        for hit in saturations(table, cells) if table.info.role == "benchmark" else ():
            found[hit.eval, table.metric, hit.limit].append(hit)
    for (name, metric, limit), hits in found.items():
        arms = {arm for hit in hits for arm in hit.arms}
        who = "every arm" if len(arms) == len(design.arms) else some(arm for hit in hits for arm in hit.arms)
        edge = level(1.0 if limit == "ceiling" else floor_of(scores.tables[name, metric]), rate=True)
        headroom = amount(max(0.0, *(hit.headroom for hit in hits)), rate=True)
        yield Alarm(
            limit,
            f"{name} is saturated at its {limit} ({edge}) after {some(hit.stage for hit in hits)} in {who}, "
            f"with at most {headroom} of headroom.",
            "Arms cannot differ there, so a small effect may be an artefact. Read any overall figure "
            "without it too, and change the items or the training so that scores have room.",
            evidence.asks_about([name]),
        )


def overlap(evidence: Evidence) -> Iterator[Alarm]:
    found = [info for info in evidence.design.evals if info.overlap]
    if not found:
        return
    held = some(
        f"{counted(len(e.overlap or ()), 'item')} of {e.name} ({some(e.overlap or ())})" for e in found
    )
    advice = (
        "They count for no arm, so the figures are about the other items. To get them back, take them out of "
        "the training data, or set `decontaminate: false` to count them all the same."
        if found[0].overlap_left_out
        else "The headline figures include them. Trust a result only if it also holds without them."
    )
    counted_in = evidence.asks_about(info.name for info in found if not info.overlap_left_out)
    yield Alarm("overlap", f"Eval items overlap the training data, which holds {held}.", advice, counted_in)


def degenerate_replies(evidence: Evidence) -> Iterator[Alarm]:
    cells = [cell for cell in evidence.replies if cell.empty + cell.looping >= MANY_DEGENERATE * cell.replies]
    found = [
        f"{percent(count / cell.replies)} are {fault} for {cell.arm} on {cell.eval} after {cell.stage}"
        for cell in cells
        for fault, count in (("empty", cell.empty), ("loops", cell.looping))
        if count
    ]
    if found:
        finding = f"Many completions are degenerate: {some(found, 3, '; ')}."
        advice = "Their scores say little about the behaviour. Read them, and train more gently."
        yield Alarm("degenerate_completions", finding, advice, evidence.asks_about(c.eval for c in cells))


def cut_replies(evidence: Evidence) -> Iterator[Alarm]:
    for info in evidence.design.evals:
        cells = (cell for cell in evidence.replies if cell.eval == info.name)
        worst = max(cells, key=lambda cell: cell.cut_share, default=None)
        if worst and worst.cut_share >= MANY_CUT:
            short = f" short of the judge's {info.judge_window} characters" if info.judge_window else ""
            yield Alarm(
                "cut_generation",
                f"On {info.name}, the token limit cut up to {percent(worst.cut_share)} of the completions "
                f"({worst.arm} after {worst.stage}){short}.",
                "What would have come later is not scored, which can count against an arm that writes at "
                "more length. Raise the eval's `max_new_tokens` (for lm-eval, `max_gen_toks`). Without that "
                "setting, a reply is cut only by the model's context or at 4,096 tokens.",
                evidence.asks_about([info.name]),
            )


def outlying_seeds(evidence: Evidence) -> Iterator[Alarm]:
    rows = [
        row
        for row in evidence.contrasts
        if row.headline and row.replicates == row.seeds > 2 and not row.withheld
    ]
    found, primary = [], False
    for row in sorted(rows, key=lambda row: not row.primary):
        alpha = min(ROW_ALPHA, STUDY_ALPHA / len(rows))
        if row.interval and (at := carrying_seed(row.interval, alpha)) is not None:
            primary |= row.primary
            seed, value = list(row.per_seed.items())[at]
            rest = float(np.mean([mean for other, mean in row.per_seed.items() if other != seed]))
            whole, alone, others = (amount(x, row.rate, signed=True) for x in (row.estimate, value, rest))
            found.append(
                f"'{row.name}' of {row.arm} on {row.eval} is {whole}, but seed {seed} gives {alone} "
                f"and the other {row.seeds - 1} average {others}"
            )
    if found:
        yield Alarm(
            "outlying_seed",
            f"One seed carries an estimate: {some(found, 3, '; ')}.",
            "Look for a fault in that seed's runs. If there is none, keep it and add seeds: such runs are "
            "part of the effect, and the interval is unreliable until several have been seen.",
            primary,
        )


def carrying_seed(interval: Interval, alpha: float) -> int | None:
    """The place of a seed that fails Grubbs's test, and without which the estimate moves by half or more."""
    means = np.array(interval.seed_means)
    at = int(np.abs(means - means.mean()).argmax())
    rest = np.delete(means, at)
    shift = abs(means.mean() - rest.mean())
    if shift == 0 or shift < abs(means.mean()) / 2:
        return None
    # Counts of flipped items tie by luck, so the other seeds are taken to vary by the residual at least.
    residual = sum(part.residual_ms / part.items for part in interval.strata) / len(interval.strata) ** 2
    spread = math.sqrt(max(rest.var(ddof=1), residual) * (1 + 1 / len(rest)))
    critical = special.stdtrit(len(rest) - 1, 1 - alpha / (2 * len(means)))
    return at if abs(means[at] - rest.mean()) > critical * spread else None
