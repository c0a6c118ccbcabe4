"""Rows that a generator makes: `{generator: NAME, rows: N, options: {...}}`."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from forklab.data.rows import OnBadRow, Row
from forklab.data.sources.base import BaseSource, Pin
from forklab.errors import InputError
from forklab.kinds import GENERATORS
from forklab.store.store import Store
from forklab.study.document import validate
from forklab.study.keying import generator_identity
from forklab.study.spec import Count, Spec, Whole


class BaseGenerator(Spec):
    """Its fields are the source's `options`."""

    @abstractmethod
    def generate(self, count: int, seed: int) -> Iterator[dict[str, Any]]:
        """The rows in no meaningful order, since `limit` and `holdout` take the first."""


class GeneratedSource(BaseSource):
    generated: ClassVar[bool] = True

    generator: str
    """`village`, `village-windows`, `village-habits` or `problems`."""
    rows: Count = 1000
    seed: Whole = 0
    options: dict[str, Any] = Field(default_factory=dict)
    """The generator's own settings."""

    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        return Pin(self, generator_identity(self._generator()))

    def read(self, files: Collection[str], on_bad_row: OnBadRow) -> Iterator[Row]:
        for number, fields in enumerate(self._generator().generate(self.rows, self.seed), start=1):
            yield Row(fields, f"{self.generator} (row {number})")

    def declared_size(self, unit: Literal["rows", "tokens"]) -> int | None:
        return self.rows if unit == "rows" else None

    def _generator(self) -> BaseGenerator:
        return validate(
            GENERATORS.load(self.generator),
            self.options,
            lambda place, problem: InputError(f"{'.'.join(map(str, ('options', *place)))}: {problem}"),
        )
