"""Writing into the output folder: safe names, whole files, and no leftovers from an earlier run."""

import hashlib
import json
import math
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from forklab.store.atomic import write_bytes

MANIFEST = ".written.json"
_GENERATED_FILE = re.compile(r"(figures|tables)/[a-z0-9_-]+\.[a-z]+")


def write_file(path: Path, content: str | bytes) -> None:
    # A completion can end in half of a surrogate pair, which UTF-8 cannot hold.
    write_bytes(path, content.encode(errors="replace") if isinstance(content, str) else content)


def file_stem(name: str) -> str:
    """A name that is safe in any file system. Altered names get a digest, so that they stay distinct."""
    stem = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:80]
    return stem if stem == name else f"{stem}-{digest(name)[:6]}".lstrip("-")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def read_manifest(out: Path) -> dict[str, str]:
    """The figures and tables written last time, each with a digest of what it was made from."""
    try:
        files = json.loads((out / MANIFEST).read_bytes())["files"]
        return {name: made_from for name, made_from in files.items() if _GENERATED_FILE.fullmatch(name)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def write_manifest(out: Path, files: dict[str, str]) -> None:
    write_file(out / MANIFEST, json.dumps({"format": 1, "files": files}, indent=1))


def plain(value: Any, finite: bool = False) -> Any:
    """Records as lists and dicts for JSON. With `finite`, NaN and infinity become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if finite and not math.isfinite(value) else value
    if isinstance(value, list | tuple):
        return [plain(entry, finite) for entry in value]
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    elif is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.metadata.get("json", True)}
    if isinstance(value, dict):
        return {str(key): plain(entry, finite) for key, entry in value.items()}
    return str(value)
