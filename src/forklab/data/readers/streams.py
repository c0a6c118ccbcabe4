"""Opens a data file whatever its compression and encoding, and reads plain text as lines or paragraphs."""

import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, TextIO

from forklab.data.rows import OnBadRow, Row
from forklab.encoding import is_damaged
from forklab.errors import InputError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

from forklab.encoding import DAMAGE_ADVICE, MARK_DAMAGE, SAMPLE_BYTES, detect_encoding

MAX_ROW_CHARS = 32_000_000

# The first bytes decide, because browsers unpack a download and leave its ending. The names are fsspec's.
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<xz>\xfd7zXZ)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P))"
)
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet workbook or an office document. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with `git lfs pull`",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            if not raw.seekable():
                raise InputError(f"{path} is a pipe, which cannot be read twice. Save it to a file first.")
            if not (packed := _COMPRESSION.match(raw.peek(10))):
                yield raw
                return
            from fsspec.compression import compr

            try:
                with compr[packed.lastgroup](raw, mode="rb") as unpacked:
                    yield unpacked
            except (EOFError, OSError, zlib.error, lzma.LZMAError, ZstdError) as error:
                raise InputError(
                    f"{path} is a damaged or incomplete {packed.lastgroup} file ({error}). Copy it again."
                ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[TextIO]:
    """Bytes that do not decode are marked, so that a reader can name their row (`is_damaged`)."""
    with open_bytes(path) as raw:
        sample = raw.read(SAMPLE_BYTES)
        for magic, kind in _OTHER_KINDS.items():
            if sample.startswith(magic):
                raise InputError(f"{path} is {kind}.")
        codec = detect_encoding(sample, path.name, encoding)
        raw.seek(0)
        with io.TextIOWrapper(raw, codec, MARK_DAMAGE, newline) as text:
            yield text


def lines(stream: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_long(f"{name}:{number}")
        yield line


def too_long(origin: str) -> InputError:
    return InputError(
        f"{origin}: this row is longer than the limit of {MAX_ROW_CHARS:,} characters. "
        "Split it, or check that the file's `format` is right."
    )


def damaged(origin: str) -> InputError:
    return InputError(f"{origin}: this row holds bytes that are not valid text. {DAMAGE_ADVICE}")


# A line with only a tokenizer's end-of-text token, which TinyStories and others put between documents.
_END_MARKER = re.compile(r"^[ \t]*(<\|end_?of_?text\|>|</s>|<eos>|<\|eos\|>)[ \t]*$", re.MULTILINE)


def text_rows(stream: TextIO, name: str, unit: str | None, on_bad_row: OnBadRow) -> Iterator[Row]:
    if unit is None:
        unit = text_unit(stream)
        stream.seek(0)
    for line, text in _pieces(stream, name, unit):
        origin = f"{name}:{line}"
        if is_damaged(text):
            before = next(index for index, part in enumerate(text.split("\n")) if is_damaged(part))
            on_bad_row(damaged(f"{name}:{line + before}"))
        elif "\0" in text:
            on_bad_row(InputError(f"{origin}: this holds a NUL byte. Is it text? If so, set `encoding`."))
        else:
            yield Row({"text": text}, origin)


def text_unit(stream: TextIO) -> str:
    sample = stream.read(1 << 18)
    if _END_MARKER.search(sample):
        return "marked"
    return "paragraphs" if _is_hard_wrapped(sample) else "lines"


def _is_hard_wrapped(sample: str) -> bool:
    """Whether blank lines divide the text, and its other line breaks often fall inside a sentence."""
    lines = [line.strip() for line in sample.strip().split("\n")]
    breaks = [(above, below) for above, below in pairwise(lines) if above and below]
    inside = sum(
        30 <= len(above) <= 130 and above[-1] not in ".?!" and below[0].islower() for above, below in breaks
    )
    return "" in lines and inside > len(breaks) / 3


def _pieces(stream: TextIO, name: str, unit: str) -> Iterator[tuple[int, str]]:
    held: list[str] = []
    start = size = 0
    for number, line in enumerate(lines(stream, name), 1):
        blank, ends = line.isspace(), unit == "marked" and _END_MARKER.match(line)
        if not ends and (not blank or (held and unit in ("document", "marked"))):
            start, size = (start, size + len(line)) if held else (number, len(line))
            if size > MAX_ROW_CHARS:
                raise too_long(f"{name}:{start}")
            held.append(line)
        if held and (ends or unit == "lines" or (blank and unit == "paragraphs")):
            yield start, "".join(held).rstrip()
            held = []
    if held:
        yield start, "".join(held).rstrip()
