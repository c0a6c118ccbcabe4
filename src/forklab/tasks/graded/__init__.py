"""One generator per Common Core standard. A generator returns None for a draw that does not fit."""

import re
from dataclasses import replace

from forklab.tasks.dice import Dice
from forklab.tasks.graded import elementary, middle
from forklab.tasks.graded.wording import singular_after_one
from forklab.tasks.problems import Draft

GENERATORS = elementary.GENERATORS | middle.GENERATORS


def draft_graded(standard: str, dice: Dice) -> Draft | None:
    draft = GENERATORS[standard](dice)
    if draft is None:
        return None
    # The dice bound what is drawn; this also bounds what is derived, such as a dividend.
    if dice.bound and max(map(float, re.findall(r"\d+(?:\.\d+)?", draft.terse))) > dice.bound:
        return None
    return replace(draft, wordings=tuple(map(singular_after_one, draft.wordings)))
