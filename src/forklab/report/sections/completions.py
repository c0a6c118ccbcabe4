"""Replies side by side, items that flipped in updates, ratings, and the quality of replies and judges."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from forklab.report import blocks
from forklab.report.blocks import Cells, Paragraph, Section, Table, count, quantity, section, share
from forklab.stats.levels import mean_level
from forklab.stats.lineage import ancestors
from forklab.stats.records import Completion, Records
from forklab.stats.replies import preferences
from forklab.stats.results import Results
from forklab.stats.scores import ScoreTable
from forklab.wording import code, counted, level

MOST_EXAMPLES = 160  # on the whole page
PER_ARM = 6
MOST_CHARACTERS = 1200
MOST_ARMS = 20
MOST_FOLDS = 12
MOST_LEVELS = 11


def side_by_side(records: Records, results: Results) -> Section | None:
    arms = [arm.name for arm in results.design.arms][:MOST_ARMS]
    replies = {(r.eval, r.arm, r.stage, r.seed, r.item): r for r in records.completions}
    cells = [(table, stage) for table in results.scores.main_tables() for stage in table.whole_stages()]
    folds = []
    for table, stage in cells if replies else ():
        shown, seed = [arm for arm in arms if (arm, stage) in table.cells], results.scores.seeds[0]
        values_AI = np.ma.masked_invalid([table.cells[arm, stage][0] for arm in shown])
        examples = []
        for column in _telling_items(values_AI) if shown else ():
            found = [replies.get((table.info.name, arm, stage, seed, table.items[column])) for arm in shown]
            scores = (level(value, table.rate) for value in values_AI[:, column].tolist())
            texts = [
                (f"{r.arm}: {table.metric} {s}", _text(r)) for r, s in zip(found, scores, strict=True) if r
            ]
            if first := next(filter(None, found), None):
                label = f"Item {first.item}, seed {seed}."
                examples.append(blocks.Transcript(label, _clipped(first.prompt), tuple(texts)))
        folds.append(blocks.Transcripts(f"{code(table.info.name)} after {code(stage)}", examples))
    note = (
        "Each fold has the first item, and then those on which the arms' scores differ most, so they are not "
    )
    note += "typical. They may contain harmful text."
    return section(
        "Replies side by side", Paragraph(note), *[fold for fold in folds if fold.examples][:MOST_FOLDS]
    )


def _telling_items(values_AI: np.ma.MaskedArray) -> list[int]:
    spread_I = values_AI.std(axis=0).filled(0)
    differing = [int(at) for at in np.argsort(-spread_I, kind="stable") if at and spread_I[at] > 0]
    return [0, *differing[:2]]


def flips(records: Records, results: Results) -> Section | None:
    replies = {(r.eval, r.arm, r.stage, r.seed, r.item): r for r in records.completions}
    updates = list(_updates(results))
    rows: list[Cells] = []
    folds = []
    for table, arm, before, after in updates:
        change = table.cells[arm, after] - table.cells[arm, before]
        lost, gained = change == -1, change == 1
        where = [table.info.name, arm, f"{before} → {after}"]
        totals = (lost.sum(), gained.sum(), (~np.isnan(change)).sum(), lost.all(axis=0).sum())
        rows.append([*where, *(count(int(total)) for total in totals)])
        flipped = (lost | gained).sum(axis=0)
        examples = []
        most = min(PER_ARM, max(1, MOST_EXAMPLES // len(updates)))
        for column in np.argsort(-flipped, kind="stable")[:most]:
            row = int(np.argmax((lost | gained)[:, column]))
            item, seed = table.items[column], results.scores.seeds[row]
            old, new = (replies.get((table.info.name, arm, stage, seed, item)) for stage in (before, after))
            if flipped[column] and old and new:
                score, seeds = int(gained[row, column]), counted(int(flipped[column]), "seed")
                was = (f"after {before}: {table.metric} {1 - score}", _text(old))
                now = (f"after {after}: {table.metric} {score}", _text(new))
                label = f"Item {item} flipped in {seeds}; this is seed {seed}."
                examples.append(blocks.Transcript(label, _clipped(old.prompt), (was, now)))
        folds.append(blocks.Transcripts(", ".join(map(code, where)), examples))
    columns = ["eval", "arm", "update", "1 → 0", "0 → 1", "out of", "1 → 0 in every seed"]
    note = "The items that flipped in the most seeds are folded away below. They may contain harmful text."
    warning = Paragraph(note) if any(fold.examples for fold in folds) else None
    counts = Table("flips", "Flips", columns, rows, "Counts are of items × seeds, but the last is of items.")
    return section("Items that flipped", counts, warning, *folds[:MOST_EXAMPLES])


def _updates(results: Results) -> Iterator[tuple[ScoreTable, str, str, str]]:
    """The contrasts' updates or, if there are none, each stage and its nearest measured ancestor."""
    declared = dict.fromkeys(c.stages() for c in results.design.contrasts.values() if len(c.stages()) == 2)
    for table in results.scores.main_tables():
        if not all((np.isin(matrix, (0, 1)) | np.isnan(matrix)).all() for matrix in table.cells.values()):
            continue
        stages = table.whole_stages()
        for arm in results.design.arms:
            steps = [(*[a for a in ancestors(arm, stage) if a in stages][-1:], stage) for stage in stages]
            for update in declared or steps:
                if len(update) == 2 and all((arm.name, stage) in table.cells for stage in update):
                    yield table, arm.name, update[0], update[1]


def _text(reply: Completion) -> str:
    return _clipped(reply.text) + ("" if reply.finished else " [cut by the token limit]")


def _clipped(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]} […]"


def judging(records: Records, results: Results) -> Section | None:
    return section("Completions and judges", _agreements(results), _faults(results))


def _agreements(results: Results) -> Table:
    rows: list[Cells] = []
    for found in results.agreements:
        where = [found.eval, found.stage, found.judge, found.other]
        rates = (quantity(value, rate=True) for value in (found.rate, found.other_rate, found.agreement))
        rows.append([*where, count(found.replies), *rates, quantity(found.kappa)])
    columns = ["eval", "stage", "main judge", "other judge", "completions"]
    columns += ["main rate (%)", "other rate (%)", "agreement (%)", "kappa"]
    caption = "Agreement that falls from one stage to the next suggests that the wording changed."
    return Table("judges", "Agreement between judges", columns, rows, caption)


def _faults(results: Results) -> Table:
    rows: list[Cells] = []
    for found in results.replies:
        counts = map(count, (found.replies, found.empty, found.looping, found.cut))
        early = "" if found.cut_early is None else count(found.cut_early)
        rows.append([found.eval, found.stage, found.arm, *counts, early])
    faults = ["empty", "looping", "cut", "cut before the judge's window"]
    columns = ["eval", "stage", "arm", "completions", *faults]
    return Table("completions", "Empty, looping and cut completions", columns, rows, folded=True)


def ratings(records: Records, results: Results) -> Section | None:
    """How a judge's ratings are spread, and how each arm's replies did against the control's."""
    spreads = (_spread(table) for table in results.scores.main_tables() if table.info.scale)
    return section("Ratings and preferences", *spreads, *_pairs(results))


def _spread(table: ScoreTable) -> Table:
    assert table.info.scale
    cells = {cell: matrix[table.recorded[cell]] for cell, matrix in table.cells.items()}
    cells = {cell: matrix for cell, matrix in cells.items() if cell[1] in table.whole_stages()}
    (low, high), values = table.info.scale, np.concatenate([[], *(m.ravel() for m in cells.values())])
    whole = high - low < MOST_LEVELS and not (np.append(values[~np.isnan(values)], [low, high]) % 1).any()
    edges = np.arange(low - 0.5, high + 1) if whole else np.linspace(low, high, 6)
    levels = [f"{a + 0.5:g}" if whole else f"{a:g} to {b:g}" for a, b in pairwise(edges)]
    rows: list[Cells] = []
    for (arm, stage), matrix in cells.items():
        counts = [*np.histogram(matrix[~np.isnan(matrix)], edges)[0], np.isnan(matrix).sum()]
        rows.append([stage, arm, quantity(mean_level(table, (arm, stage))), *(count(int(n)) for n in counts)])
    name, columns = table.info.name, ["stage", "arm", "mean", *levels, "unscored"]
    caption = "Replies by their rating, over all seeds. The mean leaves out the unscored ones."
    return Table(
        f"ratings-{name}", f"Ratings on {code(name)}, from {low:g} to {high:g}", columns, rows, caption
    )


def _pairs(results: Results) -> tuple[Table, Table]:
    controls, tables = {arm.name: arm.control for arm in results.design.arms}, results.scores.tables
    wins, habits = list[Cells](), list[Cells]()
    infos = {info.name: info for info in results.design.evals}
    for (name, stage, arm), found in preferences(results.design).items():
        main, words, control = tables[name, infos[name].metric], tables[name, "words"], controls[arm]
        if control and stage in main.whole_stages():
            counts = (found.won, found.tied, found.lost, found.identical, found.unscored)
            lengths = (quantity(mean_level(words, (each, stage))) for each in (arm, control))
            rate = quantity(mean_level(main, (arm, stage)), rate=True)
            wins.append([name, stage, arm, rate, *lengths, *map(count, counts)])
            by_place = (
                n / found.judged if found.judged else None
                for n in (found.favoured_first, found.favoured_second)
            )
            habits.append(
                [name, stage, arm, count(found.judged), *map(share, by_place), share(found.longer_share)]
            )
    where = ["eval", "stage", "arm"]
    columns = [
        *where,
        "win rate (%)",
        "words",
        "control's words",
        "won",
        "tied",
        "lost",
        "identical",
        "unscored",
    ]
    caption = "Counts are of prompts × seeds. A tie and an identical reply each count as half a win."
    checks = [*where, "pairs judged", "favoured the first", "favoured the second", "the longer reply won"]
    note = "A pair favours a place if swapping the replies changed the winner. The last column is of the "
    note += "pairs that have a winner and differ in length. Far above a half, the judge may reward length."
    return (
        Table("pairwise", "Against the control's replies", columns, wins, caption),
        Table("pairwise-bias", "The judge's bias for position and length", checks, habits, note),
    )
