"""The bundled worlds, and reading one from a file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from forklab.beliefs.world import World, product
from forklab.errors import InputError, suggest
from forklab.study.document import read_document

_KEYS = ("T", "classes", "token_classes")
_LAYOUT = '{"T": [token][from][to], "classes": [the class of each state]}'
# The tolerance allows for probabilities written with six decimals.
_SUM_TOLERANCE = 1e-5


def mess3(move: float = 0.05, fidelity: float = 0.85) -> np.ndarray:
    """Mess3 (Shai et al., 2024) moves to each other state with `move`, and emits its id with `fidelity`."""
    eye = np.eye(3)
    moves, emits = move + (1 - 3 * move) * eye, (1 - fidelity) / 2 * (1 - eye) + fidelity * eye
    return moves[None] * emits[:, None]


def _noisy_cycle(size: int) -> np.ndarray:
    """Steps round the states nine times in ten. The first state tends to emit 1, and the others 0."""
    slip = 0.1 / (size - 1)
    moves = slip + (0.9 - slip) * np.roll(np.eye(size), 1, axis=1)
    ones = np.array([0.9] + [0.1] * (size - 1))
    return moves[None] * np.array([1 - ones, ones])[:, None]


def _with_cycle(size: int) -> World:
    return World(product(mess3(), _noisy_cycle(size)), np.repeat(np.arange(3), size))


def _entangled() -> World:
    """The separable world, but the class moves four times as readily when the cycle is in its last state."""
    slow, fast = (product(mess3(move), _noisy_cycle(3)) for move in (0.05, 0.2))
    return World(np.where(np.arange(9)[:, None] % 3 == 2, fast, slow), np.repeat(np.arange(3), 3))


BUNDLED: dict[str, Callable[[], World]] = {
    "separable": lambda: _with_cycle(3),
    "all-visible": lambda: _with_cycle(2),
    "entangled": _entangled,
    "mess3": lambda: World(mess3(), np.array([0, 1, 1])),
}


def world_definition(name: str, folder: Path) -> dict[str, Any]:
    """The checked contents of a file or, if there is none of that name, of a bundled world."""
    path = folder / Path(name).expanduser()
    if not path.is_file():
        if name not in BUNDLED:
            raise InputError(f"'{name}' is neither a file nor a bundled world. {suggest(name, BUNDLED)}")
        world = BUNDLED[name]()
        return {"T": world.transitions.tolist(), "classes": world.classes.tolist()}
    content = read_document(path, name).content
    try:
        parse_world(content)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return {key: content[key] for key in _KEYS if key in content}


def parse_world(content: Any) -> World:
    if not isinstance(content, dict):
        raise InputError(f"this is not a world. Write {_LAYOUT}.")
    if unknown := [key for key in content if key not in (*_KEYS, "name", "description")]:
        raise InputError(f"unknown key '{unknown[0]}'. {suggest(str(unknown[0]), _KEYS)}")
    if missing := [key for key in ("T", "classes") if key not in content]:
        raise InputError(f"'{missing[0]}' is missing. Write {_LAYOUT}.")
    transitions = _transitions(content["T"])
    classes = _labels(content, "classes", transitions.shape[1], "state")
    names = sorted(set(classes), key=lambda name: (isinstance(name, str), name))
    token_classes = None
    if "token_classes" in content:
        given = _labels(content, "token_classes", len(transitions), "token")
        if extra := [name for name in given if name not in names]:
            raise InputError(f"'token_classes' names the class {extra[0]!r}, which no state has. Remove it.")
        token_classes = np.array([names.index(name) for name in given])
    return World(transitions, np.array([names.index(name) for name in classes]), token_classes)


def _transitions(value: Any) -> np.ndarray:
    cells = np.array(value, dtype=object)
    if cells.ndim != 3 or cells.shape[1] != cells.shape[2] or not cells.size:
        raise InputError("'T' must hold one square matrix per token, all of one size: [token][from][to].")
    for place, cell in np.ndenumerate(cells):
        if type(cell) not in (int, float) or not 0 <= cell <= 1 + _SUM_TOLERANCE:
            where = "".join(f"[{index}]" for index in place)
            raise InputError(f"T{where} is {cell!r}, which is no probability. Write a number from 0 to 1.")
    transitions = cells.astype(float)
    sums = transitions.sum((0, 2))
    if wrong := np.flatnonzero(abs(sums - 1) > _SUM_TOLERANCE).tolist():
        raise InputError(
            f"'T' is not stochastic: from state {wrong[0]} the probabilities sum to {sums[wrong[0]]:.6g}. "
            "Over all tokens and next states together, they must sum to 1."
        )
    return transitions / sums[:, None]


def _labels(content: dict[str, Any], key: str, count: int, noun: str) -> list[int | str]:
    labels = content[key]
    if isinstance(labels, list):  # A saved numpy array may hold whole numbers as floats.
        labels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels]
    if not isinstance(labels, list) or len(labels) != count or {type(x) for x in labels} - {int, str}:
        raise InputError(
            f"'{key}' must list one whole number or name per {noun}, and 'T' has {count} {noun}s."
        )
    return labels
