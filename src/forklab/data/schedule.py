"""Which rows or tokens each step trains on: a pure function of the seed, the stage's name and the step."""

import copy
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from forklab.data.token_rows import TokenRows
from forklab.randomness import stream
from forklab.store.keys import digest_of
from forklab.study.stages import Phase
from forklab.text.examples import Example, document_example

RngKey = tuple[str | int, ...]  # the names that a random stream is derived from
Mix = Sequence[Phase]
# The positions in a source's stream from which each of these keys shuffles it. The first position is 0.
Shuffles = tuple[tuple[int, RngKey], ...]


@dataclass(frozen=True)
class Resumption:
    """How a source goes on from earlier stages."""

    position: int
    shuffles: Shuffles
    rest: "MixtureSchedule | None"  # What an earlier stage with the same mix left unread.


@dataclass(frozen=True)
class TokenizedDataset:
    id: str  # a hash of the content, so that equal data under two names gives equal digests
    rows: TokenRows
    resumed: Resumption | None = None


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
        self.mix, self.total, self.turn = mix, total, turn
        self.starts, self._names = dict(self.totals), list(self.totals)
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

    def positions(self, source: str) -> np.ndarray:
        """Where in the stage that source's rows or tokens stand, in the order of its stream."""
        return np.flatnonzero(np.repeat(self._source == self._names.index(source), np.diff(self._edges)))

    def starting_at(self, starts: Mapping[str, int]) -> "MixtureSchedule":
        """The same turns, from other positions in the sources."""
        moved, shifts = copy.copy(self), np.array([starts[name] - self.starts[name] for name in self._names])
        moved.starts, moved._start = dict(starts), self._start + shifts[self._source]
        return moved

    def part(self, start: int, stop: int) -> "MixtureSchedule":
        def by_source(lengths: np.ndarray) -> list[int]:
            return [int(lengths[self._source == index].sum()) for index in range(len(self._names))]

        edges, part = self._edges.clip(start, stop), copy.copy(self)
        skipped, lengths = np.diff(self._edges.clip(0, start)), np.diff(edges)
        part.starts = {n: self.starts[n] + k for n, k in zip(self._names, by_source(skipped), strict=True)}
        part.totals, part.total = dict(zip(self._names, by_source(lengths), strict=True)), stop - start
        kept = lengths > 0
        part._source, part._start = self._source[kept], (self._start + skipped)[kept]
        part._edges = np.append(0, np.cumsum(lengths[kept]))
        return part

    def renamed(self, names: Mapping[str, str]) -> "MixtureSchedule":
        other = copy.copy(self)
        other.mix = [Phase(data={names[n]: w for n, w in p.weights.items()}, share=p.share) for p in self.mix]
        other.starts = {names[name]: start for name, start in self.starts.items()}
        other.totals = {names[name]: total for name, total in self.totals.items()}
        other._names = list(other.totals)
        return other


class BatchSampler:
    def __init__(self, datasets: Datasets, schedule: MixtureSchedule, per_step: int, rng_key: RngKey) -> None:
        self.datasets, self.per_step, self.steps = datasets, per_step, math.ceil(schedule.total / per_step)
        self.first_step = 0  # The number under which its first batch is asked for.
        resumed = {
            name: each.resumed or Resumption(0, ((0, rng_key),), None) for name, each in datasets.items()
        }
        self.shuffles = {name: each.shuffles for name, each in resumed.items()}
        # How a mix is interleaved depends on its length, so a continuation keeps to the earlier plan.
        rest = next((each.rest for each in resumed.values()), None)
        if rest and rest.total >= schedule.total and rest.turn == schedule.turn:
            self.planned, self.schedule = rest, rest.part(0, schedule.total)
        else:
            starts = {name: resumed[name].position for name in schedule.totals}
            self.planned = self.schedule = schedule.starting_at(starts)
        self._order = lru_cache(2 * len(datasets))(self._shuffle)

    def _spans(self, step: int) -> Iterator[Span]:
        start = max(0, step - self.first_step) * self.per_step
        return self.schedule.spans(start, start + self.per_step)

    def step_of(self, position: int) -> int:
        return position // self.per_step

    def sizes(self, source: str) -> np.ndarray:
        """Of each row, in the unit that positions are counted in."""
        return np.ones(len(self.datasets[source].rows), int)

    def rows_read(self, source: str) -> np.ndarray:
        """The numbers of all the rows of a source that the stage reads, whole or in part."""
        sizes, start = self.sizes(source), self.schedule.starts[source]
        size, stop, found = int(sizes.sum()), start + self.schedule.totals[source], [np.empty(0, int)]
        for pass_number in range(start // size, min(math.ceil(stop / size), start // size + 2)):
            order = self._order(source, pass_number)[0]
            ends = pass_number * size + np.cumsum(sizes[order])
            found.append(order[(start < ends) & (ends - sizes[order] < stop)])
        return np.unique(np.concatenate(found))

    def rows_reached(self) -> Iterator[tuple[str, int, int]]:
        """The source and number of each row as the stage comes to it, and how far it has come."""
        done, ends = (
            0,
            lru_cache(len(self.datasets))(lambda n, p: np.cumsum(self.sizes(n)[self._order(n, p)[0]])),
        )
        for span in self.schedule.spans(0, self.schedule.total):
            position = span.start
            while position < span.stop:
                pass_number, offset = divmod(position, int(self.sizes(span.source).sum()))
                index = np.searchsorted(ends(span.source, pass_number), offset, side="right")
                yield (
                    span.source,
                    int(self._order(span.source, pass_number)[0][index]),
                    done + position - span.start,
                )
                position += int(ends(span.source, pass_number)[index]) - offset
            done += span.stop - span.start

    def _shuffle(self, source: str, pass_number: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows in one pass over a source, and the running total of their tokens."""
        rows = self.datasets[source].rows
        sizes, shuffles = self.sizes(source), self.shuffles[source]
        begins, size = pass_number * int(sizes.sum()), int(sizes.sum())
        rng_key = [key for position, key in shuffles if position <= begins][-1]
        rng = stream("order", *rng_key, pass_number)
        # A small sample is the start of a larger one. Sorted by lot, the rows in both keep one order.
        order = (
            np.argsort(rng.random(len(rows)), kind="stable") if rows.is_sample else rng.permutation(len(rows))
        )
        for position, key in (each for each in shuffles if begins < each[0] < begins + size):
            begun = np.searchsorted(np.cumsum(sizes[order]), position - begins) + 1
            order[begun:] = stream("order", *key, pass_number).permutation(order[begun:])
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

        def tokens_before(position: int) -> int:
            whole, rest = divmod(position, len(rows))
            return int(whole * rows.lengths.sum() + (self._order(source, whole)[1][rest - 1] if rest else 0))

        start = self.schedule.starts[source]
        return tokens_before(start + taken) - tokens_before(start), taken / len(rows)


class FilledBatchSampler(RowBatchSampler):
    """Makes batches of whole rows with about `batch_tokens` tokens each, however long a source's rows are.

    The stage has `steps` such batches, or as many as its `rows` fill. Each ends at the row boundary that is
    nearest to its share of the whole, so rounding does not add up over the steps.
    """

    def __init__(
        self,
        datasets: Datasets,
        mix: Mix,
        batch_tokens: int,
        rng_key: RngKey,
        steps: int | None = None,
        rows: int | None = None,
    ) -> None:
        super().__init__(datasets, mix, 1, 1, rng_key)
        rows = self._rows_for(mix, steps * batch_tokens, steps) if steps else rows or 1
        self.planned = self.schedule = MixtureSchedule(mix, rows, turn=1)
        totals = self._running_tokens(self.schedule)
        self.steps = steps or min(rows, max(1, round(totals[-1] / batch_tokens)))
        numbers = np.arange(self.steps + 1)
        edges = np.searchsorted((totals[:-1] + totals[1:]) / 2, totals[-1] * numbers / self.steps)
        # A row that is longer than a batch must not leave its neighbours empty.
        self._edges = np.maximum.accumulate(edges - numbers).clip(max=rows - self.steps) + numbers

    def step_of(self, position: int) -> int:
        return int(np.searchsorted(self._edges, position, side="right")) - 1

    def _spans(self, step: int) -> Iterator[Span]:
        return self.schedule.spans(int(self._edges[step]), int(self._edges[step + 1]))

    def _rows_for(self, mix: Mix, tokens: int, fewest: int) -> int:
        """How a mix is interleaved depends on its length, so the length is found by bisection."""

        def excess(rows: int) -> int:
            return int(self._running_tokens(MixtureSchedule(mix, rows, turn=1))[-1]) - tokens

        most = fewest
        while excess(most) < 0:
            most *= 2
        enough = bisect_left(range(most), 0, lo=max(fewest, most // 2), key=excess)
        return min(enough, max(fewest, enough - 1), key=lambda rows: abs(excess(rows)))

    def _running_tokens(self, schedule: MixtureSchedule) -> np.ndarray:
        """The tokens before each row of the schedule, and after the last."""
        lengths = np.zeros(schedule.total, np.int64)
        for name, count in schedule.totals.items():
            rows = self.datasets[name].rows
            order = np.concatenate([self._order(name, n)[0] for n in range(count // len(rows) + 1)])
            lengths[schedule.positions(name)] = rows.lengths[order[:count]]
        return np.append(0, np.cumsum(lengths))


class TokenBatchSampler(BatchSampler):
    """Joins documents and cuts them every `seq_len` tokens. Each token is predicted once per pass."""

    def __init__(
        self, datasets: Datasets, mix: Mix, tokens: int, batch_size: int, seq_len: int, rng_key: RngKey
    ) -> None:
        super().__init__(datasets, MixtureSchedule(mix, tokens, turn=seq_len), batch_size * seq_len, rng_key)
        self._seq_len = seq_len
        self._sizes = {name: int(dataset.rows.lengths.sum()) for name, dataset in datasets.items()}

    def sizes(self, source: str) -> np.ndarray:
        return self.datasets[source].rows.lengths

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
