"""The errors that a user is meant to read. Neither is shown with a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(Exception):
    """Bad input (exit status 2). The message names the file, line or key, and the fix."""


class SettingError(InputError):
    """Bad input in one setting. Whoever catches it knows the file and the entry that it belongs to."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class NodeError(Exception):
    """Work that started and could not finish (exit status 1)."""


class NonFiniteLoss(NodeError):
    """Training diverged, or left a model whose outputs are not finite. That costs one seed."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "None is defined."


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an optional extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs '{error.name}', which comes with the '{extra}' extra. "
            f"In a clone of forklab, run: pip install '.[{extra}]'"
        ) from None
