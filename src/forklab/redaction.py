"""Hiding the secrets in a command: values whose names say so, credentials in addresses, and known tokens."""

import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "REDACTED"

_SECRET_NAME = re.compile(
    r"(^|_)(\w*(token|secret|password|passwd|passphrase|apikey)|key|pass|pwd|pat|auth|authorization|bearer"
    r"|credentials?|cookie)(_id|_value)?$"
)
# In training, most tokens and many keys are no secrets.
_PLAIN_NAME = re.compile(
    r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|special|first|last|next|per|max|min|image|think"
    r"|text|prompt|input|output|label|answer|response|completion|chosen|rejected|messages?|column|sort|metric"
    r"|forward|backward|single|two|num)_?(token|key|pass)$|token_id$"
)
_VALUE = (
    r"""(?:(?:Bearer|Basic|Token) +)?(?:\\?"[^"]*"|'[^']*'|[^\s"',;&]+(?:[,;&][^\s"',;&=]+(?![^\s"',;&]))*)"""
)
# A name is followed by `=`, by a colon as in JSON or a header, or as a flag by spaces or a list's comma.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(?P<set>[\w.-]+)=|(?P<key>[\w.-]+)\\?["']?: *"""
    r"""|(?P<flag>--?\w[\w.-]*)["']?(?:,\s*|\s+))"""
    rf"""(?=(?!["']?--)(?P<value>{_VALUE}))"""
)
_UNNAMED = [
    re.compile(pattern)
    for pattern in (
        r"://([^\s/?#]+|[^\s/:@]+:(?!\d+/)[^\s@]+)@",
        r"""://[^\s?"']+\?([^\s"']*[^\s"',\]])""",
        r"""(?<![\w-])(?:-u|--user)["']?[=, ]+["']?([^\s:"']+:[^\s"',]+)""",
        r"\bBearer +([\w.~+/=-]{8,})",
        r"(?<![\w-])(hf_(?=[a-z]*[A-Z\d]|[a-z]{16})[A-Za-z\d]{8,}|sk-[\w-]{8,}|gh[pousr]_\w{20,}|github_pat_\w+"
        r"|glpat-[\w-]{16,}|xox[a-z]-[\w-]{10,}|wandb_v1_\w+|A[KS]IA[A-Z\d]{16}|AIza[\w-]{30,})",
    )
]
_SHORTEST_SOUGHT = 4  # A shorter value would match all over a program's output.


def redact(text: str) -> str:
    return _hide(text, _spans(text))


def redact_words(words: Sequence[str]) -> list[str]:
    """Redacts a command that is already split, in which a value may hold spaces and quotes."""
    return [_hide(word, spans) for word, spans in zip(words, _word_spans(words), strict=True)]


def redact_value(value: Any) -> Any:
    """Redacts settings as JSON holds them. A list of strings is taken for a command."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and _is_secret(str(key)) else redact_value(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        shown = redact_words([str(item) for item in value])
        return type(value)(
            word if isinstance(item, str) or word == HIDDEN else redact_value(item)
            for item, word in zip(value, shown, strict=True)
        )
    return redact(value) if isinstance(value, str) else value


def redact_output(output: str, words: Sequence[str]) -> str:
    """Redacts what a command printed, where its secrets may stand without their names."""
    found = zip(words, _word_spans(words), strict=True)
    secrets = {word[start:end].strip("\"'") for word, spans in found for start, end in spans}
    secrets |= {secret.rpartition(mark)[2] for secret in secrets for mark in ": "}
    for secret in sorted(secrets, key=len, reverse=True):
        output = output.replace(secret, HIDDEN) if len(secret) >= _SHORTEST_SOUGHT else output
    return redact(output)


def _is_secret(name: str) -> bool:
    name = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower().strip("_")
    return bool(_SECRET_NAME.search(name)) and not _PLAIN_NAME.search(name)


def _spans(text: str) -> list[tuple[int, int]]:
    spans = [match.span(1) for pattern in _UNNAMED for match in pattern.finditer(text)]
    for match in _NAME.finditer(text):
        if _is_secret(match["set"] or match["key"] or match["flag"]):
            quoted = match["value"][0] in "\"'"
            spans.append((match.start("value") + quoted, match.end("value") - quoted))
    return spans


def _word_spans(words: Sequence[str]) -> list[list[tuple[int, int]]]:
    spans = []
    for before, word in zip(["", *words], words, strict=False):
        flag, (name, _, value) = re.fullmatch(r"--?[\w.-]+", before), word.partition("=")
        is_script = re.fullmatch(r"-[a-z]*c", before)  # As in `sh -c`, where a value ends at a space.
        is_login = before in ("-u", "--user") and ":" in word
        if is_login or (flag and _is_secret(before) and not word.startswith("--")):
            spans.append([(0, len(word))])
        elif value and not is_script and re.fullmatch(r"[\w.+-]+", name) and _is_secret(name):
            spans.append([(len(name) + 1, len(word))])
        else:
            spans.append(_spans(word))
    return spans


def _hide(text: str, spans: list[tuple[int, int]]) -> str:
    shown, position = "", 0
    for start, end in sorted(spans):
        shown += text[position:start] + HIDDEN if start >= position else ""
        position = max(position, end)
    return shown + text[position:]
