"""The Hub commits that a study first resolved, which it keeps until it is asked for newer ones."""

import json
import logging
from pathlib import Path

from forklab.data.readers.hub import is_commit, resolve_dataset
from forklab.errors import InputError
from forklab.planning.models import resolve_model
from forklab.store.atomic import write_text
from forklab.store.keys import digest_of
from forklab.store.store import Store
from forklab.study.load import Study

FORMAT = 1
MODELS, DATASETS = "models", "datasets"

Commits = dict[str, dict[str, str]]  # By section, and then by NAME or NAME@REVISION.

_log = logging.getLogger(__name__)


class Pins:
    def __init__(self, study: Study, store: Store) -> None:
        self._store = store
        # The path is relative for a study that has no file of its own.
        self._own = store.root / "pins" / study.pins
        self._origin = study.origin
        self.commits = self._read()
        for section, commits in study.origin.commits.items() if study.origin else ():
            self.commits[section] |= commits
        self.used: Commits = {MODELS: {}, DATASETS: {}}  # The file may also have pins that are not needed.
        self._added: Commits = {MODELS: {}, DATASETS: {}}

    def get(self, section: str, name: str, revision: str | None) -> str | None:
        return self.commits[section].get(_entry(name, revision))

    def add(self, section: str, name: str, revision: str | None, commit: str | None) -> None:
        """A revision that is a commit cannot move, so it needs no pin."""
        if commit and is_commit(commit) and not is_commit(revision) and not self.get(section, name, revision):
            entry = _entry(name, revision)
            self.commits[section][entry] = self._added[section][entry] = commit
        if pinned := self.get(section, name, revision):
            self.used[section][_entry(name, revision)] = pinned

    def save(self) -> None:
        if entries := [entry for added in self._added.values() for entry in added]:
            current = self._read()  # Another run of the study may have added some meanwhile.
            if file := self._write({name: added | current[name] for name, added in self._added.items()}):
                _log.warning(
                    "Pinned %s in %s. --update-pins moves to newer commits.", ", ".join(entries), file
                )

    def update(self) -> None:
        """Moves every pin to the commit that its name leads to on the Hub."""
        if self._origin:
            raise InputError(
                f"The output folder {self._origin.name} runs with its own pins. To move them, copy its "
                "study.yaml beside the study's inputs, and run that file."
            )
        newest = {section: dict(commits) for section, commits in self.commits.items()}
        moves = []
        for section, resolve in ((MODELS, resolve_model), (DATASETS, resolve_dataset)):
            for entry, old in self.commits[section].items():
                name, _, revision = entry.partition("@")
                try:
                    commit = resolve(name, revision or None)
                except InputError as error:  # The study may no longer use it.
                    _log.warning("%s stays at %s: %s", entry, old[:10], error)
                    continue
                if commit is None:
                    raise InputError(
                        f"The Hub cannot be asked for the newest commit of {entry}, so no pin was changed. "
                        "Check the network and HF_HUB_OFFLINE, or leave out --update-pins."
                    )
                newest[section][entry] = commit
                moves += [f"{entry} from {old[:10]} to {commit[:10]}"] * (commit != old)
        if not moves:
            _log.warning("No pin was moved.")
        elif file := self._write(newest):
            _log.warning("Moved %s in %s.", ", ".join(moves), file)
        else:
            raise InputError(f"Neither {self._own} nor the store can be written, so no pin was changed.")

    def _stand_in(self, own: Commits) -> Path:
        """For a folder that cannot be written. It counts only while the study's own file stays the same."""
        return self._store.root / "pins" / f"{digest_of([str(self._own), own])}-{self._own.name}"

    def _read(self) -> Commits:
        own = _read_file(self._own)
        return _read_file(stand_in) if (stand_in := self._stand_in(own)).is_file() else own

    def _write(self, commits: Commits) -> Path | None:
        text = json.dumps({"format": FORMAT, **commits}, indent=2, sort_keys=True) + "\n"
        for file in (self._own, self._stand_in(_read_file(self._own))):
            # A plan makes no store.
            if file.parent.parent == self._store.root and not (self._store.root / "store.json").exists():
                return None
            try:
                write_text(file, text)
            except OSError as error:
                _log.warning("Cannot write the study's pins to %s: %s.", file, error.strerror)
            else:
                return file
        return None


def _entry(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def _read_file(file: Path) -> Commits:
    advice = "Restore it, or delete it to pin the newest commits."
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {MODELS: {}, DATASETS: {}}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the pins in {file}: {error}. {advice}") from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{file} is not a file of pins. {advice}")
    if content["format"] > FORMAT:
        raise InputError(f"{file} has format {content['format']}, from a newer forklab. Upgrade it.")
    commits = {section: content.get(section, {}) for section in (MODELS, DATASETS)}
    for section, entries in commits.items():
        if not isinstance(entries, dict) or not all(map(is_commit, entries.values())):
            raise InputError(f"{file}: '{section}' must give each name a commit of 40 digits. {advice}")
    return commits
