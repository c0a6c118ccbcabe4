"""Finds the mathematics in a piece of text, and tidies it for math-verify."""

import re
import unicodedata
from functools import lru_cache

FUNCTIONS = r"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|sec|csc|cot|log|ln|exp|pi)"
SCALES = r"(?:hundred|thousand|million|billion|trillion|dozen|pi|squared|cubed)\b"
SHORT_UNITS = r"(?:[cmk]m|[mk]g|ml|ft|in|yd|mi|lb|oz|hr|sq|cu|mph)"
TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox) ?"

_DELIMITED = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\\\[(.+?)\\\]|\\\(([^\n]+?)\\\)"
    # A dollar sign before a digit opens a price, and closes nothing.
    r"|(?<![\\\d])\$((?:\\.|[^$\\\n])+)\$(?!\d)",
    re.DOTALL,
)
_PROSE = re.compile(
    rf"(?P<markup>(?:{TEXT}|\\begin|\\end|\\operatorname)\{{[^{{}}]*\}}(?:\{{[lcr|]+\}})?|\\[a-zA-Z]+"
    r"|\{(?-i:[A-Z]+)\})"
    rf"|(?<![^\W_])(?!(?:{FUNCTIONS}|and|or)(?![a-z]))"
    r"(?:[^\W\d_]{3,}|is|so|to|of|be|we|it|in|as|at|if|by|an|on|no)(?![^\W\d_])(?:'s)?:?|\n|\.(?= |$)",
    re.IGNORECASE,
)
_MATHEMATICAL = re.compile(r"[\d\\+*/^=<>√π∞]|\w ?- ?\w|\(.*,")
_UNIT = re.compile(
    rf"(?<=[\w)}}])(?:(?: |\\[,; ]|~)*{TEXT}\{{(?![^{{}}]*\b(?:{SCALES}|(?:or|and|[ei]|r|rem\w*)\b))"
    rf"[ ~]?[a-z][^{{}}]*\}}| (?:{SHORT_UNITS}|(?:square )?units))(?:\^\{{?[23]\}}?)?$",
    re.IGNORECASE,
)
_SUPERSCRIPTS = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_SYMBOLS = str.maketrans(
    dict.fromkeys("−–", "-")
    | dict.fromkeys("×·⋅", r"\cdot ")
    | {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup "}
    | {"°": r"^\circ ", "$": None}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\s+", " "),
        (r"(?<!\\)\\[()\[\]]", ""),
        (r"√ ?(?:\(([^()]*)\)|([\d.]+|[a-z]))", r"\\sqrt{\1\2}"),
        (r"(?<![\\a-zA-Z])(?=(?:sin|cos|tan|log|ln|exp|pi)(?![a-zA-Z]))", r"\\"),
        (r"\*\*", "^"),
        (r"(?<![\w.^])(\d+(?:\.\d+)?)[eE]\+?(-?\d{1,3})(?![\w^]|\.\d)", r"\1 \\times 10^{\2}"),
        (r"(?<=\d)\\[,; ](?=\d{3}(?!\d))", ""),
        (r"(?: ?(?:\\q?quad|(?<!\\)\\[,; ]))+ ?", " "),
        # math-verify would add or multiply two numbers that stand side by side.
        (r"(?<![\w^.])(?<!frac )(?<!binom )([\d.]+) +(?=\d+(?![\d/]))", r"\1, "),
        (r"^ +|(?<!\\right)[ .,]+$", ""),
    )
]


def tidy(latex: str) -> str:
    """Without delimiters, spacing or a unit, and with Unicode symbols as LaTeX commands."""
    return split_unit(latex)[0]


@lru_cache(maxsize=256)  # One answer is tidied several times.
def split_unit(latex: str) -> tuple[str, str]:
    """A tidy formula, and the unit that stood at its end."""
    latex = with_carets(latex, "^{{{}}}").replace("\\$", "").translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)
    unit = _UNIT.search(latex)
    return (latex[: unit.start()].strip(), unit[0]) if unit else (latex.strip(), "")


def with_carets(text: str, power: str) -> str:
    """Writes each run of superscripts, as in 10⁻¹⁵, in the format `power`."""
    if text.isascii():
        return text
    return _SUPERSCRIPTS.sub(lambda run: power.format(unicodedata.normalize("NFKC", run[0])), text)


def has_prose(text: str) -> bool:
    return any(not found["markup"] and found[0] not in ".\n" for found in _PROSE.finditer(text))


def formulas(text: str) -> list[tuple[int, int]]:
    """Where each formula starts and ends. Those of a list, as in `$1$, $2$ or $3$`, count as one."""
    places: list[tuple[int, int]] = []
    for start, end in _delimited(text) or bare_formulas(text):
        if places and re.fullmatch(r" ?(?:,|,? ?and|,? ?or) ?", text[places[-1][1] : start]):
            start = places.pop()[0]
        places.append((start, end))
    return places


def until_closing_brace(text: str) -> str | None:
    depth = 1
    for found in re.finditer(r"\\.|[{}]", text):
        depth += (found[0] == "{") - (found[0] == "}")
        if depth == 0:
            return text[: found.start()]
    return None


def _delimited(text: str) -> list[tuple[int, int]]:
    return [
        found.span() for found in _DELIMITED.finditer(text) if "\\" in found[0] or not has_prose(found[0])
    ]


def bare_formulas(text: str) -> list[tuple[int, int]]:
    """The stretches of mathematics between words, whether or not delimiters set them off."""
    edges = [
        0,
        *(at for word in _PROSE.finditer(text) if not word["markup"] for at in word.span()),
        len(text),
    ]
    places = []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        inner = re.fullmatch(r"(?:[ ,:]|and\b|or\b)*(.*?)(?:[ ,(]|\band|\bor)*", text[start:end], re.DOTALL)
        if inner and _MATHEMATICAL.search(inner[1]):
            places.append((start + inner.start(1), start + inner.end(1)))
    return places
