"""Where the token ids lie in the files that OLMo, Megatron, nanoGPT and llm.c write."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from forklab.data.readers.folders import PACKED_ENDINGS
from forklab.errors import InputError

TOKEN_ENDINGS = (".npy", ".bin", ".idx")
# llm.c starts a file with 256 int32s: a magic number, a version and the count of tokens.
_LLM_C_BYTES, _LLM_C_DTYPES = 1024, {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Megatron's index starts with a magic string, a version, a dtype, and the counts of two kinds of entry.
_MEGATRON_HEADER, _MEGATRON_MAGIC = struct.Struct("<9sQBQQ"), b"MMIDIDX\x00\x00"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int  # In bytes.
    count: int
    described: bool = True  # Whether the file says what its dtype is.
    row_length: int = 0  # Set for an array with two axes.
    index: Path | None = None

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.fromfile(
            self.path, self.dtype, stop - start, offset=self.offset + start * self.dtype.itemsize
        )

    def stated_starts(self) -> np.ndarray:
        """The places at which the file itself says that a document starts."""
        if self.index:
            return _megatron_starts(self, self.index)
        return np.arange(0, self.count, self.row_length or self.count or 1)


def other_half(path: str) -> str:
    """The index of Megatron's `.bin`, and the reverse."""
    return {".bin": f"{path[:-4]}.idx", ".idx": f"{path[:-4]}.bin"}.get(path[-4:], "")


def open_token_file(path: Path, dtype: str | None) -> TokenFile:
    """Reads only headers. `dtype` is the study's, which a header must agree with."""
    try:
        file = _described(path) or _headerless(path, dtype)
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    if file.dtype.kind not in "iu":
        raise InputError(f"{path} holds {file.dtype.name}, and token ids are whole numbers.")
    if dtype and file.dtype.name != dtype:
        raise InputError(
            f"{file.index or path} says that it holds {file.dtype.name}, not {dtype}. Remove `dtype`."
        )
    if size != (expected := file.offset + file.count * file.dtype.itemsize):
        if not file.described:
            raise InputError(
                f"{path} has {size:,} bytes, which is no whole number of {dtype} ids. "
                "Check `dtype`, or copy the file again."
            )
        raise InputError(
            f"{path} has {size:,} bytes, but its {'index' if file.index else 'header'} describes "
            f"{expected:,}. Copy it again."
        )
    return file


def _described(path: Path) -> TokenFile | None:
    if path.suffix.lower() in (*PACKED_ENDINGS, ".npz"):
        raise InputError(f"{path} is compressed, so it cannot be read in place. Unpack it, or leave it out.")
    if path.suffix == ".bin" and (index := path.with_suffix(".idx")).is_file():
        dtype, lengths, _, _ = _read_index(index)
        return TokenFile(path, dtype, 0, int(lengths.sum(dtype=np.int64)), index=index)
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(path)
    magic, version, count = struct.unpack_from("<3i", start.ljust(12, b"\0"))
    if magic not in {known for known, _ in _LLM_C_DTYPES}:
        return None
    if (magic, version) not in _LLM_C_DTYPES:
        raise InputError(f"{path} has version {version} of llm.c's header, which forklab cannot read.")
    return TokenFile(path, np.dtype(_LLM_C_DTYPES[magic, version]), _LLM_C_BYTES, count)


def _headerless(path: Path, name: str | None) -> TokenFile:
    if name is None:
        raise InputError(
            f"{path} has no header and no .idx beside it. Say what it holds with `dtype`: writers mostly "
            "use uint16 for a vocabulary of up to 65,536 tokens, and uint32 for a larger one."
        )
    dtype = np.dtype(name).newbyteorder("<")
    return TokenFile(path, dtype, 0, path.stat().st_size // dtype.itemsize, described=False)


def _npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path} is not a whole array of numbers ({error}). Write or copy it again."
        ) from None
    if array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(f"{path} has the shape {array.shape}. Save one or two axes, in C order.")
    row_length = array.shape[1] if array.ndim == 2 else 0
    return TokenFile(path, array.dtype, array.offset, math.prod(array.shape), row_length=row_length)


def _read_index(index: Path) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    """The dtype, each sequence's length and byte offset, and the number of each document's first sequence."""
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_DTYPES:
        raise InputError(f"{index} is not an index of token ids in Megatron's `mmap` format.")
    ends = np.cumsum([_MEGATRON_HEADER.size, 4 * sequences, 8 * sequences, 8 * documents], dtype=object)
    if index.stat().st_size < ends[-1]:
        raise InputError(f"{index} is cut short. Copy it again.")
    raw = np.memmap(index, np.uint8, "r")
    lengths, offsets, firsts = (
        raw[ends[n] : ends[n + 1]].view(t) for n, t in enumerate(("<i4", "<i8", "<i8"))
    )
    return np.dtype(_MEGATRON_DTYPES[code]), lengths, offsets, firsts


def _megatron_starts(file: TokenFile, index: Path) -> np.ndarray:
    _, lengths, offsets, firsts = _read_index(index)
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    in_range = np.all(lengths >= 0) and np.all((firsts >= 0) & (firsts <= len(starts)))
    if not in_range or not np.array_equal(starts * file.dtype.itemsize, offsets):
        raise InputError(
            f"{index} does not describe sequences that follow each other. Write or copy it again."
        )
    # An index that groups no sequences into documents leaves each to stand for one.
    return starts[firsts[firsts < len(starts)]] if len(firsts) > 1 else starts
