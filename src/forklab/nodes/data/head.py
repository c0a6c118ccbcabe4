"""How much of a source a reader has seen when it stops early."""

import logging
from collections.abc import Iterator

from forklab.data.rows import Row
from forklab.data.sources.pinned import PinnedSource
from forklab.errors import InputError, NodeError
from forklab.study.stages import View


class HeadMeter:
    def __init__(self, source: PinnedSource, view: View) -> None:
        self._source, self._settings, self._chars = source, source.settings, 0
        self._stopped = False
        self._may_stop = self._settings.has_shards and bool(view.take_tokens or self._settings.limit)

    def watch(self, rows: Iterator[Row]) -> Iterator[Row]:
        self._stopped = self._may_stop
        for row in rows:
            self._chars += len(str(row.fields)) if self._may_stop else 0
            yield row
        self._stopped = False

    def share(self, tokens: int) -> float | None:
        """None if the whole source was read. For compressed files the share comes out too high."""
        if not self._stopped:
            return None
        if not self._settings.limit and (declared := self._settings.declared_size("tokens")):
            return min(1.0, tokens / declared)
        try:
            size = sum(shard.size for shard in self._settings.shards(self._source.files))
        except (InputError, NodeError):
            logging.getLogger(__name__).warning(
                "data.%s: only its first rows were read, and its whole size is unknown.", self._source.name
            )
            return None
        return min(1.0, self._chars / max(1, size))
