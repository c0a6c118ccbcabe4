"""Hiding the secrets in a command: values whose names say so, credentials in addresses, and known tokens."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus

from forklab.errors import NodeError

HIDDEN = "REDACTED"
SECRET_VARIABLE = "FORKLAB_SECRET_"
_FROM_VARIABLE = "from the variable"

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
_LIKE_A_KEY = re.compile(r"[^\s/]\S{7,}")  # A variable such as `PWD` or `USE_AUTH` holds a path or a switch.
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
    return output_redactor(words)(output)


def output_redactor(words: Sequence[str]) -> Callable[[str], str]:
    secrets = secrets_in([list(words)], os.environ)
    return lambda output: redact(hide_secrets(output, secrets))


def secrets_in(settings: Iterable[Any], environment: Mapping[str, str] | None = None) -> frozenset[str]:
    """The secrets in settings as JSON holds them, and in the variables whose names say so."""
    found = {secret.strip("\"'") for value in settings for secret in _secrets(value)}
    # A server may echo a query in parts, and encoded in another way than it was written.
    pairs = [pair for secret in found for pair in parse_qsl(secret)]
    found |= {text for name, value in pairs for text in (value, quote(value, safe=""), quote_plus(value))}
    found |= {f"{name}={value}" for name, value in pairs}
    found |= {secret.rpartition(mark)[2] for secret in found for mark in ": "}
    variables = (environment or {}).items()
    found |= {value for name, value in variables if _is_secret(name) and _LIKE_A_KEY.fullmatch(value)}
    return frozenset(secret for secret in found if len(secret) >= _SHORTEST_SOUGHT)


def hide_secrets(text: str, secrets: Iterable[str], mark: str = HIDDEN) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, mark)
    return text


def move_secrets(value: Any, environment: MutableMapping[str, str]) -> Any:
    """A JSON value in which each text with a secret is replaced by the name of a variable that holds it."""

    def move(part: Any, shown: Any) -> Any:
        if part == shown:
            return part
        if isinstance(part, dict):
            return {key: move(item, shown[key]) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [*map(move, part, shown)]
        name = SECRET_VARIABLE + hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16].upper()
        environment[name] = json.dumps(part)
        return {_FROM_VARIABLE: name}

    return move(value, redact_value(value))


def restore_secrets(value: Any, environment: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [restore_secrets(item, environment) for item in value]
    if not isinstance(value, dict):
        return value
    if (name := value.get(_FROM_VARIABLE)) is None:
        return {key: restore_secrets(item, environment) for key, item in value.items()}
    if name not in environment:
        raise NodeError(
            f"A secret of the study is passed to its jobs in the variable {name}, which this job did not "
            "get. Have the cluster export the environment, or give the program its secret in another way."
        )
    return json.loads(environment[name])


def _secrets(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value[start:end] for start, end in _spans(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from [item] if isinstance(item, str) and _is_secret(str(key)) else _secrets(item)
    elif isinstance(value, list | tuple):
        words = [item for item in value if isinstance(item, str)]
        for word, spans in zip(words, _word_spans(words), strict=True):
            yield from (word[start:end] for start, end in spans)
        for item in (item for item in value if not isinstance(item, str)):
            yield from _secrets(item)


@lru_cache(maxsize=4096)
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
