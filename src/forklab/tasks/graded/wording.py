"""Wordings and keys that several standards share.

A key never names the standard: 3 + 4 is one problem in every grade, so it is in one split.
"""

import re
from decimal import Decimal
from fractions import Fraction

from forklab.randomness import Dice
from forklab.tasks.problems import Draft

Value = int | Fraction | Decimal

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Fatima", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena")
_THINGS = ("apples", "beads", "books", "cards", "coins", "marbles", "pencils", "shells", "stamps", "stickers")

_IRREGULAR = {"boxes": "box", "feet": "foot", "inches": "inch"}
_SINGULARS = {plural: plural[:-1] for plural in (*_THINGS, "bags", "meters")} | _IRREGULAR


def singular_after_one(wording: str) -> str:
    return re.sub(r"(?<= 1 )[a-z]+", lambda word: _SINGULARS.get(word[0], word[0]), wording)


def cast(dice: Dice) -> tuple[str, str]:
    """Picks the name of a person and something to count for a word problem."""
    return dice.pick(_NAMES), dice.pick(_THINGS)


def show(value: Value) -> str:
    return format(value.normalize() + 0, "f") if isinstance(value, Decimal) else str(value)


def bracketed(value: Value) -> str:
    return f"({show(value)})" if value < 0 else show(value)


def operation_key(symbol: str, *operands: Value) -> str:
    return f"{symbol} " + " ".join(map(show, sorted(operands) if symbol in "+*" else operands))


def calculation(key: str, expression: str, answer: str, explanation: str, *stories: str) -> Draft:
    plain = (f"What is {expression}?", f"Work out {expression}.", f"Find the value of {expression}.")
    # Stories are doubled, so that they are about as common as the plain wordings.
    return Draft(key, f"{expression} = ?", plain + 2 * stories, answer, explanation)


def comparison(left: str, right: str, explanation: str) -> Draft:
    difference = Fraction(left) - Fraction(right)
    sign = "=" if difference == 0 else "<" if difference < 0 else ">"
    wordings = (
        f"Fill in the blank with <, > or =: {left} _ {right}",
        f"Compare {left} with {right}. Which sign goes between them: <, > or =?",
        f"Which of <, > and = makes {left} _ {right} true?",
    )
    why = f"{explanation} So {left} {sign} {right}."
    return Draft(f"compare {sorted((left, right))}", f"{left} _ {right}", wordings, sign, why)


def linear(slope: int, constant: int = 0, letter: str = "x") -> str:
    """Writes a linear expression such as `3x - 2`, `-x` or `x + 12`."""
    term = {1: "", -1: "-"}.get(slope, str(slope)) + letter
    return f"{term} {'+' if constant > 0 else '-'} {abs(constant)}" if constant else term


def equation(left: str, right: str, answer: Value, explanation: str, *stories: str) -> Draft:
    text = f"{left} = {right}"
    plain = (f"Solve for x: {text}", f"If {text}, what is x?", f"Find the value of x that makes {text} true.")
    key = f"solve {sorted((left, right))}"
    return Draft(key, f"{text}. x = ?", plain + stories, show(answer), explanation)
