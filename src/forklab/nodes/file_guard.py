"""Making sure that a node runs on the bytes of the user's files that its key describes."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from forklab.errors import InputError, NodeError
from forklab.nodes.node import Node
from forklab.nodes.opened_files import (
    MISSING,
    FirstDigests,
    OpenedFiles,
    content_digest,
    is_hidden,
    is_users,
    mentioned_files,
    remember_opened,
)
from forklab.nodes.own_files import (
    EMPTY,
    OwnFiles,
    is_file,
    is_ignored,
    is_script,
    looks_like_output,
    named_folders,
    named_paths,
    own_files,
    remember_outputs,
    spelt_out,
)
from forklab.store.atomic import read_json, write_json
from forklab.store.store import Store
from forklab.study.code import Command


class FileGuard:
    """Checks the files when the node starts, and again before any result of it is stored."""

    def __init__(self, node: Node, folder: Path, store: Store) -> None:
        self._node, self._folder, self._store = node, folder, store
        self._settings = node.spec.settings()
        self._command = self._settings if isinstance(self._settings, Command) else None
        self._record = store.work(node.key) / "files.json"
        self.sources: dict[Path, bytes] = {}  # The Python files, for functions to be imported from.
        self._planned = {Path(name): digest for name, digest in node.files.items()}
        self._watched: list[Path] = []  # The planned files that may be read from disk while the node runs.
        self._stamps: dict[Path, list[int] | None] = {}
        self._outputs: set[Path] = set()
        self._own: OwnFiles | None = None
        self._opened = OpenedFiles([], folder, store)
        self._began, self._hashed = 0, set[Path]()
        self._empty_folders: list[Path] = []  # Of those that the command names, when it started.

    def start(self) -> None:
        if self._settings is None:
            return
        own = self._own = self._look()
        self._began, self._hashed = time.time_ns(), {*own.everything}
        inputs = [path for path in self._planned if path not in self._outputs]
        # A module that is only imported runs from memory, so a later edit of it does no harm.
        # `_note_opened` watches the files that the code opens by itself.
        unwatched = ({*own.imported} - {*own.listed}) | (own.opened.keys() - {*own.everything})
        self._watched = [path for path in inputs if path not in unwatched]
        self._stamps = {path: _stamp(path) for path in (*inputs, *own.everything)}
        if own.imported:
            self.sources = {p: p.read_bytes() for p in inputs if p.suffix == ".py" and is_file(p)}
        for path in inputs:
            source = self.sources.get(path)
            digest = self._digest(path) if source is None else hashlib.sha256(source).hexdigest()
            # Another seed's command may just have written this file. `check` settles that when the node ends.
            if digest != self._planned[path] and not self._may_be_output(path):
                raise self._error(path, "has changed since the study was planned")
        for path in (path for path in own.everything if path not in self._planned):
            # An earlier stage may have made a file that this command names.
            made = self._command and path in own.unlisted and not is_script(path)
            if not (is_hidden(path.name) or made or self._may_be_output(path)):
                raise self._error(path, "has appeared since the study was planned")
        self._opened = OpenedFiles(own.imported, self._folder, self._store)
        # No hook sees what a command opens, or a library that is not written in Python.
        scripts = [*own.imported, *(path for path in own.everything if self._command and is_script(path))]
        for path in mentioned_files(scripts, self._folder):
            if self._is_opened_input(path) and is_users(path, self._folder, self._store):
                self._opened.read[path] = self._digest(path)
        if self._command:
            folders = named_folders(self._command, self._folder, self._store)
            absent = (path for path in named_paths(self._command.words(), self._folder) if not _exists(path))
            self._empty_folders = [*absent, *(path for path in folders if not _is_filled(path))]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Learns what the node's code opens by itself, even if the node then fails or is interrupted."""
        try:
            with self._opened.recording():
                yield
        finally:
            edited = self._note_opened()
        self._refuse_edited(edited)

    def discard_doubtful_work(self) -> None:
        """Deletes the resume state if a file was edited, even back again, since an earlier attempt began."""
        now = {str(path): self._stamps[path] for path in self._watched if not self._may_be_output(path)}
        before = read_json(self._record) or {}
        if before.get("doubtful") or any(before[name] != now[name] for name in before.keys() & now.keys()):
            shutil.rmtree(self._record.parent, ignore_errors=True)
        if now:
            write_json(self._record, now)

    def note_outputs(self) -> None:
        """Records the files that the running command has written, so that later plans leave them out."""
        if self._command:
            named = named_paths(self._command.words(), self._folder)
            self._note(p for p in named if self._planned.get(p, EMPTY) == EMPTY or self._may_be_output(p))
            if filled := list(filter(_is_filled, self._empty_folders)):
                remember_outputs(self._command, self._folder, self._store, dict.fromkeys(filled, EMPTY))
                self._empty_folders = [path for path in self._empty_folders if path not in filled]

    def check(self) -> None:
        self._refuse_edited(self._note_opened())
        if self._command:
            own = self._own = self._look()
            in_folders = (path for path, name in own.unlisted.items() if "/" in name)
            self._note(path for path in (*own.listed, *in_folders) if self._may_be_output(path))
        for path in (path for path in self._watched if path not in self._outputs):
            # The size and time reveal an edit that was undone before the node ended.
            if _stamp(path) != self._stamps[path] or self._digest(path) != self._planned[path]:
                write_json(self._record, {"doubtful": True})
                raise self._error(path, "changed while the node ran")

    def _note_opened(self) -> list[Path]:
        """Remembers the files that the code has opened. Returns those that are not as its key has them."""
        opened = self._opened
        read = {path: digest for path, digest in list(opened.read.items()) if self._is_opened_input(path)}
        if not (read and self._own):
            return []
        now = {path: self._digest(path) for path in read}
        seen: FirstDigests = {}
        for path, digest in read.items():
            # What another process writes cannot be seen, so a file that is new may be its work.
            touched = now[path] != digest or (_stamp(path) or [0, 0])[1] >= self._began
            by_process = touched and (self._command or opened.started_process or now[path] == MISSING)
            if path in opened.written and now[path] != MISSING:  # A temporary file is not worth remembering.
                seen[path] = None
            elif not (path in opened.written or by_process):
                seen[path] = digest
        known = remember_opened(self._own.topic, self._folder, self._store, seen)
        keyed = {path: self._planned.get(path, known[path]) for path in seen if known[path]}
        # An earlier stage may write, for each seed, a file that a command's script names.
        return [] if self._command else [p for p, digest in keyed.items() if {read[p], now[p]} != {digest}]

    def _is_opened_input(self, path: Path) -> bool:
        """Whether a file that the code opens is neither hashed already nor set aside by the user."""
        ignored = self._command and is_ignored(path, self._command, self._folder)
        return not ignored and path not in self._outputs and path not in self._hashed

    def _refuse_edited(self, paths: list[Path]) -> None:
        if paths:
            write_json(self._record, {"doubtful": True})
            raise self._error(paths[0], "has changed since the study was planned")

    def _look(self) -> OwnFiles:
        assert self._settings
        try:
            own = own_files(self._settings, self._folder, self._store)
        except InputError as error:
            raise NodeError(f"A file has gone since the study was planned: {error}") from None
        self._outputs |= own.ignored | own.outputs.keys()
        return own

    def _note(self, candidates: Iterable[Path]) -> None:
        assert self._command
        settled = self._outputs | spelt_out(self._command, self._folder)
        written = [
            path
            for path in candidates
            if path not in settled
            and _stamp(path) not in (None, self._stamps.get(path))
            and not (path in self._planned and is_script(path))
        ]
        if written:
            digests = {path: self._planned.get(path, EMPTY) for path in written}
            remember_outputs(self._command, self._folder, self._store, digests)
            self._outputs.update(written)

    def _may_be_output(self, path: Path) -> bool:
        """Whether a command may have written this file. The writer cannot be seen, so its name decides."""
        if self._command is None:
            return False
        name = self._own.unlisted.get(path, "") if self._own else ""
        return looks_like_output(path, name) and path not in spelt_out(self._command, self._folder)

    def _digest(self, path: Path) -> str:
        return content_digest(path, self._store)

    def _error(self, path: Path, problem: str) -> NodeError:
        written = self._command and not is_script(path)
        return NodeError(
            f"{path} {problem}, so the result would not match its key. Run the study again."
            + (" If a command writes that file, list it under the stage's `ignore_files`." if written else "")
        )


def _exists(path: Path) -> bool:
    # Unlike `Path.exists`, this accepts a word that is too long to be a name.
    return os.path.exists(path)  # noqa: PTH110


def _is_filled(path: Path) -> bool:
    return _exists(path) and path.is_dir() and any(path.iterdir())


def _stamp(path: Path) -> list[int] | None:
    if not is_file(path):
        return None
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
