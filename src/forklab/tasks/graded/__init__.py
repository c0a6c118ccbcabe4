"""One generator per Common Core standard. A generator returns None for a draw that does not fit."""

import re

from forklab.tasks.dice import Dice
from forklab.tasks.graded import elementary, middle
from forklab.tasks.problems import Draft

GENERATORS = elementary.GENERATORS | middle.GENERATORS


def draft_graded(standard: str, dice: Dice) -> Draft | None:
    draft = GENERATORS[standard](dice)
    if draft is None or dice.bound is None:
        return draft
    # The dice bound what is drawn; this also bounds what is derived, such as a dividend.
    largest = max(map(float, re.findall(r"\d+(?:\.\d+)?", draft.terse)))
    return draft if largest <= dice.bound else None
