"""Samples of a corpus that is read over the network, where a row group is fetched whole or not at all."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from forklab.data.rows import OnBadRow, Row
from forklab.data.schedule import RngKey
from forklab.data.shards import Blocks, CorpusShard, Stretch
from forklab.randomness import stream
from forklab.study.spec import format_bytes

# Changing a size below changes every sample of a stream, so it needs a higher GROUP_DRAW_VERSION.
GROUP_DRAW_VERSION = 2
_MIXED_GROUPS = 16
_GROUPS_PER_BLOCK = 8  # And at least so many times the bytes of the file's footer, which a block must fetch.
_SHUFFLED_BYTES = 1 << 27  # A larger group is not held in memory.
_FEWEST_STREAMED, _OPENING_ROWS = 8, 1024


class DrawnGroups:
    """Whole row groups in random order, so that a sample uses nearly all that it fetches.

    A block is a few groups from anywhere in one shard. The first piece mixes one group from each of some
    blocks that are spread evenly over the corpus. The rest of those blocks follows in turns, and then the
    other blocks. A group that is too large to shuffle is read from its start.
    """

    def __init__(self, shards: Sequence[CorpusShard], rng_key: RngKey) -> None:
        self._shards, self._rng_key = shards, rng_key
        largest = max(shards, key=lambda shard: shard.size)
        group_bytes = max(1, largest.least_read())
        wanted = _GROUPS_PER_BLOCK * max(1, largest.footer_bytes() / group_bytes)
        per_block = max(1, min(largest.num_groups(), math.ceil(wanted)))
        self.piece_bytes = math.ceil(per_block * group_bytes) + 1
        self._blocks = Blocks([shard.size for shard in shards], self.piece_bytes)
        self._streamed = group_bytes > _SHUFFLED_BYTES
        fitting = _MIXED_GROUPS if self._streamed else int(2 * _SHUFFLED_BYTES / group_bytes)
        mixed, blocks, rng = min(_MIXED_GROUPS, fitting), len(self._blocks), stream("groups", *rng_key)
        count = min(mixed, blocks)
        self._first = rng.permutation(((rng.random() + np.arange(count)) * blocks / count).astype(int))
        self._later = rng.permutation(np.setdiff1d(np.arange(blocks), self._first))
        self._turns = math.ceil(count * per_block / mixed)

    def __len__(self) -> int:
        return 1 + len(self._first) * (self._turns - 1 + self._streamed) + len(self._later)

    def shards(self, number: int) -> list[CorpusShard]:
        return [self._shards[shard] for shard, _ in self._stretches(number)]

    def rows(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        groups = (group for place in self._stretches(number) for group in self._groups(*place, on_bad_row))
        if self._streamed and not number:
            groups = (islice(group, _OPENING_ROWS) for group in groups)
        elif self._streamed:
            opened = _OPENING_ROWS if number <= len(self._first) else 0
            return chain.from_iterable(islice(group, opened, None) for group in groups)
        rng = stream("piece", *self._rng_key, number)
        if not number:
            return _shuffled(chain.from_iterable(groups), rng)
        return chain.from_iterable(_shuffled(group, rng) for group in groups)

    def _stretches(self, number: int) -> list[tuple[int, Stretch]]:
        if not number:
            return [self._blocks.find(int(block), (0, 1 / self._turns)) for block in self._first]
        # The first piece took only the opening rows of streamed groups, so their first turn comes again.
        place = number - 1 + (0 if self._streamed else len(self._first))
        turn, at = divmod(place, len(self._first))
        if turn < self._turns:
            return [self._blocks.find(int(self._first[at]), (turn / self._turns, (turn + 1) / self._turns))]
        return [self._blocks.find(int(self._later[place - self._turns * len(self._first)]))]

    def _groups(self, number: int, stretch: Stretch, on_bad_row: OnBadRow) -> Iterator[Iterator[Row]]:
        """A shard's groups stand at even distances and in random order, so each has the same chance."""
        shard, rng = self._shards[number], stream("group order", *self._rng_key, number)
        offset, order = rng.random(), rng.permutation(shard.num_groups()).tolist()
        for place, group in enumerate(order):
            if stretch[0] <= (place + offset) / len(order) < stretch[1]:
                yield shard.group(group, on_bad_row)


class ThinnedPieces:
    """For a few files that cannot be divided. Each piece reads them all, and keeps rows from all over."""

    def __init__(self, shards: Sequence[CorpusShard], rng_key: RngKey) -> None:
        self._shards, self._rng_key = shards, rng_key
        self.piece_bytes = sum(shard.size for shard in shards)
        self._turns = stream("turns", *rng_key).permutation(math.ceil(self.piece_bytes / _SHUFFLED_BYTES))

    def __len__(self) -> int:
        return len(self._turns)

    def shards(self, number: int) -> list[CorpusShard]:
        return list(self._shards)

    def rows(self, number: int, on_bad_row: OnBadRow) -> Iterator[Row]:
        logging.getLogger(__name__).warning(
            "Fetching %s for a sample, since the files have no small row groups. If their rows are stored "
            "shuffled, `sample: head` fetches only what is used.",
            format_bytes(self.piece_bytes),
        )
        stretch = self._turns[number] / len(self), (self._turns[number] + 1) / len(self)
        rows = (row for shard in self._shards for row in shard.drawn([stretch], on_bad_row))
        return _shuffled(rows, stream("piece", *self._rng_key, number))


def stream_pieces(shards: Sequence[CorpusShard], rng_key: RngKey) -> DrawnGroups | ThinnedPieces:
    """The starts of many large files are a fair sample of a corpus, but the starts of a few are not."""
    group_bytes = max(shards, key=lambda shard: shard.size).least_read()
    few = sum(shard.size for shard in shards) < _FEWEST_STREAMED * group_bytes
    return (ThinnedPieces if few and group_bytes > _SHUFFLED_BYTES else DrawnGroups)(shards, rng_key)


def _shuffled(rows: Iterable[Row], rng: np.random.Generator) -> Iterator[Row]:
    held = list(rows)
    return (held[index] for index in rng.permutation(len(held)))
