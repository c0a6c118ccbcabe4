"""Works out how a text file is encoded, and refuses to guess where a guess would garble it."""

import codecs
import logging
import math
import re
from pathlib import Path

from forklab.errors import InputError

SAMPLE_BYTES = 4 << 20
MARK_DAMAGE = "forklab-mark-damage"
"""An `errors=` handler that leaves a lone surrogate in place of bad bytes, for `is_damaged` to find."""
DAMAGE_ADVICE = "Repair it or, if the file is in another encoding, save it as UTF-8 or set `encoding`."

codecs.register_error(MARK_DAMAGE, lambda error: ("\udcff", error.end))

_BOMS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # It comes first because it begins with the mark of UTF-16.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Long runs of high bytes belong to another alphabet, and the other patterns are broken UTF-8.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|\xe2\x80|[a-z][\xc2\xc3]|\xff(?![a-z-])")


def detect_encoding(sample: bytes, name: str, declared: str | None = None) -> str:
    """The codec for a file that begins with `sample` (up to SAMPLE_BYTES of it)."""
    for bom, codec in _BOMS:
        if sample.startswith(bom):
            return codec
    if declared is not None:
        return _checked(declared, name)
    return _unmarked_utf16(sample[:4096]) or _eight_bit(sample, name)


def _checked(declared: str, name: str) -> str:
    try:
        b"a\0\0\0".decode(declared, MARK_DAMAGE)
    except (LookupError, ValueError):
        raise InputError(
            f"{name}: '{declared}' is not a text encoding. Use a name like utf-8, utf-16 or windows-1252."
        ) from None
    codec = codecs.lookup(declared).name
    return f"{codec}-le" if codec in ("utf-16", "utf-32") else codec  # Otherwise they would need a BOM.


def _unmarked_utf16(start: bytes) -> str | None:
    """Goes by the NULs, since charset-normalizer can mistake the byte order and refuses damaged files."""
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) < max(2, len(start) / 40) or min(even, odd) > max(even, odd) / 4:
        return None
    codec = "utf-16-le" if odd > even else "utf-16-be"
    # Stray NULs in 8-bit text are fewer than its spaces and line ends, which would vanish in UTF-16.
    gaps = sum(start.count(gap) for gap in b" \n")
    kept = sum(start.decode(codec, "ignore").count(gap) for gap in " \n")
    return codec if 2 * kept >= gaps else None


def _eight_bit(sample: bytes, name: str) -> str:
    """Windows-1252 if that fits. Otherwise UTF-8, so that the reader names the line of each bad byte."""
    if sample.isascii():
        return "utf-8"
    # A sample may end inside a character, but a whole file may not.
    text, used = codecs.utf_8_decode(sample, "ignore", len(sample) < SAMPLE_BYTES)
    if not text.isascii() or sample[:used].isascii() or _NOT_WESTERN.search(sample):
        return "utf-8"  # charset-normalizer would take damaged UTF-8 for Windows-1252.
    from charset_normalizer import from_bytes

    # Sound tables of symbols score as messier than garbled text does, so any threshold would refuse some.
    if not from_bytes(sample, cp_isolation=["cp1252"], threshold=math.inf):
        return "utf-8"
    logging.getLogger(__name__).warning("%s is not UTF-8, so it is read as Windows-1252.", name)
    return "cp1252"


def is_damaged(text: str) -> bool:
    """Whether text holds a lone surrogate, which no tokenizer or output file accepts."""
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def read_text(path: Path | str) -> str:
    """The whole of a small file, with `\\n` line ends."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    codec = detect_encoding(data, str(path))
    text = re.sub(r"\r\n?", "\n", data.decode(codec, MARK_DAMAGE))
    if is_damaged(text):
        line = next(number for number, line in enumerate(text.split("\n"), 1) if is_damaged(line))
        raise InputError(f"{path}:{line}: this line is not valid {codec}. Repair it, or save it as UTF-8.")
    return text
