"""What a kind of source must be able to do."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, SerializeAsAny

from forklab.data.rows import OnBadRow, Row
from forklab.data.shards import CorpusShard
from forklab.store.store import Store
from forklab.study.sources import SourceSettings, parse_source


@dataclass(frozen=True)
class Pin:
    """What a source's address leads to at this moment."""

    source: "BaseSource"  # As nodes will read it, for example with a commit in place of a branch.
    contents: dict[str, Any]  # This stands for the data in keys, beside the settings.
    files: dict[str, str] = field(default_factory=dict)  # The digest of each file, by its absolute path.
    missing: str = ""  # What could not be looked up without the network.


class BaseSource(SourceSettings):
    @abstractmethod
    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        """`folder` is the study's. Nothing may be downloaded unless `fetch` is true."""

    @abstractmethod
    def read(self, files: Collection[str], on_bad_row: OnBadRow) -> Iterator[Row]:
        """All its rows in a fixed order, before any selection. `pin` found the `files`."""

    def shards(self, files: Collection[str]) -> Sequence[CorpusShard]:
        """The rows of `read`, as files that can be read apart and in part."""
        raise NotImplementedError

    def on_hub(self) -> tuple[str, str | None] | None:
        """The Hub data set that it reads, and its `revision` setting, which a study pins to a commit."""
        return None

    def declared_size(self, unit: Literal["rows", "tokens"]) -> int | None:
        return None

    def alphabet(self) -> list[str]:
        """For a source with no rows: the text of every token that it can produce."""
        return []


Source = Annotated[BaseSource, SerializeAsAny(), BeforeValidator(parse_source)]
