"""Replies side by side, the items that flipped in an update, and the quality of replies and judges."""

from collections.abc import Iterator

import numpy as np

from forklab.report import blocks
from forklab.report.blocks import Cells, Paragraph, Section, Table, count, quantity, section
from forklab.stats.lineage import ancestors
from forklab.stats.records import Completion, Records
from forklab.stats.results import Results
from forklab.stats.scores import ScoreTable
from forklab.wording import counted, level

MOST_EXAMPLES = 160  # on the whole page
PER_ARM = 6
MOST_CHARACTERS = 1200
MOST_ARMS = 20
MOST_FOLDS = 12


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
        folds.append(blocks.Transcripts(f"{table.info.name} after {stage}", examples))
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
        folds.append(blocks.Transcripts(", ".join(where), examples))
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
