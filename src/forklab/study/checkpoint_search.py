"""Finding the folders or Hub revisions that a pattern of checkpoints stands for."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from forklab.errors import InputError
from forklab.study.checkpoints import PLACEHOLDER, CheckpointPattern, SavedModel
from forklab.study.trainer_state import TRAINER_STATE

# Seeds are read as numbers if they can be, so that `my-sft-s1` is not seed `ft-s1` of the arm `my`.
_READINGS = (
    {"arm": "[^/]+?", "seed": "[0-9]+", "step": "[0-9]+"},
    {"arm": "[^/]+", "seed": "[^/]+", "step": "[0-9]+"},
)
# A trainer writes these after the weights.
_WRITTEN_LATE = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", TRAINER_STATE)
_LONGEST_HEADER = 100_000_000  # The limit of the safetensors format.


@dataclass(frozen=True)
class PatternMatch:
    arm: str
    seed: str
    step: int
    saved: SavedModel
    folder: Path | None = None


def fill(pattern: str, **values: object) -> str:
    return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), pattern)


def find_folders(pattern: CheckpointPattern, start: Path) -> list[PatternMatch]:
    text = os.path.normpath(os.path.expanduser(str(pattern)))  # noqa: PTH111
    wide = re.sub(r"\*+", "*", "*".join(map(glob.escape, PLACEHOLDER.sub("*", text).split("*"))))
    matches = []
    for name in sorted(glob.glob(wide, root_dir=start)):  # noqa: PTH207
        # forklab's own results may lie among the user's runs.
        is_results = (start / name / "report.html").exists() and not any((start / name).glob("*config.json"))
        if (start / name).is_dir() and not is_results and (values := _read(text, name)):
            matches.append(PatternMatch(*values, SavedModel(name), start / name))
    return matches


def find_revisions(
    pattern: CheckpointPattern, arms: Sequence[str], seeds: Sequence[str], pins: Path | None
) -> list[PatternMatch]:
    """The Hub cannot be searched by pattern, so the arms and seeds in a model's name must be listed."""
    in_name = set(PLACEHOLDER.findall(pattern.model))
    listed = {"arm": arms, "seed": seeds, "step": pattern.steps}
    for name in sorted(in_name):
        if not listed[name]:
            raise InputError(f"list the values of {{{name}}} in the Hub id under `checkpoints.{name}s`.")
    matches = []
    for chosen in product(*(listed[name] for name in in_name)):
        known = dict(zip(in_name, chosen, strict=True))
        model, wanted = fill(pattern.model, **known), fill(pattern.revision or "", **known)
        is_open = PLACEHOLDER.search(wanted) or "*" in wanted
        for revision in _revisions(model, pins) if is_open else [wanted]:
            if values := _read(wanted, revision):
                found = dict(zip(("arm", "seed", "step"), values, strict=True)) | known
                saved = SavedModel(model, revision or None)
                matches.append(
                    PatternMatch(str(found["arm"]), str(found["seed"]), int(str(found["step"])), saved)
                )
    return matches


def _read(pattern: str, name: str) -> tuple[str, str, int] | None:
    """The arm, seed and step in a name, if it fits the pattern."""
    for reading in _READINGS:
        expression = ""
        for at, part in enumerate(PLACEHOLDER.split(pattern)):
            if at % 2 == 0:
                expression += "[^/]*?".join(map(re.escape, part.split("*")))
            else:
                expression += (
                    f"(?P={part})" if f"(?P<{part}>" in expression else f"(?P<{part}>{reading[part]})"
                )
        if found := re.fullmatch(expression, name):
            values = found.groupdict()
            return values.get("arm", ""), values.get("seed", ""), int(values.get("step", 0))
    return None


def _revisions(model: str, pins: Path | None) -> list[str]:
    """A model's branches and tags or, without the network, those that the study has pinned."""
    from huggingface_hub import HfApi, errors

    try:
        refs = HfApi(endpoint=os.environ.get("HF_ENDPOINT")).list_repo_refs(model)
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"the Hub does not give the model '{model}'. Check the name; a private or gated model needs "
            "`hf auth login`."
        ) from None
    except Exception:  # Releases of huggingface_hub raise the errors of different HTTP libraries.
        with suppress(OSError, ValueError, KeyError):
            known = json.loads(pins.read_bytes())["models"] if pins else ()
            entries = (entry.partition("@") for entry in known)
            if pinned := [revision for name, _, revision in entries if name == model and revision]:
                return pinned
        raise InputError(
            f"the Hub cannot be asked for the revisions of '{model}'. Check the network and HF_HUB_OFFLINE."
        ) from None
    return sorted({ref.name for ref in (*refs.branches, *refs.tags)})


def late_files(folder: Path) -> set[str]:
    return {name for name in _WRITTEN_LATE if (folder / name).is_file()}


def why_incomplete(folder: Path, expected: Collection[str] = ()) -> str | None:
    """What shows that a checkpoint is half-written, or None if it is whole. It reads no weights."""
    try:
        return next(_faults(folder, expected), None)
    except OSError as error:  # Its trainer may be deleting it.
        return f"it cannot be read: {error.strerror}"


def _faults(folder: Path, expected: Collection[str]) -> Iterator[str]:
    names = {path.name for path in folder.iterdir()}
    weights = sorted(name for name in names if name.endswith(".safetensors"))
    if not weights and any(re.fullmatch(r"(pytorch|adapter)_model.*\.bin", name) for name in names):
        yield "its weights are a pickle, which forklab does not load, so save them as safetensors"
    if not weights:
        yield "it has no safetensors weights"
    if not names & {"config.json", "adapter_config.json"}:
        yield "it has no config.json"
    index = "model.safetensors.index.json"
    for name in sorted(names & {"config.json", "adapter_config.json", "tokenizer_config.json", index}):
        try:
            content = json.loads((folder / name).read_bytes())
        except ValueError:
            yield f"its {name} is cut short"
        else:
            expected = {*expected, *content.get("weight_map", {}).values()} if name == index else expected
    yield from (
        f"its {name} is cut short"
        for name in (TRAINER_STATE, "tokenizer.json")
        if name in names and not _closes(folder / name)
    )
    if not names & {"model.safetensors", "adapter_model.safetensors"}:
        expected = {*expected, index}
    yield from (f"it lacks {name}" for name in sorted(expected) if name not in names)
    yield from (f"its {name} is cut short" for name in weights if not _has_all_tensors(folder / name))


def _closes(path: Path) -> bool:
    """Whether a JSON file ends as a whole object does. Parsing hundreds of tokenizers would take long."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 64, 0))
        return file.read().rstrip().endswith(b"}")


def _has_all_tensors(path: Path) -> bool:
    """Whether a safetensors file is as long as its header says."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, _LONGEST_HEADER)))
            end = max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
        except (ValueError, KeyError, TypeError, AttributeError):
            return False
    return bool(path.stat().st_size == 8 + length + end)
