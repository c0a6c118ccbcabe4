"""Hashes of settings and of files."""

import hashlib
import json
from pathlib import Path
from typing import Any

# Starts the id of something that cannot be pinned yet, such as a Hub model when there is no network.
UNRESOLVED = "unresolved"


def digest_of(value: Any) -> str:
    """The same for equal JSON values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
