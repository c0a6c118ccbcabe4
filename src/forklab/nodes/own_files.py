"""Finding the user's files that a stage, eval or judge reads, so that their bytes can enter its key.

They are the files under `files`, the modules that a function imports, and the files and folders that a
command names, except those that the command writes. `opened_files` adds what the code opens by itself.
"""

import glob
import hashlib
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from forklab.data.readers.folders import expand
from forklab.nodes.opened_files import is_hidden, recall_opened
from forklab.store.outputs import LISTING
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
# After these, a folder's name is where a command writes, or no folder at all, as in `--report_to wandb`.
_NO_INPUT_FOLDER_NEXT = re.compile(
    r"-m|mkdir|-p|rm|-rf?|-o|-*([\w.-]*[_.-])?((out|output|log|logging|save|cache|tmp|temp|work|run|wandb)s?"
    r"([_.-]?(dir|directory|folder|path|root))?|report[_-]to|split|name|project)|hf_home|\w*_cache"
)
_SCRATCH_NAME = re.compile(r"(?<![a-z])(cache|checkpoint|ckpt|run|tmp|lock|tfevent|wandb)s?(?![a-z])")
EMPTY = hashlib.sha256(b"").hexdigest()  # The digest of an empty file.


@dataclass(frozen=True)
class OwnFiles:
    listed: list[Path]  # Under `files`.
    imported: list[Path]  # The files of functions, and the local modules that they import.
    # What a function imports or a command names, and no setting hashes, each with its name in the key.
    unlisted: dict[Path, str]
    ignored: set[Path]
    # Files that were hashed before the command was seen to write them. The key keeps that first digest.
    outputs: dict[Path, str]
    store: Path | None  # The store's folder. Files in it are ignored, since planning itself writes there.
    # Under this name, the store remembers what the code opens by itself. Empty if there is no code.
    topic: list[str]
    opened: dict[Path, str]  # The inputs among those files, each with its digest at first sight.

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
    named, outputs, in_folders = list[Path](), dict[Path, str](), dict[Path, str]()
    codes = (part.function.rpartition(":")[2] for part in parts if isinstance(part, Code))
    topic = [*codes, *map(store.digest, functions), *(spec.words() if isinstance(spec, Command) else ())]
    opened = {path: first for path, first in recall_opened(topic, folder, store).items() if first}
    # A listed folder may hold the store, which changes with every node.
    names_stored = any((folder / pattern).is_relative_to(store.root) for pattern in patterns)
    ignored_store = None if names_stored else store.root
    ignored = {path for path in listed if ignored_store and path.is_relative_to(ignored_store)}
    if isinstance(spec, Command):
        named = [path for path in named_paths(spec.words(), folder) if is_file(path)]
        named += script_imports(named, folder)
        written = store.recall(_outputs_topic(spec, folder)) or {}
        for inner in named_folders(spec, folder, store):
            if written.get(os.path.relpath(inner, folder)) != EMPTY:
                in_folders |= {path: str(path.relative_to(inner.parent)) for path in _files_in(inner)}
        opened = {path: first for path, first in opened.items() if not is_ignored(path, spec, folder)}
        # A path that does not exist yet counts too, so that a running command's guard passes it over.
        for path in {*listed, *named, *in_folders, *named_paths(spec.words(), folder)} - spelt_out(
            spec, folder
        ):
            name = os.path.relpath(path, folder)
            if is_ignored(path, spec, folder) or written.get(name) == EMPTY:
                ignored.add(path)
            elif name in written:
                outputs[path] = written[name]
    hashed = {path.resolve() for path in (*listed, *functions)} if modules or named or in_folders else set()
    unlisted = {path.resolve(): path for path in (*modules, *named) if path not in ignored}
    names = {path: path.name for path in unlisted.values()}
    names |= {path: name for path, name in in_folders.items() if path not in names and path not in ignored}
    return OwnFiles(
        [path for path in listed if path not in ignored],
        [*functions, *modules],
        {path: name for path, name in names.items() if path.resolve() not in hashed},
        ignored,
        outputs,
        ignored_store,
        topic,
        opened,
    )


def listed_files(patterns: Sequence[str], folder: Path) -> list[Path]:
    paths = []
    for pattern in patterns:
        path = folder / Path(pattern).expanduser()
        inside = sorted(p for p in path.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
        paths += inside or expand(pattern, folder)
    # Planning writes a study's pins, and the commits in them are in keys already.
    return [path for path in paths if not path.name.endswith(PINS_ENDING)]


def named_folders(command: Command, folder: Path, store: Store) -> list[Path]:
    """The folders that a command may read, of those that it names."""
    inputs, outputs = dict[Path, None](), set[Path]()
    for before, text in _pieces(command.words()):
        for path in _as_paths(text, folder):
            if _NO_INPUT_FOLDER_NEXT.fullmatch(before.lower()) or _WRITES_NEXT.fullmatch(before):
                outputs.add(path)
            else:
                inputs[path] = None
    # These hold much else, as does any folder above them.
    crowded = [
        path.resolve() for path in (folder, Path.home(), Path(tempfile.gettempdir()), Path("/dev/shm"))
    ]
    return [
        path
        for path in inputs
        if path not in outputs
        and os.path.isdir(path)  # noqa: PTH112
        and not any(other.is_relative_to(path.resolve()) for other in crowded)
        and not (path.is_relative_to(store.root) or is_ignored(path, command, folder))
        and not (_belongs_to_machine(path, folder) or _belongs_to_machine(path / "program", folder))
    ]


def _files_in(folder: Path) -> Iterator[Path]:
    """In a fixed order, without hidden files, logs, environments, stores and forklab's results."""
    visited = set[str]()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in visited or {"pyvenv.cfg", "store.json", LISTING} & {*names}:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        inputs = (name for name in names if not (is_hidden(name) or name.endswith((".log", PINS_ENDING))))
        yield from filter(is_file, (Path(root, name) for name in sorted(inputs)))


def spelt_out(command: Command, folder: Path) -> set[Path]:
    """The files that `files` lists by their own names. They are inputs, whatever else they look like."""
    return {folder / Path(name).expanduser() for name in command.files}


def is_ignored(path: Path, command: Command, folder: Path) -> bool:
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
    scripts = [path.name for path in named_paths(command.words(), folder) if is_script(path)]
    return ["outputs", *(scripts or command.words())]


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


def looks_like_output(path: Path, name_in_folder: str = "") -> bool:
    """In a folder that a command names, the names of the folders count too."""
    name = name_in_folder.lower() if "/" in name_in_folder else ""
    return bool(
        _OUTPUT_NAME.search(name or path.name.lower()) or _SCRATCH_NAME.search(name)
    ) and not is_script(path)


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
    if "*" in text and re.search(r"\w", text) and "**" not in text:
        pattern = Path(glob.escape(str(folder)), os.path.expanduser(text).replace("{seed}", "[0-9]*"))  # noqa: PTH111
        return sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207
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
