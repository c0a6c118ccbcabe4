"""Hashes of settings and of files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

# This prefix marks the id of something that cannot be pinned yet, such as a Hub model when offline.
UNRESOLVED = "unresolved"
KEY = re.compile(r"[a-z]+-[0-9a-f]{24,}")


def digest_of(value: Any) -> str:
    """A hash that is the same for equal JSON values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def node_key(identity: dict[str, Any]) -> str:
    return f"{identity['kind']}-{digest_of(identity)}"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
