"""Grades 6-8: percentages, powers, negative numbers and equations."""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from forklab.randomness import Dice
from forklab.tasks.graded.wording import bracketed, calculation, cast, equation, linear, operation_key, show
from forklab.tasks.problems import Draft


def percentage(dice: Dice) -> Draft:
    percent, whole = dice.number(1, 99), dice.number(2, 500)
    result = show(Decimal(percent * whole) / 100)
    expression = f"{percent}% of {whole}"
    why = f"{percent} * {whole} = {percent * whole}. {percent * whole} / 100 = {result}."
    story = f"{cast(dice)[0]} saves {percent}% of {whole} dollars. How many dollars is that?"
    return calculation(operation_key("percent", *sorted((percent, whole))), expression, result, why, story)


def divide_fractions(dice: Dice) -> Draft | None:
    a, b = (Fraction(dice.number(1, 12), dice.number(2, 12)) for _ in range(2))
    if a == b or 1 in (a.denominator, b.denominator):
        return None
    why = f"Multiply by the reciprocal: {a} * {1 / b} = {a / b}."
    rectangle = f"A rectangle has an area of {a} square miles and a side of {b} miles."
    story = f"{rectangle} How long is the other side?"
    return calculation(operation_key("/", a, b), f"({a}) / ({b})", str(a / b), why, story)


def power(dice: Dice) -> Draft | None:
    base, exponent, extra = dice.number(2, 20), dice.number(2, 5), dice.number(1, 50)
    value = base**exponent
    if value > 10_000:
        return None
    expression = f"{base}^{exponent} + {extra}"
    why = f"{' * '.join([str(base)] * exponent)} = {value}. {value} + {extra} = {value + extra}."
    return calculation(expression, expression, str(value + extra), why)


def one_step_equation(dice: Dice) -> Draft | None:
    if dice.pick("+++*") == "*":
        factor, x = dice.number(2, 12), dice.number(2, 50)
        why = f"Divide both sides by {factor}: x = {factor * x} / {factor} = {x}."
        return equation(linear(factor), str(factor * x), x, why)
    known, total = sorted((dice.number(1, 200), dice.number(1, 200)))
    if known == total:
        return None
    name, things = cast(dice)
    why = f"Subtract {known} from both sides: x = {total} - {known} = {total - known}."
    story = f"{name} has x {things}, gets {known} more and then has {total}. Write an equation and find x."
    return equation(linear(1, known), str(total), total - known, why, story)


def add_integers(dice: Dice) -> Draft | None:
    a, b, symbol = dice.signed(200), dice.number(1, 200) * dice.pick((1, 1, 1, -1)), dice.pick("+-")
    change = b if symbol == "+" else -b
    if min(a, b, a + change) >= 0:
        return None  # a grade 2 problem
    direction, verb = ("right", "rises") if change > 0 else ("left", "falls")
    expression = f"{a} {symbol} {bracketed(b)}"
    why = f"Start at {a} and move {abs(b)} to the {direction} on the number line, to {a + change}."
    story = f"A probe at a height of {a} meters {verb} by {abs(b)} meters. What is its height now?"
    return calculation(operation_key(symbol, a, b), expression, str(a + change), why, story)


def multiply_integers(dice: Dice) -> Draft | None:
    a, b, symbol = dice.signed(30), dice.signed(12), dice.pick("*/")
    left, result = (a, a * b) if symbol == "*" else (a * b, a)
    if min(left, b) > 0 or abs(b) == 1:
        return None
    signs = "Like signs give a positive" if result > 0 else "Unlike signs give a negative"
    why = f"{abs(left)} {symbol} {abs(b)} = {abs(result)}. {signs} number."
    return calculation(operation_key(symbol, left, b), f"{left} {symbol} {bracketed(b)}", str(result), why)


def two_step_equation(dice: Dice) -> Draft | None:
    factor = dice.pick((1, dice.number(2, 9)))
    constant, x = dice.number(1, 100) * dice.pick((1, 1, 1, -1)), dice.signed(100 // factor)
    total = factor * x + constant
    if factor == 1 and x > 0 and total >= 0:
        return None  # a grade 6 problem
    why = f"{linear(factor)} = {total} - {bracketed(constant)} = {factor * x}."
    if factor > 1:
        why += f" x = {factor * x} / {factor} = {x}."
    return equation(linear(factor, constant), str(total), x, why)


def exponent_rules(dice: Dice) -> Draft:
    base, a, b, symbol = dice.number(2, 9), dice.signed(30), dice.signed(30), dice.pick("*/")
    result, verb, sign = (a + b, "Add", "+") if symbol == "*" else (a - b, "Subtract", "-")
    text = f"{base}^{bracketed(a)} {symbol} {base}^{bracketed(b)}"
    wordings = (
        f"If {text} = {base}^n, what is n?",
        f"Write {text} as a single power of {base}. What is the exponent?",
        f"Find n such that {base}^n = {text}.",
    )
    # The key leaves out the base, which does not change the problem.
    why = f"{verb} the exponents: {a} {sign} {bracketed(b)} = {result}."
    return Draft(f"exponents {operation_key(symbol, a, b)}", f"{text} = {base}^?", wordings, str(result), why)


def both_sides(dice: Dice) -> Draft | None:
    left, right, constant, x = dice.number(1, 9), dice.number(1, 9), dice.signed(50), dice.signed(50)
    if left == right:
        return None
    gap = left - right
    why = f"Collect the terms: {linear(gap)} = {gap * x}." + (f" So x = {x}." if gap != 1 else "")
    return equation(linear(left, constant), linear(right, gap * x + constant), x, why)


def two_equations(dice: Dice) -> Draft | None:
    x, y = dice.signed(20), dice.signed(20)
    (a, b), (c, d) = ((dice.number(1, 5), dice.signed(5)) for _ in range(2))
    determinant = a * d - b * c
    if determinant == 0:
        return None
    first, second = (
        f"{linear(p)} {'+' if q > 0 else '-'} {linear(abs(q), letter='y')} = {p * x + q * y}"
        for p, q in ((a, b), (c, d))
    )
    key = f"solve {sorted((first, second))}"
    wordings = (
        f"Solve the system {first} and {second}.",
        f"Find x and y if {first} and {second}.",
        f"Which values of x and y satisfy both {first} and {second}?",
    )
    why = (
        f"Eliminate y: {linear(determinant)} = {determinant * x}. "
        f"Substitute: {linear(b, letter='y')} = {b * y}."
    )
    return Draft(key, f"{first}, {second}. x, y = ?", wordings, f"x = {x}, y = {y}", why)


def slope(dice: Dice) -> Draft | None:
    x1, y1, x2, y2 = (dice.signed(20) for _ in range(4))
    if x1 == x2:
        return None
    result, points = Fraction(y2 - y1, x2 - x1), f"({x1}, {y1}) and ({x2}, {y2})"
    key = f"slope {sorted(((x1, y1), (x2, y2)))}"
    wordings = (
        f"What is the slope of the line through {points}?",
        f"The graph of a linear function passes through {points}. What is its rate of change?",
        f"The line y = mx + b contains {points}. Find m.",
    )
    why = f"The rise is {y2 - y1} and the run is {x2 - x1}, so the slope is {result}."
    return Draft(key, f"({x1}, {y1}), ({x2}, {y2}). slope = ?", wordings, str(result), why)


GENERATORS: dict[str, Callable[[Dice], Draft | None]] = {
    "6.RP.A.3": percentage,
    "6.NS.A.1": divide_fractions,
    "6.EE.A.1": power,
    "6.EE.B.7": one_step_equation,
    "7.NS.A.1": add_integers,
    "7.NS.A.2": multiply_integers,
    "7.EE.B.4": two_step_equation,
    "8.EE.A.1": exponent_rules,
    "8.EE.C.7": both_sides,
    "8.EE.C.8": two_equations,
    "8.F.B.4": slope,
}
