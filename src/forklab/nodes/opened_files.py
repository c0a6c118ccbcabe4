"""The files that the user's code opens by itself, which are known only once it has run.

The store remembers each such file with its digest at first sight. A file enters the key when it differs
from that digest, so learning of a file changes no key, and editing it does.
"""

import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from forklab.store.keys import digest_of
from forklab.store.store import Store
from forklab.user_code import string_literals

MISSING = "missing"
FirstDigests = dict[Path, str | None]  # None for a file that the code writes, which is no input.

_LISTING_EVENTS = ("os.listdir", "os.scandir")
_PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork")
_EVENTS = {"open", "os.rename", "sqlite3.connect", *_LISTING_EVENTS, *_PROCESS_EVENTS}
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr", "/lib", "/bin", "/run", "/System", "/Library")
_LARGEST_SCRIPT_BYTES = 2**20


def content_digest(path: Path, store: Store) -> str:
    """The digest of a file's bytes, or of the names in a folder."""
    with suppress(OSError):
        if path.is_dir():
            return digest_of(sorted(each.name for each in path.iterdir() if not is_hidden(each.name)))
        if path.is_file():
            return store.digest(path)
    return MISSING


def is_hidden(name: str) -> bool:
    return name.startswith((".", "#", "__pycache__")) or name.endswith("~")


def recall_opened(topic: Any, folder: Path, store: Store) -> FirstDigests:
    return {folder / name: digest for name, digest in (store.recall(["opened", topic]) or {}).items()}


def remember_opened(topic: Any, folder: Path, store: Store, seen: FirstDigests) -> FirstDigests:
    """Adds to what the store knows, and returns all of that. A file that was ever written stays an output."""
    with store.lock("outputs"):
        known = seen | recall_opened(topic, folder, store) | {p: None for p in seen if seen[p] is None}
        store.remember(["opened", topic], {portable_name(p, folder): known[p] for p in sorted(known)})
    return known


def portable_name(path: Path, folder: Path) -> str:
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def mentioned_files(scripts: Iterable[Path], folder: Path) -> list[Path]:
    """The files whose names stand in these scripts, or in the scripts that they name in turn."""
    queue, found = list(scripts), dict[Path, None]()
    for script in queue:
        if script.stat().st_size > _LARGEST_SCRIPT_BYTES:
            continue
        source = script.read_bytes()
        if script.suffix == ".py":
            words = string_literals(source)
        else:
            words = re.findall(r"[\w./~+-]+", re.sub(r"(?m)^\s*#.*", "", source.decode(errors="replace")))
        for word in (word for word in words if re.search(r"\.\w+$", word) and "\0" not in word):
            for path in (Path(os.path.normpath(base / word)) for base in (folder, script.parent)):
                if os.path.isfile(path) and path not in found:  # noqa: PTH113
                    found[path] = None
                    queue += [path] if path.suffix in (".py", ".sh") and path not in queue else []
    return list(found)


def is_users(path: Path, folder: Path, store: Store) -> bool:
    """Whether a file may be the user's input, unlike a library's, a cache, a log or the store's."""
    if folder.is_relative_to(path) or store.root.is_relative_to(path):  # These gain files with every run.
        return False
    inside = path.is_relative_to(folder)
    if any(map(is_hidden, (path.relative_to(folder) if inside else path).parts)) or path.suffix == ".log":
        return False
    others = [store.root, *map(Path, _library_folders()), *map(Path, () if inside else _SYSTEM_FOLDERS)]
    return not any(path.is_relative_to(other) and not folder.is_relative_to(other) for other in others)


class OpenedFiles:
    """What the code in some Python files opens, and has libraries open, within `recording`."""

    def __init__(self, code: Sequence[Path], folder: Path, store: Store) -> None:
        self._code, self._folder, self._store = {str(path) for path in code}, folder, store
        self._code |= {str(path.resolve()) for path in code}
        self.read: dict[Path, str] = {}  # Each file's digest just before it was first read.
        self.written: set[Path] = set()
        self.started_process = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self._code:
            _recorders().append(self)
        try:
            yield
        finally:
            if self._code:
                _recorders().remove(self)

    def notice(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        while frame and frame.f_code.co_filename not in self._code:
            # The import system lists folders in its search for a module, and hashing a file opens it.
            searching = event in _LISTING_EVENTS and "importlib" in frame.f_code.co_filename
            frame = None if searching or frame.f_code is content_digest.__code__ else frame.f_back
        if frame is None:
            return
        self.started_process |= event in _PROCESS_EVENTS
        name = arguments[event == "os.rename"] if event not in _PROCESS_EVENTS else None
        if not isinstance(name, str | bytes | os.PathLike):
            return
        path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100
        if event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self.written |= {path, path.parent}
        elif path not in self.read and is_users(path, self._folder, self._store):
            self.read[path] = content_digest(path, self._store)


@cache
def _recorders() -> list[OpenedFiles]:
    """Python cannot remove an audit hook, so a process gets one, when it first runs a user's function."""
    recorders: list[OpenedFiles] = []

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if recorders and event in _EVENTS:
            with suppress(OSError, ValueError):  # An error here would be raised in the user's code.
                recorders[-1].notice(event, arguments, sys._getframe(1))

    sys.addaudithook(hook)
    return recorders


@cache
def _library_folders() -> list[str]:
    installed = [sys.prefix, sys.base_prefix, site.getusersitepackages(), *site.getsitepackages()]
    caches = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "TORCH_HOME")]
    return [*installed, str(Path(__file__).parents[1]), *filter(None, caches)]
