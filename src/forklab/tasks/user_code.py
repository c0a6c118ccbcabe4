"""Finding and importing a user's reward function or eval."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from forklab.errors import InputError, suggest
from forklab.store.keys import file_digest
from forklab.study.code import Code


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
    spec = PathFinder.find_spec(top, [str(folder)]) or importlib.util.find_spec(top)
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None or not spec.origin or not Path(spec.origin).is_file():
        raise InputError(f"{code.function}: there is no module '{module}' beside the study or installed.")
    return Path(spec.origin)


def import_function(code: Code, folder: Path) -> Callable[..., Any]:
    path, (module_name, _, name) = module_file(code, folder), code.function.rpartition(":")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    package = "" if module_name.endswith(".py") else module_name.rpartition(".")[0]
    try:
        if package:
            importlib.import_module(package)
        # From its bytes each time: a module cached from before an edit would not be what the key describes.
        module = type(sys)(f"{package}._forklab_{file_digest(path)[:16]}".lstrip("."))
        module.__file__, module.__package__ = str(path), package
        sys.modules[module.__name__] = module
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except Exception as error:
        raise InputError(
            f"{code.function}: importing {path} fails with {type(error).__name__}: {error}"
        ) from None
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{code.function}: {path} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]
