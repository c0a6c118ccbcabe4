"""What a report says first about a study that stopped by itself, or has not finished."""

from typing import TYPE_CHECKING

from forklab.stats.contrasts.sentences import Statement
from forklab.wording import counted, some

if TYPE_CHECKING:
    from forklab.stats.results import Results

_REASONS = {
    "decided": "Decided with {seeds}.",
    "max_seeds": "Stopped at {seeds}, the most allowed, with a question still open.",
    "minutes": "Stopped at {seeds} with a question still open, since the next look would exceed the budget.",
    "items": "Stopped at {seeds} with a question still open, since more seeds cannot help. More items may.",
}


def stopping_statements(results: "Results") -> list[Statement]:
    design = results.design
    seeds = counted(len(design.seeds), "seed")
    if design.interim:
        warning = "Do not stop a study because of what it shows here: that makes false findings more likely."
        return [Statement(f"Interim report, of the first {seeds}.", (warning,))]
    if not design.looks:
        return []
    details = [
        f"The contrasts' intervals hold at all the planned looks together: {some(design.looks, 20)} seeds."
    ]
    if fewer := [f"{arm} with {count}" for arm, count in design.seed_counts.items()]:
        details.append(f"Some arms got no more seeds: {some(fewer, 8)}.")
    text = _REASONS[design.stopping.reason] if design.stopping else "This look has {seeds}."
    return [Statement(text.format(seeds=seeds), tuple(details))]
