"""Pinning a model's name to its exact contents, and reading its size, without loading it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forklab.data.readers.hub import TIMEOUT_SECONDS, is_offline
from forklab.errors import InputError
from forklab.store.atomic import read_json
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.store.store import Store

_MODEL_FILES = (".json", ".safetensors", ".py", ".jinja", ".model", ".txt", ".tiktoken")
_TOKENIZER_FILES = ("tokenizer", "special_tokens_map", "added_tokens", "chat_template", "vocab", "merges")
_NOT_TOKENIZER = ("config.json", "generation_config.json", "model.safetensors.index.json")


@dataclass(frozen=True)
class PinnedModel:
    location: str  # a Hub id or an absolute folder
    revision: str | None
    id: str
    tokenizer_id: str
    config: dict[str, Any]  # empty if it could not be read
    tokenizer_files: str | None = None  # A digest that is equal for models with the same tokenizer files.


def pin_model(
    name: str,
    revision: str | None,
    folder: Path,
    store: Store,
    needed: bool = True,
    commit: str | None = None,
) -> PinnedModel:
    """Unless it is `needed` now, a model that this network or account may not read is left unresolved.

    `commit` is the one that the study has pinned for this name and revision.
    """
    path = folder / Path(name).expanduser()
    if path.is_dir():
        return _pin_folder(path, store)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"the model '{name}' is no Hub id, and there is no folder {path}.")
    wanted = commit or revision
    topic = ["model", name, wanted]
    known = store.recall(topic)
    if commit and not known and (last := store.recall(["model", name, revision])):
        known = last if last["commit"] == commit else None
    pin = (
        (known if commit else None)
        or _ask_hub(name, wanted, path, known, needed)
        or known
        or _from_hub_cache(name, wanted)
    )
    if pin is None:
        unknown = f"{UNRESOLVED} {name} {revision}"
        return PinnedModel(name, revision, unknown, unknown, {})
    store.remember(topic, pin)
    store.remember(["model", name, pin["commit"]], pin)
    id = f"{name}@{pin['commit']}"
    return PinnedModel(name, pin["commit"], id, id, pin["config"], pin.get("tokenizer files"))


def resolve_model(name: str, revision: str | None) -> str | None:
    """The commit that the revision names on the Hub, or None if the Hub cannot be asked."""
    pin = _ask_hub(name, revision, Path(name), None, needed=True)
    return pin["commit"] if pin else None


def _pin_folder(path: Path, store: Store) -> PinnedModel:
    files = [
        p
        for p in sorted(path.iterdir())
        if p.suffix in _MODEL_FILES and p.is_file() and p.name != "node.json"
    ]
    if not files:
        raise InputError(f"the folder {path} holds no model. Name one that `save_pretrained` wrote.")
    digests = {file.name: store.digest(file) for file in files}
    tokenizer = {
        name: digest
        for name, digest in digests.items()
        if name not in _NOT_TOKENIZER and "safetensors" not in name
    }
    config = read_json(path / "config.json") or {}
    tokenizer_id = digest_of([tokenizer, config.get("model_type")])
    return PinnedModel(str(path), None, digest_of(digests), tokenizer_id, config, tokenizer_id)


def _ask_hub(
    name: str, revision: str | None, path: Path, known: dict[str, Any] | None, needed: bool
) -> dict[str, Any] | None:
    if is_offline():
        return None
    from huggingface_hub import HfApi, errors

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    try:
        info = api.model_info(name, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True)
        if known and known["commit"] == info.sha:
            return known
        has_config = any(file.rfilename == "config.json" for file in info.siblings or ())
        config = (
            read_json(Path(api.hf_hub_download(name, "config.json", revision=info.sha))) if has_config else {}
        )
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 400)
        if status == 429 or status >= 500 or (status == 403 and not needed):
            return None
        at = f" at revision '{revision}'" if revision else ""
        raise InputError(
            f"the Hub does not give the model '{name}'{at} (status {status}), and there is no folder {path}. "
            "Check the name; a private or gated model needs `hf auth login`."
        ) from None
    except Exception:  # releases of huggingface_hub raise the errors of different HTTP libraries
        return None
    blobs = {f.rfilename: f.blob_id for f in info.siblings or () if f.rfilename.startswith(_TOKENIZER_FILES)}
    return {"commit": info.sha, "config": config or {}, "tokenizer files": digest_of(blobs)}


def _from_hub_cache(name: str, revision: str | None) -> dict[str, Any] | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, "config.json", revision=revision)
    return (
        {"commit": Path(found).parent.name, "config": json.loads(Path(found).read_bytes())}
        if isinstance(found, str)
        else None
    )
