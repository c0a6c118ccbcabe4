"""The numbers and signs in a text, which tell two problems with the same words and digits apart."""

import re

_TOKEN = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)|\d+|[^\W\d_]+|[^\s$,]")
_SPELLINGS = str.maketrans("−–‐×·⋅∗÷⁄∕[]", "---****///()")
# U+0338 is the stroke of ≠, which Unicode's decomposed form sets apart.
_ALWAYS_SIGNS = frozenset("+=^%<≤≥≈±√∑∏∫∞∪∩∈⊂⊆\u0338")
# In prose these are hyphens, bullets, emphasis and quotation marks.
_BETWEEN_OPERANDS = frozenset("-*/>")
_OPERATORS = frozenset("+^-*/")
# What adjoins a text's first or last word belongs to the text only if that word is a number or a variable.
_OPERAND = re.compile(r"\d+[a-z]?\b|[a-z]\b(?! [a-z])")
_START = re.compile(r"(?<![\w.])[-−√(]*\.?$|\d\.$")
_END = re.compile(r"[0-9a-z]*(?:\.\d+|(?:,\d{3})+|[ )]*[-−+*/×÷^] ?\d+| ?%|\)*)")
_WORD = re.compile(r"[0-9a-z]*")


def notation(text: str, first_word: int, last_word: int) -> list[str]:
    """The numbers and signs from one word to another, given by where each starts, with those that adjoin."""
    start = _OPERAND.match(text, first_word) and _START.search(text, max(0, first_word - 4), first_word)
    end = (_END if _OPERAND.match(text, last_word) else _WORD).match(text, last_word)
    assert end
    span = text[start.start() if start else first_word : end.end()].translate(_SPELLINGS)
    tokens = list(_TOKEN.finditer(span))
    words = ["", *(token[0] for token in tokens), ""]
    found = []
    for token, before, word, after in zip(tokens, words, words[1:], words[2:], strict=False):
        if word[0].isdecimal():
            found.append(word.replace(",", ""))
        elif not word.isalpha() and _is_sign(before, word, after, span, token.start()):
            found.append(word)
    return found


def _is_sign(before: str, mark: str, after: str, span: str, at: int) -> bool:
    left, right = span[at - 1 : at], span[at + 1 : at + 2]
    if mark == ".":
        return right.isdecimal() and not left.isalpha() and left != "."
    if mark in "()":  # Only a bracket beside an operator changes a value.
        return (before if mark == "(" else after) in _OPERATORS
    if mark in _BETWEEN_OPERANDS and (_is_operand(after) or (after == "-" and mark != "-")):
        is_negative = mark == "-" and not right.isspace() and not left.isalnum()
        return is_negative or _is_operand(before)
    return mark in _ALWAYS_SIGNS


def _is_operand(token: str) -> bool:
    return (
        token[:1].isdecimal()
        or token in ("(", ")", "{", "}", "\\")
        or (len(token) == 1 and token.isascii() and token.isalpha())
    )


def signs(found: list[str]) -> list[int]:
    """The signs alone, as numbers that can be compared like the hashes of words."""
    return [ord(token) for token in found if not token[0].isdecimal()]
