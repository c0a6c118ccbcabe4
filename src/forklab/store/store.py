"""Finished nodes by key, and the scratch folders of unfinished ones.

keys.json     in a store that was upgraded: the nodes that it keeps under another key than planning gives
nodes/KEY/    a node's files and node.json, which lists their digests
work/KEY/     resume state, progress and the last error of a node that has started
locks/        held while a node is computed, and while a run is alive
runs/         the keys that each run's results refer to
downloads/    files of `url` sources
memos/        Hub commits for offline runs, digests of large files, and what the user's code opens
"""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from forklab.errors import InputError
from forklab.redaction import redact_value
from forklab.store.atomic import flush_to_disk, read_json, write_json
from forklab.store.keys import KEY, digest_of, file_digest
from forklab.store.locks import file_lock
from forklab.store.upgrade import FORMAT, saved_table, stored_key, upgrade

WEIGHTS = ".safetensors"
_MANIFEST = "node.json"
# Verdicts are made from these files and no node reads them first, so their size and time are never trusted.
_RECORDS = ("measurement.json", "items.json", "log.jsonl")
_ALWAYS_HASH_BYTES, _LEAST_BYTES_OF_MANY = 2**26, 2**16
_CLOCK_TICK_SECONDS = 2  # The coarsest that a file system's times are.
# A smaller file of a node is hashed for each reader, which costs no more than a memo would.
_HASH_ONCE_BYTES = 2**22


@dataclass(frozen=True)
class Manifest:
    key: str
    label: str
    identity: dict[str, Any]  # all that defines its result, with secrets redacted
    result: dict[str, Any]
    files: dict[str, dict[str, Any]]  # name -> size, modified, sha256
    pruned: bool = False  # its weights were deleted on purpose
    not_taken: dict[str, str] = field(default_factory=dict)  # fast path -> the reason
    format: int = FORMAT  # That of the release that computed it, which decides what its identity means.


class Store:
    """Opening a store upgrades it if its format is old, and otherwise writes nothing. `create` makes one."""

    def __init__(
        self,
        root: str | Path | None = None,
        before_publishing: Callable[[], None] = lambda: None,
        run_id: str = "",
    ) -> None:
        self._run_id = run_id  # The processes that share it hash a large file once between them.
        self._before_publishing = before_publishing  # It raises an error to keep a result out.
        self.root = Path(root or os.environ.get("FORKLAB_STORE") or ".forklab").expanduser().absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The store {self.root} is a file. Name a folder with --store.")
        found = (read_json(self.root / "store.json") or {}).get("format", 0)
        if found > FORMAT:
            raise InputError(f"The store {self.root} has format {found}, from a newer forklab. Upgrade it.")
        self.downloads = self.root / "downloads"
        if found < FORMAT and (found or self.stored_keys()):
            self._other_keys = self._upgrade(self.stored_keys("work") if found else ())

    @cached_property
    def _other_keys(self) -> dict[str, str]:
        table = saved_table(self.root)
        return self._upgrade() if table is None else table

    def _upgrade(self, started: Iterable[str] = ()) -> dict[str, str]:
        manifests = {key: self._read_manifest(key) for key in self.stored_keys()}
        return upgrade(self.root, {key: manifest for key, manifest in manifests.items() if manifest}, started)

    def key_for(self, identity: dict[str, Any]) -> str:
        """The key under which this store keeps, or would keep, the node with this identity."""
        return stored_key(identity, self._other_keys)

    def create(self) -> None:
        try:
            for name in ("nodes", "work", "locks", "runs"):
                (self.root / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create the store {self.root}: {error.strerror}. Name another with --store."
            ) from None
        if read_json(self.root / "store.json") is None:
            write_json(self.root / "store.json", {"format": FORMAT})

    def path(self, key: str) -> Path:
        return self.root / "nodes" / key

    def work(self, key: str) -> Path:
        return self.root / "work" / key

    def stored_keys(self, area: str = "nodes") -> list[str]:
        # The store may have been made in a folder that holds other things, which upkeep must not touch.
        return sorted(path.name for path in self.root.glob(f"{area}/*") if KEY.fullmatch(path.name))

    def lock(self, name: str) -> FileLock:
        """A lock that the operating system releases when its holder dies, however that happens."""
        return file_lock(self.root / "locks" / f"{name}.lock")

    @contextlib.contextmanager
    def try_lock(self, name: str) -> Iterator[bool]:
        """Yields whether the lock was free. If it was, it is held until the block ends."""
        lock = self.lock(name)
        with contextlib.suppress(Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def manifest(self, key: str) -> Manifest | None:
        """A node's manifest, or None if it is missing or altered. The node's files are not checked."""
        stored = self._read_manifest(key)
        return Manifest(**stored) if stored else None

    def _read_manifest(self, key: str) -> dict[str, Any] | None:
        stored = read_json(self.path(key) / _MANIFEST)
        if not isinstance(stored, dict) or stored.pop("checksum", None) != digest_of(stored):
            return None
        return stored

    def find(self, key: str) -> Manifest | None:
        """The node, if it is finished and no file of it has changed."""
        manifest = self.manifest(key)
        return manifest if manifest and not self.damage(manifest, thorough=False) else None

    def damage(self, manifest: Manifest, thorough: bool = True) -> str | None:
        """Describes the first damaged file. Unless `thorough`, an unchanged size and time are trusted."""
        for name, expected in manifest.files.items():
            path = self.path(manifest.key) / name
            if not path.is_file():
                return f"{name} is missing"
            status = path.stat()
            if status.st_size != expected["size"]:
                return f"{name} has {status.st_size} bytes, not {expected['size']}"
            touched = status.st_mtime_ns != expected["modified"]
            doubted = thorough or touched or name in _RECORDS
            if doubted and self._hash_once(manifest.key, name, path) != expected["sha256"]:
                return f"{name} was altered"
            if touched:  # The store was copied. Restoring the time saves hashing the file on the next run.
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(status.st_atime_ns, expected["modified"]))
        return None

    def _hash_once(self, key: str, name: str, path: Path) -> str:
        """Every write moves a file's change time, which no program can set back.

        A failing disk moves nothing, so the digest is trusted for one run only.
        """
        status = path.stat()
        if not self._run_id or status.st_size < _HASH_ONCE_BYTES:
            return file_digest(path)
        state = [self._run_id, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        memo = self.recall(("hashed", key, name)) or {}
        digest = memo["sha256"] if memo.get("state") == state else file_digest(path)
        self.remember(("hashed", key, name), {"state": state, "sha256": digest})
        return digest

    def publish(
        self,
        folder: Path,
        key: str,
        label: str,
        identity: dict[str, Any],
        result: dict[str, Any],
        not_taken: dict[str, str] | None = None,
    ) -> None:
        """Move a whole folder into the store. The caller holds the key's lock."""
        self._before_publishing()
        files = {}
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            flush_to_disk(path)
            name, status = path.relative_to(folder).as_posix(), path.stat()
            digest = self._hash_once(key, name, path)
            files[name] = {"size": status.st_size, "modified": status.st_mtime_ns, "sha256": digest}
        shown = redact_value(identity)
        _write_manifest(folder, Manifest(key, label, shown, result, files, not_taken=not_taken or {}))
        self.discard(key)
        folder.rename(self.path(key))

    def discard(self, key: str) -> None:
        # The folder is renamed first, so that no reader finds half a node.
        trash = self.work(f"trash-{uuid.uuid4().hex}")
        with contextlib.suppress(FileNotFoundError):
            self.path(key).rename(trash)
        shutil.rmtree(trash, ignore_errors=True)

    def prune(self, manifest: Manifest) -> None:
        """Delete a checkpoint's weights and keep its records."""
        kept = {name: record for name, record in manifest.files.items() if not name.endswith(WEIGHTS)}
        _write_manifest(self.path(manifest.key), replace(manifest, files=kept, pruned=True))
        for name in manifest.files.keys() - kept.keys():
            (self.path(manifest.key) / name).unlink(missing_ok=True)

    def recall(self, topic: Any) -> Any:
        return read_json(self.root / "memos" / f"{digest_of(topic)}.json")

    def remember(self, topic: Any, value: Any) -> None:
        if (self.root / "store.json").exists() and self.recall(topic) != value:
            with contextlib.suppress(OSError):  # A memo only saves time, so a read-only store is no error.
                write_json(self.root / "memos" / f"{digest_of(topic)}.json", value)

    def digest(self, path: Path, one_of_many: bool = False) -> str:
        """The digest of a user's file. For a large file it is cached until the file is touched.

        So is that of `one_of_many` smaller files, once it is so old that a write would change its times.
        """
        status = path.stat()
        settled = one_of_many and time.time() - status.st_ctime > _CLOCK_TICK_SECONDS
        if status.st_size < (_LEAST_BYTES_OF_MANY if settled else _ALWAYS_HASH_BYTES):
            return file_digest(path)
        topic = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        digest = self.recall(topic) or file_digest(path)
        self.remember(topic, digest)
        return digest


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    content = asdict(manifest)
    write_json(folder / _MANIFEST, content | {"checksum": digest_of(content)})
    flush_to_disk(folder / _MANIFEST)
