"""A user's reward function or eval, and its local modules: found without running them, and imported."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import signal
import site
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from forklab.errors import InputError, suggest
from forklab.study.code import Code

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# The Python files of the node that is being computed, as they were hashed, by their resolved paths.
_hashed: dict[Path, bytes] = {}


def module_file(code: Code, folder: Path) -> Path:
    """The file that defines the function, found without running any of the user's code."""
    module = code.function.rpartition(":")[0]
    if module.endswith(".py"):
        if not (folder / module).is_file():
            raise InputError(
                f"{code.function}: there is no file {folder / module}. Paths are relative to the study."
            )
        return folder / module
    top, *rest = module.split(".")
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(top, [str(folder)]) or importlib.util.find_spec(top)
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None or not spec.origin or not Path(spec.origin).is_file():
        raise InputError(f"{code.function}: there is no module '{module}' beside the study or installed.")
    return Path(spec.origin)


def imported_files(code: Code, folder: Path) -> dict[Path, Path | None]:
    """The local modules that importing the function runs, each with the folder that it is found in."""
    path, name = module_file(code, folder), code.function.rpartition(":")[0]
    if name.endswith(".py"):
        return local_imports([path], list(dict.fromkeys([folder, path.parent])), _read)
    own = dict[Path, Path | None].fromkeys(module_files(name, folder), folder)
    return local_imports(list(own), [folder], _read) | own


@contextmanager
def importing_from(sources: dict[Path, bytes]) -> Iterator[None]:
    """Within the block, `import_function` runs these bytes, whatever becomes of their files."""
    _hashed.update({path.resolve(): source for path, source in sources.items()})
    try:
        yield
    finally:
        _hashed.clear()


def import_function(code: Code, folder: Path) -> Callable[..., Any]:
    """Imports the function and its helpers afresh: a module from before an edit is not what was hashed."""
    path, (module_name, _, name) = module_file(code, folder), code.function.rpartition(":")
    _FINDER.reset(folder, imported_files(code, folder))
    package = "" if module_name.endswith(".py") else module_name.rpartition(".")[0]
    try:
        with exit_as_error():
            if package:
                importlib.import_module(package)
            source = _read(path)
            module = type(sys)(f"{package}._forklab_{hashlib.sha256(source).hexdigest()[:16]}".lstrip("."))
            module.__file__, module.__package__ = str(path), package
            sys.modules[module.__name__] = module
            exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        raise InputError(
            f"{code.function}: importing {path} fails with {type(error).__name__}: {error}"
        ) from None
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{code.function}: {path} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turns `sys.exit()` into an ordinary error, unless a signal's handler called it to end the process."""
    try:
        yield
    except SystemExit as stop:
        handlers = [getattr(signal.getsignal(number), "__code__", None) for number in _STOPPING_SIGNALS]
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(stop.__traceback__)):
            raise
        raise RuntimeError(f"it called sys.exit({'' if stop.code is None else repr(stop.code)})") from stop


def _read(path: Path) -> bytes:
    source = _hashed.get(path.resolve())
    return path.read_bytes() if source is None else source


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode is not used, since it misses an edit that keeps a file's size and second.
        return self.source_to_code(_read(Path(self.path)), self.path)


class _LocalFinder:
    """Finds the helpers of the function that was imported last, and leaves other modules to Python."""

    def __init__(self) -> None:
        self._roots: dict[str, str] = {}  # By the name of a top-level module.
        self._files: set[Path] = set()
        self._loaded: set[str] = set()
        self._added_folder: str | None = None

    def reset(self, folder: Path, modules: dict[Path, Path | None]) -> None:
        roots = {path.relative_to(root).parts[0]: root for path, root in reversed(modules.items()) if root}
        tops = {name.removesuffix(".py"): str(root) for name, root in roots.items()}
        self._roots = {name: root for name, root in tops.items() if not _is_library(name)}
        self._files = {*_hashed, *(path.resolve() for path in modules)}
        self._forget_modules()
        # The folder of an earlier study would hide this one's modules of the same names.
        if self._added_folder in sys.path:
            sys.path.remove(self._added_folder)
        self._added_folder = None if str(folder) in sys.path else str(folder)
        sys.path += filter(None, [self._added_folder])
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        importlib.invalidate_caches()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if name in self._roots and not (spec and (spec.origin is None or self._is_local(spec.origin))):
            # Python would find nothing, or a namesake elsewhere that was not hashed.
            spec = PathFinder.find_spec(name, [self._roots[name]])
        if not (spec and spec.origin and self._is_local(spec.origin)):
            return spec if name in self._roots else None
        self._loaded.add(name)
        spec.loader = _SourceLoader(name, spec.origin)
        return spec

    def _is_local(self, file: str) -> bool:
        return Path(file).resolve() in self._files

    def _forget_modules(self) -> None:
        stale, file_names = self._loaded | self._roots.keys(), tuple(path.name for path in self._files)
        for name, module in list(sys.modules.items()):
            # Reading the attribute would make a lazy module import itself.
            file = inspect.getattr_static(module, "__file__", None)
            if isinstance(file, str) and file.endswith(file_names) and self._is_local(file):
                stale.add(name)
        # A package goes as a whole, because it holds on to its modules.
        tops = {top for top in {name.partition(".")[0] for name in stale} if not _is_library(top)}
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            del sys.modules[name]
        self._loaded = set()


def _is_library(name: str) -> bool:
    installed = PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()])
    return name in ("forklab", "__main__") or bool(installed and installed.origin)


_FINDER = _LocalFinder()


def local_imports(
    files: Sequence[Path], roots: Sequence[Path], read: Callable[[Path], bytes] = Path.read_bytes
) -> dict[Path, Path | None]:
    """What the files import, directly or not, each with the root that its name starts from.

    A relative import has no root. Where a name is found under several roots, all are included.
    """
    found, queue, roots = dict[Path, Path | None](), list(files), list(roots)
    for file in queue:
        nodes = list(ast.walk(_parse(read(file))))
        roots += [root for root in _added_to_path(nodes, (file.parent, *roots)) if root not in roots]
        for level, name in _imported(nodes):
            if not level and name.partition(".")[0] in sys.stdlib_module_names:
                continue
            for root in file.parents[level - 1 : level] if level else roots:
                for path in module_files(name, root):
                    queue += [path] if path not in queue else []
                    found[path] = found.get(path) or (None if level else root)
    return found


def module_files(name: str, root: Path) -> Iterator[Path]:
    """The files that importing a dotted name runs: each package's `__init__.py`, and the module."""
    for part in name.split("."):
        root = root / part
        if not part.isidentifier():
            return
        if (root / "__init__.py").is_file():
            yield root / "__init__.py"
        elif root.with_suffix(".py").is_file():
            yield root.with_suffix(".py")
            return


def string_literals(source: bytes) -> list[str]:
    constants = (node.value for node in ast.walk(_parse(source)) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _parse(source: bytes) -> ast.AST:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError):  # Such a file imports nothing, and running it reports the fault.
        return ast.Module([], [])


def _imported(nodes: list[ast.AST]) -> Iterator[tuple[int, str]]:
    """The number of leading dots and the name, of everything that may be a module."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)
            if node.level:
                yield node.level, "__init__"
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            for name in _strings(node.args[:1]):
                yield len(name) - len(name.lstrip(".")), name.lstrip(".")


def _added_to_path(nodes: list[ast.AST], bases: Sequence[Path]) -> Iterator[Path]:
    """The folders that a call such as `sys.path.insert(0, str(here / "lib"))` spells out."""
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.path.insert", "sys.path.append"):
            parts = _strings(node.args)
            folders = (base.joinpath(*parts).resolve() for base in bases)
            yield from (folder for folder in folders if folder.is_dir())


def _strings(nodes: Sequence[ast.AST]) -> list[str]:
    """The literal strings within the nodes, from left to right."""
    strings = []
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.append(node.value)
        strings += _strings(list(ast.iter_child_nodes(node)))
    return strings
