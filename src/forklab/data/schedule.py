"""Which rows or tokens each step trains on: a pure function of the seed, the stage's name and the step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from forklab.data.token_rows import TokenRows
from forklab.randomness import stream
from forklab.store.keys import digest_of
from forklab.study.mixes import Phase
from forklab.text.examples import Example, document_example

RngKey = tuple[str | int, ...]  # the names that a random stream is derived from
Mix = Sequence[Phase]


@dataclass(frozen=True)
class TokenizedDataset:
    id: str  # a hash of the content, so that equal data under two names gives equal digests
    rows: TokenRows


Datasets = dict[str, TokenizedDataset]


@dataclass(frozen=True)
class Span:
    """A stretch of one source's endless shuffled stream, in rows or in tokens."""

    source: str
    start: int
    stop: int


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, each within one of its exact share."""
    exact = [total * weight / math.fsum(weights) for weight in weights]
    counts = [int(share) for share in exact]
    for index in sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[index] += 1
    return counts


class MixtureSchedule:
    """A stage's rows or tokens in order. In a mix, sources take evenly spread turns of `turn` units."""

    def __init__(self, mix: Mix, total: int, turn: int) -> None:
        self.totals: dict[str, int] = {name: 0 for phase in mix for name in phase.weights}
        self._names = list(self.totals)
        runs = []
        for phase, size in zip(mix, apportion(total, [phase.share for phase in mix]), strict=True):
            parts = []
            for name, count in zip(phase.weights, apportion(size, list(phase.weights.values())), strict=True):
                stride = turn if len(phase.weights) > 1 else max(count, 1)
                offsets = np.arange(0, count, stride)
                source = np.full_like(offsets, self._names.index(name))
                sizes = np.minimum(stride, count - offsets)
                parts.append(np.stack([source, self.totals[name] + offsets, sizes]))
                self.totals[name] += count
            # Each source's turns are spread evenly from 0 to 1, and all are then merged in that order.
            times = [(np.arange(part.shape[1]) + 0.5) / max(part.shape[1], 1) for part in parts]
            runs.append(np.concatenate(parts, axis=1)[:, np.argsort(np.concatenate(times), kind="stable")])
        self._source, self._start, lengths = np.concatenate(runs, axis=1)
        self._edges = np.append(0, np.cumsum(lengths))

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        stop = min(stop, int(self._edges[-1]))
        run = int(np.searchsorted(self._edges, start, side="right")) - 1
        while start < stop:
            end = min(stop, int(self._edges[run + 1]))
            shift = int(self._start[run] - self._edges[run])
            yield Span(self._names[self._source[run]], start + shift, end + shift)
            start, run = end, run + 1


class BatchSampler:
    def __init__(self, datasets: Datasets, schedule: MixtureSchedule, per_step: int, rng_key: RngKey) -> None:
        self.datasets, self.schedule, self._per_step, self._rng_key = datasets, schedule, per_step, rng_key
        self.steps = math.ceil(sum(schedule.totals.values()) / per_step)
        self._order = lru_cache(2 * len(datasets))(self._shuffle)

    def _spans(self, step: int) -> Iterator[Span]:
        return self.schedule.spans(step * self._per_step, (step + 1) * self._per_step)

    def _shuffle(self, source: str, pass_number: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows in one pass over a source, and the running total of their tokens."""
        rows = self.datasets[source].rows
        order = stream("order", *self._rng_key, pass_number).permutation(len(rows))
        return order, np.cumsum(rows.lengths[order])


class RowBatchSampler(BatchSampler):
    """Makes batches of whole rows, which are chats, pairs or prompts."""

    def __init__(self, datasets: Datasets, mix: Mix, rows: int, batch_size: int, rng_key: RngKey) -> None:
        super().__init__(datasets, MixtureSchedule(mix, rows, turn=1), batch_size, rng_key)

    def step(self, step: int) -> tuple[list[tuple[TokenRows, int]], str]:
        """The step's rows, and a digest that identifies them."""
        picks = []
        for span in self._spans(step):
            dataset = self.datasets[span.source]
            for position in range(span.start, span.stop):
                pass_number, index = divmod(position, len(dataset.rows))
                picks.append((dataset, int(self._order(span.source, pass_number)[0][index])))
        digest = digest_of([(dataset.id, row) for dataset, row in picks])
        return [(dataset.rows, row) for dataset, row in picks], digest

    def use(self, source: str) -> tuple[int, float]:
        """The tokens taken from a source over the whole stage, and the passes over it."""
        rows, taken = self.datasets[source].rows, self.schedule.totals[source]
        whole, rest = divmod(taken, len(rows))
        partial = self._order(source, whole)[1][rest - 1] if rest else 0
        return int(whole * rows.lengths.sum() + partial), taken / len(rows)


class TokenBatchSampler(BatchSampler):
    """Joins documents and cuts them every `seq_len` tokens. Each token is predicted once per pass."""

    def __init__(
        self, datasets: Datasets, mix: Mix, tokens: int, batch_size: int, seq_len: int, rng_key: RngKey
    ) -> None:
        super().__init__(datasets, MixtureSchedule(mix, tokens, turn=seq_len), batch_size * seq_len, rng_key)
        self._seq_len = seq_len
        self._sizes = {name: int(dataset.rows.lengths.sum()) for name, dataset in datasets.items()}

    def step(self, step: int) -> tuple[list[Example], str]:
        """The step's pieces of documents, and a digest that identifies them."""
        pieces, ids = [], []
        for span in self._spans(step):
            dataset, position = self.datasets[span.source], span.start
            while position < span.stop:
                pass_number, offset = divmod(position, self._sizes[span.source])
                order, ends = self._order(span.source, pass_number)
                index = np.searchsorted(ends, offset, side="right")
                row, left = int(order[index]), int(ends[index]) - offset
                size = min(left, span.stop - position, self._seq_len - position % self._seq_len)
                first = int(dataset.rows.lengths[row]) - left
                pieces.append(document_example(dataset.rows.tokens(row)[first : first + size + 1]))
                ids.append((dataset.id, row, first, size))
                position += size
        return pieces, digest_of(ids)

    def use(self, source: str) -> tuple[int, float]:
        """The tokens taken from a source over the whole stage, and the passes over it."""
        return self.schedule.totals[source], self.schedule.totals[source] / self._sizes[source]
