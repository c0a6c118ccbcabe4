"""Users' regular expressions, with a bound on time. `re` has none, and can backtrack for years."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import regex

# `regex` counts the process's CPU time, so a busy machine gives the same verdicts as an idle one.
CPU_SECONDS = 1.0

_ESCAPE_OR_LITERAL_BRACE = re.compile(r"\\N\{|\\.|\{(?!\d*,?\d*\})", re.DOTALL)
_JSONSCHEMA_MODULES = ("jsonschema._keywords", "jsonschema._legacy_keywords", "jsonschema._utils")


def search(pattern: str, text: str, ignore_case: bool = False) -> bool:
    """Whether the pattern matches anywhere. Raises TimeoutError."""
    try:
        return _compiled(pattern, ignore_case).search(text, timeout=CPU_SECONDS) is not None
    except TimeoutError:
        raise TimeoutError(pattern) from None


@lru_cache(maxsize=1024)
def _compiled(pattern: str, ignore_case: bool) -> Any:
    # `regex` would read a literal such as x{e} as a request for approximate matching.
    pattern = _ESCAPE_OR_LITERAL_BRACE.sub(lambda found: r"\{" if found[0] == "{" else found[0], pattern)
    return regex.compile(pattern, regex.VERSION0 | (regex.IGNORECASE if ignore_case else 0))


@contextmanager
def bounding_jsonschema() -> Iterator[None]:
    """Makes jsonschema match with `search`.

    It has no setting for that. Replacing its `pattern` keyword would miss the three keywords that match
    names of properties, and any part of a schema that states its own `$schema`.
    """
    modules = [vars(import_module(name)) for name in _JSONSCHEMA_MODULES]
    for module in modules:
        module["re"] = SimpleNamespace(search=search)
    try:
        yield
    finally:
        for module in modules:
            module["re"] = re
