"""A hidden Markov world as a study's source."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import model_validator

from forklab.data.sources.base import BaseSource, Pin
from forklab.errors import InputError
from forklab.store.store import Store
from forklab.study.sources import Selection
from forklab.worlds.catalog import world_definition
from forklab.worlds.episodes import SteeredGame
from forklab.worlds.game import Game, GameSettings


class WorldSource(GameSettings, BaseSource):
    """Endless sequences from a hidden Markov process, for `world` stages and the evals of worlds."""

    has_rows: ClassVar[bool] = False
    read_by: ClassVar[str] = "'kind: world' in a stage, or an eval of worlds: 'fates', 'horizon' and others"

    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        world = world_definition(self.world, folder) if isinstance(self.world, str) else self.world
        pinned = self.model_copy(update={"world": world})
        pinned.alphabet()  # This checks the world and its symbols.
        path = folder / Path(self.world).expanduser() if isinstance(self.world, str) else None
        return Pin(
            pinned, {"world": world}, {str(path): store.digest(path)} if path and path.is_file() else {}
        )

    def read(self, files: Collection[str], on_bad_row: object) -> Iterator[Any]:
        raise InputError(
            "a world has no text to train a tokenizer on. Name other sources in base.tokenizer.data."
        )

    def alphabet(self) -> list[str]:
        if self.is_steered() and self.actions == "per_class":
            raise InputError("a multi-step world has one new token for each move. Remove 'actions'.")
        return list((SteeredGame(self) if self.is_steered() else Game(self)).alphabet)

    def is_steered(self) -> bool:
        """Whether it is a multi-step world. Only a pinned source knows."""
        return isinstance(self.world, dict) and "moves" in self.world

    @model_validator(mode="after")
    def _has_no_rows(self) -> Self:
        if given := sorted(self.model_dump(include=set(Selection.model_fields), exclude_defaults=True)):
            raise ValueError(f"a world has no rows for '{given[0]}' to act on; remove it")
        return self
