"""Where a model's files are. A peft adapter has only some of them, and its base has the rest."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forklab.errors import InputError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class ModelFiles(NamedTuple):
    location: str  # A Hub id or a folder.
    revision: str | None

    def find(self, name: str) -> Path | None:
        """The file, downloaded if it is on the Hub."""
        if Path(self.location).is_absolute() or Path(self.location).is_dir():
            return path if (path := Path(self.location, name)).is_file() else None
        from transformers.utils import cached_file

        try:
            found = cached_file(self.location, name, revision=self.revision)
        except (OSError, ValueError):  # If the model is out of reach or misnamed, loading it says why.
            return None
        return Path(found) if found else None

    def read(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        try:
            return json.loads(path.read_bytes()) if path else None
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Copy it again.") from None


def pinned_revision(revision: str | None, base: ModelFiles) -> str:
    """An adapter's revision, with the base that planning pinned. No name in git can start with `[`."""
    return json.dumps([revision, *base])


def with_bases(model: str | Path, revision: str | None, above: tuple[str, ...] = ()) -> list[ModelFiles]:
    """The model and, if it is an adapter, all that it rests on. The last is a whole model."""
    if revision and revision.startswith("["):
        revision, *base = json.loads(revision)
        return [ModelFiles(str(model), revision), *with_bases(*base)]
    own = ModelFiles(str(model), revision)
    if (adapter := own.read(ADAPTER_CONFIG)) is None:
        return [own]
    refuse_cycle(own.location, above)
    return [own, *with_bases(*adapter_base(own.location, adapter, Path.cwd()), (*above, own.location))]


def adapter_base(location: str, adapter: Mapping[str, Any], start: Path) -> ModelFiles:
    """The model that an adapter's config names. A relative path counts from `start`, or near the adapter."""
    name, folder = adapter.get("base_model_name_or_path"), Path(location)
    if not name:
        raise InputError(
            f"the adapter '{location}' does not name its base. Set base_model_name_or_path in its "
            f"{ADAPTER_CONFIG}."
        )
    if not folder.is_dir():
        return ModelFiles(name, adapter.get("revision"))
    if any((folder / weights).is_file() for weights in WHOLE_WEIGHTS):
        raise InputError(
            f"'{location}' holds both an adapter and a whole model, which may or may not have the adapter "
            f"merged into it. Move {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} to a folder of their own."
        )
    for parent in (start, *folder.absolute().parents, folder):
        if (path := parent / Path(name).expanduser()).is_dir():
            return ModelFiles(str(path.resolve()), None)
    return ModelFiles(name, adapter.get("revision"))


def refuse_cycle(location: str, above: tuple[str, ...]) -> None:
    if location in above:
        raise InputError(
            f"the adapter '{location}' rests on itself. Correct base_model_name_or_path in its "
            f"{ADAPTER_CONFIG}."
        )
