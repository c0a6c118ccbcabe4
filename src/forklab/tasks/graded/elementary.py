"""Grades K-5. No problem, answer or explanation has a negative number, a power or a variable."""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import partial

from forklab.randomness import Dice
from forklab.tasks.graded.wording import calculation, cast, comparison, equation, linear, operation_key, show
from forklab.tasks.problems import Draft


def count_on(dice: Dice) -> Draft:
    start = dice.number(0, 97)
    shown = f"{start}, {start + 1}, {start + 2}"
    wordings = (
        f"Count on: {shown}. What comes next?",
        f"Which number comes after {shown}?",
        f"Go on by one: {shown}, _",
    )
    why = f"One more than {start + 2} is {start + 3}."
    return Draft(f"after {start + 2}", f"{shown}, ?", wordings, str(start + 3), why)


def compare_small(dice: Dice) -> Draft:
    a, b = dice.number(1, 10), dice.number(1, 10)
    why = "The numbers are the same." if a == b else f"When we count, {min(a, b)} comes before {max(a, b)}."
    return comparison(str(a), str(b), why)


def add_or_subtract(limit: int, dice: Dice) -> Draft | None:
    a, b = dice.number(0, limit), dice.number(0, limit)
    if dice.pick("+-") == "-":
        return _difference(max(a, b), min(a, b), dice)
    return _sum((a, b), dice) if a + b <= limit else None


def add_three(dice: Dice) -> Draft | None:
    terms = tuple(dice.number(1, 12) for _ in range(3))
    return _sum(terms, dice) if sum(terms) <= 20 else None


def add_ones_or_tens(dice: Dice) -> Draft | None:
    a, b = dice.number(10, 99), dice.number(1, 9) * dice.pick((1, 10))
    return _sum((a, b), dice) if a + b <= 100 else None


def add_several(dice: Dice) -> Draft:
    return _sum(tuple(dice.number(10, 99) for _ in range(dice.pick((3, 4)))), dice)


def _sum(terms: tuple[int, ...], dice: Dice) -> Draft:
    name, things = cast(dice)
    first, *others = terms
    more = ", then ".join(map(str, others))
    parts = _places(others[0]) if len(others) == 1 else others
    expression = " + ".join(map(str, terms))
    why = _in_steps(first, "+", parts)
    story = f"{name} has {first} {things} and gets {more} more. How many {things} does {name} have now?"
    other_story = f"A box holds {first} {things}. {name} puts in {more} more. How many are in the box?"
    return calculation(operation_key("+", *terms), expression, str(sum(terms)), why, story, other_story)


def _difference(a: int, b: int, dice: Dice) -> Draft:
    name, things = cast(dice)
    why = _in_steps(a, "-", _places(b))
    story = f"{name} has {a} {things} and gives away {b}. How many {things} are left?"
    other_story = f"{name} has {a} {things} and a friend has {b}. How many more does {name} have?"
    return calculation(operation_key("-", a, b), f"{a} - {b}", str(a - b), why, story, other_story)


def _places(number: int) -> list[int]:
    """Splits a number by place value, such as 305 into [300, 5]."""
    parts = [int(digit) * 10**place for place, digit in enumerate(reversed(str(number))) if digit != "0"]
    return parts[::-1] or [0]


def _in_steps(total: int, symbol: str, parts: list[int]) -> str:
    steps = []
    for part in parts:
        before, total = total, total + part if symbol == "+" else total - part
        steps.append(f"{before} {symbol} {part} = {total}.")
    return " ".join(steps)


def missing_addend(dice: Dice) -> Draft | None:
    known, total = dice.number(1, 19), dice.number(2, 20)
    if known >= total:
        return None
    name, things = cast(dice)
    text = dice.pick((f"{known} + ? = {total}", f"? + {known} = {total}"))
    # With x for the blank this is a grade 6 equation, so it takes that equation's key.
    wordings = (
        f"Find the missing number: {text}",
        f"What number added to {known} makes {total}?",
        f"{name} has {known} {things} and wants {total}. How many more does {name} need?",
    )
    draft = equation(linear(1, known), str(total), total - known, f"{total} - {known} = {total - known}.")
    return replace(draft, terse=text, wordings=wordings)


def times_table(dice: Dice) -> Draft:
    a, b = dice.number(1, 10), dice.number(1, 10)
    if dice.pick("*/") == "*":
        return _product(a, b, f"Count by {b}: {', '.join(str(b * step) for step in range(1, a + 1))}.", dice)
    name, things = cast(dice)
    why = f"{b} * {a} = {a * b}."
    story = f"{name} shares {a * b} {things} equally among {b} bags. How many go in each bag?"
    return calculation(operation_key("/", a * b, b), f"{a * b} / {b}", str(a), why, story)


def long_multiplication(dice: Dice) -> Draft:
    by_one_digit = dice.number(100, 9999), dice.number(2, 9)
    a, b = dice.pick((by_one_digit, (dice.number(11, 99), dice.number(11, 99))))
    steps = [f"{part} * {b} = {part * b}." for part in _places(a)]
    if len(steps) > 1:
        steps.append(f"{' + '.join(str(part * b) for part in _places(a))} = {a * b}.")
    return _product(a, b, " ".join(steps), dice)


def _product(a: int, b: int, explanation: str, dice: Dice) -> Draft:
    name, things = cast(dice)
    story = f"{name} has {a} boxes with {b} {things} in each. How many {things} is that in all?"
    return calculation(operation_key("*", a, b), f"{a} * {b}", str(a * b), explanation, story)


def two_steps(dice: Dice) -> Draft | None:
    a, b, c, symbol = dice.number(2, 10), dice.number(2, 10), dice.number(1, 100), dice.pick("+-")
    result = a * b + c if symbol == "+" else a * b - c
    if result < 0:
        return None
    name, things = cast(dice)
    change = f"finds {c} more" if symbol == "+" else f"gives away {c}"
    expression = f"{a} * {b} {symbol} {c}"
    why = f"{a} * {b} = {a * b}. {a * b} {symbol} {c} = {result}."
    story = f"{name} buys {a} packs of {b} {things} and then {change}. How many {things} does {name} have?"
    return calculation(f"({operation_key('*', a, b)}) {symbol} {c}", expression, str(result), why, story)


def perimeter(dice: Dice) -> Draft:
    a, b, unit = dice.number(1, 99), dice.number(1, 99), dice.pick(("cm", "feet", "inches", "meters"))
    key = operation_key("perimeter", *sorted((a, b)))
    wordings = (
        f"A rectangle has sides of {a} {unit} and {b} {unit}. What is its perimeter in {unit}?",
        f"How many {unit} is it all the way around a rectangle that is {a} {unit} by {b} {unit}?",
        f"Find the perimeter of a {a} by {b} rectangle.",
    )
    why = f"{a} + {b} + {a} + {b} = {2 * (a + b)}."
    return Draft(key, f"{a} by {b}. perimeter = ?", wordings, str(2 * (a + b)), why)


def factor_pairs(dice: Dice) -> Draft:
    number = dice.number(2, 100)
    factors = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    key = f"factor pairs {number}"
    wordings = (
        f"Find all factor pairs of {number}.",
        f"List every pair of whole numbers whose product is {number}.",
        f"What are the factor pairs of {number}?",
    )
    answer = ", ".join(f"{factor} * {number // factor}" for factor in factors)
    divisors = ", ".join(map(str, factors))
    why = f"Try each number up to {math.isqrt(number)}. These divide {number}: {divisors}."
    return Draft(key, f"factor pairs of {number} = ?", wordings, answer, why)


def divide_with_remainder(dice: Dice) -> Draft | None:
    dividend, divisor = dice.number(10, 9999), dice.number(2, 9)
    quotient, remainder = divmod(dividend, divisor)
    if not (quotient and remainder):
        return None
    name, things = cast(dice)
    how = "Give the quotient and the remainder."
    key = operation_key("/", dividend, divisor)
    wordings = (
        f"Divide {dividend} by {divisor}. {how}",
        f"What is {dividend} / {divisor}? {how}",
        f"{name} shares {dividend} {things} equally among {divisor} bags. {how}",
    )
    why = f"{divisor} * {quotient} = {divisor * quotient}. {dividend} - {divisor * quotient} = {remainder}."
    return Draft(key, f"{dividend} / {divisor} = ? R ?", wordings, f"{quotient} R {remainder}", why)


def compare_fractions(dice: Dice) -> Draft | None:
    b, d = dice.number(2, 12), dice.number(2, 12)
    a, c = dice.number(1, b - 1), dice.number(1, d - 1)
    if b == d:
        return None
    common = math.lcm(b, d)
    why = f"{a}/{b} = {a * common // b}/{common}. {c}/{d} = {c * common // d}/{common}."
    return comparison(f"{a}/{b}", f"{c}/{d}", why)


def brackets(dice: Dice) -> Draft | None:
    a, b, c, symbol = dice.number(2, 20), dice.number(1, 50), dice.number(1, 50), dice.pick("+-")
    inner = b + c if symbol == "+" else b - c
    if inner <= 0:
        return None
    expression = dice.pick((f"{a} * ({b} {symbol} {c})", f"({b} {symbol} {c}) * {a}"))
    why = f"Brackets come first: {b} {symbol} {c} = {inner}. {a} * {inner} = {a * inner}."
    return calculation(f"{a} * ({operation_key(symbol, b, c)})", expression, str(a * inner), why)


def decimals(dice: Dice) -> Draft | None:
    symbol = dice.pick("+-*")
    scale, unit = (10, "tenths") if symbol == "*" else (100, "hundredths")
    small, large = sorted(dice.number(1, 10 * scale * (1 if symbol == "*" else 10), scale) for _ in range(2))
    if small % scale == 0 and large % scale == 0:
        return None
    hundredths = {"+": large + small, "-": large - small, "*": large * small}[symbol]
    a, b, result = Decimal(large) / scale, Decimal(small) / scale, show(Decimal(hundredths) / 100)
    why = f"Count in {unit}: {large} {symbol} {small} = {hundredths}. {hundredths} hundredths is {result}."
    return calculation(operation_key(symbol, a, b), f"{show(a)} {symbol} {show(b)}", result, why)


def add_fractions(dice: Dice) -> Draft | None:
    a, b = (Fraction(dice.number(1, 12), dice.number(2, 15)) for _ in range(2))
    symbol = dice.pick("+-")
    result = a + b if symbol == "+" else a - b
    if result <= 0 or len({1, a.denominator, b.denominator}) < 3:
        return None
    common = math.lcm(a.denominator, b.denominator)
    change = "pours in" if symbol == "+" else "pours out"
    why = f"Use the denominator {common}: {a * common}/{common} {symbol} {b * common}/{common} = {result}."
    story = f"A jug holds {a} liters. {cast(dice)[0]} {change} {b} liters. How many liters does it hold now?"
    return calculation(operation_key(symbol, a, b), f"{a} {symbol} {b}", str(result), why, story)


GENERATORS: dict[str, Callable[[Dice], Draft | None]] = {
    "K.CC.A.2": count_on,
    "K.CC.C.7": compare_small,
    "K.OA.A.2": partial(add_or_subtract, 10),
    "1.OA.A.2": add_three,
    "1.OA.D.8": missing_addend,
    "1.NBT.C.4": add_ones_or_tens,
    "2.NBT.B.5": partial(add_or_subtract, 100),
    "2.NBT.B.6": add_several,
    "2.NBT.B.7": partial(add_or_subtract, 1000),
    "3.OA.C.7": times_table,
    "3.OA.D.8": two_steps,
    "3.MD.D.8": perimeter,
    "4.OA.B.4": factor_pairs,
    "4.NBT.B.5": long_multiplication,
    "4.NBT.B.6": divide_with_remainder,
    "4.NF.A.2": compare_fractions,
    "5.OA.A.1": brackets,
    "5.NBT.B.7": decimals,
    "5.NF.A.1": add_fractions,
}
