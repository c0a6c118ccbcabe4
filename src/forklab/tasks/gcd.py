"""Greatest common divisors. The answer is chosen first, because 61% of random pairs are coprime."""

import math

from forklab.study.tasks import GcdTask
from forklab.tasks.dice import Dice
from forklab.tasks.problems import Draft


def draft_gcd(task: GcdTask, answer: int, dice: Dice) -> Draft | None:
    # Neither number is the answer itself, or copying the smaller one would score.
    a, b = (answer * dice.number(2, task.max_number // answer) for _ in range(2))
    if math.gcd(a, b) != answer:
        return None
    steps = []
    larger, smaller = max(a, b), min(a, b)
    while smaller:
        steps.append(f"{larger} = {larger // smaller} * {smaller} + {larger % smaller}.")
        larger, smaller = smaller, larger % smaller
    return Draft(
        key=f"gcd {min(a, b)} {max(a, b)}",
        terse=f"gcd({a}, {b}) = ?",
        wordings=(
            f"What is the greatest common divisor of {a} and {b}?",
            f"Find the greatest common factor of {a} and {b}.",
            f"Compute the GCD of {a} and {b}.",
            f"What is the largest whole number that divides both {a} and {b}?",
        ),
        answer=str(answer),
        explanation=" ".join(steps) + f" The last divisor is {answer}.",
    )
