"""Compares a completion's final answer with the right one: numbers exactly, and formulas by math-verify."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Literal

from forklab.tasks import symbolic
from forklab.tasks.final_answer import (
    AnswerSpan,
    bold_parts,
    final_formula,
    final_span,
    plain_maths,
    without_remarks,
    written_span,
)
from forklab.tasks.latex import FUNCTIONS, SCALES, SHORT_UNITS, TEXT, has_prose, tidy

Form = Literal["number", "remainder", "sign", "pairs", "variables", "formula", "text"]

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
_WORD = rf"(?!{SCALES}|(?:{FUNCTIONS}|[ap]m|or|and|than|not|[xyz]+|a?bc?|ac)\b)[a-z]{{2,}}"
_UNIT = rf"(?: ?(?:%|°[cf]?))?(?: \(?{_WORD}(?:[ /](?:{_WORD}|[hs]\b)){{0,3}}(?:\^[23])?\)?)?"
_SYMBOL_UNIT = rf"(?: ?{SHORT_UNITS}| [mglsh])(?:/[a-z]+)?(?:\^\{{?[23]\}}?)?"
# One number among words, where math-verify is not needed.
_PLAIN = re.compile(
    rf"(?:\([a-e]\) ?)?(?:{_WORD}(?:'s)?:? )*[({{]? ?\+?(?:{_REMAINDER}\)?|{_NUMBER}) ?[)}}]?"
    rf"(?:{_SYMBOL_UNIT}|[mgl]|\^?\{{?(?:st|nd|rd|th)\}}?)?{_UNIT}(?: (?:and )?{_WORD})*\.?"
)
_SCIENTIFIC = r"-?[\d.]+ ?\* ?10\^\{?-?\d+\}?"
# The start of "In 3 weeks she saves $41", whose number is not the answer.
_LEAD_IN = re.compile(
    rf"(?:in|after|for|over|with|at|on|during|the|all)(?: the| all)? {_NUMBER} "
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


def is_correct(answer: str, completion: str) -> bool:
    expected = _read(answer)
    if expected.form == "formula":
        return bool(_matches(str(expected.value), _stated_formula(completion)))
    return given_answer(answer, completion) == expected.value


def given_answer(answer: str, completion: str) -> Hashable | None:
    """What the completion answers, read in the form that the right answer has. None if nothing."""
    expected = _read(answer)
    if expected.form == "formula":
        return _given_formula(answer, completion)
    if expected.form != "text":
        completion = without_remarks(completion)
    span = final_span(completion)
    text = span.text.lower()
    match expected.form:
        case "number":
            assert isinstance(expected.value, Fraction)
            return _given_value(completion, AnswerSpan(text, span.marked), expected.value)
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
        return _stated_formula(f"\\boxed{{{expected.value}}}") == tidy(str(expected.value))
    return expected.form != "text" or any(is_correct(answer, mark + answer) for mark in ("", "Answer: "))


@lru_cache(maxsize=4096)
def _read(answer: str) -> Answer:
    """As `parse_answer`, with a formula left as LaTeX."""
    answer = split_solution(answer)[1] or answer
    text = plain_maths(answer).lower().removesuffix(".")
    number = re.fullmatch(rf"(?:[a-z] ?= ?)?({_NUMBER})(?:{_UNIT}|{_SYMBOL_UNIT})", text)
    if not number and "\\" in answer and not re.search(r"[ap]\.?m\b", text):
        number = re.fullmatch(rf"({_NUMBER})", plain_maths(tidy(answer)))  # any unit in \text{...}
    if number and (value := parse_number(number[1])) is not None:
        return Answer("number", value)
    if re.fullmatch(_REMAINDER, text) and (parts := _last_remainder(text)):
        return Answer("remainder", parts) if parts[1] else Answer("number", parts[0])
    if text in ("<", ">", "="):
        return Answer("sign", text)
    if _lists_factor_pairs(text):
        return Answer("pairs", _pairs(text))
    assignment = rf"\b([a-z]) ?[:=] ?({_NUMBER})"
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
        return Answer("formula", tidy(answer))
    return Answer("text", _bare(text) or text)


def _lists_factor_pairs(text: str) -> bool:
    # A list of factor pairs starts with 1. A lone "(3, 4)" may be a point, in which order matters.
    if not re.match(r"\[\(1,|\(1,.*\(|1 ?[x*]", text) or re.sub(rf"{_PAIR}|[\[\], ]", "", text):
        return False
    return len({math.prod(int(part[:200]) for part in pair if part) for pair in re.findall(_PAIR, text)}) == 1


def _stated_formula(completion: str) -> str:
    span = written_span(without_remarks(completion))
    place = final_formula(span)
    return tidy(span.text[slice(*place)]) if place else ""


def _matches(gold: str, formula: str) -> bool | None:
    return bool(formula) and (formula.lower() == gold.lower() or symbolic.equivalent(gold, formula))


def _given_formula(answer: str, completion: str) -> Hashable | None:
    formula = _stated_formula(completion)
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


def _given_value(completion: str, span: AnswerSpan, expected: Fraction) -> Hashable | None:
    """The answer where a number is expected. A number that is only part of a formula is not it."""
    has_markup = re.search(r"[\\$√π]|</answer>", completion) is not None
    if has_markup and (written := _number_formulas(completion)):
        values = {_formula_value(formula, expected) for formula in written}
        return values.pop() if len(values) == 1 else None
    if span.marked and re.match("[a-z]{2}", span.text):
        # A whole sentence follows the mark, so its first number need not be the answer.
        sentence = _ASIDE.split(span.text, maxsplit=1)[0]
        bold = [plain_maths(part).lower() for part in bold_parts(completion)]
        stressed = [part for part in bold if _PLAIN.fullmatch(part) and part.rstrip(".") in sentence]
        lead_in = _LEAD_IN.match(sentence)
        if stressed and len(_numbers(sentence)) > 1 and (lead_in or len(set(stressed)) == 1):
            span = AnswerSpan(stressed[-1], True)
        elif lead_in and (lead_in["time"] or has_markup or bold):
            span = AnswerSpan(sentence[lead_in.end() :], True)
    return _given_number(span, expected)


def _number_formulas(completion: str) -> tuple[str, ...]:
    """The boxes, or else the formula that holds the final number if that is more than the number."""
    span = written_span(completion)
    if span.boxes:
        return span.boxes
    if (place := final_formula(span)) is None:
        return ()
    formula = span.text[slice(*place)]
    beyond = span.text[: place[0]] if span.marked else span.text[place[1] :]
    holds_it = _numbers(plain_maths(formula).lower()) and not re.search(r"\d", beyond)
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


def _formula_value(formula: str, expected: Fraction) -> Hashable | None:
    result = _result(formula)
    text = plain_maths(result).lower()
    if _PLAIN.fullmatch(text) or re.search(_NAMED_QUOTIENT, text):
        return _given_number(AnswerSpan(re.sub(r"^\([a-e]\)|\^(?=\{?[a-z])", "", text), True), expected)
    # Arithmetic that is not worked out may be a copy of the question.
    unworked = re.fullmatch(r"(?:[\d\s.,;+*/÷^(){}-]|or|and)*", text) and not re.fullmatch(_SCIENTIFIC, text)
    return None if unworked or has_prose(text) else _meaning(result)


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


def _given_number(span: AnswerSpan, expected: Fraction) -> Fraction | None:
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
    after = re.match(rf" ?(?:{SCALES}|\\pi|π|√|\\sqrt|\^)", text[number.end() :])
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
    goes_on = r" ?(?:[-+*/^,]|or) ?-?\d| ?[-+*/]? ?(?:\\(?:sqrt|pi|pm|ln|log)|[√π±])"
    stated = rf"(?<![\w+*/-])(?<![\w)] [+*/-] ){name} ?[:=] ?({_NUMBER})({goes_on})?"
    found = re.findall(stated, text)
    return parse_number(found[-1][0]) if found and not found[-1][1] else None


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
