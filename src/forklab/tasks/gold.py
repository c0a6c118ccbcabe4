"""Reads the answer column of a row, which may hold a whole worked solution."""

import re

from forklab.tasks.final_answer import written_span
from forklab.tasks.latex import FUNCTIONS, TEXT, has_prose, tidy

# Its order may be what was asked for, as when numbers are to be sorted.
_BARE_LIST = r"\[?-?[\d.]+(?:[,;]? -?[\d.]+|[,;]-?[\d.]+){2,}\]?"
_DATE_TIME_OR_RANGE = r"\d+(?:[-–:/. ]\d+)+(?: ?[ap]\.?m\.?)?"
_MARK_WORDS = re.compile(r"\b(?:boxed|fbox|the|final|answer|is)\b", re.IGNORECASE)
_NOTATION = re.compile(
    rf"\\[a-zA-Z{{]|[+*/^=<>√π±≤≥≠∞²³]|\d!|\d[a-z]{{1,2}}\b(?<!st|nd|rd|th)"
    rf"|\b{FUNCTIONS}[ (]|\b[a-z]\([a-z\d]\)"
    r"|(?:^|[\d)]|\b[a-z]) ?- ?(?:[\d(]|[a-z]\b)|(?:[\d)]|\b[a-z]) ?(?:[,;]|and|or) ?(?:[-\d(]|[a-z]\))"
)


def split_solution(text: str) -> tuple[str, str]:
    """The working, which may be empty, and the answer."""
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
    """Whether it is mathematics. Words and dates are not: as a product, "on" would equal "no"."""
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
