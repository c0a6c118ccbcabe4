"""The files that a command's words name, and which of them it writes rather than reads."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from forklab.tasks.local_modules import local_imports, module_files

_SCRIPTS = (".py", ".sh", ".bash", ".zsh", ".ipynb", ".r", ".jl", ".js", ".pl", ".rb", ".lua")
_WRITES_NEXT = re.compile(r"&?>>?|tee|--?(log|out|output)([-_]?(file|path))?")
_OUTPUT_NAME = re.compile(
    r"(?<![a-z])(?<!held.)(?<!hold.)(log|out|err|output|metric|result|report|stat|status|summary|history"
    r"|progress|loss|trace|pid)s?(?![a-z])"
)


def named_paths(words: Sequence[str], folder: Path) -> list[Path]:
    """Each path that the words may stand for, whether or not it exists, except those that they write to."""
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
    # Seeds share a stage's settings, so the files of them all count for each.
    return sorted(map(Path, glob.glob(glob.escape(str(path)).replace("{seed}", "[0-9]*"))))  # noqa: PTH207


def _belongs_to_machine(path: Path, folder: Path) -> bool:
    """Devices and installed programs, which would give each machine its own keys."""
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
