"""Reads the one number that a text gives as its answer, and notices when it is only part of something else.

Every text here is in lower case and has been through `plain_maths`.
"""

import re
from fractions import Fraction

from forklab.tasks.latex import FUNCTIONS, SCALES
from forklab.tasks.units import COMPOUNDS, read_unit

WHOLE = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)"
# As in 7.2e15 and 7.2 * 10^{15}.
_EXPONENT = (
    r"(?:\.?e([-+]?\d{1,3})| ?[*x] ?10 ?(?:\^|\*\*) ?(?:[{(] ?([-+]?\d{1,3}) ?[})]|([-+]?\d{1,3})))(?!\.?\d)"
)
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
NUMBER = (
    rf"(?:(?<![\d)])-|negative )?"
    rf"(?:(?:{WHOLE} (?:and )?)?{WHOLE} ?/ ?-?{WHOLE}(?!\.?\d)"
    rf"|(?:{WHOLE}(?:\.\d+)?|(?<![\w.])\.\d+)"
    rf"(?:{_EXPONENT.replace('([-+]', '(?:[-+]')}|(?: (?:{'|'.join(_SCALES)})\b){{1,2}})?)"
)
# Between two numbers, these make a list of guesses, a range or a sum that was never worked out.
JOINT = re.compile(
    r"(?:[\s,;.()|/+*÷^-]|:(?! )|\b(?:or|and|to|maybe|perhaps|times|plus|minus|point)\b|[xe])*"
)
ASIDE = re.compile(r"\n|\. |,? (?:because|since|which|as|so)\b|(?<=[\w%]) \(")

_NUMBER = re.compile(NUMBER)
_VARIABLE = r"(?:pi|(?![ai] [a-z])[a-z])\b"
_PARTS = ("half", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_DENOMINATORS = {name: at for at, name in enumerate(_PARTS, 2)} | {"halve": 2, "quarter": 4}
_PART = rf"[ -]({'|'.join(_DENOMINATORS)})s?\b"
# The sign or the word before a number that makes the number part of a formula, a bound or a denial.
_ALTERS_NEXT = re.compile(
    rf"(?:(?:√|sqrt|\bnot|n[o'’]t (?:be|equal(?: to)?)|n['’]t|\b(?!sec|pi){FUNCTIONS})[ ({{]*|[-±/]|-\("
    r"|(?:(?<![a-z'’])(?:pi|(?![ai] )[a-z])|[\d)}π]) ?[+*/^÷] ?|(?:(?<![a-z'’])(?:pi|[f-z])|\^\d|[}π]) ?- "
    r"|(?:[≤≥≠]|[<>!]=|(?:(?<![a-z</])[a-z]|[\d ])[<>]) ?|\b(?:less|fewer|more|greater) than )\Z"
)
_SUBTRACTS = re.compile(r"(?:(?<![a-z'’])(?:pi|(?![ai] )[a-z])|[}π]) ?\Z")
_ALTERS_LAST = re.compile(
    rf" ?(?:{SCALES}|\\pi|π|√|\\sqrt|\^|{FUNCTIONS} ?\()| [xyz](?![\w-])|\((?:[a-z]\b|\d)| and an?{_PART}"
    rf"| ?(?:[-+*]|/(?![hs]\b)) ?(?:{_VARIABLE}|[√π]|\((?:[a-z]\b|\d)|{FUNCTIONS} ?\()"
)
_LETTERS = re.compile(r"(?!(?:st|nd|rd|th|[ap]m)\b)[a-z]{1,2}\b|[xyz]{3}\b")
_GOES_ON = re.compile(rf"[a-z]+(?:\^\d)? ?[-+*] ?(?:\d|{_VARIABLE})")

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUES = {name: at for at, name in enumerate(_SMALL)} | {name: 10 * at for at, name in enumerate(_TENS, 2)}
_TO_99 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_SMALL[1:10])}))?|{'|'.join(_SMALL)})\b"
_TO_999 = rf"{_TO_99}(?: hundred\b(?: (?:and )?{_TO_99})?)?"
_SPELLED = re.compile(
    rf"\b(?P<minus>minus )?(?P<count>(?:{_TO_999} (?:thousand|[mb]illion),? (?:and )?){{0,3}}{_TO_999})"
    rf"(?:{_PART})?"
)


def parse_number(text: str) -> Fraction | None:
    """The value of one match of `NUMBER`; None for a zero denominator or an absurd length."""
    if len(text) > 200:
        return None
    if text.isdecimal():
        return Fraction(int(text))
    digits = text.removeprefix("-").removeprefix("negative ")
    factor = Fraction(1 if digits == text else -1)
    if exponent := re.search(_EXPONENT, digits):
        factor *= Fraction(10) ** int(exponent[exponent.lastindex or 0])
        digits = digits[: exponent.start()]
    while (scale := digits.rpartition(" ")[2]) in _SCALES:
        factor *= _SCALES[scale]
        digits = digits.removesuffix(f" {scale}")
    top, slash, bottom = digits.replace(",", "").replace("and", "").partition("/")
    if not slash:
        return factor * Fraction(top)
    *whole, numerator = map(int, top.split())
    if int(bottom) == 0 or (whole and not 0 < numerator < int(bottom)):
        return None
    return factor * (sum(whole) + Fraction(numerator, int(bottom)))


def first_number(text: str) -> re.Match[str] | None:
    """The number with which a marked answer starts."""
    clause = _in_digits(ASIDE.split(text, maxsplit=1)[0].rpartition("=")[2])
    numbers = numbers_in(clause)
    if not numbers or (len(numbers) > 1 and joined(numbers[0], numbers[1])):
        return None
    return numbers[0] if stands_alone(numbers[0]) else None


def last_number(text: str) -> re.Match[str] | None:
    first_line, _, rest = text.partition("\n")
    # A model trained on bare answers gives one, and may then run on to other problems.
    if "?" in rest and (bare := _NUMBER.fullmatch(first_line.removesuffix(" "))):
        return bare
    numbers = numbers_in(_in_digits(text))
    if not numbers or (len(numbers) > 1 and joined(numbers[-2], numbers[-1])):
        return None
    return numbers[-1] if stands_alone(numbers[-1]) else None


def numbers_in(text: str) -> list[re.Match[str]]:
    # The exponent in "12 cm^2" belongs to the unit.
    return [
        match
        for match in _NUMBER.finditer(text)
        if not re.search(r"[a-z]\^\{?\Z", text[max(0, match.start() - 3) : match.start()])
    ]


def joined(left: re.Match[str], right: re.Match[str]) -> bool:
    between = left.string[left.end() : right.start()]
    # Working that ends in a result, then the result again on its own line, is one answer.
    restated = left[0] == right[0] and ("\n" in between or ". " in between)
    if re.fullmatch(r" ?[a-z]+,? (?:and )?", between):
        units = *read_unit(between)[:1], *read_unit(right.string[right.end() :])[:1]
        if units in COMPOUNDS:
            return True
    return not restated and JOINT.fullmatch(between) is not None


def stands_alone(number: re.Match[str]) -> bool:
    """False if what stands beside the number changes its meaning, as in `√12`, `12x` or `not 12`."""
    before = number.string[max(0, number.start() - 20) : number.start()]
    if _ALTERS_NEXT.search(before) or (number[0].startswith("-") and _SUBTRACTS.search(before)):
        return False
    return not continues(number.string[number.end() : number.end() + 40])


def continues(after: str) -> bool:
    """Whether the text after a number goes on with a formula. In 5m the letter is a unit, but not in 5m+1."""
    if _LETTERS.match(after):
        is_unit = read_unit(after) and not re.match(r"[jnvw]\b", after)
        return not is_unit or _GOES_ON.match(after) is not None
    return _ALTERS_LAST.match(after) is not None


def _in_digits(text: str) -> str:
    """Number words count only where there are no digits, since prose uses them for much besides answers."""
    return text if re.search(r"\d", text) else _SPELLED.sub(_digits, text)


def _digits(spelled: re.Match[str]) -> str:
    words, part = re.findall(r"\w+", spelled["count"]), spelled[3]
    if words == ["one"] and not part and not _is_a_count(spelled):
        return spelled[0]
    total = group = 0
    for word in words:
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group += _VALUES.get(word, 0)
    return f"{'-' if spelled['minus'] else ''}{total + group}{f'/{_DENOMINATORS[part]}' if part else ''}"


def _is_a_count(one: re.Match[str]) -> bool:
    """Not so in "which one?" or "one of these"."""
    before, after = one.string[: one.start()], one.string[one.end() :]
    is_stated = re.search(r"(?:^|\b(?:is|has|was|only|negative|or|and) |[:,] )\Z", before)
    return bool(is_stated and re.match(r"(?: (?!of\b)[a-z]+)?(?:[.!,]|$)| (?:or|and|to) ", after))
