"""Finds the one place in a completion that counts as its answer.

A checker that accepts the right answer anywhere rewards a list of guesses, so the place is chosen
without looking at the right answer.
"""

import re
import unicodedata
from dataclasses import dataclass

# Only this much is parsed, which bounds the work on a hostile completion.
LONGEST_SPAN = 1500

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–‐‑﹣－", "-")
    | dict.fromkeys("⁄∕", "/")
    | dict.fromkeys("×·⋅", "*")
    # NFKC would turn 5² into 52 and 1½ into 11/2.
    | {power: "^" + unicodedata.normalize("NFKC", power) for power in "⁰¹²³⁴⁵⁶⁷⁸⁹"}
    | {part: " " + unicodedata.normalize("NFKC", part).replace("⁄", "/") for part in "¼½¾⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac ?\{ ?(-?\d+) ?\} ?\{ ?(-?\d+) ?\}", r"\1/\2"),
        (r"\\[dt]?frac ?(\d)(\d)", r"\1/\2"),
        (r"\\[dt]?frac ?\{([^{}]{1,99})\} ?\{([^{}]{1,99})\}", r"((\1)/(\2))"),
        (r"\\(?:text|textbf|mathrm|mathbf) ?\{([^{}]{0,99})\}", r"\1"),
        (r"\{,\}|,\\!", ","),
        (r"\\(?:times|cdot)", "*"),
        (r"\\div", "÷"),
        (r"\\lt\b", "<"),
        (r"\\gt\b", ">"),
        (r"\\left|\\right|\\[()\[\]!]|\\?[$€£]|`|\\(?=%)", ""),
        (r"(?<![\d)*])\*\*(?!\*)|(?<!\*)\*\*(?! ?[\d(*])", ""),  # bold, but not the power in 2**3
        (r"\\[,; ]|[^\S\n]+", " "),
        (r"  +", " "),
        (r"(^ ?|[:=({#] ?|\bis )- (?=\.?\d)", r"\1-"),  # a spaced minus, where it cannot be a bullet
    )
]
_NEXT_QUESTION = re.compile(r"\n ?(?:question|problem|q|user|human) ?\d{0,3}:", re.IGNORECASE)
_MARKER = re.compile(
    r"(?P<box>\\boxed ?\{)|(?P<tag><answer>)|(?<!#)####(?= ?[^\sa-z#])(?! ?\d\. [a-z])"
    r"|\banswer(?: is:?| ?:)(?!\w)|\banswer ?:",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class AnswerSpan:
    text: str
    marked: bool
    """True if the completion pointed at it, so that the answer comes first in it and not last."""


def plain_maths(text: str) -> str:
    """Rewrites Unicode, LaTeX and Markdown notation in ASCII, and drops currency signs."""
    text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def moves_on(completion: str) -> bool:
    """Whether it starts on a question of its own, which is how a base model ends an answer."""
    return _NEXT_QUESTION.search(plain_maths(completion)) is not None


def final_span(completion: str) -> AnswerSpan:
    """What follows the last `Answer:`, `answer is`, `####`, `\\boxed` or `<answer>`; else the end."""
    text = completion.rpartition("</think>")[2].partition("<think>")[0]
    # A base model goes on to invent the next question, and answers that too.
    text = _NEXT_QUESTION.split(plain_maths(text), maxsplit=1)[0]
    markers = list(_MARKER.finditer(text))
    if not markers:
        return AnswerSpan(
            text if len(text) <= LONGEST_SPAN else text[-LONGEST_SPAN:].partition(" ")[2], False
        )
    last = markers[-1]
    rest = text[last.end() : last.end() + LONGEST_SPAN]
    if last["box"]:
        rest = _until_closing_brace(rest)
    return AnswerSpan(rest.partition("</answer>")[0].strip(), True)


def _until_closing_brace(text: str) -> str:
    depth = 1
    for position, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return text[:position]
    return ""  # cut off inside the box, perhaps in the middle of a number
