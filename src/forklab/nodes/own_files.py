"""Finding the user's files that a stage, eval or judge reads, so that their bytes can enter its key.

They are the files under `files`, the modules that a function imports, and the paths that a command names,
except those that the command writes.
"""

import glob
import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from forklab.data.readers.folders import expand
from forklab.store.store import Store
from forklab.study.code import Code, Command
from forklab.study.keying import Mark, marked
from forklab.study.load import PINS_ENDING
from forklab.study.spec import Spec, as_list
from forklab.user_code import imported_files, local_imports, module_file, module_files

_SCRIPTS = (".py", ".sh", ".bash", ".zsh", ".ipynb", ".r", ".jl", ".js", ".pl", ".rb", ".lua")
_WRITES_NEXT = re.compile(r"&?>>?|tee|--?(log|out|output)([-_]?(file|path))?")
_OUTPUT_NAME = re.compile(
    r"(?<![a-z])(?<!held.)(?<!hold.)(log|out|err|output|metric|result|report|stat|status|summary|history"
    r"|progress|loss|trace|pid)s?(?![a-z])"
)
EMPTY = hashlib.sha256(b"").hexdigest()  # The digest of an empty file.


@dataclass(frozen=True)
class OwnFiles:
    listed: list[Path]  # Under `files`.
    imported: list[Path]  # The files of functions, and the local modules that they import.
    unlisted: list[Path]  # What a function imports or a command names, and no setting hashes.
    ignored: set[Path]
    # Files that were hashed before the command was seen to write them. The key keeps that first digest.
    outputs: dict[Path, str]
    store: Path | None  # The store's folder. Files in it are ignored, since planning itself writes there.

    def ignores(self, path: Path) -> bool:
        return path in self.ignored or bool(self.store and path.is_relative_to(self.store))

    @property
    def everything(self) -> list[Path]:
        paths = dict.fromkeys([*self.listed, *self.imported, *self.unlisted])
        return [path for path in paths if path not in self.outputs]


def own_files(spec: Spec, folder: Path, store: Store) -> OwnFiles:
    parts = list(_keyed_parts(spec))
    patterns = [p for part in parts for name in sorted(marked(part, Mark.FILES)) for p in getattr(part, name)]
    listed = [path for pattern in patterns for path in listed_files([pattern], folder)]
    functions = [module_file(part, folder) for part in parts if isinstance(part, Code)]
    modules = sorted(
        {path for part in parts if isinstance(part, Code) for path in imported_files(part, folder)}
    )
    named, outputs = list[Path](), dict[Path, str]()
    # A listed folder may hold the store, which changes with every node.
    names_stored = any((folder / pattern).is_relative_to(store.root) for pattern in patterns)
    ignored_store = None if names_stored else store.root
    ignored = {path for path in listed if ignored_store and path.is_relative_to(ignored_store)}
    if isinstance(spec, Command):
        named = [path for path in named_paths(spec.run, folder) if is_file(path)]
        named += script_imports(named, folder)
        written = store.recall(_outputs_topic(spec, folder)) or {}
        # A path that does not exist yet counts too, so that a running command's guard passes it over.
        for path in {*listed, *named, *named_paths(spec.run, folder)} - spelt_out(spec, folder):
            name = os.path.relpath(path, folder)
            if _is_ignored(path, spec, folder) or written.get(name) == EMPTY:
                ignored.add(path)
            elif name in written:
                outputs[path] = written[name]
    hashed = {path.resolve() for path in (*listed, *functions)} if modules or named else set()
    unlisted = {path.resolve(): path for path in (*modules, *named) if path not in ignored}
    return OwnFiles(
        [path for path in listed if path not in ignored],
        [*functions, *modules],
        [path for resolved, path in unlisted.items() if resolved not in hashed],
        ignored,
        outputs,
        ignored_store,
    )


def listed_files(patterns: Sequence[str], folder: Path) -> list[Path]:
    paths = []
    for pattern in patterns:
        path = folder / Path(pattern).expanduser()
        inside = sorted(p for p in path.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
        paths += inside or expand(pattern, folder)
    # Planning writes a study's pins, and the commits in them are in keys already.
    return [path for path in paths if not path.name.endswith(PINS_ENDING)]


def spelt_out(command: Command, folder: Path) -> set[Path]:
    """The files that `files` lists by their own names. They are inputs, whatever else they look like."""
    return {folder / Path(name).expanduser() for name in command.files}


def _is_ignored(path: Path, command: Command, folder: Path) -> bool:
    return any(
        path.is_relative_to(folder / pattern) or fnmatchcase(os.path.relpath(path, folder), str(pattern))
        for pattern in (Path(name).expanduser() for name in command.ignore_files)
    )


def remember_outputs(command: Command, folder: Path, store: Store, digests: dict[Path, str]) -> None:
    """Records files that the command writes, each with the digest that its key holds, or `EMPTY` if none."""
    topic = _outputs_topic(command, folder)
    with store.lock("outputs"):
        new = {os.path.relpath(path, folder): digest for path, digest in digests.items()}
        store.remember(topic, new | (store.recall(topic) or {}))


def _outputs_topic(command: Command, folder: Path) -> list[str]:
    """Commands that run the same scripts share a record, so that an arm with other flags finds it."""
    scripts = [path.name for path in named_paths(command.run, folder) if is_script(path)]
    return ["outputs", *(scripts or command.run)]


def _keyed_parts(spec: Spec) -> Iterator[Spec]:
    yield spec
    apart = marked(spec, Mark.UNKEYED, Mark.INDIRECT)
    for name, value in spec:
        for part in as_list(list(value.values()) if isinstance(value, dict) else value):
            if isinstance(part, Spec) and name not in apart:
                yield from _keyed_parts(part)


def named_paths(words: Sequence[str], folder: Path) -> list[Path]:
    """Each path that a command's words may name, existing or not, except outputs such as `> run.log`."""
    paths, written = dict[Path, None](), set[Path]()
    for before, text in _pieces(words):
        for path in _as_paths(text, folder):
            if _WRITES_NEXT.fullmatch(before) or path.suffix == ".log":
                written.add(path)
            elif not _belongs_to_machine(path, folder):
                paths[path] = None
        if before == "-m":
            paths |= dict.fromkeys(module_files(f"{text}.__main__", folder))
    return [path for path in paths if path not in written]


def script_imports(scripts: Sequence[Path], folder: Path) -> list[Path]:
    """The local modules that the Python scripts among these files import."""
    found = (local_imports([path], [path.parent, folder]) for path in scripts if path.suffix == ".py")
    return sorted({path for modules in found for path in modules})


def is_file(path: Path) -> bool:
    # Unlike `Path.is_file`, this accepts a word that is too long to be a name.
    return os.path.isfile(path)  # noqa: PTH113


def is_script(path: Path) -> bool:
    return path.suffix.lower() in _SCRIPTS or _has_shebang(path)


def looks_like_output(path: Path) -> bool:
    return bool(_OUTPUT_NAME.search(path.name.lower())) and not is_script(path)


def _pieces(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word and each part of one that may be a path, after the flag or word that precedes it."""
    for before, word in zip(["", *words], words, strict=False):
        yield before, word
        if re.search(r"[\s;<>|]", word):  # It may be a line for a shell, as after `sh -c`.
            lexer = shlex.shlex(word, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            with suppress(ValueError):
                if (inner := list(lexer)) != [word]:
                    yield from _pieces(inner)
        name, equals, value = word.partition("=")
        before, value = (name, value) if equals else (before, word)
        yield from ((before, part) for part in (value, *re.split(r"[=,:@()\[\]'\"]", value)) if part != word)


def _as_paths(text: str, folder: Path) -> list[Path]:
    if not text or "\0" in text or re.search(r"\{(input|output|python)\}", text):
        return []
    path = folder / os.path.expanduser(text)  # noqa: PTH111
    if "{seed}" not in text:
        return [path]
    # All seeds share a stage's settings, so every file that matches `{seed}` is in every seed's key.
    return sorted(map(Path, glob.glob(glob.escape(str(path)).replace("{seed}", "[0-9]*"))))  # noqa: PTH207


def _belongs_to_machine(path: Path, folder: Path) -> bool:
    """Whether a path is a device or an installed program, which would give each machine its own keys."""
    if path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and path.parts[2:3] != ("shm",):
        return True
    if path.parent.name not in ("bin", "sbin") or path.suffix in _SCRIPTS:
        return False
    environment = is_file(path.parents[1] / "pyvenv.cfg") or is_file(path.parents[1] / "conda-meta/history")
    return environment or not path.is_relative_to(folder)


def _has_shebang(path: Path) -> bool:
    with suppress(OSError):
        if is_file(path):
            with path.open("rb") as file:
                return file.read(2) == b"#!"
    return False
