"""Pinning a model's name to its exact contents, and reading its size, without loading it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forklab.data.readers.hub import TIMEOUT_SECONDS, is_offline
from forklab.errors import InputError
from forklab.store.atomic import read_json
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.store.store import Store
from forklab.text.model_files import ADAPTER_CONFIG, ModelFiles, adapter_base, pinned_revision

_MODEL_FILES = (".json", ".safetensors", ".py", ".jinja", ".model", ".txt", ".tiktoken")
_TOKENIZER_FILES = ("tokenizer", "special_tokens_map", "added_tokens", "chat_template", "vocab", "merges")
_DIGESTS = {"weights", "vocabulary"}  # A pin that lacks one of these is asked for again.
_VOCABULARY = re.compile(r"(vocab|merges)\.\w+|[^/]+\.(model|tiktoken)")
_OF_THE_MODEL = re.compile(
    rf"^({'|'.join(_TOKENIZER_FILES)})|^((adapter|generation|\w*processor)_)?config\.json$"
    r"|\.(safetensors(\.index\.json)?|py|jinja|model|tiktoken)$"
)
_LARGE_BYTES = 2**24
_NOT_TOKENIZER = (ADAPTER_CONFIG, "config.json", "generation_config.json", "model.safetensors.index.json")


@dataclass(frozen=True)
class PinnedModel:
    location: str  # a Hub id or an absolute folder
    revision: str | None
    id: str
    tokenizer_id: str
    config: dict[str, Any]  # empty if it could not be read
    tokenizer_files: str | None = None  # A digest that is equal for models with the same tokenizer files.
    weights: str | None = None  # A digest that is equal for models with the same weights files, if known.
    base: ModelFiles | None = None  # For an adapter, the model that its config names.
    vocabulary: str | None = None  # A digest that is equal for models that split text alike, if known.
    files: dict[str, str] = field(default_factory=dict)  # For a folder, the digest of each file by its path.

    def on(self, base: "PinnedModel") -> "PinnedModel":
        """This adapter together with its base, whose contents it depends on."""
        prefix = f"{UNRESOLVED} " if base.id.startswith(UNRESOLVED) else ""
        return replace(
            self,
            revision=pinned_revision(self.revision, ModelFiles(base.location, base.revision)),
            id=prefix + digest_of([self.id, base.id]),
            tokenizer_id=prefix + digest_of([self.tokenizer_id, base.tokenizer_id]),
            config=base.config,
            tokenizer_files=digest_of([self.tokenizer_files, base.tokenizer_files]),
            vocabulary=self.vocabulary or base.vocabulary,
            weights=self.weights and base.weights and digest_of([self.weights, base.weights]),
        )


def pin_model(
    name: str,
    revision: str | None,
    folder: Path,
    store: Store,
    needed: bool = True,
    commit: str | None = None,
    checkpoint: bool = False,
) -> PinnedModel:
    """Unless it is `needed` now, a model that this network or account may not read is left unresolved.

    `commit` is the one that the study has pinned for this name and revision.
    """
    path = folder / Path(name).expanduser()
    if path.is_dir():
        return _pin_folder(path, store, folder, checkpoint, needed)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"the model '{name}' is no Hub id, and there is no folder {path}.")
    wanted = commit or revision
    topic = ["model", name, wanted]
    known = store.recall(topic)
    if commit and not known and (last := store.recall(["model", name, revision])):
        known = last if last["commit"] == commit else None
    pin = (
        (known if commit and known and known.keys() >= _DIGESTS else None)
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
    base = adapter_base(name, pin["adapter"], folder) if pin.get("adapter") else None
    digests = pin.get("tokenizer files"), pin.get("weights")
    return PinnedModel(name, pin["commit"], id, id, pin["config"], *digests, base, pin.get("vocabulary"))


def resolve_model(name: str, revision: str | None) -> str | None:
    """The commit that the revision names on the Hub, or None if the Hub cannot be asked."""
    pin = _ask_hub(name, revision, Path(name), None, needed=True)
    return pin["commit"] if pin else None


def model_files(folder: Path, checkpoint: bool) -> list[Path]:
    """A trainer's `checkpoint` also holds records of the run, which are no part of the model."""
    files = (p for p in sorted(folder.iterdir()) if p.suffix in _MODEL_FILES and p.name != "node.json")
    return [p for p in files if p.is_file() and (not checkpoint or _OF_THE_MODEL.search(p.name))]


def _pin_folder(path: Path, store: Store, start: Path, checkpoint: bool, needed: bool) -> PinnedModel:
    if not (files := model_files(path, checkpoint)):
        raise InputError(f"the folder {path} holds no model. Name one that `save_pretrained` wrote.")
    # Without a store nothing is cached and no digest is remembered, so a plan need not read large weights.
    unread = checkpoint and not needed and not (store.root / "store.json").exists()
    large = {file for file in files if unread and file.stat().st_size > _LARGE_BYTES}
    digests = {file.name: str(file) if file in large else store.digest(file, checkpoint) for file in files}
    tokenizer = {
        name: digest
        for name, digest in digests.items()
        if name not in _NOT_TOKENIZER and "safetensors" not in name
    }
    config = read_json(path / "config.json") or {}
    tokenizer_id = digest_of([tokenizer, config.get("model_type")])
    adapter = ModelFiles(str(path), None).read(ADAPTER_CONFIG)
    base = None if adapter is None else adapter_base(str(path), adapter, start)
    id, weights = (f"{UNRESOLVED} " if large else "") + digest_of(digests), _weights_digest(digests)
    by_path = {str(path / name): digest for name, digest in digests.items() if path / name not in large}
    return PinnedModel(
        str(path),
        None,
        id,
        tokenizer_id,
        config,
        tokenizer_id,
        weights,
        base,
        _vocabulary_digest(digests),
        by_path,
    )


def _weights_digest(digests: Mapping[str, str | None]) -> str | None:
    """From the digest of each file. An adapter's config counts, since it scales the adapter's weights."""
    names = [name for name in digests if name.endswith(".safetensors") or name == ADAPTER_CONFIG]
    found = [digests[name] for name in sorted(names) if "/" not in name]
    return digest_of(found) if found and all(found) else None


def _vocabulary_digest(digests: Mapping[str, str | None]) -> str | None:
    """From the digest of each file. The chat template and the tokenizer's other settings do not count."""
    names = [name for name in digests if _VOCABULARY.fullmatch(name)]
    found = [digests[name] for name in (["tokenizer.json"] if "tokenizer.json" in digests else sorted(names))]
    return digest_of(found) if found and all(found) else None


def _ask_hub(
    name: str, revision: str | None, path: Path, known: dict[str, Any] | None, needed: bool
) -> dict[str, Any] | None:
    if is_offline():
        return None
    from huggingface_hub import HfApi, errors

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    try:
        info = api.model_info(name, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True)
        if known and known["commit"] == info.sha and known.keys() >= _DIGESTS:
            return known
        files = {file.rfilename: file for file in info.siblings or ()}
        config, adapter = (
            read_json(Path(api.hf_hub_download(name, file, revision=info.sha))) if file in files else None
            for file in ("config.json", ADAPTER_CONFIG)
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
    blobs = {name: file.blob_id for name, file in files.items() if name.startswith(_TOKENIZER_FILES)}
    digests = {name: file.lfs.sha256 if file.lfs else file.blob_id for name, file in files.items()}
    return {
        "commit": info.sha,
        "config": config or {},
        "adapter": adapter,
        "tokenizer files": digest_of(blobs),
        "weights": _weights_digest(digests),
        "vocabulary": _vocabulary_digest(digests),
    }


def _from_hub_cache(name: str, revision: str | None) -> dict[str, Any] | None:
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", ADAPTER_CONFIG):
        if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str):
            folder = Path(found).parent
            config, adapter = read_json(folder / "config.json"), read_json(folder / ADAPTER_CONFIG)
            # The cache's files are links to blobs, each of which is named by its digest.
            blobs = {file.name: file.resolve().name for file in folder.iterdir() if file.is_symlink()}
            pin = {"commit": folder.name, "config": config or {}, "adapter": adapter}
            return pin | {"vocabulary": _vocabulary_digest(blobs)}
    return None
