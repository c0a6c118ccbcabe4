"""Why do the arms differ? The items that carry the primary contrasts."""

import shlex
from collections.abc import Iterator
from itertools import islice

from forklab.report.blocks import Block, Cells, Paragraph, Section, Table, Transcript, Transcripts, section
from forklab.report.explanation import MARKS_NOTE, ExplainedItem, Explainer, ItemBreakdown, clipped
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.wording import code

MOST_BREAKDOWNS, MOST_ITEMS, MOST_CHARACTERS = 4, 5, 1200


def why_arms_differ(records: Records, results: Results) -> Section | None:
    found = list(islice(_breakdowns(records, results), MOST_BREAKDOWNS))
    if not found:
        return None
    rows: list[Cells] = [[b.contrast, b.eval, b.arm, b.against or "", _SPREADS[b.spread]] for b in found]
    blocks: list[Block] = [
        Table("spread", "Where the effect lies", ["contrast", "eval", "arm", "against", "items"], rows)
    ]
    for each in found:
        examples = [_example(item, each.rate) for item in each.items]
        blocks += [
            Paragraph(each.summary),
            Transcripts(f"The largest effects of {code(each.arm)} on {code(each.eval)}", examples),
        ]
    command = shlex.join(
        ["forklab", "explain", "FOLDER", "--contrast", found[0].contrast, "--arm", found[0].arm]
    )
    note = f"For more items, arms and contrasts, use {code(command)}. The items may contain harmful text."
    if any(token.marked for each in found for item in each.items for token in item.tokens):
        note += f" {MARKS_NOTE}"
    return section("Why do the arms differ?", *blocks, Paragraph(note))


_SPREADS = {
    "few items": "some stand out",
    "spread out": "spread out",
    "none": "none stands out",
    "unknown": "unknown",
}


def _breakdowns(records: Records, results: Results) -> Iterator[ItemBreakdown]:
    """Arms with a verdict come first. A ranking gives its leader against the runner-up."""
    explainer = Explainer(records, results)
    undecided = {
        (row.name, row.arm) for row in results.contrasts if row.primary and row.outcome == "undecided"
    }
    for name in primary_contrasts(results.design):
        is_ranking = any(row.name == name for row in results.rankings)
        for target in explainer.targets(name):
            if all(len(table.items) < 2 for table in target.tables):
                continue
            terms = sorted(explainer.terms(name, target), key=lambda term: (name, term.arm) in undecided)
            for term in terms[:1] if is_ranking else terms:
                yield explainer.breakdown(name, term, target, MOST_ITEMS)


def _example(item: ExplainedItem, rate: bool) -> Transcript:
    arms = item.shown_arms(rate)
    label = f"{item.heading(rate)}."
    if not any(reply for _, reply in arms):
        label, arms = f"{label} {'; '.join(heading for heading, _ in arms)}.", []
    replies = tuple((heading, clipped(reply, MOST_CHARACTERS)) for heading, reply in arms)
    return Transcript(
        label, clipped(item.shown_text(), MOST_CHARACTERS) or "(The records have no text.)", replies
    )
