"""Advice for a disk that is full, and for a folder that cannot be written."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forklab.errors import NodeError


def try_writing(folder: Path) -> None:
    """Raises what writing to the folder would. Its permissions do not tell of a read-only or full disk."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", buffering=0) as file:
        file.write(b"?")


def store_advice(error: Exception, root: Path) -> str | None:
    if _is_full(error):
        return f"The disk of {root} is full. Free some (see `forklab store gc`) and run again."
    if _is_refused(error, root):
        return (
            f"The store {root} is read-only{_cause(error)}. Make it writable, "
            "or copy it and name the copy with --store."
        )
    return None


def output_advice(error: Exception, out: Path) -> str | None:
    if _is_full(error):
        return f"The disk of {out} is full. Free some space, or name another folder with --out."
    if _is_refused(error):
        return f"Cannot write to {out}{_cause(error)}. Make it writable, or name another folder with --out."
    return None


def general_advice(error: OSError) -> str | None:
    """For an error of which it is not known what was being read or written."""
    if _is_full(error):
        disk = f"The disk of {error.filename}" if error.filename else "The disk"
        return f"{disk} is full. Free some space, or write to another disk."
    if _is_refused(error):
        return (
            f"Cannot use {error.filename or 'a file'}{_cause(error)}. "
            "Check its permissions and that its disk is writable, or work on a copy elsewhere."
        )
    return None


@contextmanager
def writing_store(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if advice := store_advice(error, root):
            raise NodeError(advice) from None
        raise


@contextmanager
def writing_output(out: Path, comfort: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if advice := output_advice(error, out):
            raise NodeError(f"{advice} {comfort}".strip()) from None
        raise


def _is_full(error: Exception) -> bool:
    return _is_one_of(error, errno.ENOSPC, errno.EDQUOT)


def _is_refused(error: Exception, within: Path | None = None) -> bool:
    if within and str(within) not in str(error):
        # An error that names no file is put down to the folder only if a disk is read-only.
        return not getattr(error, "filename", None) and _is_one_of(error, errno.EROFS)
    return _is_one_of(error, errno.EROFS, errno.EACCES, errno.EPERM)


def _is_one_of(error: Exception, *numbers: int) -> bool:
    # safetensors raises errors of its own, which have the system's text but not its number.
    texts = (os.strerror(number).lower() for number in numbers)
    return getattr(error, "errno", None) in numbers or any(text in str(error).lower() for text in texts)


def _cause(error: Exception) -> str:
    return f" ({cause})" if (cause := getattr(error, "strerror", None)) else ""
