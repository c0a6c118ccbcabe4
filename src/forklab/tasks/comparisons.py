"""Reads an answer that is <, > or =, together with the numbers on its two sides."""

import operator
import re
from fractions import Fraction

from forklab.tasks.final_answer import AnswerSpan, final_span, plain_maths, without_remarks
from forklab.tasks.numbers import JOINT, NUMBER, numbers_in, parse_number, stands_alone

_HOLDS = {"<": operator.lt, ">": operator.gt, "=": operator.eq}
_SIGN = r"(?<![-<>=!])[<>=](?![<>=])|\b(?:(?:less|smaller|greater|larger|bigger) than|equal)\b"
_SIGN_WORDS = {"less": "<", "smaller": "<", "greater": ">", "larger": ">", "bigger": ">", "equal": "="}
# A side that has a unit or goes on as a sum is not the bare number.
_RIGHT_SIDE = re.compile(rf"(?: to)? ?({NUMBER})(?= ?$| ?\n|[.,;)](?:\s|$)| (?:so|because|since)\b)")


def final_sign(span: AnswerSpan) -> str | None:
    """None for a false statement such as `10 < 7`. The span is in lower case."""
    if (sign := _chosen(span)) is None:
        return None
    sides = _sides(sign)
    return _meaning(sign) if sides is None or _HOLDS[_meaning(sign)](*sides) else None


def in_order_asked(question: str, answer: str, completion: str) -> str:
    """The completion or, if it says `10 > 7` where the question compares 7 with 10, the sign `<`."""
    if answer not in ("<", ">"):
        return completion
    span = final_span(without_remarks(completion))
    sign = _chosen(AnswerSpan(span.text.lower(), span.marked))
    if sign is None or (sides := _sides(sign)) is None or not _HOLDS[_meaning(sign)](*sides):
        return completion
    asked = [parse_number(number[0]) for number in numbers_in(plain_maths(question).lower())]
    left, right = sides
    is_turned = left in asked and right in asked and asked.index(right) < asked.index(left)
    # A word problem may name its numbers in another order than it compares them, which its answer shows.
    return answer if is_turned and _HOLDS[answer](right, left) else completion


def _chosen(span: AnswerSpan) -> re.Match[str] | None:
    text = span.text.partition("\n")[0] if span.marked else span.text
    signs = list(re.finditer(_SIGN, text))
    if not signs or re.search(r"\bnot (?:less|smaller|greater|larger|bigger|equal)|than or equal", text):
        return None
    chosen, beside = (signs[0], signs[1:2]) if span.marked else (signs[-1], signs[-2:-1])
    if len(set(map(_meaning, (chosen, *beside)))) > 1:
        left, right = sorted((chosen, *beside), key=re.Match.start)
        if JOINT.fullmatch(re.sub("[\"']", "", text[left.end() : right.start()])):
            return None
    return chosen


def _meaning(sign: re.Match[str]) -> str:
    return _SIGN_WORDS.get(sign[0].split()[0], sign[0])


def _sides(sign: re.Match[str]) -> tuple[Fraction, Fraction] | None:
    """The values on both sides, if each side is a number alone."""
    before = sign.string[: sign.start()].rstrip(" ").removesuffix(" is")
    numbers, right = numbers_in(before), _RIGHT_SIDE.match(sign.string, sign.end())
    if not (numbers and right and numbers[-1].end() == len(before) and stands_alone(numbers[-1])):
        return None
    lead = before[: numbers[-1].start()]
    if re.search(r"(?:[\d+*/÷^x-]|\d:|\b(?:of|times|plus|minus|by)) ?\Z", lead):
        return None
    one, other = parse_number(numbers[-1][0]), parse_number(right[1])
    return None if one is None or other is None else (one, other)
