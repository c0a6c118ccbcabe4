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

# Long runs of high bytes belong to another alphabet, and the other patterns are broken UTF-8.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|\xe2\x80|[a-z][\xc2\xc3]|\xff(?![a-z-])")


def detect_encoding(sample: bytes, name: str, declared: str | None = None) -> str:
    """The codec for a file that begins with `sample` (up to SAMPLE_BYTES of it)."""
    from charset_normalizer import from_bytes
    from charset_normalizer.utils import identify_sig_or_bom

    if (marked := identify_sig_or_bom(sample)[0]) in ("utf_8", "utf_16", "utf_32"):
        return "utf-8-sig" if marked == "utf_8" else marked
    if declared is not None:
        return _checked(declared, name)
    # Given a free choice, the library takes short GBK for UTF-16, and damaged UTF-8 for Windows-1252.
    text, used = codecs.utf_8_decode(sample, "ignore", len(sample) < SAMPLE_BYTES)
    candidates = []
    if 40 * sample.count(0) > len(sample):
        candidates = ["utf_16_le" if sample[1::2].count(0) > sample[::2].count(0) else "utf_16_be"]
    elif text.isascii() and len(text) < used and not _NOT_WESTERN.search(sample):
        candidates = ["cp1252"]
    # Sound tables can score as messier than garbled text does, so no threshold is set.
    if not (best := candidates and from_bytes(sample, cp_isolation=candidates, threshold=math.inf).best()):
        return "utf-8"  # The reader then names the line of each bad byte.
    logging.getLogger(__name__).warning("%s is not UTF-8, so it is read as %s.", name, best.encoding)
    return best.encoding


def _checked(declared: str, name: str) -> str:
    try:
        b"a\0\0\0".decode(declared, MARK_DAMAGE)
    except (LookupError, ValueError):
        raise InputError(
            f"{name}: '{declared}' is not a text encoding. Use a name like utf-8, utf-16 or windows-1252."
        ) from None
    codec = codecs.lookup(declared).name
    return f"{codec}-le" if codec in ("utf-16", "utf-32") else codec  # Otherwise they would need a BOM.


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
