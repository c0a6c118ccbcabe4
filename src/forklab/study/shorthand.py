"""Lets a bare word such as `gcd` stand for `{kind: gcd}`."""

from typing import Any


def expand_kind(value: Any) -> Any:
    return {"kind": value} if isinstance(value, str) else value
