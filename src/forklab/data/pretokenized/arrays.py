"""The documents in the user's token arrays. The store holds only where each starts and stops."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from forklab.data.pretokenized.formats import TokenFile, open_token_file
from forklab.data.token_rows import TokenRows, file_stamp
from forklab.errors import InputError
from forklab.randomness import stream
from forklab.store.atomic import read_json, write_json
from forklab.store.store import Store
from forklab.text.render import Segment

# A longer document is cut, so that an array with no separators is still shuffled.
LONGEST_DOCUMENT = 16_384
_TOKENS_AT_ONCE = 1 << 22
_ARRAYS, _DOCUMENTS = "arrays.json", "documents.bin"


def note_places(paths: Sequence[Path], store: Store) -> dict[str, str]:
    """The files' digests, by path. No node holds a path, so the store remembers where the bytes were seen."""
    files = {}
    for path in paths:
        stamp = file_stamp(path)
        files[str(path)] = digest = store.digest(path)
        places = store.recall(("places", digest)) or {}
        store.remember(("places", digest), places | {str(path): stamp})
    return files


def index_arrays(files: Mapping[str, str], settings: Any, tokenizer: Any, store: Store, out: Path) -> None:
    """Checks every id, and writes the index that `ArrayRows` reads. `settings` are the source's."""
    end, vocabulary = tokenizer.eos_token_id, len(tokenizer)
    start = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if (settings.separator or 0) >= vocabulary:
        raise InputError(f"the `separator` is outside the vocabulary of {vocabulary:,} tokens.")
    enders = {start, end, settings.separator} - {None}
    # Some tokenizers pad with their unknown token, which also stands inside text.
    padding = {tokenizer.pad_token_id} - {tokenizer.unk_token_id, None} - enders
    arrays, left = [], None if settings.picks_rows() else settings.limit
    note_places([Path(path) for path in files], store)
    with (out / _DOCUMENTS).open("wb") as index:
        for path in (path for path in files if not path.endswith(".idx")):
            file = open_token_file(Path(path), settings.dtype)
            _check_dtype(file, vocabulary)
            spans = _documents(file, vocabulary, list(enders), list(padding))[:left]
            index.write(spans.astype("<i8").tobytes())
            arrays.append([files[path], file.dtype.str, file.offset, len(spans)])
            if left is not None and not (left := left - len(spans)):
                break
    if not any(documents for *_, documents in arrays):
        raise InputError(f"{next(iter(files))} holds no documents. Is it empty?")
    if settings.picks_rows():
        _keep_sample(arrays, settings.limit, out / _DOCUMENTS)
    write_json(out / _ARRAYS, {"start": start, "arrays": arrays})


def _keep_sample(arrays: list[list[Any]], limit: int, index: Path) -> None:
    """Cuts the index, and each array's count of documents, down to `limit` documents from all over."""
    ends = np.cumsum([documents for *_, documents in arrays])
    kept = np.sort(stream("lots").permutation(int(ends[-1]))[:limit])
    index.write_bytes(np.memmap(index, "<i8", "r").reshape(-1, 2)[kept].tobytes())
    for array, documents in zip(
        arrays, np.diff(np.searchsorted(kept, ends), prepend=0).tolist(), strict=True
    ):
        array[-1] = documents


def _check_dtype(file: TokenFile, vocabulary: int) -> None:
    if np.iinfo(file.dtype).max < vocabulary - 1:
        raise InputError(
            f"{file.path} is read as {file.dtype.name}, which cannot hold the ids of a vocabulary of "
            f"{vocabulary:,} tokens. Check `dtype`, and that base.tokenizer is the one that wrote it."
        )
    if file.described or file.dtype.itemsize == 8 or file.count % 2:
        return
    # Read as too narrow a type, every id is followed by a zero, and all of those are in the vocabulary.
    wider = file.read(0, min(file.count, _TOKENS_AT_ONCE)).view(f"<u{2 * file.dtype.itemsize}")
    if np.count_nonzero(wider) >= 8 and wider.max() < vocabulary:
        raise InputError(
            f"{file.path} does not hold {file.dtype.name}: read so, every second id is 0 or nearly so. "
            f"Try `dtype: {wider.dtype.name}`."
        )


def _documents(file: TokenFile, vocabulary: int, enders: list[int], padding: list[int]) -> np.ndarray:
    """The start and stop of each run of text, with the token that ends it."""
    stated, starts, stops = np.append(file.stated_starts(), file.count), [], []
    for first in range(0, file.count, _TOKENS_AT_ONCE):
        # One more token is read at each side, since its neighbours decide where a token stands.
        low, last = max(first - 1, 0), min(first + _TOKENS_AT_ONCE, file.count)
        ids = file.read(low, min(last + 1, file.count))
        _check_ids(file, ids, low, vocabulary)
        ends_text = np.isin(ids, enders)
        is_text = ~(ends_text | np.isin(ids, padding))
        cuts = stated[slice(*np.searchsorted(stated, [low + 1, low + len(ids)]))] - low
        # These say of each gap between two tokens whether text goes on, or a separator closes it.
        joined, closed = is_text[:-1] & is_text[1:], is_text[:-1] & ends_text[1:]
        joined[cuts - 1] = closed[cuts - 1] = False
        opening = low + np.flatnonzero(is_text & ~np.append(False, joined))
        closing = np.flatnonzero(is_text & ~np.append(joined, False))
        closing = closing[(closing >= first - low) & (closing < last - low)]
        starts.append(opening[(opening >= first) & (opening < last)])
        stops.append(low + closing + 1 + np.append(closed, False)[closing])
    spans = np.stack([np.concatenate([np.empty(0, np.int64), *part]) for part in (starts, stops)], axis=1)
    if len(spans) == 1 and file.count > LONGEST_DOCUMENT:
        logging.getLogger(__name__).warning(
            "%s has no end-of-text token between documents, so it is cut every %d tokens. "
            "Check that base.tokenizer is the one that wrote it, or set `separator`.",
            *(file.path, LONGEST_DOCUMENT),
        )
    return _cut(spans)


def _cut(spans: np.ndarray) -> np.ndarray:
    pieces = -((spans[:, 0] - spans[:, 1]) // LONGEST_DOCUMENT)
    place = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    starts = np.repeat(spans[:, 0], pieces) + place * LONGEST_DOCUMENT
    return np.stack([starts, np.minimum(starts + LONGEST_DOCUMENT, np.repeat(spans[:, 1], pieces))], axis=1)


def _check_ids(file: TokenFile, ids: np.ndarray, first: int, vocabulary: int) -> None:
    if ids.min() < 0 or ids.max() >= vocabulary:
        at = int(np.argmax((ids < 0) | (ids >= vocabulary)))
        raise InputError(
            f"{file.path}: the id {ids[at]} at position {first + at:,} is outside the vocabulary of "
            f"{vocabulary:,} tokens. Check that base.tokenizer is the one that wrote the file"
            + ("." if file.described else f", and that its `dtype` is {file.dtype.name}.")
        )


@dataclass
class _KeyedFile:
    """A file with the bytes that were keyed, wherever they lie."""

    digest: str
    dtype: np.dtype
    offset: int
    store: Store
    path: Path = Path()
    stamp: list[int] | None = None

    def find(self) -> None:
        places = self.store.recall(("places", self.digest)) or {}
        stamps = {path: file_stamp(Path(path)) for path in places}
        for path in sorted(places, key=lambda path: stamps[path] != places[path]):
            if stamps[path] and (
                stamps[path] == places[path] or self.store.digest(Path(path)) == self.digest
            ):
                self.path, self.stamp = Path(path), stamps[path]
                return
        raise InputError(
            f"{next(reversed(places), 'A token array')} changed or was removed after the study was planned. "
            "Restore it, or run the study again to train on what it holds."
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        """A stage reads for hours, so the file is checked at every read."""
        while True:
            try:
                ids = TokenFile(self.path, self.dtype, self.offset, stop).read(start, stop)
            except (OSError, ValueError):
                if file_stamp(self.path) == self.stamp:
                    raise
            if file_stamp(self.path) == self.stamp:
                return ids
            self.find()


class ArrayRows(TokenRows):
    """Each document is read from its array, and given the start token that a tokenized text would have."""

    def __init__(self, folder: Path, store: Store) -> None:
        index = read_json(folder / _ARRAYS)
        self._folder, self._start = folder, index["start"]
        self._files = [
            _KeyedFile(digest, np.dtype(t), offset, store) for digest, t, offset, _ in index["arrays"]
        ]
        self._file_ends = np.cumsum([documents for *_, documents in index["arrays"]])
        self._documents = np.asarray(np.memmap(folder / _DOCUMENTS, "<i8", "r")).reshape(-1, 2)
        for file in self._files:
            file.find()

    def __len__(self) -> int:
        return len(self._documents)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self._documents[:, 1] - self._documents[:, 0]

    @cached_property
    def fields(self) -> list[dict[str, Any]]:
        return []

    def tokens(self, row: int) -> np.ndarray:
        ids = self._file_of(row).read(*map(int, self._documents[row]))
        return np.append(self._start, ids.astype(np.int64))

    def segments(self, row: int) -> list[Segment]:
        tokens = self.tokens(row).tolist()
        return [Segment(tokens, [False] + [True] * (len(tokens) - 1))]

    def texts(self, tokenizer: Any, rows: Iterable[int]) -> Iterator[tuple[str, str]]:
        """The place and text of each of these documents. One that was cut is joined again."""
        before, last = list[int](), None
        for row in rows:
            start, stop = self._documents[row]
            file, ids = self._file_of(row), self.tokens(row)[1:].tolist()
            lead = before if last == (file.digest, start) and len(before) == LONGEST_DOCUMENT else []
            text = tokenizer.decode(lead + ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            yield f"{file.path.name} (token {start:,})", text
            before, last = ids, (file.digest, stop)

    def _file_of(self, row: int) -> _KeyedFile:
        return self._files[int(np.searchsorted(self._file_ends, row, side="right"))]


def tokenized_rows(folder: Path, store: Store) -> TokenRows:
    """The rows of a data node, whether it holds their tokens or only their places."""
    return ArrayRows(folder, store) if (folder / _ARRAYS).exists() else TokenRows(folder)
