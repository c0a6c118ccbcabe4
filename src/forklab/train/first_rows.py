"""Which rows a stage reaches first, for `forklab preview`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from forklab.data.schedule import RngKey, RowBatchSampler, TokenBatchSampler, TokenizedDataset
from forklab.study.stages import Phase
from forklab.text.render import Renderer, Segment


@dataclass(frozen=True)
class PreviewInputs:
    renderer: Renderer
    datasets: dict[str, TokenizedDataset]
    rng_key: RngKey
    folder: Path  # The study's.
    first_batch: int = 0  # Of a stage whose draws go on from an earlier one's.


@dataclass(frozen=True)
class ShownRow:
    source: str
    step: int | None  # The first that reads it, counted from 1. None if the stage ends before that.
    segments: list[Segment]
    label: str | None = None


def sampled_rows(sampler: RowBatchSampler | TokenBatchSampler, rng_key: RngKey, count: int) -> list[ShownRow]:
    """The first distinct rows of the sampler, listed in the order of their sources.

    A stage that reaches fewer rows than `count` is followed past its end, since another seed would train on
    those.
    """
    datasets = sampler.datasets
    firsts = {name: _first_in_pass(name, dataset, rng_key, count) for name, dataset in datasets.items()}
    steps: dict[tuple[str, int], int | None] = {}
    resumed = any(sampler.schedule.starts.values())
    for name, row, position in sampler.rows_reached() if resumed else _reached(sampler, firsts):
        steps.setdefault((name, row), sampler.step_of(position) + 1)
        if len(steps) == min(count, sum(map(len, firsts.values()))):
            break
    later = [(name, row) for name, rows in firsts.items() for row in rows if (name, row) not in steps]
    later = [] if resumed else later  # A continuation does not come back to the start of a source.
    shown = sorted(
        islice(chain(steps, later), count), key=lambda pick: (list(datasets).index(pick[0]), pick[1])
    )
    return [
        ShownRow(
            name, steps.get((name, row)), datasets[name].rows.segments(row), datasets[name].rows.label(row)
        )
        for name, row in shown
    ]


def _first_in_pass(name: str, dataset: TokenizedDataset, rng_key: RngKey, count: int) -> list[int]:
    """A source is shuffled alike whatever it is mixed with, so a sampler of it alone gives its order."""
    count = min(count, len(dataset.rows))
    resumed = dataset.resumed and replace(dataset.resumed, position=0, rest=None)
    alone = RowBatchSampler(
        {name: replace(dataset, resumed=resumed)}, [Phase(data={name: 1.0})], count, count, rng_key
    )
    return [row for _, row in alone.step(0)[0]]


def _reached(
    sampler: RowBatchSampler | TokenBatchSampler, firsts: dict[str, list[int]]
) -> Iterator[tuple[str, int, int]]:
    """The source and number of each of these rows as the stage comes to it, and how far it has come."""
    starts = {}
    for name, rows in firsts.items():
        by_tokens = isinstance(sampler, TokenBatchSampler)
        sizes = sampler.datasets[name].rows.lengths[rows] if by_tokens else np.ones(len(rows), int)
        starts[name] = np.cumsum(sizes) - sizes
    position = 0
    for span in sampler.schedule.spans(0, sum(sampler.schedule.totals.values())):
        own = starts[span.source]
        for index in range(*np.searchsorted(own, [span.start, span.stop])):
            yield span.source, firsts[span.source][index], position + int(own[index]) - span.start
        position += span.stop - span.start
