"""The unit that a model scores, for every objective and eval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Example:
    """The model reads `inputs`, and its output at `positions[i]` is scored against `labels[i]`."""

    inputs: np.ndarray
    positions: np.ndarray
    labels: np.ndarray


# Examples that may start alike, as a preference pair or a GRPO group does. The common start is read once.
Group = Sequence[Example]


def next_token_example(tokens: np.ndarray, scored: np.ndarray) -> Example:
    """Score each token for which `scored` is true, given the tokens before it."""
    positions = np.flatnonzero(scored[1:])
    ids = np.asarray(tokens, dtype=np.int64)
    return Example(ids[: positions[-1] + 1], positions, ids[positions + 1])


def document_example(tokens: Sequence[int] | np.ndarray) -> Example:
    """Score every token but the first."""
    ids = np.asarray(tokens, dtype=np.int64)
    return Example(ids[:-1], np.arange(len(ids) - 1), ids[1:])


def reply_example(prompt: Sequence[int], reply: Sequence[int]) -> Example:
    tokens = np.array([*prompt, *reply])
    return next_token_example(tokens, np.arange(len(tokens)) >= len(prompt))


def prompt_example(prompt: Sequence[int]) -> Example:
    """An example for reading the model's state at the end of a prompt. Its label is a placeholder."""
    return reply_example(prompt, [0])


def count_tokens(group: Group) -> int:
    return sum(len(example.inputs) for example in group)


def count_scored(group: Group) -> int:
    return sum(len(example.labels) for example in group)
