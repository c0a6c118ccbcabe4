"""Reading the `trainer_state.json` that transformers' `Trainer`, and so TRL, saves with a checkpoint."""

import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

TRAINER_STATE = "trainer_state.json"
_OUR_NAMES = {"learning_rate": "lr", "rewards/margins": "margin"}


@dataclass(frozen=True)
class TrainerState:
    step: int
    finished: bool
    tokens: int | None  # Read so far, if the trainer counted them.
    log: tuple[dict[str, float], ...]


def read_trainer_state(folder: Path) -> TrainerState | None:
    """None if the folder has no such file, or if the file is another trainer's."""
    try:
        state = json.loads((folder / TRAINER_STATE).read_bytes())
        step, history = int(state["global_step"]), [_numbers(e) for e in state.get("log_history", ())]
        control = (state.get("stateful_callbacks") or {}).get("TrainerControl", {}).get("args", {})
        finished = 0 < (state.get("max_steps") or 0) <= step or bool(control.get("should_training_stop"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    log = tuple(entry for entry in history if {"step", "loss"} <= entry.keys())
    return TrainerState(step, finished, state.get("num_input_tokens_seen") or _trl_tokens(history, step), log)


def _numbers(entry: dict[str, Any]) -> dict[str, float]:
    return {_OUR_NAMES.get(name, name): value for name, value in entry.items() if type(value) in (int, float)}


def _trl_tokens(history: list[dict[str, float]], step: int) -> int | None:
    """TRL counts tokens only in its log, and starts again from 0 when a run resumes."""
    counts = [(entry.get("step"), entry["num_tokens"]) for entry in history if "num_tokens" in entry]
    restarted = any(after < before for (_, before), (_, after) in pairwise(counts))
    return int(counts[-1][1]) if counts and counts[-1][0] == step and not restarted else None
