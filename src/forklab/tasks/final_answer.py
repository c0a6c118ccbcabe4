"""Finds the one place in a completion that counts as its answer.

A checker that accepts the right answer anywhere rewards a list of guesses, so the place is chosen
without looking at the right answer.
"""

import re
import unicodedata
from dataclasses import dataclass
from itertools import islice

from forklab.tasks.latex import TEXT, bare_formulas, formulas, has_prose, until_closing_brace, with_carets
from forklab.tasks.reasoning import after_reasoning

# Only this much is parsed, which bounds the work on a hostile completion.
LONGEST_SPAN = 1500

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–‐‑﹣－", "-")
    | dict.fromkeys("⁄∕", "/")
    | dict.fromkeys("×·⋅", "*")
    # NFKC would turn 1½ into 11/2.
    | {part: " " + unicodedata.normalize("NFKC", part).replace("⁄", "/") for part in "¼½¾⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?=\\[cdt]?frac)", " "),
        (r"\\[cdt]?frac ?\{ ?(-?\d+) ?\} ?\{ ?(-?\d+) ?\}", r"\1/\2"),
        (r"\\[cdt]?frac ?(?:(\d)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\1\2/\3\4"),
        (r"\\[cdt]?frac ?\{([^{}]{1,99})\} ?\{([^{}]{1,99})\}", r"((\1)/(\2))"),
        (rf"{TEXT}\{{([^{{}}]{{0,99}})\}}", r"\1"),
        (r" ?\{, ?\}|,\\! ?|(?<=\d)\\[,; ](?=\d{3}(?!\d))", ","),
        (r"\^ ?(?:\\circ\b|\{\\circ\})|\\degree\b", "°"),
        (r"\\q?quad|\\displaystyle", " "),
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
_BOLD = re.compile(r"(?<![\w)*])\*\*(?=\S)([^*\n]+)(?<=\S)\*\*(?![\w(*])")
_BOX = r"\\(?:boxed|fbox) ?\{"
_NEXT_QUESTION = re.compile(r"\n ?(?:question|problem|q|user|human) ?\d{0,3}:", re.IGNORECASE)
_MARKER = re.compile(
    rf"(?P<box>{_BOX})|(?P<tag><answer>)|(?<!#)####(?= ?[^\sa-z#])(?! ?\d\. [a-z])"
    r"|\banswer(?: is:?| ?:)(?!\w)|\banswer ?:",
    re.IGNORECASE,
)
_VALUE_FOLLOWS = re.compile(r"[\s*]*(?:\w+ly )?(?:[-+±(\[$\\<>=]|\.?\d|[a-z] ?=)", re.IGNORECASE)
_REMARK = re.compile(
    r"\banswer is (?:\w+ly |indeed |therefore )?"
    r"(?:correct|reasonable|consistent|valid|verified|confirmed|accurate|helpful|plausible)\b(?! ?:| to\b)"
    r"|\bthis answer is\b[^.\n\d$\\<>=]*(?=[.\n]|$)",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(r"\b(?:let me|let's|restat\w+|recall|understand)\b", re.IGNORECASE)
# What stands between two boxes of one list.
_LIST_JOINT = re.compile(
    r"(?:[\s,;$]|\\[()\[\], ]|\\q?quad)*"
    r"|(?!.*\b(?:so|then|thus|hence|therefore|is|gives?)\b)[^.\n]{0,30}\b(?:and|or)\b[^.\n]{0,30}"
)
_SENTENCE_END = re.compile(
    r"(?<!\\right)\.(?=\s|$)|\n|,? (?:because|since|which|where|when|as|so)\b| \((?=[a-z]{3})"
)


@dataclass(frozen=True, slots=True)
class AnswerSpan:
    text: str
    marked: bool
    """True if the completion pointed at it, so that the answer comes first in it and not last."""
    boxes: tuple[str, ...] = ()
    """The contents of its boxes or its tag, if those say where it ends."""
    after: str = ""
    """The start of what follows the last box, which may be its unit."""


def plain_maths(text: str) -> str:
    """Rewrites Unicode, LaTeX and Markdown notation in ASCII, and drops currency signs."""
    text = unicodedata.normalize("NFKC", with_carets(text, "^{}").translate(_SYMBOLS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def moves_on(completion: str) -> bool:
    """Whether it starts on a question of its own, which is how a base model ends an answer."""
    text = plain_maths(completion)
    return _before_next_question(text) != text


def final_span(completion: str) -> AnswerSpan:
    """What follows the last `Answer:`, `answer is`, `####`, `\\boxed` or `<answer>`; else the end."""
    return _span(_before_next_question(plain_maths(_after_thinking(completion))))


def written_span(completion: str) -> AnswerSpan:
    """The same place as `final_span`, with its LaTeX as it was written."""
    return _span(_before_next_question(_BOLD.sub(r"\1", _after_thinking(completion)).strip()))


def final_formula(span: AnswerSpan) -> tuple[int, int] | None:
    """Where the formula that is the answer stands in a written span."""
    text = span.text
    if span.boxes:
        return 0, len(text)
    place = _first_formula(text) if span.marked else _last_formula(text)
    return None if place is None or text.endswith(" not ", 0, place[0]) else place


def _first_formula(text: str) -> tuple[int, int] | None:
    places = formulas(text)
    words = text
    for start, end in places:
        words = words[:start] + "_" * (end - start) + words[end:]
    if words[:1].isdigit():
        return next(iter(bare_formulas(text)), None)
    # A line that ends in a colon or in "is" leads to the formula on the next one.
    words = re.sub(r"(?::|\bis)\s+", lambda lead: "_" * len(lead[0]), words)
    limit = len(_SENTENCE_END.split(words, maxsplit=1)[0])
    places = [place for place in places if place[0] < limit]
    # In "the value of $x$ is $2y$", the first formula is what was asked for.
    results = [place for place in places if not re.match(r" (?:is|are|equals)\b", text[place[1] :])]
    return next(iter(results or places), None)


def _last_formula(text: str) -> tuple[int, int] | None:
    places = formulas(text)
    if places and re.search(r"(?<![\w^])\d", text[places[-1][1] :]):
        places = bare_formulas(text)
    return places[-1] if places else None


def without_remarks(completion: str) -> str:
    """Drops the likes of "this answer is correct", which look like a mark and point at nothing."""
    return _REMARK.sub("", completion)


def bold_parts(completion: str) -> list[str]:
    return _BOLD.findall(_after_thinking(completion))


def _after_thinking(completion: str) -> str:
    text = after_reasoning(completion)
    return re.sub(r"\\boxed (\w+)(?=\.?\$)", r"\\boxed{\1}", text)  # as in $\boxed 9$


def _before_next_question(text: str) -> str:
    """A base model goes on to invent the next question, and answers that too."""
    headings = [found.start() for found in islice(_NEXT_QUESTION.finditer(text), 2)]
    if headings and _restates(text[: headings[0]], text[headings[0] :]):
        del headings[0]
    return text[: headings[0]] if headings else text


def _restates(before: str, rest: str) -> bool:
    """Whether a heading repeats the question that was asked, since no answer has come before it."""
    if _MARKER.search(before):
        return False
    if re.search(r"\brestat", before.strip().rpartition("\n")[2], re.IGNORECASE):
        return True
    if re.search(r"[\d<>=]", re.sub(r"(?im)\bstep \d|^\d[.)] (?=[a-z])", "", before)):
        return False
    # One word may be a bare answer, but a sentence that a box follows is an opening.
    return bool(_PREAMBLE.search(before) or (re.search(r"\S \S|[!:]", before) and re.search(_BOX, rest)))


def _span(text: str) -> AnswerSpan:
    markers = list(_MARKER.finditer(text))
    if not markers:
        return AnswerSpan(
            text if len(text) <= LONGEST_SPAN else text[-LONGEST_SPAN:].partition(" ")[2], False
        )
    # Words after a box or a tag take its place only if they go straight on to another value.
    enclosed = any(marker.lastgroup for marker in markers)
    while enclosed and not (markers[-1].lastgroup or _VALUE_FOLLOWS.match(text, markers[-1].end())):
        markers.pop()
    last = markers[-1]
    if last["box"]:
        contents = _listed_boxes(text, [marker for marker in markers if marker["box"]])
        boxed = text[last.end() : last.end() + LONGEST_SPAN]
        after = boxed.removeprefix(f"{until_closing_brace(boxed)}}}")[:40].partition("\n")[0]
        return AnswerSpan(", ".join(contents), True, contents, after if contents else "")
    rest, closed, _ = text[last.end() : last.end() + LONGEST_SPAN].partition("</answer>")
    rest = rest.strip()
    return AnswerSpan(rest, True, (rest,) if closed and not has_prose(rest) and "\n" not in rest else ())


def _listed_boxes(text: str, boxes: list[re.Match[str]]) -> tuple[str, ...]:
    """The contents of the last box, and of those that form a list with it."""
    contents: list[str] = []
    following = None
    for box in reversed(boxes[-50:]):
        content = until_closing_brace(text[box.end() : box.end() + LONGEST_SPAN])
        if content is None:
            break  # cut off inside the box, perhaps in the middle of a number
        end = box.end() + len(content) + 1
        if following is not None and (end > following or not _LIST_JOINT.fullmatch(text[end:following])):
            break
        contents.insert(0, content.strip())
        following = box.start()
    return tuple(dict.fromkeys(contents))
