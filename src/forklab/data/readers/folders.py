"""Which files a path, a glob or a folder names, in what order, and which are passed over."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from forklab.data.readers.streams import open_bytes
from forklab.errors import InputError
from forklab.store.atomic import read_json

PACKED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "paragraphs",
}
_MOST_NAMED = 200
_COMPARED_BYTES = 1 << 20


def expand(
    patterns: Iterable[Path | str] | Path | str,
    base: Path = Path(),
    warn: bool = True,
    endings: Collection[str] = FORMATS,
    choose: Callable[[list[Path], str], list[Path]] = lambda files, pattern: files,
) -> list[Path]:
    """The files that paths, globs and folders name: in the patterns' order, each one's files sorted.

    `choose` may narrow down the files of each pattern.
    """
    files: dict[Path, Path] = {}
    walks: dict[Path, FolderWalk] = {}
    for given in [patterns] if isinstance(patterns, str | Path) else patterns:
        pattern = os.path.expanduser(given)  # noqa: PTH111
        walk = walks[base / pattern] = FolderWalk(endings)
        found = _matches(pattern, base, walk)
        if not found:
            walk.warn(base / pattern)
            raise InputError(f"{base / pattern} holds no data files ({', '.join(endings)}).")
        for file in choose(found, str(base / pattern)):
            files.setdefault(file.resolve(), file)
    for folder, walk in walks.items() if warn else ():
        walk.warn(folder, files)
    return list(files.values())


def _matches(pattern: str, base: Path, walk: "FolderWalk") -> list[Path]:
    path = base / pattern
    try:
        if path.exists():  # A real name may hold brackets, which a glob would take for a pattern.
            found = [path]
        else:
            found = [base / name for name in glob.glob(pattern, root_dir=base, recursive=True)]  # noqa: PTH207
        files = {file for match in found for file in (walk.files(match) if match.is_dir() else [match])}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if found:
        return sorted(files, key=walk.order)
    if any(wildcard in pattern for wildcard in "*?["):
        raise InputError(f"No file matches {path}.")
    raise InputError(f"{path} does not exist. Check its spelling and folder.")


def ending_of(path: Path) -> str:
    """The ending that names the format, which is `.csv` for `a.CSV.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in PACKED_ENDINGS else name.suffix


@dataclass
class FolderWalk:
    """Finds the data files below folders, and remembers why each other file was passed over.

    A subclass for another file system overrides `entries`, `is_folder`, `listed` and `same_start`.
    """

    endings: Collection[str]
    passed_over: dict[Path, str] = field(default_factory=dict)
    places: dict[Path, int] = field(default_factory=dict)  # The place of each shard in `state.json`.

    def order(self, file: Path) -> tuple[tuple[int, str], ...]:
        """Sorts by name, except that shards come in their stated order."""
        return (*((0, part) for part in file.parent.parts), (self.places.get(file, 0), file.name))

    def files(self, folder: Path) -> Iterator[Path]:
        if splits := self.listed(folder / "dataset_dict.json", "splits"):
            yield from self._one_split(folder, [Path(str(split)).name for split in splits])
        elif (shards := self.listed(folder / "state.json", "_data_files")) is not None:
            yield from self._shards(folder, shards)
        else:
            entries = self.entries(folder)
            names = {entry.name for entry in entries}
            has_arrow = any(entry.suffix == ".arrow" for entry in entries)
            for entry in entries:
                if why := self._why_not(entry, names, has_arrow):
                    self.passed_over[entry] = why
                elif self.is_folder(entry):
                    yield from self.files(entry)
                else:
                    yield entry

    def entries(self, folder: Path) -> list[Path]:
        """The files and folders in a folder, but for a link back up, which would make the walk endless."""
        entries, here = sorted(folder.iterdir()), folder.resolve()
        return [entry for entry in entries if not (entry.is_dir() and here.is_relative_to(entry.resolve()))]

    def is_folder(self, entry: Path) -> bool:
        return entry.is_dir()

    def listed(self, file: Path, key: str) -> list[object] | None:
        """A list in one of the files with which `save_to_disk` describes a folder."""
        content = read_json(file) if file.is_file() else None
        found = content.get(key) if isinstance(content, dict) else None
        return found if isinstance(found, list) else None

    def same_start(self, first: Path, second: Path) -> bool:
        with open_bytes(first) as one, open_bytes(second) as other:
            return one.read(_COMPARED_BYTES) == other.read(_COMPARED_BYTES)

    def warn(self, folder: Path, read: Collection[Path] = (), address: str = "") -> None:
        """Names what was passed over below `folder`. `read` are the resolved paths that are read anyway."""
        by_reason: dict[str, list[str]] = {}
        for entry, why in self.passed_over.items():
            if entry.resolve() not in read:
                name = entry.relative_to(folder) if entry.is_relative_to(folder) else entry
                by_reason.setdefault(why, []).append(f"{name}/" if self.is_folder(entry) else str(name))
        for why, names in by_reason.items():
            rest = Counter(Path(name).suffix or "other" for name in names[_MOST_NAMED:])
            shown = [*map(repr, names[:_MOST_NAMED]), *(f"{n:,} more {end} files" for end, n in rest.items())]
            logging.getLogger(__name__).warning(
                "%s: passed over %s (%s).", address or folder, ", ".join(shown), why
            )

    def _why_not(self, entry: Path, siblings: set[str], has_arrow: bool) -> str | None:
        if entry.name.startswith((".", "_", "~$")) or entry.stem.upper() in ("README", "LICENSE"):
            return "hidden, or not data by its name"
        if self.is_folder(entry):
            return None
        if has_arrow and (entry.name == "dataset_info.json" or entry.match("cache-*.arrow")):
            return "kept by the datasets library for its own use"
        if ending_of(entry) not in self.endings:
            return "no known ending; to read such a file, name it and give its format"
        # `zstd` and `xz -k` leave the original in place, and reading both would double its rows.
        if entry.suffix.lower() in (".zst", ".zstd", ".xz", ".bz2"):
            for twin in (entry.with_suffix(""), entry.with_suffix(".gz")):
                if twin.name in siblings and not self.is_folder(twin) and self.same_start(twin, entry):
                    return "a compressed copy of a file that is read"
        return None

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
        if len(names) < len(entries) or self.listed(state, "_indices_data_files"):
            raise InputError(f"{state} is in an old or unknown form. Load the data set and save it again.")
        self._pass_over_others(folder, {*names, state.name, "dataset_info.json"}, "not listed in state.json")
        for place, shard in enumerate((folder / name for name in names), 1):
            if not shard.is_file():
                raise InputError(f"{state} lists {shard.name}, which is missing. Copy the folder again.")
            self.places[shard] = place
            yield shard

    def _pass_over_others(self, folder: Path, known: set[str], why: str) -> None:
        self.passed_over |= {entry: why for entry in self.entries(folder) if entry.name not in known}
