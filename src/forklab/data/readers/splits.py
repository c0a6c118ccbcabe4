"""Tells the splits of a data set by the names of its files, so that a folder or a glob never joins them."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from forklab.errors import InputError
from forklab.wording import some

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    "dev": "dev",
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?:set|data)?(?![a-z])")
_NUMBER_OR_ENDING = re.compile(r"[\W_]*\d.*|(\.[a-z]+)?(\.(gz|gzip|zstd?|xz|bz2))?$")


def one_split(files: list[Path], pattern: str) -> list[Path]:
    """The files that one pattern found, without the other splits if `train` is among them.

    A word such as "test" marks a split if it is a file's whole name, apart from numbers, or if another name
    differs only in that word. So `gsm_test.jsonl` beside `gsm_train.jsonl` is a split, and `the-test.txt`
    among other stories is not.
    """
    if len(files) < 2:
        return files
    root = os.path.commonpath(files)
    words = {file: list(_split_words(file.relative_to(root))) for file in files}
    by_rest = defaultdict(set)
    for split, rest in (word for found in words.values() for word in found):
        by_rest[rest].add(split)
    named = {file: found[0][0] if found else "" for file, found in words.items()}
    marked = {
        file: next((split for split, rest in found if rest == "*" or len(by_rest[rest]) > 1), "")
        for file, found in words.items()
    }
    has_train = "train" in marked.values()
    # Once `train` is known to be a split, the word for another split is enough, as in `test_hard.jsonl`.
    splits = {file: marked[file] or (named[file] if has_train else "") for file in files}
    others = [file for file in files if splits[file] not in ("", "train")]
    if not others or len({marked[file] or named[file] for file in files}) == 1:
        return files
    names = some(str(file.relative_to(root)) for file in others)
    advice = "Name the files that you mean, or list several to join them."
    if not has_train:
        raise InputError(f"{pattern} would join splits, which are set apart by the names {names}. {advice}")
    logging.getLogger(__name__).warning(
        "%s: only the training split is read, not %s. %s", pattern, names, advice
    )
    return [file for file in files if splits[file] in ("", "train")]


def _split_words(file: Path) -> Iterator[tuple[str, str]]:
    """Each split that a part of the path names, and the rest of that part up to any shard number."""
    for place, part in enumerate(file.parts, 1):
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower()
        for word in _WORD.finditer(name):
            after = _NUMBER_OR_ENDING.sub("", name[word.end() :])
            folder = "/" if place < len(file.parts) else ""
            yield _SPLITS[word[1]], f"{name[: word.start()]}*{after}{folder}"
