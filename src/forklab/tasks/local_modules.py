"""The modules beside a study that a Python file imports, found without running it."""

import ast
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path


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
    """The files that importing a dotted name runs: those of its packages, and its own."""
    for part in name.split("."):
        root = root / part
        if not part.isidentifier():
            return
        if (root / "__init__.py").is_file():
            yield root / "__init__.py"
        elif root.with_suffix(".py").is_file():
            yield root.with_suffix(".py")
            return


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
