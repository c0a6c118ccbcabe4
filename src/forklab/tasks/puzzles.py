"""Drawing the problems of the `gcd` and `countdown` tasks, and evaluating an answer to Countdown.

A Countdown problem's answer is one solution, which also tells the verifier its numbers and its target.
"""

import ast
import math
import re
from fractions import Fraction
from operator import add, mul, sub, truediv

from forklab.randomness import Dice
from forklab.tasks.final_answer import final_span
from forklab.tasks.problems import Draft

LONGEST_EXPRESSION = 160

_OPERATIONS = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: truediv}
_SYMBOLS = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div}
_ARITHMETIC = re.compile(r"(?:[0-9 ()+*/^%-]|\.(?=[0-9]))+")
_RULES = "Use each number exactly once, with + - * / and brackets. End with 'Answer:' and the expression."


def draft_gcd(dice: Dice, answer: int, max_number: int) -> Draft | None:
    """The answer is chosen first, because 61% of random pairs are coprime."""
    # Neither number is the answer itself, or copying the smaller one would score.
    a, b = (answer * dice.number(2, max_number // answer) for _ in range(2))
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


def draft_countdown(dice: Dice, count: int, max_number: int, max_target: int) -> Draft | None:
    numbers = [dice.number(1, max_number) for _ in range(count)]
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
    if target > max_target:
        return None
    given = ", ".join(map(str, numbers))
    wordings = (
        f"Make {target} from the numbers {given}. {_RULES}",
        f"Using {given}, write an expression that equals {target}. {_RULES}",
        f"The numbers are {given} and the target is {target}. {_RULES}",
    )
    key = f"countdown {sorted(numbers)} {target}"
    return Draft(key, f"Make {target} from {given}.", wordings, solution[1:-1], " ".join(steps))


def final_expression(completion: str) -> tuple[tuple[int, ...], Fraction] | None:
    """The numbers and the value of a completion's final expression. None unless it keeps to the rules."""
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
