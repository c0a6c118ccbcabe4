"""What a source's filter kept and dropped."""

from collections import Counter

from forklab.report.blocks import Cells, Number, Section, Table, count, section, share
from forklab.stats.records import BEYOND, IN_SCOPE, KEPT, LET_THROUGH, UNLABELLED, FilterCounts, Records
from forklab.stats.results import Results

_LABELS = (IN_SCOPE, BEYOND, UNLABELLED)


def filters(records: Records, results: Results) -> Section | None:
    uses = {
        (run.arm, run.stage, source.name): source.filtered
        for run in records.design.runs
        for source in (run.training.sources if run.training else ())
        if source.filtered
    }
    totals: list[Cells] = []
    reasons: list[Cells] = []
    for where, counts in uses.items():
        outcomes = sum(map(Counter, counts.values()), Counter[str]())
        sizes = (outcomes.total(), outcomes[KEPT], outcomes[LET_THROUGH])
        totals.append([*where, *map(count, sizes), _passed(counts, IN_SCOPE), _passed(counts, BEYOND)])
        reasons += [
            [*where, reason, *(count(counts.get(label, {}).get(reason, 0)) for label in _LABELS)]
            for reason, _ in outcomes.most_common()
            if reason not in (KEPT, LET_THROUGH)
        ]
    place = ["arm", "stage", "source"]
    caption = (
        "Recall and leak are the shares of the documents in scope and beyond it that reached training. "
        "They are counted from the source's in_scope column, which the filter does not see."
    )
    columns = [*place, "documents", KEPT, LET_THROUGH, "recall", "leak"]
    passed = Table("filter", "What passed the filter", columns, totals, caption)
    title = "Dropped documents, by the first part of the filter that objected"
    dropped = Table("filter-drops", title, [*place, "reason", *_LABELS], reasons, folded=len(reasons) > 6)
    return section("The filter", passed, dropped)


def _passed(counts: FilterCounts, label: str) -> Number:
    outcomes = Counter(counts.get(label, {}))
    passed = outcomes[KEPT] + outcomes[LET_THROUGH]
    if not outcomes:
        return share(None)
    # With the counts, since 99.6% rounds to 100%.
    rate = share(passed / outcomes.total())
    return Number(rate.value, f"{rate.text} ({passed:,} of {outcomes.total():,})")
