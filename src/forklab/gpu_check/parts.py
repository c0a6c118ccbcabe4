"""The parts of `gpu-check`. This module imports no torch, so that `--help` can list them."""

from collections.abc import Iterable, Sequence

from forklab.errors import InputError, suggest

RACES = ("pretrain", "sft", "dpo", "grpo", "decode-32", "decode-1000", "decode-long")
PARTS = ("checks", "steps", "resume", "streams", *RACES, "study", "fates")
DEFAULT_PARTS = ("checks", "resume", "pretrain")
STUDY_SEEDS = 8


def parse_parts(words: Iterable[str]) -> Sequence[str]:
    """The parts that `words` name, in running order. A word is a name, a list with commas, or `all`."""
    names = [name.strip() for word in words for name in word.split(",")]
    if unknown := [name for name in names if name not in (*PARTS, "all")]:
        raise InputError(f"There is no part '{unknown[0]}'. {suggest(unknown[0], [*PARTS, 'all'])}")
    return [part for part in PARTS if part in names or "all" in names]
