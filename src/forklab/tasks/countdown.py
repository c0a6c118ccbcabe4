"""Countdown: reach a target with + - * / and brackets, using each given number once.

A problem's answer is one solution, which also tells the verifier its numbers and its target.
"""

import ast
import re
from collections.abc import Hashable
from fractions import Fraction
from operator import add, mul, sub, truediv
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from forklab.study.spec import Count
from forklab.tasks.base import BaseTask
from forklab.tasks.dice import Dice
from forklab.tasks.final_answer import final_span
from forklab.tasks.problems import Draft

LONGEST_EXPRESSION = 160

_OPERATIONS = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: truediv}
_SYMBOLS = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div}
_ARITHMETIC = re.compile(r"(?:[0-9 ()+*/^%-]|\.(?=[0-9]))+")
_RULES = "Use each number exactly once, with + - * / and brackets. End with 'Answer:' and the expression."


class CountdownTask(BaseTask):
    """Reach a target with + - * / and brackets, using each given number once."""

    how_to_widen: ClassVar[str] = "A larger `max_target` or `max_number` gives more."

    kind: Literal["countdown"] = "countdown"
    numbers: Count = Field(default=3, ge=2, le=8)
    """How many numbers a problem gives."""
    max_number: Count = Field(default=25, ge=5, le=10_000)
    max_target: Count = Field(default=100, ge=10)

    def draft(self, stratum: int | str, rng: np.random.Generator) -> Draft | None:
        dice = Dice(rng)
        numbers = [dice.number(1, self.max_number) for _ in range(self.numbers)]
        terms = [(Fraction(number), str(number)) for number in numbers]
        steps = []
        while len(terms) > 1:
            pair = [terms.pop(dice.pick(range(len(terms)))) for _ in range(2)]
            (left, left_text), (right, right_text) = sorted(pair, reverse=True)
            results = {symbol: _OPERATIONS[node](left, right) for symbol, node in _SYMBOLS.items()}
            symbol = dice.pick([symbol for symbol, value in results.items() if value > 0 and value % 1 == 0])
            terms.append((results[symbol], f"({left_text} {symbol} {right_text})"))
            steps.append(f"{left} {symbol} {right} = {results[symbol]}.")
        ((target, solution),) = terms
        if target > self.max_target:
            return None
        given = ", ".join(map(str, numbers))
        wordings = (
            f"Make {target} from the numbers {given}. {_RULES}",
            f"Using {given}, write an expression that equals {target}. {_RULES}",
            f"The numbers are {given} and the target is {target}. {_RULES}",
        )
        key = f"countdown {sorted(numbers)} {target}"
        return Draft(key, f"Make {target} from {given}.", wordings, solution[1:-1], " ".join(steps))

    @staticmethod
    def is_correct(answer: str, completion: str) -> bool:
        """Whether the completion's one final expression has the numbers and the value of the solution."""
        given = final_expression(completion)
        return given is not None and given == evaluate(answer)

    @staticmethod
    def given_answer(answer: str, completion: str) -> Hashable | None:
        return final_expression(completion)

    @staticmethod
    def parse_answer(answer: str) -> Hashable:
        return evaluate(answer)


def final_expression(completion: str) -> tuple[tuple[int, ...], Fraction] | None:
    """The numbers and the value of that expression, if it has one that keeps to the rules."""
    text = final_span(completion).text.translate(str.maketrans("÷[]", "/()"))
    text = re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", "*", text)
    for line in reversed(text.splitlines()):
        # The first on its line, since "(3 + 4) * 5 = 7 * 5 = 35" goes on to simplify it.
        for candidate in _ARITHMETIC.findall(line):
            if re.search(r"\d[ )]*[-+*/^%]", candidate):
                return evaluate(candidate.removeprefix("- "))
    return None


def evaluate(expression: str) -> tuple[tuple[int, ...], Fraction] | None:
    """The sorted numbers and exact value of an expression; None unless it keeps to the rules.

    The text is parsed and never run. With no powers and a bounded length, values stay small.
    """
    if len(expression) > LONGEST_EXPRESSION or not re.fullmatch(r"[0-9 ()+*/-]+", expression):
        return None
    numbers: list[int] = []

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int(number)):
                numbers.append(number)
                return Fraction(number)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
                return _OPERATIONS[type(operation)](value(left), value(right))
        raise SyntaxError

    try:
        result = value(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return None
    return tuple(sorted(numbers)), result
