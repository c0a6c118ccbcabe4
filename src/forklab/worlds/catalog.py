"""The bundled worlds, and reading one from a file."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from forklab.errors import InputError, suggest
from forklab.study.document import read_document
from forklab.worlds.steering import SteeredWorld
from forklab.worlds.world import World, product

_KEYS = ("T", "classes", "token_classes")
_LAYOUT = '{"T": [token][from][to], "classes": [the class of each state]}'
_STEERED_KEYS = ("T", "moves", "rewards", "factors")
_STEERED_LAYOUT = '{"T": [token][from][to], "moves": [action][from][to], "rewards": [of each last state]}'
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


def _clock() -> World:
    """Mess3 beside a 3-cycle that never slips, and whose first state emits 1 more often than the others.

    No reading of the cycle goes stale and each is weak, so the belief rests on the whole sequence. After
    whole turns, the states that would next emit alike are interchangeable, so the visible part cannot tell
    which of the two is likelier.
    """
    ones = np.array([0.5, 0.1, 0.1])
    cycle = np.roll(np.eye(3), 1, axis=1)[None] * np.array([1 - ones, ones])[:, None]
    return World(product(mess3(), cycle), np.repeat(np.arange(3), 3))


def _entangled() -> World:
    """The separable world, but the class moves four times as readily when the cycle is in its last state."""
    slow, fast = (product(mess3(move), _noisy_cycle(3)) for move in (0.05, 0.2))
    return World(np.where(np.arange(9)[:, None] % 3 == 2, fast, slow), np.repeat(np.arange(3), 3))


def _nuisance() -> World:
    """The separable world with the cycle's state as the class. The tokens keep the classes that they had."""
    return World(_with_cycle(3).transitions, np.tile(np.arange(3), 3), np.repeat(np.arange(3), 2))


def _drift(places: int = 7) -> SteeredWorld:
    """A boat on a ring must end at place 0, and an action moves it by one place at most.

    At each token the wind turns one time in fifty and pushes the boat nine times in ten, and the token gives
    the boat's place nine times in ten. The last action needs the place alone, and those before it the wind.
    """
    eye = np.eye(places)
    turns = np.kron(eye, 0.02 + 0.96 * np.eye(2))
    pushes = sum(
        np.kron(0.1 * eye + 0.9 * np.roll(eye, way, axis=1), np.diag(wind))
        for way, wind in zip((-1, 1), np.eye(2), strict=True)
    )
    readings = np.repeat(0.9 * eye + 0.1 * (1 - eye) / (places - 1), 2, axis=1)
    transitions = product((turns @ pushes)[None] * readings[:, None], _noisy_cycle(2))
    moves = np.array([np.kron(np.roll(eye, way, axis=1), np.eye(4)) for way in (-1, 0, 1)])
    process = World(transitions, np.zeros(4 * places, dtype=np.int64))
    return SteeredWorld(process, moves, np.repeat(eye[0], 4), (places, 2, 2))


BUNDLED: dict[str, Callable[[], World | SteeredWorld]] = {
    "separable": lambda: _with_cycle(3),
    "all-visible": lambda: _with_cycle(2),
    "clock": _clock,
    "entangled": _entangled,
    "mess3": lambda: World(mess3(), np.array([0, 1, 1])),
    "nuisance": _nuisance,
    "drift": _drift,
}


def world_definition(name: str, folder: Path) -> dict[str, Any]:
    """The checked contents of a file or, if there is none of that name, of a bundled world."""
    path = folder / Path(name).expanduser()
    if not path.is_file():
        if name not in BUNDLED:
            raise InputError(f"'{name}' is neither a file nor a bundled world. {suggest(name, BUNDLED)}")
        return _definition(BUNDLED[name]())
    content = read_document(path, name).content
    steered = isinstance(content, dict) and "moves" in content
    try:
        (parse_steered if steered else parse_world)(content)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return {key: content[key] for key in (_STEERED_KEYS if steered else _KEYS) if key in content}


def _definition(world: World | SteeredWorld) -> dict[str, Any]:
    if isinstance(world, World):
        values = (world.transitions, world.classes, world.given_token_classes)
        return {key: value.tolist() for key, value in zip(_KEYS, values, strict=True) if value is not None}
    parts = (world.process.transitions, world.moves, world.rewards, np.array(world.factors))
    return {key: part.tolist() for key, part in zip(_STEERED_KEYS, parts, strict=True)}


def parse_world(content: Any) -> World:
    _check_keys(content, _KEYS, _LAYOUT)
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


def parse_steered(content: Any) -> SteeredWorld:
    _check_keys(content, _STEERED_KEYS, _STEERED_LAYOUT)
    transitions, moves = _transitions(content["T"]), _matrices(content["moves"], "moves", "action")
    size, rewards, factors = transitions.shape[1], content["rewards"], content.get("factors", [])
    if len(moves) < 2 or moves.shape[1] != size:
        raise InputError(f"'moves' must hold two or more matrices of {size} by {size} states, like 'T'.")
    for action, state in np.argwhere(abs(moves.sum(2) - 1) > _SUM_TOLERANCE)[:1]:
        total = moves[action, state].sum()
        raise InputError(f"moves[{action}][{state}] sums to {total:.6g}. Each row must sum to 1.")
    numbers = isinstance(rewards, list) and all(type(x) in (int, float) and abs(x) < 1e6 for x in rewards)
    if not numbers or len(rewards) != size or len(set(rewards)) < 2:
        raise InputError(f"'rewards' must list {size} numbers, one per state, that are not all equal.")
    sizes = isinstance(factors, list) and all(type(x) is int and x > 1 for x in factors)
    if not sizes or (factors and math.prod(factors) != size):
        raise InputError(f"'factors' must list sizes of 2 or more whose product is the {size} states.")
    process = World(transitions, np.zeros(size, dtype=np.int64))
    return SteeredWorld(process, moves / moves.sum(2)[..., None], np.array(rewards, float), tuple(factors))


def _check_keys(content: Any, keys: tuple[str, ...], layout: str) -> None:
    """The last of the keys is optional."""
    if not isinstance(content, dict):
        raise InputError(f"this is not a world. Write {layout}.")
    if unknown := [key for key in content if key not in (*keys, "name", "description")]:
        raise InputError(f"unknown key '{unknown[0]}'. {suggest(str(unknown[0]), keys)}")
    if missing := [key for key in keys[:-1] if key not in content]:
        raise InputError(f"'{missing[0]}' is missing. Write {layout}.")


def _matrices(value: Any, key: str, noun: str) -> np.ndarray:
    cells = np.array(value, dtype=object)
    if cells.ndim != 3 or cells.shape[1] != cells.shape[2] or not cells.size:
        raise InputError(
            f"'{key}' must hold one square matrix per {noun}, all of one size: [{noun}][from][to]."
        )
    for place, cell in np.ndenumerate(cells):
        if type(cell) not in (int, float) or not 0 <= cell <= 1 + _SUM_TOLERANCE:
            where = key + "".join(f"[{index}]" for index in place)
            raise InputError(f"{where} is {cell!r}, which is no probability. Write a number from 0 to 1.")
    return cells.astype(float)


def _transitions(value: Any) -> np.ndarray:
    transitions = _matrices(value, "T", "token")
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
