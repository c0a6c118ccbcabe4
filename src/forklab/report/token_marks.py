"""The tokens of an item on which a difference in loss lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from forklab.stats.records import TokenLosses
from forklab.stats.scores import Weights


@dataclass(frozen=True)
class MarkedToken:
    text: str
    effect: float  # The contrast on this token's loss, in nats.
    marked: bool


def token_effects(losses: TokenLosses, item: str, weights: Weights) -> tuple[MarkedToken, ...]:
    """Each token's effect, or none if the records lack a cell.

    A token is marked if each half of the seeds, on its own, moves it the item's way by more than twice the
    item's mean movement and by at least a quarter of the largest. A single replicate has only one half.
    """
    cells = [losses.nats.get(item, {}).get(arm, {}).get(stage) for arm, stage in weights]
    found = [cell for cell in cells if cell]
    if len(found) < len(cells):
        return ()
    halves = max(map(len, found))
    # A checkpoint that all seeds share has one row, which stands for both halves.
    effects_HT = np.zeros((halves, len(losses.tokens[item])))
    for cell, weight in zip(found, weights.values(), strict=True):
        effects_HT += weight * np.array(cell)
    along_HT = effects_HT * np.sign(effects_HT.sum())
    least_H = np.maximum(2 * np.abs(effects_HT).mean(axis=1), along_HT.max(axis=1) / 4)
    marked_T = (along_HT > least_H[:, None]).all(axis=0)
    columns = losses.tokens[item], effects_HT.mean(axis=0).round(4).tolist(), marked_T.tolist()
    return tuple(MarkedToken(*token) for token in zip(*columns, strict=True))


def marked_text(tokens: Sequence[MarkedToken]) -> str:
    # A character that is split over tokens stands in the last of them, so the others have no text to mark.
    texts, marked = list[tuple[bool, str]](), False
    for token in tokens:
        marked |= token.marked
        if token.text:
            texts.append((marked, token.text))
            marked = False
    runs = ((mark, "".join(text for _, text in run)) for mark, run in groupby(texts, lambda pair: pair[0]))
    return "".join(f"⟦{text}⟧" if mark else text for mark, text in runs)
