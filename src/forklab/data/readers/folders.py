"""Which files of a folder hold its rows, in what order, and which are passed over."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from forklab.data.readers.streams import open_bytes
from forklab.errors import InputError
from forklab.store.atomic import read_json

_MOST_NAMED = 200
_COMPARED_BYTES = 1 << 20


@dataclass
class FolderWalk:
    """Finds the data files below folders, and remembers why each other file was passed over."""

    is_data: Callable[[Path], bool]
    passed_over: dict[Path, str] = field(default_factory=dict)
    places: dict[Path, int] = field(default_factory=dict)  # Of the shards whose order is stated.

    def order(self, file: Path) -> tuple[tuple[int, str], ...]:
        """Sorts by name, except that shards come in their stated order."""
        return (*((0, part) for part in file.parent.parts), (self.places.get(file, 0), file.name))

    def files(self, folder: Path) -> Iterator[Path]:
        if splits := _listed(folder / "dataset_dict.json", "splits"):
            yield from self._one_split(folder, [Path(str(split)).name for split in splits])
        elif (shards := _listed(folder / "state.json", "_data_files")) is not None:
            yield from self._shards(folder, shards)
        else:
            entries = sorted(folder.iterdir())
            has_arrow = any(entry.suffix == ".arrow" for entry in entries)
            for entry in entries:
                if why := self._why_not(entry, has_arrow):
                    self.passed_over[entry] = why
                elif not entry.is_dir():
                    yield entry
                elif not folder.resolve().is_relative_to(entry.resolve()):  # A link back up would never end.
                    yield from self.files(entry)

    def warn(self, folder: Path, read: Collection[Path]) -> None:
        """Names what was passed over below `folder`. `read` are the resolved paths that are read anyway."""
        by_reason: dict[str, list[str]] = {}
        for entry, why in self.passed_over.items():
            if entry.resolve() not in read:
                name = entry.relative_to(folder) if entry.is_relative_to(folder) else entry
                by_reason.setdefault(why, []).append(f"{name}{'/' * entry.is_dir()}")
        for why, names in by_reason.items():
            rest = Counter(Path(name).suffix or "other" for name in names[_MOST_NAMED:])
            shown = [*map(repr, names[:_MOST_NAMED]), *(f"{n:,} more {end} files" for end, n in rest.items())]
            logging.getLogger(__name__).warning("%s: passed over %s (%s).", folder, ", ".join(shown), why)

    def _why_not(self, entry: Path, has_arrow: bool) -> str | None:
        if entry.name.startswith((".", "_", "~$")) or entry.stem.upper() in ("README", "LICENSE"):
            return "hidden, or not data by its name"
        if entry.is_dir():
            return None
        if has_arrow and (entry.name == "dataset_info.json" or entry.match("cache-*.arrow")):
            return "kept by the datasets library for its own use"
        if not self.is_data(entry):
            return "no known ending; to read such a file, name it and give its format"
        return "a compressed copy of a file that is read" if _is_packed_copy(entry) else None

    def _one_split(self, folder: Path, splits: list[str]) -> Iterator[Path]:
        """Splits are never joined, since that would train on test rows."""
        if len(splits) > 1 and "train" not in splits:
            raise InputError(
                f"{folder} holds the splits {', '.join(splits)}. "
                f"Name the folder of one, such as {folder / splits[0]}."
            )
        chosen = "train" if "train" in splits else splits[0]
        why = f"only the split '{chosen}' is read; for another, name its own folder"
        self._pass_over_others(folder, {chosen, "dataset_dict.json"}, why)
        yield from self.files(folder / chosen)

    def _shards(self, folder: Path, entries: list[object]) -> Iterator[Path]:
        state = folder / "state.json"
        names = [Path(str(entry.get("filename"))).name for entry in entries if isinstance(entry, dict)]
        if len(names) < len(entries) or _listed(state, "_indices_data_files"):
            raise InputError(f"{state} is in an old or unknown form. Load the data set and save it again.")
        self._pass_over_others(folder, {*names, state.name, "dataset_info.json"}, "not listed in state.json")
        for place, shard in enumerate((folder / name for name in names), 1):
            if not shard.is_file():
                raise InputError(f"{state} lists {shard.name}, which is missing. Copy the folder again.")
            self.places[shard] = place
            yield shard

    def _pass_over_others(self, folder: Path, known: set[str], why: str) -> None:
        self.passed_over |= {entry: why for entry in sorted(folder.iterdir()) if entry.name not in known}


def _listed(file: Path, key: str) -> list[object] | None:
    """A list in one of the files with which `save_to_disk` describes a folder."""
    content = read_json(file) if file.is_file() else None
    found = content.get(key) if isinstance(content, dict) else None
    return found if isinstance(found, list) else None


def _is_packed_copy(file: Path) -> bool:
    """`zstd` and `xz -k` leave the original in place, and reading both would double its rows."""
    if file.suffix.lower() not in (".zst", ".zstd", ".xz", ".bz2"):
        return False
    twins = (twin for twin in (file.with_suffix(""), file.with_suffix(".gz")) if twin.is_file())
    return any(_start(twin) == _start(file) for twin in twins)


def _start(file: Path) -> bytes:
    with open_bytes(file) as stream:
        return stream.read(_COMPARED_BYTES)
