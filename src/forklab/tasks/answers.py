"""Compares a completion's final answer with the right one, exactly."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Literal

from forklab.tasks.final_answer import AnswerSpan, final_span, plain_maths

Form = Literal["number", "remainder", "sign", "pairs", "variables", "text"]

_WHOLE = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = (
    rf"(?:(?<![\d)])-|negative )?"
    rf"(?:(?:{_WHOLE} (?:and )?)?{_WHOLE} ?/ ?-?{_WHOLE}(?!\.?\d)|{_WHOLE}(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_REMAINDER = rf"({_WHOLE}),? ?\(?(?:r|rem\.?|(?:with |and )?(?:a |the )?remainder(?: of| is)?):? ?({_WHOLE})"
_NAMED_QUOTIENT = rf"quotient(?: is| of|:| =)? ({_WHOLE})\D{{1,30}}?remainder(?: is| of|:| =)? ({_WHOLE})"
_PAIR = r"(?<![\d.-])(\d+) ?[x*] ?(\d+)|[(\[] ?(\d+), ?(\d+) ?[)\]]"
_SIGN = r"(?<![-<>=!])[<>=](?![<>=])|\b(?:(?:less|smaller|greater|larger|bigger) than|equal)\b"
_SIGN_WORDS = {"less": "<", "smaller": "<", "greater": ">", "larger": ">", "bigger": ">", "equal": "="}
# Between two numbers, these make a list of guesses, a range or a sum that was never worked out.
_JOINT = re.compile(r"(?:[\s,;.()|/+*÷^-]|:(?! )|\b(?:or|and|to|maybe|perhaps)\b|[xe])*")
_ASIDE = re.compile(r"\n|\. |,? (?:because|since|which|as|so)\b|(?<=[\w%]) \(")
_SCALES = r"(?:hundred|thousand|million|billion|trillion|dozen|pi|squared|cubed)\b"


@dataclass(frozen=True, slots=True)
class Answer:
    """An answer without its spelling: `0.50`, `1/2` and `2/4` give equal records."""

    form: Form
    value: object


def is_correct(answer: str, completion: str) -> bool:
    return given_answer(answer, completion) == parse_answer(answer).value


def given_answer(answer: str, completion: str) -> Hashable | None:
    """What the completion answers, read in the form that the right answer has. None if nothing."""
    expected, span = parse_answer(answer), final_span(completion)
    text = span.text.lower()
    match expected.form:
        case "number":
            return _given_number(AnswerSpan(text, span.marked), expected.value)
        case "remainder":
            return _last_remainder(text)
        case "sign":
            return _final_sign(AnswerSpan(text, span.marked))
        case "pairs":
            return _pairs(text) or None
        case "variables":
            assert isinstance(expected.value, frozenset)
            values = {name: _last_value(name, text) for name, _ in expected.value}
            return None if None in values.values() else frozenset(values.items())
        case "text":
            return _bare(text.partition("\n")[0] if span.marked else text) or None


@lru_cache(maxsize=4096)
def parse_answer(answer: str) -> Answer:
    """Reads a right answer. What is in none of the mathematical forms is compared as text."""
    text = plain_maths(answer).lower().removesuffix(".")
    number = re.fullmatch(
        rf"(?:[a-z] ?= ?)?({_NUMBER}) ?(?:%|°|(?<= )(?!{_SCALES}|[ap]m$)\(?[a-z]{{2,}}\)?)?", text
    )
    if number and (value := parse_number(number[1])) is not None:
        return Answer("number", value)
    if re.fullmatch(_REMAINDER, text) and (parts := _last_remainder(text)):
        return Answer("remainder", parts) if parts[1] else Answer("number", parts[0])
    if text in ("<", ">", "="):
        return Answer("sign", text)
    # A list of factor pairs starts with 1. A lone "(3, 4)" may be a point, in which order matters.
    if re.match(r"\[\(1,|\(1,.*\(|1 ?[x*]", text) and not re.sub(rf"{_PAIR}|[\[\], ]", "", text):
        return Answer("pairs", _pairs(text))
    assignment = rf"\b([a-z]) ?[:=] ?({_NUMBER})"
    values = {name: parse_number(value) for name, value in re.findall(assignment, text)}
    if values and None not in values.values() and not re.sub(rf"{assignment}|and|[{{}}, ]", "", text):
        return Answer("variables", frozenset(values.items()))
    return Answer("text", _bare(text) or text)


def parse_number(text: str) -> Fraction | None:
    """The value of one match of `_NUMBER`; None for a zero denominator or an absurd length."""
    if len(text) > 200:
        return None
    digits = text.removeprefix("-").removeprefix("negative ")
    sign = 1 if digits == text else -1
    top, slash, bottom = digits.replace(",", "").replace("and", "").partition("/")
    if not slash:
        return sign * Fraction(top)
    *whole, numerator = map(int, top.split())
    if int(bottom) == 0 or (whole and not 0 < numerator < int(bottom)):
        return None
    return sign * (sum(whole) + Fraction(numerator, int(bottom)))


def _given_number(span: AnswerSpan, expected: object) -> Fraction | None:
    assert isinstance(expected, Fraction)
    # "74 R 0" is 74, while any other remainder makes a pair, which is no single number.
    text = re.sub(
        f"{_NAMED_QUOTIENT}|{_REMAINDER}",
        lambda match: (match[1] or match[3]) + ("" if (match[2] or match[4]) == "0" else " | 0"),
        span.text,
    )
    written = _first_number(text) if span.marked else _last_number(text)
    value = None if written is None else parse_number(written)
    if written is None or value is None:
        return None
    if "/" in written and expected.denominator == 1 and not re.search(r"/ ?1$", written):
        return None  # or copying "84/7" from the question would answer it
    return value


def _first_number(text: str) -> str | None:
    clause = _ASIDE.split(text, maxsplit=1)[0].rpartition("=")[2]
    numbers = _numbers(clause)
    if not numbers or (len(numbers) > 1 and _joined(clause, numbers[0], numbers[1])):
        return None
    return _unless_altered(clause, numbers[0])


def _last_number(text: str) -> str | None:
    first_line, _, rest = text.partition("\n")
    # A model trained on bare answers gives one, and may then run on to other problems.
    if re.fullmatch(rf"{_NUMBER} ?", first_line) and "?" in rest:
        return first_line.strip()
    numbers = _numbers(text)
    if not numbers or (len(numbers) > 1 and _joined(text, numbers[-2], numbers[-1])):
        return None
    return _unless_altered(text, numbers[-1])


def _numbers(text: str) -> list[re.Match[str]]:
    # The exponent in "12 cm^2" belongs to the unit.
    return [
        match
        for match in re.finditer(_NUMBER, text)
        if not re.fullmatch(r"[a-z]\^", text[max(0, match.start() - 2) : match.start()])
    ]


def _joined(text: str, left: re.Match[str], right: re.Match[str]) -> bool:
    between = text[left.end() : right.start()]
    # Working that ends in a result, then the result again on its own line, is one answer.
    restated = left[0] == right[0] and ("\n" in between or ". " in between)
    return not restated and _JOINT.fullmatch(between) is not None


def _unless_altered(text: str, number: re.Match[str]) -> str | None:
    """None if what stands beside the number changes its value, as in `√12` or `12 million`."""
    before = re.search(r"(?:(?:√|sqrt|\bnot)[ ({]*|[-±/]|-\()$", text[: number.start()][-8:])
    after = re.match(rf" ?(?:{_SCALES}|\\pi|π|√|\\sqrt|\^)", text[number.end() :])
    return None if before or after else number[0]


def _last_remainder(text: str) -> tuple[Fraction | None, Fraction | None] | None:
    found = list(re.finditer(rf"{_NAMED_QUOTIENT}|(?<![\d./-]){_REMAINDER}(?![./]?\d)", text))
    if not found or (len(found) > 1 and _joined(text, found[-2], found[-1])):
        return None
    quotient, remainder = (parse_number(part) for part in found[-1].groups() if part)
    return quotient, remainder


def _final_sign(span: AnswerSpan) -> str | None:
    text = span.text.partition("\n")[0] if span.marked else span.text
    signs = list(re.finditer(_SIGN, text))
    if not signs or re.search(r"\bnot (?:less|smaller|greater|larger|bigger|equal)|than or equal", text):
        return None
    chosen, beside = (signs[0], signs[1:2]) if span.marked else (signs[-1], signs[-2:-1])
    meanings = {_SIGN_WORDS.get(sign[0].split()[0], sign[0]) for sign in (chosen, *beside)}
    if len(meanings) > 1:
        left, right = sorted((chosen, *beside), key=re.Match.start)
        if _JOINT.fullmatch(re.sub("[\"']", "", text[left.end() : right.start()])):
            return None
    return _SIGN_WORDS.get(chosen[0].split()[0], chosen[0])


def _pairs(text: str) -> frozenset[frozenset[str]]:
    """Every pair in the text, so that a wrong or a missing one fails."""
    found = re.findall(_PAIR, text) or re.findall(r"(?<![\d.-])(\d+) and (\d+)", text)
    return frozenset(frozenset(filter(None, pair)) for pair in found)


def _last_value(name: str, text: str) -> Fraction | None:
    """The value in the last `name = value`, where `2 * name = 6` and `x + name = 6` do not count."""
    stated = rf"(?<![\w+*/-])(?<![\w)] [+*/-] ){name} ?[:=] ?({_NUMBER})( ?(?:[-+*/^,]|or) ?-?\d)?"
    found = re.findall(stated, text)
    return parse_number(found[-1][0]) if found and not found[-1][1] else None


def _bare(text: str) -> str:
    return " ".join(text.split()).replace(", ", ",").strip(" .!\"'*")
