"""Compares a completion's final answer with the right one: numbers exactly, and formulas by math-verify."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from typing import Literal

from forklab.tasks import symbolic
from forklab.tasks.comparisons import final_sign
from forklab.tasks.final_answer import (
    AnswerSpan,
    bold_parts,
    final_formula,
    final_span,
    plain_maths,
    without_remarks,
    written_span,
)
from forklab.tasks.latex import FUNCTIONS, SCALES, SHORT_UNITS, TEXT, has_prose, split_unit, tidy
from forklab.tasks.numbers import (
    ASIDE,
    NUMBER,
    WHOLE,
    continues,
    first_number,
    joined,
    last_number,
    numbers_in,
    parse_number,
)
from forklab.tasks.reasoning import after_reasoning
from forklab.tasks.units import CURRENCIES, PERCENT, Unit, read_unit, units_conflict

Form = Literal["number", "remainder", "sign", "pairs", "variables", "formula", "text"]

_REMAINDER = rf"({WHOLE}),? ?\(?(?:r|rem\.?|(?:with |and )?(?:a |the )?remainder(?: of| is)?):? ?({WHOLE})"
_NAMED_QUOTIENT = rf"quotient(?: is| of|:| =)? ({WHOLE})\D{{1,30}}?remainder(?: is| of|:| =)? ({WHOLE})"
_PAIR = r"(?<![\d.-])(\d+) ?[x*] ?(\d+)|[(\[] ?(\d+), ?(\d+) ?[)\]]"
_WORD = rf"(?!{SCALES}|(?:{FUNCTIONS}|[ap]m|or|and|than|not|[xyz]+|a?bc?|ac)\b)[a-z]{{2,}}"
_UNIT = rf"(?: ?(?:%|°(?: ?[cf]\b)?))?(?: \(?{_WORD}(?:[ /](?:{_WORD}|[hs]\b)){{0,3}}(?:\^[23])?\)?)?"
_BRACKETED = re.compile(r"(?<=\d) ?\(([a-z°/ ]{1,30}(?:\^[23])?)\)")
_SYMBOL_UNIT = rf"(?: ?{SHORT_UNITS}| [mglsh])(?:/[a-z]+)?(?:\^\{{?[23]\}}?)?"
# One number among words, where math-verify is not needed.
_PLAIN = re.compile(
    rf"(?:\([a-e]\) ?)?(?:{_WORD}(?:'s)?:? )*[({{]? ?\+?(?:{_REMAINDER}\)?|{NUMBER}) ?[)}}]?"
    rf"(?:{_SYMBOL_UNIT}|[mgl]|\^?\{{?(?:st|nd|rd|th)\}}?)?{_UNIT}(?: (?:and )?{_WORD})*\.?"
)
_POWER_OF_TEN = re.compile(r"((?:[*x×·⋅]|\\times|\\cdot) *)?(?<![\d.])(10 ?[\^⁻⁰¹²³⁴-⁹])")
_MONEY = {*CURRENCIES.values(), "cent", "pence"}
# The start of "In 3 weeks she saves $41", whose number is not the answer.
_LEAD_IN = re.compile(
    rf"(?:in|after|for|over|with|at|on|during|the|all)(?: the| all)? {NUMBER} "
    r"(?:(?P<time>(?:second|minute|hour|day|week|month|year)s?\b)|[a-z])(?=[^\d.\n(]*\d)"
)
# A list's order may be what was asked for, as when numbers are to be sorted.
_BARE_LIST = r"\[?-?[\d.]+(?:[,;]? -?[\d.]+|[,;]-?[\d.]+){2,}\]?"
_DATE_TIME_OR_RANGE = r"\d+(?:[-–:/. ]\d+)+(?: ?[ap]\.?m\.?)?"
_MARK_WORDS = re.compile(r"\b(?:boxed|fbox|the|final|answer|is)\b", re.IGNORECASE)
_NOTATION = re.compile(
    rf"\\[a-zA-Z{{]|[+*/^=<>√π±≤≥≠∞²³]|\d!|\d[a-z]{{1,2}}\b(?<!st|nd|rd|th)"
    rf"|\b{FUNCTIONS}[ (]|\b[a-z]\([a-z\d]\)"
    r"|(?:^|[\d)]|\b[a-z]) ?- ?(?:[\d(]|[a-z]\b)|(?:[\d)]|\b[a-z]) ?(?:[,;]|and|or) ?(?:[-\d(]|[a-z]\))"
)


@dataclass(frozen=True, slots=True)
class Answer:
    """An answer without its spelling: `0.50`, `1/2` and `2/4` give equal records."""

    form: Form
    value: object
    unit: Unit = field(default=(), compare=False)
    is_scientific: bool = field(
        default=False, compare=False
    )  # If so, 10^8 is no sum that is left to work out.


def is_correct(answer: str, completion: str) -> bool:
    expected = _read(answer)
    if expected.form == "formula":
        formula, unit = _stated_formula(completion)
        return not units_conflict(unit, expected.unit) and bool(_matches(str(expected.value), formula))
    return given_answer(answer, completion) == expected.value


def given_answer(answer: str, completion: str) -> Hashable | None:
    """What the completion answers, read in the form that the right answer has. None if nothing."""
    expected = _read(answer)
    if expected.form == "formula":
        return _given_formula(answer, completion)
    if expected.is_scientific:
        completion = _POWER_OF_TEN.sub(lambda found: (found[1] or "1*") + found[2], completion)
    if expected.form != "text":
        completion = without_remarks(completion)
    span = final_span(completion)
    text = span.text.lower()
    match expected.form:
        case "number":
            # The N of 5N is a unit, and the n of 5n a variable.
            text = re.sub(r"(?<=\d)(?=[ACFJKNVW]\b)", " ", span.text).lower()
            value = _given_value(completion, AnswerSpan(text, span.marked), expected)
            if isinstance(value, Fraction) and expected.unit and expected.unit[0] in _MONEY:
                currency = _currency(after_reasoning(completion), value)
                return (value, currency[0]) if units_conflict(currency, expected.unit) else value
            return value
        case "remainder":
            return _last_remainder(text)
        case "sign":
            return final_sign(AnswerSpan(text, span.marked))
        case "pairs":
            return _pairs(text) or None
        case "variables":
            assert isinstance(expected.value, frozenset)
            values = {name: _last_value(name, text) for name, _ in expected.value}
            return None if None in values.values() else frozenset(values.items())
        case "text":
            if span.marked and not span.boxes:
                text = text.partition("\n")[0]
                text = text if ". " in str(expected.value) else text.partition(". ")[0]
            return _bare(text) or None


def parse_answer(answer: str) -> Answer:
    """Reads a right answer. What is in none of the mathematical forms is compared as text."""
    read = _read(answer)
    if read.form != "formula":
        return read
    meaning = _meaning(str(read.value))
    return read if meaning is None else Answer("formula", meaning)


def can_be_matched(answer: str) -> bool:
    """Whether a reply that repeats the answer is right. This never needs math-verify."""
    expected = _read(answer)
    if expected.form == "formula":
        return _stated_formula(f"\\boxed{{{expected.value}}}")[0] == tidy(str(expected.value))
    return expected.form != "text" or any(is_correct(answer, mark + answer) for mark in ("", "Answer: "))


@lru_cache(maxsize=4096)
def _read(answer: str) -> Answer:
    """As `parse_answer`, with a formula left as LaTeX."""
    answer = split_solution(answer)[1] or answer
    text = plain_maths(answer).lower().removesuffix(".")
    number = re.fullmatch(rf"(?:[a-z] ?= ?)?({NUMBER})(?:{_UNIT}|{_SYMBOL_UNIT})", text)
    unit = read_unit(text[number.end(1) :]) if number else _unit_of(answer)
    if not number and "\\" in answer and not re.search(r"[ap]\.?m\b", text):
        number = re.fullmatch(rf"({NUMBER})", plain_maths(tidy(answer)))  # any unit in \text{...}
    if number and (value := parse_number(number[1])) is not None:
        is_scientific = re.search(r"[\d.]e[-+\d]|\^", number[1]) is not None
        return Answer("number", value, unit or _currency(answer, value), is_scientific)
    if re.fullmatch(_REMAINDER, text) and (parts := _last_remainder(text)):
        return Answer("remainder", parts) if parts[1] else Answer("number", parts[0])
    if text in ("<", ">", "="):
        return Answer("sign", text)
    if _lists_factor_pairs(text):
        return Answer("pairs", _pairs(text))
    assignment = rf"\b([a-z]) ?[:=] ?({NUMBER})"
    assigned = re.findall(assignment, text)
    values = {name: parse_number(value) for name, value in assigned}
    # "x = 1, x = 2" gives two solutions for one variable.
    if (
        0 < len(values) == len(assigned)
        and None not in values.values()
        and not re.sub(rf"{assignment}|and|[{{}}, ]", "", text)
    ):
        return Answer("variables", frozenset(values.items()))
    if is_formula(answer):
        return Answer("formula", tidy(answer), unit)
    return Answer("text", _bare(text) or text)


def _lists_factor_pairs(text: str) -> bool:
    # A list of factor pairs starts with 1. A lone "(3, 4)" may be a point, in which order matters.
    if not re.match(r"\[\(1,|\(1,.*\(|1 ?[x*]", text) or re.sub(rf"{_PAIR}|[\[\], ]", "", text):
        return False
    return len({math.prod(int(part[:200]) for part in pair if part) for pair in re.findall(_PAIR, text)}) == 1


def _stated_formula(completion: str) -> tuple[str, Unit]:
    span = written_span(without_remarks(completion))
    if (place := final_formula(span)) is None:
        return "", ()
    formula = span.text[slice(*place)]
    return tidy(formula), _unit_of(formula) or read_unit(_plain(span.text[place[1] :] + span.after))


def _unit_of(latex: str) -> Unit:
    return read_unit(_plain(split_unit(latex)[1]))


def _plain(text: str) -> str:
    return plain_maths(text).lower() if text else ""


def _matches(gold: str, formula: str) -> bool | None:
    return bool(formula) and (formula.lower() == gold.lower() or symbolic.equivalent(gold, formula))


def _given_formula(answer: str, completion: str) -> Hashable | None:
    formula, unit = _stated_formula(completion)
    if units_conflict(unit, _read(answer).unit):
        return formula, unit[0]
    right = _matches(str(_read(answer).value), formula)
    if not formula or right is None:
        return None
    expected = parse_answer(answer).value
    if right:
        return expected
    # Only math-verify decides what is right, even where two canonical forms agree.
    meaning = _meaning(formula)
    return ("written", formula) if meaning in (None, expected) else meaning


def _meaning(formula: str) -> Fraction | str | None:
    found = symbolic.canonical(formula)
    return Fraction(found) if found and re.fullmatch(r"-?\d+(?:/\d+)?", found) else found


def _given_value(completion: str, span: AnswerSpan, expected: Answer) -> Hashable | None:
    """The answer where a number is expected. A number that is only part of a formula is not it."""
    has_markup = re.search(r"[\\$√π]|</answer>", completion) is not None
    if has_markup and (written := _number_formulas(as_written := written_span(completion))):
        values = {_formula_value(formula, as_written.after, expected) for formula in written}
        return values.pop() if len(values) == 1 else None
    if span.marked and re.match("[a-z]{2}", span.text):
        # A whole sentence follows the mark, so its first number need not be the answer.
        sentence = ASIDE.split(span.text, maxsplit=1)[0]
        bold = [plain_maths(part).lower() for part in bold_parts(completion)]
        stressed = [part for part in bold if _PLAIN.fullmatch(part) and part.rstrip(".") in sentence]
        lead_in = _LEAD_IN.match(sentence)
        if stressed and len(numbers_in(sentence)) > 1 and (lead_in or len(set(stressed)) == 1):
            span = AnswerSpan(stressed[-1], True)
        elif lead_in and (lead_in["time"] or has_markup or bold):
            span = AnswerSpan(sentence[lead_in.end() :], True)
    return _given_number(span, expected)


def _number_formulas(span: AnswerSpan) -> tuple[str, ...]:
    """The boxes, or else the formula that holds the final number if that is more than the number."""
    if span.boxes:
        return span.boxes
    if (place := final_formula(span)) is None:
        return ()
    formula = span.text[slice(*place)]
    beyond = span.text[: place[0]] if span.marked else span.text[place[1] :]
    holds_it = numbers_in(plain_maths(formula).lower()) and not re.search(r"\d", beyond)
    is_latex = re.search(r"[\\√π]|\$.*\$(?!\d)", formula, re.DOTALL)
    return (
        (formula,)
        if holds_it and is_latex and not _PLAIN.fullmatch(plain_maths(_result(formula)).lower())
        else ()
    )


def _result(formula: str) -> str:
    """The end of a chain of equations. A list of them, as in `x = 2 or x = 3`, stays whole."""
    *steps, result = re.split(r"(?<![<>!])=", tidy(formula))
    # In "x ≈ 0.3" the value comes second, and in "1/3 ≈ 0.3" first.
    result = next((side for side in re.split(r"\\approx|≈", result) if re.search(r"\d", side)), result)
    is_list = any(re.search(r"\bor\b|\band\b|[,;] *[a-zA-Z]\w* *$", step) for step in steps[1:])
    return tidy(formula) if is_list else result.strip()


def _formula_value(formula: str, after: str, expected: Answer) -> Hashable | None:
    result = _result(formula)
    text, unit = _plain(result), _plain(split_unit(formula)[1])
    # A percent sign after the box does not rescale what the box holds.
    beside = unit or ("" if not expected.unit else _plain(after))
    if _PLAIN.fullmatch(text) or re.search(_NAMED_QUOTIENT, text):
        text = re.sub(r"^\([a-e]\)|\^(?=\{?[a-z])", "", text)
        return _given_number(AnswerSpan(text, True, after=f" {beside}"), expected)
    # Arithmetic that is not worked out may be a copy of the question.
    unworked = re.fullmatch(r"(?:[\d\s.,;+*/÷^(){}-]|or|and)*", text)
    value = None if unworked or has_prose(text) else _meaning(result)
    return (
        (value, beside) if value is not None and units_conflict(read_unit(beside), expected.unit) else value
    )


def _given_number(span: AnswerSpan, expected: Answer) -> Hashable | None:
    # "74 R 0" is 74, while any other remainder makes a pair, which is no single number.
    text = re.sub(
        f"{_NAMED_QUOTIENT}|{_REMAINDER}",
        lambda match: (match[1] or match[3]) + ("" if (match[2] or match[4]) == "0" else " | 0"),
        span.text,
    )
    if expected.unit:  # The brackets in "5 (km)" hold a unit, and not an aside.
        text = _BRACKETED.sub(lambda found: f" {found[1]}" if read_unit(found[1]) else found[0], text)
    number = first_number(text) if span.marked else last_number(text)
    value = None if number is None else parse_number(number[0])
    if number is None or value is None:
        return None
    assert isinstance(expected.value, Fraction)
    if "/" in number[0] and expected.value.denominator == 1 and not re.search(r"/ ?1$", number[0]):
        return None  # or copying "84/7" from the question would answer it
    return _in_expected_unit(value, read_unit(number.string[number.end() :] + span.after), expected)


def _in_expected_unit(value: Fraction, unit: Unit, expected: Answer) -> Hashable:
    """A value in a unit that conflicts with the right answer's keeps its unit, and so equals no number."""
    assert isinstance(expected.value, Fraction)
    if units_conflict(unit, expected.unit):
        return value, unit[0]
    if unit == PERCENT and not expected.unit:
        # Data sets write 50% as 0.5 or as 50. A right answer below 1 is taken as a share.
        is_share = abs(expected.value) < 1 or value == 100 * expected.value
        return value / 100 if is_share else value
    if expected.unit == PERCENT and not unit and 100 * value == expected.value:
        return expected.value
    return value


def _currency(text: str, value: Fraction) -> Unit:
    """The sign before the last price of this value. A pair of dollar signs sets off a formula."""
    prices = re.findall(r"(€|£|\\\$|\$(?![^$\n]*\$(?!\d))) ?(\d[\d,]*(?:\.\d+)?)", text)
    signs = [sign[-1] for sign, price in prices if parse_number(price) == value]
    return (CURRENCIES[signs[-1]],) if signs else ()


def _last_remainder(text: str) -> tuple[Fraction | None, Fraction | None] | None:
    found = list(re.finditer(rf"{_NAMED_QUOTIENT}|(?<![\d./-]){_REMAINDER}(?![./]?\d)", text))
    if not found or (len(found) > 1 and joined(found[-2], found[-1])):
        return None
    quotient, remainder = (parse_number(part) for part in found[-1].groups() if part)
    return quotient, remainder


def _pairs(text: str) -> frozenset[frozenset[str]]:
    """Every pair in the text, so that a wrong or a missing one fails."""
    found = re.findall(_PAIR, text) or re.findall(r"(?<![\d.-])(\d+) and (\d+)", text)
    return frozenset(frozenset(filter(None, pair)) for pair in found)


def _last_value(name: str, text: str) -> Fraction | None:
    """The value in the last `name = value`, where `2 * name = 6` and `x + name = 6` do not count."""
    stated = rf"(?<![\w+*/-])(?<![\w)] [+*/-] ){name} ?[:=] ?({NUMBER})"
    if not (found := list(re.finditer(stated, text))):
        return None
    after = text[found[-1].end() :]
    goes_on = re.match(r" ?(?:[-+*/^,]|or) ?-?\d| ?[-+*/]? ?(?:\\(?:sqrt|pi|pm|ln|log)|[√π±])", after)
    return None if goes_on or continues(after) else parse_number(found[-1][1])


def _bare(text: str) -> str:
    text = " ".join(text.split()).replace(", ", ",").strip(" .!\"'*")
    return re.sub(r"^\(([a-z])\)$", r"\1", text)  # the choice (c)


def split_solution(text: str) -> tuple[str, str]:
    """Splits a row's answer, which may be a whole solution, into the working, if any, and the result."""
    working, _, answer = (part.strip() for part in text.rpartition("####"))
    span = written_span(answer)
    if not (span.marked and span.text):
        return working, answer
    if span.boxes:
        # In a box, a list is a set of solutions.
        result = " ".join(span.text.split())
        if re.fullmatch(_BARE_LIST, result) and not re.fullmatch(r"-?\d{1,3}(?:,\d{3})+[.\d]*", result):
            result = f"${result}$"
    else:
        result = re.split(r"\n|(?<=[\d$)])\.(?: |$)", span.text, maxsplit=1)[0].strip()
    rest = _MARK_WORDS.sub("", answer.replace(span.text if span.boxes else result, "", 1))
    return (text.strip() if re.search(r"\w", rest) else working), result


def is_formula(answer: str) -> bool:
    """Whether an answer is mathematics. Words and dates are not: as a product, "on" would equal "no"."""
    if re.fullmatch(_BARE_LIST, answer) or re.fullmatch(_DATE_TIME_OR_RANGE, answer.strip("$ ")):
        return False
    latex = tidy(answer)
    return (
        not has_prose(latex)
        and _NOTATION.search(re.sub(rf"{TEXT}\{{([^{{}}]*)\}}", _joint, latex)) is not None
    )


def _joint(text: re.Match[str]) -> str:
    """Words are no notation, but "and" and "or" make a list."""
    return "," if text[1].strip() in ("and", "or") else " "
