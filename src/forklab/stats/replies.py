"""The health of the completions, and how far the judges agree about them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cache

import numpy as np

from forklab.stats.classical import cohen_kappa
from forklab.stats.records import Design, Records
from forklab.stats.scores import Scores

MANY_CUT = 0.1
MANY_DEGENERATE = 0.2
_REPEAT = re.compile(r"(.{1,20}?)\1{3,}")  # A word or a short phrase, four times in a row or more.
PREFERENCES = "preferences"  # The detail in which a judge of pairs keeps its counts.


@dataclass(frozen=True)
class ReplyCounts:
    """One arm's completions for one eval and stage, over all seeds."""

    eval: str
    stage: str
    arm: str
    replies: int
    empty: int
    looping: int
    cut: int  # The token limit stopped these.
    cut_early: int | None  # These were cut before they filled the judge's window, if it has one.

    @property
    def collapsed_share(self) -> float:
        return (self.empty + self.looping) / self.replies

    @property
    def cut_share(self) -> float:
        """The share of replies that the token limit kept the scorer from seeing as much of as it reads."""
        return (self.cut if self.cut_early is None else self.cut_early) / self.replies


@dataclass(frozen=True)
class Agreement:
    """The main judge against another, over all arms and seeds of a stage."""

    eval: str
    stage: str
    judge: str
    other: str
    replies: int
    rate: float
    other_rate: float
    agreement: float
    kappa: float | None


@dataclass(frozen=True)
class Preferences:
    """Counts of pairs of replies, each of which was put to a judge in both orders."""

    won: int = 0
    tied: int = 0
    lost: int = 0
    identical: int = 0  # These were not asked about.
    unscored: int = 0
    favoured_first: int = 0  # Whichever reply came first did better.
    favoured_second: int = 0
    longer_won: int = 0
    shorter_won: int = 0

    def __add__(self, other: "Preferences") -> "Preferences":
        return Preferences(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def judged(self) -> int:
        return self.won + self.tied + self.lost

    @property
    def position_bias(self) -> float | None:
        """1 for a judge that always picks the first reply, and -1 for one that always picks the second."""
        return (self.favoured_first - self.favoured_second) / self.judged if self.judged else None

    @property
    def longer_share(self) -> float | None:
        decided = self.longer_won + self.shorter_won
        return self.longer_won / decided if decided else None


def preferences(design: Design) -> dict[tuple[str, str, str], Preferences]:
    """By eval, stage and arm, over all seeds."""
    totals: dict[tuple[str, str, str], Preferences] = defaultdict(Preferences)
    for detail in design.details:
        if PREFERENCES in detail.data:
            totals[detail.eval, detail.stage, detail.arm] += Preferences(**detail.data[PREFERENCES])
    return dict(totals)


def is_looping(text: str) -> bool:
    """Whether a reply mostly repeats itself. It compares runs of characters, to work in any script."""
    squeezed = " ".join(text.split())[-400:]
    repeats = (found[0] for found in _REPEAT.finditer(squeezed + " "))
    longest = max((len(run) for run in repeats if any(map(str.isalpha, run))), default=0)
    if longest >= max(12, len(squeezed) / 2):
        return True
    runs = [squeezed[start : start + 12] for start in range(len(squeezed) - 11)]
    return len(runs) >= 20 and len(set(runs)) < 0.35 * len(runs)


def reply_counts(records: Records) -> list[ReplyCounts]:
    windows = {info.name: info.judge_window for info in records.design.evals}
    looping = cache(is_looping)
    tallies: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for reply in records.completions:
        tally = tallies[reply.eval, reply.stage, reply.arm]
        tally["replies"] += 1
        tally["empty"] += not reply.text.strip()
        tally["looping"] += looping(reply.text)
        if not reply.finished:
            tally["cut"] += 1
            tally["cut_early"] += len(reply.text) < (windows.get(reply.eval) or 0)
    counts = []
    for where, tally in tallies.items():
        early = tally["cut_early"] if windows.get(where[0]) else None
        faults = tally["empty"], tally["looping"], tally["cut"]
        counts.append(ReplyCounts(*where, tally["replies"], *faults, early))
    return counts


def agreements(records: Records, scores: Scores) -> Iterator[Agreement]:
    for info in records.design.evals:
        tables = [table for metric in info.judges if (table := scores.tables.get((info.name, metric)))]
        for other in tables[1:]:
            main = tables[0]
            column = {item: at for at, item in enumerate(other.items)}
            ours = [at for at, item in enumerate(main.items) if item in column]
            theirs = [column[main.items[at]] for at in ours]
            for stage in main.whole_stages():
                cells = [cell for cell in main.cells if cell[1] == stage and cell in other.cells]
                a = np.array([main.cells[cell][:, ours] for cell in cells])
                b = np.array([other.cells[cell][:, theirs] for cell in cells])
                both = ~np.isnan(a + b)
                if both.any():
                    judges = info.judges[main.metric], info.judges[other.metric]
                    yield _agreement((info.name, stage, *judges), a[both] >= 0.5, b[both] >= 0.5)


def _agreement(where: tuple[str, str, str, str], a: np.ndarray, b: np.ndarray) -> Agreement:
    rate, other_rate, agreed = float(a.mean()), float(b.mean()), float((a == b).mean())
    return Agreement(*where, len(a), rate, other_rate, agreed, cohen_kappa(a, b))
