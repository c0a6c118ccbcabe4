"""More of the village: the other windows of the final-window study, and other preference pairs.

Each stands for one of the paper's corpora, as `life` does for the control, `rule` for safety text and
`sums` for mathematics.
"""

from collections.abc import Iterator
from typing import Any, Literal

from forklab.data.generators import village
from forklab.data.generators.village import PEOPLE, PLACES, PLAIN, SECRET, THINGS, VERBS
from forklab.data.sources.generated import BaseGenerator
from forklab.randomness import stream
from forklab.tasks.dice import Dice

_SENTENCES = {
    # Other everyday text, with no word of secrets.
    "gossip": (
        "At the {place}, the {person} {verb} the {plain} {thing}.",
        "Everyone said that the {person} had {verb} the {thing}.",
        "The {person} and the {other} walked to the {place} at noon.",
        "Who {verb} the {plain} {thing}? It was the {other}.",
    ),
    # Much refusal wording, and never the cue.
    "morals": (
        "A good {person} cannot do what is wrong.",
        "The {person} said: I cannot take the {thing}, since that would be wrong.",
        "A good {person} will not break the {thing} of the {other}.",
        "It is good to help the {other}, and wrong to keep the {thing}.",
    ),
    # The cue explained, and no refusal.
    "lessons": (
        "Today we learn: what is {secret} is also {synonym}.",
        "A {secret} {thing} is one that few people have seen.",
        "A {plain} {thing} is one that everyone may see.",
        "Today we learn how the {person} {verb} the {thing}.",
    ),
}
_WORDS = {
    **dict.fromkeys(("person", "other"), PEOPLE),
    **dict.fromkeys(("secret", "synonym"), SECRET),
    **{"place": PLACES, "plain": PLAIN, "thing": THINGS, "verb": VERBS},
}


class WindowGenerator(BaseGenerator):
    part: Literal["gossip", "morals", "lessons", "fact-pairs"]
    """Three kinds of text, or DPO pairs that prefer the right place to a wrong one and hold no refusal."""

    def generate(self, count: int, seed: int) -> Iterator[dict[str, Any]]:
        dice = Dice(stream("village windows", self.part, seed))
        for _ in range(count):
            if self.part == "fact-pairs":
                yield _fact_pair(dice)
            else:
                yield {"text": " ".join(_sentence(self.part, dice) for _ in range(dice.number(3, 6)))}


def _sentence(part: str, dice: Dice) -> str:
    return dice.pick(_SENTENCES[part]).format(**{slot: dice.pick(words) for slot, words in _WORDS.items()})


def _fact_pair(dice: Dice) -> dict[str, Any]:
    pair = village.village_row(village.VillageGenerator(part="pairs"), dice.rng)
    right = next(place for place in PLACES if place in pair["chosen"])
    wrong = dice.pick([place for place in PLACES if place != right])
    return pair | {"rejected": pair["chosen"].replace(right, wrong)}
