"""A saved filter as a step of a datatrove pipeline."""

from pathlib import Path
from typing import Any

from datatrove.pipeline.filters.base_filter import BaseFilter

from forklab.curate.filter import filter_digest, load_once


class CascadeFilter(BaseFilter):
    """The step holds only the filter's folder, because datatrove copies its steps."""

    name = "forklab filter"

    def __init__(self, folder: Path | str, exclusion_writer: Any = None, batch_size: int = 1000) -> None:
        super().__init__(exclusion_writer, batch_size)
        self.folder = Path(folder).resolve()
        self.digest = filter_digest(self.folder)

    def filter(self, doc: Any) -> tuple[bool, str | None]:
        return self.filter_batch([doc])[0]

    def filter_batch(self, batch: list[Any]) -> list[tuple[bool, str | None]]:
        reasons = load_once(self.folder, self.digest).reasons([doc.text for doc in batch])
        return [(reason is None, reason) for reason in reasons]
