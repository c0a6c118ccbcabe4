"""What an importer hands to `analyze`."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from forklab.stats.records import Failure, Size


@dataclass(frozen=True)
class UnlikePrompts:
    groups: tuple[tuple[str, ...], ...] = ()  # The arms of each group were measured alike.
    causes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Imported:
    items: pd.DataFrame  # ITEM_COLUMNS, and any columns that describe an item.
    facts: dict[str, Any] = field(default_factory=dict)  # For the report's provenance.
    no_scores: tuple[str, ...] = ()  # Columns or evals with numbers that were left out.
    failures: tuple[Failure, ...] = ()  # Runs that did not finish.
    looks: tuple[int, ...] = ()
    tokenizers_differ: bool = False
    unlike_prompts: dict[str, UnlikePrompts] = field(default_factory=dict)  # By eval.
    sizes: dict[str, tuple[str, Size]] = field(default_factory=dict)  # The arm and size behind each name.
    chance: dict[str, float] = field(default_factory=dict)  # By eval: the accuracy of guessing.
