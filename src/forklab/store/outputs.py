"""Writing among the user's files: forklab replaces only what it wrote, and keeps the results it replaces.

A results folder lists its files with their digests in `.written.json`. A single file has its digest beside
it, in `.NAME.written`. A file that was edited since is the user's.
"""

import fcntl
import logging
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path

from forklab.errors import InputError
from forklab.store.atomic import read_json, replacing, write_json
from forklab.store.keys import file_digest
from forklab.wording import some

LISTING = ".written.json"
EARLIER = "earlier"
MAIN_FILES = ("records.zip", "results.json", "items.csv", "report.html")
MIX_RECORDS, PREDICTIONS = "mix-records.json", "predictions.csv"  # Only `fit-mix` writes these.
_FIGURE_OR_TABLE = re.compile(r"(figures|tables)/[a-z0-9_-]+(\.forklab)*\.[a-z]+")
STUDY_FILE, PINS_FILE = "study.yaml", "pins.json"
# These names are common among the user's own files, so a clash is settled as a figure's is.
_STUDY = re.compile(r"study(\.forklab)*\.yaml")
_PINS = re.compile(r"pins(\.forklab)*\.json")
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Listing:
    """The contents of `.written.json`."""

    results: str = ""  # Names these results wherever the folder moves. The store keeps their nodes under it.
    files: dict[str, str] = field(default_factory=dict)  # For a figure, a digest of what it was drawn from.
    # A file has two digests while it is being replaced.
    sha256: dict[str, list[str]] = field(default_factory=dict)


def read_listing(out: Path) -> Listing:
    def forklabs(name: str) -> bool:
        matches = any(pattern.fullmatch(name) for pattern in (_FIGURE_OR_TABLE, _STUDY, _PINS))
        return matches or name in (*MAIN_FILES, MIX_RECORDS, PREDICTIONS)

    try:
        stored = read_json(out / LISTING)
        files = {name: source for name, source in stored["files"].items() if forklabs(name)}
        digests = {name: list(known) for name, known in stored.get("sha256", {}).items() if forklabs(name)}
        return Listing(str(stored.get("results", "")), files, digests)
    except (OSError, KeyError, TypeError, AttributeError):
        return Listing()


def written_files(out: Path) -> dict[str, str]:
    """The digest of each file in a results folder that forklab wrote, and that is unchanged."""
    listing = read_listing(out)
    names = listing.sha256 or [*listing.files, *(name for name in MAIN_FILES if _looks_written(out, name))]
    digests = {name: file_digest(out / name) for name in names if (out / name).is_file()}
    return {
        name: digest
        for name, digest in digests.items()
        # Nobody edits the records by hand, so they are forklab's even if they were copied from elsewhere.
        if digest in listing.sha256.get(name, [digest])
        or (name == "records.zip" and _looks_written(out, name))
    }


def listed_study(out: Path) -> Path | None:
    """The study file that forklab wrote into a results folder. It may have been edited since."""
    names = [name for name in read_listing(out).sha256 if _STUDY.fullmatch(name)]
    return out / max(names, key=len) if names else None


def check_folder(out: Path, also: tuple[str, ...] = ()) -> None:
    """Refuses a folder in which results would replace something of the user's. `also` names more files."""
    written = written_files(out)
    blocked = [name for name in (*MAIN_FILES, *also) if name not in written and os.path.lexists(out / name)]
    blocked += [name for name in ("figures", "tables", EARLIER, LISTING) if _is_other_thing(out / name)]
    if blocked:
        raise _refusal(some(out / name for name in blocked))


def publish_folder(new: Path, out: Path, drawn_from: dict[str, str], extends: Callable[[], bool]) -> None:
    """Moves the files of `new` into `out`. `extends` tells whether they hold all of the results in `out`."""
    with _one_writer(out):
        check_folder(out)
        listing, written = read_listing(out), written_files(out)
        # Where there are no digests, an edit by the user cannot be seen, so those files are kept too.
        if written and not (listing.sha256 and extends()):
            _set_aside(out, listing, written)
            listing, written = Listing(), {}
        moves = {}
        for path in sorted(path for path in new.rglob("*") if path.is_file()):
            digest = file_digest(path)
            moves[_free_name(out, path.relative_to(new).as_posix(), digest, written)] = path, digest
        digests = {name: [digest] for name, (_, digest) in moves.items()}
        after = Listing(listing.results or uuid.uuid4().hex, drawn_from, digests)
        # Whenever this is interrupted, the listing must know every file, and vouch for no stale figure.
        both = digests | {name: [digest, *digests.get(name, ())] for name, digest in written.items()}
        _write_listing(out, replace(after, files={}, sha256=both))
        for name, (path, digest) in moves.items():
            if written.get(name) != digest:
                (out / name).parent.mkdir(exist_ok=True)
                path.replace(out / name)
        for name in written.keys() - moves.keys():
            (out / name).unlink()
        _write_listing(out, after)


def remove_results(out: Path) -> None:
    """Deletes forklab's files from a results folder, and the folder if that empties it."""
    if not (written := written_files(out)):
        return
    for name in (*written, LISTING):
        (out / name).unlink(missing_ok=True)
    for folder in (out / "figures", out / "tables", out):
        with suppress(OSError):
            folder.rmdir()


def check_file(path: Path, looks_written: Callable[[Path], bool] = lambda path: False) -> None:
    """Refuses a file that is the user's. `looks_written` judges one that has no digest beside it."""
    if path.is_dir() or any(folder.is_file() for folder in path.parents):
        raise InputError(f"Cannot write {path}: it is a folder, or lies inside a file. Choose another name.")
    if path.exists():
        digests = read_json(_digest_file(path))
        if not (file_digest(path) in digests if isinstance(digests, list) else looks_written(path)):
            raise _refusal(str(path))


@contextmanager
def writing_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which then takes the place of `path`. Other contents stay, as `NAME.~1~`."""
    with replacing(path) as scratch:
        yield scratch
        digest = file_digest(scratch)
        if path.exists() and file_digest(path) != digest:
            backup = _first_free(path.with_name(f"{path.name}.~{number}~") for number in count(1))
            path.rename(backup)
            logging.getLogger(__name__).warning("The earlier %s is kept as %s.", path, backup.name)
        write_json(_digest_file(path), [digest])


def head_of(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).decode(errors="replace")


def is_forklab_page(path: Path) -> bool:
    return " · forklab</title>" in head_of(path)


def _looks_written(out: Path, name: str) -> bool:
    """Recognises a file by its contents, in a folder that lists no digests."""
    path = out / name
    with suppress(OSError, zipfile.BadZipFile):
        if name == "records.zip":
            with zipfile.ZipFile(path) as archive:
                return {"design.json", "items.parquet"} <= set(archive.namelist())
        if name == "results.json":
            content = read_json(path)
            return isinstance(content, dict) and {"format", "nodes", "contrasts", "alarms"} <= content.keys()
        if name == "items.csv":  # A table that the user made for `analyze` may have the same columns.
            header = "arm,seed,stage,eval,metric,item,value"
            return head_of(path).startswith(header) and _looks_written(out, "records.zip")
        return is_forklab_page(path)
    return False


def _is_other_thing(path: Path) -> bool:
    if path.name != LISTING:
        return os.path.lexists(path) and not path.is_dir()
    return path.is_dir() or (isinstance(stored := read_json(path), dict) and "files" not in stored)


def _set_aside(out: Path, listing: Listing, written: dict[str, str]) -> None:
    folder = _first_free(out / EARLIER / str(number) for number in count(1))
    _write_listing(folder, replace(listing, sha256={name: [digest] for name, digest in written.items()}))
    for name in written:
        (folder / name).parent.mkdir(exist_ok=True)
        (out / name).rename(folder / name)
    logging.getLogger(__name__).warning("The results that were in %s are kept in %s.", out, folder)
    if not listing.sha256:
        logging.getLogger(__name__).warning(
            "That folder listed no digests, so forklab cannot tell whether you edited its files. "
            "If you did not, and do not need its verdicts as they were, delete %s.",
            folder,
        )


def _free_name(out: Path, wanted: str, digest: str, written: dict[str, str]) -> str:
    """A figure's or table's name is not known before training, so a clash is settled without an error."""
    name = wanted
    while name not in written and os.path.lexists(out / name):
        # A study file may be the user's own copy of a resolved one, and must not become forklab's.
        if wanted != STUDY_FILE and (out / name).is_file() and file_digest(out / name) == digest:
            break
        stem, _, ending = name.rpartition(".")
        name = f"{stem}.forklab.{ending}"
    if name != wanted:
        logging.getLogger(__name__).warning(
            "%s is your file, so it stays as it is. The new one is %s.", out / wanted, out / name
        )
    return name


@contextmanager
def _one_writer(out: Path) -> Iterator[None]:
    descriptor = os.open(out, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some shared file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _write_listing(out: Path, listing: Listing) -> None:
    write_json(out / LISTING, {"format": 1, **asdict(listing)})


def _digest_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.written")


def _first_free(paths: Iterator[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))


def _refusal(names: str) -> InputError:
    return InputError(
        f"This would replace {names}, which forklab did not write, or which was edited since. "
        "Move it, or choose another --out."
    )
