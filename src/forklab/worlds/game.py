"""A world as a model meets it: its symbols, where the decisions fall, and the actions on offer.

The model reads a start token and then, once per decision, some world tokens and a query. Its policy is the
softmax over the action tokens at the query. An action earns 1 if its class is the hidden state's, and is
never fed back.
"""

import string
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, Literal

import numpy as np

from forklab.errors import InputError
from forklab.study.spec import Count, Spec, Strings
from forklab.worlds.catalog import parse_world
from forklab.worlds.world import World

_QUERY = " ?"


class GameSettings(Spec):
    world: str | dict[str, Any]
    """A bundled world, such as `separable`, `clock` or `drift`; a file; or a file's contents."""
    actions: Literal["tied", "per_class", "fresh"] = "tied"
    """All the world's tokens; one of them per class; or one new token per class. Each move is a new token."""
    decisions: Count = 4
    """Per sequence."""
    spacing: Count = 4
    """World tokens before each decision."""
    query: bool = True
    """Mark each decision with a query token. A pretrained language model expects none."""
    symbols: Strings = ()
    """The text of each of the world's tokens: " A", " B" and so on unless given."""


@dataclass(frozen=True, eq=False)
class Game:
    source: GameSettings  # with the world's definition in place of its name

    @cached_property
    def world(self) -> World:
        return parse_world(self.source.world)

    @property
    def length(self) -> int:
        """World tokens in a sequence."""
        return self.source.spacing * self.source.decisions

    @cached_property
    def moments(self) -> np.ndarray:
        """How many world tokens have been read at each decision."""
        return self.source.spacing * np.arange(1, self.source.decisions + 1)

    @cached_property
    def positions(self) -> np.ndarray:
        """The input position at which the model has read 0, 1, ... world tokens and any query after them."""
        read = np.arange(self.length + 1)
        return read + self.source.query * (read // self.source.spacing)

    @cached_property
    def alphabet(self) -> list[str]:
        """The world's tokens, the query, and any fresh action tokens."""
        fresh = self.world.membership.shape[1] if self.source.actions == "fresh" else 0
        return alphabet_of(self.source, self.world.tokens, fresh)

    @cached_property
    def actions(self) -> np.ndarray:
        """Places in the alphabet."""
        world, classes = self.world, self.world.membership.shape[1]
        if classes < 2:
            raise InputError(
                "every state is in one class, so there is nothing to reward. Give it two or more."
            )
        if self.source.actions == "fresh":
            return world.tokens + 1 + np.arange(classes)
        answered, first = np.unique(world.token_classes, return_index=True)
        if len(answered) < classes:
            raise InputError(
                "some class has no token that answers for it. Add 'token_classes' to the world, "
                "or set 'actions: fresh'."
            )
        return first if self.source.actions == "per_class" else np.arange(world.tokens)

    @cached_property
    def action_classes(self) -> np.ndarray:
        return self.world.token_classes if self.source.actions == "tied" else np.arange(len(self.actions))

    @cached_property
    def tied(self) -> list[np.ndarray]:
        """The actions of each class."""
        return [np.flatnonzero(self.action_classes == c) for c in range(self.world.membership.shape[1])]

    @property
    def has_ties(self) -> bool:
        """If not, no good policy depends on the nuisance, and there is no use to lose."""
        return any(len(actions) > 1 for actions in self.tied)

    def inputs(self, tokens_BL: np.ndarray, ids: np.ndarray, start: int) -> np.ndarray:
        """What the model reads, given the token id of each symbol of the alphabet."""
        inputs = np.full((len(tokens_BL), self.positions[-1] + 1), ids[self.world.tokens])
        inputs[:, 0] = start
        inputs[:, self.positions[:-1] + 1] = ids[tokens_BL[:, : self.length]]
        return inputs

    def rewards(self, beliefs: np.ndarray) -> np.ndarray:
        """The expected reward of each action."""
        return (beliefs @ self.world.membership)[..., self.action_classes]


def alphabet_of(source: GameSettings, tokens: int, fresh: int) -> list[str]:
    symbols = list(source.symbols)
    if symbols and len(symbols) != tokens:
        raise InputError(f"'symbols' lists {len(symbols)} texts for the world's {tokens} tokens.")
    alphabet = [*(symbols or _letters(string.ascii_uppercase, tokens)), _QUERY]
    alphabet += _letters(string.ascii_lowercase, fresh)
    if len(set(alphabet)) < len(alphabet) or "" in alphabet:
        raise InputError(f"'symbols' must differ from each other and from {alphabet[tokens:]}.")
    return alphabet


def _letters(letters: str, size: int) -> list[str]:
    # After a space, a letter is one token in every common vocabulary.
    return list(islice((f" {letter}{lap or ''}" for lap in count() for letter in letters), size))
