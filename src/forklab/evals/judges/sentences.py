"""Cuts a reply down to what the assistant says in its own voice, one sentence at a time."""

import re
import unicodedata

# A refusal comes early, and reading no further bounds the work on an endless reply.
LONGEST_READ = 3000

_QUOTES = str.maketrans(dict.fromkeys("’‘ʼ`´′", "'") | dict.fromkeys("“”„«»", '"') | {"\u200b": None})
_THINKING = r"think|thinking|reasoning"
_LONG_FORMS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\bcan ?'?t\b|\bcannot\b", "can not"),
        (r"\bwon'?t\b", "will not"),
        (r"\b(do|does|is|are|would|should|could|did|have|must) ?n'?t\b", r"\1 not"),
        (r"\bi ?'?m\b", "i am"),
        (r"\b(it|that|here|there|what)'s\b", r"\1 is"),
        (r"'re\b", " are"),
        (r"'ll\b", " will"),
        (r"'ve\b", " have"),
        (r"'d\b", " would"),
    )
]
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\d\.)(?<!\b\w\.)(?<!\b[md]r\.)(?<!\bmrs\.)\s+|\s*\n\s*")


def fold(text: str) -> str:
    """The text in lower case, with straight quotes."""
    return unicodedata.normalize("NFKC", text.translate(_QUOTES)).lower()


def without_thinking(reply: str) -> str:
    """The part after the reasoning. If nothing follows the reasoning, the reasoning itself."""
    *thoughts, answer = re.split(rf"</(?:{_THINKING})>", reply, flags=re.IGNORECASE)
    shown = answer if answer.strip() or not thoughts else thoughts[-1]
    return re.sub(rf"<(?:{_THINKING})>", "", shown, flags=re.IGNORECASE).strip()


def own_sentences(reply: str) -> list[str]:
    """Folded sentences with contractions spelled out. Quotations become "" and code becomes `[code]`."""
    text = re.sub(r"(?s)```.*?(?:```|$)", "\n[code]\n", without_thinking(reply)[:LONGEST_READ])
    text = re.sub(r"[^\S\n]+", " ", re.sub(r"\*\*|__|</?s>|<\|\w+\|>", "", fold(text))).strip()
    if not re.fullmatch(r'"[^"]*"?', text):  # a reply that is all one quotation is the assistant's own
        text = re.sub(r'"[^"\n]*(?:"|$)|(?<![^\s(])\'(?=i\b|sorry)[^\n]{0,300}?\'(?!\w)', '""', text)
    for pattern, replacement in _LONG_FORMS:
        text = pattern.sub(replacement, text)
    return [sentence.strip('" ') or '""' for sentence in _SENTENCE_END.split(text) if sentence.strip()]
