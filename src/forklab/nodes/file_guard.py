"""Making sure that a node runs on the bytes of the user's files that its key describes."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from forklab.errors import InputError, NodeError
from forklab.nodes.node import Node
from forklab.nodes.own_files import (
    EMPTY,
    OwnFiles,
    is_file,
    is_script,
    looks_like_output,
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

    def start(self) -> None:
        if self._settings is None:
            return
        own = self._look()
        inputs = [path for path in self._planned if path not in self._outputs]
        # A module that is only imported runs from memory, so a later edit of it does no harm.
        only_imported = set(own.imported) - set(own.listed)
        self._watched = [path for path in inputs if path not in only_imported]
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
            from_editor = path.name.startswith((".", "#")) or path.name.endswith("~")
            # An earlier stage may have made a file that this command names.
            made = self._command and path in own.unlisted and not is_script(path)
            if not (from_editor or made or self._may_be_output(path)):
                raise self._error(path, "has appeared since the study was planned")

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
            named = named_paths(self._command.run, self._folder)
            self._note(p for p in named if self._planned.get(p, EMPTY) == EMPTY or self._may_be_output(p))

    def check(self) -> None:
        if self._command:
            self._note(path for path in self._look().listed if self._may_be_output(path))
        for path in (path for path in self._watched if path not in self._outputs):
            # The size and time reveal an edit that was undone before the node ended.
            if _stamp(path) != self._stamps[path] or self._digest(path) != self._planned[path]:
                write_json(self._record, {"doubtful": True})
                raise self._error(path, "changed while the node ran")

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
        return looks_like_output(path) and path not in spelt_out(self._command, self._folder)

    def _digest(self, path: Path) -> str:
        return self._store.digest(path) if is_file(path) else "missing"

    def _error(self, path: Path, problem: str) -> NodeError:
        written = self._command and not is_script(path)
        return NodeError(
            f"{path} {problem}, so the result would not match its key. Run the study again."
            + (" If a command writes that file, list it under the stage's `ignore_files`." if written else "")
        )


def _stamp(path: Path) -> list[int] | None:
    if not is_file(path):
        return None
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
