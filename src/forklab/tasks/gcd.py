"""Greatest common divisors. The answer is chosen first, because 61% of random pairs are coprime."""

import math
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from forklab.study.spec import Count
from forklab.tasks.base import BaseTask
from forklab.tasks.dice import Dice
from forklab.tasks.problems import Draft


class GcdTask(BaseTask):
    """The greatest common divisor of two numbers. Every answer is equally likely."""

    how_to_widen: ClassVar[str] = "A larger `max_number` gives more."

    kind: Literal["gcd"] = "gcd"
    max_number: Count = Field(default=500, ge=20, le=10**15)
    max_answer: Annotated[Count, Field(ge=2, le=10_000)] | None = None
    """Unless given, 20, or a tenth of `max_number` if that is less."""

    @model_validator(mode="after")
    def _room_for_every_answer(self) -> Self:
        if self.max_answer and self.max_number < 10 * self.max_answer:
            raise ValueError(
                f"answers up to {self.max_answer} need a max_number of at least {10 * self.max_answer}; "
                "raise max_number or lower max_answer"
            )
        return self

    def strata(self) -> range:
        return range(1, (self.max_answer or min(20, self.max_number // 10)) + 1)

    def draft(self, stratum: int | str, rng: np.random.Generator) -> Draft | None:
        answer, dice = int(stratum), Dice(rng)
        # Neither number is the answer itself, or copying the smaller one would score.
        a, b = (answer * dice.number(2, self.max_number // answer) for _ in range(2))
        if math.gcd(a, b) != answer:
            return None
        steps = []
        larger, smaller = max(a, b), min(a, b)
        while smaller:
            steps.append(f"{larger} = {larger // smaller} * {smaller} + {larger % smaller}.")
            larger, smaller = smaller, larger % smaller
        wordings = (
            f"What is the greatest common divisor of {a} and {b}?",
            f"Find the greatest common factor of {a} and {b}.",
            f"Compute the GCD of {a} and {b}.",
            f"What is the largest whole number that divides both {a} and {b}?",
        )
        why = " ".join(steps) + f" The last divisor is {answer}."
        return Draft(f"gcd {min(a, b)} {max(a, b)}", f"gcd({a}, {b}) = ?", wordings, str(answer), why)
